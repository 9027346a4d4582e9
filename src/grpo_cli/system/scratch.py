"""Temporary folders that a later process removes if their owner was killed outright."""

import contextlib
import errno
import fcntl
import shutil
import tempfile
from pathlib import Path

_LOCK = ".owner"


class ScratchFolder:
    """Its owner holds a lock on a file in it, which the kernel frees however the owner ends."""

    def __init__(self, parent: Path, prefix: str) -> None:
        self.path = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
        self._lock = (self.path / f"{_LOCK}.new").open("w")
        with contextlib.suppress(OSError):  # a file system without locks
            fcntl.flock(self._lock, fcntl.LOCK_EX)
        (self.path / f"{_LOCK}.new").rename(self.path / _LOCK)
        self.files = self.path / "files"
        self.files.mkdir()

    def remove(self) -> None:
        self._lock.close()
        shutil.rmtree(self.path, ignore_errors=True)


def abandoned(parent: Path, prefix: str) -> list[Path]:
    """The scratch folders whose owners are gone."""
    return [folder for folder in parent.glob(f"{prefix}*") if not folder.is_symlink() and _is_abandoned(folder)]


def _is_abandoned(folder: Path) -> bool:
    try:
        with (folder / _LOCK).open("r+") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
    return True
