"""Keeps the engine and the rewards busy with the work that a batch rule asks for.

Each rank samples and scores its share of the groups, and every rank gets them all. Groups are taken in the order in
which they were asked for, with seeds that follow from that order, so timing and the number of ranks change no batch.
"""

import asyncio
import concurrent.futures
import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from grpo_cli.engines.protocol import Engine, Request, Usage
from grpo_cli.records import Batch, Episode, Group, Metrics, TaskName, by_task
from grpo_cli.rewards.diagnosis import GradingWatch
from grpo_cli.rollout.episode import Assignment, Sampling, play_group
from grpo_cli.rollout.lockstep import timing_for
from grpo_cli.rollout.rules import BatchRule, Started
from grpo_cli.system.concurrency import Background, in_daemon_thread
from grpo_cli.system.ranks import Ranks
from grpo_cli.tasks.task import Task

T = TypeVar("T")
_PROBE_TOKENS = 8


@dataclass
class Scheduler:
    engine: Engine
    background: Background  # on which rewards and environments run
    tasks: Mapping[TaskName, Task]
    watch: GradingWatch
    ranks: Ranks  # with a channel of their own, since a batch may be made while the trainer uses the other
    on_progress: Callable[[int, int], None] = lambda done, total: None
    _version: int | None = None
    _in_background: Future[Batch] | None = None

    def __post_init__(self) -> None:
        self.timing = timing_for(self.engine, self.background, self.ranks)

    def sync_weights(self, version: int) -> None:
        """Gives the engine the policy as it is after `version` steps, once nothing is being sampled."""
        if self._in_background:
            wait([self._in_background])
        if version != self._version:
            self.engine.update_weights(version)
            self._version = version

    def batch(self, rule: BatchRule, sampling: Sampling, step: int) -> Batch:
        """Samples and scores groups until the rule has its batch."""
        groups, metrics = self.engine.loop.run(self._run(partial(rule.wanted, step), rule.asks_once, sampling, step))
        self.watch.observe(groups)
        return replace(rule.take(step, self.with_peers(groups)), metrics=metrics)

    def with_peers(self, groups: list[Group]) -> list[Group]:
        """The groups in their order, each with its rewards settled among its task's others."""
        settled = {
            task: iter(self.tasks[task].scorer.combination.with_peers(own)) for task, own in by_task(groups).items()
        }
        return [next(settled[group.problem.task]) for group in groups]

    def batch_in_background(self, rule: BatchRule, sampling: Sampling, step: int) -> Future[Batch]:
        """Makes a batch while the caller trains, which needs an engine with devices of its own."""
        self._in_background = in_daemon_thread(partial(self.batch, rule, sampling, step))
        return self._in_background

    def groups(self, assignments: list[Assignment], sampling: Sampling) -> list[Group]:
        """A scored group for each assignment, in order, as for an evaluation. The caller shows them to the watch."""
        return self.engine.loop.run(self._run(lambda started: [] if started else assignments, True, sampling, 0))[0]

    async def _run(
        self, wanted: Callable[[Started], list[Assignment]], asks_once: bool, sampling: Sampling, step: int
    ) -> tuple[list[Group], Metrics]:
        self.engine.take_usage()
        started: list[Group | None] = []
        own = InFlight(self, sampling, step)
        while True:
            for assignment in wanted(started):
                if (len(started) if assignment.rank is None else assignment.rank) % self.ranks.size == self.ranks.rank:
                    own.start(len(started), assignment)
                started.append(None)
            if len(groups := [group for group in started if group]) == len(started):
                break
            scored = await (own.when_share_is_left(0) if asks_once else self.timing.scores_for_a_rule(own))
            for share in await self.timing.gather(scored):  # all ranks go round this loop alike
                for place, group in share.items():
                    started[place] = group
        return groups, await self.metrics(own)

    async def metrics(self, own: "InFlight") -> Metrics:
        """How the engines and the rewards fared since the sampling of this batch began."""
        return _usage_metrics(await self.timing.gather(self.engine.take_usage())) | {"time/grade": own.grading_seconds}

    async def with_probe(self, batch: Batch, sampling: Sampling) -> Batch:
        """Adds a few tokens of the engine's present adapter, so that the sampler's gap can be read on a stale batch."""
        group, tokens = batch.sampled[0], min(_PROBE_TOKENS, sampling.max_new_tokens)
        group = replace(group, prompt_ids=group.prompt_ids_of(group.episodes[0]))
        request = Request(group.prompt_ids, 1, group.id, tokens, sampling.decoding)
        turns = (await self.timing.gather(await self.engine.generate(request) if self.ranks.is_main else []))[0]
        return replace(batch, probe=replace(group, episodes=(Episode(tuple(turns)),)))


