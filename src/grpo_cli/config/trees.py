"""Converts settings between their two forms: flat, by dotted key, and nested, as files and the schema have them."""

import re
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from grpo_cli.errors import UsageError
from grpo_cli.messages import first_line

Settings = dict[str, Any]  # by dotted key
REWARD_ARGUMENT = re.compile(r"(?:tasks\.[^.]+\.)?reward\.args\.[^.]+\.[^.]+")
TEMPLATE_ARGUMENT = re.compile(r"(?:tasks\.[^.]+\.)?data\.chat_template_kwargs\.[^.]+")
ARGUMENT = re.compile(f"{REWARD_ARGUMENT.pattern}|{TEMPLATE_ARGUMENT.pattern}")  # a key that the user makes up


def flatten(tree: dict[Any, Any], prefix: str = "") -> Settings:
    """Nested settings by dotted key. A reward's or a template's argument stays whole, even if it is a mapping."""
    flat: Settings = {}
    for name, value in tree.items():
        key = f"{prefix}{name}"
        is_section = isinstance(value, dict) and not ARGUMENT.fullmatch(key)
        flat |= flatten(value, f"{key}.") if is_section else {key: value}
    return flat


def nest(settings: Settings, interpolated: tuple[str, ...] = ()) -> dict[str, Any]:
    """Merges dotted keys into one tree. `${...}` is resolved under the `interpolated` keys, and is text elsewhere."""
    tree = OmegaConf.create()
    try:
        for key, value in settings.items():
            OmegaConf.update(tree, key, value if key in interpolated else _escaped(value))
        nested: Any = OmegaConf.to_container(tree, resolve=True)
    except OmegaConfBaseException as error:
        raise UsageError(f"The value of {error.full_key} cannot be resolved: {first_line(error)}") from None
    return nested


def _escaped(value: Any) -> Any:
    """A value in which OmegaConf finds no interpolation: it reads `\\${` as `${`, and halves the backslashes before."""
    if isinstance(value, list):
        return [_escaped(item) for item in value]
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value
