"""How a setting is declared: once, as a field with its type, its default, its help and its tags.

    class TrainSettings(Section):
        steps: Annotated[int, Gt(0), MAY_CHANGE] = 200
        "Training steps."

The defaults, the reference page, the reading of the command line and the check on resuming all derive from that.
Each folder declares those that it reads in its `settings.py`, and `config/root.py` joins them.
A tag on a whole section holds for each of its keys. This module is light, since rewards' workers import it.
"""

import enum
import re
from collections.abc import Callable
from dataclasses import MISSING, dataclass, field, fields, is_dataclass
from typing import Annotated, Any, ClassVar, TypeVar, cast, dataclass_transform, get_type_hints

from annotated_types import Ge, Gt, Interval, MinLen


class _AsList:
    """Takes a single value for a list of one."""

    def __get_pydantic_core_schema__(self, source: Any, handler: Callable[[Any], Any]) -> Any:
        from pydantic_core import core_schema

        return core_schema.no_info_before_validator_function(as_list, handler(source))


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


AS_LIST = _AsList()
PositiveInt = Annotated[int, Gt(0)]
NonNegativeInt = Annotated[int, Ge(0)]
PositiveFloat = Annotated[float, Gt(0)]
NonNegativeFloat = Annotated[float, Ge(0)]
Share = Annotated[float, Interval(ge=0, le=1)]
Names = Annotated[list[str], AS_LIST, MinLen(1)]
S = TypeVar("S", bound=type)


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Section:
    """A frozen record of settings. Pydantic checks it when a config is composed."""

    __pydantic_config__: ClassVar[dict[str, Any]] = {
        "extra": "forbid",
        "allow_inf_nan": False,
        "coerce_numbers_to_str": True,
        "use_attribute_docstrings": True,
    }

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, kw_only=True)(cls)


class Tag(enum.Enum):
    FREE_TEXT = "never interpolated, and never split at commas"
    TEMPLATE = "names a file of Jinja, whose text is stored in its place"
    PATH = "stored as an absolute path"
    PATH_OR_HUB_ID = "stored as an absolute path if it is a path"
    FUNCTION = "names functions as file.py:name or module:name"
    MAY_CHANGE = "may change when a run resumes"
    HOUSEKEEPING = "changes a result by rounding at most: it may change on a resume, and runs that differ in it pool"
    OWN_TO_A_TASK = "a task does not take it from the top level"


FREE_TEXT, PATH, PATH_OR_HUB_ID, FUNCTION = Tag.FREE_TEXT, Tag.PATH, Tag.PATH_OR_HUB_ID, Tag.FUNCTION
MAY_CHANGE, HOUSEKEEPING, OWN_TO_A_TASK, TEMPLATE = Tag.MAY_CHANGE, Tag.HOUSEKEEPING, Tag.OWN_TO_A_TASK, Tag.TEMPLATE


@dataclass(frozen=True)
class ReadBy:
    """The setting acts only when `key` chooses one of these parts."""

    key: str
    parts: tuple[Any, ...]


@dataclass(frozen=True)
class ReadWhen:
    """The setting acts only where a test of the other settings holds. `needs` says in words what it asks for."""

    needs: str
    holds: Callable[[Callable[[str], Any]], Any]  # given the function from a key to its value


@dataclass(frozen=True)
class ScaledBy:
    """The setting acts only when the weight `key` is above 0."""

    key: str


@dataclass(frozen=True)
class ReplacedBy:
    """`key` takes the setting's place, unless it has this value."""

    key: str
    unless: Any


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


def with_settings_of(parts: dict[str, Any], chosen_by: str) -> Callable[[S], S]:
    """Adds the parts' fields to a section. Each acts only while `chosen_by` names a part that has it."""

    def extend(section: S) -> S:
        annotations, defaults, owners = {}, {}, dict[str, Any]()
        for part in parts.values():
            for own in fields(part):
                first = owners.setdefault(own.name, part).__dataclass_fields__[own.name]
                if own is not first or own.name in cast(Any, section).__dataclass_fields__:
                    raise TypeError(f"{part.__name__}.{own.name} is declared elsewhere too. Inherit it, or rename it.")
                hint = get_type_hints(part, include_extras=True)[own.name]
                if own.default is MISSING and not is_dataclass(hint):
                    raise TypeError(f"{part.__name__}.{own.name} needs a default, for runs that do not use that part.")
                readers = tuple(name for name, other in parts.items() if own.name in other.__dataclass_fields__)
                annotations[own.name] = Annotated[hint, ReadBy(chosen_by, readers)]
                defaults[own.name] = field(default=own.default, metadata={"declared_by": owners[own.name]})
        namespace = {"__annotations__": annotations, "__module__": section.__module__, **defaults}
        return type(section)(section.__name__, (section,), namespace)

    return extend
