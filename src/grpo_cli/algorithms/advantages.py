"""Advantages from a group's rewards: how much better each episode did than the others for the same prompt.

The group is the baseline, which is what lets GRPO and its relatives do without a critic.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress
from typing import TYPE_CHECKING, ClassVar, Literal

from grpo_cli.errors import RunError
from grpo_cli.records import Episode, Problem
from grpo_cli.settings import Section

if TYPE_CHECKING:
    from torch import Tensor

EPSILON = 1e-6


def centre(values: Tensor) -> Tensor:
    """Subtracts the mean. Equal values give exactly 0: a rounding residue over a tiny std would look like signal."""
    shifted = values - values[0]
    return shifted - shifted.mean()


def standardise(values: Tensor, sample_std: bool = False) -> Tensor:
    """Subtracts the mean and divides by the standard deviation. Over all tokens of a batch, this is whitening."""
    deviations = centre(values)
    degrees_of_freedom = len(values) - 1 if sample_std else len(values)
    variance = deviations.square().sum() / max(degrees_of_freedom, 1)
    return deviations / (variance.sqrt() + EPSILON)


def rescaling_for_ties(episodes: int, in_tied_groups: int) -> float:
    """GPG's alpha (Chu et al., 2025, arXiv:2504.02546): all episodes over those in groups that are not tied.

    Tied groups give no gradient but count in the loss's denominator. This factor undoes that dilution.
    """
    return episodes / max(episodes - in_tied_groups, 1)


class GroupAdvantage(Section):
    """Turns one group's rewards, [episodes], into its advantages. A subclass's fields are keys under `algo`."""

    name: ClassVar[str]
    takes_negative_rewards: ClassVar[bool] = True

    def __call__(self, rewards: Tensor) -> Tensor:
        raise NotImplementedError

    def of(self, rewards: Tensor, episodes: Sequence[Episode], problem: Problem) -> Tensor:
        """The same, for an advantage that needs more of the episodes than their rewards."""
        return self(rewards)


class Standardised(GroupAdvantage):
    """The reward's distance from the group's mean, in standard deviations (GRPO; Shao et al., 2024, arXiv:2402.03300).

    The mean takes out how easy the prompt is, and the division takes out the reward's scale.
    """

    name = "standardised"
    std: Literal["population", "sample"] = "population"
    """Whether the variance of a group of G rewards divides by G (`population`) or by G - 1 (`sample`)."""

    def __call__(self, rewards: Tensor) -> Tensor:
        return standardise(rewards, sample_std=self.std == "sample")


class Centred(GroupAdvantage):
    """The reward minus the group's mean (Dr. GRPO; Liu et al., 2025, arXiv:2503.20783).

    Dividing by the standard deviation too would give most weight to the groups whose rewards hardly differ.
    """

    name = "centred"

    def __call__(self, rewards: Tensor) -> Tensor:
        return centre(rewards)


class LeaveOneOut(GroupAdvantage):
    """The reward minus the mean of the group's other rewards (RLOO; Ahmadian et al., 2024, arXiv:2402.14740).

    A baseline that owes nothing to the episode itself leaves the gradient unbiased.
    In a group of G, it comes to G / (G - 1) times `centred`.
    """

    name = "leave_one_out"

    def __call__(self, rewards: Tensor) -> Tensor:
        return centre(rewards) * len(rewards) / max(len(rewards) - 1, 1)


class Relative(GroupAdvantage):
    """The reward's distance from the group's mean, as a share of it (MaxRL; Tajwar et al., 2026, arXiv:2602.02710).

    It follows the gradient of the logarithm of the pass rate, so a prompt that is seldom solved weighs most.
    """

    name = "relative"
    takes_negative_rewards = False

    def __call__(self, rewards: Tensor) -> Tensor:
        if rewards.min() < 0:
            raise RunError(
                f"A response has the reward {float(rewards.min()):g}, and algo.advantage={self.name} divides by the "
                "mean reward, so none may be negative. Shift the reward to start at 0, or use algo=grpo."
            )
        return centre(rewards) / rewards.mean() if rewards.any() else rewards


def per_reward(
    advantage: GroupAdvantage, rewards: Tensor, weights: list[float], episodes: Sequence[Episode], problem: Problem
) -> Tensor:
    """The weighted sum of each reward's own advantages (GDPO; Liu et al., 2026, arXiv:2601.05242).

    Summing the rewards first lets the one with the widest spread drown the others. `rewards` is [rewards, episodes],
    with NaN where one does not apply. Each is compared among the episodes that it applies to.
    """
    total = rewards.new_zeros(rewards.shape[1])
    for weight, own in zip(weights, rewards, strict=True):
        if (applies := ~own.isnan()).any():
            total[applies] += weight * advantage.of(own[applies], list(compress(episodes, applies)), problem)
    return total
