"""The training loop."""

from dataclasses import dataclass

from grpo_cli.config.schema import Config
from grpo_cli.evaluation.evaluate import evaluate
from grpo_cli.records import Problem
from grpo_cli.reporting.metrics import Stopwatch, rollout_metrics, sampled_tokens
from grpo_cli.rollout.scheduler import Rollouts
from grpo_cli.system import signals
from grpo_cli.training.checkpoints import Progress
from grpo_cli.training.estimate import estimate
from grpo_cli.training.learner import Learner
from grpo_cli.training.recorder import Recorder


def evaluates_at(step: int, config: Config) -> bool:
    return config.eval.every > 0 and (step % config.eval.every == 0 or step == config.train.steps)


@dataclass
class Loop:
    config: Config
    rollouts: Rollouts
    learner: Learner
    recorder: Recorder | None  # rank 0's alone
    eval_problems: list[Problem]

    def run(self, progress: Progress, already_evaluated: bool) -> None:
        config = self.config
        if evaluates_at(progress.step, config) and not already_evaluated:
            self._evaluate(progress.step)
        for step in range(progress.step + 1, config.train.steps + 1):
            signals.raise_if_signalled()
            timed = Stopwatch()
            with timed("sample"):
                rollout = self.rollouts.collect(step)  # publish the adapter, sample, score
            with timed("estimate"):
                plan = estimate(rollout, step, config, self.learner.passes)
            with timed("update"):
                metrics = self.learner.learn(plan, step)

            progress = Progress(step, progress.num_tokens + sampled_tokens(rollout), self.rollouts.state)
            if self.recorder:
                metrics = rollout_metrics(rollout) | metrics
                self.recorder.step(progress, rollout, metrics, timed, evaluates_at(step, config))
            if evaluates_at(step, config):
                self._evaluate(step)

    def _evaluate(self, step: int) -> None:
        self.rollouts.publish(step)
        summary, groups = evaluate(self.rollouts.collector.generator, self.eval_problems, self.config)
        if self.recorder:
            self.recorder.evaluation(step, summary, groups)
