"""From rewards, and a critic's values, to advantages."""

import torch
from torch import Tensor

from grpo_cli.config.schema import Gae, Overlong

EPSILON = 1e-6


def centred(rewards: Tensor) -> Tensor:
    """Exactly 0 for equal rewards: the mean's rounding residue, divided by a tiny std, would look like signal."""
    shifted = rewards - rewards[0]
    return shifted - shifted.mean()


def standardised(rewards: Tensor, sample_std: bool = False) -> Tensor:
    deviations = centred(rewards)
    variance = deviations.square().sum() / max(len(rewards) - sample_std, 1)
    return deviations / (variance.sqrt() + EPSILON)


def leave_one_out(rewards: Tensor) -> Tensor:
    """R minus the mean of the others, which is the centred reward times G / (G - 1)."""
    return centred(rewards) * len(rewards) / max(len(rewards) - 1, 1)


def whitened(advantages: list[Tensor]) -> list[Tensor]:
    """Standardised over all tokens of all responses."""
    return list(standardised(torch.cat(advantages)).split([len(row) for row in advantages]))


def gae(rewards: Tensor, values: Tensor, gamma: float, lam: float, finished: bool = True) -> Tensor:
    """`values[t]` is the value before token t. After a window's edge, the last value seen stands for the next."""
    after_last = values[-1:] * (not finished)
    deltas = rewards + gamma * torch.cat([values[1:], after_last]) - values
    advantages, running = [], 0.0
    for delta in reversed(deltas.tolist()):
        running = delta + gamma * lam * running
        advantages.append(running)
    return deltas.new_tensor(advantages[::-1])


def policy_lambda(length: int, settings: Gae) -> float:
    """Longer responses look further ahead. The formula is negative for short ones, hence the floor."""
    if settings.length_alpha is None:
        return settings.lam
    return max(settings.lam, 1 - 1 / (settings.length_alpha * length))


def overlong_penalty(length: int, limit: int, settings: Overlong) -> float:
    """0 up to a share of the limit, then falling linearly to -factor at the limit."""
    start = settings.start * limit
    return settings.factor * min(start - length, 0) / (limit - start)


def explained_variance(values: Tensor, targets: Tensor) -> float | None:
    variance = centred(targets).square().mean()
    return float(1 - (targets - values).var(correction=0) / variance) if variance > EPSILON**2 else None
