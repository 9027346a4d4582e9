"""Compares experiments: before and after training, and with one another."""

from statistics import fmean, stdev
from typing import Any

from grpo_cli.evaluation.statistics import paired_difference, share
from grpo_cli.records import mean
from grpo_cli.reporting.pools import Experiment, Scores


def _difference(first: Scores, second: Scores) -> dict[str, Any] | None:
    shared = [problem for problem in first if problem in second]
    if not shared:
        return None
    return {**paired_difference([first[p] for p in shared], [second[p] for p in shared]), "problems": len(shared)}


def compare(experiments: list[Experiment]) -> list[dict[str, Any]]:
    """A row per experiment. Intervals are over problems; the spread is the std of the seeds' accuracies."""
    rows, baseline = [], experiments[0].scores(experiments[0].latest_step)
    for experiment in experiments:
        step = experiment.latest_step
        before, after = experiment.scores(0), experiment.scores(step)
        accuracies = [run.evaluations[step]["accuracy"] for run in experiment.runs] if step and after else []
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
                "problems": len(after),
                **{
                    name: [experiment.figure(name, 0), experiment.figure(name, step)]
                    for name in ("strict_accuracy", "reward")
                },
                "before": share(list(before.values())) if before else None,
                "after": share(list(after.values())) if after else None,
                "seed_spread": stdev(accuracies) if len(accuracies) > 1 else None,
                "gain": _difference(before, after),
                "against_first": _difference(baseline, after) if experiment is not experiments[0] else None,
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
