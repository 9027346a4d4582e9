"""Reads runs, pools those that differ only in their seed, and compares the pools."""

import json
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from grpo_cli.config.keys import HOUSEKEEPING, Settings
from grpo_cli.evaluation.statistics import paired_difference, share
from grpo_cli.evaluation.summary import mean
from grpo_cli.runs.folder import Evaluations, RunFolder
from grpo_cli.system import files

Scores = dict[str, float]  # by problem


@dataclass
class StoredRun:
    folder: RunFolder
    settings: Settings
    status: str
    metrics: list[dict[str, Any]]
    evaluations: Evaluations

    @classmethod
    def read(cls, folder: RunFolder) -> "StoredRun":
        info, settings = folder.info(), folder.settings()
        settings |= {"data.fingerprint": info["data_fingerprint"], "code": [f["sha256"][:8] for f in info["code"]]}
        return cls(folder, settings, info["status"], files.read_rows(folder.metrics_file), folder.evaluations())

    def scores(self, step: int | None) -> Scores:
        """The share correct for each problem."""
        if step not in self.evaluations or self.evaluations[step]["accuracy"] is None:
            return {}
        verdicts = defaultdict(list)
        for row in files.read_rows(self.folder.eval_file(step, ".jsonl")):
            verdicts[json.dumps([row["prompt"], row["answer"]])].append(bool(row["correct"]))
        return {problem: fmean(values) for problem, values in verdicts.items()}


@dataclass
class Pool:
    label: str
    runs: list[StoredRun]

    @property
    def latest_step(self) -> int | None:
        """The last at which every seed was evaluated, so that a running sweep mixes no steps."""
        return max(set.intersection(*(set(run.evaluations) for run in self.runs)) - {0}, default=None)

    def scores(self, step: int | None) -> Scores:
        """Each problem's mean over the seeds."""
        each = [run.scores(step) for run in self.runs]
        return {p: fmean(scores[p] for scores in each) for p in each[0] if all(p in scores for scores in each)}

    def figure(self, name: str, step: int | None) -> float | None:
        return mean(run.evaluations[step].get(name) for run in self.runs if step in run.evaluations)


def differing_settings(runs: list[StoredRun]) -> list[str]:
    keys = dict.fromkeys(key for run in runs for key in run.settings if not key.startswith(("seed", *HOUSEKEEPING)))
    return [key for key in keys if len({repr(run.settings.get(key)) for run in runs}) > 1]


def pool_runs(runs: list[StoredRun]) -> list[Pool]:
    keys = differing_settings(runs)
    members: dict[str, list[StoredRun]] = defaultdict(list)
    for run in runs:
        members[repr([run.settings.get(key) for key in keys])].append(run)
    # The fewest keys that still tell the pools apart.
    naming: list[str] = []

    def label(run: StoredRun, by: list[str]) -> str:
        return ",".join(f"{key.removesuffix('.name')}={run.settings.get(key)}" for key in by)

    def distinct(by: list[str]) -> int:
        return len({label(run, by) for run in runs})

    for key in keys:
        if distinct([*naming, key]) > distinct(naming):
            naming.append(key)
    return [Pool(label(group[0], naming or ["algo.name"]), group) for group in members.values()]


def _difference(first: Scores, second: Scores) -> dict[str, Any] | None:
    shared = [problem for problem in first if problem in second]
    if not shared:
        return None
    return {**paired_difference([first[p] for p in shared], [second[p] for p in shared]), "problems": len(shared)}


def compare(pools: list[Pool]) -> list[dict[str, Any]]:
    """A row per pool. Intervals are over problems; the spread is the std of the seeds' accuracies."""
    rows, baseline = [], pools[0].scores(pools[0].latest_step)
    for pool in pools:
        step = pool.latest_step
        before, after = pool.scores(0), pool.scores(step)
        accuracies = [run.evaluations[step]["accuracy"] for run in pool.runs] if step and after else []
        last = [run.metrics[-1] for run in pool.runs if run.metrics]
        rewards = [row["reward"] for run in pool.runs for row in run.metrics[-5:]]
        rows.append(
            {
                "label": pool.label,
                "runs": [str(run.folder.path) for run in pool.runs],
                "status": "/".join(sorted({run.status for run in pool.runs})),
                "steps": min(len(run.metrics) for run in pool.runs),
                "num_tokens": round(fmean(row["num_tokens"] for row in last)) if last else 0,
                "seconds": fmean(sum(row["step_time"] for row in run.metrics) for run in pool.runs),
                "late_reward": mean(rewards),
                "eval_step": step,
                "problems": len(after),
                **{name: [pool.figure(name, 0), pool.figure(name, step)] for name in ("strict_accuracy", "reward")},
                "before": share(list(before.values())) if before else None,
                "after": share(list(after.values())) if after else None,
                "seed_spread": stdev(accuracies) if len(accuracies) > 1 else None,
                "gain": _difference(before, after),
                "against_first": _difference(baseline, after) if pool is not pools[0] else None,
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
        return f"{value} [{low}, {high}]" + (f" on {estimate['problems']} shared problems" if fewer else "")

    def change(pair: list[float | None], form: str) -> str:
        return "" if None in pair else " to ".join(f"{value:{form}}" for value in pair)

    columns = {
        "run": [row["label"] for row in rows],
        "before, %": [points(row, "before") for row in rows],
        "after, %": [points(row, "after") for row in rows],
        "gain": [points(row, "gain", "+.1f") for row in rows],
        "against the first": [points(row, "against_first", "+.1f") for row in rows],
        "seeds": [str(len(row["runs"])) for row in rows],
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
