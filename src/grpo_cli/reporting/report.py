"""One self-contained HTML page for one or several runs."""

import logging
import secrets
import time
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from grpo_cli.messages import printable
from grpo_cli.records import message_text, prompt_text
from grpo_cli.reporting.charts import charts, colour
from grpo_cli.reporting.comparison import as_table, compare, notes_on
from grpo_cli.reporting.experiments import differing_settings, experiments_by_task, experiments_of, find_baseline, shown
from grpo_cli.reporting.stored_run import StoredRun, read_runs
from grpo_cli.runs.folder import RunFolder
from grpo_cli.system import files

log = logging.getLogger(__name__)
_EXAMPLES = 2
_REFRESH_SECONDS = 60


def _printable(value: Any) -> str:
    """Spells out control characters. What the template's own macros give is already safe."""
    return value if isinstance(value, Markup) else printable(str(value))


def _examples(run: StoredRun) -> list[dict[str, Any]]:
    """The best and worst responses of the first and the latest step that scored any."""
    steps, sections = [row["step"] for row in run.metrics if row["reward"] is not None], []
    steps = list(run.evaluations) if run.evaluated_run else steps
    for when, step in zip(("Early", "Late"), sorted({*steps[:1], *steps[-1:]}), strict=False):
        file = run.folder.eval_file(step, ".jsonl") if run.evaluated_run else run.folder.samples_file(step)
        if not files.ends_on_a_whole_line(file):
            log.warning("%s is missing or cut, so the report lacks some of its examples.", file)
        ends: list[dict[str, Any]] = []  # the file may be too large to hold
        for row in files.each_row(file, ["reward"]):
            if row["reward"] is not None:
                ends = sorted([*ends, row], key=lambda each: -each["reward"])
                del ends[_EXAMPLES:-_EXAMPLES]
        for kind, rows in ("best", ends[:_EXAMPLES]), ("worst", ends[-_EXAMPLES:]):
            sections.append({"title": f"{when}, {kind} (step {step})", "rows": rows})
    return sections


def write_report(folders: list[RunFolder], target: Path, *, baseline: str | None = None) -> dict[str, Any]:
    """Writes the page, and returns the comparison that it shows. `baseline` names the row to compare with."""
    runs = read_runs(folders)
    experiments = experiments_of(runs)
    chosen = None if baseline is None else find_baseline(experiments, baseline)
    comparison, differing = compare(experiments, chosen), differing_settings([run.settings for run in runs])
    settings = {key: [experiment.runs[0].settings.get(key) for experiment in experiments] for key in differing}
    tasks = experiments_by_task(experiments)
    by_task = {task: compare(own, chosen) for task, own in tasks.items()}
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, finalize=_printable
    )
    page = environment.get_template("report.html.j2").render(
        title=runs[0].folder.path.name if len(runs) == 1 else f"{len(runs)} runs",
        written=time.strftime("%Y-%m-%d %H:%M:%S %Z"),
        refresh=_REFRESH_SECONDS if any(run.status == "running" for run in runs) else None,
        has_forks=any(run.fork for run in runs),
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
        shown=shown,
        prompt_text=prompt_text,
        message_text=message_text,
    )
    _replace(target, page)
    result = {"status": "finished", "report": str(target), "runs": comparison, "differing_settings": settings}
    return result | {"tasks": by_task} if by_task else result


def _replace(target: Path, page: str) -> None:
    """By way of a name of its own, since training and `grpo report` may write the same page at once."""
    own = target.with_name(f".report-{secrets.token_hex(4)}.html")
    try:
        files.write_text(own, page)
        own.replace(target)
    finally:
        own.unlink(missing_ok=True)
