"""Opens a text file in the encoding that it was saved in."""

import codecs
import logging
from collections.abc import Iterator
from pathlib import Path

from grpo_cli.errors import UsageError

log = logging.getLogger(__name__)

MAX_ROW_CHARACTERS = 1 << 20
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_BINARY = {b"PK\x03\x04": "a spreadsheet or a zip archive", b"\x1f\x8b": "compressed", b"\xd0\xcf\x11": "a spreadsheet"}


def detect_encoding(path: Path) -> str:
    with path.open("rb") as file:
        head = file.read(4096)
    for mark, kind in _BINARY.items():
        if head.startswith(mark):
            raise UsageError(f"{path} is {kind}. Save or unpack it as CSV, JSON Lines or Parquet.")
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    if head.count(0) > len(head) // 8:  # UTF-16 without a mark: Latin letters have a zero byte
        return "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    first_bad, some_utf8 = None, False
    with path.open("rb") as file:
        decoder, line = codecs.getincrementaldecoder("utf-8")("surrogateescape"), 1
        for chunk in iter(lambda: file.read(1 << 20), b""):
            text = decoder.decode(chunk, final=len(chunk) < 1 << 20)
            try:
                text.encode()
            except UnicodeEncodeError as error:
                first_bad = first_bad or line + text.count("\n", 0, error.start)
            some_utf8 = some_utf8 or not text.encode(errors="ignore").isascii()
            line += text.count("\n")
    if first_bad is None:
        return "utf-8"
    if some_utf8:
        raise UsageError(
            f"{path}, row {first_bad} is not UTF-8, though other text in the file is.\n"
            "Save the file as UTF-8, or name its encoding, as in data.encoding=gbk."
        )
    log.warning(
        "%s is not UTF-8 (row %d), so it is read as Windows-1252. data.encoding names another.", path, first_bad
    )
    return "cp1252"


def read_lines(path: Path, encoding: str, limit: int = MAX_ROW_CHARACTERS) -> Iterator[str]:
    """Lines that end in \\n however they were saved, without byte-order marks."""
    number = 0
    try:
        with path.open(encoding=encoding) as file:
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
