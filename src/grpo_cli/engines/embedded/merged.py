"""The layers that the embedded engine decodes with: the trainer's, or a copy of them with the adapter merged in.

A decoding pass has few rows, so its time goes to the number of operations more than to their size. The copy runs the
model's own code, with three kinds of leaves replaced: products, norms and the rotation of positions.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from grpo_cli.model.forward import Network, hidden_states
from grpo_cli.model.kernels.attention import Layout
from grpo_cli.model.kernels.elementwise import own_rotation, with_rotation
from grpo_cli.model.kernels.head import Head, capped
from grpo_cli.model.kernels.linear import FusedLinear, Multiply, prepacked, set_fused

_SAME_INPUT = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")
_NOISE_STRIDE = 127  # between the rows of a matrix, in one table of noise
_MOST_MATRICES = 1024  # of rotations, one for each token


@dataclass(frozen=True)
class TrainersLayers:
    network: Network

    def states(self, ids: Tensor, positions: Tensor, layout: Layout) -> Tensor:
        with self.network.autocast():
            return hidden_states(self.network, ids, positions, layout)

    def logits(self, states: Tensor) -> Tensor:
        return Head(self.network.head, softcap=self.network.softcap).logits(states)


class MergedLayers:
    """They have the adapter as it was at the latest `merge`, and share all other weights with the trainer."""

    def __init__(self, network: Network) -> None:
        decoder, self.softcap = network.decoder, network.softcap
        self.products: list[_Product] = []
        replaced: dict[int, Any] = {id(each): each for each in (*decoder.parameters(), *decoder.buffers())}
        for module in decoder.modules():
            if hasattr(module, "config"):
                replaced[id(module.config)] = module.config
            for layers in _same_inputs(module):
                self.products.append(product := _Product(layers))
                replaced |= {id(layer): _Part(product, place) for place, layer in enumerate(layers)}
            if fused := _fused_norm(module):
                replaced[id(module)] = fused
        own = copy.deepcopy(decoder, replaced).eval()
        self.network = Network(network.model, own, network.head, network.device, network.recurrent_layers)
        self.rotations: dict[Callable[..., Any], _Rotation] = {}
        set_fused(own, False)
        for module in own.modules():
            if rotate := own_rotation(module):
                rotation = self.rotations.setdefault(rotate, _Rotation(rotate))
                module.forward = MethodType(with_rotation(type(module).forward, rotation), module)
        self.head: Multiply | None = None  # None while it holds no weights
        longest = max((_noise_length(layer.weight) for each in self.products for layer in each.layers), default=0)
        noise = torch.randint(1 << 16, (longest,), generator=torch.Generator().manual_seed(0), dtype=torch.int32)
        self.noise = noise.to(network.device)

    def merge(self) -> None:
        for product in self.products:
            product.merge(self.noise)
        self.head = self.head or prepacked(self.network.head.weight)

    def free(self) -> None:
        """Gives up the weights until the next `merge`."""
        self.head = None
        for product in self.products:
            product.weight = product.multiply = None

    def states(self, ids: Tensor, positions: Tensor, layout: Layout) -> Tensor:
        try:
            return hidden_states(self.network, ids, positions, layout)
        finally:
            for rotation in self.rotations.values():
                rotation.matrices.clear()

    def logits(self, states: Tensor) -> Tensor:
        assert self.head
        head = self.network.head
        return capped(self.head(states.to(head.weight.dtype), head.bias).float(), self.softcap)


def _same_inputs(module: nn.Module) -> list[list[Any]]:
    """The module's own linear layers that have an adapter, with any others that read the same input."""
    if isinstance(module, FusedLinear):
        return []
    layers = {name: each for name, each in module.named_children() if type(each) in (nn.Linear, FusedLinear)}
    joined = [
        [layers.pop(name) for name in names]
        for names in _SAME_INPUT
        if set(names) <= set(layers) and len({layers[name].bias is None for name in names}) == 1
    ]
    every = joined + [[layer] for layer in layers.values()]
    return [own for own in every if any(isinstance(layer, FusedLinear) for layer in own)]


