"""The linear layers of the fast path: a frozen product and a LoRA product as one autograd node."""

import platform
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners import lora
from torch import Tensor

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine() == "x86_64"
_ONEDNN_MIN_WEIGHTS = 1 << 16  # below this, its cost per call outweighs its speed


def uses_onednn(weight: Tensor) -> bool:
    """A rule and not a timing, so that a resumed run rounds as the first did."""
    return _HAS_ONEDNN and weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= _ONEDNN_MIN_WEIGHTS


def product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """F.linear, without autograd. In float32 torch calls MKL, which runs at half of oneDNN's rate on AMD processors."""
    if uses_onednn(weight):
        return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")
    return F.linear(inputs, weight, bias)


def _forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor, b: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    low_rank = F.linear(x, a)
    return product(x, weight, bias).addmm_(low_rank, b.T, alpha=scale), low_rank


class _LoraProduct(torch.autograd.Function):
    """x W^T + scale x A^T B^T, accumulated in place. PEFT's own makes three more tensors of the output's size."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor, b: Tensor, scale: float) -> Tensor:
        output, low_rank = _forward(x, weight, bias, a, b, scale)
        ctx.save_for_backward(x, weight, a, b, low_rank)
        ctx.scale = scale
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, a, b, low_rank = ctx.saved_tensors
        gradient = gradient.contiguous()
        through_b = (gradient @ b).mul_(ctx.scale)
        x_gradient = product(gradient, weight.T).addmm_(through_b, a) if ctx.needs_input_grad[0] else None
        return x_gradient, None, None, through_b.T @ x, (low_rank.T @ gradient).mul_(ctx.scale).T, None


class FusedLinear(lora.Linear):
    """PEFT's layer, with its parameters and its state. It is PEFT's own forward pass until `fused` is set."""

    fused = False

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not self.fused or (self.disable_adapters and torch.is_grad_enabled()):
            return super().forward(x, *args, **kwargs)
        base = self.base_layer
        weight, name = base.weight, self.active_adapters[0]
        rows = x.reshape(-1, x.shape[-1]).to(weight.dtype)
        if self.disable_adapters:
            output = product(rows, weight, base.bias)
        else:
            a, b = self.lora_A[name].weight.to(weight.dtype), self.lora_B[name].weight.to(weight.dtype)
            arguments = (rows, weight, base.bias, a, b, self.scaling[name])
            output = _LoraProduct.apply(*arguments) if torch.is_grad_enabled() else _forward(*arguments)[0]
        return output.view(*x.shape[:-1], -1)

    def store_transposed(self) -> None:
        """The same values with the other stride, which oneDNN reads faster for the few rows of a decoding step."""
        weight = self.base_layer.weight
        if uses_onednn(weight):
            weight.data = weight.data.T.contiguous().T
