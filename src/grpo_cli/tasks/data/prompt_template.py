"""Fills `data.prompt_template` from a row's columns."""

import re
from collections.abc import Callable

from grpo_cli.settings import with_line_breaks

_FIELD = re.compile(r"\{\{|\}\}|\{(\w[\w .-]*)\}")


def field_names(template: str) -> list[str]:
    return list(dict.fromkeys(filter(None, _FIELD.findall(template))))


def fill(template: str, value_of: Callable[[str], str]) -> str:
    """Replaces each {name}, once: braces in a cell stay text. As in Python's format strings, {{ is a brace."""
    doubles_braces = "{{" in template

    def replacement(match: re.Match[str]) -> str:
        if match[1]:
            return value_of(match[1])
        return match[0][0] if doubles_braces else match[0]

    return _FIELD.sub(replacement, with_line_breaks(template))
