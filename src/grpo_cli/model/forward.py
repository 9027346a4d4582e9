"""The two ways from sequences to log-probs.

The plain pass is the model's own, which is right for any causal model. The packed pass has no padding, one copy of a
group's prompt, and logits for a chunk of tokens at a time. `self_check.py` holds it to the plain one.
"""

import inspect
import itertools
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from grpo_cli.model.devices import to_device
from grpo_cli.model.families import RECURRENT_LAYER_TYPES, position_switch, recurrent_layers
from grpo_cli.model.kernels.attention import Layout, SdpaLayout
from grpo_cli.model.kernels.head import Head, chunked_fixed_logprobs, chunked_logprobs
from grpo_cli.model.packing import pack
from grpo_cli.records import TokenSequence


@dataclass(frozen=True)
class Network:
    """A causal language model on its device. Whichever adapter is active acts in it."""

    model: Any  # from ids to logits
    decoder: Any  # from ids to hidden states
    head: Any  # from hidden states to logits
    device: torch.device
    recurrent_layers: list[Any]

    @classmethod
    def of(cls, model: Any, device: torch.device) -> Self:
        decoder = model.get_decoder()
        return cls(model, decoder, model.get_output_embeddings(), device, recurrent_layers(decoder, model.config))

    @property
    def dtype(self) -> torch.dtype:
        return self.head.weight.dtype

    @property
    def softcap(self) -> float | None:
        """The bound that the model squeezes its logits into, if it has one."""
        return getattr(self.model.config.get_text_config(), "final_logit_softcapping", None)

    def autocast(self) -> AbstractContextManager[Any]:
        """Computes in the base's type. Without it PEFT does every LoRA product in float32.

        It keeps no cache, since the adapters change between calls.
        """
        return torch.autocast(self.device.type, torch.bfloat16, self.dtype == torch.bfloat16, cache_enabled=False)


@dataclass(frozen=True)
class PlainForward:
    """Each result has a row for every target of the sequences, end to end. `tokens` is those targets' ids."""

    network: Network
    temperature: float

    def states(self, sequences: list[TokenSequence]) -> Tensor:
        """The hidden state that predicts each target."""
        return self._run(self.network.decoder, sequences)

    def logprobs(self, sequences: list[TokenSequence], tokens: Tensor, entropy_gradient: bool) -> tuple[Tensor, Tensor]:
        log_p = self._log_distributions(sequences)
        with torch.set_grad_enabled(entropy_gradient and torch.is_grad_enabled()):
            entropy = -(log_p.exp() * log_p).sum(-1)
        return log_p.gather(1, tokens[:, None])[:, 0], entropy

    def fixed_logprobs(self, sequences: list[TokenSequence], tokens: Tensor) -> Tensor:
        return self._log_distributions(sequences).gather(1, tokens[:, None])[:, 0]

    def _log_distributions(self, sequences: list[TokenSequence]) -> Tensor:
        return (self._run(self.network.model, sequences).float() / self.temperature).log_softmax(-1)

    def _run(self, module: Any, sequences: list[TokenSequence]) -> Tensor:
        """The module's output at the places that predict the targets.

        Rows are padded on the right, which no earlier token of a causal model can see, so there is no mask. Rows that
        would get different position encodings by themselves do not share a pass.
        """
        switch = position_switch(self.network.model.config)
        runs = itertools.groupby(
            sequences, key=lambda each: switch and len(each.prompt_ids) + len(each.ids) > switch + 1
        )
        return torch.cat([self._run_padded(module, list(run)) for _, run in runs])

    def _run_padded(self, module: Any, sequences: list[TokenSequence]) -> Tensor:
        device = self.network.device
        rows = [[*sequence.prompt_ids, *sequence.ids[:-1]] for sequence in sequences]
        width = max(map(len, rows))
        ids = to_device([token for row in rows for token in row + [0] * (width - len(row))], device)
        # Counted from the end, since the model may leave out the logits of earlier places.
        places = [[len(each.prompt_ids) - 1 + target - width for target in each.targets] for each in sequences]
        may_skip_logits = "logits_to_keep" in inspect.signature(module.forward).parameters
        options = {"logits_to_keep": -min(own[0] for own in places)} if may_skip_logits else {}
        with self.network.autocast():
            outputs = module(input_ids=ids.view(len(rows), width), use_cache=False, **options)[0]
        kept = outputs.shape[1]
        chosen = [(row + 1) * kept + place for row, own in enumerate(places) for place in own]
        return outputs.flatten(0, 1).index_select(0, to_device(chosen, device))


def hidden_states(network: Network, ids: Tensor, positions: Tensor, layout: Layout) -> Tensor:
    """The last layer's states, [tokens, hidden], for tokens end to end. The layout says which may see which."""
    inputs: dict[str, Any] = {"input_ids": ids[None], "position_ids": positions[None], "layout": layout}
    if network.recurrent_layers:
        inputs["attention_mask"] = {"full_attention": None} | dict.fromkeys(RECURRENT_LAYER_TYPES, layout)
    return network.decoder(**inputs, use_cache=False).last_hidden_state[0]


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
        ids, positions = to_device(packed.ids, device), to_device(packed.positions, device)
        with self.network.autocast():
            states = hidden_states(self.network, ids, positions, self.layout(packed.blocks, device))
        return states.index_select(0, to_device(packed.predictors, device))

    def logprobs(self, sequences: list[TokenSequence], tokens: Tensor, entropy_gradient: bool) -> tuple[Tensor, Tensor]:
        return chunked_logprobs(self.states(sequences), self._head, tokens, entropy_gradient, self.compiles)

    def fixed_logprobs(self, sequences: list[TokenSequence], tokens: Tensor) -> Tensor:
        return chunked_fixed_logprobs(self.states(sequences), self._head, tokens)

    @property
    def _head(self) -> Head:
        return Head(self.network.head, self.temperature, self.network.softcap)
