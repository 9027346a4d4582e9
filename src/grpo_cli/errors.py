"""The ways a command ends early, each with its exit code."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class RunError(Exception):
    """The run failed. The message gives the cause and the way out, so no traceback is shown."""

    exit_code = 1


class UsageError(RunError):
    """The user's input is wrong."""

    exit_code = 2


class PeerFailed(RunError):
    """Another rank failed, with this message."""


class Interrupted(KeyboardInterrupt):
    """A signal asked for a stop. As a KeyboardInterrupt, it passes through asyncio and through libraries' handlers."""

    exit_code = 75

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.progress: dict[str, Any] = {}  # what a training has kept, for its JSON


@contextmanager
def naming_task(task: str | None) -> Iterator[None]:
    """The messages name keys as the top level has them, so this adds where the task's own are."""
    try:
        yield
    except UsageError as error:
        if task is None:
            raise
        raise UsageError(f"In the task {task} (set its keys as tasks.{task}.KEY):\n{error}") from None
