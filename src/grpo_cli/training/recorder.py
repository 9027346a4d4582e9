"""Rank 0's record of a run: metrics, samples, evaluations and checkpoints, a whole step at a time."""

import logging
from typing import Any, Self

from grpo_cli.config.schema import Config
from grpo_cli.errors import RunError
from grpo_cli.records import Group, Metrics, Rollout
from grpo_cli.reporting.console import StepLines
from grpo_cli.reporting.health import Health
from grpo_cli.reporting.metrics import Stopwatch
from grpo_cli.reporting.wandb_log import WandbLog
from grpo_cli.runs.folder import RunFolder, sample_rows
from grpo_cli.system import files, signals
from grpo_cli.training import checkpoints
from grpo_cli.training.checkpoints import Progress, Snapshot
from grpo_cli.training.learner import Learner

log = logging.getLogger(__name__)


class Recorder:
    """However its block ends, the last whole step is saved."""

    def __init__(self, folder: RunFolder, config: Config, learner: Learner) -> None:
        self.folder, self.config, self.learner = folder, config, learner
        self.lines = StepLines(config.train.steps)
        self.health = Health(config, files.read_rows(folder.metrics_file))
        self.wandb = WandbLog(config, folder)
        self._unsaved: Snapshot | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with signals.held():
            try:
                self._save()
            except RunError as failure:
                log.warning("%s", failure)
            if error and (step := self.folder.last_step()):
                log.info("Step %d is saved. To resume, run the same command with run.dir=%s", step, self.folder.path)
            if error:
                self.wandb.close(error)
        if not error:  # a long upload may be stopped
            self.wandb.close(None)

    def step(self, progress: Progress, rollout: Rollout, metrics: Metrics, timed: Stopwatch, evaluates: bool) -> None:
        step, train = progress.step, self.config.train
        metrics = {"step": step, "num_tokens": progress.num_tokens} | metrics
        samples = sample_rows(rollout.sampled)
        with signals.held():
            files.write_rows(self.folder.samples_file(step), samples)
            self._unsaved = None  # freed first, so that two copies never exist
            with timed("snapshot"):
                snapshot = checkpoints.take_snapshot(progress, self.learner)
            metrics |= timed.metrics()
            files.append_row(self.folder.metrics_file, metrics)
            self._unsaved = snapshot
            self.lines.show(step, metrics)
            if evaluates or step % train.save_every == 0 or step == train.steps:
                self._save()
                self.folder.prune(train.keep_checkpoints)
        self.health.observe(metrics)
        self.wandb.log(step, metrics, samples)

    def evaluation(self, step: int, summary: dict[str, Any], groups: list[Group]) -> None:
        with signals.held():
            files.write_rows(self.folder.eval_file(step, ".jsonl"), sample_rows(groups))
            files.write_json(self.folder.eval_file(step), summary)
            self.folder.prune(self.config.train.keep_checkpoints)
        figures = {name: summary[name] for name in ("reward", *summary["intervals"]) if summary[name] is not None}
        shown = (f"{name} {figures[name]:.3f}" for name in ("accuracy", "reward") if name in figures)
        log.info("eval at step %d: %s on %d problems", step, ", ".join(shown), summary["problems"])
        self.wandb.log(step, {f"eval/{name}": value for name, value in figures.items()})

    def _save(self) -> None:
        snapshot, self._unsaved = self._unsaved, None
        if snapshot:
            checkpoints.save(snapshot, self.folder.checkpoint(snapshot.progress.step), self.learner.policy)
