"""The ways a command ends early, each with its exit code, and helpers for their messages."""

import difflib
import re
from collections.abc import Iterable

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class RunError(Exception):
    """The run failed. The message gives the cause and the way out, so no traceback is shown."""

    exit_code = 1


class UsageError(RunError):
    """The user's input is wrong."""

    exit_code = 2


class PeerFailed(RunError):
    """Another rank failed, with this message."""


class Interrupted(BaseException):
    """A signal asked for a stop. Not an Exception, so that no library's handler swallows it."""

    exit_code = 75


def nearest(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the choice most like `word`."""
    match = difflib.get_close_matches(word, list(choices), n=1, cutoff=0.0)
    return f"Did you mean {match[0]}?" if match else ""


def printable(text: str) -> str:
    """Text with its control characters spelt out, so that data cannot drive the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def shorten(text: str, limit: int = 80) -> str:
    return text if len(text) <= limit else f"{text[: limit // 2]} ... {text[-limit // 2 :]}"


def first_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0]
