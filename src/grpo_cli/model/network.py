"""The parts of a transformers model that the forward passes call."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Self

import torch


@dataclass(frozen=True)
class Network:
    """A causal language model on its device. Whichever adapter is active acts in it."""

    model: Any  # from ids to logits
    decoder: Any  # from ids to hidden states
    head: Any  # from hidden states to logits
    device: torch.device

    @classmethod
    def of(cls, model: Any, device: torch.device) -> Self:
        return cls(model, model.get_decoder(), model.get_output_embeddings(), device)

    @property
    def dtype(self) -> torch.dtype:
        return self.head.weight.dtype

    def autocast(self) -> AbstractContextManager[Any]:
        """Computes in the base's type. Without it PEFT does every LoRA product in float32.

        It keeps no cache, since the adapters change between calls.
        """
        return torch.autocast(self.device.type, torch.bfloat16, self.dtype == torch.bfloat16, cache_enabled=False)