class InFlight:
    """Groups are known by their place in the step's order, or in a pool by their ids."""

    def __init__(self, scheduler: Scheduler, sampling: Sampling, step: int) -> None:
        self.scheduler, self.tasks, self.sampling, self.step = scheduler, scheduler.tasks, sampling, step
        self.grading_seconds = 0.0  # spent waiting for scores, with nothing being sampled
        self._sampling: set[asyncio.Task[None]] = set()
        self._scoring: dict[int, concurrent.futures.Future[Group]] = {}
        self._unscored: dict[int, Group] = {}  # those that are being scored, and those that a halt has ended
        self._is_halted, self._started = False, 0
        # Each piece of work reports its own end. Looking at all of them at every wake-up would take quadratic time.
        self._ended: deque[asyncio.Task[None]] = deque()
        self._graded: deque[int] = deque()
        self._news = asyncio.Event()

    @property
    def being_sampled(self) -> int:
        return len(self._sampling) - len(self._ended)

    @property
    def being_scored(self) -> list[int]:
        return list(self._scoring)

    def start(self, place: int, assignment: Assignment) -> None:
        self._started += 1
        self._sampling.add(task := asyncio.create_task(self._sample(place, assignment)))
        task.add_done_callback(partial(self._report, self._ended))

    def _report(self, reports: deque[T], news: T) -> None:
        reports.append(news)
        self._news.set()

    async def when_share_is_left(self, share: float) -> dict[int, Group]:
        """Waits until only this share of the groups is still sampled, and returns all the others, scored.

        The wait for their scores blocks the loop, and with it the engine. So what is returned, and the pass at which
        new work then joins the engine, do not depend on how fast the rewards happen to be.
        """
        most = int(share * len(self._sampling))
        while len(self._sampling) > most:
            await self._until(lambda: self._ended)
            self.note_ended()
        return self.wait_for_scores()

    def wait_for_scores(self) -> dict[int, Group]:
        """The groups that have ended, scored. The loop, and with it the engine, stands still meanwhile."""
        began = time.perf_counter()
        concurrent.futures.wait(self._scoring.values(), return_when=concurrent.futures.FIRST_EXCEPTION)
        self.grading_seconds += time.perf_counter() - began
        return self._take_scored(list(self._scoring))

    async def when_any_is_scored(self, seconds: float | None) -> dict[int, Group]:
        """Waits for news, for these seconds at most, and returns the groups that are scored by then."""
        is_only_grading, began = not self._sampling, time.perf_counter()
        if self._sampling or self._scoring:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._until(lambda: self._ended or self._graded)
        self.note_ended()
        if is_only_grading:
            self.grading_seconds += time.perf_counter() - began
        return self._take_scored(self._graded)

    def note_ended(self) -> None:
        """Raises the error of any group whose sampling has failed, and shows the progress."""
        while self._ended:
            (task := self._ended.popleft()).result()
            self._sampling.remove(task)
            self.scheduler.on_progress(self._started - len(self._sampling), self._started)

    async def halt(self) -> dict[int, Group]:
        """Stops all sampling, and returns the groups without scores as far as they have come. Scoring goes on."""
        self._is_halted = True
        self.scheduler.engine.pause()
        while self._sampling:
            await self._until(lambda: self._ended)
            self.note_ended()
        self._is_halted, self._started = False, 0
        unscored, self._unscored = self._unscored, {place: self._unscored[place] for place in self._scoring}
        return unscored

    async def _until(self, has_come: Callable[[], object]) -> None:
        while not has_come():
            self._news.clear()
            await self._news.wait()

    def _take_scored(self, among: Iterable[int]) -> dict[int, Group]:
        done = [place for place in dict.fromkeys(among) if place in self._scoring and self._scoring[place].done()]
        self._graded.clear()
        for place in done:
            del self._unscored[place]
        return {place: self._scoring.pop(place).result() for place in done}

    async def _sample(self, place: int, assignment: Assignment) -> None:
        task, scheduler = self.tasks[assignment.problem.task], self.scheduler
        generate, ask = scheduler.engine.generate, scheduler.timing.ask
        group = await play_group(task, assignment, self.sampling.of(task.name), generate, ask, lambda: self._is_halted)
        self._unscored[place] = group
        if not self._is_halted or all(episode.finished for episode in group.episodes):
            self._scoring[place] = scheduler.background.submit(self._scored(task, group, self.step))
            asyncio.wrap_future(self._scoring[place]).add_done_callback(partial(self._report_graded, place))

    def _report_graded(self, place: int, scoring: asyncio.Future[Group]) -> None:
        if not scoring.cancelled():
            scoring.exception()  # is raised where the scores are taken, so asyncio need not tell of it
        self._report(self._graded, place)

    async def _scored(self, task: Task, group: Group, step: int) -> Group:
        """The group with a score, and any length penalty, on each episode that has finished."""
        finished = tuple(episode for episode in group.episodes if episode.finished)
        scores = iter(await task.scorer.score(replace(group, episodes=finished), step))
        episodes, limit = [], self.sampling.of(task.name).max_new_tokens
        for episode in group.episodes:
            if episode.finished:
                outcome = episode.env_outcome and replace(episode.env_outcome, snapshot=None)
                episode = replace(episode, score=next(scores), env_outcome=outcome)
            episodes.append(episode)
        return replace(group, episodes=self.sampling.overlong.penalised(episodes, limit))


def _usage_metrics(by_rank: Sequence[Usage | None]) -> Metrics:
    """The passes of all ranks, and how full they were on average, as a share of each rank's fullest."""
    usages = [usage for usage in by_rank if usage and usage.passes]
    if not usages:
        return {"sampling/decode_passes": None, "sampling/occupancy": None}
    return {
        "sampling/decode_passes": sum(usage.passes for usage in usages),
        "sampling/occupancy": sum(usage.rows for usage in usages)
        / sum(each.passes * each.most_rows for each in usages),
    }
