"""Rows from an Excel workbook. Every cell becomes the text that a CSV file of it would hold."""

import datetime
import logging
import warnings
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

from grpo_cli.columns import plain_name
from grpo_cli.errors import UsageError
from grpo_cli.messages import first_line
from grpo_cli.tasks.data.csv_rows import rows_under_header
from grpo_cli.tasks.data.rows import Rows, SheetRow

log = logging.getLogger(__name__)
_ROWS_TO_SEARCH = 100  # for the header


def sheet_rows(path: Path, split: str, named: str | None, names: Collection[str]) -> Rows:
    """The rows of the sheet that is named, of the one called as the split is, or of the only one with any."""
    sheets = _read_sheets(path)
    by_name = {plain_name(name): name for name in sheets}
    chosen = by_name.get(plain_name(named or split))
    if chosen is None and (named or len(sheets) > 1):
        raise UsageError(f"{path} has the sheets {', '.join(sheets)}. Name one, as in {path}@{next(iter(sheets))}")
    values = sheets[chosen] if chosen else next(iter(sheets.values()), [])
    if dated := [number for number, row in values if any(isinstance(cell, datetime.date) for cell in row)]:
        log.warning("%s, row %d holds a date. If that was a fraction, format its column as text.", path, dated[0])
    width = max((len(row) for _, row in values), default=0)
    records = [(number, [*map(_text, row), *[""] * (width - len(row))]) for number, row in values]

    def likeness_to_a_header(place: int) -> tuple[int, int]:
        cells = [plain_name(cell) for cell in records[place][1] if cell.strip()]
        return len(set(cells).intersection(names)), len(cells)

    header = max(range(len(records[:_ROWS_TO_SEARCH])), key=likeness_to_a_header, default=0)
    if header:
        log.info("%s: the header is row %d; the text above it is not read.", path, records[header][0])
    return rows_under_header(iter(records[header:]), path, SheetRow, "Give every column a name")


def _read_sheets(path: Path) -> dict[str, list[tuple[int, tuple[Any, ...]]]]:
    """The numbered rows that are not blank, of each visible sheet that has any."""
    import openpyxl

    sheets = {}
    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
                sheet.reset_dimensions()  # some programs write wrong ones, which would cut the sheet short
                numbered = enumerate(sheet.iter_rows(values_only=True), 1)
                rows = [(number, row) for number, row in numbered if "".join(map(_text, row)).strip()]
                if rows and sheet.sheet_state == "visible":
                    sheets[sheet.title] = rows
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError) as error:
        advice = "Save it as .xlsx, CSV, JSON Lines or Parquet."
        raise UsageError(f"{path} is a zip archive, but no whole spreadsheet: {first_line(error)}. {advice}") from None
    return sheets


def _text(cell: Any) -> str:
    """Excel shows 15 digits of a number, which hides the rounding in a formula's result."""
    if isinstance(cell, float):
        return f"{cell:.15g}"
    return "" if cell is None else str(cell)
