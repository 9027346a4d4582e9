"""Says whether a setting acts, given the parts that the other settings choose."""

import json
from typing import Any

from grpo_cli.config.keys import SETTINGS
from grpo_cli.config.trees import Settings
from grpo_cli.messages import nearest
from grpo_cli.settings import ReadBy, ReplacedBy, ScaledBy


def is_ignored(key: str, settings: Settings) -> bool:
    return bool(_missing_reader(key, settings) or _switched_off(key, settings))


def why_ignored(key: str, settings: Settings) -> str | None:
    """The reason, with a suggestion, which takes too long to find for `is_ignored` to use."""
    if reader := _missing_reader(key, settings):
        acting = [other for other in SETTINGS if not _missing_reader(other, settings)]
        namesakes = [other for other in acting if other.endswith(key[key.rindex(".") :])]
        own_to_part = [other for other in acting if _choosers(other) & _choosers(key)]
        instead = "Use algo=distill." if key == "algo.teacher" else nearest(key, namesakes or own_to_part)
        return f"It acts with {reader}. {instead}"
    return _switched_off(key, settings)


def _choosers(key: str) -> set[str]:
    """The settings that choose the parts which read a key."""
    return {tag.key for tag in SETTINGS[key].tagged(ReadBy)}


def _missing_reader(key: str, settings: Settings) -> str | None:
    """The part that would read the key, if another was chosen."""
    for tag in SETTINGS[key].tagged(ReadBy) if key in SETTINGS else ():
        if settings.get(tag.key) not in tag.parts:
            return f"{tag.key}={' or '.join(tag.parts)}"
    return None


def _switched_off(key: str, settings: Settings) -> str | None:
    def value_of(other: str) -> Any:
        return SETTINGS[other].convert(settings.get(other, SETTINGS[other].default))

    for tag in SETTINGS[key].tags if key in SETTINGS else ():
        if isinstance(tag, ScaledBy) and value_of(tag.key) == 0:
            return f"It acts when {tag.key} is above 0."
        if isinstance(tag, ReplacedBy) and value_of(tag.key) != tag.unless:
            return (
                f"{tag.key}={settings[tag.key]} takes its place. Set {tag.key}={json.dumps(tag.unless)} for it to act."
            )
    return None
