"""Compares experiments, before and after training and with one another: the rows, their table and its notes."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean, stdev
from typing import Any

import numpy as np

from grpo_cli.evaluation.statistics import Estimate, across_seeds, paired_difference, share
from grpo_cli.records import mean
from grpo_cli.reporting.console import basis_of
from grpo_cli.reporting.experiments import Experiment, mean_scores
from grpo_cli.reporting.stored_run import Scores, StoredRun, defines_an_experiment

_MEASURED_BY = "fingerprint", "samples", "sampling", "grading"


def _accuracy(seeds: list[Scores]) -> Estimate | None:
    if not (means := mean_scores(seeds)):
        return None
    estimate = share(list(means.values()))
    return across_seeds(estimate, [[[own[p] for p in means] for own in seeds]], (0, 1)) if len(seeds) > 1 else estimate


def difference(first: list[Scores], second: list[Scores], same_runs: bool = False) -> dict[str, Any] | None:
    """Second minus first, each given by seed. With a single seed on either side, it is only of these checkpoints."""
    means = mean_scores(first), mean_scores(second)
    if not (shared := [problem for problem in means[0] if problem in means[1]]):
        return None
    estimate = paired_difference(*([own[problem] for problem in shared] for own in means))
    if covers_seeds := min(len(first), len(second)) > 1:
        before, after = (np.array([[own[problem] for problem in shared] for own in side]) for side in (first, second))
        estimate = across_seeds(estimate, [after - before] if same_runs else [before, after], (-1, 1))
    return {**estimate, "problems": len(shared), "covers_seeds": covers_seeds}


def compare(experiments: list[Experiment], baseline: Experiment | None = None) -> list[dict[str, Any]]:
    """A row per experiment, each set against the baseline. Where that is not among them, it is the first."""
    first = next((each for each in experiments if baseline and each.number == baseline.number), experiments[0])
    scores = first.by_seed(first.latest_step)
    rows = [_progress(each) | _results(each, None if each is first else scores) for each in experiments]
    ranks = _ranks(experiments, rows, first)
    return [
        row | {"baseline": each is first, "rank": ranks.get(each.number)}
        for each, row in zip(experiments, rows, strict=True)
    ]


def _progress(experiment: Experiment) -> dict[str, Any]:
    """What the runs are, and how far they have come. A fork's tokens and seconds include its ancestors'."""
    runs, evaluated = experiment.runs, experiment.runs[0].evaluated_run
    last = [curve[-1] for run in runs if (curve := run.curve)]
    parents = list(dict.fromkeys(str(run.fork.parent) for run in runs if run.fork))
    steps = min(run.metrics[-1]["step"] if run.metrics else run.start for run in runs)
    return {
        "label": experiment.label,
        "runs": [str(run.folder.path) for run in runs],
        "same_seed": [[str(run.folder.path) for run in own] for own in experiment.runs_by_seed if len(own) > 1],
        "forked_from": {"runs": parents, "step": experiment.start} if parents else None,
        "evaluated_run": evaluated and str(evaluated),
        "status": "/".join(sorted({run.status for run in runs})),
        "steps": (experiment.latest_step or 0) if evaluated else steps,
        "num_tokens": None if evaluated else round(mean(row["num_tokens"] for row in last) or 0),
        "seconds": None if evaluated else mean(row["seconds"] for row in last) or 0.0,
        "late_reward": mean(row["reward"] for run in runs for row in run.metrics[-5:]),
    }


def _results(experiment: Experiment, baseline: list[Scores] | None) -> dict[str, Any]:
    """What its evaluations say. The spread is the std of the seeds' accuracies."""
    first, step = experiment.first_step, experiment.latest_step
    before, after = experiment.by_seed(first), experiment.by_seed(step)
    accuracies = [fmean(own.values()) for own in after] if all(after) else []
    evaluated = [run.evaluations[step] for run in experiment.runs] if step else []
    most_overlapping = max(evaluated, key=lambda each: each.get("trained_on") or 0, default=None)
    return {
        "before_step": first,
        "eval_step": step,
        "problems": len(mean_scores(after)),
        "seeds": len(after),
        "decided_by": evaluated[0].get("decided_by") if accuracies else None,
        "basis": most_overlapping and "; ".join(basis_of(most_overlapping)),
        "no_accuracy": next(filter(None, (each.get("no_accuracy") for each in evaluated)), None),
        **{name: [experiment.figure(name, at) for at in (first, step)] for name in ("strict_accuracy", "reward")},
        "before": _accuracy(before),
        "after": _accuracy(after),
        "seed_spread": stdev(accuracies) if len(accuracies) > 1 else None,
        "gain": difference(before, after, same_runs=True),
        "against_first": baseline and difference(baseline, after),
    }


