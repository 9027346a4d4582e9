"""Ends every rank when one fails, with that rank's message.

The rank that fails leaves a note in the run folder, which all nodes share. torchrun stops only the ranks of its own
node, and only after the failed one has exited, which a blocked shutdown may keep it from doing.
"""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator

from grpo_cli.errors import PeerFailed, RunError
from grpo_cli.runs.folder import RunFolder
from grpo_cli.system import exiting, files, signals
from grpo_cli.system.ranks import Ranks

_POLL_SECONDS = 0.5


class FailureNote:
    """The file in which the first rank to fail tells the others why."""

    def __init__(self, folder: RunFolder) -> None:
        self.file = folder.path / ".failure"

    def write(self, message: str) -> None:
        with contextlib.suppress(OSError):
            if not self.read():
                files.write_text(self.file, message)

    def read(self) -> str | None:
        try:
            return self.file.read_text(encoding="utf-8")
        except OSError:
            return None


@contextlib.contextmanager
def ending_together(folder: RunFolder, ranks: Ranks) -> Iterator[None]:
    """Every rank enters it. An error in the block ends all of them, each after any save that it has under way."""
    if ranks.size == 1:
        yield
        return
    if ranks.is_main:
        FailureNote(folder).file.unlink(missing_ok=True)
    ranks.gather(None)
    is_over = threading.Event()
    threading.Thread(target=_stop_on_failure, args=(folder, ranks, is_over), daemon=True).start()
    try:
        try:
            yield
        except Exception:
            signals.raise_if_signalled()  # a peer that stopped first shows here as a broken connection
            raise
    except BaseException as error:
        is_over.set()
        note = FailureNote(folder).read()
        # After a peer's failure, an error in a collective is its effect. One of our own errors is never that.
        if isinstance(error, RunError) or (
            isinstance(error, Exception) and not note and "gloo" not in str(error).lower()
        ):
            signals.ignore_stops()  # before the note, which brings a SIGTERM
            FailureNote(folder).write(f"rank {ranks.rank}: {error}")
            exiting.abandon_after(exiting.EXIT_SECONDS, error)
        elif note:
            signals.ignore_stops()
            exiting.abandon_after(exiting.EXIT_SECONDS, PeerFailed(note))
            raise PeerFailed(note) from None
        raise
    is_over.set()


def _stop_on_failure(folder: RunFolder, ranks: Ranks, is_over: threading.Event) -> None:
    """Asks the main thread to save and stop. If it is inside a call that never returns, ends the process."""
    while not (note := FailureNote(folder).read()):
        if is_over.wait(_POLL_SECONDS):
            return
    if not is_over.is_set():
        os.kill(os.getpid(), signal.SIGTERM)
    while not is_over.wait(exiting.EXIT_SECONDS):
        if not signals.is_held():
            if ranks.is_main:
                folder.update_info(status="failed", error=note)
            exiting.abandon(PeerFailed(note))
