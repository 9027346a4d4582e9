"""Keeps the engine full from a standing pool, and hands the training loop a batch whenever the pool has one.

Sampling runs in stretches, one for each version of the policy. A stretch ends in a halt: every unfinished episode
returns to the pool with the tokens that it has, and the next stretch continues it on whichever rank has room. An
engine in the trainer's process halts when the batch is ready. Servers sample on until its updates are taken.
"""

import asyncio
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, replace
from typing import Any

from grpo_cli.records import Batch, Group
from grpo_cli.rollout.feed import Position, is_all_stale, within_bound
from grpo_cli.rollout.in_flight import InFlight
from grpo_cli.rollout.pool import Pool
from grpo_cli.rollout.scheduler import Scheduler
from grpo_cli.rollout.turn_loop import Assignment, Sampling
from grpo_cli.system.concurrency import in_daemon_thread

# How long a rank samples before it reports: alone, and where every report is a collective call.
_PASSES_ALONE, _PASSES_AMONG_RANKS = 1, 8
_SECONDS_ALONE, _SECONDS_AMONG_RANKS = 0.02, 0.05
_TURNS_TO_START = 2  # of the event loop, before an engine counts a new group's rows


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
        self.own = InFlight(self.engine, scheduler.grader, scheduler.tasks, self.sampling, 0, scheduler.on_progress)
        if "pool" in saved:
            pool.restore(saved["pool"], self._as_group)
        self._held_tokens = pool.tokens
        self._being_scored: set[int] = set()  # groups whose scoring, on any rank, outlasted the last halt
        self._batch: Future[Batch] = Future()
        self._stretch: Future[None] | None = None  # while one runs beside the trainer
        self._has_updated = False

    def next_batch(self, step: int) -> Batch:
        if self._stretch is None:
            self._begin_stretch(step)
        if self._stretch:
            either: list[Future[Any]] = [self._batch, self._stretch]
            wait(either, return_when=FIRST_COMPLETED)
            if not self._batch.done():
                self._stretch.result()  # raises its error
        self.engine.rest()
        return within_bound(self._batch.result(), step, self.pool.staleness)

    def after_update(self, step: int, may_sample: bool) -> Position:
        if self._stretch:
            self._has_updated = True
            self._stretch.result()
            self._stretch = None
        state = self.prompts.selector.state() | self.pool.rule.state() | {"pool": self.pool.state()}
        before, self._held_tokens = self._held_tokens, self.pool.tokens
        if may_sample and self.engine.has_own_devices:
            self._begin_stretch(step + 1)
        return Position(state, self._held_tokens - before)

    def _begin_stretch(self, step: int) -> None:
        self.scheduler.load(step - 1)
        self._batch, self._has_updated = Future(), False
        if self.engine.has_own_devices:
            self._stretch = in_daemon_thread(lambda: self.engine.loop.run(self._sample(step)))
        else:
            self.engine.loop.run(self._sample(step))

    async def _sample(self, step: int) -> None:
        """One stretch. All ranks go round its loop the same number of times."""
        self.engine.take_usage()
        self.own.step, self.own.grading_seconds = step, 0.0
        samples_on = self.engine.has_own_devices and step < self.last_step
        halted = [each for each in self.pool.unscored if each.group not in self._being_scored]
        reports = await self._exchange([])
        while True:
            if not self._batch.done() and (batch := self.pool.take()):
                await self._hand_over(batch, step)
            if self._batch.done() and (not samples_on or all(report.has_updated for report in reports)):
                break
            if self._fill(halted, reports, version=step - 1):
                await self.own.after_turns(_TURNS_TO_START)
            halted, reports = [], await self._news()
        await self._halt()

    def _fill(self, halted: list[Assignment], reports: list[_Report], version: int) -> bool:
        """Gives the halted groups, and then new ones, each to the rank with most room. Says whether there were any."""
        group_size, before = self.prompts.group_size, len(self.pool.entries)
        # An idle rank takes a group even if its engine is narrower than one.
        rooms = [report.room if report.being_sampled else max(report.room, group_size) for report in reports]

        def start(assignment: Assignment) -> None:
            rank = rooms.index(max(rooms))
            rooms[rank] -= group_size - sum(episode.finished for episode in assignment.halted)
            if rank == self.ranks.rank:
                self.own.start(assignment.group, assignment)

        for assignment in halted:
            start(assignment)
        while max(rooms) >= group_size and (new := self.pool.admit(version)):
            start(new)
        return bool(halted) or len(self.pool.entries) > before

    async def _news(self) -> list[_Report]:
        """Lets the engine and the rewards work for a while, and tells the pool of the groups that were scored."""
        is_alone = self.ranks.size == 1
        if not self.engine.is_repeatable:
            seconds = _SECONDS_ALONE if is_alone else _SECONDS_AMONG_RANKS
            if not (self.own.being_sampled or self.own.being_scored):
                await asyncio.sleep(seconds)
            return await self._exchange([*(await self.own.when_any_is_scored(seconds)).values()])
        # To repeat a run bit for bit, nothing may depend on when a score arrives. So scores are only ever waited for,
        # with the engine standing still, and that only when they are needed.
        await self.own.after_turns(_PASSES_ALONE if is_alone else _PASSES_AMONG_RANKS)
        reports = await self._exchange([])
        ended, is_idle = sum(each.being_scored for each in reports), not any(each.being_sampled for each in reports)
        if ended and (is_idle or self.pool.may_have_a_batch(ended)):
            return await self._exchange([*self.own.wait_for_scores().values()])
        return reports

    async def _exchange(self, scored: list[Group]) -> list[_Report]:
        own = _Report(scored, self.own.being_sampled, len(self.own.being_scored), self.engine.room(), self._has_updated)
        reports = await self.scheduler.gather(own)
        self.pool.note_scored(group for report in reports for group in report.scored)
        return reports

    async def _hand_over(self, batch: Batch, step: int) -> None:
        self.scheduler.failures.observe(batch.sampled)
        for group in batch.sampled:
            self.prompts.selector.observe(group)
        if self.engine.has_own_devices and is_all_stale(batch, step):
            batch = await self.scheduler.with_probe(batch, self.sampling)
        self._batch.set_result(replace(batch, metrics=await self.scheduler.metrics(self.own)))
        self.own.step = step + 1

    async def _halt(self) -> None:
        shares = await self.scheduler.gather(await self.own.halt())
        self.pool.note_halted(group for share in shares for group in share.values())
        if self.engine.is_repeatable:
            await self._exchange([*self.own.wait_for_scores().values()])
        self._being_scored = {group for share in await self.scheduler.gather(self.own.being_scored) for group in share}

    def _as_group(self, assignment: Assignment) -> Group:
        problem, chat = assignment.problem, self.scheduler.tasks[assignment.problem.task].chat
        return Group(assignment.group, problem, chat.ids(problem), assignment.halted, chat.text(problem))
