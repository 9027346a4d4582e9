"""Data sets that are made on the spot, and need no download."""

import random
from collections.abc import Callable, Iterator
from typing import Any

Row = dict[str, Any]

# Each is one token, after a space, for SmolLM2.
_WORDS = "cat dog sun red box car hat cup bed pen map key egg ice sea sky tea toy bus arm".split()  # noqa: SIM905
_SOLVED = "blue fish door -> door fish blue\ntree milk -> milk tree\nbook rain star ship -> ship star rain book\n"
_LISTS_BY_LENGTH = {2: 100, 3: 160, 4: 90, 5: 50}

_PRODUCTS, _SEEDS = 900, 10_000
_STORIES = (
    "Multiply {} by {}.",
    "A box holds {} pens. How many pens are in {} boxes?",
    "A ticket costs {} dollars. What do {} tickets cost?",
    "A train runs {} miles a day. How far does it go in {} days?",
)


def _turn(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


_ONE_CALCULATION = [
    _turn("system", "Use the calculator: write <calc>expression</calc>. Then give the result."),
    _turn("user", "What is 214 * 37?"),
    _turn("assistant", "<calc>214 * 37</calc>"),
    _turn("user", "<result>7918</result>"),
    _turn("assistant", "7918"),
]
_ONE_ANSWER = [_turn("system", "Give only the result."), _ONE_CALCULATION[1], _ONE_CALCULATION[-1]]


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


def _products() -> Iterator[Row]:
    """Three digits by two, which a small model cannot multiply, behind one example of how to ask the calculator.

    The column `unaided` asks the same question of a model that has no calculator.
    """
    draw = random.Random(0)
    for number in range(_PRODUCTS):
        a, b = 100 + number, 10 + int(90 * draw.random())
        question = _turn("user", _STORIES[number % len(_STORIES)].format(a, b))
        yield {"prompt": [*_ONE_CALCULATION, question], "unaided": [*_ONE_ANSWER, question], "answer": str(a * b)}


def _seeds() -> Iterator[Row]:
    """For an environment that makes up its own problems."""
    return ({"seed": seed} for seed in range(_SEEDS))


GENERATED: dict[str, Callable[[], Iterator[Row]]] = {
    "generated:arithmetic": _arithmetic,
    "generated:reverse": _reverse,
    "generated:products": _products,
    "generated:seeds": _seeds,
}
