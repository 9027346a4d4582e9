"""Rows from Arrow tables: Parquet files, saved folders and hub sets.

Repeats are found before a row becomes Python objects. DAPO-Math-17k holds each of its problems a hundred times, and
converting and parsing a row costs far more than comparing it.
"""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from grpo_cli.columns import value_at
from grpo_cli.data.json_rows import check_limits
from grpo_cli.data.text import Label, Rows, TableRow
from grpo_cli.errors import UsageError
from grpo_cli.messages import first_line

_BATCH_ROWS = 1024


@dataclass(slots=True)
class Repeat:
    """Stands for a row whose compared columns equal those of the row numbered `first`."""

    first: int
    read: Callable[[], Any]


@dataclass
class RepeatFinder:
    columns: tuple[str, ...] = ()  # to compare; the reader of the rows names them once it has seen some
    _first_rows: dict[int, int] = field(default_factory=dict)

    def first_rows(self, batch: Any, start: int) -> list[int]:
        """For each row of the batch, numbered from `start`, the number of the first row that equals it."""
        numbers = range(start, start + len(batch))
        if not self.columns:
            return list(numbers)
        try:
            keys = _joined([_as_text(batch.column(name)) for name in self.columns]).to_pylist()
        except _NotComparable:
            return list(numbers)
        return list(map(self._first_rows.setdefault, map(hash, keys), numbers))


class _NotComparable(Exception):
    """The column's type has no exact form as text here, so its rows are compared after parsing."""


def _joined(texts: list[Any]) -> Any:
    import pyarrow.compute

    return pyarrow.compute.binary_join_element_wise(*texts, "")


def _as_text(column: Any) -> Any:
    """Each value as a text that starts with its length, so that joined texts are equal only for equal values."""
    import pyarrow
    from pyarrow import compute, types

    if isinstance(column, pyarrow.ChunkedArray):
        column = column.combine_chunks()
    kind = column.type
    if types.is_struct(kind) and kind.num_fields:
        text = compute.if_else(column.is_valid(), _joined([_as_text(part) for part in column.flatten()]), None)
    elif types.is_list(kind):
        items = pyarrow.ListArray.from_arrays(column.offsets, _as_text(column.values))
        text = compute.if_else(column.is_valid(), compute.binary_join(items, ""), None)
    elif any(is_a(kind) for is_a in (types.is_string, types.is_large_string, types.is_integer, types.is_null)):
        text = column.cast("string")
    else:
        raise _NotComparable
    return compute.binary_join_element_wise(compute.binary_length(text).cast("string"), text, ":").fill_null("-")


def _labels_in(schema: Any) -> dict[str, list[str]]:
    """The names of the classes of each `ClassLabel` column, which `datasets` keeps beside its tables."""
    features = value_at(json.loads((schema.metadata or {}).get(b"huggingface", "{}")), ("info", "features")) or {}
    return {name: own["names"] for name, own in features.items() if value_at(own, ("_type",)) == "ClassLabel"}


def _named(row: TableRow, labels: dict[str, list[str]]) -> TableRow:
    for column, names in labels.items():
        if isinstance(number := row.get(column), int):
            row[column] = Label(number)
            row[column].name = names[number] if 0 <= number < len(names) else None
    return row


def _arrow_rows(batches: Iterable[Any], schema: Any, name: str, repeats: RepeatFinder) -> Rows:
    import pyarrow

    number, labels = 0, _labels_in(schema)
    for batch in batches:
        # Through text: widened, a float32 of 0.1 would be 0.10000000149.
        for place, column in enumerate(batch.columns):
            if column.type == pyarrow.float32():
                batch = batch.set_column(place, batch.schema.names[place], column.cast("string").cast("float64"))
        start, first_rows = number + 1, repeats.first_rows(batch, number + 1)
        new = [place for place, first in enumerate(first_rows) if first == start + place]
        rows = iter((batch if len(new) == len(batch) else batch.take(pyarrow.array(new, "int64"))).to_pylist())
        is_large = batch.nbytes > 1 << 20
        for number, first in enumerate(first_rows, start):
            if first != number:
                yield number, Repeat(first, partial(_row_at, batch, number - start, labels))
                continue
            row = _named(TableRow(next(rows)), labels)
            # Rows share one schema, so one tells the nesting. Only a large batch can hold a large row.
            if number == start or is_large:
                check_limits(row, f"{name}, row {number}")
            yield number, row


def _row_at(batch: Any, place: int, labels: dict[str, list[str]]) -> Any:
    return _named(TableRow(batch.slice(place, 1).to_pylist()[0]), labels)


def parquet_rows(path: Path, repeats: RepeatFinder) -> Rows:
    import pyarrow
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(path)
        yield from _arrow_rows(file.iter_batches(_BATCH_ROWS), file.schema_arrow, str(path), repeats)
    except (pyarrow.ArrowException, UnicodeError) as error:
        raise UsageError(f"{path} is not a whole Parquet file: {first_line(error)} Save it again.") from None


def dataset_rows(dataset: Any, name: str, repeats: RepeatFinder) -> Rows:
    return _arrow_rows(dataset.with_format("arrow").iter(_BATCH_ROWS), dataset.features.arrow_schema, name, repeats)


def saved_dataset(path: Path, split: str, insist: bool = False) -> Any:
    import datasets

    try:
        saved = datasets.load_from_disk(str(path))
    except Exception:
        files = ", ".join(sorted(file.name for file in path.iterdir())[:10])
        raise UsageError(
            f"{path} is no whole folder from save_to_disk. Name a file instead. It holds: {files}."
        ) from None
    if isinstance(saved, datasets.DatasetDict):
        if split not in saved and (insist or len(saved) > 1):
            raise UsageError(f"{path} has no split {split}. Name one of {', '.join(saved)} as {path}@SPLIT.")
        saved = saved[split] if split in saved else next(iter(saved.values()))
    return saved


def hub_dataset(name: str, config: str | None, split: str) -> Any:
    import datasets

    datasets.disable_progress_bars()
    try:
        return datasets.load_dataset(name, config, split=split)
    except Exception as error:
        raise UsageError(
            f"{name} is no file, and could not be loaded from the hub: {' '.join(str(error).split())[:400]}\n"
            "Name a file, or a hub set as ID[:CONFIG][@SPLIT]. `grpo fetch` prepares a machine without internet."
        ) from None
