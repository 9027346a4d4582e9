"""The work between the matrix products of an update, eager or compiled (`model.compile`).

On a GPU each of these operations is bound by memory: it reads and writes a whole tensor for a few sums. Compiling fuses
each chain into one kernel. The products, the attention and all that depends on the adapter stay outside the graphs,
so nothing is compiled again for another micro-batch or another role.
"""

from collections.abc import Callable
from functools import cache
from types import FunctionType, MethodType
from typing import Any, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])
_ROTATION = "apply_rotary_pos_emb"


def gated(x: Tensor, gate: Tensor) -> Tensor:
    """SwiGLU's activation."""
    return F.silu(gate).mul_(x)


def gated_gradients(gradient: Tensor, x: Tensor, gate: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of `gated` by x and by the gate."""
    return F.silu(gate).mul_(gradient), torch.ops.aten.silu_backward(gradient * x, gate)


def softmax_terms(logits: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
    """The targets' log-probs, the entropies, and p - onehot in the logits' type. Eager, it holds too many tensors."""
    log_p = (logits.float() / temperature).log_softmax(-1)
    p, logprobs = log_p.exp(), log_p.gather(1, targets[:, None])
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    return logprobs[:, 0], -(p * log_p).sum(-1), torch.where(is_target, logprobs.expm1(), p).to(logits.dtype)


@cache
def compiled(function: Function) -> Function:
    """The function compiled for any number of tokens. Sampling, with its few rows, keeps the eager one."""
    fused = torch.compile(function, dynamic=True)

    def call(*arguments: Any, **keywords: Any) -> Any:
        return (function if torch.is_inference_mode_enabled() else fused)(*arguments, **keywords)

    return cast(Function, call)


def set_compiled(model: Any, compiles: bool) -> None:
    """Switches the model's own norms and rotary positions between compiled and eager. Its classes stay untouched."""
    for module in model.modules():
        forward = type(module).forward
        if type(module).__name__.endswith("RMSNorm"):
            module.forward = MethodType(compiled(forward) if compiles else forward, module)
        elif rotate := own_rotation(module):
            module.forward = MethodType(with_rotation(forward, compiled(rotate)) if compiles else forward, module)


def own_rotation(module: Any) -> Callable[..., Any] | None:
    """The function with which an attention layer rotates its queries and keys."""
    forward = type(module).forward
    return forward.__globals__[_ROTATION] if _ROTATION in forward.__code__.co_names else None


def with_rotation(forward: Any, rotate: Callable[..., Any]) -> FunctionType:
    """A copy of an attention layer's forward function that finds another rotation under the name of its own."""
    names = forward.__globals__ | {_ROTATION: rotate}
    return FunctionType(forward.__code__, names, forward.__name__, forward.__defaults__, forward.__closure__)
