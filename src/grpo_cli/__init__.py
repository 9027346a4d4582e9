"""Reinforcement learning for language models.

The names here are the Python interface, which docs/python.md describes. Every module is internal.
"""

import importlib

# Python binds a folder's name here when it is first imported. That must not come later, and hide the function.
importlib.import_module("grpo_cli.rollout")

from grpo_cli.api import evaluate, rollout, train  # noqa: E402
from grpo_cli.errors import RunError, UsageError  # noqa: E402

__all__ = ["RunError", "UsageError", "evaluate", "rollout", "train"]
