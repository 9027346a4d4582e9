"""Linear-attention and convolutional layers in a packed batch.

Such a layer reads the past from a state, so no mask can keep responses apart. Each response is a row of its own
instead, which starts from the state that its prompt ended in. The prompt still runs once, and its gradient flows
through that state.
"""

from collections.abc import Callable
from types import MethodType
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

State = dict[str, Tensor]  # each [rows, ...]; empty before the first token
# From [rows, tokens, hidden] and the state before them, to the layer's output and the state after them.
Recurrence = Callable[[Tensor, State], tuple[Tensor, State]]


def repeated(state: State, rows: int) -> State:
    """One row's state for several rows."""
    return {name: part.expand(rows, *part.shape[1:]).contiguous() for name, part in state.items()}


class _StateAsCache:
    """Stands in for transformers' cache in one call of a layer. That one writes in place, and so has no gradient."""

    record_past = True  # which keeps the layer from writing in place too

    def __init__(self, state: State, layer: int) -> None:
        self.before, self.after = state, State()
        self.layer = layer

    @property
    def layers(self) -> dict[int, Self]:
        return {self.layer: self}

    @property
    def recurrent_states(self) -> list[Tensor]:
        return [self.before["recurrent"]]

    def has_previous_state(self, *_: Any, **__: Any) -> bool:
        return bool(self.before)

    def update_conv_state(self, inputs: Tensor, layer: int, conv_kernel_size: int) -> Tensor:
        """The convolution's inputs, [rows, channels, tokens], behind the earlier ones that its kernel reaches."""
        reach = conv_kernel_size - 1
        inputs = torch.cat([self.before["conv"], inputs], dim=-1) if self.before else F.pad(inputs, (reach, 0))
        self.after["conv"] = inputs[..., -reach:]
        return inputs

    def update_recurrent_state(self, state: Tensor, layer: int) -> None:
        self.after["recurrent"] = state


def set_packed(layers: list[Any], packed: bool) -> None:
    """Switches recurrent layers between packed batches and their own padded ones. Their classes stay untouched."""
    for layer in layers:
        layer.forward = MethodType(_packed_forward if packed else type(layer).forward, layer)


def _packed_forward(layer: Any, hidden_states: Tensor, attention_mask: Any, **_: Any) -> Tensor:
    """The layout comes in the place of the mask, since not every family hands other keywords on."""

    def recurrence(inputs: Tensor, state: State) -> tuple[Tensor, State]:
        cache = _StateAsCache(state, layer.layer_idx)
        return type(layer).forward(layer, inputs, cache), cache.after

    return attention_mask.recur(layer.layer_idx, recurrence, hidden_states[0])[None]