class _Product:
    """Linear layers that read the same input, as one product whose output has theirs side by side."""

    def __init__(self, layers: list[Any]) -> None:
        self.layers, self.widths = layers, [layer.out_features for layer in layers]
        self.bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
        self.weight: Tensor | None = None
        self.multiply: Multiply | None = None
        self.inputs: Tensor | None = None
        self.outputs: dict[int, Tensor] = {}  # for those inputs, until their layers are called

    def merge(self, noise: Tensor) -> None:
        """A GPU's buffer is written to and never replaced, since a CUDA graph holds its address."""
        first = self.layers[0].weight
        weight = first.new_empty(sum(self.widths), first.shape[1]) if self.weight is None else self.weight
        for layer, part in zip(self.layers, weight.split(self.widths), strict=True):
            _merge_into(part, layer, noise)
        self.multiply, self.weight = prepacked(weight), None if weight.is_cpu else weight

    def part(self, place: int, inputs: Tensor) -> Tensor:
        if inputs is not self.inputs or place not in self.outputs:
            assert self.multiply
            self.outputs = dict(enumerate(self.multiply(inputs, self.bias).split(self.widths, dim=-1)))
        self.inputs = inputs if len(self.outputs) > 1 else None
        return self.outputs.pop(place)


class _Part(nn.Module):
    """Stands where one of a product's layers stood."""

    def __init__(self, product: _Product, place: int) -> None:
        super().__init__()
        self.product, self.place = product, place

    def forward(self, inputs: Tensor) -> Tensor:
        return self.product.part(self.place, inputs)


def _merge_into(target: Tensor, layer: Any, noise: Tensor) -> None:
    """Always from the frozen base, so that no rounding adds up.

    Most of an adapter's changes are below bfloat16's last digit, and rounding to the nearest would drop them. Rounding
    up with the chance of the part that is cut off keeps their mean. The noise is fixed, so that a resume rounds alike.
    """
    if not isinstance(layer, FusedLinear):
        target.copy_(layer.weight)
        return
    name = layer.active_adapters[0]
    merged = target if target.dtype == torch.float32 else torch.empty_like(target, dtype=torch.float32)
    merged.copy_(layer.weight).addmm_(layer.lora_B[name].weight, layer.lora_A[name].weight, alpha=layer.scaling[name])
    if merged is not target:
        merged.view(torch.int32).add_(noise.as_strided(target.shape, (_NOISE_STRIDE, 1))).bitwise_and_(-1 << 16)
        target.copy_(merged)


def _noise_length(weight: Tensor) -> int:
    return _NOISE_STRIDE * weight.shape[0] + weight.shape[1] if weight.dtype == torch.bfloat16 else 0


def _fused_norm(norm: Any) -> nn.RMSNorm | None:
    """torch's norm in the place of a family's own, with the gain that this shows. Gemma, for one, adds 1 to its own."""
    eps, weight = getattr(norm, "variance_epsilon", getattr(norm, "eps", None)), getattr(norm, "weight", None)
    if not type(norm).__name__.endswith("RMSNorm") or eps is None or weight is None or weight.dim() != 1:
        return None
    fused, far_above_eps = nn.RMSNorm(len(weight), eps, device="meta"), torch.full_like(weight.float(), 2.0**20)
    fused.weight = nn.Parameter(type(norm).forward(norm, far_above_eps).to(weight.dtype), requires_grad=False)
    return fused


class _Rotation:
    """A family's rotary positions as one product with a matrix for each token, where its own code has ten operations.

    A rotation is linear, so its matrix is what it makes of the unit vectors. All layers of a pass share the matrices.
    """

    def __init__(self, rotate: Callable[..., Any]) -> None:
        self.rotate, self.matrices = rotate, dict[Tensor, Tensor]()  # by the pass's cosines

    def __call__(self, query: Tensor, key: Tensor, cos: Tensor, *rest: Any, **options: Any) -> tuple[Tensor, ...]:
        tokens, width = query.shape[2:]
        if tokens > _MOST_MATRICES:
            return self.rotate(query, key, cos, *rest, **options)
        if cos not in self.matrices:
            units = torch.eye(width, dtype=query.dtype, device=query.device)[None, :, None].expand(-1, -1, tokens, -1)
            self.matrices[cos] = self.rotate(units, units[:, :0], cos, *rest, **options)[0][0].transpose(0, 1)
        return tuple(each[0].transpose(0, 1).bmm(self.matrices[cos]).transpose(0, 1)[None] for each in (query, key))
