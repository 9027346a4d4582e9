"""Rank 0's record of a run: metrics, samples, evaluations and checkpoints, a whole step at a time."""

import json
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from grpo_cli.errors import RunError
from grpo_cli.model.facts import ModelFacts
from grpo_cli.records import LOGGED, Batch, Group, Metrics, TaskName
from grpo_cli.reporting.console import StepLines, show_evaluation
from grpo_cli.reporting.dashboards import Dashboard
from grpo_cli.reporting.health import Health
from grpo_cli.reporting.metrics import batch_metrics
from grpo_cli.rewards.scorer import Scorer
from grpo_cli.runs import checkpoints, history
from grpo_cli.runs.checkpoints import Snapshot
from grpo_cli.runs.folder import RunFolder
from grpo_cli.runs.samples import sample_rows, write_samples
from grpo_cli.system import files, signals
from grpo_cli.training.examples import Updates
from grpo_cli.training.loop import Progress, Stopwatch
from grpo_cli.training.settings import TrainSettings
from grpo_cli.training.trainer import Trainer

log = logging.getLogger(__name__)
# The names of metrics that not every row has yet, or that not every run has.
_OURS_AT_TIMES = re.compile(
    r"(kl|step_time)$|(budget|completions|critic|episodes|eval|logged|memory|rewards|tasks|teacher|time|tools)/"
)
OnStep = Callable[[Metrics], object]


class Recorder:
    """A context manager. However its block ends, the last whole step is saved."""

    def __init__(
        self,
        folder: RunFolder,
        settings: TrainSettings,
        evaluates_at: Callable[[int], bool],
        trainer: Trainer,
        health: Health,
        dashboard: Dashboard,
        scorers: Mapping[TaskName, Scorer],
        facts: ModelFacts,
        sample_groups: int | None = None,
        listeners: Sequence[OnStep] = (),
    ) -> None:
        self.folder, self.settings, self.evaluates_at, self.trainer = folder, settings, evaluates_at, trainer
        self.health, self.dashboard, self.lines = health, dashboard, StepLines(settings.steps)
        self.scorers, self.facts, self.sample_groups = scorers, facts, sample_groups
        self.listeners, self._own_metrics = listeners, set[str]()
        self._unsaved: Snapshot | None = None
        self._doubts: dict[str, str] = {}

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
                self.dashboard.close(error)
        if not error:  # a long upload may be stopped
            self.dashboard.close(None)

    def step(self, progress: Progress, batch: Batch, updates: Updates, metrics: Metrics, timed: Stopwatch) -> None:
        """Writes a step's samples and metrics, and its checkpoint if one is due."""
        step, train = progress.step, self.settings
        timed.split("sample", "grade", batch.metrics["time/grade"] or 0.0)
        metrics = {"step": step, "num_tokens": progress.num_tokens} | batch_metrics(batch, self.scorers) | metrics
        with signals.held():
            metrics = self._with_own_names(metrics)
            self._keep_doubts(step)
            write_samples(self.folder.samples_file(step), sample_rows(self._logged(batch), updates.advantages))
            self._unsaved = None  # freed first, so that two copies never exist
            with timed("snapshot"):
                snapshot = checkpoints.take_snapshot(progress, self.trainer)
            metrics |= timed.metrics()
            files.append_row(self.folder.metrics_file, metrics)
            self._unsaved = snapshot
            self.lines.show(step, metrics)
            if self.evaluates_at(step) or step % train.save_every == 0 or step == train.steps:
                self._save()
                history.prune(self.folder, train.keep_checkpoints)
        self.health.observe(metrics, batch)
        self.dashboard.log(step, metrics, sample_rows(batch.sampled, updates.advantages))
        for listener in self.listeners:
            listener(json.loads(files.json_line(metrics)))  # its own copy of the row, as the file has it

    def _with_own_names(self, metrics: Metrics) -> Metrics:
        """What an objective has logged gets the name that it gave, unless one of our metrics has that."""
        plain = {name: name.removeprefix(LOGGED) for name in metrics if name.startswith(LOGGED)}
        names = {name: own for name, own in plain.items() if own not in metrics and not _OURS_AT_TIMES.match(own)}
        if not (found := {names.get(name, name) for name in plain}) <= self._own_metrics:
            self._own_metrics |= found.union(self.folder.info().get("own_metrics", ()))
            self.folder.update_info(own_metrics=sorted(self._own_metrics))
        return {names.get(name, name): value for name, value in metrics.items()}

    def _logged(self, batch: Batch) -> list[Group]:
        """The groups whose responses are kept: the first ones, whatever their rewards."""
        return [group for group in batch.sampled if any(each.finished for each in group.episodes)][: self.sample_groups]

    def evaluation(self, step: int, summary: dict[str, Any], groups: list[Group]) -> None:
        with signals.held():
            self._keep_doubts(step)
            self.folder.write_evaluation(step, summary, sample_rows(groups, {}))
            history.prune(self.folder, self.settings.keep_checkpoints)
        show_evaluation(step, summary)
        self.dashboard.log_evaluation(step, summary)

    def _keep_doubts(self, step: int) -> None:
        """Why a task has no accuracy, which a resume or a later evaluation might not find out for itself.

        Where that shows only in training, the accuracies that were recorded until this step are void.
        """
        tasks = {task or "": each.correctness for task, each in self.scorers.items()}
        doubts = {task: doubt for task, each in tasks.items() if (doubt := each.why_no_accuracy)}
        if doubts != self._doubts:
            self._doubts = doubts
            late = {task: step for task in doubts if not tasks[task].doubt}
            self.folder.update_info(no_accuracy=doubts, void_until=self.folder.info().get("void_until", {}) | late)

    def _save(self) -> None:
        snapshot, self._unsaved = self._unsaved, None
        if snapshot:
            target, model = self.folder.checkpoint(snapshot.progress.step), self.trainer.actor.batcher.model
            checkpoints.save(snapshot, target, model, self.facts)
