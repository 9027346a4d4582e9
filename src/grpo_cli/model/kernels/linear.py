"""The linear layers of the fast path: a frozen product and a LoRA product as one autograd node."""

import platform
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners import lora
from torch import Tensor

from grpo_cli.model.kernels.elementwise import compiled, gated, gated_gradients

Multiply = Callable[[Tensor, Tensor | None], Tensor]  # of inputs, with a bias
_USUAL_ROWS = 32  # of a decoding pass
_GATED_MLP = {"gate_proj", "up_proj", "down_proj", "act_fn"}
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine() == "x86_64"
_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
_ONEDNN_MIN_WEIGHTS = 1 << 16  # below this, its cost per call outweighs its speed


def uses_onednn(weight: Tensor) -> bool:
    """A rule and not a timing, so that a resumed run rounds as the first did."""
    suits = weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= _ONEDNN_MIN_WEIGHTS
    # Without AVX-512 it is slower than MKL on a transposed weight, which the backward pass has.
    return _HAS_ONEDNN and suits and (_HAS_AVX512 or weight.is_contiguous())


def product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """F.linear, without autograd. In float32 torch calls MKL, which runs at half of oneDNN's rate on AMD processors."""
    if uses_onednn(weight):
        return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")
    return F.linear(inputs, weight, bias)


def prepacked(weight: Tensor) -> Multiply:
    """`product` with this weight, which is copied into the blocks that oneDNN would otherwise make at every call."""
    if not uses_onednn(weight):
        return lambda inputs, bias: F.linear(inputs, weight, bias)
    blocks = torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS)
    return lambda inputs, bias: torch.ops.mkldnn._linear_pointwise.default(inputs, blocks, bias, "none", [], "")


def _forward(
    x: Tensor,
    gate: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    a: Tensor,
    b: Tensor,
    scale: float,
    compiles: bool,
) -> tuple[Tensor, Tensor]:
    inputs = _input(x, gate, compiles)
    low_rank = F.linear(inputs, a)
    return product(inputs, weight, bias).addmm_(low_rank, b.T, alpha=scale), low_rank


def _input(x: Tensor, gate: Tensor | None, compiles: bool) -> Tensor:
    if gate is None:
        return x
    return compiled(gated)(x.detach(), gate.detach()) if compiles else gated(x, gate)


class _LoraProduct(torch.autograd.Function):
    """x W^T + scale x A^T B^T, accumulated in place. PEFT's own makes three more tensors of the output's size.

    With a gate, the input is silu(gate) x. It is recomputed, which halves what an MLP keeps for the backward pass.
    """

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        x, gate, weight, _, a, b, ctx.scale, ctx.compiles = arguments
        output, low_rank = _forward(*arguments)
        ctx.save_for_backward(x, gate, weight, a, b, low_rank)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, gate, weight, a, b, low_rank = ctx.saved_tensors
        gradient = gradient.contiguous()
        through_b = (gradient @ b).mul_(ctx.scale)
        a_gradient = through_b.T @ _input(x, gate, ctx.compiles)
        b_gradient = (low_rank.T @ gradient).mul_(ctx.scale).T
        x_gradient = gate_gradient = None
        if any(ctx.needs_input_grad[:2]):
            x_gradient = product(gradient, weight.T).addmm_(through_b, a)
            if gate is not None:
                through_gate = compiled(gated_gradients) if ctx.compiles else gated_gradients
                x_gradient, gate_gradient = through_gate(x_gradient, x.detach(), gate.detach())
        return x_gradient, gate_gradient, None, None, a_gradient, b_gradient, None, None


class FusedLinear(lora.Linear):
    """PEFT's layer, with its parameters and its state. It is PEFT's own forward pass until `fused` is set."""

    fused = compiles = False

    def forward(self, x: Tensor, *args: Any, gate: Tensor | None = None, **kwargs: Any) -> Tensor:
        if not self.fused:
            return super().forward(x, *args, **kwargs)
        base = self.base_layer
        weight, name = base.weight, self.active_adapters[0]
        rows = x.reshape(-1, x.shape[-1]).to(weight.dtype)
        gate = None if gate is None else gate.reshape(rows.shape).to(weight.dtype)
        if self.disable_adapters:  # the reference, which never needs a gradient
            output = product(_input(rows, gate, self.compiles), weight, base.bias)
        else:
            a, b = self.lora_A[name].weight.to(weight.dtype), self.lora_B[name].weight.to(weight.dtype)
            arguments = (rows, gate, weight, base.bias, a, b, self.scaling[name], self.compiles)
            output = _LoraProduct.apply(*arguments) if torch.is_grad_enabled() else _forward(*arguments)[0]
        return output.view(*x.shape[:-1], -1)

    def store_transposed(self) -> None:
        """The same values with the other stride, which oneDNN reads faster for the few rows of a decoding step."""
        weight = self.base_layer.weight
        if _HAS_AVX512 and uses_onednn(weight):
            weight.data = weight.data.T.contiguous().T


def set_fused(model: Any, fused: bool, compiles: bool = False) -> None:
    """Switches between the fused layers and the model's own, which the start-up check compares them with."""
    uses_silu = getattr(model.config, "hidden_act", None) == "silu"
    for module in model.modules():
        children = dict(module.named_children())
        if isinstance(module, FusedLinear):
            module.fused, module.compiles = fused, compiles
        elif uses_silu and set(children) == _GATED_MLP:
            gates = fused and isinstance(children["down_proj"], FusedLinear)
            module.forward = MethodType(_gated_mlp if gates else type(module).forward, module)


def _gated_mlp(mlp: Any, x: Tensor) -> Tensor:
    return mlp.down_proj(mlp.up_proj(x), gate=mlp.gate_proj(x))
