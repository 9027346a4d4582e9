"""The packed forward pass: no padding, one copy of a group's prompt, and logits for a chunk of tokens at a time."""

from dataclasses import dataclass

from torch import Tensor

from grpo_cli.model.forward.packing import pack
from grpo_cli.model.kernels.attention import Layout, SdpaLayout, VarlenLayout
from grpo_cli.model.kernels.head import chunked_fixed_logprobs, chunked_logprobs
from grpo_cli.model.memory import to_device
from grpo_cli.model.network import Network
from grpo_cli.records import Sequence


def hidden_states(network: Network, ids: list[int], positions: list[int], layout: Layout) -> Tensor:
    """The last layer's states, [tokens, hidden], for tokens end to end. The layout says which may see which."""
    input_ids, position_ids = to_device(ids, network.device)[None], to_device(positions, network.device)[None]
    with network.autocast():
        output = network.decoder(input_ids=input_ids, position_ids=position_ids, use_cache=False, layout=layout)
    return output.last_hidden_state[0]


@dataclass(frozen=True)
class PackedForward:
    """Each result has a row for every target of the sequences, end to end. `tokens` is those targets' ids."""

    network: Network
    temperature: float
    layout: type[SdpaLayout | VarlenLayout]
    compiles: bool = False

    def states(self, sequences: list[Sequence]) -> Tensor:
        """The hidden state that predicts each target."""
        packed, device = pack(sequences), self.network.device
        states = hidden_states(self.network, packed.ids, packed.positions, self.layout(packed.blocks, device))
        return states.index_select(0, to_device(packed.predictors, device))

    def logprobs(self, sequences: list[Sequence], tokens: Tensor, entropy_gradient: bool) -> tuple[Tensor, Tensor]:
        states, head = self.states(sequences), self.network.head
        return chunked_logprobs(states, head, tokens, self.temperature, entropy_gradient, self.compiles)

    def fixed_logprobs(self, sequences: list[Sequence], tokens: Tensor) -> Tensor:
        return chunked_fixed_logprobs(self.states(sequences), self.network.head, tokens, self.temperature)
