"""Keeps the engine and the rewards busy with the work that a batch rule asks for.

Each rank samples and scores its share of the groups, and every rank gets them all. Groups are taken in the order in
which they were asked for, with seeds that follow from that order, so timing and the number of ranks change no batch.
"""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from grpo_cli.engines.protocol import Engine, Request, Usage
from grpo_cli.records import Batch, Episode, Group, Metrics, TaskName
from grpo_cli.rewards.failures import FailureWatch
from grpo_cli.rewards.grader import Grader
from grpo_cli.rollout.in_flight import InFlight
from grpo_cli.rollout.rules import BatchRule, Started
from grpo_cli.rollout.turn_loop import Assignment, Sampling
from grpo_cli.system.concurrency import in_daemon_thread
from grpo_cli.system.ranks import Ranks
from grpo_cli.tasks.task import Task

T = TypeVar("T")
_PROBE_TOKENS = 8
_NEWS_SECONDS = 0.1  # how often a rank with no news of its own asks for the others'


@dataclass
class Scheduler:
    engine: Engine
    grader: Grader
    tasks: Mapping[TaskName, Task]
    failures: FailureWatch
    ranks: Ranks  # with a channel of their own, since a batch may be made while the trainer uses the other
    on_progress: Callable[[int, int], None] = lambda done, total: None
    _version: int | None = None
    _in_background: Future[Batch] | None = None

    def load(self, version: int) -> None:
        """Gives the engine the policy as it is after `version` steps, once nothing is being sampled."""
        if self._in_background:
            wait([self._in_background])
        if version != self._version:
            self.engine.load(version)
            self._version = version

    def batch(self, rule: BatchRule, sampling: Sampling, step: int) -> Batch:
        """Samples and scores groups until the rule has its batch."""
        groups, metrics = self.engine.loop.run(self._run(partial(rule.wanted, step), rule.asks_once, sampling, step))
        return replace(rule.take(step, groups), metrics=metrics)

    def batch_in_background(self, rule: BatchRule, sampling: Sampling, step: int) -> Future[Batch]:
        """Makes a batch while the caller trains, which needs an engine with devices of its own."""
        self._in_background = in_daemon_thread(partial(self.batch, rule, sampling, step))
        return self._in_background

    def groups(self, assignments: list[Assignment], sampling: Sampling) -> list[Group]:
        """A scored group for each assignment, in order, as for an evaluation."""
        return self.engine.loop.run(self._run(lambda started: [] if started else assignments, True, sampling, 0))[0]

    async def _run(
        self, wanted: Callable[[Started], list[Assignment]], asks_once: bool, sampling: Sampling, step: int
    ) -> tuple[list[Group], Metrics]:
        self.engine.take_usage()
        started: list[Group | None] = []
        own = InFlight(self.engine, self.grader, self.tasks, sampling, step, self.on_progress)
        while True:
            for assignment in wanted(started):
                if len(started) % self.ranks.size == self.ranks.rank:
                    own.start(len(started), assignment)
                started.append(None)
            if len(groups := [group for group in started if group]) == len(started):
                break
            for share in await self._news(own, asks_once):
                for place, group in share.items():
                    started[place] = group
        self.failures.observe(groups)
        return groups, await self.metrics(own)

    async def metrics(self, own: InFlight) -> Metrics:
        """How the engines and the rewards fared since the sampling of this batch began."""
        return _usage_metrics(await self.gather(self.engine.take_usage())) | {"time/grade": own.grading_seconds}

    async def gather(self, value: T) -> list[T]:
        """Every rank's value. The engine goes on meanwhile, unless its passes must not depend on any timing."""
        if self.ranks.size == 1 or self.engine.is_repeatable:
            return self.ranks.gather(value)
        return await asyncio.wrap_future(in_daemon_thread(partial(self.ranks.gather, value)))

    async def with_probe(self, batch: Batch, sampling: Sampling) -> Batch:
        """Adds a few tokens of the engine's present adapter, so that the sampler's gap can be read on a stale batch."""
        group, tokens = batch.sampled[0], min(_PROBE_TOKENS, sampling.max_new_tokens)
        group = replace(group, prompt_ids=group.prompt_ids_of(group.episodes[0]))
        request = Request(group.prompt_ids, 1, group.id, tokens, sampling.decoding)
        turns = (await self.gather(await self.engine.generate(request) if self.ranks.is_main else []))[0]
        return replace(batch, probe=replace(group, episodes=(Episode(tuple(turns)),)))

    async def _news(self, own: InFlight, asks_once: bool) -> list[dict[int, Group]]:
        """The groups that each rank has scored since the last call. All ranks make the same number of calls."""
        if asks_once:
            return self.ranks.gather(await own.when_share_is_left(0))
        if self.engine.is_repeatable:
            # The rule is asked each time that half of the groups have ended. The engine then stands still for their
            # scores, which is brief unless a reward waits for a server: those are waited for once a round.
            mostly_waits = any(task.scorer.mostly_waits for task in self.tasks.values() if task.weight)
            return self.ranks.gather(await own.when_share_is_left(0 if mostly_waits else 0.5))
        return await self.gather(await own.when_any_is_scored(None if self.ranks.size == 1 else _NEWS_SECONDS))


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
