"""Prints docs/settings.md from the declarations of the settings."""

import itertools
import json
from typing import Any, Literal, get_args, get_origin

from grpo_cli.config.keys import SETTINGS

INTRODUCTION = """# Settings

Every key, with its default before any preset. [Configuration](configuration.md) says how to set them.
`python scripts/settings_reference.py > docs/settings.md` writes this page from the schema.
"""


def choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return [f"`{choice}`" for choice in get_args(annotation)]
    return [choice for member in get_args(annotation) for choice in choices(member)]


def row(key: str) -> str:
    setting, allowed = SETTINGS[key], ", ".join(choices(SETTINGS[key].hint))
    default = setting.default if isinstance(setting.default, str) else json.dumps(setting.default)
    meaning = f"{setting.help} One of {allowed}." if allowed else setting.help
    return f"| `{key}` | `{default}` | {meaning} | {'yes' if setting.may_change else ''} |"


def page() -> str:
    lines = [INTRODUCTION]
    for section, keys in itertools.groupby(SETTINGS, lambda key: key.split(".")[0].replace("seed", "run")):
        lines += [
            f"## {section}\n\n| Key | Default | Meaning | May change on a resume |\n|---|---|---|---|",
            *map(row, keys),
            "",
        ]
    return "\n".join(lines)


if __name__ == "__main__":
    print(page(), end="")
