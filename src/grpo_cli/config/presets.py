"""Where presets live. Light enough for `--help`."""

import re
from collections.abc import Sequence
from pathlib import Path

from grpo_cli.messages import shipped

CONF = shipped("conf")

DEFAULT_PRESETS = {
    "algo": "grpo",
    "model": "qwen-0.5b",
    "data": "gsm8k",
    "reward": "math",
    "sampler": "auto",
    "logger": "local",
    "pace": "exact",
}
GROUPS = (*DEFAULT_PRESETS, "recipe")


def presets(group: str, config_dirs: Sequence[Path] = ()) -> dict[str, Path]:
    """A group's presets by name. The user's win over ours, and a later folder over an earlier one."""
    return {path.stem: path for root in (CONF, *config_dirs) for path in sorted((root / group).glob("*.yaml"))}


def group_of(key: str) -> str | None:
    """The group whose preset the key names: itself, or a task's `data` or `reward`."""
    of_task = re.fullmatch(r"tasks\.[^.]+\.(data|reward)", key)
    return of_task[1] if of_task else key if key in GROUPS else None
