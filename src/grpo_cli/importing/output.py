"""Writes an import as YAML: first the comments that must be read, then the settings with where each came from.

Text from their file stays text. It cannot end a comment, begin an interpolation or carry a secret out.
"""

import math
import re
import textwrap
from collections.abc import Iterator
from typing import Any

import yaml

from grpo_cli.config.hydra_source import without_interpolation
from grpo_cli.config.keys import MISSING_VALUE, SETTINGS, Settings, is_free_text, is_under, nest
from grpo_cli.importing.translation import Imported
from grpo_cli.redaction import scrubbed

_WIDTH = 120
_SECTIONS = "seed", "run", "model", "data", "reward", "algo", "rollout", "train", "eval", "logger"


def printed_settings(imported: Imported) -> Settings:
    """The settings as they are written, in the order of the manual within each section."""

    def place(key: str) -> tuple[int, int]:
        declared = next(at for at, setting in enumerate(SETTINGS) if is_under(key, setting))
        return _SECTIONS.index(key.partition(".")[0]), declared

    def as_text(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: as_text(key, each) for name, each in value.items()}
        if isinstance(value, list):
            return [as_text(key, each) for each in value]
        return without_interpolation(value) if isinstance(value, str) and not is_free_text(key, value) else value

    return {key: as_text(key, imported.settings[key]) for key in sorted(imported.settings, key=place)}


def one_line(text: str) -> str:
    """Text for a comment, with line breaks and all else that is not printable spelt out."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in scrubbed(text))


def as_commented_yaml(imported: Imported, title: str) -> str:
    # The header comes first so that no quoted text can be taken for it. It also makes the file a valid experiment.
    lines = ["# @package _global_", *_comment(title)]
    for heading, entries in (
        ("To give before it runs, here or in their file before another import:", imported.to_give),
        ("No equivalent, so not carried over:", imported.no_equivalent),
        ("What still differs:", imported.differs),
    ):
        if entries:
            lines += ["#", f"# {heading}", *(line for entry in entries for line in _comment(entry, "- "))]
    if_open = ", or only with those marked ???" if MISSING_VALUE in imported.settings.values() else ""
    for heading, names in (
        (f"Left out, as they do not act with the other settings{if_open}", imported.without_effect),
        ("Left out, as they concern only their machinery", imported.machinery),
    ):
        if names:
            lines += ["#", *_comment(f"{heading}: {', '.join(names)}.")]
    return "\n".join([*lines, "", *_tree(nest(printed_settings(imported)), imported.origins), ""])


def _comment(text: str, bullet: str = "") -> list[str]:
    first, later = f"# {bullet}", "# " + " " * len(bullet)
    return textwrap.wrap(
        one_line(text),
        _WIDTH,
        initial_indent=first,
        subsequent_indent=later,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _tree(tree: dict[str, Any], origins: dict[str, str], prefix: str = "") -> Iterator[str]:
    indent = "  " * prefix.count(".")
    for name, value in tree.items():
        if (key := f"{prefix}{name}") in origins:
            yield f"{indent}{_flow(name)}: {_flow(value)}  # {one_line(origins[key])}"
        else:
            yield f"{indent}{_flow(name)}:"
            yield from _tree(value, origins, f"{key}.")


def _flow(value: Any) -> str:
    """A value on one line. Text is in quotes unless it can be read as nothing else."""
    if isinstance(value, list):
        return f"[{', '.join(map(_flow, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_flow(name)}: {_flow(each)}" for name, each in value.items()) + "}"
    needs_quotes = isinstance(value, str) and not re.fullmatch(r"(?a)[A-Za-z_/~][\w./@-]*", value)
    style = '"' if needs_quotes else None
    return yaml.safe_dump(value, default_style=style, allow_unicode=True, width=math.inf).partition("\n")[0]
