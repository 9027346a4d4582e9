"""Numbered rows from whatever a source names: files, globs, folders of shards, saved folders and hub sets."""

import glob
import hashlib
import logging
import re
from collections.abc import Collection
from pathlib import Path

from grpo_cli.data.arrow import (
    RepeatFinder,
    dataset_rows,
    hub_dataset,
    parquet_rows,
    saved_dataset,
)
from grpo_cli.data.generated import GENERATED, PREFIX, gym_rows
from grpo_cli.data.json_rows import json_rows
from grpo_cli.data.sheets import csv_rows, sheet_rows
from grpo_cli.data.text import Rows, check_row_sizes, detect_encoding
from grpo_cli.errors import UsageError
from grpo_cli.messages import first_line, nearest
from grpo_cli.system import in_memory
from grpo_cli.system.files import file_hash

log = logging.getLogger(__name__)
_HUB = re.compile(r"(?P<id>\w[\w.-]*(?:/\w[\w.-]*)?)(?::(?P<config>[^@]+))?(?:@(?P<split>.+))?")
JSON_SUFFIXES, CSV_SUFFIXES = (".jsonl", ".json", ".ndjson"), (".csv", ".tsv")
DATA_SUFFIXES = (*JSON_SUFFIXES, *CSV_SUFFIXES, ".parquet", ".xlsx")
_COMPRESSED = (".gz", ".bz2", ".xz")
_SAVED_BY_DATASETS = ("state.json", "dataset_dict.json")
_NOT_DATA = ("dataset_info.json", "dataset_infos.json")
_SPLIT = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev|eval)(?![a-z])")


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
    if in_memory.is_name(source):
        return enumerate(in_memory.rows_named(source), 1)
    if source.startswith(PREFIX):
        return enumerate(gym_rows(source, split), 1)
    path, (folder, _, named_split) = Path(source), source.rpartition("@")
    if path.is_file():
        return _file_rows(path, split, encoding, names, repeats)
    if folder and Path(folder).is_file() and format_suffix(Path(folder)) == ".xlsx":
        return sheet_rows(Path(folder), split, named_split, names)
    if path.is_dir():
        return dataset_rows(saved_dataset(path, split), source, repeats)
    if folder and Path(folder).is_dir():
        return dataset_rows(saved_dataset(Path(folder), named_split, insist=True), folder, repeats)
    hub = _HUB.fullmatch(source)
    if hub is None or format_suffix(path) in (*DATA_SUFFIXES, ".txt"):
        neighbours = [str(other) for other in path.parent.iterdir()] if path.parent.is_dir() else []
        advice = nearest(source, [other for other in neighbours if other.endswith(path.suffix)])
        if "," in source:
            advice = "Write a list in brackets, as in 'data.train=[a.jsonl,b.jsonl]', or add -m to sweep."
        raise UsageError(f"There is no file {source}. {advice}")
    return dataset_rows(hub_dataset(hub["id"], hub["config"], hub["split"] or split), hub["id"], repeats)


def _file_rows(path: Path, split: str, encoding: str | None, names: Collection[str], repeats: RepeatFinder) -> Rows:
    """The suffix picks the reader."""
    suffix = format_suffix(path)
    try:
        with path.open("rb") as file:
            start = file.read(100)
        if start.startswith(b"version https://git-lfs"):
            raise UsageError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull` in its repository.")
        if suffix == ".parquet":
            yield from parquet_rows(path, repeats)
        elif suffix == ".xlsx":
            yield from sheet_rows(path, split, None, names)
        elif suffix in JSON_SUFFIXES:
            check_row_sizes(path)
            yield from json_rows(path, encoding or detect_encoding(path), is_a_document=suffix == ".json")
        elif suffix in (*CSV_SUFFIXES, ".txt"):  # as which Excel saves its tab-separated text
            if start.startswith((b"PK\x03\x04", b'{"')):
                raise UsageError(f"{path} is a spreadsheet or JSON, and no CSV. Rename it to .jsonl, .json or .xlsx.")
            check_row_sizes(path)
            yield from csv_rows(path, encoding or detect_encoding(path), names)
        else:
            raise UsageError(
                f"{path} has no suffix that names a format which can be read: {', '.join(DATA_SUFFIXES)}, "
                f"the text ones also with {', '.join(_COMPRESSED)}. Rename it, unpack it, or save it as one of these."
            )
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror or first_line(error)}.") from None


def format_suffix(path: Path) -> str:
    """The suffix that names a file's format, which is the one before .gz."""
    return (path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path).suffix.lower()


def source_name(source: str | list[str]) -> str:
    return source if isinstance(source, str) else ", ".join(source)


def parts_of(source: str | list[str], split: str) -> list[str]:
    """The source as single ones, in the order in which their rows are joined."""
    if isinstance(source, list):
        return [part for each in source for part in parts_of(each, split)]
    folder, _, named_split = source.rpartition("@")
    if _holds_shards(Path(source)):
        return _shards(Path(source), split, insist=False)
    if folder and _holds_shards(Path(folder)):
        return _shards(Path(folder), named_split, insist=True)
    if not Path(source).exists() and (matches := sorted(glob.glob(source, recursive=True))):
        splits = {named[1] for match in matches if (named := _SPLIT.search(Path(match).name.lower()))}
        if len(splits) > 1:
            log.warning("%s joins files of several splits: %s.", source, ", ".join(sorted(splits)))
        return [match for match in matches if Path(match).is_file()] or matches
    return [source]


def _holds_shards(path: Path) -> bool:
    return path.is_dir() and not any((path / name).is_file() for name in _SAVED_BY_DATASETS)


def _shards(folder: Path, split: str, insist: bool) -> list[str]:
    """The data files of one split. They show their split in their names or their folders', as on the hub."""
    by_split: dict[str | None, list[Path]] = {}
    for file in sorted(folder.rglob("*")):
        inside = file.relative_to(folder)
        is_hidden = any(part.startswith((".", "_", "~$")) for part in inside.parts)
        if file.is_file() and format_suffix(file) in DATA_SUFFIXES and not is_hidden and file.name not in _NOT_DATA:
            named = _SPLIT.search(str(inside).lower())
            by_split.setdefault(named and named[1], []).append(file)
    if not by_split:
        held = ", ".join(sorted(file.name for file in folder.iterdir())[:10]) or "nothing"
        raise UsageError(f"{folder} holds no data files, and is no folder from save_to_disk. It holds: {held}.")
    splits = ", ".join(filter(None, by_split))
    if split not in by_split and (insist or len(by_split) > 1):
        raise UsageError(f"{folder} has no split {split}. Name one ({splits}) as {folder}@SPLIT, or files with a glob.")
    files = by_split.get(split) or next(iter(by_split.values()))
    if len({(file.parent, format_suffix(file)) for file in files}) > 1:
        names = ", ".join(str(file.relative_to(folder)) for file in files[:10])
        raise UsageError(f"{folder} holds files of several kinds or folders: {names}. Name yours with a glob.")
    return [str(file) for file in files]


def source_hash(source: str | list[str], split: str) -> str | None:
    """A hash of the bytes of the source's files, or None if it is not all files."""
    hashes = []
    for part in parts_of(source, split):
        file, _, sheet = (part, "", "") if Path(part).is_file() else part.rpartition("@")
        if not (Path(file).is_file() or in_memory.is_name(part)):
            return None
        hashes.append(part if in_memory.is_name(part) else file_hash(Path(file)) + sheet)
    return hashlib.sha256(" ".join(hashes).encode()).hexdigest()[:16]
