"""Hands the training loop its batches: each made when it is asked for, or ahead while the one before it trains."""

from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from grpo_cli.errors import RunError
from grpo_cli.records import Batch
from grpo_cli.rollout.rules import BatchRule
from grpo_cli.rollout.scheduler import Scheduler
from grpo_cli.rollout.turn_loop import Sampling
from grpo_cli.tasks.selection import Selector


class BatchFeed:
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
        self.state: dict[str, Any] = {}  # for a checkpoint: as of the last batch handed over, not of the one ahead
        self._ahead: Future[Batch] | None = None

    def next_batch(self, step: int) -> Batch:
        self.scheduler.load(step - 1)
        batch = self._ahead.result() if self._ahead else self.scheduler.batch(self.rule, self.sampling, step)
        for group in batch.sampled:
            self.selector.observe(group)
        self.state = self.selector.state() | self.rule.state()
        if self.staleness and step < self.last_step:
            self._ahead = self.scheduler.batch_in_background(self.rule, self.sampling, step + 1)
        self.scheduler.engine.rest()

        turns = [turn for group in batch.sampled for episode in group.episodes for turn in episode.fresh_turns]
        oldest = min(turn.version for turn in turns if turn.version is not None)
        if step - 1 - oldest > self.staleness:
            raise RunError(f"Step {step} was sampled with the stale adapter of step {oldest}.")
        return replace(batch, metrics=batch.metrics | {"sampling/staleness/max": step - 1 - oldest})
