"""Rows from JSON Lines and JSON."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from grpo_cli.data.columns import PROMPT_NAMES
from grpo_cli.data.text import MAX_ROW_CHARACTERS, read_lines, too_large
from grpo_cli.errors import UsageError

MAX_NESTING = 32
_LISTS_IN_A_ROW = (*PROMPT_NAMES, "tools", "options", "choices")


class WrittenFloat(float):
    """Remembers how it was written, since an answer stays text: 1.50 is not 1.5."""

    text: str

    def __new__(cls, text: str) -> "WrittenFloat":
        number = super().__new__(cls, text)
        number.text = str(text)
        return number


def _float(text: str) -> float:
    """Most numbers are written as Python would write them, and a row may have thousands."""
    return number if repr(number := float(text)) == text else WrittenFloat(text)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    row = dict(pairs)
    if len(row) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]} is given twice in a row")
    return row


_decode = json.JSONDecoder(parse_float=_float, object_pairs_hook=_without_repeats, strict=False).raw_decode
_SPACE = re.compile(r"\s+")


def check_limits(row: Any, place: str) -> None:
    """Refuses a row that is too large or too deeply nested."""
    level, size = [row], 0
    for _ in range(MAX_NESTING + 1):
        size += sum(len(value) for value in level if isinstance(value, str))
        nested = [value for value in level if isinstance(value, dict | list)]
        level = [child for value in nested for child in (value.values() if isinstance(value, dict) else value)]
        if size > MAX_ROW_CHARACTERS:
            raise too_large(place)
        if not level:
            return
    raise _too_deep(place)


def _too_deep(place: str) -> UsageError:
    return UsageError(f"{place} is nested more than {MAX_NESTING} levels deep, the limit for a row. Flatten it.")


def _values(lines: Iterator[str], path: Path) -> Iterator[tuple[int, Any]]:
    """The JSON values that follow one another, each with the line on which it starts.

    Only one line is held at a time, until a value goes on in the next.
    """
    is_first = True
    for number, line in enumerate(lines, 1):
        try:
            values: Iterable[tuple[int, Any]] = list(_values_in(line, number, path, is_first))
        except UsageError:
            values = _values_in("".join([line, *lines]).rstrip(), number, path, is_first)
        for value in values:
            is_first = False
            yield value


def _values_in(text: str, first_line: int, path: Path, is_first: bool) -> Iterator[tuple[int, Any]]:
    """A file's first value may be a document of many rows, so the limits on a row are not applied to it here."""
    line, counted, start = first_line, 0, _skip_space(text, 0)
    while start < len(text):
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = _decode(text, start)
        except json.JSONDecodeError as error:
            advice = " A backslash must be doubled in JSON." if "escape" in error.msg else ""
            faulty = first_line + error.lineno - 1
            begun = f", in the value that starts on line {line}" if line not in (1, faulty) else ""
            place = f"{path}, line {faulty}"
            raise UsageError(f"{place} is not valid JSON: {error.msg} (column {error.colno}){begun}.{advice}") from None
        except ValueError as error:
            raise UsageError(f"{path}, from line {line}, is not valid JSON: {error}.") from None
        except RecursionError:
            raise _too_deep(f"{path}, row {line}") from None
        may_be_over_limits = (
            end - start > MAX_ROW_CHARACTERS or text.count("{", start, end) + text.count("[", start, end) > MAX_NESTING
        )
        if may_be_over_limits and not is_first:
            check_limits(value, f"{path}, row {line}")
        start, is_first = _skip_space(text, end), False
        yield line, value


def _skip_space(text: str, place: int) -> int:
    return found.end() if (found := _SPACE.match(text, place)) else place


def json_rows(path: Path, encoding: str, is_a_document: bool) -> Iterator[tuple[int, Any]]:
    """Several values are rows, numbered by their line. A list holds the rows, and so may a document's one value."""
    values = _values(read_lines(path, encoding, limit=1 << 40), path)
    head = list(itertools.islice(values, 2))
    if len(head) != 1 or not (is_a_document or isinstance(head[0][1], list)):
        for line, row in head[:1]:
            check_limits(row, f"{path}, row {line}")
        yield from itertools.chain(head, values)
        return
    for number, row in enumerate(_rows_of(head[0][1], path), 1):
        check_limits(row, f"{path}, row {number}")
        yield number, row


def _rows_of(document: Any, path: Path) -> list[Any]:
    """The rows in a document: a list of them, a mapping around one, equally long columns, or a single row."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):  # pandas' "split"
        return [
            dict(zip(map(str, document["columns"]), r, strict=False)) if isinstance(r, list) else r
            for r in document["data"]
        ]
    if all(isinstance(cells, dict) and all(map(str.isdigit, cells)) for cells in document.values()):  # and its default
        document = {name: list(cells.values()) for name, cells in document.items()}
    lists = {key: value for key, value in document.items() if isinstance(value, list) and value}
    tables = [key for key, value in lists.items() if isinstance(value[0], dict) and key not in _LISTS_IN_A_ROW]
    if len(tables) > 1:
        raise UsageError(f"{path} holds several lists of rows: {', '.join(tables)}. Save each in a file of its own.")
    if tables and "role" not in lists[tables[0]][0] and not {"from", "value"} <= set(lists[tables[0]][0]):
        return lists[tables[0]]
    is_chat = any(isinstance(value[0], dict) for value in lists.values())
    if len(lists) == len(document) and len({len(value) for value in lists.values()}) == 1 and not is_chat:
        return [dict(zip(lists, cells, strict=True)) for cells in zip(*lists.values(), strict=True)]
    return [document]
