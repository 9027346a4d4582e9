"""Objectives: what is maximised at each token, given its log-prob, its old log-prob and its advantage."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, ClassVar

from annotated_types import Ge, Gt, Interval

from grpo_cli.settings import Section

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Tokens:
    """The responses of a micro-batch, end to end. Users' objectives receive this, so its names are public."""

    logprobs: Tensor  # [tokens], with a gradient
    old_logprobs: Tensor  # [tokens]
    advantages: Tensor  # [tokens]
    response: Tensor  # [tokens], the position of each token's response in `lengths`
    lengths: Tensor  # [responses]

    @property
    def ratio(self) -> Tensor:
        """The importance ratio: how much likelier each token is now than under the policy that sampled it."""
        return (self.logprobs - self.old_logprobs).exp()

    @property
    def sequence_ratio(self) -> Tensor:
        """The geometric mean of a response's ratios, at each of its tokens."""
        return self.response_mean(self.logprobs - self.old_logprobs).exp()

    def response_mean(self, values: Tensor) -> Tensor:
        """Gives each token the mean of the values over its response."""
        sums = values.new_zeros(len(self.lengths)).index_add(0, self.response, values)
        return (sums / self.lengths)[self.response]


class Objective(Section):
    """Gives the gain at each token, [tokens]. A subclass's fields are keys under `algo`."""

    name: ClassVar[str]
    has_ratio: ClassVar[bool] = True  # without one, nothing corrects for the updates since the batch was sampled
    has_one_ratio_per_response: ClassVar[bool] = False
    vanishes_without_advantage: ClassVar[bool] = True  # so that a response with advantage 0 need not be run

    def __call__(self, tokens: Tokens) -> Tensor:
        raise NotImplementedError

    def is_clipped(self, tokens: Tokens) -> Tensor | None:
        """The tokens at which a trust region acts, for the log. None for an objective without a hard one."""
        return None


class Clip(Section):
    low: Annotated[float, Interval(ge=0, le=1)] = 0.2
    """The ratio's lower bound is 1 - low."""
    high: Annotated[float, Ge(0)] = 0.2
    """The ratio's upper bound is 1 + high."""

    def bound(self, ratio: Tensor) -> Tensor:
        return ratio.clamp(1 - self.low, 1 + self.high)


class Clipped(Objective):
    """PPO's objective (Schulman et al., 2017). It is the pessimistic bound: leaving the trust region never pays."""

    name = "clipped"
    clip: Clip

    def ratio(self, tokens: Tokens) -> Tensor:
        return tokens.ratio

    def __call__(self, tokens: Tokens) -> Tensor:
        ratio = self.ratio(tokens)
        return (ratio * tokens.advantages).minimum(self.clip.bound(ratio) * tokens.advantages)

    def is_clipped(self, tokens: Tokens) -> Tensor:
        ratio, advantages = self.ratio(tokens), tokens.advantages
        return (ratio > 1 + self.clip.high) & (advantages > 0) | (ratio < 1 - self.clip.low) & (advantages < 0)


class SequenceClipped(Clipped):
    """GSPO (Zheng et al., 2025): PPO's clip on one ratio per response, since the reward is for the whole response."""

    name = "sequence_clipped"
    has_one_ratio_per_response = True

    def ratio(self, tokens: Tokens) -> Tensor:
        return tokens.sequence_ratio


class ClippedWeight(Clipped):
    """CISPO (MiniMax, 2025): the clipped ratio is a constant weight, so a clipped token still has a gradient."""

    name = "clipped_weight"

    def __call__(self, tokens: Tokens) -> Tensor:
        return self.clip.bound(tokens.ratio.detach()) * tokens.advantages * tokens.logprobs

    def is_clipped(self, tokens: Tokens) -> Tensor:
        return self.clip.bound(tokens.ratio) != tokens.ratio


class ShiftMasked(Objective):
    """DPPO (Qi et al., 2026): the ratio times the advantage, and nothing for a token that has moved far enough.

    It bounds the probability itself. A bound on the ratio is too tight for rare tokens, and too loose for likely ones.
    """

    name = "shift_masked"
    max_shift: Annotated[float, Interval(gt=0, le=1)] = 0.2
    """A token has no gradient once its probability has moved this far in the direction of its advantage."""

    def __call__(self, tokens: Tokens) -> Tensor:
        return (tokens.ratio * tokens.advantages).masked_fill(self.is_clipped(tokens), 0.0)

    def is_clipped(self, tokens: Tokens) -> Tensor:
        shift = tokens.logprobs.exp() - tokens.old_logprobs.exp()
        return shift * tokens.advantages.sign() > self.max_shift


class Gate(Section):
    tau_positive: Annotated[float, Gt(0)] = 1.0
    """The soft gate's temperature where the advantage is positive."""
    tau_negative: Annotated[float, Gt(0)] = 1.05
    """The soft gate's temperature elsewhere."""


class SoftGate(Objective):
    """SAPO (Gao et al., 2025): a sigmoid of the ratio in place of the clip. 4 / tau makes its slope 1 at ratio 1."""

    name = "soft_gate"
    gate: Gate

    def __call__(self, tokens: Tokens) -> Tensor:
        advantages = tokens.advantages
        tau = advantages.new_full((), self.gate.tau_positive).where(advantages > 0, self.gate.tau_negative)
        return 4 / tau * (tau * (tokens.ratio - 1)).sigmoid() * advantages


class LogProb(Objective):
    """The plain policy gradient (Williams, 1992): the log-prob times the advantage."""

    name = "log_prob"
    has_ratio = False

    def __call__(self, tokens: Tokens) -> Tensor:
        return tokens.logprobs * tokens.advantages
