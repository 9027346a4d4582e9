"""Writes that a crash cannot leave half done, and folders on this node's own disk that must not outlast their use."""

import contextlib
import errno
import hashlib
import json
import logging
import os
import resource
import secrets
import shutil
import socket
import tempfile
from array import array
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from grpo_cli.errors import UsageError
from grpo_cli.messages import warn_once

log = logging.getLogger(__name__)
NO_LOCKS = errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP  # how a file system says that it has none
_LOCK = ".owner"
_CACHES = {
    "TRITON_CACHE_DIR": "triton",
    "VLLM_CACHE_ROOT": "vllm",
    "FLASHINFER_WORKSPACE_BASE": "flashinfer",
    "CUDA_CACHE_PATH": "cuda",
}


def sync(path: Path) -> None:
    """Waits until a file or a folder is on disk. Some file systems cannot do that for a folder, which is no fault."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EBADF, errno.EOPNOTSUPP, errno.ENOSYS) or not path.is_dir():
            raise
    finally:
        os.close(descriptor)


def is_out_of_space(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def write_text(path: Path, text: str | Iterable[str]) -> None:
    """Given in parts, the text is never in memory as a whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("w", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines([text] if isinstance(text, str) else text)
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def json_line(value: Any, indent: int | None = None) -> str:
    """Strict JSON, which has no word for NaN or infinity. They become null."""
    try:
        return json.dumps(value, default=_plain, allow_nan=False, indent=indent) + "\n"
    except ValueError:
        return json_line(json.loads(json.dumps(value, default=_plain), parse_constant=lambda _: None), indent)


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, array) else str(value)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json_line(value, indent=2))


def write_rows(path: Path, rows: Iterable[Any]) -> None:
    write_text(path, map(json_line, rows))


def publish(partial: Path, target: Path) -> None:
    """Gives a folder its name once all of it is on disk."""
    for path in [*partial.rglob("*"), partial]:
        sync(path)
    partial.rename(target)
    sync(target.parent)


def append_row(path: Path, row: Any) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(json_line(row))
    sync(path)


def read_rows(path: Path, keys: Collection[str] = ()) -> list[dict[str, Any]]:
    return list(each_row(path, keys))


def each_row(path: Path, keys: Collection[str] = ()) -> Iterator[dict[str, Any]]:
    """The rows that are whole and have these keys, with a warning of any others.

    A last line that has no end yet may be in the middle of being written.
    """
    whole, is_damaged = 0, False
    with path.open("rb") if path.is_file() else contextlib.nullcontext(list[bytes]()) as lines:
        for line in lines:
            if line.endswith(b"\n") and (row := parsed(line, keys)) is not None:
                whole += 1
                yield row
            else:
                is_damaged |= line.endswith(b"\n") or b"\0" in line
    if is_damaged:
        warn_once(log, f"{path} is damaged. Only its {whole} whole rows are read.")


def parsed(text: bytes, keys: Collection[str] = ()) -> dict[str, Any] | None:
    """A JSON object that has these keys, or None for anything else."""
    try:
        value = json.loads(text.decode())
    except ValueError:
        return None
    return value if isinstance(value, dict) and all(key in value for key in keys) else None


def ends_on_a_whole_line(path: Path) -> bool:
    """A quick sign that a file of rows was not cut or zeroed."""
    try:
        with path.open("rb") as file:
            file.seek(max(path.stat().st_size - 1, 0))
            return file.read() == b"\n"
    except OSError:
        return False


def file_hash(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def room_to_open() -> int:
    """How many more files this process may have open, once its limit is as high as it may set that itself."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard if hard > 0 else 1 << 13, 1 << 13)), hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0] - len(os.listdir("/dev/fd"))


def check_writable(folder: Path, key: str) -> None:
    """Refuses a folder that could not be made or written to, and makes nothing."""
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        cause = "is read-only" if nearest.is_dir() else "is a file"
        raise UsageError(f"{folder} cannot be written, since {nearest} {cause}. Choose another {key}.")


def keep_compiled_kernels_local() -> None:
    """Moves the compilers' caches from the home to the temporary folder, unless the user has placed them.

    Nodes often share a home, and jobs that compile at once into a network file system crash. The caches hold code that
    will be run, so a folder that another user has made under our name is not used, nor a `noexec` disk.
    """
    unset = [name for name in _CACHES if not os.environ.get(name)]
    if not unset or os.statvfs(tempfile.gettempdir()).f_flag & getattr(os, "ST_NOEXEC", 0):
        return
    root = Path(tempfile.gettempdir(), f"grpo-kernels-{os.getuid()}-{socket.gethostname()}")
    with contextlib.suppress(FileExistsError):
        root.mkdir(mode=0o700)
    if root.lstat().st_uid != os.getuid() or root.lstat().st_mode & 0o022:
        root = Path(tempfile.mkdtemp(prefix="grpo-kernels-"))
    os.environ.update({name: str(root / _CACHES[name]) for name in unset})


class ScratchFolder:
    """A temporary folder that a later process removes if its owner was killed outright.

    Its owner holds a lock on a file in it, which the kernel frees however the owner ends.
    """

    def __init__(self, parent: Path, prefix: str) -> None:
        while not self._takes(Path(tempfile.mkdtemp(prefix=prefix, dir=parent))):
            pass

    def _takes(self, path: Path) -> bool:
        """False if another process found the new folder still unlocked, and claimed it as abandoned."""
        self.path, self.files, self._lock = path, path / "files", kernel_lock(path / _LOCK)
        try:
            self._lock.acquire()
        except TimeoutError:
            return False
        except OSError:  # a file system without locks
            pass
        with contextlib.suppress(FileNotFoundError):
            self.files.mkdir(mode=0o700)
        return self.files.is_dir()

    def remove(self) -> None:
        self._lock.release(force=True)
        shutil.rmtree(self.path, ignore_errors=True)


def kernel_lock(file: Path) -> Any:
    """A lock that is taken at once or not at all, and that the kernel frees when its holder dies."""
    import filelock  # here, since a reward's worker needs none

    return filelock.FileLock(file, blocking=False, fallback_to_soft=False, preserve_lock_file=True, thread_local=False)


def abandoned(parent: Path, prefix: str) -> list[Path]:
    """Claims the scratch folders whose owners are gone, however much of one they had made or removed.

    Each is renamed under its lock, so that an owner that was only about to take that lock cannot go on to use it.
    """
    claimed = []
    for folder in list(parent.glob(f"{prefix}????????")):
        with contextlib.suppress(OSError), contextlib.ExitStack() as held:  # it is in use, gone, or another user's
            entries = os.listdir(folder)
            if folder.is_symlink() or (entries and not {_LOCK, "files"} & set(entries)):
                continue
            try:
                held.enter_context(kernel_lock(folder / _LOCK))
            except OSError as error:
                if error.errno not in NO_LOCKS:
                    continue
            claimed.append(folder.rename(parent / f"{prefix}{secrets.token_hex(4)}"))
    return claimed
