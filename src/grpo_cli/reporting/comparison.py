"""Compares stored runs, before and after training and with one another. Those that differ only in seed count as one."""

import json
import logging
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from statistics import fmean, stdev
from typing import Any

import numpy as np

from grpo_cli.config.checks import with_defaults
from grpo_cli.config.keys import Settings, has_tag
from grpo_cli.evaluation.statistics import Estimate, across_seeds, paired_difference, share
from grpo_cli.messages import warn_once
from grpo_cli.records import TaskName, mean
from grpo_cli.reporting.console import basis_of
from grpo_cli.runs import history
from grpo_cli.runs.folder import RunFolder
from grpo_cli.runs.history import Evaluations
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
        info, settings, metrics = folder.info_if_readable(), with_defaults(folder.settings()), history.metrics(folder)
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

    def by_seed(self, step: int | None) -> list[Scores]:
        """Runs with one seed are no independent tries, and count as one."""
        seeds: dict[int, list[Scores]] = defaultdict(list)
        for run in self.runs:
            seeds[run.settings["seed"]].append(run.scores(step))
        return [_means(own) for own in seeds.values()]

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


def _means(each: list[Scores]) -> Scores:
    return {p: fmean(scores[p] for scores in each) for p in each[0] if all(p in scores for scores in each)}


def _accuracy(seeds: list[Scores]) -> Estimate | None:
    if not (means := _means(seeds)):
        return None
    estimate = share(list(means.values()))
    return across_seeds(estimate, [[[own[p] for p in means] for own in seeds]], (0, 1)) if len(seeds) > 1 else estimate


def difference(first: list[Scores], second: list[Scores], same_runs: bool = False) -> dict[str, Any] | None:
    """Second minus first, each given by seed. With a single seed on either side, it is only of these checkpoints."""
    means = _means(first), _means(second)
    if not (shared := [problem for problem in means[0] if problem in means[1]]):
        return None
    estimate = paired_difference(*([own[problem] for problem in shared] for own in means))
    if covers_seeds := min(len(first), len(second)) > 1:
        before, after = (np.array([[own[problem] for problem in shared] for own in side]) for side in (first, second))
        estimate = across_seeds(estimate, [after - before] if same_runs else [before, after], (-1, 1))
    return {**estimate, "problems": len(shared), "covers_seeds": covers_seeds}


def compare(experiments: list[Experiment]) -> list[dict[str, Any]]:
    """A row per experiment. The spread is the std of the seeds' accuracies."""
    rows, baseline = [], experiments[0].by_seed(experiments[0].latest_step)
    for experiment in experiments:
        step = experiment.latest_step
        before, after = experiment.by_seed(0), experiment.by_seed(step)
        accuracies = [fmean(own.values()) for own in after] if all(after) else []
        evaluated = [run.evaluations[step] for run in experiment.runs] if step else []
        last = [run.metrics[-1] for run in experiment.runs if run.metrics]
        rewards = [row["reward"] for run in experiment.runs for row in run.metrics[-5:]]
        rows.append(
            {
                "label": experiment.label,
                "runs": [str(run.folder.path) for run in experiment.runs],
                "status": "/".join(sorted({run.status for run in experiment.runs})),
                "steps": min(run.metrics[-1]["step"] if run.metrics else 0 for run in experiment.runs),
                "num_tokens": round(fmean(row["num_tokens"] for row in last)) if last else 0,
                "seconds": fmean(sum(row["step_time"] for row in run.metrics) for run in experiment.runs),
                "late_reward": mean(rewards),
                "eval_step": step,
                "problems": len(_means(after)),
                "seeds": len(after),
                "decided_by": evaluated[0].get("decided_by") if accuracies else None,
                "basis": "; ".join(basis_of(max(evaluated, key=lambda each: each.get("trained_on") or 0)))
                if evaluated
                else None,
                "no_accuracy": next(filter(None, (each.get("no_accuracy") for each in evaluated)), None),
                **{
                    name: [experiment.figure(name, 0), experiment.figure(name, step)]
                    for name in ("strict_accuracy", "reward")
                },
                "before": _accuracy(before),
                "after": _accuracy(after),
                "seed_spread": stdev(accuracies) if len(accuracies) > 1 else None,
                "gain": difference(before, after, same_runs=True),
                "against_first": difference(baseline, after) if experiment is not experiments[0] else None,
            }
        )
    return rows


def as_table(rows: list[dict[str, Any]]) -> list[list[str]]:
    """The comparison as text cells under a header, without the columns that are empty."""

    def points(row: dict[str, Any], name: str, form: str = ".1f") -> str:
        if (estimate := row[name]) is None:
            return ""
        value, low, high = (f"{100 * estimate[key]:{form}}" for key in ("value", "low", "high"))
        fewer = estimate.get("problems", row["problems"]) < row["problems"]
        notes = [f" on {estimate['problems']} shared problems"] if fewer else []
        notes += [" for these checkpoints"] if name == "against_first" and not estimate["covers_seeds"] else []
        return f"{value} [{low}, {high}]" + "".join(notes)

    def change(pair: list[float | None], form: str) -> str:
        return "" if None in pair else " to ".join(f"{value:{form}}" for value in pair)

    columns = {
        "run": [row["label"] for row in rows],
        "before, %": [points(row, "before") for row in rows],
        "after, %": [points(row, "after") for row in rows],
        "gain": [points(row, "gain", "+.1f") for row in rows],
        "against the first": [points(row, "against_first", "+.1f") for row in rows],
        "seeds": [str(row["seeds"]) for row in rows],
        "seed std": ["" if row["seed_spread"] is None else f"{100 * row['seed_spread']:.1f}" for row in rows],
        "status": [row["status"] for row in rows],
        "steps": [str(row["steps"]) for row in rows],
        "eval step": ["" if row["eval_step"] in (None, row["steps"]) else str(row["eval_step"]) for row in rows],
        "strict": [change(row["strict_accuracy"], ".0%") for row in rows],
        "eval reward": [change(row["reward"], ".3f") for row in rows],
        "late reward": ["" if row["late_reward"] is None else f"{row['late_reward']:.3f}" for row in rows],
        "tokens": [f"{row['num_tokens']:,}" for row in rows],
        "minutes": [f"{row['seconds'] / 60:.1f}" for row in rows],
    }
    return [list(line) for line in zip(*([name, *cells] for name, cells in columns.items() if any(cells)), strict=True)]


def notes_on(rows: list[dict[str, Any]]) -> list[str]:
    """What must be known to read the table."""
    labels = defaultdict(list)
    for row in (row for row in rows if row["basis"]):
        labels[f"{row['basis']}." + f" There is no accuracy. {row['no_accuracy']}" * bool(row["no_accuracy"])].append(
            row["label"]
        )
    notes = [
        f"Evaluated on {basis}" if len(labels) == 1 else f"{'; '.join(own)}: {basis}" for basis, own in labels.items()
    ]
    notes.append("Brackets are 95% intervals over problems and seeds. Differences are in points, on the same problems.")
    if any(row["seeds"] == 1 for row in rows):
        notes.append("With one seed, an interval speaks of that checkpoint, and not of its algorithm or its settings.")
    return notes
