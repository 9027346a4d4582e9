"""Carries an episode's environment to a reward that asks for TRL's `environments`, which runs in another process."""

import contextlib
import pickle
from typing import Any

from grpo_cli.system.plugins import load_function


def snapshot(target: str, instance: Any) -> bytes:
    """The object's attributes, but for those that cannot be pickled, such as an open connection."""
    attributes = {}
    for name, value in getattr(instance, "__dict__", {}).items():
        with contextlib.suppress(Exception):
            attributes[name] = pickle.dumps(value)
    return pickle.dumps((target, attributes))


def from_snapshot(stored: bytes) -> Any:
    """An object of the same class, with those attributes. Its __init__ does not run."""
    target, attributes = pickle.loads(stored)
    instance = object.__new__(load_function(target))  # type: ignore[arg-type]
    vars(instance).update({name: pickle.loads(value) for name, value in attributes.items()})
    return instance
