"""Writes that a crash cannot leave half done."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def json_line(value: Any) -> str:
    return json.dumps(value, default=str) + "\n"


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, default=str) + "\n")


def write_rows(path: Path, rows: Iterable[Any]) -> None:
    write_text(path, "".join(map(json_line, rows)))


def append_row(path: Path, row: Any) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(json_line(row))
    sync(path)


def read_rows(path: Path) -> list[dict[str, Any]]:
    """Whole lines only: the last may be in the middle of being written."""
    lines = path.read_text(encoding="utf-8").split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines]
