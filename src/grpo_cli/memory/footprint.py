"""How much memory a model takes, computed from its shape alone."""

from dataclasses import dataclass
from typing import Any

import torch

from grpo_cli.model.families import has_flash_attention, recurrent_layers, without_weights
from grpo_cli.model.kernels.head import BYTES_PER_LOGIT, CHUNK_LOGITS
from grpo_cli.model.targets import linear_layers

GIB = 1 << 30
# The plain path holds all logits of a pass several times over, and PEFT's layers keep more than the fused ones.
_PLAIN_BYTES_PER_LOGIT, _PLAIN_ACTIVATIONS = 24, 1.5
_DELTA_RULE_COPIES = 40  # of its values, in transformers' own float32 version of that linear attention
_SCALES_BITS = 0.13  # for each quantised weight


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
    expert_parameters: int = 0  # FSDP shards them, and bitsandbytes leaves them as they are
    expert_widths: int = 0  # the inputs and outputs of the experts that one token goes through
    state_per_row: int = 0  # of all recurrent layers
    recurrent_widths: int = 0  # what their own arithmetic keeps of a token for the backward pass
    has_flash_attention: bool = True

    @classmethod
    def of(cls, config: Any, trust_remote_code: bool = False) -> "Shape":
        """From a transformers config, without weights."""
        model = without_weights(config, trust_remote_code)
        text, head = config.get_text_config(), model.get_output_embeddings()
        maps = [layer.weight.shape for layer in linear_layers(model).values()]
        experts = [each.shape for name, each in model.named_parameters() if ".experts." in name and each.dim() == 3]
        recurrent = recurrent_layers(model.get_decoder(), config)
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
            cache_per_token=2 * (text.num_hidden_layers - len(recurrent)) * key_heads * head_width,
            expert_parameters=sum(shape.numel() for shape in experts),
            expert_widths=sum(sum(shape[1:]) for shape in experts) * getattr(text, "num_experts_per_tok", 1),
            state_per_row=sum(_state_size(layer) for layer in recurrent),
            recurrent_widths=sum(_kept_by_recurrence(layer) for layer in recurrent),
            has_flash_attention=has_flash_attention(config),
        )


def pass_numbers(widest_linear: int, hidden: int) -> int:
    """What a pass without a gradient holds for each token, in its widest layer."""
    return 3 * widest_linear + 6 * hidden


def _state_size(layer: Any) -> int:
    """The inputs that its convolution reaches, and a matrix for each head of a linear attention."""
    convolutions = sum(each.weight.numel() for each in layer.modules() if isinstance(each, torch.nn.Conv1d))
    return convolutions + getattr(layer, "value_dim", 0) * getattr(layer, "head_k_dim", 0)


def _kept_by_recurrence(layer: Any) -> int:
    channels = sum(each.in_channels for each in layer.modules() if isinstance(each, torch.nn.Conv1d))
    return 2 * channels + _DELTA_RULE_COPIES * getattr(layer, "value_dim", 0)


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
    bits: int | None = None  # of the linear layers, where they are quantised

    @property
    def weights(self) -> int:
        shape, width = self.shape, self.dtype.itemsize
        if self.bits:
            quantised = int(shape.layer_parameters * (self.bits + _SCALES_BITS) / 8)
            return quantised + (shape.parameters - shape.layer_parameters) * width
        on_other_ranks = (shape.layer_parameters + shape.expert_parameters) * (self.shards - 1) // self.shards
        return (shape.parameters - on_other_ranks) * width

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
        numbers = shape.linear_widths + 2 * shape.expert_widths + shape.recurrent_widths
        if self.bits:  # which PEFT's own layers run
            numbers = int(_PLAIN_ACTIVATIONS * numbers)
        if self.checkpointing:  # each layer's input, and one layer's activations with their gradients
            numbers = shape.layers * shape.hidden + 2 * numbers // shape.layers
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
