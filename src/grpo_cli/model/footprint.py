"""How much memory a model takes, computed from its shape alone."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from grpo_cli.model.kernels.head import BYTES_PER_LOGIT, CHUNK_LOGITS

GIB = 1 << 30
# The plain path holds all logits of a pass several times over, and PEFT's layers keep more than the fused ones.
_PLAIN_BYTES_PER_LOGIT, _PLAIN_ACTIVATIONS = 24, 1.5


@dataclass(frozen=True)
class Shape:
    """Counts of numbers, not of bytes, since the trainer and the engine may hold them in different types."""

    parameters: int
    layer_parameters: int  # those in the decoder layers' linear maps, which FSDP shards
    linear_widths: int  # the inputs and outputs of all those maps
    widest_linear: int
    layers: int
    hidden: int
    vocabulary: int
    cache_per_token: int  # keys and values, over all layers

    @classmethod
    def of(cls, config: Any) -> "Shape":
        """From a transformers config, without weights."""
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config)
        text, head = config.get_text_config(), model.get_output_embeddings()
        maps = [
            module.weight.shape
            for module in model.modules()
            if (isinstance(module, torch.nn.Linear) or type(module).__name__ == "Conv1D") and module is not head
        ]
        heads = getattr(text, "num_attention_heads", 1)
        head_width = getattr(text, "head_dim", None) or text.hidden_size // heads
        key_heads = getattr(text, "num_key_value_heads", None) or heads
        return cls(
            parameters=sum(parameter.numel() for parameter in model.parameters()),
            layer_parameters=sum(shape.numel() for shape in maps),
            linear_widths=sum(map(sum, maps)),
            widest_linear=max(map(max, maps), default=text.hidden_size),
            layers=text.num_hidden_layers,
            hidden=text.hidden_size,
            vocabulary=len(head.weight),
            cache_per_token=2 * text.num_hidden_layers * key_heads * head_width,
        )


@dataclass(frozen=True)
class Footprint:
    """The trainer's memory, in bytes."""

    shape: Shape
    dtype: torch.dtype
    lora_rank: int
    trained_adapters: int = 1  # the policy's and the critic's; none in an evaluation
    frozen_adapters: int = 0  # the reference's, or in an evaluation the policy's
    checkpointing: bool = False
    packed: bool = True
    shards: int = 1

    @property
    def weights(self) -> int:
        on_other_ranks = self.shape.layer_parameters * (self.shards - 1) // self.shards
        return (self.shape.parameters - on_other_ranks) * self.dtype.itemsize

    @property
    def adapter_parameters(self) -> int:
        return self.shape.linear_widths * self.lora_rank

    @property
    def adapters(self) -> int:
        """In float32. A trained one also has a gradient and two moments."""
        return 4 * self.adapter_parameters * (4 * self.trained_adapters + self.frozen_adapters)

    @property
    def per_token(self) -> int:
        """What a token keeps for the backward pass: about a number for each linear input and output."""
        shape = self.shape
        numbers = shape.linear_widths
        if self.checkpointing:  # each layer's input, and one layer's activations with their gradients
            numbers = shape.layers * shape.hidden + 2 * shape.linear_widths // shape.layers
        return max(numbers * self.dtype.itemsize, 1)

    @property
    def per_plain_token(self) -> int:
        return int(_PLAIN_ACTIVATIONS * self.per_token) + _PLAIN_BYTES_PER_LOGIT * self.shape.vocabulary

    def plain_tokens(self, micro_batch_tokens: int) -> int:
        """The tokens of a plain pass that takes the memory of a packed pass of this size."""
        return micro_batch_tokens * self.per_token // self.per_plain_token

    def activations(self, micro_batch_tokens: int, longest_sequence: int, device: str) -> int:
        """An update's peak. A response is never split, so one that is longer than the micro-batch sets it."""
        if not self.packed:
            return max(self.plain_tokens(micro_batch_tokens), longest_sequence) * self.per_plain_token
        tokens = max(micro_batch_tokens, longest_sequence)
        return tokens * self.per_token + BYTES_PER_LOGIT * min(CHUNK_LOGITS[device], tokens * self.shape.vocabulary)
