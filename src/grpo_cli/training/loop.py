"""The training loop: sample and score a batch, turn it into updates, take them, and record the step."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from grpo_cli.evaluation.evaluator import Evaluator
from grpo_cli.reporting.metrics import Stopwatch, batch_metrics, sampled_tokens
from grpo_cli.rollout.feed import Feed
from grpo_cli.system import signals
from grpo_cli.training.checkpoints import Progress
from grpo_cli.training.recorder import Recorder
from grpo_cli.training.trainer import Trainer

log = logging.getLogger(__name__)


@dataclass
class Loop:
    feed: Feed
    trainer: Trainer
    evaluator: Evaluator
    recorder: Recorder | None  # rank 0's alone
    steps: int
    eval_every: int
    gives_up_at: Callable[[int], bool]  # whether the evaluations up to a step end the run

    def run(self, progress: Progress, already_evaluated: bool) -> None:
        if self._evaluates_at(progress.step) and not already_evaluated:
            self._evaluate(progress.step)
        for step in range(progress.step + 1, self.steps + 1):
            signals.raise_if_signalled()
            if self._evaluates_at(step - 1) and self.gives_up_at(step - 1):
                log.info("Stopping at step %d: the evaluations show no gain (eval.patience).", step - 1)
                return
            timed = Stopwatch()
            with timed("sample"):
                batch = self.feed.next_batch(step)
            with timed("estimate"):
                updates = self.trainer.prepare(batch, step)
            with timed("update"):
                metrics = self.trainer.update(updates, step)

            with timed("sample"):
                position = self.feed.after_update(step, may_sample=step < self.steps and not self._evaluates_at(step))
            progress = Progress(
                step, progress.num_tokens + sampled_tokens(batch) + position.tokens_ahead, position.state
            )
            if self.recorder:
                timed.split("sample", "grade", batch.metrics["time/grade"] or 0.0)
                metrics = batch_metrics(batch) | metrics
                self.recorder.step(progress, batch, updates.advantages, metrics, timed, self._evaluates_at(step))
            if self._evaluates_at(step):
                self._evaluate(step)

    def _evaluates_at(self, step: int) -> bool:
        return self.eval_every > 0 and (step % self.eval_every == 0 or step == self.steps)

    def _evaluate(self, step: int) -> None:
        summary, groups = self.evaluator.evaluate(version=step)
        if self.recorder:
            self.recorder.evaluation(step, summary, groups)
