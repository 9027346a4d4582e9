"""The embedded engine's keys and values, and the attention of a decoding pass over them.

FlashAttention reads each row's keys from a slot of its own, and their number from the device, so its shapes are fixed.
Without it a pass is bound by the keys that it reads, so a prompt's are held once for its whole group.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from grpo_cli.model.devices import to_device
from grpo_cli.model.kernels.attention import Layout, Scoring, SdpaLayout
from grpo_cli.model.kernels.recurrent import Recurrence, State


class CacheSize(NamedTuple):
    prompts: int = 0  # that are shared
    prompt_length: int = 0
    rows: int = 0
    row_length: int = 0  # what follows a shared prompt, or else all of a row's tokens


class Cache:
    """Keys and values by layer. The rows in use are always the first ones, so that a pass reads them without a copy."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.clear()

    def clear(self) -> None:
        self.size = CacheSize()
        # By layer, [keys and values, slots, heads, tokens, head_dim].
        self.prompts: dict[int, Tensor] = {}
        self.rows: dict[int, Tensor] = {}
        self.states: dict[int, State] = {}  # of the recurrent layers, with a row for each row

    def grow_to(self, size: CacheSize) -> None:
        """Makes room for requests that came later than the first, and keeps what is stored."""
        self.size = size
        for layers, (slots, length) in (self.prompts, size[:2]), (self.rows, size[2:]):
            for layer, cache in layers.items():
                if (cache.shape[1], cache.shape[3]) != (slots, length):
                    layers[layer] = F.pad(cache, (0, 0, 0, length - cache.shape[3], 0, 0, 0, slots - cache.shape[1]))
        for state in self.states.values():
            for name, part in state.items():
                if len(part) < size.rows:
                    state[name] = torch.cat([part, part.new_zeros(size.rows - len(part), *part.shape[1:])])

    def make_layer(self, layer: int, heads: int, width: int) -> None:
        """Zeros, since a masked place still enters a product, where leftover NaNs would spread."""
        if layer not in self.rows:
            self.prompts[layer], self.rows[layer] = (
                torch.zeros(2, slots, heads, length, width, device=self.device, dtype=self.dtype)
                for slots, length in (self.size[:2], self.size[2:])
            )

    def store_state(self, layer: int, rows: slice, state: State) -> None:
        if layer not in self.states:
            self.states[layer] = {name: part.new_zeros(self.size.rows, *part.shape[1:]) for name, part in state.items()}
        for name, part in state.items():
            self.states[layer][name][rows] = part

    def move_rows(self, old: Tensor, new: Tensor, length: int) -> None:
        for cache in self.rows.values():
            cache[:, new, :, :length] = cache[:, old, :, :length]
        for part in (part for state in self.states.values() for part in state.values()):
            part[new] = part[old]


class Stored(NamedTuple):
    """Tokens of a prefill whose keys go to the start of some slots."""

    tokens: np.ndarray  # their places in the prefill
    slots: range


class Prefill:
    """Prompts and contexts end to end, in one of the trainer's layouts. Their keys and values are stored on the way."""

    def __init__(
        self, cache: Cache, layout: SdpaLayout, prompts: list[Stored], rows: list[Stored], ends: dict[int, list[slice]]
    ) -> None:
        """`ends` has, by a block's last place, the rows that go on from there."""
        self.cache, self.layout, self.ends = cache, layout, ends
        self.stores = [
            (layers, to_device(np.concatenate([_places(each) for each in stored], axis=1), cache.device).unbind())
            for layers, stored in ((cache.prompts, prompts), (cache.rows, rows))
            if stored
        ]

    def recur(self, layer: int, recurrence: Recurrence, inputs: Tensor) -> Tensor:
        outputs, prefix, prompt, last_place = [], State(), State(), -1
        for block, part in zip(self.layout.blocks, inputs.split(self.layout.sizes), strict=True):
            output, state = recurrence(part[None], prompt if block.is_response else prefix)
            if block.is_prefix:
                prefix = state
            elif block.is_prompt:
                prompt = state
            last_place += block.length
            for rows in self.ends.get(last_place, ()):
                self.cache.store_state(layer, rows, state)
            outputs.append(output[0])
        return torch.cat(outputs)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        self.cache.make_layer(layer, *key.shape[1:])
        for layers, (tokens, slots, places) in self.stores:
            for cache, new in zip(layers[layer], (key, value), strict=True):
                cache[slots, :, places] = new.to(cache.dtype).index_select(0, tokens)
        return self.layout.attend(layer, query, key, value, scoring)


def _places(stored: Stored) -> np.ndarray:
    """[3, copies]: the token that each copy is of, its slot, and its place in that slot."""
    places, slots = np.meshgrid(np.arange(len(stored.tokens)), stored.slots)
    return np.stack([stored.tokens[places], slots, places]).reshape(3, -1)


class _Decoding:
    """One new token for each of the cache's first rows. `places` says where in its slot each one goes."""

    def __init__(self, cache: Cache, places: Tensor) -> None:
        self.cache, self.places, self.rows = cache, places, torch.arange(len(places), device=cache.device)

    def recur(self, layer: int, recurrence: Recurrence, inputs: Tensor) -> Tensor:
        rows = slice(len(inputs))
        output, state = recurrence(
            inputs[:, None], {name: part[rows] for name, part in self.cache.states[layer].items()}
        )
        self.cache.store_state(layer, rows, state)
        return output[:, 0]

    def _store(self, layer: int, key: Tensor, value: Tensor) -> Tensor:
        own = self.cache.rows[layer]
        own[0, self.rows, :, self.places] = key.to(own.dtype)
        own[1, self.rows, :, self.places] = value.to(own.dtype)
        return own


