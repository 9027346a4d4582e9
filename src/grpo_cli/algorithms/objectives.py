"""What is maximised, per token."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from grpo_cli.config.schema import Algo, Clip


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
        return (self.logprobs - self.old_logprobs).exp()

    @property
    def sequence_ratio(self) -> Tensor:
        """The geometric mean of a response's ratios, at each of its tokens."""
        return self.response_mean(self.logprobs - self.old_logprobs).exp()

    def response_mean(self, values: Tensor) -> Tensor:
        """Each token gets the mean over its response."""
        sums = values.new_zeros(len(self.lengths)).index_add(0, self.response, values)
        return (sums / self.lengths)[self.response]


Objective = Callable[[Tokens], Tensor]


def clipped_surrogate(ratio: Tensor, advantage: Tensor, clip: Clip) -> Tensor:
    """PPO's pessimistic bound: leaving the trust region never pays."""
    bounded = ratio.clamp(1 - clip.low, 1 + clip.high)
    return torch.minimum(ratio * advantage, bounded * advantage)


def clipped(tokens: Tokens, algo: Algo) -> Tensor:
    return clipped_surrogate(tokens.ratio, tokens.advantages, algo.clip)


def sequence_clipped(tokens: Tokens, algo: Algo) -> Tensor:
    return clipped_surrogate(tokens.sequence_ratio, tokens.advantages, algo.clip)


def clipped_weight(tokens: Tokens, algo: Algo) -> Tensor:
    """The clip bounds a constant weight, so a clipped token still has a gradient."""
    weight = tokens.ratio.detach().clamp(1 - algo.clip.low, 1 + algo.clip.high)
    return weight * tokens.advantages * tokens.logprobs


def soft_gate(tokens: Tokens, algo: Algo) -> Tensor:
    """4 / tau makes the slope 1 at a ratio of 1."""
    tau = torch.where(tokens.advantages > 0, algo.gate.tau_positive, algo.gate.tau_negative)
    return 4 / tau * torch.sigmoid(tau * (tokens.ratio - 1)) * tokens.advantages


def log_prob(tokens: Tokens, algo: Algo) -> Tensor:
    return tokens.logprobs * tokens.advantages


OBJECTIVES = {f.__name__: f for f in (clipped, sequence_clipped, clipped_weight, soft_gate, log_prob)}


def is_clipped(tokens: Tokens, algo: Algo) -> Tensor:
    """Where the clip acts, for the log."""
    ratio = tokens.sequence_ratio if algo.objective == "sequence_clipped" else tokens.ratio
    above, below = ratio > 1 + algo.clip.high, ratio < 1 - algo.clip.low
    if algo.objective == "clipped_weight":
        return above | below
    return above & (tokens.advantages > 0) | below & (tokens.advantages < 0)
