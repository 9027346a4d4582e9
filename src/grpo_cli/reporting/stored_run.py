"""What a report reads of a folder: a training run, a fork of one, or the evaluations of a run's checkpoints."""

import contextlib
import json
import logging
import os
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from grpo_cli.config.checks import with_defaults
from grpo_cli.config.keys import Settings, has_tag
from grpo_cli.errors import UsageError
from grpo_cli.messages import warn_once
from grpo_cli.records import TaskName
from grpo_cli.runs import history, lock
from grpo_cli.runs.folder import RunFolder
from grpo_cli.runs.history import Evaluations
from grpo_cli.settings import HOUSEKEEPING

log = logging.getLogger(__name__)
Scores = dict[str, float]  # by problem
Row = dict[str, Any]  # a step's metrics


@dataclass(frozen=True)
class Fork:
    """Where a run left its parent."""

    parent: Path
    step: int
    seconds: float  # that its ancestors had trained by then
    metrics: Row | None  # the parent's, at that step
    changed: list[str]  # the keys of the settings
    origin: str  # equal for parents that are seeds of one experiment
    parent_seeds: tuple[Any, ...]
    parent_algo: str | None = None  # if the parent is still there


@dataclass
class StoredRun:
    folder: RunFolder
    settings: Settings
    status: str
    metrics: list[Row]
    evaluations: Evaluations
    own_metrics: list[str]  # those that a user's objective has logged
    fork: Fork | None = None
    evaluated_run: Path | None = None  # if this is the folder of `eval --checkpoint all`
    task: TaskName = None  # the one that it is narrowed to

    @classmethod
    def read(cls, folder: RunFolder) -> "StoredRun":
        info = folder.info_if_readable()
        saved, metrics, fork = folder.last_step(), history.metrics(folder), _fork(folder, info)
        if len(metrics) < max(saved, *(row["step"] for row in metrics), 0) - (fork.step if fork else 0):
            warn_once(log, f"{folder.metrics_file} lacks some steps, which the report leaves out.")
        return cls(
            folder,
            compared_settings(folder, info),
            info.get("status", "unknown"),
            metrics,
            history.evaluations(folder),
            info.get("own_metrics") or [],
            fork,
            Path(info["evaluated_run"]) if info.get("evaluated_run") else None,
        )

    @property
    def tasks(self) -> list[str]:
        return [key.split(".")[1] for key in self.settings if re.fullmatch(r"tasks\.[^.]+\.weight", key)]

    @property
    def start(self) -> int:
        """The step after which its own begin."""
        return self.fork.step if self.fork else 0

    @property
    def curve(self) -> list[Row]:
        """The metrics, with the `seconds` of training until each step. A fork's begin with its parent's point."""
        seconds = self.fork.seconds if self.fork else 0.0
        rows = [self.fork.metrics | {"seconds": seconds}] if self.fork and self.fork.metrics else []
        for row in self.metrics:
            seconds += row["step_time"]
            rows.append(row | {"seconds": seconds})
        return rows

    @property
    def experiment(self) -> str:
        """What is equal for the seeds of one experiment. Another seed for an evaluation is no other training."""
        if self.evaluated_run:
            return repr([self.evaluated_run, self.settings["seed"], _experiment(self.settings, None)])
        return _experiment(self.settings, self.fork)

    @property
    def seeds(self) -> tuple[Any, ...]:
        """Its ancestors' seeds and its own."""
        return _seeds(self.settings, self.fork)

    def of_task(self, task: str) -> "StoredRun":
        """The run with one task's metrics and evaluations in place of the whole's."""
        prefix, shared = f"tasks/{task}/", ("step", "num_tokens", "step_time")

        def narrowed(row: Row) -> Row:
            own = (name for name in row if name in shared or name.startswith(prefix))
            return {"reward": None} | {name.removeprefix(prefix): row[name] for name in own}

        fork = self.fork and replace(self.fork, metrics=self.fork.metrics and narrowed(self.fork.metrics))
        metrics, evaluations = list(map(narrowed, self.metrics)), history.evaluations(self.folder, task)
        return replace(self, metrics=metrics, evaluations=evaluations, fork=fork, task=task)

    def scores(self, step: int | None) -> Scores:
        """The share correct for each problem."""
        if step not in self.evaluations or self.evaluations[step]["accuracy"] is None:
            return {}
        verdicts = defaultdict(list)
        tasks = self.evaluations[step].get("tasks", {})
        left_out = {task for task, summary in tasks.items() if summary["accuracy"] is None}
        for row in history.verdicts_at(self.folder, step):
            if (task := row.get("task")) not in left_out and self.task in (None, task):
                # In the whole, two tasks may share a problem. Alone, a task pairs with any run on the same problems.
                problem = [row["prompt"], row["answer"], task if len(tasks) > 1 else None]
                if "turns" in row and row["answer"] is None:  # a reset may make different games that begin alike
                    problem[:2] = row["columns"], row["row"]
                verdicts[json.dumps(problem)].append(bool(row["correct"]))
        return {problem: fmean(values) for problem, values in verdicts.items()}


