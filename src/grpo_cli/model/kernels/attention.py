"""Attention over a packed batch, through transformers' AttentionInterface and a `layout` forward keyword."""

import inspect
import itertools
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import varlen
from torch.nn.attention.bias import causal_lower_right
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from grpo_cli.model.forward.packing import Block
from grpo_cli.model.memory import to_device

IMPLEMENTATION = "grpo_layout"
# The kernel takes fewer key heads than query heads. torch 2.11 has no keyword for that, and later ones ask for it.
_GROUPED_QUERIES: dict[str, Any] = {}
if "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters:
    _GROUPED_QUERIES["enable_gqa"] = True


class Layout(Protocol):
    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """Each tensor is [tokens, heads, head_dim]."""


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, layout: Layout, **kwargs: Any
) -> tuple[Tensor, None]:
    query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    return layout.attend(module.layer_idx, query, key, value, kwargs.get("scaling"))[None], None


AttentionInterface.register(IMPLEMENTATION, _attention)


class SdpaLayout:
    """One call per block, so that the cost follows the responses and not the square of the packed length."""

    def __init__(self, blocks: list[Block], device: torch.device) -> None:
        self.blocks = blocks
        self.sizes = [block.length * block.count for block in blocks]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        outputs = []
        prefix: tuple[Tensor, Tensor] | None = None
        prompt: tuple[Tensor, Tensor] | None = None
        # split, not slices: the backward pass of each slice would fill a tensor of the whole packed length.
        for block, *parts in zip(self.blocks, *(t.split(self.sizes) for t in (query, key, value)), strict=True):
            q, k, v = (part.unflatten(0, (block.count, block.length)).transpose(1, 2) for part in parts)
            mask = None
            if earlier := prefix if block.is_prompt else prompt:
                k = torch.cat([earlier[0].expand(block.count, -1, -1, -1), k], dim=2)
                v = torch.cat([earlier[1].expand(block.count, -1, -1, -1), v], dim=2)
                mask = causal_lower_right(block.length, k.shape[2])  # is_causal would align with the first key
            if block.is_prefix:
                prefix = k, v
            elif block.is_prompt:
                prompt = k, v
            output = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=True)
            outputs.append(output.transpose(1, 2).flatten(0, 1))
        return torch.cat(outputs)


class VarlenLayout:
    """One FlashAttention call per layer, on CUDA. Each response's keys are its prompt's and then its own."""

    def __init__(self, blocks: list[Block], device: torch.device) -> None:
        query_lengths, key_lengths, keys, place = [], [], [], 0
        prefix: list[int] = []
        prompt: list[int] = []
        for block in blocks:
            for _ in range(block.count):
                own = list(range(place, place + block.length))
                visible = (prefix if block.is_prompt else prompt) + own
                if block.is_prefix:
                    prefix = visible
                elif block.is_prompt:
                    prompt = visible
                keys += visible
                query_lengths.append(len(own))
                key_lengths.append(len(visible))
                place += block.length
        self.keys = to_device(keys, device)
        self.offsets = [to_device([0, *itertools.accumulate(n)], device).int() for n in (query_lengths, key_lengths)]
        self.longest = max(query_lengths), max(key_lengths)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        # Recomputed in the backward pass, so that no layer keeps a copy of the prompt's keys for each response.
        return checkpoint(self._attend, query, key, value, scale, use_reentrant=False, preserve_rng_state=False)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        key, value = (t.index_select(0, self.keys).to(value.dtype) for t in (key, value))
        output = varlen.varlen_attn(
            *(query.to(value.dtype).contiguous(), key, value, self.offsets[0], self.offsets[1], *self.longest),
            scale=scale,
            window_size=(-1, 0),  # causal, aligned with the last key; the default is not causal
            **_GROUPED_QUERIES,
        )
        assert isinstance(output, Tensor)
        return output
