"""A run's steps so far: finds its evaluations and its best checkpoint, prunes, and rolls back to a checkpoint."""

import functools
import itertools
import logging
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

from grpo_cli.errors import UsageError
from grpo_cli.evaluation.settings import EvalSettings
from grpo_cli.evaluation.statistics import is_clearly_lower, without_accuracy
from grpo_cli.messages import warn_once
from grpo_cli.records import TaskName
from grpo_cli.runs import migrate
from grpo_cli.runs.folder import RunFolder
from grpo_cli.runs.integrity import IN_USE, check_checkpoint, foreign_files
from grpo_cli.system import files

log = logging.getLogger(__name__)
Evaluations = dict[int, dict[str, Any]]  # summaries by step
_SUMMARY_KEYS = ("accuracy", "reward", "problems", "samples", "fingerprint", "sampling")
_OUR_LEFTOVERS = {"checkpoints": r"\.step-\d+\.(?:partial|old)", "adapters": "grpo-[0-9a-f]{12}"}


def _recorded_metrics(folder: RunFolder) -> list[dict[str, Any]]:
    return files.read_rows(folder.metrics_file, ("step", "num_tokens", "step_time", "reward"))


def forked_at(folder: RunFolder) -> int:
    """The step that a fork has from its parent, after which its own begin. It is 0 for any other run."""
    return (folder.info_as_stored().get("forked_from") or {}).get("step", 0)


def metrics(folder: RunFolder) -> list[dict[str, Any]]:
    """A row for each step, without the accuracies that have since turned out to be a guess."""
    rows = _recorded_metrics(folder)
    void_until = migrate.void_until(rows, _settings_when_asked(folder))
    void_until |= folder.info_if_readable().get("void_until", {})
    for task, step in void_until.items():
        for row in (row for row in rows if row["step"] <= step):
            row |= dict.fromkeys(row.keys() & {"accuracy", f"tasks/{task}/accuracy"})
    return rows


def is_an_idle_fork(folder: RunFolder) -> bool:
    """Whether a fork that was to train otherwise has taken steps, and still has its parent's policy."""
    origin = folder.info().get("forked_from")
    rows = _recorded_metrics(folder) if origin and origin["changed"] else []
    return bool(rows) and not any(row["grad_norm"] for row in rows)


def _settings_when_asked(folder: RunFolder) -> Callable[[], dict[str, Any]]:
    return functools.cache(lambda: folder.settings() if folder.config_file.is_file() else {})


def summary_at(folder: RunFolder, step: int) -> dict[str, Any] | None:
    """A step's evaluation, if it has a whole one."""
    file = folder.eval_file(step)
    state = file.stat() if file.is_file() else None
    summary = state and _summary_in(file, (state.st_ino, state.st_mtime_ns, state.st_ctime_ns, state.st_size))
    if summary is None and (file.exists() or folder.eval_file(step, ".jsonl").exists()):
        warn_once(log, f"{file} is {'damaged' if file.exists() else 'missing'}, so that evaluation is passed over.")
    return summary


@functools.lru_cache(maxsize=1 << 14)
def _summary_in(file: Path, version: tuple[int, ...]) -> dict[str, Any] | None:
    """Read once, since every later evaluation is compared with it."""
    return files.parsed(file.read_bytes(), _SUMMARY_KEYS)


def verdicts_at(folder: RunFolder, step: int) -> list[dict[str, Any]]:
    """The rows of a step's evaluation, or none unless they are all there."""
    file, summary = folder.eval_file(step, ".jsonl"), summary_at(folder, step)
    rows = files.read_rows(file, ("prompt", "answer", "correct"))
    if summary and len(rows) != sum(own["problems"] * own["samples"] for own in _parts(summary)):
        warn_once(log, f"{file} is missing or incomplete, so that evaluation's problems are not compared.")
        return []
    return rows


def _parts(summary: dict[str, Any]) -> list[dict[str, Any]]:
    """The summary of each task, in the order of its rows. Each may have its own number of samples."""
    return list(summary.get("tasks", {}).values()) or [summary]


def is_evaluated(folder: RunFolder, step: int) -> bool:
    """Whether a step has a whole evaluation, all of which could be graded."""
    summary = summary_at(folder, step)
    return bool(summary and not summary.get("ungraded") and verdicts_at(folder, step))


def _evaluated_steps(folder: RunFolder) -> list[int]:
    return sorted({*folder.steps_in("eval", ".json"), *folder.steps_in("eval", ".jsonl")})


def evaluations(folder: RunFolder, task: TaskName = None) -> Evaluations:
    """The latest evaluation, of the whole or of one task, and the earlier ones that can be compared with it."""
    return next(iter(_evaluation_series(folder, task)), {})


