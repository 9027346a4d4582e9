"""Logs and progress, on stderr: a line per step, and in a terminal a bar beneath them."""

import logging
import os
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from statistics import fmean
from typing import Any

from grpo_cli.messages import already_said, counted, printable
from grpo_cli.records import Metrics
from grpo_cli.redaction import learn_environment, scrubbed_message

log = logging.getLogger(__name__)

_COLUMNS = (
    ("reward", "reward", ".3f"),
    ("accuracy", "accuracy", ".0%"),
    ("length", "completions/mean_length", ".1f"),
    ("cut off", "completions/clipped_ratio", ".0%"),
    ("looped", "completions/looped", "d"),
    ("tied", "frac_reward_zero_std", ".0%"),
    ("entropy", "entropy", ".2f"),
    ("teacher kl", "teacher/kl", ".3f"),
    ("explained", "critic/explained_variance", ".2f"),
)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = {logging.WARNING: "warning: ", logging.ERROR: "error: "}.get(record.levelno, "")
        text = printable(scrubbed_message(record.getMessage())).rstrip().replace("\n", "\n" + " " * len(prefix))
        # sys.stderr is looked up each time, since a live bar replaces it.
        print(prefix + text, file=sys.stderr, flush=True)


def start_logging(is_main: bool) -> None:
    if not (is_main and sys.stderr.isatty()):
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # PEFT imports it for every run, and it warns of a missing kernel that only its own sampling on a CPU would use.
    logging.getLogger("bitsandbytes.backends.cpu").setLevel(logging.ERROR)
    already_said.clear()
    learn_environment()
    logger = logging.getLogger("grpo_cli")
    logger.handlers, logger.propagate = [_Handler()], False
    logger.setLevel(logging.INFO if is_main else logging.ERROR)


@contextmanager
def sampling_bar(show: bool) -> Iterator[Callable[[int, int], None]]:
    """Shows a progress bar in a terminal, and gives the function of (done, total) that moves it."""
    if not (show and sys.stderr.isatty()):
        yield lambda done, total: None
        return
    from rich import progress
    from rich.console import Console

    columns = progress.SpinnerColumn(), "{task.description}", progress.BarColumn(), progress.MofNCompleteColumn()
    with progress.Progress(*columns, console=Console(stderr=True, soft_wrap=True), transient=True) as bar:
        task = bar.add_task("starting", total=None)
        yield lambda done, total: bar.update(
            task, completed=done, total=total, description="sampling" if done < total else "working"
        )


class StepLines:
    """Logs a line for each step, with the time that is left, and one for each of its tasks."""

    def __init__(self, steps: int) -> None:
        self.steps = steps
        self.times: deque[float] = deque(maxlen=10)

    def show(self, step: int, metrics: Metrics) -> None:
        self.times.append(metrics["step_time"] or 0)
        left = timedelta(seconds=round(fmean(self.times) * (self.steps - step)))
        figures = _figures(metrics)
        seconds = {phase: metrics[f"time/{phase}"] or 0 for phase in ("sample", "grade", "estimate", "update")}
        phases = [f"{phase} {time:.1f}s" for phase, time in seconds.items() if phase != "grade" or time >= 0.05]
        if skipped := metrics.get("updates/skipped"):
            figures.append(f"empty updates {skipped}")
        log.info("  ".join([f"step {step}/{self.steps}", *figures, "|", *phases, f"| left {left}"]))
        tasks = [name.split("/")[1] for name in metrics if name.startswith("tasks/") and name.split("/")[2] == "reward"]
        for task in tasks:
            log.info("  ".join([f"  {task}:", *_figures(metrics, f"tasks/{task}/")]))


def _figures(metrics: Metrics, prefix: str = "") -> list[str]:
    values = ((label, metrics.get(prefix + key), form) for label, key, form in _COLUMNS)
    return [f"{label} {value:{form}}" for label, value, form in values if value or (value == 0 and label != "looped")]


def basis_of(summary: dict[str, Any]) -> list[str]:
    """What an evaluation's figures rest on, in a few phrases."""
    phrases = [counted(summary["problems"], "held-out problem" if summary.get("held_out") else "problem")]
    if summary.get("decided_by"):
        judged = summary["judged_problems"]
        phrases.append(
            f"correct by the reward {summary['decided_by']}" + f", on {judged} of them" * (judged < summary["problems"])
        )
    if summary.get("trained_on"):
        phrases.append(f"{summary['trained_on']} of them overlap with the training data")
    if too_long := summary.get("verdicts", {}).get("too_long"):
        phrases.append(f"{too_long // summary['samples']} do not fit the model, and count as wrong")
    phrases += [f"{count} more left out as {reason}" for reason, count in summary.get("left_out", {}).items()]
    if summary.get("ungraded"):
        phrases.append(f"{summary['ungraded']} responses could not be graded")
    return phrases


def show_evaluation(step: int, summary: dict[str, Any]) -> None:
    """A line for the whole evaluation, and one for each task."""
    parts = {f"eval at step {step}": summary} | {f"  {task}": own for task, own in summary.get("tasks", {}).items()}
    for title, part in parts.items():
        shown = (f"{name} {part[name]:.3f}" for name in ("accuracy", "reward") if part[name] is not None)
        log.info("%s: %s on %s", title, ", ".join(shown) or "no reward", "; ".join(basis_of(part)))
