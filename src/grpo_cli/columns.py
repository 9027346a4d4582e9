"""Looks into the columns of a data row, for the readers of data and for the callers of rewards."""

import ast
import contextlib
import json
import re
from typing import Any

Keys = tuple[str, ...]  # a column, and the keys inside it
_QUOTED = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")(\s+(?=['"]))?""")


def plain_name(name: str) -> str:
    """A column's name in lower case, with underscores between its words."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def structured(value: Any, opening: str) -> Any:
    """Parses a structure that a conversion to CSV left as text: JSON, or Python's own form, as pandas writes it."""
    if isinstance(value, str) and value.startswith(opening):
        parsers = (json.loads, _python_literal) if value.startswith(("[{'", "{'", "['", '["')) else (json.loads,)
        for parse in parsers:
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(value)
    return value


def _python_literal(text: str) -> Any:
    """numpy, and so `datasets`, writes a list of texts without commas. Python would join them into one."""
    return ast.literal_eval(_QUOTED.sub(lambda found: f"{found[1]}," if found[2] else found[1], text))


def value_at(row: Any, path: Keys) -> Any:
    """The value under a path of keys, or None if the row has none there."""
    for key in path:
        row = entries_of(row).get(key)
    return row


def entries_of(value: Any) -> dict[str, Any]:
    """A mapping, or a list with its places as keys, so that `test_list.0` names a list's first item."""
    value = structured(structured(value, "{"), "[")
    if isinstance(value, list):
        return {str(place): item for place, item in enumerate(value)}
    return value if isinstance(value, dict) else {}
