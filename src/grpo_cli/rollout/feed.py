"""Hands the training loop its batches. Here each is sampled as a whole; `pool_feed.py` has the standing pool's."""

from concurrent.futures import Future
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, Protocol

from grpo_cli.errors import RunError
from grpo_cli.records import Batch, Turn
from grpo_cli.rollout.rules import BatchRule
from grpo_cli.rollout.scheduler import Scheduler
from grpo_cli.rollout.turn_loop import Sampling
from grpo_cli.tasks.selection import Selector


@dataclass(frozen=True)
class Position:
    """Where sampling stands after a step."""

    state: dict[str, Any]  # for a checkpoint
    tokens_ahead: int = 0  # how many more tokens than before the step are sampled and wait for a later one


class Feed(Protocol):
    def next_batch(self, step: int) -> Batch:
        """Waits for the step's batch."""

    def after_update(self, step: int, may_sample: bool) -> Position:
        """Learns that the policy has changed. Unless `may_sample`, it leaves the engine free, as for an evaluation."""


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
        scheduler.load(step - 1)
        batch = self._ahead.result() if self._ahead else scheduler.batch(self.rule, self.sampling, step)
        for group in batch.sampled:
            self.selector.observe(group)
        self._state = self.selector.state() | self.rule.state()
        if self.staleness and is_all_stale(batch, step):
            batch = scheduler.engine.loop.run(scheduler.with_probe(batch, self.sampling))
        if self.staleness and step < self.last_step:
            self._ahead = scheduler.batch_in_background(self.rule, self.sampling, step + 1)
        scheduler.engine.rest()
        return within_bound(batch, step, self.staleness)

    def after_update(self, step: int, may_sample: bool) -> Position:
        return Position(self._state)
