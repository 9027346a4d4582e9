"""Helpers that put users' text and libraries' errors into messages."""

import difflib
import logging
import re
from collections.abc import Iterable
from pathlib import Path

from grpo_cli.redaction import scrubbed

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
NO_VALUE = ("none", "None", "NONE", "no", "off", "false", "False")  # what people type for null
already_said: set[str] = set()


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence that suggests the choice most like `word`, whatever their letter case, if any is like it."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    match = difflib.get_close_matches(word.lower(), by_lower_case, n=1, cutoff=cutoff)
    return f"Did you mean {by_lower_case[match[0]]}?" if match else ""


def shipped(name: str) -> Path:
    """A folder such as conf or docs. A wheel carries it inside the package; an editable install has the checkout's."""
    package = Path(__file__).resolve().parent
    return package / name if (package / name).is_dir() else package.parents[1] / name


def manual(page: str) -> Path:
    """Where a page of the manual is in this installation."""
    return shipped("docs") / f"{page}.md"


def counted(number: int, thing: str) -> str:
    return f"{number} {thing}{'' if number == 1 else 's'}"


def printable(text: str) -> str:
    """Text with its control characters spelt out, so that data cannot drive the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def shorten(text: str, limit: int = 80) -> str:
    """The text without its middle, if it is over the limit. Half a secret could no longer be found."""
    text = scrubbed(text)
    return text if len(text) <= limit else f"{text[: limit // 2]} ... {text[-limit // 2 :]}"


def first_line(error: BaseException) -> str:
    """The first line of an error's message, or its type's name if it has none."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0]


def warn_once(log: logging.Logger, message: str, level: int = logging.WARNING) -> None:
    """Logs a message about something that one command may come across several times."""
    if message not in already_said:
        already_said.add(message)
        log.log(level, "%s", message)
