"""A copy of the policy that is made for decoding: the adapter is added into the weights, and the products are joined.

A layer then has four products where the trainer's has twenty-one, and little else between them. In float32 the result
is the trainer's to rounding. In bfloat16 a small adapter would be rounded away, so there is no such copy.
"""

import logging
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from grpo_cli.messages import first_line
from grpo_cli.model.forward import hidden_states
from grpo_cli.model.kernels.attention import Layout, Scoring, SdpaLayout
from grpo_cli.model.kernels.head import Head
from grpo_cli.model.kernels.linear import FusedLinear, prepacked
from grpo_cli.model.model import Model
from grpo_cli.model.packing import Block
from grpo_cli.model.quantisation import is_quantised

log = logging.getLogger(__name__)

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
_LARGEST_COPY = 2 << 30  # bytes
_TOLERANCE = 1e-3  # of the mean log-prob, as for the packed pass


@dataclass(frozen=True)
class TrainersModel:
    """Decodes with the trainer's own layers."""

    model: Model

    def states(self, ids: list[int], positions: list[int], layout: Layout) -> Tensor:
        return hidden_states(self.model.network, ids, positions, layout)

    def logits(self, states: Tensor) -> Tensor:
        return Head(self.model.head, softcap=self.model.network.softcap).logits(states)


class _Product:
    """Linear layers that read the same input, as one product whose output has theirs side by side."""

    def __init__(self, *layers: Any) -> None:
        weights = [_merged_weight(layer) for layer in layers]
        self.multiply = prepacked(torch.cat(weights) if len(weights) > 1 else weights[0])
        self.bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])

    def __call__(self, inputs: Tensor) -> Tensor:
        return self.multiply(inputs, self.bias)


def _merged_weight(layer: Any) -> Tensor:
    if not isinstance(layer, FusedLinear):
        return layer.weight.contiguous()
    name = layer.active_adapters[0]
    a, b = layer.lora_A[name].weight, layer.lora_B[name].weight
    return torch.addmm(layer.base_layer.weight, b, a, alpha=layer.scaling[name]).contiguous()


def _normed(x: Tensor, norm: Any) -> Tensor:
    return F.rms_norm(x, norm.weight.shape, norm.weight, norm.variance_epsilon)


class _Layer:
    """A decoder layer of the Llama family."""

    def __init__(self, layer: Any) -> None:
        self.own, self.attention, mlp = layer, layer.self_attn, layer.mlp
        query, key, value = self.attention.q_proj, self.attention.k_proj, self.attention.v_proj
        self.heads = [each.out_features // self.attention.head_dim for each in (query, key)]
        window = getattr(self.attention, "sliding_window", getattr(self.attention.config, "sliding_window", None))
        self.scoring = Scoring(self.attention.scaling, window)
        self.query_key_value, self.output = _Product(query, key, value), _Product(self.attention.o_proj)
        self.gate_and_up, self.down = _Product(mlp.gate_proj, mlp.up_proj), _Product(mlp.down_proj)

    def __call__(self, x: Tensor, cos: Tensor, signed_sin: Tensor, layout: Layout) -> Tensor:
        attention, width = self.attention, self.attention.head_dim
        heads = self.query_key_value(_normed(x, self.own.input_layernorm)).view(len(x), -1, width)
        turned, value = heads[:, : sum(self.heads)], heads[:, sum(self.heads) :]
        if hasattr(attention, "q_norm"):
            query, key = turned.split(self.heads, dim=1)
            turned = torch.cat([_normed(query, attention.q_norm), _normed(key, attention.k_norm)], dim=1)
        query, key = (turned * cos).addcmul_(turned.roll(width // 2, dims=-1), signed_sin).split(self.heads, dim=1)
        x = self.output(layout.attend(attention.layer_idx, query, key, value, self.scoring).flatten(1)).add_(x)
        gate, up = self.gate_and_up(_normed(x, self.own.post_attention_layernorm)).chunk(2, dim=-1)
        return self.down(F.silu(gate).mul_(up)).add_(x)


class MergedModel:
    """Decodes with the adapter as it was when this copy was made."""

    def __init__(self, model: Model) -> None:
        self.decoder, self.logits = model.decoder, _Product(model.head)
        self.layers = [_Layer(layer) for layer in model.decoder.layers]

    def states(self, ids: list[int], positions: list[int], layout: Layout) -> Tensor:
        x = self.decoder.embed_tokens(torch.tensor(ids))
        cos, sin = (angles[0, :, None] for angles in self.decoder.rotary_emb(x, torch.tensor([positions])))
        first_half, second_half = sin.chunk(2, dim=-1)
        signed_sin = torch.cat([-first_half, second_half], dim=-1)
        for layer in self.layers:
            x = layer(x, cos, signed_sin, layout)
        return _normed(x, self.decoder.norm)


def may_merge(model: Model) -> bool:
    """Whether the copy suits this model and device, and gives the trainer's log-probs under a test adapter."""
    size = 4 * sum(parameter.numel() for name, parameter in model.base.named_parameters() if "lora_" not in name)
    suits = model.device.type == "cpu" and model.dtype == torch.float32 and size <= _LARGEST_COPY
    if not (suits and model.layout and model.base.config.model_type in _FAMILIES) or is_quantised(model.base):
        return False
    ids, positions, layout = (
        list(range(100, 112)),
        list(range(12)),
        SdpaLayout([Block(12, is_prompt=True)], model.device),
    )
    try:
        with model.perturbed(0.1), torch.inference_mode():
            models: list[MergedModel | TrainersModel] = [MergedModel(model), TrainersModel(model)]
            merged, own = (each.logits(each.states(ids, positions, layout)).log_softmax(-1) for each in models)
        if (gap := float((merged - own).abs().mean())) <= _TOLERANCE:
            return True
        fault = f"it moves log-probs by {gap:.2g}"
    except Exception as error:
        fault = first_line(error)
    log.warning("The merged copy for sampling failed its check (%s). The trainer's own layers sample instead.", fault)
    return False
