"""One self-contained HTML page for one or several runs."""

import base64
import io
import itertools
import logging
import warnings
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from markupsafe import Markup
from matplotlib import colormaps, rc_context
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from grpo_cli.messages import printable
from grpo_cli.records import GAP, message_text, prompt_text
from grpo_cli.reporting.comparison import (
    Experiment,
    StoredRun,
    as_table,
    compare,
    differing_settings,
    experiments_by_task,
    experiments_of,
    notes_on,
)
from grpo_cli.runs.folder import RunFolder
from grpo_cli.system import files

log = logging.getLogger(__name__)
_EXAMPLES = 2
_MOST_POINTS = 300  # of a curve, which is about as many pixels wide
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


def _printable(value: Any) -> str:
    """Spells out control characters. What the template's own macros give is already safe."""
    return value if isinstance(value, Markup) else printable(str(value))


def _examples(run: StoredRun) -> list[dict[str, Any]]:
    """The best and worst responses of the first and the latest step that scored any."""
    steps, sections = [row["step"] for row in run.metrics if row["reward"] is not None], []
    for when, step in zip(("Early", "Late"), sorted({*steps[:1], *steps[-1:]}), strict=False):
        if not files.ends_on_a_whole_line(file := run.folder.samples_file(step)):
            log.warning("%s is missing or cut, so the report lacks some of its examples.", file)
        ends: list[dict[str, Any]] = []  # the file may be too large to hold
        for row in files.each_row(file, ["reward"]):
            if row["reward"] is not None:
                ends = sorted([*ends, row], key=lambda each: -each["reward"])
                del ends[_EXAMPLES:-_EXAMPLES]
        for kind, rows in ("best", ends[:_EXAMPLES]), ("worst", ends[-_EXAMPLES:]):
            sections.append({"title": f"{when}, {kind} (step {step})", "rows": rows})
    return sections


def write_report(folders: list[RunFolder], target: Path) -> dict[str, Any]:
    """Writes the page, and returns the comparison that it shows."""

    runs = [StoredRun.read(folder) for folder in folders]
    experiments = experiments_of(runs)
    comparison, differing = compare(experiments), differing_settings(runs)
    settings = {key: [experiment.runs[0].settings.get(key) for experiment in experiments] for key in differing}
    tasks = experiments_by_task(experiments)
    by_task = {task: compare(own) for task, own in tasks.items()}
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, finalize=_printable
    )
    page = environment.get_template("report.html.j2").render(
        title=runs[0].folder.path.name if len(runs) == 1 else f"{len(runs)} runs",
        table=as_table(comparison),
        notes=notes_on(comparison),
        experiments=[
            {
                "label": experiment.label,
                "colour": colour(index),
                "run": experiment.runs[0],
                "examples": _examples(experiment.runs[0]),
            }
            for index, experiment in enumerate(experiments)
        ],
        charts=charts(experiments),
        tasks=[{"name": task, "table": as_table(by_task[task]), "charts": charts(own)} for task, own in tasks.items()],
        differing=settings,
        prompt_text=prompt_text,
        message_text=message_text,
    )
    files.write_text(target, page)
    result = {"status": "finished", "report": str(target), "runs": comparison, "differing_settings": settings}
    return result | {"tasks": by_task} if by_task else result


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
    """One chart as a data URL. An experiment is its seeds' mean, in a band from their lowest to their highest.

    In a long run a point stands for several steps, and the band still reaches their extremes.
    """
    figure = Figure(figsize=(4.2, 2.6))
    axes = figure.add_axes((0.14, 0.17, 0.83, 0.77))
    for experiment in experiments:
        runs = [_points(run, metric, axis) for run in experiment.runs]
        if steps := sorted(set().union(*runs)):
            spans = [span.tolist() for span in np.array_split(steps, min(len(steps), _MOST_POINTS))]
            by_step = [np.array([run[step] for run in runs for step in span if step in run]) for span in spans]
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
