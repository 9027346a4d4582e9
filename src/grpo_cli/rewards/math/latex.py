"""Finds boxed answers, in a response or in a worked solution."""

import re
from collections.abc import Iterator

_BOX = re.compile(r"\\(?:boxed|fbox)\s*")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_BARE = re.compile(r"(?<=\s)[^\s$]+")


def closing_brace(text: str, opening: int) -> int | None:
    depth = 0
    for match in _BRACE.finditer(text, opening):
        depth += {"{": 1, "}": -1}.get(match[0], 0)
        if depth == 0:
            return match.start()
    return None


def boxes(text: str) -> Iterator[tuple[int, int, str | None]]:
    """The start, end and content of each box. One that never closes has no content, and is the last."""
    place = 0
    while box := _BOX.search(text, place):
        place = box.end()
        if text.startswith("{", place):
            end = closing_brace(text, place)
            if end is None:
                yield box.start(), len(text), None
                return
            yield box.start(), end + 1, text[place + 1 : end]
            place = end + 1
        elif bare := _BARE.match(text, place):
            place = bare.end()
            yield box.start(), place, bare[0].rstrip(".,")
