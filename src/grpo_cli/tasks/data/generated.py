"""Data sets that are made on the spot, and need no download."""

import random
from collections.abc import Callable, Iterator

Row = dict[str, str]

# Each is one token, after a space, for SmolLM2.
_WORDS = "cat dog sun red box car hat cup bed pen map key egg ice sea sky tea toy bus arm".split()  # noqa: SIM905
_SOLVED = "blue fish door -> door fish blue\ntree milk -> milk tree\nbook rain star ship -> ship star rain book\n"
_LISTS_BY_LENGTH = {2: 100, 3: 160, 4: 90, 5: 50}


def _arithmetic() -> Iterator[Row]:
    for a in range(30):
        for b in range(30):
            yield {"question": f"What is {a} + {b}?", "answer": str(a + b)}
            if a >= b:
                yield {"question": f"What is {a} - {b}?", "answer": str(a - b)}


def _reverse() -> Iterator[Row]:
    """Lists of words to reverse, behind three solved ones. Only `random()` is drawn, which no Python changes."""
    draw = random.Random(0)
    for length, count in _LISTS_BY_LENGTH.items():
        lists: dict[tuple[str, ...], None] = {}
        while len(lists) < count:
            lists[tuple(sorted(_WORDS, key=lambda _: draw.random())[:length])] = None
        for words in lists:
            yield {"question": f"{_SOLVED}{' '.join(words)} ->", "answer": " ".join(reversed(words))}


GENERATED: dict[str, Callable[[], Iterator[Row]]] = {"generated:arithmetic": _arithmetic, "generated:reverse": _reverse}
