"""The KL term, which holds the policy near a reference policy."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Literal

from annotated_types import Ge

from grpo_cli.settings import ReplacedBy, ScaledBy, Section

if TYPE_CHECKING:
    from torch import Tensor

_WITH_BETA = ScaledBy("algo.kl.beta")


class Kl(Section):
    beta: Annotated[float, Ge(0)] = 0.0
    """Weight of the KL divergence from the reference."""
    estimator: Annotated[Literal["k2", "k3"], _WITH_BETA, ReplacedBy("algo.kl.placement", unless="loss")] = "k3"
    """The estimator in the loss. The reward always uses k1, which has no expected gradient in a loss."""
    placement: Annotated[Literal["loss", "reward"], _WITH_BETA] = "loss"
    """Where the KL term goes. `reward` needs a critic."""
    refresh_every: Annotated[int, Ge(0), _WITH_BETA] = 0
    """Steps after which the reference becomes the current policy; 0 for never."""

    @property
    def is_in_loss(self) -> bool:
        return self.beta > 0 and self.placement == "loss"

    @property
    def is_in_reward(self) -> bool:
        return self.beta > 0 and self.placement == "reward"

    def refreshes_after(self, step: int) -> bool:
        """Whether the reference becomes the policy after this step."""
        return self.beta > 0 and self.refresh_every > 0 and step % self.refresh_every == 0

    def divergence(self, logprobs: Tensor, reference: Tensor) -> Tensor:
        """An estimate of the divergence at each sampled token (Schulman, 2020). Neither k2 nor k3 is ever negative."""
        log_ratio = logprobs - reference
        if self.estimator == "k2":
            return log_ratio.square() / 2
        return (-log_ratio).expm1() + log_ratio

    def reward_penalties(self, old_logprobs: Tensor, reference: Tensor) -> Tensor:
        """What RLHF's PPO takes from each token's reward: beta times the log-ratio, which is the estimator k1."""
        return self.beta * (old_logprobs - reference)