def read_runs(folders: list[RunFolder]) -> list[StoredRun]:
    """The runs, with the status `killed` where run.json says `running` and nothing is.

    The writers are looked for first, so that a run which ends meanwhile is read with its last status.
    """
    running = (folder.path for folder in folders if folder.info_as_stored().get("status") == "running")
    abandoned = lock.without_a_writer(running)
    return [
        replace(run, status="killed") if run.status == "running" and run.folder.path in abandoned else run
        for run in map(StoredRun.read, folders)
    ]


def has_steps(folder: RunFolder) -> bool:
    """Whether a report can show the folder: it is of `train`, or of `eval --checkpoint all`."""
    return bool(folder.last_step() or (info := folder.info()).get("command") == "train" or info.get("evaluated_run"))


def compared_settings(folder: RunFolder, info: dict[str, Any]) -> Settings:
    """The settings, with the hashes of the data and of the user's code."""
    code = [file["sha256"][:8] for file in info.get("code", [])]
    settings = with_defaults(folder.settings()) | {"data.fingerprint": info.get("data_fingerprint"), "code": code}
    return settings | {"model.adapter": None} if info.get("evaluated_run") else settings  # it has had many


def defines_an_experiment(key: str) -> bool:
    return key != "seed" and not has_tag(key, HOUSEKEEPING)


def _experiment(settings: Settings, fork: Fork | None) -> str:
    own = {key: settings[key] for key in sorted(settings) if defines_an_experiment(key) and settings[key] is not None}
    return repr([own, fork and (fork.origin, fork.step)])


def _seeds(settings: Settings, fork: Fork | None) -> tuple[Any, ...]:
    return *(fork.parent_seeds if fork else ()), settings["seed"]


def _fork(folder: RunFolder, info: dict[str, Any], descendants: tuple[Path, ...] = ()) -> Fork | None:
    """A fork's own settings do not say what its parent's were, so only the parent can show that two have one origin.

    Of a parent that is gone there is the path, which for the seeds of a sweep differs in nothing but `seed=`.
    """
    if not (record := info.get("forked_from")):
        return None
    path, descendants = Path(record["run"]), (*descendants, folder.path)
    origin = re.sub(r"\bseed=\d+", "seed=", str(path))
    fork = Fork(path, record["step"], record["seconds"], record["metrics"], record["changed"], origin, (path,))
    moved = Path(os.path.normpath(folder.path / os.path.relpath(path, info.get("folder", folder.path))))
    for parent in [RunFolder(place) for place in dict.fromkeys([moved, path]) if place not in descendants]:
        with contextlib.suppress(UsageError, OSError):
            if (stored := parent.info_as_stored()) and _has_made(parent, fork.metrics):
                settings, earlier = compared_settings(parent, stored), _fork(parent, stored, descendants)
                origin = str(hash(_experiment(settings, earlier)))  # or it would double with each link of a chain
                seeds, algo = _seeds(settings, earlier), settings["algo.name"]
                return replace(fork, parent=parent.path, origin=origin, parent_seeds=seeds, parent_algo=algo)
    return fork


def _has_made(folder: RunFolder, row: Row | None) -> bool:
    """Another run may have taken a parent's place."""
    return row is None or any(own["step_time"] == row["step_time"] for own in history.metrics(folder))
