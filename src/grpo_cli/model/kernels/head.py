"""Log-probs and entropy from hidden states, with logits for only a chunk of tokens at a time."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from grpo_cli.model.kernels.elementwise import compiled, softmax_terms
from grpo_cli.model.kernels.linear import product

# Logits per chunk. The CPU's fit below the size at which malloc maps fresh pages for every tensor.
CHUNK_LOGITS = {"cpu": 7 << 20, "cuda": 1 << 26}
# The most that a chunk holds for each logit: two float32 tensors, and one of 16 bits for a product.
BYTES_PER_LOGIT = 10


def capped(logits: Tensor, softcap: float | None) -> Tensor:
    """Squeezes the logits into the bound, in place."""
    return logits.div_(softcap).tanh_().mul_(softcap) if softcap else logits


@dataclass(frozen=True)
class Head:
    """The frozen output layer, with what is done to its logits before the softmax."""

    layer: torch.nn.Linear
    temperature: float = 1.0
    softcap: float | None = None

    def logits(self, hidden: Tensor) -> Tensor:
        """In float32, at the temperature."""
        weight = self.layer.weight
        logits = capped(product(hidden.to(weight.dtype), weight, self.layer.bias).float(), self.softcap)
        return logits if self.temperature == 1 else logits.div_(self.temperature)

    def slope_of_cap(self, logits: Tensor) -> Tensor | None:
        """The derivative of the cap, 1 - tanh^2, where it gave these logits."""
        if not self.softcap:
            return None
        return (logits * (self.temperature / self.softcap)).square_().neg_().add_(1).to(self.layer.weight.dtype)


def _chunks(hidden: Tensor, head: Head) -> list[slice]:
    size = max(1, CHUNK_LOGITS[hidden.device.type] // len(head.layer.weight))
    if head.softcap:  # whose slope is one more tensor
        size = max(1, size // 2)
    return [slice(start, start + size) for start in range(0, len(hidden), size)]


class _ChunkedHead(torch.autograd.Function):
    """The head is frozen, so each token's gradient is one vector of the hidden size, up to a factor.

    The forward pass stores that vector while it has the probabilities. The backward pass then needs no logits,
    and the head costs two matrix products where recomputing them would cost three.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: Head, targets: Tensor, entropy_gradient: bool, compiles: bool
    ) -> tuple[Tensor, Tensor]:
        weight, differentiate = head.layer.weight, ctx.needs_input_grad[0]
        logprobs, entropy = torch.empty(2, len(hidden), device=hidden.device)
        logprob_slope = torch.empty_like(hidden, dtype=torch.float32) if differentiate else None
        entropy_slope = torch.empty_like(hidden, dtype=torch.float32) if differentiate and entropy_gradient else None

        def fill(rows: slice) -> None:
            """A function, so that one chunk's tensors are freed before the next chunk's are made."""
            logits = head.logits(hidden[rows])
            cap_slope = head.slope_of_cap(logits)

            def through_head(slope: Tensor) -> Tensor:
                return product((slope if cap_slope is None else slope.mul_(cap_slope)).to(weight.dtype), weight.T)

            log_p = logits.log_softmax(-1)
            p = torch.exp(log_p, out=logits)
            chosen = targets[rows, None]
            logprobs[rows] = log_p.gather(1, chosen)[:, 0]
            p_log_p = log_p.mul_(p)
            entropy[rows] = -p_log_p.sum(-1)
            if entropy_slope is not None:  # dH/dz = -p (log p + H)
                entropy_slope[rows] = -through_head(p_log_p.addcmul_(p, entropy[rows, None]))
            if logprob_slope is not None:  # dlp/dz = onehot - p, subtracted before any rounding to bfloat16
                p.scatter_(1, chosen, logprobs[rows, None].expm1())
                logprob_slope[rows] = -through_head(p)

        def fill_compiled(rows: slice, slope: Tensor) -> None:
            logits = product(hidden[rows].to(weight.dtype), weight, head.layer.bias)
            logprobs[rows], entropy[rows], p = compiled(softmax_terms)(logits, targets[rows], head.temperature)
            slope[rows] = -product(p, weight.T)

        for rows in _chunks(hidden, head):
            if compiles and logprob_slope is not None and entropy_slope is None and not head.softcap:
                fill_compiled(rows, logprob_slope)
            else:
                fill(rows)
        ctx.save_for_backward(logprob_slope, entropy_slope)
        ctx.temperature = head.temperature
        return logprobs.clone(), entropy.clone()

    @staticmethod
    def backward(ctx: Any, logprob_gradient: Tensor, entropy_gradient: Tensor) -> tuple[Tensor | None, ...]:
        logprob_slope, entropy_slope = ctx.saved_tensors
        gradient = logprob_slope * logprob_gradient[:, None]
        if entropy_slope is not None:
            gradient += entropy_slope * entropy_gradient[:, None]
        return gradient / ctx.temperature, None, None, None, None


def chunked_logprobs(
    hidden: Tensor, head: Head, targets: Tensor, entropy_gradient: bool, compiles: bool = False
) -> tuple[Tensor, Tensor]:
    """[tokens, hidden] -> float32 log-probs of `targets` and entropies, each [tokens]."""
    logprobs, entropy = _ChunkedHead.apply(hidden, head, targets, entropy_gradient, compiles)
    return logprobs, entropy if entropy_gradient else entropy.detach()


@torch.no_grad()
def chunked_fixed_logprobs(hidden: Tensor, head: Head, targets: Tensor) -> Tensor:
    """The same log-probs, bit for bit, without a gradient and without the work for an entropy."""
    return torch.cat(
        [
            head.logits(hidden[rows]).log_softmax(-1).gather(1, targets[rows, None])[:, 0]
            for rows in _chunks(hidden, head)
        ]
    )
