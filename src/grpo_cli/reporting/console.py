"""Logs and progress, on stderr: a line per step, and in a terminal a bar beneath them."""

import logging
import os
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from statistics import fmean

from grpo_cli.errors import printable
from grpo_cli.records import Metrics

log = logging.getLogger(__name__)

_COLUMNS = (
    ("reward", "reward", ".3f"),
    ("accuracy", "accuracy", ".0%"),
    ("length", "completions/mean_length", ".1f"),
    ("cut off", "completions/clipped_ratio", ".0%"),
    ("tied", "frac_reward_zero_std", ".0%"),
    ("entropy", "entropy", ".2f"),
    ("explained", "critic/explained_variance", ".2f"),
)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = {logging.WARNING: "warning: ", logging.ERROR: "error: "}.get(record.levelno, "")
        text = printable(record.getMessage()).rstrip().replace("\n", "\n" + " " * len(prefix))
        # sys.stderr is looked up each time, since a live bar replaces it.
        print(prefix + text, file=sys.stderr, flush=True)


def start_logging(is_main: bool) -> None:
    if not (is_main and sys.stderr.isatty()):
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    logger = logging.getLogger("grpo_cli")
    logger.handlers, logger.propagate = [_Handler()], False
    logger.setLevel(logging.INFO if is_main else logging.ERROR)


@contextmanager
def sampling_bar(show: bool) -> Iterator[Callable[[int, int], None]]:
    """Gives a function of (done, total)."""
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
    def __init__(self, steps: int) -> None:
        self.steps = steps
        self.times: deque[float] = deque(maxlen=10)

    def show(self, step: int, metrics: Metrics) -> None:
        self.times.append(metrics["step_time"] or 0)
        left = timedelta(seconds=round(fmean(self.times) * (self.steps - step)))
        figures = [f"{label} {metrics[key]:{form}}" for label, key, form in _COLUMNS if metrics.get(key) is not None]
        phases = [f"{phase} {metrics[f'time/{phase}']:.1f}s" for phase in ("sample", "estimate", "update")]
        if skipped := metrics.get("updates/skipped"):
            figures.append(f"empty updates {skipped}")
        log.info("  ".join([f"step {step}/{self.steps}", *figures, "|", *phases, f"| left {left}"]))
