"""The part that the engines in the trainer's process share: they advance one decoding pass at a time."""

import asyncio
from abc import ABC, abstractmethod
from array import array
from collections.abc import Container, Set
from dataclasses import dataclass, field

from grpo_cli.engines.protocol import Request, Usage
from grpo_cli.records import Finish, TokenArray, Turn, token_array
from grpo_cli.system import signals
from grpo_cli.system.concurrency import EventLoop


@dataclass
class Sample:
    """One response while it grows."""

    ids: TokenArray = field(default_factory=token_array)
    logprobs: "array[float]" = field(default_factory=lambda: array("f"))
    finish: Finish = "paused"
    is_closed: bool = False  # whether it takes no more tokens, since it has finished or was paused

    @property
    def finished(self) -> bool:
        return self.finish != "paused"

    def append(self, token: int, logprob: float, request: Request, stop_ids: Container[int]) -> None:
        """Adds a token, and finishes the sample at a stop token, a stop string, its length limit or a loop."""
        ids = self.ids
        ids.append(token)
        self.logprobs.append(logprob)
        if token in stop_ids or (request.stop and request.stop.end_with(ids)):
            self.finish, self.is_closed = "stop", True
        elif len(ids) == request.max_tokens or (request.repetition and request.repetition.ends(ids)):
            self.finish, self.is_closed = "length", True

    def extend(self, tokens: list[int], logprobs: list[float], request: Request, stop_ids: Set[int]) -> int:
        """Adds tokens up to the one that finishes the sample, and says how many that were."""
        if self.is_closed:
            return 0
        before = len(self.ids)
        may_finish = request.stop or request.repetition or before + len(tokens) >= request.max_tokens
        if not may_finish and stop_ids.isdisjoint(tokens):
            self.ids.fromlist(tokens)
            self.logprobs.fromlist(logprobs)
            return len(tokens)
        for token, logprob in zip(tokens, logprobs, strict=True):
            self.append(token, logprob, request, stop_ids)
            if self.is_closed:
                break
        return len(self.ids) - before

    def as_turn(self, version: int) -> Turn:
        return Turn(self.ids, self.logprobs, version, self.finish)


@dataclass(eq=False)
class Job:
    """A request in flight."""

    request: Request
    samples: list[Sample]
    result: asyncio.Future[list[Turn]]


class SteppedEngine(ABC):
    """Runs passes while any request is in flight.

    A pass begins only when nothing else on the loop can run. So every request that can be made by then joins it.
    """

    has_own_devices = False

    def __init__(self, max_rows: int) -> None:
        self.loop, self.version, self.max_rows = EventLoop(), 0, max_rows
        self.jobs: list[Job] = []
        self.usage = Usage()
        self._driver: asyncio.Task[None] | None = None

    @abstractmethod
    def _add(self, job: Job) -> None:
        """Queues a request's samples."""

    @abstractmethod
    def _step(self) -> None:
        """Runs one pass or a few, and extends the jobs' samples."""

    @abstractmethod
    def _drop(self, jobs: list[Job]) -> None:
        """Forgets these jobs' unfinished samples."""

    async def generate(self, request: Request) -> list[Turn]:
        job = Job(request, [Sample() for _ in range(request.n)], asyncio.get_running_loop().create_future())
        self._add(job)
        self.jobs.append(job)
        if self._driver is None or self._driver.done():
            self._driver = asyncio.create_task(self._drive())
        return await job.result

    async def idle(self) -> None:
        await self.loop.idle()
        while self.jobs:
            await self.loop.idle()

    def room(self) -> int:
        return self.max_rows - sum(not sample.finished for job in self.jobs for sample in job.samples)

    def pause(self) -> None:
        paused = [job for job in self.jobs if job.request.pausable]
        self._drop(paused)
        self._hand_over(paused)
        if self._driver and not self.jobs:  # so that the next passes fall as they would after a resume
            self._driver.cancel()
            self._driver = None

    def take_usage(self) -> Usage | None:
        usage, self.usage = self.usage, Usage()
        return usage

    async def _drive(self) -> None:
        try:
            while self.jobs:
                await self.loop.idle()
                signals.raise_if_signalled()
                self._step()
                self._hand_over([job for job in self.jobs if all(sample.finished for sample in job.samples)])
        except Exception as error:
            for job in self.jobs:
                if not job.result.cancelled():
                    job.result.set_exception(error)
            self.jobs = []

    def _hand_over(self, jobs: list[Job]) -> None:
        for job in jobs:
            self.jobs.remove(job)
            if not job.result.cancelled():
                job.result.set_result([sample.as_turn(self.version) for sample in job.samples])
