"""Keeps a process going when its messages cannot be written: stderr is closed, or its disk is full.

Whatever Python code prints to these streams, a library's or a user's, goes without the secrets that are known.
"""

import contextlib
import io
import os
import sys
from typing import Any

from grpo_cli.redaction import scrubbed


class _Forgiving(io.FileIO):
    def write(self, data: Any) -> int:
        with contextlib.suppress(OSError):
            super().write(scrubbed(bytes(data).decode("latin-1")).encode("latin-1"))
        return len(data)


def forgiving(descriptor: int) -> io.TextIOWrapper:
    """A text stream that drops what it cannot write."""
    encoding = getattr(sys.__stderr__, "encoding", None)
    raw = io.BufferedWriter(_Forgiving(descriptor, "w", closefd=False))
    return io.TextIOWrapper(raw, encoding, "backslashreplace", line_buffering=True)


def forgive_stderr() -> None:
    """A closed standard descriptor is given /dev/null first, or the next file to be opened would take the messages."""
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(spare, True)
    os.close(spare)
    sys.stdout, sys.stderr = sys.stdout or forgiving(1), forgiving(2)
