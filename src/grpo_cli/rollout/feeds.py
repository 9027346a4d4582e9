"""Hands the training loop its batches: each sampled as a whole, or from a standing pool.

A pool samples in phases, one for each version of the policy. A phase ends in a halt: every unfinished episode returns
to the pool with the tokens that it has, and the next phase continues it on whichever rank has room. An engine in the
trainer's process halts when the batch is ready. Servers sample on until its updates are taken.
"""

from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, Protocol

from grpo_cli.errors import RunError
from grpo_cli.records import Batch, Group, Turn
from grpo_cli.rollout.episode import Assignment, Sampling
from grpo_cli.rollout.pool import Pool
from grpo_cli.rollout.rules import BatchRule
from grpo_cli.rollout.scheduler import InFlight, Scheduler
from grpo_cli.system.concurrency import in_daemon_thread
from grpo_cli.tasks.selection import Selector


@dataclass(frozen=True)
class Position:
    """Where sampling stands after a step."""

    state: dict[str, Any]  # for a checkpoint
    tokens_ahead: int = 0  # how many more tokens than before the step are sampled and wait for a later one


class Feed(Protocol):
    """The engine must have the weights of the step before, whenever a step's sampling starts."""

    can_start_early: bool  # whether `start` returns at once, so that a step is sampled while the last is recorded

    def start(self, step: int) -> None:
        """Starts the step's sampling ahead of `next_batch`."""

    def next_batch(self, step: int) -> Batch:
        """Waits for the step's batch."""

    def halt(self) -> Position:
        """Stops any sampling under the present weights, which an update has made old."""


def fresh_turns(batch: Batch) -> list[Turn]:
    return [turn for group in batch.sampled for episode in group.episodes for turn in episode.fresh_turns]


def is_all_stale(batch: Batch, step: int) -> bool:
    return all(turn.version != step - 1 for turn in fresh_turns(batch))


def within_bound(batch: Batch, step: int, staleness: int) -> Batch:
    """The batch with its staleness in its metrics. A token that is older than the bound stops the run."""
    if not (turns := fresh_turns(batch)):
        raise RunError(f"Step {step} has no token to train on, since all of its environments have failed.")
    ages = [step - 1 - (turn.version or 0) for turn in turns]
    if max(ages) > staleness:
        raise RunError(f"Step {step} was sampled with the stale adapter of step {step - 1 - max(ages)}.")
    mean_age = fmean(ages, [len(turn.ids) for turn in turns])
    metrics = {"sampling/staleness/max": max(ages), "sampling/staleness/mean": mean_age}
    return replace(batch, metrics=batch.metrics | metrics, version=step - 1)


class BatchFeed:
    """Makes each batch when it is asked for, or ahead while the one before it trains."""

    can_start_early = False

    def __init__(
        self,
        scheduler: Scheduler,
        selector: Selector,
        rule: BatchRule,
        sampling: Sampling,
        last_step: int,
        staleness: int,
    ) -> None:
        """`staleness` is how many steps old the policy that sampled a batch may be: 0, or 1 to overlap."""
        self.scheduler, self.selector, self.rule, self.sampling = scheduler, selector, rule, sampling
        self.last_step, self.staleness = last_step, staleness
        self._state: dict[str, Any] = {}  # as of the last batch handed over, not of the one ahead
        self._ahead: Future[Batch] | None = None

    def next_batch(self, step: int) -> Batch:
        scheduler = self.scheduler
        batch = self._ahead.result() if self._ahead else scheduler.batch(self.rule, self.sampling, step)
        self.selector.observe(batch.sampled)
        self._state = self.selector.state() | self.rule.state()
        if self.staleness and is_all_stale(batch, step):
            batch = scheduler.engine.loop.run(scheduler.with_probe(batch, self.sampling))
        if self.staleness and step < self.last_step:
            self._ahead = scheduler.batch_in_background(self.rule, self.sampling, step + 1)
        scheduler.engine.rest()
        return within_bound(batch, step, self.staleness)

    def start(self, step: int) -> None:
        """`next_batch` does all the work."""

    def halt(self) -> Position:
        return Position(self._state)


@dataclass(frozen=True)
class _Report:
    """What a rank tells the others."""

    scored: list[Group]  # since its last report
    being_sampled: int
    being_scored: int
    room: int  # in rows
    has_updated: bool


