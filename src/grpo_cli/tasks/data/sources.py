"""Numbered rows from one file, saved folder or hub set."""

import re
from collections.abc import Collection, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from grpo_cli.errors import UsageError
from grpo_cli.messages import first_line, nearest
from grpo_cli.tasks.data.csv_rows import csv_rows
from grpo_cli.tasks.data.generated import GENERATED
from grpo_cli.tasks.data.gym_rows import PREFIX, gym_rows
from grpo_cli.tasks.data.json_rows import check_limits, json_rows
from grpo_cli.tasks.data.listing import CSV_SUFFIXES, DATA_SUFFIXES, JSON_SUFFIXES, format_suffix
from grpo_cli.tasks.data.repeats import Repeat, RepeatFinder
from grpo_cli.tasks.data.rows import Rows, TableRow
from grpo_cli.tasks.data.sheet_rows import sheet_rows
from grpo_cli.tasks.data.text import detect_encoding, first_bytes, read_lines

_BATCH_ROWS = 1024
_HUB = re.compile(r"(?P<id>\w[\w.-]*(?:/\w[\w.-]*)?)(?::(?P<config>[^@]+))?(?:@(?P<split>.+))?")


def read_rows(
    source: str,
    split: str,
    encoding: str | None = None,
    names: Collection[str] = (),
    repeats: RepeatFinder | None = None,
) -> Rows:
    """`split` is the one to take where the source has several and names none.

    With `repeats`, a table may give a `Repeat` in place of a row.
    """
    repeats = repeats or RepeatFinder()
    if source in GENERATED:
        return enumerate(GENERATED[source](), 1)
    if source.startswith(PREFIX):
        return enumerate(gym_rows(source, split), 1)
    path, (folder, _, named_split) = Path(source), source.rpartition("@")
    if path.is_file():
        return _file_rows(path, split, encoding, names, repeats)
    if folder and Path(folder).is_file() and format_suffix(Path(folder)) == ".xlsx":
        return sheet_rows(Path(folder), split, named_split, names)
    if path.is_dir():
        return _dataset_rows(_saved_dataset(path, split), source, repeats)
    if folder and Path(folder).is_dir():
        return _dataset_rows(_saved_dataset(Path(folder), named_split, insist=True), folder, repeats)
    hub = _HUB.fullmatch(source)
    if hub is None or format_suffix(path) in (*DATA_SUFFIXES, ".txt"):
        neighbours = [str(other) for other in path.parent.iterdir()] if path.parent.is_dir() else []
        advice = nearest(source, [other for other in neighbours if other.endswith(path.suffix)])
        if "," in source:
            advice = "Write a list in brackets, as in 'data.train=[a.jsonl,b.jsonl]', or add -m to sweep."
        raise UsageError(f"There is no file {source}. {advice}")
    return _dataset_rows(_hub_dataset(hub["id"], hub["config"], hub["split"] or split), hub["id"], repeats)


def _file_rows(path: Path, split: str, encoding: str | None, names: Collection[str], repeats: RepeatFinder) -> Rows:
    try:
        start, suffix = first_bytes(path), format_suffix(path)
        if start.startswith(b"PAR1") or suffix == ".parquet":
            yield from _parquet_rows(path, repeats)
            return
        if start.startswith(b"PK\x03\x04"):
            yield from sheet_rows(path, split, None, names)
            return
        encoding = encoding or detect_encoding(path)
        if suffix in JSON_SUFFIXES or (
            suffix not in CSV_SUFFIXES and next(read_lines(path, encoding), "").startswith(("{", "["))
        ):
            yield from json_rows(path, encoding)
        else:
            yield from csv_rows(path, encoding, names)
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror or first_line(error)}.") from None


def _arrow_rows(batches: Iterable[Any], name: str, repeats: RepeatFinder) -> Rows:
    import pyarrow

    number = 0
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
                yield number, Repeat(first, partial(_row_at, batch, number - start))
                continue
            row = TableRow(next(rows))
            # Rows share one schema, so one tells the nesting. Only a large batch can hold a large row.
            if number == start or is_large:
                check_limits(row, f"{name}, row {number}")
            yield number, row


def _row_at(batch: Any, place: int) -> Any:
    return TableRow(batch.slice(place, 1).to_pylist()[0])


def _parquet_rows(path: Path, repeats: RepeatFinder) -> Rows:
    import pyarrow
    import pyarrow.parquet

    try:
        yield from _arrow_rows(pyarrow.parquet.ParquetFile(path).iter_batches(_BATCH_ROWS), str(path), repeats)
    except (pyarrow.ArrowException, UnicodeError) as error:
        raise UsageError(f"{path} is not a whole Parquet file: {first_line(error)} Save it again.") from None


def _dataset_rows(dataset: Any, name: str, repeats: RepeatFinder) -> Rows:
    return _arrow_rows(dataset.with_format("arrow").iter(_BATCH_ROWS), name, repeats)


def _saved_dataset(path: Path, split: str, insist: bool = False) -> Any:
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


def _hub_dataset(name: str, config: str | None, split: str) -> Any:
    import datasets

    datasets.disable_progress_bars()
    try:
        return datasets.load_dataset(name, config, split=split)
    except Exception as error:
        raise UsageError(
            f"{name} is no file, and could not be loaded from the hub: {' '.join(str(error).split())[:400]}\n"
            "Name a file, or a hub set as ID[:CONFIG][@SPLIT]. `grpo fetch` prepares a machine without internet."
        ) from None
