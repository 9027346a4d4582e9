"""The worker processes of one task's rewards, and what is sent to them. One that is lost is started again."""

import asyncio
import itertools
from dataclasses import dataclass, field
from typing import Any, Literal

from grpo_cli.blame import Failure
from grpo_cli.errors import RunError, UsageError
from grpo_cli.graders.base import Bounds, BuiltIn, Response, Traits, Verdict
from grpo_cli.system.in_memory import SentFunction
from grpo_cli.system.worker import Worker, WorkerLost

CompletionsForm = Literal["auto", "text", "chat", "with_prompt"]
_LOAD_SECONDS = 600  # a reward's file may load a model
_CANCELLING_SECONDS = 1  # for a worker to end an async call that is over its limit, before it is killed itself


@dataclass(frozen=True)
class UsersReward:
    """Names a user's function, for a worker to load."""

    target: str
    arguments: dict[str, Any]
    completions: CompletionsForm
    sent: SentFunction | None = None  # where it has no file


@dataclass(frozen=True)
class Call:
    """Asks for one reward's verdicts on some responses."""

    reward: int  # its position in reward.fn
    responses: tuple[Response, ...]
    seconds: float  # the time limit
    step: int
    last_step: int


@dataclass(frozen=True)
class Reply:
    """A worker's answer. Its first is to loading the rewards, and has no verdicts."""

    verdicts: list[Verdict] = field(default_factory=list)
    failure: Failure | None = None  # of the whole call
    traits: list[Traits] = field(default_factory=list)
    source_files: dict[str, str] = field(default_factory=dict)  # the hash of each of the user's newly imported files
    may_be_anothers_fault: bool = False  # the worker was lost with other calls in flight


def timed_out(seconds: float) -> Failure:
    return Failure(f"its call took over {seconds:g} s (reward.timeout)", timed_out=True)


class RewardWorkers:
    """A sync call has a worker to itself. Async calls share workers, since they mostly wait."""

    def __init__(self, rewards: list[BuiltIn | UsersReward], size: int, bounds: Bounds) -> None:
        self.rewards, self.bounds = rewards, bounds
        self.traits: list[Traits] = []
        self.source_files: dict[str, str] = {}  # the hash of each of the user's files, as the first worker read it
        self._started: list[Worker] = []
        self._idle: list[Worker] = []
        self._is_closed = False
        self._places = asyncio.Semaphore(size)
        self._shared: list[Worker | None] = [None] * size
        self._turns = itertools.cycle(enumerate([asyncio.Lock() for _ in range(size)]))

    async def open(self) -> None:
        """Starts the first worker, which shows whether the rewards load and what they are like."""
        self._idle.append(await self._free_worker())

    async def close(self, seconds: float) -> None:
        """Ends every worker, after these seconds at most."""
        self._is_closed = True
        await asyncio.gather(*(worker.close(seconds) for worker in self._started))

    async def call_alone(self, call: Call) -> Reply:
        async with self._places:
            worker = await self._free_worker()
            reply = await self._ask(worker, call)
            self._idle.append(worker)
            return reply

    async def call_among_others(self, call: Call) -> Reply:
        place, starting = next(self._turns)
        async with starting:
            worker = self._shared[place]
            if worker is None or not worker.is_alive:
                worker = self._shared[place] = await self._free_worker()
        return await self._ask(worker, call)

    async def _ask(self, worker: Worker, call: Call) -> Reply:
        extra = _CANCELLING_SECONDS if self.traits[call.reward].is_async else 0
        reply = await _reply_of(worker, call, call.seconds + extra)
        self._take_note(reply)
        return reply

    async def _free_worker(self) -> Worker:
        while self._idle:
            if (worker := self._idle.pop()).is_alive:
                return worker
        if self._is_closed:
            raise RunError("Grading has stopped.")
        worker = await Worker.start("grpo_cli.rewards.server")
        self._started = [other for other in self._started if other.is_alive] + [worker]
        reply = await _reply_of(worker, (self.rewards, self.bounds), _LOAD_SECONDS)
        if reply.failure and self.traits:
            raise RunError(f"reward.fn could not be loaded again. Has its file changed?\n{reply.failure}")
        if reply.failure:
            raise UsageError(f"reward.fn could not be loaded: {reply.failure}")
        self._take_note(reply)
        return worker

    def _take_note(self, reply: Reply) -> None:
        """Keeps what a worker has learnt of the rewards, and stops if it runs other code than the first did."""
        for file, digest in reply.source_files.items():
            if self.source_files.setdefault(file, digest) != digest:
                raise RunError(
                    f"{file} has changed since the run began, and a new grading process has read it.\n"
                    "Restore it and run the same command to resume, or start a new run."
                )
        if sum(each.is_async for each in reply.traits) > sum(each.is_async for each in self.traits) or not self.traits:
            self.traits = reply.traits


async def _reply_of(worker: Worker, message: Any, seconds: float) -> Reply:
    try:
        return await worker.ask(message, seconds)
    except WorkerLost as lost:
        failure = timed_out(seconds) if lost.timed_out else Failure(str(lost))
        return Reply(failure=failure, may_be_anothers_fault=lost.among_others)