def _evaluation_series(folder: RunFolder, task: TaskName = None, steps: list[int] | None = None) -> list[Evaluations]:
    """The evaluations, grouped by their problems and settings, since no others compare. The latest series is first.

    Once a run has found that a reward's 1 does not mean correct, its earlier accuracies are void too.
    """
    series: dict[str, Evaluations] = {}
    later: dict[str, Any] = {}
    settings = _settings_when_asked(folder)
    for step in reversed(_evaluated_steps(folder) if steps is None else steps):
        result = summary_at(folder, step)
        if task and result:
            result = result.get("tasks", {}).get(task)
        if result is None:
            continue
        result = later = migrate.summary(result, later, settings, task)
        own = series.setdefault(repr([result[key] for key in ("fingerprint", "samples", "sampling", "grading")]), {})
        if (latest := next(iter(own.values()), None)) and latest["accuracy"] is None and not latest.get("ungraded"):
            result = without_accuracy(result, latest.get("no_accuracy"))
        own[step] = result
    return [dict(sorted(own.items())) for own in series.values()]


def score_of(summary: dict[str, Any]) -> tuple[float, float] | None:
    """What evaluations are compared by: the accuracy, and then the reward. None unless all of it was graded."""
    return (
        None if summary["reward"] is None or summary.get("ungraded") else (summary["accuracy"] or 0, summary["reward"])
    )


def _best_step(folder: RunFolder, series: Evaluations) -> int | None:
    """The saved step with the highest accuracy. Ties go to the higher reward, and then to the later step."""
    saved = folder.steps_in("checkpoints")
    scores = {step: (score, step) for step, result in series.items() if step in saved and (score := score_of(result))}
    return max(scores, key=lambda step: scores[step], default=None)


def find_checkpoint(folder: RunFolder, which: str) -> Path:
    """The checkpoint that `last`, `best` or a step's number names, once its adapter is known to be whole."""
    saved = folder.steps_in("checkpoints")
    if not saved:
        raise UsageError(f"{folder.path} has no checkpoint yet.")
    step = _best_step(folder, evaluations(folder)) if which == "best" else None
    if which == "best" and step is None:
        reason = "has no reward in its evaluations" if evaluations(folder) else "was never evaluated"
        raise UsageError(f"{folder.path} {reason}, so it has no best checkpoint. Use --checkpoint last.")
    if which not in ("last", "best", *map(str, saved)):
        raise UsageError(f"{folder.path} has no checkpoint {which}. Use last, best or {', '.join(map(str, saved))}.")
    if which == "best":
        warn_if_nothing_was_gained(folder)
    step = step or (saved[-1] if which == "last" else int(which))
    check_checkpoint(folder, step, with_state=False)
    if which == "last" and (done := max(folder.steps_in("samples", ".jsonl"), default=0)) > step:
        warn_once(log, f"{folder.checkpoint(done)} is not there, so step-{step} is the last checkpoint.")
    return folder.checkpoint(step)


def collapse(folder: RunFolder) -> str | None:
    """Words for a run whose last evaluation is worse than its best, or than its start, by more than chance."""
    series, saved = evaluations(folder), [0, *folder.steps_in("checkpoints")]
    scores = {at: score for at, each in series.items() if at <= saved[-1] and (score := score_of(each))}
    if not (candidates := scores.keys() & saved):
        return None
    best, last = max(candidates, key=lambda at: (scores[at], at)), max(scores)
    name, column = ("reward", "reward") if series[last]["accuracy"] is None else ("accuracy", "correct")

    def by_problem(step: int) -> list[float]:
        values = [float(row.get(column) or 0) for row in verdicts_at(folder, step)]
        sizes = [own["samples"] for own in _parts(series[step]) for _ in range(own["problems"])] if values else []
        return [fmean(values[end - size : end]) for size, end in zip(sizes, itertools.accumulate(sizes), strict=True)]

    before, after = by_problem(best), by_problem(last)
    if len(before) != len(after) or not is_clearly_lower(before, after):
        return None
    when = f"at step {best}" if best else "before training"
    return f"Its {name} has fallen from {series[best][name]:.3f} {when} to {series[last][name]:.3f} at step {last}."


def warn_if_nothing_was_gained(folder: RunFolder) -> None:
    """The model that a run began with has no checkpoint, so the best one may be worse than it."""
    scores = {at: score for at, each in evaluations(folder).items() if (score := score_of(each))}
    if 0 in scores and scores[0] == max(scores.values()):
        warn_once(log, "No checkpoint, not even the best, has scored above the model that the run began with.")