class PoolFeed:
    def __init__(
        self, scheduler: Scheduler, pool: Pool, sampling: Sampling, last_step: int, saved: dict[str, Any]
    ) -> None:
        self.scheduler, self.pool, self.last_step = scheduler, pool, last_step
        self.engine, self.ranks, self.prompts = scheduler.engine, scheduler.ranks, pool.rule.prompts
        self.sampling = replace(sampling, pausable=True)
        self.own = InFlight(scheduler, self.sampling, 0)
        self.timing, self.can_start_early = scheduler.timing, self.engine.has_own_devices
        if "pool" in saved:
            pool.restore(saved["pool"], self._as_group)
        self._held_tokens = pool.tokens
        self._being_scored: set[int] = set()  # groups whose scoring, on any rank, outlasted the last halt
        self._batch: Future[Batch] = Future()
        self._phase: Future[None] | None = None  # while one runs beside the trainer
        self._has_updated = False

    def next_batch(self, step: int) -> Batch:
        if self._phase is None:
            self.start(step)
        if self._phase:
            either: list[Future[Any]] = [self._batch, self._phase]
            wait(either, return_when=FIRST_COMPLETED)
            if not self._batch.done():
                self._phase.result()  # raises its error
        self.engine.rest()
        return within_bound(self._batch.result(), step, self.pool.staleness)

    def halt(self) -> Position:
        if self._phase:
            self._has_updated = True
            self._phase.result()
            self._phase = None
        state = self.prompts.selector.state() | self.pool.rule.state() | {"pool": self.pool.state()}
        before, self._held_tokens = self._held_tokens, self.pool.tokens
        return Position(state, self._held_tokens - before)

    def start(self, step: int) -> None:
        self._batch, self._has_updated = Future(), False
        if self.engine.has_own_devices:
            self._phase = in_daemon_thread(lambda: self.engine.loop.run(self._sample(step)))
        else:
            self.engine.loop.run(self._sample(step))

    async def _sample(self, step: int) -> None:
        """One phase. All ranks go round its loop the same number of times."""
        self.engine.take_usage()
        self.own.step, self.own.grading_seconds = step, 0.0
        samples_on = self.engine.has_own_devices and step < self.last_step
        halted = [each for each in self.pool.unscored if each.group not in self._being_scored]
        reports = await self._exchange({})
        while True:
            if not self._batch.done() and (batch := self.pool.take()):
                await self._hand_over(batch, step)
            if self._batch.done() and (not samples_on or all(report.has_updated for report in reports)):
                break
            self._fill(halted, reports, version=step - 1)
            halted, reports = [], await self._news()
        await self._halt()

    def _fill(self, halted: list[Assignment], reports: list[_Report], version: int) -> None:
        """Gives the halted groups, and then new ones, each to the rank with most room, or with its environments."""
        group_size = self.prompts.group_size
        # An idle rank takes a group even if its engine is narrower than one.
        rooms = [report.room if report.being_sampled else max(report.room, group_size) for report in reports]

        def start(assignment: Assignment) -> None:
            rank = rooms.index(max(rooms)) if assignment.rank is None else assignment.rank % len(rooms)
            rooms[rank] -= group_size - sum(episode.finished for episode in assignment.halted)
            if rank == self.ranks.rank:
                self.own.start(assignment.group, assignment)

        for assignment in halted:
            start(assignment)
        while max(rooms) >= group_size and (new := self.pool.admit(version)):
            start(new)

    async def _news(self) -> list[_Report]:
        """Lets the engine and the rewards work for a while, and tells the pool of the groups that were scored."""
        reports = await self._exchange(await self.timing.scores_for_a_pool(self.own))
        ended, is_idle = sum(each.being_scored for each in reports), not any(each.being_sampled for each in reports)
        if ended and (is_idle or self.pool.may_have_a_batch(ended)):
            return await self._exchange(self.timing.needed_scores(self.own))
        return reports

    async def _exchange(self, scored: dict[int, Group]) -> list[_Report]:
        own = _Report(
            [*scored.values()],
            self.own.being_sampled,
            len(self.own.being_scored),
            self.engine.room(),
            self._has_updated,
        )
        reports = await self.timing.gather(own)
        self.pool.note_scored(group for report in reports for group in report.scored)
        return reports

    async def _hand_over(self, batch: Batch, step: int) -> None:
        self.scheduler.watch.observe(batch.sampled)
        self.prompts.selector.observe(batch.sampled)
        if self.engine.has_own_devices and is_all_stale(batch, step):
            batch = await self.scheduler.with_probe(batch, self.sampling)
        self._batch.set_result(replace(batch, metrics=await self.scheduler.metrics(self.own)))
        self.own.step = step + 1

    async def _halt(self) -> None:
        shares = await self.timing.gather(await self.own.halt())
        self.pool.note_halted(group for share in shares for group in share.values())
        await self._exchange(self.timing.needed_scores(self.own))
        self._being_scored = {group for share in await self.timing.gather(self.own.being_scored) for group in share}

    def _as_group(self, assignment: Assignment) -> Group:
        problem, chat = assignment.problem, self.scheduler.tasks[assignment.problem.task].chat
        return Group(assignment.group, problem, chat.ids(problem), assignment.halted, chat.text_for_rewards(problem))
