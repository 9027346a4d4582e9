"""One self-contained HTML page for one or several runs."""

import logging
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from grpo_cli.messages import printable
from grpo_cli.records import message_text, prompt_text
from grpo_cli.reporting.comparison import as_table, compare
from grpo_cli.reporting.pools import StoredRun, differing_settings, experiments_by_task, experiments_of
from grpo_cli.runs.folder import RunFolder
from grpo_cli.system import files

log = logging.getLogger(__name__)
_EXAMPLES = 2


def _printable(value: Any) -> str:
    """Spells out control characters. What the template's own macros give is already safe."""
    return value if isinstance(value, Markup) else printable(str(value))


def _examples(run: StoredRun) -> list[dict[str, Any]]:
    """The best and worst responses of the first and the latest step that scored any."""
    steps, sections = [row["step"] for row in run.metrics if row["reward"] is not None], []
    for when, step in zip(("Early", "Late"), sorted({*steps[:1], *steps[-1:]}), strict=False):
        if not files.ends_on_a_whole_line(file := run.folder.samples_file(step)):
            log.warning("%s is missing or cut, so the report lacks some of its examples.", file)
        scored = [row for row in files.read_rows(file, ["reward"]) if row["reward"] is not None]
        ranked = sorted(scored, key=lambda row: -row["reward"])
        for kind, rows in ("best", ranked[:_EXAMPLES]), ("worst", ranked[-_EXAMPLES:]):
            sections.append({"title": f"{when}, {kind} (step {step})", "rows": rows})
    return sections


def write_report(folders: list[RunFolder], target: Path) -> dict[str, Any]:
    """Writes the page, and returns the comparison that it shows."""
    from grpo_cli.reporting.charts import charts, colour  # matplotlib is slow to import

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
