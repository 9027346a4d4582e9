"""Rows from reasoning-gym's generators, named as `reasoning_gym:TASK[:OPTION=VALUE ...][@SPLIT]`."""

import base64
import json
import pickle
from collections.abc import Iterator
from dataclasses import fields
from typing import Any

import yaml

from grpo_cli.errors import UsageError
from grpo_cli.messages import first_line, nearest
from grpo_cli.rewards.reasoning_gym import COLUMN, check_installed

PREFIX = "reasoning_gym:"
# Its problem number i is made from the seed plus i, so neighbouring seeds give almost the same problems.
_TEST_SEED = 2**30
_TRAIN_SIZE, _TEST_SIZE = 5000, 200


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
