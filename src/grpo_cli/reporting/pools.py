"""Reads stored runs, and experiments those that differ only in their seed."""

import json
import logging
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from grpo_cli.config.keys import has_tag
from grpo_cli.config.trees import Settings
from grpo_cli.messages import warn_once
from grpo_cli.records import TaskName, mean
from grpo_cli.runs import history
from grpo_cli.runs.folder import RunFolder
from grpo_cli.runs.history import Evaluations
from grpo_cli.runs.resuming import as_of_today
from grpo_cli.settings import HOUSEKEEPING

log = logging.getLogger(__name__)
Scores = dict[str, float]  # by problem


@dataclass
class StoredRun:
    folder: RunFolder
    settings: Settings
    status: str
    metrics: list[dict[str, Any]]
    evaluations: Evaluations
    task: TaskName = None  # the one that it is narrowed to

    @classmethod
    def read(cls, folder: RunFolder) -> "StoredRun":
        info, settings, metrics = folder.info_if_readable(), as_of_today(folder.settings()), history.metrics(folder)
        code = [file["sha256"][:8] for file in info.get("code", [])]
        settings |= {"data.fingerprint": info.get("data_fingerprint"), "code": code}
        if len(metrics) < max(folder.last_step(), *(row["step"] for row in metrics), 0):
            warn_once(log, f"{folder.metrics_file} lacks some steps, which the report leaves out.")
        return cls(folder, settings, info.get("status", "unknown"), metrics, history.evaluations(folder))

    @property
    def tasks(self) -> list[str]:
        return [key.split(".")[1] for key in self.settings if re.fullmatch(r"tasks\.[^.]+\.weight", key)]

    def of_task(self, task: str) -> "StoredRun":
        """The run with one task's metrics and evaluations in place of the whole's."""
        prefix, shared = f"tasks/{task}/", ("step", "num_tokens", "step_time")
        metrics = [
            {"reward": None}
            | {
                name.removeprefix(prefix): value
                for name, value in row.items()
                if name in shared or name.startswith(prefix)
            }
            for row in self.metrics
        ]
        return replace(self, metrics=metrics, evaluations=history.evaluations(self.folder, task), task=task)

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


@dataclass
class Experiment:
    """Runs that differ only in their seed."""

    label: str
    runs: list[StoredRun]
    number: int  # among the report's experiments, which gives it its colour

    @property
    def latest_step(self) -> int | None:
        """The last step at which every seed was evaluated, so that a running sweep mixes no steps."""
        return max(set.intersection(*(set(run.evaluations) for run in self.runs)) - {0}, default=None)

    def scores(self, step: int | None) -> Scores:
        """Each problem's mean over the seeds."""
        each = [run.scores(step) for run in self.runs]
        return {p: fmean(scores[p] for scores in each) for p in each[0] if all(p in scores for scores in each)}

    def figure(self, name: str, step: int | None) -> float | None:
        return mean(run.evaluations[step].get(name) for run in self.runs if step in run.evaluations)


def differing_settings(runs: list[StoredRun]) -> list[str]:
    keys = dict.fromkeys(
        key for run in runs for key in run.settings if key != "seed" and not has_tag(key, HOUSEKEEPING)
    )
    return [key for key in keys if len({repr(run.settings.get(key)) for run in runs}) > 1]


def experiments_by_task(experiments: list[Experiment]) -> dict[str, list[Experiment]]:
    """For each task, the experiments that have it, narrowed to it."""
    tasks = sorted({task for experiment in experiments for task in experiment.runs[0].tasks})
    return {
        task: [
            replace(experiment, runs=[run.of_task(task) for run in experiment.runs])
            for experiment in experiments
            if task in experiment.runs[0].tasks
        ]
        for task in tasks
    }


def experiments_of(runs: list[StoredRun]) -> list[Experiment]:
    """The experiments, each labelled with the settings that set it apart."""
    keys = differing_settings(runs)
    members: dict[str, list[StoredRun]] = defaultdict(list)
    for run in runs:
        members[repr([run.settings.get(key) for key in keys])].append(run)
    # The fewest keys that still tell the experiments apart.
    naming: list[str] = []

    def label(run: StoredRun, by: list[str]) -> str:
        return ",".join(f"{key.removesuffix('.name')}={run.settings.get(key)}" for key in by)

    def distinct(by: list[str]) -> int:
        return len({label(run, by) for run in runs})

    for key in keys:
        if distinct([*naming, key]) > distinct(naming):
            naming.append(key)
    return [
        Experiment(label(group[0], naming or ["algo.name"]), group, number)
        for number, group in enumerate(members.values())
    ]
