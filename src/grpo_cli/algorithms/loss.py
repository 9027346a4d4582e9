"""The policy's loss on one micro-batch, and which episodes enter it.

It is a plain weighted sum over tokens, so micro-batches simply add up.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated

from annotated_types import Ge, Interval

from grpo_cli.algorithms.kl import Kl
from grpo_cli.algorithms.objectives import Objective, Tokens
from grpo_cli.records import LOGGED, Episode
from grpo_cli.settings import ReplacedBy, ScaledBy, Section

if TYPE_CHECKING:
    from torch import Tensor


class Mismatch(Section):
    cap: Annotated[Annotated[float, Ge(1)] | None, ReplacedBy("algo.mismatch.reuse_logprobs", unless=False)] = 2.0
    """The sampler's probabilities differ slightly from the trainer's, so each token is weighted by their ratio, up to
    this cap. Null turns that correction off."""
    reuse_logprobs: bool = False
    """Takes the sampler's log-probs as those of the old policy, which saves a pass of the model."""


@dataclass(frozen=True)
class LossInputs:
    """All that the policy's loss reads. Every tensor is [tokens]."""

    tokens: Tokens
    weights: Tensor  # from the reduction
    nll_weights: Tensor
    sampler_logprobs: Tensor


@dataclass(frozen=True)
class PolicyLoss:
    """The objective with its corrections and regularisers, negated."""

    objective: Objective
    kl: Kl
    mismatch: Mismatch
    entropy_weight: float

    @property
    def vanishes_without_advantage(self) -> bool:
        """Whether a token with an advantage of 0 and no NLL weight adds nothing to the gradient."""
        return self.objective.vanishes_without_advantage and not self.entropy_weight and not self.kl.is_in_loss

    @property
    def needs_reference(self) -> bool:
        return self.kl.beta > 0 or "reference_logprobs" in self.objective.reads

    @property
    def needs_entropy_gradient(self) -> bool:
        return self.entropy_weight > 0 or "entropy_gradient" in self.objective.reads

    def __call__(self, inputs: LossInputs) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss, and figures for the log with one value per token."""
        tokens = inputs.tokens
        assert tokens.entropy is not None
        gain = self.objective(tokens)
        figures = {"entropy": tokens.entropy} | {f"{LOGGED}{name}": values for name, values in tokens.logged.items()}
        if self.mismatch.cap is not None:
            # Truncated importance sampling: the engine's distribution is not quite the old policy's.
            gain = gain * (tokens.old_logprobs - inputs.sampler_logprobs).exp().clamp(max=self.mismatch.cap)
        if self.kl.beta and tokens.reference_logprobs is not None:
            figures["kl"] = self.kl.divergence(tokens.logprobs, tokens.reference_logprobs)
            if self.kl.is_in_loss:
                gain = gain - self.kl.beta * figures["kl"]
        if self.entropy_weight:
            gain = gain + self.entropy_weight * tokens.entropy
        if (is_clipped := self.objective.is_clipped(tokens)) is not None:
            figures["clip_ratio/region_mean"] = is_clipped
        return -(inputs.weights * gain + inputs.nll_weights * tokens.logprobs).sum(), figures


class Overlong(Section):
    """The penalty and the mask for episodes near the length limit (DAPO; Yu et al., 2025, arXiv:2503.14476).

    A response that is cut off before its answer scores as wrong, however sound it was. The penalty warns of that cliff.
    """

    factor: Annotated[float, Ge(0)] = 0.0
    """How much a response at the length limit loses of its reward. With 0 there is no such penalty."""
    start: Annotated[float, Interval(ge=0, lt=1), ScaledBy("algo.overlong.factor")] = 0.8
    """The share of the length limit from which the penalty grows, linearly from 0."""
    mask: bool = False
    """Leaves responses that were cut off out of the loss. Their rewards still count in their group's mean."""

    def penalty(self, length: int, limit: int) -> float:
        """What is added to the reward: 0 up to a share of the limit, then falling linearly to -factor at the limit."""
        start = self.start * limit
        if not self.factor or length <= start:
            return 0.0
        return self.factor * (start - length) / (limit - start)

    def penalised(self, group: list[Episode], limit: int) -> tuple[Episode, ...]:
        """A group's episodes, the scored ones with their penalties.

        One that was ended in a loop would have run to the limit. One that made its grading fail must stay the lowest.
        """
        penalties = [
            0.0 if each.reward is None else self.penalty(limit if each.looped else each.length, limit) for each in group
        ]
        return tuple(
            each if each.reward is None else replace(each, penalty=min(penalties) if each.score.error else penalty)
            for each, penalty in zip(group, penalties, strict=True)
        )

    def is_trainable(self, episode: Episode) -> bool:
        """Whether an episode enters the loss. One that does not is also left out of the counts that divide the loss.

        A paused episode does enter it: it has no reward yet, but a critic gives it advantages.
        """
        return (episode.reward is not None or not episode.finished) and not self.masks(episode)

    def masks(self, episode: Episode) -> bool:
        return self.mask and episode.finish == "length"
