"""Causal attention over a batch of equal rows, with a sliding window, soft-capped scores or sinks."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.utils.checkpoint import checkpoint

QUERIES_AT_ONCE = 256  # where a mask or the scores are written out, which would else grow with the length squared


@dataclass(frozen=True)
class Scoring:
    """How one layer turns the products of queries and keys into weights."""

    scale: float | None = None  # None for one over the root of a head's width
    window: int | None = None  # a token sees so many of the latest, itself included
    softcap: float | None = None  # a score s becomes softcap x tanh(s / softcap)
    sinks: Tensor | None = None  # [heads]: the score of one more key, whose value is zero

    @property
    def has_fused_kernel(self) -> bool:
        """torch's attention kernels know neither a cap nor sinks."""
        return self.softcap is None and self.sinks is None

    def weights(self, products: Tensor, mask: Tensor, head_width: int) -> Tensor:
        """From [rows, key heads, query heads of each, queries, keys]. The mask is -inf where a key is hidden."""
        scale = self.scale or head_width**-0.5
        if self.softcap:
            products, scale = torch.tanh(products * (scale / self.softcap)), self.softcap
        scores = torch.add(mask, products, alpha=scale)
        if self.sinks is None:
            return scores.softmax(-1)
        sinks = self.sinks.float().view(*scores.shape[1:3], 1, 1).expand(*scores.shape[:-1], 1)
        return torch.cat([scores, sinks], dim=-1).softmax(-1)[..., :-1]


def causal_attention(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
    """Each tensor is [rows, heads, tokens, head_dim]. The queries are those of the last tokens."""
    queries, keys = query.shape[2], key.shape[2]
    if scoring.has_fused_kernel and keys <= (scoring.window or keys):
        mask = causal_lower_right(queries, keys) if queries < keys else None  # is_causal aligns with the first key
        return F.scaled_dot_product_attention(
            query, key, value, mask, is_causal=mask is None, scale=scoring.scale, enable_gqa=True
        )
    outputs, end = [], keys - queries
    for part in query.split(QUERIES_AT_ONCE, dim=2):
        start = max(end + 1 - scoring.window, 0) if scoring.window else 0
        end += part.shape[2]
        arguments = part, key[:, :, start:end], value[:, :, start:end], scoring
        if scoring.has_fused_kernel:
            outputs.append(_in_window(*arguments))
        else:  # recomputed in the backward pass, so that no layer keeps its scores
            outputs.append(checkpoint(_written_out, *arguments, use_reentrant=False, preserve_rng_state=False))
    return torch.cat(outputs, dim=2)


def _visible(query: Tensor, key: Tensor, window: int | None) -> Tensor:
    queries, keys = query.shape[2], key.shape[2]
    causal = torch.ones(queries, keys, dtype=torch.bool, device=query.device).tril(keys - queries)
    return causal.triu(keys - queries + 1 - window) if window else causal


def _in_window(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
    mask = _visible(query, key, scoring.window)
    return F.scaled_dot_product_attention(query, key, value, mask, scale=scoring.scale, enable_gqa=True)


def _written_out(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
    """In float32, as a fused kernel accumulates."""
    mask, by_key_head = torch.where(_visible(query, key, scoring.window), 0.0, -torch.inf), (key.shape[1], -1)
    with torch.autocast(query.device.type, enabled=False):
        products = query.float().unflatten(1, by_key_head) @ key.float().mT[:, :, None]
        weights = scoring.weights(products, mask, query.shape[-1])
        return (weights @ value.float()[:, :, None]).flatten(1, 2).to(value.dtype)