def prune(folder: RunFolder, keep: int) -> None:
    """Removes all but the latest checkpoints and the best of each series, so a changed evaluation costs no best.

    One whose evaluation is damaged may be the best, and one with someone's own files in it is not ours to remove.
    Nor is one that another run has begun from.
    """
    saved = folder.steps_in("checkpoints")
    evaluated = [step for step in saved if folder.eval_file(step).exists() or folder.eval_file(step, ".jsonl").exists()]
    best = [_best_step(folder, series) for series in _evaluation_series(folder, steps=evaluated)]
    best += [step for step in evaluated if summary_at(folder, step) is None]
    for step in saved[:-keep]:
        checkpoint = folder.checkpoint(step)
        if step in best or checkpoint.is_symlink() or (checkpoint / IN_USE).exists():
            continue
        if foreign := foreign_files(checkpoint):
            warn_once(log, f"{checkpoint} is kept, since grpo did not write {foreign[0].name} in it.", logging.INFO)
        else:  # renamed first, so that a half-removed one never looks whole
            shutil.rmtree(checkpoint.rename(checkpoint.with_name(f".step-{step}.old")))


def roll_back(folder: RunFolder, step: int) -> None:
    """Call it before the config is written again, since what is set aside was made under the stored one."""
    rows = _recorded_metrics(folder)
    kept = [row for row in rows if row["step"] <= step]
    later = [
        folder.path / subfolder / f"step-{number}{suffix}"
        for subfolder, suffix in (("samples", ".jsonl"), ("eval", ".json"), ("eval", ".jsonl"))
        for number in folder.steps_in(subfolder, suffix)
        if number > step or step == 0
    ]
    stored = folder.metrics_file.read_bytes() if folder.metrics_file.is_file() else b""
    if later or stored.count(b"\n") > len(kept) or (not stored.endswith(b"\n") and stored):
        _set_aside(folder, later, step)
    if stored:
        files.write_rows(folder.metrics_file, kept)
    _name_gaps(folder, step, {row["step"]: row for row in kept})
    for subfolder, name in _OUR_LEFTOVERS.items():
        for leftover in folder.path.glob(f"{subfolder}/*"):
            if re.fullmatch(name, leftover.name):
                shutil.rmtree(leftover, ignore_errors=True)


def _set_aside(folder: RunFolder, later: list[Path], step: int) -> None:
    places = (folder.path / "set-aside" / str(number) for number in itertools.count(1))
    place = next(place for place in places if not place.exists())
    place.mkdir(parents=True)
    for file in folder.metrics_file, folder.config_file:
        if file.is_file():
            shutil.copy(file, place)
    for file in later:
        (place / file.parent.name).mkdir(exist_ok=True)
        shutil.move(file, place / file.parent.name)
    start = f"from step {step}" if step else "from the start, since it has no checkpoint"
    log.info("The run goes on %s. Its record as it stood is kept in %s", start, place)


def _name_gaps(folder: RunFolder, step: int, metrics: dict[int, dict[str, Any]]) -> None:
    """Training does not read these files, so it goes on without them."""
    own = range(forked_at(folder) + 1, step + 1)
    if lost := [number for number in own if number not in metrics]:
        log.warning(
            "%s lacks %d steps (first, step %d). Training is not affected.", folder.metrics_file, len(lost), lost[0]
        )
    # A step of T-PPO may finish no response.
    with_samples = (n for n in own if metrics.get(n, {}).get("completions/mean_length", 1))
    samples = map(folder.samples_file, with_samples)
    if damaged := [file for file in samples if not files.ends_on_a_whole_line(file)]:
        log.warning(
            "%d files of samples are missing or cut (first, %s). Training is not affected.", len(damaged), damaged[0]
        )


def is_out_of_patience(folder: RunFolder, step: int, settings: EvalSettings, pretrain_steps: int) -> bool:
    """Whether the evaluation at this step was the `eval.patience`-th in a row without a gain.

    It reads the run folder, so that a resumed run stops where an unbroken one does. Evaluations of a policy that
    still waits for its critic do not count, nor does the closing one of a shorter run that this one extends.
    A fork that trains otherwise than its parent begins with all of its patience.
    """
    if not settings.patience:
        return False
    regular = {at: each for at, each in evaluations(folder).items() if at % settings.every == 0}
    if step not in regular:
        return False
    origin = folder.info().get("forked_from")
    uncounted = max(pretrain_steps, origin["step"] if origin and origin["changed"] else 0)
    best, without_gain = None, 0
    for at, summary in sorted(regular.items()):
        score = score_of(summary)
        if score is None or at > step:
            continue
        if best is None or score > best:
            best, without_gain = score, 0
        elif at > uncounted:
            without_gain += 1
    return without_gain >= settings.patience
