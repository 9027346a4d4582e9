"""The Python interface, through which the commands run too. It is light, since every worker process imports it."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

if TYPE_CHECKING:
    from grpo_cli.commands.request import DryRun

PathLike = str | os.PathLike[str]
ConfigLike = PathLike | Mapping[str, Any]
Reward = Callable[..., Any] | str
Rows = Iterable[Mapping[str, Any]]


class Options(TypedDict, total=False):
    """The flags that the three commands share."""

    config_dir: PathLike | Sequence[PathLike]
    config_name: str | None
    dry_run: bool | DryRun


def train(
    *overrides: str,
    config: ConfigLike | Sequence[ConfigLike] = (),
    reward: Reward | Sequence[Reward] | None = None,
    data: Rows | PathLike | None = None,
    on_step: Callable[[dict[str, Any]], object] | None = None,
    from_checkpoint: PathLike | None = None,
    **options: Unpack[Options],
) -> dict[str, Any]:
    """Trains a model as `grpo train` does, and returns what its `--json` prints.

    `overrides` are its KEY=VALUE arguments, and `config` is a file or a dict of settings. `reward` stands for
    `reward.fn`, and `data` for `data.train`. `on_step` gets each step's row of metrics, once that is recorded.
    """
    from grpo_cli.commands.calling import call

    return call("train", overrides, config, reward, data, on_step, from_checkpoint=from_checkpoint, **options)


def evaluate(
    *overrides: PathLike,
    config: ConfigLike | Sequence[ConfigLike] = (),
    reward: Reward | Sequence[Reward] | None = None,
    data: Rows | PathLike | None = None,
    checkpoint: str | int | None = None,
    completions: PathLike | None = None,
    min_accuracy: float | None = None,
    **options: Unpack[Options],
) -> dict[str, Any]:
    """Measures a model's accuracy as `grpo eval` does, and returns what its `--json` prints.

    The first argument may be a run's folder. `data` stands for `data.eval`.
    """
    from grpo_cli.commands.calling import call

    flags: dict[str, Any] = {"checkpoint": checkpoint, "completions": completions, "min_accuracy": min_accuracy}
    return call("eval", overrides, config, reward, data, **flags, **options)


def rollout(
    *overrides: PathLike,
    config: ConfigLike | Sequence[ConfigLike] = (),
    reward: Reward | Sequence[Reward] | None = None,
    data: Rows | PathLike | None = None,
    checkpoint: str | int | None = None,
    **options: Unpack[Options],
) -> dict[str, Any]:
    """Samples and scores one batch as `grpo rollout` does, and returns what its `--json` prints.

    The first argument may be a run's folder. `data` stands for `data.train`.
    """
    from grpo_cli.commands.calling import call

    return call("rollout", overrides, config, reward, data, checkpoint=checkpoint, **options)
