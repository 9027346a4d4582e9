"""Keeps a second writer out of a run's folder, on this node and on others.

The kernel's lock is not enough on a cluster. Under Lustre's `localflock` or NFS's `local_lock` it binds one node only,
and after a node's crash it may be freed late. So the writer also keeps its name in a file, with a count that it raises
every few seconds. Another node takes the folder over only once that count has stood still.
"""

import contextlib
import itertools
import os
import re
import socket
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import filelock
import psutil

from grpo_cli.errors import RunError, UsageError
from grpo_cli.system import exiting, files

BEAT_SECONDS = 2.0
_BEATS_OF_SILENCE = 8  # after which a writer counts as dead
_BEATS_OF_DOUBT = 1.5  # for which a writer is watched that is dead by all other signs


@contextlib.contextmanager
def locked(folder: Path, writes: bool = True) -> Iterator[None]:
    """Takes the folder, or refuses. Without `writes` it only finds out whether it could."""
    owner_file = folder / ".owner"
    lock = files.kernel_lock(folder / ".lock")
    with contextlib.ExitStack() as held:
        held.callback(lock.release, force=True)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            has_dead_owner = _wait_until_free(lock, owner_file)
            if writes:
                if has_dead_owner:
                    owner_file.unlink(missing_ok=True)
                held.enter_context(_beating(owner_file))
        except OSError as error:
            raise UsageError(f"{folder} cannot be written: {error.strerror}. Choose another run.dir.") from None
        yield


def _taken(folder: Path, owner: str | None = None) -> UsageError:
    name = f" ({owner.splitlines()[0]})" if owner else ""
    return UsageError(f"Another run is writing to {folder}{name}. Stop it, or set another run.dir.")


def _wait_until_free(lock: filelock.BaseFileLock, owner_file: Path) -> bool:
    """Returns whether a dead writer has left its name."""
    first, deadline = _read(owner_file), time.monotonic() + _BEATS_OF_SILENCE * BEAT_SECONDS
    while True:
        is_free = True
        try:
            lock.acquire()
        except filelock.Timeout:
            is_free = False
        except OSError as error:
            if error.errno not in files.NO_LOCKS:
                raise
        owner, is_over = _read(owner_file), time.monotonic() > deadline
        if owner not in (first, None) or (is_over and not is_free):
            raise _taken(owner_file.parent, owner)
        if is_free and (owner is None or is_over or (lock.is_locked and _has_died_here(owner))):
            return owner is not None
        time.sleep(BEAT_SECONDS / 10)


def _has_died_here(owner: str) -> bool:
    process = _process_here(owner)
    return process is not None and not psutil.pid_exists(process)


def _process_here(owner: str | None) -> int | None:
    """The writer's process id, if it is on this node."""
    found = re.match(rf"{re.escape(socket.gethostname())}, process (\d+)", owner or "")
    return int(found[1]) if found else None


def without_a_writer(folders: Iterable[Path]) -> set[Path]:
    """Those of the folders that no process is writing to. They are all watched at once, for some seconds at most.

    It only reads, and never tries the kernel's lock, so it works in a read-only folder and is in no writer's way.
    """
    silent: dict[Path, str | None] = {}
    deadlines: dict[Path, float] = {}
    for folder in folders:
        with contextlib.suppress(OSError):  # where the name cannot be read, nothing says that the writer is gone
            owner = _read(folder / ".owner")
            if not _has_lock_open(_process_here(owner), folder):
                deadlines[folder] = time.monotonic() + _seconds_to_watch(folder / ".owner", owner)
                silent[folder] = owner
    while any(time.monotonic() < deadlines[folder] for folder in silent):
        time.sleep(BEAT_SECONDS / 20)
        silent = {folder: owner for folder, owner in silent.items() if _read(folder / ".owner") == owner}
    return set(silent)


def _has_lock_open(process: int | None, folder: Path) -> bool:
    """That the process exists would say too little: its id may have been reused, or the folder copied."""
    try:
        opened = psutil.Process(process).open_files() if process else []
    except psutil.Error:
        return False
    return str(folder.resolve() / ".lock") in {file.path for file in opened}


def _seconds_to_watch(owner_file: Path, owner: str | None) -> float:
    """Never none, since another node's clock may be off, and a container may share our name but not our process ids."""
    least, most = _BEATS_OF_DOUBT * BEAT_SECONDS, _BEATS_OF_SILENCE * BEAT_SECONDS
    if owner is None or _has_died_here(owner):
        return least
    return min(max(most - (time.time() - owner_file.stat().st_mtime), least), most)


def _read(owner_file: Path) -> str | None:
    try:
        return owner_file.read_text(errors="replace")
    except FileNotFoundError:
        return None


@contextlib.contextmanager
def _beating(owner_file: Path) -> Iterator[None]:
    """Shows that this process lives, and ends it without a save if another has had the folder meanwhile."""
    job = f", Slurm job {job_id}" if (job_id := os.environ.get("SLURM_JOB_ID")) else ""
    name, is_done = f"{socket.gethostname()}, process {os.getpid()}{job}\n", threading.Event()

    def beat() -> None:
        latest = time.monotonic()
        for count in itertools.count(1):
            if is_done.wait(BEAT_SECONDS):
                return
            with contextlib.suppress(OSError):  # the file system may recover
                owner, was_silent = _read(owner_file), time.monotonic() - latest > _BEATS_OF_SILENCE * BEAT_SECONDS
                if (owner and not owner.startswith(name)) or (not owner and was_silent):
                    exiting.abandon(RunError(f"Another run has taken {owner_file.parent} over from this one."))
                    return
                # In place: other nodes may go on seeing a file that was replaced, and a full disk has no room for one.
                with owner_file.open("w" if owner is None else "r+") as file:
                    file.write(f"{name}{count}")
                latest = time.monotonic()

    try:  # where the kernel has no lock, two may come this far at once
        with owner_file.open("x") as file:
            file.write(name)
    except FileExistsError:
        raise _taken(owner_file.parent) from None
    (heart := threading.Thread(target=beat, daemon=True)).start()
    try:
        yield
    finally:
        is_done.set()
        heart.join(BEAT_SECONDS)
        with contextlib.suppress(OSError):
            if (_read(owner_file) or "").startswith(name):
                owner_file.unlink()
