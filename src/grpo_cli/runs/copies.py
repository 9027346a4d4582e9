"""Keeps a second copy of the two small files without which a run could not go on: run.json and config.yaml."""

import logging
from collections.abc import Callable
from pathlib import Path

from grpo_cli.errors import UsageError
from grpo_cli.messages import warn_once
from grpo_cli.system import files

log = logging.getLogger(__name__)


def copy_of(file: Path) -> Path:
    return file.with_name(f".{file.name}.copy")


def write_twice(file: Path, text: str) -> None:
    """The file first: a crash between the two then leaves a whole file, which wins over its older copy."""
    files.write_text(file, text)
    files.write_text(copy_of(file), text)


def whole_one(file: Path, is_whole: Callable[[bytes], bool], advice: str) -> Path | None:
    """The file, or its copy if it is damaged or gone; None if neither exists. A file that was edited counts."""
    own, spare = (path.read_bytes() if path.is_file() else None for path in (file, copy_of(file)))
    is_cut = own is not None and spare is not None and own.rstrip() != spare.rstrip() and spare.startswith(own)
    if own is not None and not is_cut and is_whole(own):
        return file
    if spare is not None and is_whole(spare):
        fault = "is missing" if own is None else "is damaged"
        warn_once(log, f"{file} {fault}, so its copy {copy_of(file).name} is read.")
        return copy_of(file)
    if own is not None:
        raise UsageError(f"{file} is damaged, or is not this program's. {advice}")
    return None
