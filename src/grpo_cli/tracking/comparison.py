"""Reads runs, pools those that differ only in their seed, and compares the pools."""

import json
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

import yaml

from grpo_cli.config.schema import Settings, flatten
from grpo_cli.evaluation.statistics import paired_difference, share
from grpo_cli.tracking import files
from grpo_cli.tracking.run_folder import RunFolder

# These change no result, so they keep no two runs apart.
_INCIDENTAL = ("seed", "logger.", "train.save_every", "train.keep_checkpoints", "reward.workers")

Scores = dict[str, float]  # by problem


@dataclass
class Run:
    folder: RunFolder
    settings: Settings
    status: str
    metrics: list[dict[str, Any]]
    evaluations: dict[int, dict[str, Any]]

    @classmethod
    def read(cls, folder: RunFolder) -> "Run":
        info, settings = folder.info(), flatten(yaml.safe_load(folder.config_file.read_text(encoding="utf-8")))
        settings |= {"data.fingerprint": info["data_fingerprint"], "code": [f["sha256"][:8] for f in info["code"]]}
        return cls(folder, settings, info["status"], files.read_rows(folder.metrics_file), folder.evaluations())

    def scores(self, after: bool) -> Scores:
        """The share correct for each problem, before training or at the latest evaluation after it began."""
        step = max(self.evaluations, default=0) if after else 0
        if step not in self.evaluations or (after and not step) or self.evaluations[step]["accuracy"] is None:
            return {}
        verdicts = defaultdict(list)
        for row in files.read_rows(self.folder.eval_file(step, ".jsonl")):
            verdicts[json.dumps([row["prompt"], row["answer"]])].append(bool(row["correct"]))
        return {problem: fmean(values) for problem, values in verdicts.items()}


@dataclass
class Pool:
    label: str
    runs: list[Run]

    def scores(self, after: bool) -> Scores:
        """Each problem's mean over the seeds that were evaluated."""
        each = [scores for run in self.runs if (scores := run.scores(after))]
        shared = [problem for problem in (each[0] if each else ()) if all(problem in scores for scores in each)]
        return {problem: fmean(scores[problem] for scores in each) for problem in shared}


def differing_settings(runs: list[Run]) -> list[str]:
    keys = dict.fromkeys(key for run in runs for key in run.settings if not key.startswith(_INCIDENTAL))
    return [key for key in keys if len({repr(run.settings.get(key)) for run in runs}) > 1]


def pool_runs(runs: list[Run]) -> list[Pool]:
    keys = differing_settings(runs)
    members: dict[str, list[Run]] = defaultdict(list)
    for run in runs:
        members[repr([run.settings.get(key) for key in keys])].append(run)
    # The fewest keys that still tell the pools apart.
    naming: list[str] = []

    def label(run: Run, by: list[str]) -> str:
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
    rows, baseline = [], pools[0].scores(after=True)
    for pool in pools:
        before, after = pool.scores(after=False), pool.scores(after=True)
        accuracies = [fmean(scores.values()) for run in pool.runs if (scores := run.scores(after=True))]
        last = [run.metrics[-1] for run in pool.runs if run.metrics]
        rewards = [row["reward"] for run in pool.runs for row in run.metrics[-5:] if row["reward"] is not None]
        rows.append(
            {
                "label": pool.label,
                "runs": [str(run.folder.path) for run in pool.runs],
                "status": "/".join(sorted({run.status for run in pool.runs})),
                "steps": min(len(run.metrics) for run in pool.runs),
                "num_tokens": round(fmean(row["num_tokens"] for row in last)) if last else 0,
                "seconds": fmean(sum(row["step_time"] for row in run.metrics) for run in pool.runs),
                "reward": fmean(rewards) if rewards else None,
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

    def points(estimate: dict[str, float] | None, sign: str = "") -> str:
        form = f"{sign}.1f"
        value, low, high = (f"{100 * estimate[key]:{form}}" for key in ("value", "low", "high")) if estimate else "   "
        return f"{value} [{low}, {high}]" if estimate else ""

    columns = {
        "run": [row["label"] for row in rows],
        "seeds": [str(len(row["runs"])) for row in rows],
        "status": [row["status"] for row in rows],
        "steps": [str(row["steps"]) for row in rows],
        "tokens": [f"{row['num_tokens']:,}" for row in rows],
        "minutes": [f"{row['seconds'] / 60:.1f}" for row in rows],
        "late reward": ["" if row["reward"] is None else f"{row['reward']:.3f}" for row in rows],
        "before, %": [points(row["before"]) for row in rows],
        "after, %": [points(row["after"]) for row in rows],
        "seed std": ["" if row["seed_spread"] is None else f"{100 * row['seed_spread']:.1f}" for row in rows],
        "gain": [points(row["gain"], "+") for row in rows],
        "against the first": [points(row["against_first"], "+") for row in rows],
    }
    return [list(line) for line in zip(*([name, *cells] for name, cells in columns.items() if any(cells)), strict=True)]
