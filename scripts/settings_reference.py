"""Prints docs/settings.md from the schema and the defaults."""

import itertools
import json
from typing import Any, Literal, get_args, get_origin

import yaml

from grpo_cli.config.keys import FIELDS, flatten
from grpo_cli.config.presets import CONF

INTRODUCTION = """# Settings

Every key, with its default before any preset. [Configuration](configuration.md) says how to set them.
`python scripts/settings_reference.py > docs/settings.md` writes this page from the schema.
"""


def choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return [f"`{choice}`" for choice in get_args(annotation)]
    return [choice for member in get_args(annotation) for choice in choices(member)]


def page() -> str:
    defaults, lines = flatten(yaml.safe_load((CONF / "defaults.yaml").read_text())), [INTRODUCTION]
    for section, keys in itertools.groupby(FIELDS, lambda key: key.split(".")[0].replace("seed", "run")):
        lines.append(f"## {section}\n\n| Key | Default | Meaning |\n|---|---|---|")
        for key in keys:
            allowed = ", ".join(choices(FIELDS[key].annotation))
            default = defaults[key] if isinstance(defaults[key], str) else json.dumps(defaults[key])
            lines.append(
                f"| `{key}` | `{default}` | {FIELDS[key].description}{f' One of {allowed}.' * bool(allowed)} |"
            )
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    print(page(), end="")
