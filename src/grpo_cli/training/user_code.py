"""Users' own objectives and advantages, checked at every call.

A result of the wrong shape would broadcast, and train wrongly without an error.
"""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING, Any

from grpo_cli.algorithms.advantages import GroupAdvantage
from grpo_cli.algorithms.objectives import Objective, Tokens
from grpo_cli.errors import RunError, UsageError
from grpo_cli.system.plugins import load_function, user_traceback

if TYPE_CHECKING:
    from torch import Tensor


class UsersFunction:
    """A function of one argument, with the settings that the user gave it."""

    def __init__(self, target: str, settings: dict[str, Any]) -> None:
        self.target, self.settings, self.function = target, settings, load_function(target)
        try:
            inspect.signature(self.function).bind(None, **settings)
        except TypeError as error:
            raise UsageError(f"{target} does not fit its settings {settings}: {error}.") from None

    def __call__(self, argument: Any, shaped_like: Tensor) -> Tensor:
        try:
            result = self.function(argument, **self.settings)
        except Exception as error:
            raise RunError(f"{self.target} failed:\n{user_traceback(error)}") from None
        is_tensor = isinstance(result, type(shaped_like))
        if not is_tensor or result.shape != shaped_like.shape:
            found = list(result.shape) if is_tensor else type(result).__name__
            raise UsageError(f"{self.target} must return a tensor of shape {list(shaped_like.shape)}, not {found}.")
        return result


class UsersObjective(Objective):
    vanishes_without_advantage = False  # it may have terms that an advantage of 0 does not switch off
    function: UsersFunction

    def __call__(self, tokens: Tokens) -> Tensor:
        return self.function(tokens, shaped_like=tokens.logprobs)


class UsersAdvantage(GroupAdvantage):
    function: UsersFunction

    def __call__(self, rewards: Tensor) -> Tensor:
        return self.function(rewards, shaped_like=rewards)
