"""Rows from JSON Lines and JSON."""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from grpo_cli.errors import UsageError
from grpo_cli.tasks.data.columns import PROMPT_NAMES
from grpo_cli.tasks.data.text import MAX_ROW_CHARACTERS, read_lines, too_large

MAX_NESTING = 32


class WrittenFloat(float):
    """Remembers how it was written, since an answer stays text: 1.50 is not 1.5."""

    text: str

    def __new__(cls, text: str) -> "WrittenFloat":
        number = super().__new__(cls, text)
        number.text = str(text)
        return number


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    row = dict(pairs)
    if len(row) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]} is given twice in a row")
    return row


_decode = json.JSONDecoder(parse_float=WrittenFloat, object_pairs_hook=_without_repeats, strict=False).decode


def check_limits(row: Any, place: str) -> None:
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


def _parse(text: str, path: Path, first_row: int) -> Any:
    try:
        return _decode(text)
    except json.JSONDecodeError as error:
        advice = " A backslash must be doubled in JSON." * ("escape" in error.msg)
        row = first_row + error.lineno - 1
        raise UsageError(f"{path}, line {row} is not valid JSON: {error.msg} (column {error.colno}).{advice}") from None
    except ValueError as error:
        raise UsageError(f"{path}, from line {first_row}, is not valid JSON: {error}.") from None
    except RecursionError:
        raise _too_deep(f"{path}, row {first_row}") from None


def _is_json_lines(path: Path, encoding: str) -> bool:
    """By content, since either form is often saved under the other's name. A huge file is taken at its name."""
    if path.suffix.lower() != ".json" and path.stat().st_size > 256 * MAX_ROW_CHARACTERS:
        return True
    lines = (line.strip() for line in read_lines(path, encoding, limit=1 << 40) if not line.isspace())
    first, second = next(lines, ""), next(lines, "")
    return first.startswith("{") and second.startswith("{") and not first.endswith("[")


def json_rows(path: Path, encoding: str) -> Iterator[tuple[int, Any]]:
    if _is_json_lines(path, encoding):
        for number, line in enumerate(read_lines(path, encoding), 1):
            if text := line.strip():
                row = _parse(text, path, number)
                if text.count("{") + text.count("[") > MAX_NESTING:
                    check_limits(row, f"{path}, row {number}")
                yield number, row
    elif text := "".join(read_lines(path, encoding, limit=1 << 40)).rstrip():
        for number, row in enumerate(_rows_of(_parse(text, path, 1), path), 1):
            check_limits(row, f"{path}, row {number}")
            yield number, row


def _rows_of(document: Any, path: Path) -> list[Any]:
    """A list of rows, a mapping around one, a mapping of equally long columns, or a single row."""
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
    tables = [key for key, value in lists.items() if isinstance(value[0], dict) and key not in PROMPT_NAMES]
    if len(tables) > 1:
        raise UsageError(f"{path} holds several lists of rows: {', '.join(tables)}. Save each in a file of its own.")
    if tables and "role" not in lists[tables[0]][0]:
        return lists[tables[0]]
    is_chat = any(isinstance(value[0], dict) for value in lists.values())
    if len(lists) == len(document) and len({len(value) for value in lists.values()}) == 1 and not is_chat:
        return [dict(zip(lists, cells, strict=True)) for cells in zip(*lists.values(), strict=True)]
    return [document]
