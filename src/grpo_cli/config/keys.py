"""Settings by their dotted keys: what their declarations say, and the way to and from their nested form."""

import inspect
import re
from collections.abc import Iterator
from dataclasses import MISSING, dataclass, fields
from functools import cached_property
from typing import Annotated, Any, TypeVar, get_args, get_origin, get_type_hints

from pydantic import TypeAdapter, ValidationError

from grpo_cli.config.root import Config
from grpo_cli.redaction import concealed
from grpo_cli.settings import FREE_TEXT, FUNCTION, HOUSEKEEPING, MAY_CHANGE, TEMPLATE, Section
from grpo_cli.system.plugin_settings import Plugin
from grpo_cli.tasks.settings import TaskSettings

T = TypeVar("T")
Settings = dict[str, Any]  # by dotted key
MISSING_VALUE = "???"  # Hydra's mark for a value that a later level must give
REWARD_ARGUMENT = re.compile(r"(?:tasks\.[^.]+\.)?reward\.args\.[^.]+\.[^.]+")
TEMPLATE_ARGUMENT = re.compile(r"(?:tasks\.[^.]+\.)?data\.chat_template_kwargs\.[^.]+")
ARGUMENT = re.compile(f"{REWARD_ARGUMENT.pattern}|{TEMPLATE_ARGUMENT.pattern}")  # a key that the user makes up
TASK_KEY = re.compile(r"tasks\.(?P<task>[^.]+)\.(?P<key>.+)")


@dataclass(frozen=True)
class Setting:
    """One declared setting."""

    name: str
    hint: Any  # its annotation
    default: Any
    tags: tuple[Any, ...]  # its own, and those of the sections around it
    declared_by: type

    def tagged(self, kind: type[T]) -> list[T]:
        return [tag for tag in self.tags if isinstance(tag, kind)]

    def takes(self, kind: type) -> bool:
        """Whether its value may be of this type."""
        return kind in _outer_types(self.hint)

    @property
    def may_change(self) -> bool:
        """Whether a run may resume with another value."""
        return MAY_CHANGE in self.tags or HOUSEKEEPING in self.tags

    def convert(self, value: Any) -> Any:
        """Text from the command line in the setting's type. What does not fit is left for validation to refuse."""
        try:
            return self._adapter.validate_python(value)
        except ValidationError:
            return value

    @cached_property
    def _adapter(self) -> TypeAdapter[Any]:
        return TypeAdapter(self.hint)

    @property
    def help(self) -> str:
        """The text under the field's declaration."""
        declared = TypeAdapter(self.declared_by).json_schema()["properties"][self.name]
        return " ".join(declared.get("description", "").split())


def _outer_types(hint: Any) -> set[Any]:
    """The types in an annotation, through unions and Annotated but not into containers."""
    origin = get_origin(hint)
    if origin in (None, list, dict):
        return {origin or hint}
    members = get_args(hint)[:1] if origin is Annotated else get_args(hint)
    return set().union(*map(_outer_types, members))


def _declared(section: Any, prefix: str = "", outer_tags: tuple[Any, ...] = ()) -> Iterator[tuple[str, Setting]]:
    hints = get_type_hints(section, include_extras=True)
    for field in fields(section):
        hint = hints[field.name]
        kind, *own_tags = get_args(hint) if get_origin(hint) is Annotated else (hint,)
        tags = (*outer_tags, *own_tags)
        if inspect.isclass(kind) and issubclass(kind, Section):
            yield from _declared(kind, f"{prefix}{field.name}.", tags)
            continue
        default = field.default if field.default_factory is MISSING else field.default_factory()
        owner = next(cls for cls in section.__mro__ if field.name in inspect.get_annotations(cls))
        owner = field.metadata.get("declared_by", owner)
        yield prefix + field.name, Setting(field.name, hint, None if default is MISSING else default, tags, owner)


SETTINGS = dict(_declared(Config))
TASK_SETTINGS = dict(_declared(TaskSettings))  # by the key under tasks.NAME
PLUGIN_KEYS = tuple(key for key, setting in SETTINGS.items() if setting.takes(Plugin))


# A mapping, such as `tasks`, has no key until the user gives it an entry.
DEFAULTS = {key: setting.default for key, setting in SETTINGS.items() if not setting.takes(dict)}


def setting_of(key: str) -> Setting | None:
    """The declaration of a key, which may be a task's. The keys that users make up for their functions have none."""
    of_task = TASK_KEY.fullmatch(key)
    setting = TASK_SETTINGS.get(of_task["key"]) if of_task else SETTINGS.get(key)
    return None if setting is None or setting.takes(dict) else setting


def has_tag(key: str, tag: Any) -> bool:
    setting = setting_of(key)
    return setting is not None and tag in setting.tags


def is_free_text(key: str, value: Any) -> bool:
    """Whether the value is taken as it is typed. A chat template's text is, and its file's name is not."""
    return has_tag(key, FREE_TEXT) or (has_tag(key, TEMPLATE) and bool(re.search(r"\{[{%]", str(value))))


def names_functions(key: str) -> bool:
    """Whether the key's value is one function's name, or a list of them, that may hold the path of a user's file."""
    return has_tag(key, FUNCTION) or key.endswith("._target_")


def flatten(tree: dict[Any, Any], prefix: str = "") -> Settings:
    """Nested settings by dotted key. A reward's or a template's argument stays whole, even if it is a mapping."""
    flat: Settings = {}
    for name, value in tree.items():
        key = f"{prefix}{name}"
        is_section = isinstance(value, dict) and not ARGUMENT.fullmatch(key)
        flat |= flatten(value, f"{key}.") if is_section else {key: value}
    return flat


def nest(settings: Settings) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in settings.items():
        *path, name = key.split(".")
        section = tree
        for part in path:
            if not isinstance(section.get(part), dict):
                section[part] = {}
            section = section[part]
        section[name] = value
    return tree


def is_under(key: str, section: str) -> bool:
    """Whether the key is the section's, or is the section itself."""
    return key == section or key.startswith(f"{section}.")


def may_hold_a_secret(key: str, value: Any) -> bool:
    """Whether it is an argument of a user's function, a server's address or its command."""
    is_an_argument = REWARD_ARGUMENT.fullmatch(key) or (key.startswith(PLUGIN_KEYS) and not setting_of(key))
    return bool(is_an_argument) or (not is_free_text(key, value) and bool(re.search("://|mcp:", str(value))))


def without_secrets(settings: Settings) -> Settings:
    """The settings in the only form in which they leave the process: for files, reports, dashboards and stdout."""
    return {
        key: concealed(key.rpartition(".")[2], value) if may_hold_a_secret(key, value) else value
        for key, value in settings.items()
    }
