"""The parts of a transformers model that the forward passes call."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Self

import torch

from grpo_cli.model.families import recurrent_layers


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
