"""Objectives: what is maximised at each token, given its log-prob, its old log-prob and its advantage."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, ClassVar

from annotated_types import Ge, Gt, Interval

from grpo_cli.settings import ReadBy, Section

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
    # Each [tokens], and there only for an objective that `reads` it.
    ids: Tensor | None = None
    entropy: Tensor | None = None
    reference_logprobs: Tensor | None = None
    logged: dict[str, Tensor] = field(default_factory=dict)

    def log(self, name: str, values: Tensor) -> None:
        """Records the mean of the values over the step as a metric."""
        self.logged[name] = values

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

    @property
    def reads(self) -> frozenset[str]:
        """What it needs beyond the usual: `ids`, `entropy_gradient` or `reference_logprobs`."""
        return frozenset()

    def __call__(self, tokens: Tokens) -> Tensor:
        raise NotImplementedError

    def is_clipped(self, tokens: Tokens) -> Tensor | None:
        """The tokens at which a trust region acts, for the log. None for an objective without a hard one."""
        return None


class Clip(Section):
    low: Annotated[float, Interval(ge=0, le=1)] = 0.2
    """A token with a negative advantage is pushed down only until its ratio has fallen to 1 - low."""
    high: Annotated[float, Ge(0)] = 0.2
    """A token with a positive advantage is pushed up only until its ratio has risen to 1 + high.
    Under `cispo`, 1 + high caps a token's weight."""
    dual: Annotated[Annotated[float, Gt(1)] | None, ReadBy("algo.objective", ("clipped", "sequence_clipped"))] = None
    """A token with a negative advantage is no longer pulled back once its ratio is above this. Null always does."""

    def bound(self, ratio: Tensor) -> Tensor:
        return ratio.clamp(1 - self.low, 1 + self.high)


class Clipped(Objective):
    """The ratio times the advantage, with the ratio clipped if that is less (Schulman et al., 2017, arXiv:1707.06347).

    It is PPO's objective, and GRPO's. A token that has moved far enough in the direction of its advantage gains nothing
    more, and so has no gradient. One that has moved the wrong way is always pulled back, unless the dual clip bounds
    that too (Ye et al., 2020, arXiv:1912.09729): at a huge ratio, one such token would outweigh the batch.
    """

    name = "clipped"
    clip: Clip

    def ratio(self, tokens: Tokens) -> Tensor:
        return tokens.ratio

    def __call__(self, tokens: Tokens) -> Tensor:
        ratio, advantages = self.ratio(tokens), tokens.advantages
        gain = (ratio * advantages).minimum(self.clip.bound(ratio) * advantages)
        return gain.where(advantages >= 0, gain.maximum(self.clip.dual * advantages)) if self.clip.dual else gain

    def is_clipped(self, tokens: Tokens) -> Tensor:
        ratio, advantages = self.ratio(tokens), tokens.advantages
        is_outside = (ratio < 1 - self.clip.low) | (ratio > (self.clip.dual or math.inf))
        return (ratio > 1 + self.clip.high) & (advantages > 0) | is_outside & (advantages < 0)


class SequenceClipped(Clipped):
    """PPO's clip on one ratio for each response (GSPO; Zheng et al., 2025, arXiv:2507.18071).

    The reward is for the whole response, and a single token's ratio is a noisy measure of how far that has moved.
    """

    name = "sequence_clipped"
    has_one_ratio_per_response = True

    def ratio(self, tokens: Tokens) -> Tensor:
        return tokens.sequence_ratio


class ClippedWeight(Clipped):
    """The policy gradient, with the clipped ratio as a constant weight (CISPO; MiniMax, 2025, arXiv:2506.13585).

    Rare tokens reach PPO's clip first, and then teach nothing more. Here they keep a gradient, of a bounded size.
    """

    name = "clipped_weight"

    def __call__(self, tokens: Tokens) -> Tensor:
        return self.clip.bound(tokens.ratio.detach()) * tokens.advantages * tokens.logprobs

    def is_clipped(self, tokens: Tokens) -> Tensor:
        return self.clip.bound(tokens.ratio) != tokens.ratio


class ShiftMasked(Objective):
    """The ratio times the advantage, and 0 for a token that has moved enough (DPPO; Qi et al., 2026, arXiv:2602.04879).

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
    """How fast SAPO's gradient fades as the ratio leaves 1, for tokens with a positive advantage."""
    tau_negative: Annotated[float, Gt(0)] = 1.05
    """The same for tokens with a negative advantage."""


class SoftGate(Objective):
    """A sigmoid of the ratio, times the advantage (SAPO; Gao et al., 2025, arXiv:2511.20347).

    The gradient fades as the ratio leaves 1, where the clip cuts it off.
    The factor 4 / tau makes the slope 1 at ratio 1.
    """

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
