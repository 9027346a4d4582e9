"""A run's steps so far: finds its evaluations and its best checkpoint, and removes what it no longer needs."""

import json
import shutil
from pathlib import Path
from typing import Any

from grpo_cli.errors import UsageError
from grpo_cli.records import TaskName
from grpo_cli.runs.folder import RunFolder
from grpo_cli.system import files

Evaluations = dict[int, dict[str, Any]]  # summaries by step


def evaluations(folder: RunFolder, task: TaskName = None) -> Evaluations:
    """The latest evaluation, of the whole or of one task, and the earlier ones that can be compared with it."""
    return next(iter(_evaluation_series(folder, task)), {})


def _evaluation_series(folder: RunFolder, task: TaskName = None) -> list[Evaluations]:
    """The evaluations, grouped by their problems and settings, since no others compare. The latest series is first."""
    series: dict[str, Evaluations] = {}
    for step in reversed(folder.steps_in("eval", ".json")):
        result = json.loads(folder.eval_file(step).read_text())
        if task and (result := result.get("tasks", {}).get(task)) is None:
            continue
        terms = repr([result[key] for key in ("fingerprint", "samples", "sampling")])
        series[terms] = {step: result} | series.get(terms, {})
    return list(series.values())


def _best_step(folder: RunFolder, series: Evaluations) -> int | None:
    """The saved step with the highest accuracy. Ties go to the higher reward, and then to the later step."""
    saved = folder.steps_in("checkpoints")
    scores = {
        step: (result["accuracy"] or 0, result["reward"], step)
        for step, result in series.items()
        if step in saved and result["reward"] is not None
    }
    return max(scores, key=lambda step: scores[step], default=None)


def find_checkpoint(folder: RunFolder, which: str) -> Path:
    """The checkpoint that `last`, `best` or a step's number names."""
    saved = folder.steps_in("checkpoints")
    if not saved:
        raise UsageError(f"{folder.path} has no checkpoint yet.")
    if which == "last":
        return folder.checkpoint(saved[-1])
    if which == "best":
        if (step := _best_step(folder, evaluations(folder))) is None:
            raise UsageError(f"{folder.path} was never evaluated, so it has no best checkpoint. Use --checkpoint last.")
        return folder.checkpoint(step)
    if which not in map(str, saved):
        raise UsageError(f"{folder.path} has no checkpoint {which}. Use last, best or {', '.join(map(str, saved))}.")
    return folder.checkpoint(int(which))


def roll_back(folder: RunFolder, step: int) -> None:
    """Removes what was written after a checkpoint, since the resumed run writes it again."""
    files.write_rows(folder.metrics_file, [row for row in files.read_rows(folder.metrics_file) if row["step"] <= step])
    for subfolder, suffix in ("samples", ".jsonl"), ("eval", ".json"), ("eval", ".jsonl"):
        for later in folder.steps_in(subfolder, suffix):
            if later > step or step == 0:
                (folder.path / subfolder / f"step-{later}{suffix}").unlink()
    for leftover in [*folder.path.glob("checkpoints/.step-*"), *folder.path.glob("adapters/grpo-*")]:
        shutil.rmtree(leftover, ignore_errors=True)


def prune(folder: RunFolder, keep: int) -> None:
    """Removes all but the latest checkpoints and the best of each series, so a changed evaluation costs no best."""
    best = [_best_step(folder, series) for series in _evaluation_series(folder)]
    for step in folder.steps_in("checkpoints")[:-keep]:
        if step not in best:  # renamed first, so that a half-removed one never looks whole
            shutil.rmtree(folder.checkpoint(step).rename(folder.checkpoint(step).with_name(f".step-{step}.old")))
