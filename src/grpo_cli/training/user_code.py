"""Users' own objectives and advantages: each gets what it asks for, and is checked at every call.

A result of the wrong shape would broadcast, and train wrongly without an error.
"""

import inspect
import math
from collections.abc import Collection, Sequence
from dataclasses import fields, replace
from typing import Any, cast

import torch
from torch import Tensor

from grpo_cli.algorithms.advantages import GroupAdvantage
from grpo_cli.algorithms.objectives import Objective, Tokens
from grpo_cli.errors import UsageError
from grpo_cli.records import Episode, Problem, Score, Turn
from grpo_cli.system.plugins import call_users, load_function

_ON_REQUEST = ("ids", "reference_logprobs")  # what costs a transfer, or a pass


class UsersFunction:
    """A function of one argument, with the settings that the user gave it, and those of `offered` that it names."""

    def __init__(self, target: str, settings: dict[str, Any], offered: Sequence[str] = ()) -> None:
        self.target, self.settings, self.function = target, settings, load_function(target)
        signature = inspect.signature(self.function)
        self.named = [name for name in list(signature.parameters)[1:] if name in offered and name not in settings]
        try:
            signature.bind(None, **settings, **dict.fromkeys(self.named))
        except TypeError as error:
            may_name = f" Beside those it may name {', '.join(offered)}." if offered else ""
            raise UsageError(f"{target} does not fit its settings {settings}: {error}.{may_name}") from None

    def __call__(self, argument: Any, shaped_like: Tensor, **named: Any) -> Tensor:
        result = call_users(self.target, self.function, argument, **self.settings, **named)
        if not isinstance(result, Tensor) or result.shape != shaped_like.shape:
            found = list(result.shape) if isinstance(result, Tensor) else type(result).__name__
            raise UsageError(f"{self.target} must return a tensor of shape {list(shaped_like.shape)}, not {found}.")
        return result


class UsersAdvantage(GroupAdvantage):
    OFFERED = "lengths", "parts", "columns"
    function: UsersFunction

    def of(self, rewards: Tensor, episodes: Sequence[Episode], problem: Problem) -> Tensor:
        def part(label: str) -> Tensor:
            values = (each.score.parts.get(label) for each in episodes)
            return rewards.new_tensor([math.nan if value is None else value for value in values])

        makers = {
            "lengths": lambda: rewards.new_tensor([each.length for each in episodes]),
            "parts": lambda: {label: part(label) for each in episodes for label in each.score.parts},
            "columns": lambda: problem.as_row,
        }
        advantages = self.function(rewards, rewards, **{name: makers[name]() for name in self.function.named})
        if not advantages.isfinite().all():
            raise UsageError(
                f"{self.function.target} gives the advantages {advantages.tolist()} for the rewards "
                f"{rewards.tolist()}. All must be finite, also where the rewards are equal."
            )
        return advantages

    def try_on(self, problem: Problem, labels: Collection[str], group_size: int) -> None:
        """Calls it on a made-up group, so that a fault shows before the model loads."""
        rewards = torch.arange(1, group_size + 1, dtype=torch.float64) % 2
        episodes = [
            Episode((Turn([0] * length, [0.0] * length),), score=Score(reward, parts=dict.fromkeys(labels, reward)))
            for length, reward in enumerate(rewards.tolist(), 2)
        ]
        self.of(rewards, episodes, problem)


class _WatchedTokens(Tokens):
    """Notes what is read of it, and refuses what is not there because nothing had asked for it."""

    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__(name)
        if name in _ON_REQUEST:
            vars(self).setdefault("read", set()).add(name)
            if value is None:
                raise UsageError(f"It did not read tokens.{name} when it was first tried. Read it at every call.")
        return value


def _watched(tokens: Tokens) -> _WatchedTokens:
    return _WatchedTokens(**{each.name: getattr(tokens, each.name) for each in fields(tokens)})


class UsersObjective(Objective):
    vanishes_without_advantage = False  # it may have terms that an advantage of 0 does not switch off
    function: UsersFunction
    needs: frozenset[str]

    @classmethod
    def tried(cls, function: UsersFunction) -> "UsersObjective":
        """Calls the function on made-up tokens, which shows its faults before the model loads, and what it reads."""
        lengths, spread = torch.tensor([5, 1, 3, 7]), torch.linspace(0, 1, 16)
        response, old = torch.repeat_interleave(lengths), -0.1 - 3 * spread
        logprobs, entropy = (old + 0.1 * (9 * spread).sin()).requires_grad_(), (2 * spread + 0.1).requires_grad_()
        advantages = torch.tensor([1.0, -1.0, 0.0, -0.5])[response]
        tokens = _WatchedTokens(logprobs, old, advantages, response, lengths, torch.arange(16), entropy, old - 0.1)
        gain = function(tokens, logprobs)
        if not gain.requires_grad:
            raise UsageError(f"{function.target} gives no gradient. Its result must depend on tokens.logprobs.")
        call_users(function.target, gain.sum().backward)
        _check_logged(function, tokens)
        needs = vars(tokens).get("read", set()) | ({"entropy_gradient"} if entropy.grad is not None else set())
        return cls(function=function, needs=frozenset(needs))

    @property
    def reads(self) -> frozenset[str]:
        return self.needs

    def __call__(self, tokens: Tokens) -> Tensor:
        if tokens.entropy is not None and not tokens.entropy.requires_grad:
            tokens = replace(tokens, entropy=tokens.entropy.detach().requires_grad_())
            cast(Tensor, tokens.entropy).register_hook(self._refuse_gradient)
        gain = self.function(_watched(tokens), tokens.logprobs)
        _check_logged(self.function, tokens)
        return gain

    def _refuse_gradient(self, gradient: Tensor) -> None:
        """It would be lost without a word, since the entropy's own gradient was not computed."""
        raise UsageError(
            f"{self.function.target} did not depend on tokens.entropy when it was first tried, and now does. "
            "Use it at every call, as with torch.where in place of an `if`."
        )


def _check_logged(function: UsersFunction, tokens: Tokens) -> None:
    for name, values in tokens.logged.items():
        if not isinstance(name, str) or not isinstance(values, Tensor):
            raise UsageError(f"{function.target} must call tokens.log with a name and a tensor, as log('x', x).")
