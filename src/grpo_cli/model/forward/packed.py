"""The packed forward pass: no padding, one copy of a group's prompt, and logits for a chunk of tokens at a time."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from grpo_cli.model.families import RECURRENT_LAYER_TYPES
from grpo_cli.model.forward.packing import pack
from grpo_cli.model.kernels.attention import Layout, SdpaLayout
from grpo_cli.model.kernels.head import Head, chunked_fixed_logprobs, chunked_logprobs
from grpo_cli.model.memory import to_device
from grpo_cli.model.network import Network
from grpo_cli.records import TokenSequence


def hidden_states(network: Network, ids: list[int], positions: list[int], layout: Layout) -> Tensor:
    """The last layer's states, [tokens, hidden], for tokens end to end. The layout says which may see which."""
    input_ids, position_ids = to_device(ids, network.device)[None], to_device(positions, network.device)[None]
    inputs: dict[str, Any] = {"input_ids": input_ids, "position_ids": position_ids, "layout": layout}
    if network.recurrent_layers:
        inputs["attention_mask"] = {"full_attention": None} | dict.fromkeys(RECURRENT_LAYER_TYPES, layout)
    with network.autocast():
        output = network.decoder(**inputs, use_cache=False)
    return output.last_hidden_state[0]


@dataclass(frozen=True)
class PackedForward:
    """Each result has a row for every target of the sequences, end to end. `tokens` is those targets' ids."""

    network: Network
    temperature: float
    layout: type[SdpaLayout]
    compiles: bool = False

    def states(self, sequences: list[TokenSequence]) -> Tensor:
        """The hidden state that predicts each target."""
        packed, device = pack(sequences), self.network.device
        states = hidden_states(self.network, packed.ids, packed.positions, self.layout(packed.blocks, device))
        return states.index_select(0, to_device(packed.predictors, device))

    def logprobs(self, sequences: list[TokenSequence], tokens: Tensor, entropy_gradient: bool) -> tuple[Tensor, Tensor]:
        return chunked_logprobs(self.states(sequences), self._head, tokens, entropy_gradient, self.compiles)

    def fixed_logprobs(self, sequences: list[TokenSequence], tokens: Tensor) -> Tensor:
        return chunked_fixed_logprobs(self.states(sequences), self._head, tokens)

    @property
    def _head(self) -> Head:
        return Head(self.network.head, self.temperature, self.network.softcap)
