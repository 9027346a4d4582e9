"""The curves of a report, each an image that the page holds."""

import base64
import io
import warnings
from typing import Any

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from grpo_cli.records import GAP
from grpo_cli.reporting.experiments import Experiment, shown
from grpo_cli.reporting.stored_run import StoredRun

_MOST_POINTS = 300  # of a curve, which is about as many pixels wide
_AXES = {"step": ("step", 1), "sampled tokens": ("num_tokens", 1), "minutes": ("seconds", 60)}  # (metric, unit)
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
    """The points by step, from where the run began."""
    if metric in ("eval/accuracy", "eval/reward"):
        rows = [{"step": step, metric: each[metric.removeprefix("eval/")]} for step, each in run.evaluations.items()]
    else:
        rows = run.curve
    name, unit = _AXES[axis]
    own = (row for row in rows if row["step"] >= run.start and row.get(metric) is not None)
    return {row["step"]: (row[name] / unit, row[metric]) for row in own}


def _draw(axes: Axes, experiment: Experiment, metric: str, axis: str) -> None:
    """An experiment is its seeds' mean, in a band from their lowest to their highest. A ring marks a fork's start.

    In a long run a point stands for several steps, and the band still reaches their extremes.
    """
    runs, color = [_points(run, metric, axis) for run in experiment.runs], colour(experiment.number)
    steps = sorted(set().union(*runs))
    fork = [steps.pop(0)] if experiment.start and steps[:1] == [experiment.start] else []
    spans = [fork] if fork else []
    spans += [span.tolist() for span in np.array_split(steps, min(len(steps), _MOST_POINTS))] if steps else []
    if not spans:
        return
    by_step = [np.array([run[step] for run in runs for step in span if step in run]) for span in spans]
    x, y = np.array([points.mean(0) for points in by_step]).T
    axes.plot(x, y, color=color, linewidth=1.5, marker="." if len(x) < 12 else None)
    low, high = [points[:, 1].min() for points in by_step], [points[:, 1].max() for points in by_step]
    axes.fill_between(x, low, high, color=color, alpha=0.15, linewidth=0)
    if fork:
        axes.plot(x[:1], y[:1], color=color, marker="o", markersize=8, markerfacecolor="none", zorder=3)


def _chart(experiments: list[Experiment], metric: str, axis: str) -> str | None:
    """One chart as a data URL, unless no run has the metric."""
    figure = Figure(figsize=(4.2, 2.6))
    axes = figure.add_axes((0.14, 0.17, 0.83, 0.77))
    for experiment in experiments:
        _draw(axes, experiment, metric, axis)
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
    """The usual curves that these runs have values for, each reward's own, and those that a user's objective logs."""
    runs = [run for experiment in experiments for run in experiment.runs]
    names = {name for run in runs for row in run.metrics for name in row}
    parts = sorted(name for name in names if name.startswith("rewards/") and name.endswith("/mean"))
    curves = [*CURVES, *((f"Reward {name.split('/')[1]}", name, "step") for name in parts)]
    own = {name for run in runs for name in run.own_metrics} - {metric for _, metric, _ in curves}
    curves += [(shown(name), name, "step") for name in sorted(own)]
    drawn = [
        (title, axis, _chart(experiments, metric, axis))
        for title, metric, axis in curves
        if axis == "step" or not runs[0].task
    ]
    return [{"title": f"{title} by {axis}", "image": image} for title, axis, image in drawn if image]
