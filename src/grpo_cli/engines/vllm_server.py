"""The `vllm_server` engine: stock `vllm serve` processes, which load the adapter from a folder that they share."""

import asyncio
import contextlib
import itertools
import logging
import resource
import shutil
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from grpo_cli.engines.protocol import Request, Usage
from grpo_cli.engines.settings import ServerSettings
from grpo_cli.engines.stepped import Sample
from grpo_cli.engines.vllm_client import TRANSIENT_ERRORS, AdapterRefused, ServerClient
from grpo_cli.engines.vllm_params import ending_fields, sampling_fields, serve_command
from grpo_cli.errors import RunError, UsageError
from grpo_cli.messages import first_line
from grpo_cli.model.adapters import served_rank, write_for_vllm
from grpo_cli.model.devices import to_host
from grpo_cli.model.facts import ModelFacts
from grpo_cli.model.model import Model
from grpo_cli.records import Turn
from grpo_cli.system.concurrency import EventLoop
from grpo_cli.system.http import proxy_advice
from grpo_cli.system.ranks import Ranks

log = logging.getLogger(__name__)


@dataclass
class _Progress:
    """What a request has received so far."""

    samples: list[Sample]
    version: int


def _allow_open_connections(count: int) -> None:
    """Raises this process's limit on open files, which is often 1,024, as far as it needs and may."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = count + 1024 if hard == resource.RLIM_INFINITY else min(count + 1024, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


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


class ServerEngine:
    is_repeatable, has_own_devices = False, True

    def __init__(
        self,
        settings: ServerSettings,
        facts: ModelFacts,
        lora_rank: int,
        model: Model,
        ranks: Ranks,
        run_dir: Path,
        group_size: int = 1,
    ) -> None:
        self.settings, self.model, self.ranks, self.stop_ids = settings, model, ranks, facts.stop_ids
        self.loop = EventLoop()
        self.servers = [ServerClient(url, settings, len(model.head.weight)) for url in settings.urls]
        # Loads are in rows. A paused group goes on as a request for each row, which together count as one.
        self.group_size, self.balancer = (
            group_size,
            LoadBalancer(self.servers, settings.concurrency * group_size, ranks.rank),
        )
        _allow_open_connections(settings.concurrency * group_size * len(self.servers))
        # Unique, since runs may share a server, and a reused name would hit a stale prefix cache.
        self.prefix = ranks.on_main(lambda: f"grpo-{uuid.uuid4().hex[:12]}")
        self.folder = Path(settings.adapter_dir or run_dir / "adapters", self.prefix)
        self.adapter: Path | None = None  # its folder, whose name is its name on the servers
        self.version, self.has_worked = 0, False
        self._loads = itertools.count(1)
        self.in_flight: dict[asyncio.Task[None], tuple[Request, _Progress]] = {}
        self.facts, self.lora_rank = facts, lora_rank

    def _how_to_serve(self, url: str) -> str:
        serve = serve_command(self.facts.name, url, self.settings.api_key_env)
        revision = f" --revision {self.facts.revision}" if self.facts.revision else ""
        return (
            f"{proxy_advice(url)}\nStart it with: VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 {serve}{revision} --enable-lora "
            f"--max-lora-rank {served_rank(self.lora_rank)} --logprobs-mode processed_logprobs "
            f"--generation-config vllm\nIt must see {self.folder.parent} (sampler.server.adapter_dir). "
            "With --data-parallel-size, add --api-server-count 1."
        )

    def update_weights(self, version: int) -> None:
        """Only writes the adapter. Each server loads it when a request first misses it, which also covers a restart."""
        previous, adapter = self.adapter, self.folder / f"{self.prefix}-{next(self._loads)}"

        def replace_adapter() -> None:
            write_for_vllm(adapter, self.model.peft_model, to_host(self.model.weights("policy")))
            self._forget(previous)

        self.ranks.on_main(replace_adapter)
        self.adapter, self.version = adapter, version
        self.balancer.begin_step()

    async def generate(self, request: Request) -> list[Turn]:
        progress = _Progress([Sample() for _ in range(request.n)], self.version)
        self.balancer.try_those_aside(partial(self._try_again, request))
        asking = asyncio.create_task(self._ask_with_retries(request, progress))
        self.in_flight[asking] = request, progress
        asking.add_done_callback(self.in_flight.pop)
        await asyncio.wait([asking])
        if not asking.cancelled():
            asking.result()
        return [self._with_true_finish(sample.as_turn(progress.version), request) for sample in progress.samples]

    def _with_true_finish(self, turn: Turn, request: Request) -> Turn:
        """Leaves a turn open if the server ended it at a stop string that it does not hold.

        When a response goes on from the middle of a character, vLLM takes the whole prompt for new text.
        """
        if turn.finish != "stop" or not request.stop or (turn.ids and turn.ids[-1] in self.stop_ids):
            return turn
        return turn if request.stop.tokens_to_keep(turn.ids) else replace(turn, finish="paused")

    async def idle(self) -> None:
        await self.loop.idle()
        while self.in_flight:
            await asyncio.wait(self.in_flight)
            await self.loop.idle()

    def room(self) -> int:
        return self.balancer.room

    def pause(self) -> None:
        for asking, (request, _) in self.in_flight.items():
            if request.pausable:
                asking.cancel()  # which closes its connection, and so makes the server abort it

    async def _ask_with_retries(self, request: Request, progress: _Progress) -> None:
        """A retry starts the request again: at once on a server that works, and else after a pause."""
        for tries in itertools.count(1):
            async with self.balancer.place(request.n if request.is_part_of_a_group else self.group_size) as server:
                try:
                    await self._ask(server, request, progress)
                    return
                except TRANSIENT_ERRORS as error:
                    if tries > self.settings.retries:
                        message = f"The vLLM server {server.url} failed {tries} times: {first_line(error)}"
                        raise RunError(message + self._how_to_serve(server.url)) from None
            await asyncio.sleep(0 if self.balancer.working else min(2 ** (tries - 1), 30))

    async def _try_again(self, request: Request, server: ServerClient) -> None:
        """Asks a server that was set aside for one token."""
        with contextlib.suppress(*TRANSIENT_ERRORS, UsageError):
            await self._ask(server, replace(request, n=1, max_tokens=1), _Progress([], self.version))

    async def _ask(self, server: ServerClient, request: Request, progress: _Progress) -> None:
        assert self.adapter
        progress.samples, progress.version = [Sample() for _ in range(request.n)], self.version
        prompt = [*request.prompt_ids, *request.context]
        # Every token is sent as it comes. With a longer stream_interval a pause would lose a tail unless it had ended,
        # and give it a second chance to end: a hidden length penalty.
        body = sampling_fields(request, self.stop_ids) | ending_fields(request)
        body |= {"prompt": prompt, "n": request.n, "stream": request.pausable}
        try:
            await server.complete(body, self.adapter, progress.samples)
        except TRANSIENT_ERRORS as error:
            # Once a server has worked, a missing adapter means a restart, or a shared file system that lags.
            if isinstance(error, AdapterRefused) and not self.has_worked:
                raise UsageError(f"The vLLM server {server.url} {error}{self._how_to_serve(server.url)}") from None
            self.balancer.note_failure(server, error)
            raise
        self.balancer.note_success(server)
        self.has_worked = True

    def _forget(self, adapter: Path | None) -> None:
        if adapter:
            for server in self.balancer.working:
                server.unload(adapter)
            shutil.rmtree(adapter, ignore_errors=True)

    def take_usage(self) -> Usage | None:
        return None

    def rest(self) -> None:
        """The servers have their own GPUs."""

    def close(self, failed: bool = False) -> None:
        if not failed:
            for server in self.servers:
                self.loop.run(server.close())
        self.loop.close()
        if self.ranks.is_main:
            self._forget(self.adapter)
            shutil.rmtree(self.folder, ignore_errors=True)