def _ranks(experiments: list[Experiment], rows: list[dict[str, Any]], baseline: Experiment) -> dict[int, int]:
    """The places, by number, of the experiments that were measured as the baseline was. Equal results share one.

    The result is the accuracy, or where there is none the evaluation's reward.
    """
    measured: dict[frozenset[str], dict[int, float]] = defaultdict(dict)
    for experiment, row in zip(experiments, rows, strict=True):
        step, by_reward = experiment.latest_step, row["after"] is None
        result = row["reward"][1] if by_reward else row["after"]["value"]
        if step and result is not None and not any(run.evaluations[step].get("ungraded") for run in experiment.runs):
            measure = frozenset(_measure(run, step, by_reward) for run in experiment.runs)
            measured[measure][experiment.number] = round(result, 9)
    own = next((each for each in measured.values() if baseline.number in each), next(iter(measured.values()), {}))
    return {number: 1 + sum(other > own[number] for other in own.values()) for number in own if len(own) > 1}


def _measure(run: StoredRun, step: int, by_reward: bool) -> str:
    """What two results must have in common to be ranked: the problems, the sampling and the grading."""
    summary = run.evaluations[step]
    parts = [[part.get(key) for key in _MEASURED_BY] for part in (summary, *summary.get("tasks", {}).values())]
    keys = (key for key in sorted(run.settings) if "reward" in key.split(".") or key == "code")
    return repr([parts, by_reward and {key: run.settings[key] for key in keys if defines_an_experiment(key)}])


def as_table(rows: list[dict[str, Any]]) -> list[list[str]]:
    """The comparison as text cells under a header, without the columns that are empty."""

    def points(row: dict[str, Any], name: str, form: str = ".1f") -> str:
        if (estimate := row[name]) is None:
            return ""
        value, low, high = (f"{100 * estimate[key]:{form}}" for key in ("value", "low", "high"))
        fewer = estimate.get("problems", row["problems"]) < row["problems"]
        notes = [f" on {estimate['problems']} shared problems"] if fewer else []
        notes += [" for these checkpoints"] if name == "against_first" and not estimate["covers_seeds"] else []
        if row["before_step"] and name in ("before", "gain"):
            notes.append(f" {'at' if name == 'before' else 'since'} step {row['before_step']}")
        return f"{value} [{low}, {high}]" + "".join(notes)

    def change(pair: list[float | None], form: str) -> str:
        return "" if pair[1] is None else " to ".join(f"{value:{form}}" for value in pair if value is not None)

    def figures(name: str, form: str, scale: float = 1) -> list[str]:
        return ["" if row[name] is None else f"{scale * row[name]:{form}}" for row in rows]

    against = [points(row, "against_first", "+.1f") for row in rows]
    if not rows[0]["baseline"]:
        against = ["baseline" if row["baseline"] else cell for row, cell in zip(rows, against, strict=True)]
    columns = {
        "run": [row["label"] for row in rows],
        "rank": figures("rank", "d"),
        "before, %": [points(row, "before") for row in rows],
        "after, %": [points(row, "after") for row in rows],
        "gain": [points(row, "gain", "+.1f") for row in rows],
        "against the first" if rows[0]["baseline"] else "against the baseline": against,
        "seeds": figures("seeds", "d"),
        "seed std": figures("seed_spread", ".1f", 100),
        "status": [row["status"] for row in rows],
        "steps": figures("steps", "d"),
        "eval step": ["" if row["eval_step"] in (None, row["steps"]) else str(row["eval_step"]) for row in rows],
        "strict": [change(row["strict_accuracy"], ".0%") for row in rows],
        "eval reward": [change(row["reward"], ".3f") for row in rows],
        "late reward": figures("late_reward", ".3f"),
        "tokens": figures("num_tokens", ","),
        "minutes": figures("seconds", ".1f", 1 / 60),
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
    return [*notes, *_notes_on_ranks(rows), *_notes_on_runs(rows)]


def _notes_on_ranks(rows: list[dict[str, Any]]) -> Iterator[str]:
    evaluated, ranked = [row for row in rows if row["eval_step"]], [row for row in rows if row["rank"]]
    if ranked:
        figure = "accuracy" if ranked[0]["after"] else "evaluation reward"
        steps = ", and these are of different steps" * (len({row["eval_step"] for row in ranked}) > 1)
        yield f"The rank is by the latest {figure}{steps}. It does not say that a lead is more than chance."
    if len(evaluated) > max(len(ranked), 1):
        yield "Only rows that were evaluated alike have a rank: on the same problems, with one sampling and grading."


def _notes_on_runs(rows: list[dict[str, Any]]) -> Iterator[str]:
    if any(row["forked_from"] for row in rows):
        yield "A fork's tokens and minutes include its parent's until the fork, and so does a gain that names no step."
    for row in rows:
        if row["before_step"] and row["gain"]:
            yield (
                f"{row['label']}: no evaluation before step {row['before_step']} compares with its latest, so its gain "
                "leaves out what was learnt until then. Do not set it against a gain from step 0."
            )
        for paths in row["same_seed"]:
            yield f"{' and '.join(paths)} have the same settings and seed, so they are averaged and count as one seed."
    if any("killed" in row["status"] for row in rows):
        yield "A killed run has ended without saying so, as by SIGKILL. Its own command starts it again."
