"""Trains only on the tokens where the model hesitates (Wang et al., 2025, arXiv:2506.01939).

    grpo train algo=dapo algo.objective._target_=examples/methods/high_entropy.py:high_entropy

The paper takes the threshold over a micro-batch. Here it is each response's own, so that no way of splitting a batch
changes the gradient.
"""

import torch


def high_entropy(tokens, share=0.2, low=0.2, high=0.28):
    """DAPO's objective on each response's `share` of tokens with the highest entropy, and 0 on the others."""
    by_response = tokens.entropy.detach().split(tokens.lengths.tolist())
    is_kept = torch.cat([entropy >= entropy.quantile(1 - share) for entropy in by_response])
    unclipped = tokens.ratio * tokens.advantages
    gain = unclipped.minimum(tokens.ratio.clamp(1 - low, 1 + high) * tokens.advantages)
    tokens.log("kept_tokens", is_kept)
    tokens.log("clip_ratio/region_mean", gain != unclipped)
    return gain * is_kept / share  # the reduction divides by all tokens, and the paper by those that are kept
