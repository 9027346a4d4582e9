"""Data sets that are made on the spot, and need no download: our own, and reasoning-gym's."""

import base64
import json
import pickle
import random
from collections.abc import Callable, Iterator
from dataclasses import fields
from typing import Any

import yaml

from grpo_cli.errors import UsageError
from grpo_cli.graders.reasoning_gym import COLUMN, check_installed
from grpo_cli.messages import first_line, nearest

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
PREFIX = "reasoning_gym:"
# Its problem number i is made from the seed plus i, so neighbouring seeds give almost the same problems.
_TEST_SEED = 2**30
_TRAIN_SIZE, _TEST_SIZE = 5000, 200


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


def gym_rows(source: str, split: str) -> Iterator[dict[str, Any]]:
    check_installed()
    import reasoning_gym
    from reasoning_gym.factory import DATASETS

    written, _, named_split = source.removeprefix(PREFIX).partition("@")
    task, *pairs = written.split(":")
    if task not in DATASETS:
        raise UsageError(f"reasoning-gym has no task {task}. {nearest(task, DATASETS)}")
    is_test = (named_split or split) != "train"
    try:
        options = {name: yaml.safe_load(value) for name, value in (pair.split("=", 1) for pair in pairs)}
        size, seed = options.pop("size", _TEST_SIZE if is_test else _TRAIN_SIZE), options.pop("seed", 0)
        if not 0 <= seed < seed + size <= _TEST_SEED:
            raise ValueError(f"seed and size must lie between 0 and {_TEST_SEED}")
        entries = reasoning_gym.create_dataset(task, size=size, seed=seed + (_TEST_SEED if is_test else 0), **options)
    except (AssertionError, TypeError, ValueError, yaml.YAMLError) as error:
        known = ", ".join(each.name for each in fields(DATASETS[task][1]))
        way_out = f"Write {PREFIX}{task}:OPTION=VALUE:OPTION=VALUE, with any of: {known}."
        raise UsageError(f"{source}: {first_line(error)}. {way_out}") from None
    for entry in entries:
        pickled = base64.b64encode(pickle.dumps(entry)).decode()
        scoring = json.dumps({"task": task, "options": options, "entry": pickled})
        yield {"question": entry["question"], "answer": entry["answer"], "data_source": task, COLUMN: scoring}
