"""Lists the files that a source names: one, a list, a glob, or a folder of shards."""

import glob
import logging
import re
from pathlib import Path

from grpo_cli.errors import UsageError

log = logging.getLogger(__name__)
JSON_SUFFIXES, CSV_SUFFIXES = (".jsonl", ".json", ".ndjson"), (".csv", ".tsv")
DATA_SUFFIXES = (*JSON_SUFFIXES, *CSV_SUFFIXES, ".parquet", ".xlsx")
_COMPRESSED = (".gz", ".bz2", ".xz")
_SAVED_BY_DATASETS = ("state.json", "dataset_dict.json")
_NOT_DATA = ("dataset_info.json", "dataset_infos.json")
_SPLIT = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev|eval)(?![a-z])")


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
