"""Turns SIGTERM, SIGUSR1, SIGHUP and Ctrl-C into one `Interrupted`, raised at once unless a write is under way."""

import ctypes
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from types import FrameType

from grpo_cli.errors import Interrupted

_HANG_UP = () if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else (signal.SIGHUP,)  # nohup's choice stands
STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, *_HANG_UP)


@dataclass
class _State:
    received: str | None = None
    holds: int = 0
    ignoring: bool = False


_state = _State()


def raise_if_signalled() -> None:
    """Also called between units of work, since Python drops an exception that is raised inside a finaliser."""
    if _state.received and not _state.holds and not _state.ignoring:
        raise Interrupted(f"stopped by {_state.received}")


def _handle(number: int, frame: FrameType | None) -> None:
    # Schedulers and launchers often signal twice. The second must not break the save that the first began.
    if _state.received is None and not _state.ignoring:
        _state.received = signal.Signals(number).name
        raise_if_signalled()


@contextmanager
def stop_before_errors() -> Iterator[None]:
    """Reports a stop in place of an error that follows it: a peer that stopped first shows as a broken connection."""
    try:
        yield
    except Exception:
        raise_if_signalled()
        raise


@contextmanager
def interruptible() -> Iterator[None]:
    previous = {number: signal.signal(number, _handle) for number in STOP_SIGNALS}
    try:
        with stop_before_errors():
            yield
    finally:
        if _state.received is None and not _state.ignoring:
            for number, handler in previous.items():
                signal.signal(number, handler)


@contextmanager
def borrowed() -> Iterator[None]:
    """As `interruptible`, in a program that goes on after a stop. Only the main thread can have signals."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    try:
        with interruptible():
            yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        _state.received, _state.ignoring = None, False


@contextmanager
def held() -> Iterator[None]:
    """Defers a stop to the end of the block."""
    _state.holds += 1
    try:
        yield
    finally:
        _state.holds -= 1
    raise_if_signalled()


def is_held() -> bool:
    return _state.holds > 0


def ignore_stops() -> None:
    """For a process that is already ending with an error, which a stop must not replace."""
    _state.ignoring = True


def leave_stops_to_parent() -> None:
    """Makes a worker outlast stop signals: a scheduler signals every process, and the trainer decides when it ends.

    What the worker forks gets the usual handlers back, so that `terminate()` and pools work as in plain Python. The
    signals are blocked across the fork, since one that came before the handlers are back would be lost.
    """
    usual = {number: signal.signal(number, lambda *_: None) for number in STOP_SIGNALS}

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, handler)
        unblock()

    block = partial(signal.pthread_sigmask, signal.SIG_BLOCK, STOP_SIGNALS)
    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=restore)


def die_with_parent(by: signal.Signals = signal.SIGTERM) -> None:
    """Leaves no orphan after the parent is killed outright. SIGTERM lets a run save first."""
    if sys.platform == "linux":
        pr_set_pdeathsig = 1
        ctypes.CDLL(None).prctl(pr_set_pdeathsig, by)
