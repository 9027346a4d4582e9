"""What the readers of data share: the kinds of rows, the limit on one, and the opening of a text file."""

import codecs
import gzip
import io
import logging
import lzma
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import chardet
import fsspec

from grpo_cli.errors import UsageError

log = logging.getLogger(__name__)
Rows = Iterator[tuple[int, Any]]
MAX_ROW_CHARACTERS = 1 << 20
_LARGEST_ROW_BYTES = 16 * MAX_ROW_CHARACTERS  # JSON may take 12 for a character
# Left to choose among all encodings, chardet misreads one short Windows-1252 file in ten, and LaTeX's ~{ too.
_ENCODINGS = "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252", "cp1251", "gb18030", "cp932"


class SheetRow(dict[str, Any]):
    """A row of a spreadsheet or a CSV file. Space around a cell cannot be seen there, so it means nothing."""


class SemicolonRow(SheetRow):
    """A row of a CSV file with semicolons, as spreadsheets save it where decimals are written with commas."""


class DateCell(str):
    """A spreadsheet's date as text."""


class Label(int):
    """The number of a class in a `ClassLabel` column. Its name is what a model is shown, and is to answer."""

    name: str | None = None  # None for -1, which a row without a label has


class TableRow(dict[str, Any]):
    """A row of an Arrow table, which gives a nested value every key that any other row's has, as null."""


@contextmanager
def _opened(path: Path) -> Iterator[IO[bytes]]:
    """The file's bytes, unpacked if its suffix says that it is compressed."""
    try:
        with fsspec.filesystem("file").open(str(path), compression="infer") as file:
            yield file
    except (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile) as error:
        raise UsageError(f"{path} is not a whole compressed file: {error}. Copy it again.") from None


def check_row_sizes(path: Path) -> None:
    """Refuses a row that is far over the limit before the file is read whole: a small one may unpack to any size."""
    row = 1
    with _opened(path) as file:
        # In a JSON document all rows may share a line.
        is_document = ".json" in path.suffixes or file.read(100).lstrip(codecs.BOM_UTF8).lstrip().startswith(b"[")
        ends = (b"\n", b"\r", b'"') if is_document else (b"\n", b"\r")
        while chunk := file.read(_LARGEST_ROW_BYTES):
            if len(chunk) == _LARGEST_ROW_BYTES and not any(end in chunk for end in ends):
                raise too_large(f"{path}, line {row}")
            row += chunk.count(b"\n")


def detect_encoding(path: Path) -> str:
    with _opened(path) as file:
        raw = file.read().replace(b"\b", b" ")  # what is left of a \boxed would make a short file look binary
    encoding = chardet.detect(raw, max_bytes=len(raw) + 1, include_encodings=_ENCODINGS)["encoding"] or "utf-8"
    if not (raw.isascii() or encoding.lower().startswith("utf")):
        as_utf8 = raw.decode(errors="replace")
        row = as_utf8.partition("\ufffd")[0].count("\n") + 1
        broken = as_utf8.count("\ufffd")
        sound = len(as_utf8) - len(as_utf8.encode("ascii", "ignore")) - broken
        # Other scripts' bytes are UTF-8 here and there by chance.
        if sound >= (1 if codecs.lookup(encoding).name == "cp1252" else broken):
            raise UsageError(
                f"{path}, row {row} is not UTF-8, though other parts of the file are.\n"
                "Save the file as UTF-8, or name its encoding, as in data.encoding=gbk."
            )
        log.warning("%s is not UTF-8 (row %d), so it is read as %s. data.encoding names another.", path, row, encoding)
    return encoding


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
        raise UsageError(
            f"{path} is not {encoding} text after row {number}. Set data.encoding, or give it the suffix of its format."
        ) from None
    except LookupError:
        raise UsageError(f"data.encoding={encoding} is no encoding. Try utf-8, cp1252 or gbk.") from None


def too_large(place: str) -> UsageError:
    return UsageError(f"{place} has more than {MAX_ROW_CHARACTERS:,} characters, the limit for a row. Shorten it.")
