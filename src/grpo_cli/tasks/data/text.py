"""Opens a text file in the encoding that it was saved in."""

import bz2
import gzip
import io
import logging
import lzma
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import charset_normalizer

from grpo_cli.errors import UsageError

log = logging.getLogger(__name__)

MAX_ROW_CHARACTERS = 1 << 20
_UNREADABLE = {
    b"\xd0\xcf\x11": "is a spreadsheet in Excel's old format. Save it as .xlsx or CSV.",
    b"\x28\xb5\x2f\xfd": "is compressed with zstd. Unpack it with unzstd.",
    b"version https://git-lfs": "is a Git LFS pointer, not the data. Run `git lfs pull` in its repository.",
}
_COMPRESSIONS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh9": bz2.open, b"\xfd7zXZ": lzma.open}
_WITHOUT_ZERO_BYTES = ["utf_8", "cp1252"]
_WITH_ZERO_BYTES = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32"]


def first_bytes(path: Path) -> bytes:
    """The start of a file, which shows its format. One that cannot be read is refused by its name."""
    with path.open("rb") as file:
        start = file.read(32)
    for mark, fault in _UNREADABLE.items():
        if start.startswith(mark):
            raise UsageError(f"{path} {fault}")
    return start


@contextmanager
def _opened(path: Path) -> Iterator[IO[bytes]]:
    """The file's bytes, unpacked if it is compressed."""
    start = first_bytes(path)
    opener = next((opener for mark, opener in _COMPRESSIONS.items() if start.startswith(mark)), open)
    try:
        with opener(path, "rb") as file:
            yield file
    except (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile) as error:
        raise UsageError(f"{path} is not a whole compressed file: {error}. Copy it again.") from None


def detect_encoding(path: Path) -> str:
    """One of the encodings that the docs name. Valid UTF-8 is always read as such, however odd its symbols."""
    with _opened(path) as file:
        raw = file.read()
    is_wide = 0 in raw[:4096]
    # No threshold on how untidy the text is: maths and code look like a wrong decoding.
    matches = charset_normalizer.from_bytes(
        raw,
        cp_isolation=_WITH_ZERO_BYTES if is_wide else _WITHOUT_ZERO_BYTES,
        threshold=100,
        preemptive_behaviour=False,
    )
    if is_wide and (best := matches.best()):
        return best.encoding
    if any("utf_8" in match.could_be_from_charset for match in matches):
        return "utf-8"
    row = raw.decode(errors="replace").partition("\ufffd")[0].count("\n") + 1
    if not matches or not raw.decode(errors="ignore").isascii():
        raise UsageError(
            f"{path}, row {row} is not UTF-8, and the file is not all Windows-1252 either.\n"
            "Save the file as UTF-8, or name its encoding, as in data.encoding=gbk."
        )
    log.warning("%s is not UTF-8 (row %d), so it is read as Windows-1252. data.encoding names another.", path, row)
    return "cp1252"


def read_lines(path: Path, encoding: str, limit: int = MAX_ROW_CHARACTERS) -> Iterator[str]:
    """Lines that end in \\n however they were saved, without byte-order marks."""
    number = 0
    try:
        with _opened(path) as raw, io.TextIOWrapper(raw, encoding) as file:
            while line := file.readline(limit + 1):
                number += 1
                if len(line) > limit:
                    raise too_large(f"{path}, row {number}")
                yield line.lstrip("\ufeff")
    except UnicodeError:
        raise UsageError(f"{path} is not {encoding} text after row {number}. Set data.encoding.") from None
    except LookupError:
        raise UsageError(f"data.encoding={encoding} is no encoding. Try utf-8, cp1252 or gbk.") from None


def too_large(place: str) -> UsageError:
    return UsageError(f"{place} has more than {MAX_ROW_CHARACTERS:,} characters, the limit for a row. Shorten it.")
