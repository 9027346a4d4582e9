"""The fast path proves itself at start-up, against the model's own plain pass."""

import logging
import random
from dataclasses import dataclass

import torch
from torch import Tensor

from grpo_cli.errors import UsageError, first_line
from grpo_cli.policy.attention import SdpaLayout, VarlenLayout
from grpo_cli.policy.policy import Policy
from grpo_cli.ranks import Ranks
from grpo_cli.records import Span

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Difference:
    logprobs: float  # mean absolute
    gradient: float  # relative, over the whole vector

    def within(self, bound: "Difference") -> bool:
        return self.logprobs <= bound.logprobs and self.gradient <= bound.gradient


# A few times the rounding noise of a real model in each type.
TOLERANCE = {torch.float32: Difference(1e-3, 1e-3), torch.bfloat16: Difference(0.15, 0.3)}


def probe_spans(vocabulary: int) -> list[Span]:
    """Ragged groups, with two responses of one length, one of a single token and one with earlier context."""
    draw = random.Random(0)
    first, second, *responses = ([draw.randrange(vocabulary) for _ in range(n)] for n in (7, 4, 6, 6, 1, 9))
    return [*(Span(0, first, ids) for ids in responses[:3]), Span(1, second, responses[3], start=2)]


def measure(policy: Policy, spans: list[Span]) -> tuple[Tensor, Tensor]:
    """Log-probs, and the gradient of an uneven sum of them, on the policy's present path."""
    with policy.perturbed(0.05):
        logprobs, _ = policy.logprobs(spans)
        parameters = list(policy.weights("policy").values())
        (logprobs * torch.linspace(0.5, 1.5, len(logprobs), device=policy.device)).sum().backward()
    gradient = torch.cat([p.grad.flatten() for p in parameters if p.grad is not None])
    policy.model.zero_grad()
    return logprobs.detach(), gradient


def difference(fast: tuple[Tensor, Tensor], plain: tuple[Tensor, Tensor]) -> Difference:
    return Difference(float((fast[0] - plain[0]).abs().mean()), float((fast[1] - plain[1]).norm() / plain[1].norm()))


def choose_path(policy: Policy, misfit: str | None, ranks: Ranks) -> None:
    """Leaves the policy on the fastest path that passes on every rank."""
    if misfit:
        log.info("Using the plain path, which is slower: %s.", misfit)
    else:
        spans = probe_spans(policy.head.out_features)
        plain = measure(policy, spans)
        on_flash = policy.device.type == "cuda" and policy.dtype == torch.bfloat16
        for layout in (VarlenLayout, SdpaLayout) if on_flash else (SdpaLayout,):
            try:
                policy.use_layout(layout)
                found = difference(measure(policy, spans), plain)
                fault = None if found.within(TOLERANCE[policy.dtype]) else str(found)
            except Exception as error:
                fault = first_line(error)
            policy.model.zero_grad()
            if not (faults := [fault for fault in ranks.gather(fault) if fault]):
                return
            log.warning("The fast path with %s failed its check (%s). Falling back.", layout.__name__, faults[0])
        policy.use_layout(None)
    if policy.sharded:
        raise UsageError("train.fsdp needs the fast path, which this model does not take. Set train.fsdp=false.")
