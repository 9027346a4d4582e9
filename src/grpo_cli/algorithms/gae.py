"""Advantages from a critic: generalised advantage estimation, the critic's targets, and its loss.

A token's return is the sum of the rewards from it on. The critic predicts it: `values[t]` is its estimate before token
t. Every tensor is [tokens], over the tokens that the policy sampled in one episode.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

from annotated_types import Gt, Interval

from grpo_cli.algorithms.advantages import EPSILON, centre
from grpo_cli.settings import Section

if TYPE_CHECKING:
    from torch import Tensor


def generalised_advantages(rewards: Tensor, values: Tensor, gamma: float, lam: float, ahead: float = 0.0) -> Tensor:
    """Each token's advantage by GAE (Schulman et al., 2016, arXiv:1506.02438).

    A token's TD error is how much better the episode looks after it than before. Its advantage is the sum of its own
    and all later errors, discounted by gamma x lambda. `ahead` is the value after the last token: 0 for a finished
    episode, and the critic's estimate at the edge of a T-PPO window.
    """
    next_values = values.roll(-1)
    next_values[-1] = ahead
    errors = rewards + gamma * next_values - values
    advantages, running = [], 0.0
    for error in reversed(errors.tolist()):
        running = error + gamma * lam * running
        advantages.append(running)
    return errors.new_tensor(advantages[::-1])


def token_rewards(reward: float, values: Tensor, kl_penalties: Tensor | None = None) -> Tensor:
    """PPO's reward for each token: the episode's reward at its last, less any KL penalty at every one."""
    rewards = values.new_zeros(len(values))
    rewards[-1] = reward
    return rewards if kl_penalties is None else rewards - kl_penalties


class Gae(Section):
    gamma: Annotated[float, Interval(ge=0, le=1)] = 1.0
    """The discount: a reward is multiplied by this for each token that it lies ahead. At 1, all count in full."""
    lam: Annotated[float, Interval(ge=0, le=1)] = 0.95
    """GAE's lambda. At 1 an advantage comes from the final reward, which is noisy; nearer 0 it relies on the critic.
    With `algo.gae.length_alpha` this is its least value."""
    critic_lam: Annotated[float, Interval(ge=0, le=1)] | None = None
    """A separate lambda for what the critic is trained to predict, as in VC-PPO. Null uses the advantages' own."""
    length_alpha: Annotated[float, Gt(0)] | None = None
    """Makes lambda 1 - 1 / (alpha x length), as in VAPO, so that the reward still reaches a long response's start."""

    def policy_lambda(self, length: int) -> float:
        """Lambda for an episode of this length.

        Under VAPO (Yue et al., 2025, arXiv:2504.05118) longer episodes look further ahead, so that the final reward
        still reaches their first tokens. The formula is negative for short ones, hence the floor.
        """
        if self.length_alpha is None:
            return self.lam
        return max(self.lam, 1 - 1 / (self.length_alpha * length))

    def advantages(self, rewards: Tensor, values: Tensor, ahead: float = 0.0) -> Tensor:
        """The policy's advantage at each token."""
        return generalised_advantages(rewards, values, self.gamma, self.policy_lambda(len(values)), ahead)

    def returns(self, rewards: Tensor) -> Tensor:
        """The discounted sum of a finished episode's rewards from each token on, which owes nothing to the critic."""
        return generalised_advantages(rewards, rewards.new_zeros(len(rewards)), self.gamma, lam=1.0)

    def value_targets(self, rewards: Tensor, values: Tensor, pretraining: bool) -> Tensor:
        """What the critic should have predicted for a finished episode: the lambda-return.

        Pretraining fits the plain return (VC-PPO; Yuan et al., 2025, arXiv:2503.01491), since the lambda-return is made
        of the critic's own values, which at first are noise.
        """
        lam = self.policy_lambda(len(values)) if self.critic_lam is None else self.critic_lam
        if pretraining:
            lam = 1.0
        return generalised_advantages(rewards, values, self.gamma, lam) + values


def value_loss(values: Tensor, old_values: Tensor, targets: Tensor, clip: float | None) -> Tensor:
    """Half the squared error at each token. With a clip, moving further than that from the old value does not pay."""
    error = (values - targets).square()
    if clip is not None:
        bounded = values.clamp(old_values - clip, old_values + clip)
        error = error.maximum((bounded - targets).square())
    return error / 2


def explained_variance(values: Tensor, returns: Tensor) -> float | None:
    """The share of the returns' variance that the values account for: 1 is perfect, and 0 is as good as a constant.

    Lambda-returns would not do: they are made of the values, so even noise would seem to explain them.
    """
    variance = centre(returns).square().mean()
    return float(1 - (returns - values).var(correction=0) / variance) if variance > EPSILON**2 else None
