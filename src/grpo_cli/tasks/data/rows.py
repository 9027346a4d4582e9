"""What the readers of data give: numbered rows, whose type says what their format does to a cell."""

from collections.abc import Iterator
from typing import Any

Rows = Iterator[tuple[int, Any]]


class SheetRow(dict[str, Any]):
    """A row of a spreadsheet or a CSV file. Space around a cell cannot be seen there, so it means nothing."""


class SemicolonRow(SheetRow):
    """A row of a CSV file with semicolons, as spreadsheets save it where decimals are written with commas."""


class TableRow(dict[str, Any]):
    """A row of an Arrow table, which gives a nested value every key that any other row's has, as null."""
