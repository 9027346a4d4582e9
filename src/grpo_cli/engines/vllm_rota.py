"""Gives each request to the server that has least to do. One that fails is set aside, so that no step waits for it."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable

from grpo_cli.engines.vllm_client import ServerClient
from grpo_cli.messages import first_line

log = logging.getLogger(__name__)


class LoadBalancer:
    def __init__(self, servers: list[ServerClient], capacity: int, first_turn: int) -> None:
        """`capacity` is the load that one server takes from this rank."""
        self.servers, self.capacity, self._turns = servers, capacity, itertools.count(first_turn)
        self._loads = dict.fromkeys(servers, 0)
        self._queue = asyncio.Lock()  # only the request that has waited longest watches for a place
        self._changed = asyncio.Event()
        self._waiting_load = 0
        self.aside: set[ServerClient] = set()
        self._trials: dict[ServerClient, asyncio.Task[None]] = {}
        self._tried: set[ServerClient] = set()  # since the last step began

    @property
    def working(self) -> list[ServerClient]:
        return [server for server in self.servers if server not in self.aside]

    @property
    def room(self) -> int:
        """The load that could start at once."""
        return sum(self.capacity - self._loads[server] for server in self.working or self.servers) - self._waiting_load

    @contextlib.asynccontextmanager
    async def place(self, load: int) -> AsyncIterator[ServerClient]:
        """Waits for a place on the working server that has least to do, or on any if none works."""
        self._waiting_load += load
        try:
            async with self._queue:
                while self._loads[server := self._least_loaded()] >= self.capacity:
                    self._changed.clear()
                    await self._changed.wait()
        finally:
            self._waiting_load -= load
        self._loads[server] += load
        try:
            yield server
        finally:
            self._loads[server] -= load
            self._changed.set()

    def _least_loaded(self) -> ServerClient:
        """Servers with equal loads take turns."""
        choices = self.working or self.servers
        first = next(self._turns) % len(choices)
        return min(choices[first:] + choices[:first], key=self._loads.__getitem__)

    def note_failure(self, server: ServerClient, error: Exception) -> None:
        if server not in self.aside:
            self.aside.add(server)
            self._tried.add(server)
            effect = "It is set aside, and tried again at each step." if self.working else "Retrying."
            log.warning("The vLLM server %s does not answer (%s). %s", server.url, first_line(error), effect)

    def note_success(self, server: ServerClient) -> None:
        if server in self.aside:
            self.aside.remove(server)
            self._changed.set()
            log.info("The vLLM server %s answers again.", server.url)

    def begin_step(self) -> None:
        self._tried.clear()

    def try_those_aside(self, ask: Callable[[ServerClient], Awaitable[None]]) -> None:
        """Sends each a request that nothing waits for, once a step."""
        for server in self.aside - self._tried if self.working else ():
            if server not in self._trials or self._trials[server].done():
                self._tried.add(server)
                self._trials[server] = asyncio.ensure_future(ask(server))
