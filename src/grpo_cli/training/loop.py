"""The training loop: give the engine the policy's weights, sample and score a batch, and learn from it."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

from grpo_cli.records import Batch, Group, Metrics
from grpo_cli.rollout.feeds import Feed
from grpo_cli.rollout.scheduler import Scheduler
from grpo_cli.system import signals
from grpo_cli.training.examples import Updates
from grpo_cli.training.trainer import Trainer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Progress:
    """How far a run has come."""

    step: int = 0
    num_tokens: int = 0  # sampled
    collector: dict[str, Any] = field(default_factory=dict)  # the state of the selector, the batch rule and any pool
    backlog: int = 0  # the tokens of each unfinished episode that wait to be trained on


class Record(Protocol):
    """Where a run's steps and evaluations go."""

    def step(
        self, progress: Progress, batch: Batch, updates: Updates, metrics: Metrics, timed: "Stopwatch"
    ) -> None: ...

    def evaluation(self, step: int, summary: dict[str, Any], groups: list[Group]) -> None: ...


@dataclass
class Loop:
    scheduler: Scheduler
    feed: Feed
    trainer: Trainer
    evaluate: Callable[[], tuple[dict[str, Any], list[Group]]]  # with the weights that the engine has
    record: Record | None  # rank 0's alone
    steps: int
    evaluates_at: Callable[[int], bool]
    gives_up_at: Callable[[int], bool]  # whether the evaluations up to a step end the run

    def run(self, progress: Progress, already_evaluated: bool) -> None:
        if self.evaluates_at(progress.step) and not already_evaluated:
            self._evaluate(progress.step)
        for step in range(progress.step + 1, self.steps + 1):
            signals.raise_if_signalled()
            if self.evaluates_at(step - 1) and self.gives_up_at(step - 1):
                log.info("Stopping at step %d: the evaluations show no gain (eval.patience).", step - 1)
                return
            timed = Stopwatch()
            with timed("sample"):
                self.scheduler.sync_weights(version=step - 1)  # the adapter goes to the engine, unless it has it
                batch = self.feed.next_batch(step)  # groups of episodes, each with its reward
            with timed("estimate"):
                updates = self.trainer.prepare(batch, step, progress.backlog)  # advantages, weights, old log-probs
            with timed("update"):
                metrics = self.trainer.update(updates, step)  # the optimiser's steps
            with timed("sample"):
                position = self.feed.halt()
                if self.feed.can_start_early and step < self.steps and not self.evaluates_at(step):
                    self.scheduler.sync_weights(version=step)  # servers need not wait for the step's record
                    self.feed.start(step + 1)

            tokens = progress.num_tokens + sampled_tokens(batch) + position.tokens_ahead
            progress = Progress(step, tokens, position.state, updates.backlog)
            if self.record:
                self.record.step(progress, batch, updates, metrics, timed)
            if self.evaluates_at(step):
                self._evaluate(step)

    def _evaluate(self, step: int) -> None:
        self.scheduler.sync_weights(version=step)
        summary, groups = self.evaluate()
        if self.record:
            self.record.evaluation(step, summary, groups)


def sampled_tokens(batch: Batch) -> int:
    """The tokens that were sampled for this step, in the groups that it discarded too."""
    return sum(len(turn.ids) for group in batch.sampled for episode in group.episodes for turn in episode.fresh_turns)


class Stopwatch:
    """Times the phases of a step."""

    def __init__(self) -> None:
        self.started = time.perf_counter()
        self.phases: dict[str, float] = {}

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.phases[phase] = self.phases.get(phase, 0.0) + time.perf_counter() - start

    def split(self, phase: str, part: str, seconds: float) -> None:
        """Books some of a phase's time under another name."""
        self.phases[part] = min(seconds, self.phases[phase])
        self.phases[phase] -= self.phases[part]

    def metrics(self) -> Metrics:
        phases = {f"time/{phase}": seconds for phase, seconds in self.phases.items()}
        return {"step_time": time.perf_counter() - self.started, **phases}
