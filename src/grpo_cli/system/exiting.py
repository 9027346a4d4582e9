"""Bounds how long a process takes to end.

Tearing down NCCL is a collective call, and vLLM does it in its shutdown and again when Python exits. After a failure
the other ranks never join that call, so a process that waited for it would hold its GPU until NCCL's timeout.
"""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from typing import NoReturn

from grpo_cli.system.concurrency import in_daemon_thread

EXIT_SECONDS = 10  # for a process that has failed or was stopped
CLEAN_EXIT_SECONDS = 120  # for one whose work is done

_skips_exit_handlers, process_goes_on = threading.Event(), threading.Event()
_kept_alive: list[object] = []
_reporters: list[Callable[[BaseException], int]] = []


def finishes_within(seconds: float, function: Callable[[], object]) -> bool:
    """Calls a function that may never return, in a thread that is left behind if it does not."""
    outcome = in_daemon_thread(function)
    if not wait([outcome], seconds).done:
        return False
    outcome.result()
    return True


@contextlib.contextmanager
def reporting_with(reporter: Callable[[BaseException], int]) -> Iterator[None]:
    """Names the function that reports an error for `abandon`, and returns its exit code."""
    _reporters.append(reporter)
    try:
        yield
    finally:
        _reporters.pop()


def is_reported() -> bool:
    """Whether a command is under way."""
    return bool(_reporters)


@contextlib.contextmanager
def within_a_program() -> Iterator[None]:
    """Marks a command that a Python program has called, whose end is not that of the process."""
    process_goes_on.set()
    try:
        yield
    finally:
        process_goes_on.clear()


def abandon(error: BaseException) -> None:
    """Reports the error and ends the process, from another thread than the main one, which is stuck.

    It does nothing once the command has reported its own result.
    """
    for reporter in _reporters[-1:]:
        _exit_now(reporter(error))


def abandon_after(seconds: float, error: BaseException) -> threading.Timer:
    return _after(seconds, lambda: abandon(error))


@contextlib.contextmanager
def deadline(seconds: float, error: BaseException) -> Iterator[None]:
    """Ends the process with this error if the block takes longer. It is for calls that no signal can interrupt."""
    timer = abandon_after(seconds, error)
    try:
        yield
    finally:
        timer.cancel()


def skip_exit_handlers(owner: object = None) -> None:
    """Makes `leave` end the process at once, since a library's exit handler is known to be unsafe.

    Their `owner` is kept alive until then, since freeing it may run them too.
    """
    _kept_alive.append(owner)
    _skips_exit_handlers.set()


def leave(code: int) -> NoReturn:
    """Ends the process once its result is reported. A rank that has failed runs no exit handlers."""
    if _skips_exit_handlers.is_set() or (code and int(os.environ.get("WORLD_SIZE", 1)) > 1):
        _exit_now(code)
    _after(EXIT_SECONDS if code else CLEAN_EXIT_SECONDS, lambda: _exit_now(code))
    sys.exit(code)


def _after(seconds: float, function: Callable[[], None]) -> threading.Timer:
    timer = threading.Timer(seconds, function)
    timer.daemon = True
    timer.start()
    return timer


def _exit_now(code: int) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(code)
