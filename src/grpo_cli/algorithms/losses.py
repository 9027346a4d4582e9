"""The policy's and the critic's loss on one micro-batch: plain weighted sums."""

from dataclasses import dataclass

import torch
from torch import Tensor

from grpo_cli.algorithms.objectives import Objective, Tokens, is_clipped
from grpo_cli.config.schema import Algo


@dataclass(frozen=True)
class TrainBatch:
    """All that the policy's loss reads. Every tensor is [tokens]."""

    tokens: Tokens
    weights: Tensor
    nll_weights: Tensor
    sampler_logprobs: Tensor
    reference_logprobs: Tensor | None
    entropy: Tensor


def kl_estimate(logprobs: Tensor, reference: Tensor, estimator: str) -> Tensor:
    difference = logprobs - reference
    if estimator == "k2":
        return difference.square() / 2
    return torch.expm1(-difference) + difference


def policy_loss(batch: TrainBatch, objective: Objective, algo: Algo) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss, and per-token figures for the log."""
    tokens = batch.tokens
    figures = {"entropy": batch.entropy}
    gain = objective(tokens)
    if algo.mismatch.cap is not None:
        # The samples come from the engine's distribution, which is not quite the old policy's.
        gain = gain * (tokens.old_logprobs - batch.sampler_logprobs).exp().clamp(max=algo.mismatch.cap)
    if batch.reference_logprobs is not None:
        figures["kl"] = kl_estimate(tokens.logprobs, batch.reference_logprobs, algo.kl.estimator)
        if algo.kl.placement == "loss":
            gain = gain - algo.kl.beta * figures["kl"]
    if algo.entropy:
        gain = gain + algo.entropy * batch.entropy
    if algo.clips:
        figures["clip_ratio/region_mean"] = is_clipped(tokens, algo)
    return -(batch.weights * gain + batch.nll_weights * tokens.logprobs).sum(), figures


def value_loss(values: Tensor, old_values: Tensor, targets: Tensor, clip: float | None) -> Tensor:
    """Per token."""
    error = (values - targets).square()
    if clip is not None:
        bounded = values.clamp(old_values - clip, old_values + clip)
        error = torch.maximum(error, (bounded - targets).square())
    return error / 2
