"""Turns the names in an algorithm's settings into functions."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from grpo_cli.algorithms import advantages
from grpo_cli.algorithms.objectives import OBJECTIVES, Objective
from grpo_cli.config.schema import Algo, Plugin
from grpo_cli.errors import RunError, UsageError
from grpo_cli.system.plugins import load_function, user_traceback


def objective(algo: Algo) -> Objective:
    if isinstance(algo.objective, Plugin):
        return _checked(algo.objective, lambda tokens: tokens.logprobs)
    return partial(OBJECTIVES[algo.objective], algo=algo)


def group_advantage(algo: Algo) -> Callable[[Tensor], Tensor] | None:
    """From one group's rewards to its advantages; None where a critic gives them."""
    if isinstance(algo.advantage, Plugin):
        return _checked(algo.advantage, lambda rewards: rewards)
    built_in: dict[str, Callable[[Tensor], Tensor]] = {
        "standardised": partial(advantages.standardised, sample_std=algo.std == "sample"),
        "centred": advantages.centred,
        "leave_one_out": advantages.leave_one_out,
    }
    return None if algo.has_critic else built_in[algo.advantage]


def _checked(plugin: Plugin, shaped_like: Callable[[Any], Tensor]) -> Callable[[Any], Tensor]:
    """A result of the wrong shape would broadcast, and train wrongly without an error."""
    function, settings = load_function(plugin.target), plugin.model_extra or {}
    try:
        inspect.signature(function).bind(None, **settings)
    except TypeError as error:
        raise UsageError(f"{plugin.target} does not fit its settings {settings}: {error}.") from None

    def call(argument: Any) -> Tensor:
        try:
            result = function(argument, **settings)
        except Exception as error:
            raise RunError(f"{plugin.target} failed:\n{user_traceback(error)}") from None
        expected = shaped_like(argument).shape
        if not isinstance(result, Tensor) or result.shape != expected:
            found = list(result.shape) if isinstance(result, Tensor) else type(result).__name__
            raise UsageError(f"{plugin.target} must return a tensor of shape {list(expected)}, not {found}.")
        return result

    return call
