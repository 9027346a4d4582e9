"""Attention in a packed batch: which tokens see which, with a sliding window, soft-capped scores or sinks.

The model gets this through transformers' AttentionInterface.
"""

import inspect
import itertools
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import varlen
from torch.nn.attention.bias import causal_lower_right
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from grpo_cli.model.devices import to_device
from grpo_cli.model.kernels.recurrent import Recurrence, State, repeated
from grpo_cli.model.packing import Block

QUERIES_AT_ONCE = 256  # where a mask or the scores are written out, which would else grow with the length squared
IMPLEMENTATION = "grpo_layout"
# The kernel takes fewer key heads than query heads. torch 2.11 has no keyword for that, and later ones ask for it.
_GROUPED_QUERIES: dict[str, Any] = {}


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


if "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters:
    _GROUPED_QUERIES["enable_gqa"] = True


class Layout(Protocol):
    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """Attention. Each tensor is [tokens, heads, head_dim]."""

    def recur(self, layer: int, recurrence: Recurrence, inputs: Tensor) -> Tensor:
        """A recurrent layer, from and to [tokens, hidden]."""


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, layout: Layout, **kwargs: Any
) -> tuple[Tensor, None]:
    query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    scoring = Scoring(*map(kwargs.get, ("scaling", "sliding_window", "softcap", "s_aux")))
    return layout.attend(module.layer_idx, query, key, value, scoring)[None], None


AttentionInterface.register(IMPLEMENTATION, _attention)


class SdpaLayout:
    """One call per block, so that the cost follows the responses and not the square of the packed length."""

    def __init__(self, blocks: list[Block], device: torch.device) -> None:
        self.blocks = blocks
        self.sizes = [block.length * block.count for block in blocks]

    def recur(self, layer: int, recurrence: Recurrence, inputs: Tensor) -> Tensor:
        """A prompt's responses run as one batch. It is padded on the right, which no earlier token can see.

        No call has one token after a state. transformers would take that for decoding, whose kernel has no gradient.
        """
        outputs, prefix_inputs, prefix, prompt = [], inputs[:0], State(), State()
        parts = zip(self.blocks, inputs.split(self.sizes), strict=True)
        for are_responses, run in itertools.groupby(parts, key=lambda pair: pair[0].is_response):
            if are_responses:
                rows = [row for block, part in run for row in part.split(block.length)]
                batch = pad_sequence(rows, batch_first=True)
                padded, _ = recurrence(F.pad(batch, (0, 0, 0, int(batch.shape[1] == 1))), repeated(prompt, len(rows)))
                outputs += [output[: len(row)] for output, row in zip(padded.unbind(), rows, strict=True)]
                continue
            for block, part in run:
                given, before = (part, prefix) if len(part) > 1 else (torch.cat([prefix_inputs, part]), State())
                output, prompt = recurrence(given[None], before)
                if block.is_prefix:
                    prefix_inputs, prefix = part, prompt
                outputs.append(output[0, -len(part) :])
        return torch.cat(outputs)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        outputs = []
        prefix: tuple[Tensor, Tensor] | None = None
        prompt: tuple[Tensor, Tensor] | None = None
        # split, not slices: the backward pass of each slice would fill a tensor of the whole packed length.
        for block, *parts in zip(self.blocks, *(t.split(self.sizes) for t in (query, key, value)), strict=True):
            q, k, v = (part.unflatten(0, (block.count, block.length)).transpose(1, 2) for part in parts)
            if earlier := prefix if block.is_prompt else prompt:
                k = torch.cat([earlier[0].expand(block.count, -1, -1, -1), k], dim=2)
                v = torch.cat([earlier[1].expand(block.count, -1, -1, -1), v], dim=2)
            if block.is_prefix:
                prefix = k, v
            elif block.is_prompt:
                prompt = k, v
            outputs.append(causal_attention(q, k, v, scoring).transpose(1, 2).flatten(0, 1))
        return torch.cat(outputs)


class VarlenLayout(SdpaLayout):
    """One FlashAttention call per layer, on CUDA. Each response's keys are its prompt's and then its own."""

    def __init__(self, blocks: list[Block], device: torch.device) -> None:
        super().__init__(blocks, device)
        query_lengths, key_lengths, keys, place = [], [], [], 0
        prefix: list[np.ndarray] = []
        prompt: list[np.ndarray] = []
        for block in blocks:
            for _ in range(block.count):
                visible = [*(prefix if block.is_prompt else prompt), np.arange(place, place + block.length)]
                if block.is_prefix:
                    prefix = visible
                elif block.is_prompt:
                    prompt = visible
                keys += visible
                query_lengths.append(block.length)
                key_lengths.append(sum(map(len, visible)))
                place += block.length
        self.keys = to_device(np.concatenate(keys), device)
        self.offsets = [to_device([0, *itertools.accumulate(n)], device).int() for n in (query_lengths, key_lengths)]
        self.longest = max(query_lengths), max(key_lengths)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        if not scoring.has_fused_kernel:
            return super().attend(layer, query, key, value, scoring)
        # Recomputed in the backward pass, so that no layer keeps a copy of the prompt's keys for each response.
        return checkpoint(self._attend, query, key, value, scoring, use_reentrant=False, preserve_rng_state=False)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        key, value = (t.index_select(0, self.keys).to(value.dtype) for t in (key, value))
        output = varlen.varlen_attn(
            query.to(value.dtype).contiguous(),
            key,
            value,
            self.offsets[0],
            self.offsets[1],
            *self.longest,
            scale=scoring.scale,
            # Causal, aligned with the last key. The default is not causal.
            window_size=(scoring.window - 1 if scoring.window else -1, 0),
            **_GROUPED_QUERIES,
        )
        assert isinstance(output, Tensor)
        return output
