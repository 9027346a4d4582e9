"""What every reader gives: another trainer's settings under that trainer's own names."""

from dataclasses import dataclass, field
from typing import Any, Literal

from grpo_cli.messages import shorten
from grpo_cli.redaction import concealed

MOST_CHARACTERS = 100_000  # of one value, so that one which doubles itself ends quickly


@dataclass(frozen=True)
class Unknown:
    """A value that only running the file would give."""

    text: str  # what the file has in its place


@dataclass
class Source:
    """The settings that a file gives, and what else its reader has seen that bears on the experiment."""

    trainer: Literal["verl", "trl"]
    values: dict[str, Any] = field(default_factory=dict)
    layers: list[str] = field(default_factory=list)  # the table's `layers` of defaults that apply, such as Unsloth's
    gpus: int | None = None  # as the launcher is told
    idle: list[str] = field(default_factory=list)  # names that are given, at values which do nothing
    added: list[str] = field(default_factory=list)  # names given with one `+`, which their verl did not have
    remarks: list[str] = field(default_factory=list)


def unknown_in(value: Any) -> Unknown | None:
    """The first part of a value that is not known, at any depth."""
    if isinstance(value, list | dict):
        return next(filter(None, map(unknown_in, value.values() if isinstance(value, dict) else value)), None)
    return value if isinstance(value, Unknown) else None


def shown(name: str, value: Any) -> str:
    """A value as a comment may quote it: short, and without secrets."""

    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: plain(each) for key, each in value.items()}
        if isinstance(value, list):
            return [plain(each) for each in value]
        return value.text if isinstance(value, Unknown) else value

    return shorten(str(concealed(name.rpartition(".")[2], plain(value))), 100)
