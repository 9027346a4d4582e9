"""Rows under a header, from CSV, TSV and Excel files as spreadsheets save them. Every cell becomes text."""

import csv
import datetime
import itertools
import logging
import warnings
import zipfile
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from grpo_cli.columns import plain_name
from grpo_cli.data.text import MAX_ROW_CHARACTERS, DateCell, Rows, SemicolonRow, SheetRow, read_lines, too_large
from grpo_cli.errors import UsageError
from grpo_cli.messages import first_line

log = logging.getLogger(__name__)
_DELIMITERS = ",;\t|"
_ROWS_TO_SEARCH = 100  # for the header
MOST_COLUMNS = 1024  # of a workbook


def _records(lines: Iterable[str], delimiter: str, strict: bool) -> Iterator[tuple[int, list[str]]]:
    """Rows that are not blank, each with the line where it starts."""
    reader, start = csv.reader(lines, delimiter=delimiter, strict=strict, skipinitialspace=delimiter != "\t"), 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(start, str(error)) from None


def _header_scores(records: list[tuple[int, list[str]]], names: Collection[str]) -> dict[int, tuple[int, int]]:
    """How like a header each row is: by its known names, which a title lacks, and then by the rows of its width."""
    widths = Counter(len(cells) for _, cells in records)
    scores = {}
    for number, cells in records:
        filled = [plain_name(cell) for cell in cells if cell.strip()]
        scores[number] = len(set(filled).intersection(names)), widths[len(cells)] if len(filled) > 1 else 0
    return scores


def _find_header(lines: list[str], names: Collection[str]) -> tuple[int, str]:
    """Its line, and the delimiter under which it is found. `csv.Sniffer` alone takes any comma in a name for that."""
    scores = {
        (line, delimiter): score
        for delimiter in _DELIMITERS
        for line, score in _header_scores(list(_records(lines, delimiter, strict=False)), names).items()
    }
    return min(scores, key=lambda key: (-scores[key][0], -scores[key][1], key[0]), default=(1, ","))


def csv_rows(path: Path, encoding: str, names: Collection[str]) -> Rows:
    """The rows under the header, numbered by their line. `names` are the column names that show the header."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    lines = read_lines(path, encoding)
    head, skipped = list(itertools.islice(lines, _ROWS_TO_SEARCH)), 0
    try:
        header_line, delimiter = _find_header(head, names)
        skipped = header_line - 1
        if "".join(head[:skipped]).strip():
            log.info("%s: the header is row %d; the text above it is not read.", path, skipped + 1)
        records = _records(itertools.chain(head[skipped:], lines), delimiter, strict=True)
        numbered = ((line + skipped, cells) for line, cells in records)
        advice = f"Put a cell with {delimiter!r} or a line break in double quotes"
        yield from rows_under_header(numbered, path, SemicolonRow if delimiter == ";" else SheetRow, advice)
    except csv.Error as error:
        line, cause = error.args
        if "field limit" in cause:
            raise too_large(f"{path}, row {line + skipped}") from None
        advice = 'Put a cell that holds a quote in quotes, and double that quote: "say ""hi""".'
        raise UsageError(
            f"{path}, row {line + skipped} is not valid CSV: {cause.replace(chr(9), 'tab')}. {advice}"
        ) from None


def rows_under_header(records: Iterator[tuple[int, list[str]]], path: Path, kind: type[SheetRow], advice: str) -> Rows:
    """Names each record's cells after the first record's. `advice` is for a row with another number of cells."""
    header_line, header_cells = next(records, (0, []))
    header = [cell.strip() or f"column_{place}" for place, cell in enumerate(header_cells, 1)]
    if repeated := [name for name, count in Counter(map(plain_name, header)).items() if count > 1]:
        raise UsageError(f"{path}, row {header_line} has two columns called {repeated[0]}. Rename one.")
    needed = max((place for place, cell in enumerate(header_cells, 1) if cell.strip()), default=0)
    for line, cells in records:
        if cells == header_cells:
            log.info("%s, row %d repeats the header, and is not read.", path, line)
        elif len(cells) < needed or "".join(cells[needed:]).strip():
            raise UsageError(
                f"{path}, row {line} has {len(cells)} cells, and the header has {needed}.\n"
                f"{advice}, and remove notes and totals."
            )
        else:
            yield line, kind(zip(header[:needed], cells, strict=False))


def sheet_rows(path: Path, split: str, named: str | None, names: Collection[str]) -> Rows:
    """The rows of the sheet that is named, of the one called as the split is, or of the only one with any."""
    sheets = _read_sheets(path)
    by_name = {plain_name(name): name for name in sheets}
    chosen = by_name.get(plain_name(named or split))
    if chosen is None and (named or len(sheets) > 1):
        raise UsageError(f"{path} has the sheets {', '.join(sheets)}. Name one, as in {path}@{next(iter(sheets))}")
    values = sheets[chosen] if chosen else next(iter(sheets.values()), [])
    texts = [(number, list(map(_text, row))) for number, row in values]

    def padded(rows: list[tuple[int, list[str]]], width: int) -> Iterator[tuple[int, list[str]]]:
        return ((number, [*cells, *[""] * (width - len(cells))]) for number, cells in rows)

    head = texts[:_ROWS_TO_SEARCH]
    scores = list(_header_scores(list(padded(head, max((len(row) for _, row in head), default=0))), names).values())
    header = scores.index(max(scores)) if scores else 0
    if header:
        log.info("%s: the header is row %d; the text above it is not read.", path, texts[header][0])
    return rows_under_header(
        padded(texts[header:], len(texts[header][1]) if texts else 0), path, SheetRow, "Give every column a name"
    )


def _read_sheets(path: Path) -> dict[str, list[tuple[int, tuple[Any, ...]]]]:
    """The numbered rows that are not blank, of each visible sheet that has any."""
    import openpyxl

    sheets = {}
    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
                sheet.reset_dimensions()  # some programs write wrong ones, which would cut the sheet short
                numbered = enumerate(sheet.iter_rows(values_only=True), 1)
                if sheet.sheet_state == "visible" and (rows := list(_filled(numbered, f"{path}@{sheet.title}"))):
                    sheets[sheet.title] = rows
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError) as error:
        advice = "Save it as .xlsx, CSV, JSON Lines or Parquet."
        raise UsageError(f"{path} is no whole spreadsheet: {first_line(error)}. {advice}") from None
    return sheets


def _filled(rows: Iterable[tuple[int, tuple[Any, ...]]], sheet: str) -> Iterator[tuple[int, tuple[Any, ...]]]:
    """The rows that are not blank, up to their last cell that is not."""
    for number, row in rows:
        if len(row) > MOST_COLUMNS and any(_text(cell).strip() for cell in set(row[MOST_COLUMNS:])):
            raise UsageError(f"{sheet}, row {number} has a cell beyond the limit of {MOST_COLUMNS} columns. Remove it.")
        if width := max((place for place, cell in enumerate(row[:MOST_COLUMNS], 1) if _text(cell).strip()), default=0):
            yield number, row[:width]


def _text(cell: Any) -> str:
    """Excel shows 15 digits of a number, which hides the rounding in a formula's result."""
    if isinstance(cell, float):
        return f"{cell:.15g}"
    if isinstance(cell, datetime.date):
        return DateCell(cell)
    return "" if cell is None else str(cell)
