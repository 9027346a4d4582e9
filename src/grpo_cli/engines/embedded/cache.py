"""The key-value cache of the embedded engine, which holds each prompt's keys once for its whole group."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from grpo_cli.model.devices import to_device
from grpo_cli.model.kernels.attention import Layout, Scoring, SdpaLayout
from grpo_cli.model.kernels.recurrent import Recurrence, State
from grpo_cli.model.packing import Block


class CacheSize(NamedTuple):
    prompts: int = 0
    prompt_length: int = 0
    rows: int = 0
    response_length: int = 0


class GroupCache:
    """Keys and values by layer. The rows in use are always the first ones, so that a pass reads them without a copy."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.size = device, CacheSize()
        # By layer, [keys and values, slots, heads, tokens, head_dim].
        self.prompts: dict[int, Tensor] = {}
        self.responses: dict[int, Tensor] = {}
        self.states: dict[int, State] = {}  # of the recurrent layers, with a row for each row

    def grow_to(self, size: CacheSize) -> None:
        """Makes room for requests that came later than the first, and keeps what is stored."""
        self.size = CacheSize(*map(max, self.size, size))
        for layers, (slots, length) in (self.prompts, self.size[:2]), (self.responses, self.size[2:]):
            for layer, cache in layers.items():
                if (cache.shape[1], cache.shape[3]) != (slots, length):
                    layers[layer] = F.pad(cache, (0, 0, 0, length - cache.shape[3], 0, 0, 0, slots - cache.shape[1]))
        for state in self.states.values():
            for name, part in state.items():
                if len(part) < self.size.rows:
                    state[name] = torch.cat([part, part.new_zeros(self.size.rows - len(part), *part.shape[1:])])

    def store_prompt(self, layer: int, slot: int, key: Tensor, value: Tensor) -> None:
        if layer not in self.prompts:
            # Zeros: a masked place still enters a product, where leftover NaNs would spread.
            # float32: keys with large biases, as Qwen has, give scores that bfloat16 cannot tell apart.
            heads, width = key.shape[1:]
            self.prompts[layer], self.responses[layer] = (
                torch.zeros(2, slots, heads, length, width, device=self.device)
                for slots, length in (self.size[:2], self.size[2:])
            )
        self.prompts[layer][:, slot, :, : len(key)] = torch.stack([key, value]).transpose(1, 2)

    def store_context(self, layer: int, rows: slice, key: Tensor, value: Tensor) -> None:
        """What an episode holds after its prompt goes where the tokens that it samples next will follow."""
        self.responses[layer][:, rows, :, : len(key)] = torch.stack([key, value]).transpose(1, 2)[:, None]

    def store_state(self, layer: int, rows: slice, state: State) -> None:
        if layer not in self.states:
            self.states[layer] = {name: part.new_zeros(self.size.rows, *part.shape[1:]) for name, part in state.items()}
        for name, part in state.items():
            self.states[layer][name][rows] = part

    def move_rows(self, sources: list[int], targets: list[int], length: int) -> None:
        old, new = to_device([sources, targets], self.device)
        for cache in self.responses.values():
            cache[:, new, :, :length] = cache[:, old, :, :length]
        for part in (part for state in self.states.values() for part in state.values()):
            part[new] = part[old]


class Prefill(SdpaLayout):
    """Prompts and contexts end to end, whose keys and values are stored on the way."""

    def __init__(
        self, cache: GroupCache, blocks: list[Block], homes: list[int | slice], ends: dict[int, list[slice]]
    ) -> None:
        """`homes` has a slot for each prompt's block, and the rows for each context's.

        `ends` has, by a block's last place, the rows that go on from there.
        """
        super().__init__(blocks, cache.device)
        self.cache, self.homes, self.ends = cache, homes, ends

    def recur(self, layer: int, recurrence: Recurrence, inputs: Tensor) -> Tensor:
        outputs, prefix, prompt, last_place = [], State(), State(), -1
        for block, part in zip(self.blocks, inputs.split(self.sizes), strict=True):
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
        parts = list(zip(key.split(self.sizes), value.split(self.sizes), strict=True))
        prefix_key, prefix_value = parts.pop(0) if self.blocks[0].is_prefix else (key[:0], value[:0])
        for home, (k, v) in zip(self.homes, parts, strict=True):
            if isinstance(home, slice):
                self.cache.store_context(layer, home, k, v)
            else:
                self.cache.store_prompt(layer, home, torch.cat([prefix_key, k]), torch.cat([prefix_value, v]))
        return super().attend(layer, query, key, value, scoring)


class DecodeStep:
    """One new token per row. The rows of a group meet their prompt's keys in one product."""

    def __init__(self, cache: GroupCache, slots: list[int], prompt_lengths: list[int], places: list[int]) -> None:
        self.cache = cache
        seats, taken = [], dict.fromkeys(slots, 0)  # a row's seat among the rows of its prompt
        for slot in slots:
            seats.append(taken[slot])
            taken[slot] += 1
        self.grid = max(slots) + 1, max(taken.values())
        self.widths = max(prompt_lengths), max(places) + 1
        self.rows, self.slots, self.seats, self.places, lengths = to_device(
            [list(range(len(slots))), slots, seats, places, prompt_lengths], cache.device
        )
        in_prompt, in_response = (torch.arange(width, device=cache.device) for width in self.widths)
        hidden = torch.cat([in_prompt >= lengths[:, None], in_response > self.places[:, None]], dim=1)
        self.masks: dict[int | None, Tensor] = {None: torch.where(hidden, -torch.inf, 0.0)[:, None, None, None]}
        self.ages = self.places[:, None] - torch.cat(
            [in_prompt - lengths[:, None], in_response.expand(len(slots), -1)], dim=1
        )

    def _mask(self, window: int | None) -> Tensor:
        if window is not None and window not in self.masks:
            self.masks[window] = self.masks[None].masked_fill(self.ages[:, None, None, None] >= window, -torch.inf)
        return self.masks[window]

    def recur(self, layer: int, recurrence: Recurrence, inputs: Tensor) -> Tensor:
        rows = slice(len(inputs))
        output, state = recurrence(
            inputs[:, None], {name: part[rows] for name, part in self.cache.states[layer].items()}
        )
        self.cache.store_state(layer, rows, state)
        return output[:, 0]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        with torch.autocast(self.cache.device.type, enabled=False):
            return self._attend(layer, query.float(), key.float(), value.float(), scoring).to(value.dtype)

    def _attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        rows, heads, width = key.shape
        own = self.cache.responses[layer]
        own[0, self.rows, :, self.places] = key
        own[1, self.rows, :, self.places] = value
        own_keys, own_values = own[:, :rows, :, : self.widths[1]]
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


class Branches:
    """A decoding step in which equal rows are given once. Each still gets its keys, since they may yet part."""

    def __init__(self, step: Layout, branch_of_row: list[int], device: torch.device) -> None:
        a_row_of_branch = {branch: row for row, branch in enumerate(branch_of_row)}
        self.step, self.branches = step, to_device(branch_of_row, device)
        self.rows = to_device([row for _, row in sorted(a_row_of_branch.items())], device)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        query, key, value = (tensor.index_select(0, self.branches) for tensor in (query, key, value))
        return self.step.attend(layer, query, key, value, scoring).index_select(0, self.rows)

    def recur(self, layer: int, recurrence: Recurrence, inputs: Tensor) -> Tensor:
        return self.step.recur(layer, recurrence, inputs.index_select(0, self.branches)).index_select(0, self.rows)
