"""How a setting is declared: once, as a field with its type, its default, its help and its tags.

    class Train(Section):
        steps: Annotated[int, Gt(0), MAY_CHANGE] = 200
        "Training steps."

The defaults, the reference page, the reading of the command line and the check on resuming all derive from that.
A tag on a whole section holds for each of its keys. This module is light, since rewards' workers import it.
"""

import enum
import re
from dataclasses import dataclass, fields
from typing import Any, ClassVar, TypeVar, cast, dataclass_transform


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Section:
    """A frozen record of settings. Pydantic checks it when a config is composed."""

    __pydantic_config__: ClassVar[dict[str, Any]] = {
        "extra": "forbid",
        "allow_inf_nan": False,
        "coerce_numbers_to_str": True,
    }

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, kw_only=True)(cls)


class Tag(enum.Enum):
    FREE_TEXT = "never interpolated, and never split at commas"
    PATH = "stored as an absolute path"
    PATH_OR_HUB_ID = "stored as an absolute path if it is a path"
    FUNCTION = "names functions as file.py:name or module:name"
    MAY_CHANGE = "may change when a run resumes"
    HOUSEKEEPING = "changes a result by rounding at most: it may change on a resume, and runs that differ in it pool"
    OWN_TO_A_TASK = "a task does not take it from the top level"


FREE_TEXT, PATH, PATH_OR_HUB_ID, FUNCTION = Tag.FREE_TEXT, Tag.PATH, Tag.PATH_OR_HUB_ID, Tag.FUNCTION
MAY_CHANGE, HOUSEKEEPING, OWN_TO_A_TASK = Tag.MAY_CHANGE, Tag.HOUSEKEEPING, Tag.OWN_TO_A_TASK


@dataclass(frozen=True)
class ReadBy:
    """The setting acts only when `key` chooses one of these parts."""

    key: str
    parts: tuple[str, ...]


@dataclass(frozen=True)
class ScaledBy:
    """The setting acts only when the weight `key` is above 0."""

    key: str


@dataclass(frozen=True)
class ReplacedBy:
    """`key` takes the setting's place, unless it has this value."""

    key: str
    unless: Any


@dataclass(frozen=True)
class Earlier:
    """The value that gives the behaviour from before the setting existed, where that is not its default.

    A stored run that lacks the key resumes with this value.
    """

    value: Any


Part = TypeVar("Part", bound=Section)


def parts_by_name(kind: type[Part]) -> dict[str, type[Part]]:
    """The subclasses of a kind of part that state a `name`, by which a config chooses them."""
    found: dict[str, type[Part]] = {}
    for part in kind.__subclasses__():
        if "name" in vars(part):
            found[vars(part)["name"]] = part
        found |= parts_by_name(part)
    return found


def build_part(part: type[Part], section: Section) -> Part:
    """Makes a part from the values that a section holds for its fields."""
    return part(**{field.name: getattr(section, field.name) for field in fields(cast(Any, part))})


# What follows "\n" in a LaTeX command.
_LATEX_AFTER_N = "e|eq|eg|u|i|ot|otin|abla|mid|leq|geq|ewline|oindent|onumber|exists|earrow|subseteq|parallel|cong|sim"


def with_line_breaks(text: str) -> str:
    """Free text with a line break for each \\n, which is how one is typed in a shell. LaTeX's \\neq stays."""
    return re.sub(rf"(?<!\\)\\n(?!(?:{_LATEX_AFTER_N})(?![A-Za-z:]))", "\n", text)
