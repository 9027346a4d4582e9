"""The report's curves, as SVG."""

import base64
import io
import itertools
import warnings
from typing import Any

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from grpo_cli.reporting.metrics import GAP
from grpo_cli.reporting.pools import Experiment, StoredRun

# (title, metric, horizontal axis)
CURVES = (
    ("Reward", "reward", "step"),
    ("Reward", "reward", "sampled tokens"),
    ("Reward", "reward", "minutes"),
    ("Evaluation accuracy", "eval/accuracy", "step"),
    ("Evaluation reward", "eval/reward", "step"),
    ("Training accuracy", "accuracy", "step"),
    ("Response length", "completions/mean_length", "step"),
    ("Share cut off", "completions/clipped_ratio", "step"),
    ("Share of tied groups", "frac_reward_zero_std", "step"),
    ("Entropy", "entropy", "step"),
    ("Gradient norm", "grad_norm", "step"),
    ("KL from the reference", "kl", "step"),
    ("KL from the teacher", "teacher/kl", "step"),
    ("Critic's explained variance", "critic/explained_variance", "step"),
    ("Sampler gap", GAP, "step"),
)


def colour(index: int) -> str:
    """Ten strong colours first, then their pale twins."""
    return to_hex(colormaps["tab20"](2 * index % 20 + index // 10 % 2))


def _points(run: StoredRun, metric: str, axis: str) -> dict[int, tuple[float, float]]:
    if metric.startswith("eval/"):
        values = {step: result[metric.removeprefix("eval/")] for step, result in run.evaluations.items()}
        return {step: (step, value) for step, value in values.items() if value is not None}
    minutes = itertools.accumulate(row["step_time"] / 60 for row in run.metrics)
    return {
        row["step"]: ({"step": row["step"], "sampled tokens": row["num_tokens"], "minutes": elapsed}[axis], row[metric])
        for row, elapsed in zip(run.metrics, minutes, strict=True)
        if row.get(metric) is not None
    }


def _chart(experiments: list[Experiment], metric: str, axis: str) -> str | None:
    """One chart as a data URL. An experiment is its seeds' mean, in a band from their lowest to their highest."""
    figure = Figure(figsize=(4.2, 2.6))
    axes = figure.add_axes((0.14, 0.17, 0.83, 0.77))
    for experiment in experiments:
        runs = [_points(run, metric, axis) for run in experiment.runs]
        by_step = [np.array([run[step] for run in runs if step in run]) for step in sorted(set().union(*runs))]
        if by_step:
            x, y = np.array([points.mean(0) for points in by_step]).T
            axes.plot(x, y, color=colour(experiment.number), linewidth=1.5, marker="." if len(x) < 12 else None)
            low, high = [points[:, 1].min() for points in by_step], [points[:, 1].max() for points in by_step]
            axes.fill_between(x, low, high, color=colour(experiment.number), alpha=0.15, linewidth=0)
    if not axes.lines:
        return None
    axes.set_xlabel(axis)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=axis != "minutes"))
    if axis == "sampled tokens":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.2)
    buffer = io.BytesIO()
    with rc_context({"svg.fonttype": "none"}), warnings.catch_warnings(action="ignore"):
        figure.savefig(buffer, format="svg")
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()


def charts(experiments: list[Experiment]) -> list[dict[str, Any]]:
    """The usual curves that these runs have values for, and each reward's own."""
    names = {name for experiment in experiments for run in experiment.runs for row in run.metrics for name in row}
    parts = sorted(name for name in names if name.startswith("rewards/") and name.endswith("/mean"))
    curves = [*CURVES, *((f"Reward {name.split('/')[1]}", name, "step") for name in parts)]
    drawn = [
        (title, axis, _chart(experiments, metric, axis))
        for title, metric, axis in curves
        if axis == "step" or not experiments[0].runs[0].task
    ]
    return [{"title": f"{title} by {axis}", "image": image} for title, axis, image in drawn if image]
