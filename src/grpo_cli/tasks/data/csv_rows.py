"""Rows from CSV and TSV, as spreadsheets save them. Every cell stays text."""

import csv
import itertools
import logging
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from grpo_cli.errors import UsageError
from grpo_cli.tasks.data.columns import plain_name
from grpo_cli.tasks.data.rows import Rows, SemicolonRow, SheetRow
from grpo_cli.tasks.data.text import MAX_ROW_CHARACTERS, read_lines, too_large

log = logging.getLogger(__name__)

_DELIMITERS = ",;\t|"
_LINES_TO_SNIFF, _CHARACTERS_TO_SNIFF = 100, 1000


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


def _find_header(lines: list[str], names: Collection[str]) -> tuple[str, int]:
    """The delimiter and the header's line.

    The header is the row with most known names, which a title above it lacks, and else the first of the usual width.
    """
    known = {}
    for delimiter in _DELIMITERS:
        records = list(_records(lines, delimiter, strict=False))
        widths = Counter(len(cells) for _, cells in records)
        for line, cells in records:
            has_several_cells = sum(bool(cell.strip()) for cell in cells) > 1
            rows_of_its_width = widths[len(cells)] if has_several_cells else 0
            known[line, delimiter] = len({plain_name(cell) for cell in cells}.intersection(names)), rows_of_its_width
    if not known:
        return ",", 1
    most = max(known.values())
    best = sorted(key for key, score in known.items() if score == most)
    line = best[0][0]
    fitting = "".join(delimiter for other, delimiter in best if other == line)
    try:
        return csv.Sniffer().sniff(lines[line - 1][:_CHARACTERS_TO_SNIFF], fitting).delimiter, line
    except csv.Error:  # a single column
        return min(fitting, key=_DELIMITERS.index), line


def csv_rows(path: Path, encoding: str, names: Collection[str]) -> Rows:
    """The rows under the header, numbered by their line. `names` are the column names that show the header."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    lines = read_lines(path, encoding)
    head, skipped = list(itertools.islice(lines, _LINES_TO_SNIFF)), 0
    try:
        delimiter, header_line = _find_header(head, names)
        skipped = header_line - 1
        if "".join(head[:skipped]).strip():
            log.info("%s: the header is row %d; the text above it is not read.", path, header_line)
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