class FlashDecoding(_Decoding):
    """To the kernel, each key head of each row is one sequence, with the query heads that share it."""

    def __init__(self, cache: Cache, places: Tensor) -> None:
        super().__init__(cache, places)
        self._bounds: dict[int, tuple[Tensor, Tensor, Tensor]] = {}  # by the number of key heads

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        (rows, heads, width), capacity = key.shape, self.cache.size.row_length
        if heads not in self._bounds:
            starts = torch.arange(rows * heads + 1, dtype=torch.int32, device=self.cache.device)
            lengths = (self.places + 1)[:, None].expand(rows, heads).to(torch.int32).flatten()
            self._bounds[heads] = starts, starts * capacity, lengths
        query_starts, key_starts, lengths = self._bounds[heads]
        keys, values = self._store(layer, key, value).view(2, -1, 1, width)
        output = torch.ops.aten._flash_attention_forward(
            query.to(keys.dtype).reshape(rows * heads, -1, width),
            keys,
            values,
            query_starts,
            key_starts,
            max_q=1,
            max_k=capacity,  # a graph freezes it, so it must hold for every later pass
            dropout_p=0.0,
            is_causal=False,
            return_debug_mask=False,
            scale=scoring.scale,
            window_size_left=scoring.window - 1 if scoring.window else -1,
            window_size_right=0 if scoring.window else -1,
            seqused_k=lengths,  # with it, a sequence's end is not the next one's start
        )[0]
        return output.reshape(query.shape)


class GroupDecoding(_Decoding):
    """The rows of a group meet their prompt's keys in one product.

    It is in float32: keys with large biases, as Qwen has, give scores that bfloat16 cannot tell apart.
    """

    def __init__(
        self, cache: Cache, places: Tensor, prompt_lengths: Tensor, slots: list[int], widths: tuple[int, int]
    ) -> None:
        """`slots` are those of the rows' prompts. `widths` bound the lengths of the prompts, and of what follows."""
        super().__init__(cache, places)
        seats, taken = [], dict.fromkeys(slots, 0)  # a row's seat among the rows of its prompt
        for slot in slots:
            seats.append(taken[slot])
            taken[slot] += 1
        self.grid, self.widths = (max(slots) + 1, max(taken.values())), widths
        self.slots, self.seats = to_device([slots, seats], cache.device)
        in_prompt, in_response = (torch.arange(width, device=cache.device) for width in widths)
        hidden = torch.cat([in_prompt >= prompt_lengths[:, None], in_response > places[:, None]], dim=1)
        self.masks: dict[int | None, Tensor] = {None: torch.where(hidden, -torch.inf, 0.0)[:, None, None, None]}
        self.ages = places[:, None] - torch.cat(
            [in_prompt - prompt_lengths[:, None], in_response.expand(len(slots), -1)], dim=1
        )

    def _mask(self, window: int | None) -> Tensor:
        if window is not None and window not in self.masks:
            self.masks[window] = self.masks[None].masked_fill(self.ages[:, None, None, None] >= window, -torch.inf)
        return self.masks[window]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        with torch.autocast(self.cache.device.type, enabled=False):
            return self._attend(layer, query.float(), key, value, scoring).to(value.dtype)

    def _attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        rows, heads, width = key.shape
        own_keys, own_values = self._store(layer, key, value)[:, :rows, :, : self.widths[1]]
        prompt_keys, prompt_values = self.cache.prompts[layer][:, : self.grid[0], :, : self.widths[0]]

        query = query.reshape(rows, heads, -1, width)  # the query heads that share each key head
        products = torch.cat([self._per_prompt(query, prompt_keys.mT), query @ own_keys.mT], dim=-1)
        weights = scoring.weights(products[:, :, :, None], self._mask(scoring.window), width)[:, :, :, 0]
        on_prompt, on_own = weights.split(list(self.widths), dim=-1)
        return (self._per_prompt(on_prompt, prompt_values) + on_own @ own_values).flatten(1, 2)

    def _per_prompt(self, left: Tensor, right: Tensor) -> Tensor:
        """[rows, heads, sharing, m] times each row's prompt's [heads, m, n], without a copy of it per row."""
        seated = left.new_zeros(self.grid[0], left.shape[1], self.grid[1], *left.shape[2:])
        seated[self.slots, :, self.seats] = left
        return (seated.flatten(2, 3) @ right).unflatten(2, (self.grid[1], -1))[self.slots, :, self.seats]


class Branches(NamedTuple):
    """The rows of a group that have sampled the same tokens so far are a branch, which runs the products once."""

    leaders: Tensor  # a row of each branch
    of_row: Tensor

    @classmethod
    def among(cls, names: Sequence[int], device: torch.device) -> "Branches | None":
        """From the name of each row's branch. None if no two rows are equal."""
        _, leaders, of_row = np.unique(names, return_index=True, return_inverse=True)
        return cls(to_device(leaders, device), to_device(of_row, device)) if len(leaders) < len(names) else None


class OnBranches:
    """A decoding pass in which equal rows are given once. Each still gets its keys, since they may yet part."""

    def __init__(self, layout: Layout, branches: Branches) -> None:
        self.layout, (self.leaders, self.of_row) = layout, branches

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        query, key, value = (tensor.index_select(0, self.of_row) for tensor in (query, key, value))
        return self.layout.attend(layer, query, key, value, scoring).index_select(0, self.leaders)

    def recur(self, layer: int, recurrence: Recurrence, inputs: Tensor) -> Tensor:
        return self.layout.recur(layer, recurrence, inputs.index_select(0, self.of_row)).index_select(0, self.leaders)
