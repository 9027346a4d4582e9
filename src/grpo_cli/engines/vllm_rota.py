"""Shares requests among the servers that answer. One that fails is set aside, so that no later step waits for it."""

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable

from grpo_cli.engines.vllm_client import ServerClient
from grpo_cli.messages import first_line

log = logging.getLogger(__name__)


class Rota:
    def __init__(self, servers: list[ServerClient], first_turn: int) -> None:
        self.servers, self._turns = servers, itertools.count(first_turn)
        self.aside: set[ServerClient] = set()
        self._trials: dict[ServerClient, asyncio.Task[None]] = {}
        self._tried: set[ServerClient] = set()  # since the last step began

    @property
    def working(self) -> list[ServerClient]:
        return [server for server in self.servers if server not in self.aside]

    async def take(self) -> ServerClient:
        """Waits for a place on the next working server, or on any if none works. Release `in_flight` after the use."""
        while True:
            choices = self.working or self.servers
            server = choices[next(self._turns) % len(choices)]
            await server.in_flight.acquire()
            if server not in self.aside or not self.working:
                return server
            server.in_flight.release()  # it failed while this request was queueing

    def note_failure(self, server: ServerClient, error: Exception) -> None:
        if server not in self.aside:
            self.aside.add(server)
            self._tried.add(server)
            effect = "It is set aside, and tried again at each step." if self.working else "Retrying."
            log.warning("The vLLM server %s does not answer (%s). %s", server.url, first_line(error), effect)

    def note_success(self, server: ServerClient) -> None:
        if server in self.aside:
            self.aside.remove(server)
            log.info("The vLLM server %s answers again.", server.url)

    def begin_step(self) -> None:
        self._tried.clear()

    def try_those_aside(self, ask: Callable[[ServerClient], Awaitable[None]]) -> None:
        """Sends each a request that nothing waits for, once a step."""
        for server in self.aside - self._tried if self.working else ():
            if server not in self._trials or self._trials[server].done():
                self._tried.add(server)
                self._trials[server] = asyncio.ensure_future(ask(server))
