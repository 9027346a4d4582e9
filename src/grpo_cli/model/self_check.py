"""The fast path proves itself at start-up, against the model's own plain pass."""

import logging
from collections.abc import Callable
from dataclasses import astuple, dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from grpo_cli.errors import UsageError
from grpo_cli.messages import first_line
from grpo_cli.model.kernels.attention import Scoring, SdpaLayout, VarlenLayout
from grpo_cli.model.model import Model
from grpo_cli.model.packing import Block
from grpo_cli.records import TokenSequence
from grpo_cli.system.ranks import Ranks

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Difference:
    logprobs: float  # mean absolute
    gradient: float  # relative, over the whole vector

    def __str__(self) -> str:
        return f"log-probs by {self.logprobs:.2g} and the gradient by {self.gradient:.2g}"

    def within(self, bound: "Difference") -> bool:
        return self.logprobs <= bound.logprobs and self.gradient <= bound.gradient


# Some times the rounding noise of a real model: on SmolLM2-135M, 7e-6 and 4e-5 in float32, and 0.06 twice in bfloat16.
TOLERANCE = {torch.float32: Difference(1e-3, 1e-3), torch.bfloat16: Difference(0.15, 0.3)}
# A noisier model is allowed a few times its own noise, up to where the comparison would no longer show a fault.
_NOISE_FACTOR, _WIDEST_TOLERANCE = 3, Difference(0.5, 0.75)
KERNEL_TOLERANCE = 0.02
_PROBE_STRENGTH = 0.05
_PROBE_SCALE = 0.1  # of the scores; not a kernel's default, so that one which ignores it shows
# Real text: on random tokens a trained model's gradient is ill-conditioned, and rounding alone moves it by half.
_PROBE_TEXT = (
    "The sum of twelve and seven is nineteen, and half of eighteen is nine. "
    "She sells the rest of the eggs at the market every day for two dollars each, so she makes eighteen dollars."
)


def probe_sequences(tokenizer: Any) -> list[TokenSequence]:
    """Ragged groups, with two responses of one length, one of a single token and one with earlier context."""
    ids = tokenizer.encode(_PROBE_TEXT)
    first = [TokenSequence.of(0, ids[:7], response) for response in (ids[7:13], ids[13:19], ids[7:8])]
    return [*first, TokenSequence.of(1, ids[:1] + ids[17:20], ids[20:29], targets=[2, 3, 4, 5, 6, 7, 8])]


def measure(model: Model, sequences: list[TokenSequence], strength: float = _PROBE_STRENGTH) -> tuple[Tensor, Tensor]:
    """Log-probs, and the gradient of an uneven sum of them, on the policy's present path."""
    with model.perturbed(strength):
        logprobs, _ = model.logprobs(sequences)
        parameters = list(model.weights("policy").values())
        (logprobs * torch.linspace(0.5, 1.5, len(logprobs), device=model.device)).sum().backward()
    gradient = torch.cat([p.grad.flatten() for p in parameters if p.grad is not None])
    model.peft_model.zero_grad()
    return logprobs.detach(), gradient


def difference(fast: tuple[Tensor, Tensor], plain: tuple[Tensor, Tensor]) -> Difference:
    return Difference(float((fast[0] - plain[0]).abs().mean()), float((fast[1] - plain[1]).norm() / plain[1].norm()))


def tolerance(model: Model, sequences: list[TokenSequence], plain: tuple[Tensor, Tensor]) -> Difference:
    """How far a right fast path may be from `plain`, the measurement on the plain path, which the policy must be on.

    In bfloat16 that depends on the model: Qwen's large key biases, for one, magnify every rounding. So the plain pass
    is repeated with a probe 1% stronger, which changes the true result by next to nothing and rounds differently.
    """
    usual = TOLERANCE[model.dtype]
    if model.dtype == torch.float32:
        return usual
    noise = difference(measure(model, sequences, 1.01 * _PROBE_STRENGTH), plain)
    bounds = zip(astuple(usual), astuple(noise), astuple(_WIDEST_TOLERANCE), strict=True)
    return Difference(*(min(max(least, _NOISE_FACTOR * own), most) for least, own, most in bounds))


def kernel_error(layout: type[SdpaLayout], device: torch.device, dtype: torch.dtype) -> float:
    """The worst relative error of the attention's output and gradients, against a dense mask in float32.

    In bfloat16 a whole model's noise would hide a kernel with a wrong backward pass. And a model's own window is longer
    than the probe, so a short one is tried here.
    """
    blocks = [Block(6, is_prefix=True), Block(9, is_prompt=True), Block(3), Block(5, count=2)]
    blocks += [Block(4, is_prompt=True), Block(7)]
    segment = torch.tensor([-1] * 6 + [0] * 9 + [1] * 3 + [2] * 5 + [3] * 5 + [4] * 4 + [5] * 7, device=device)
    prompt = torch.where(segment < 4, 0, 4)
    visible = ((segment == segment[:, None]) | (segment == prompt[:, None]) | (segment == -1)).tril()
    generator = torch.Generator().manual_seed(0)
    *inputs, weights = (torch.randn(len(segment), n, 64, generator=generator).to(device, dtype) for n in (4, 2, 2, 4))

    def dense(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        query, key, value = (
            t.float().repeat_interleave(4 // t.shape[1], 1).transpose(0, 1) for t in (query, key, value)
        )
        seen_since = visible.flip(1).cumsum(1).flip(1)
        hidden = ~visible | (seen_since > (scoring.window or len(segment)))
        return ((query @ key.mT * _PROBE_SCALE).masked_fill(hidden, -torch.inf).softmax(-1) @ value).transpose(0, 1)

    def results(attend: Callable[..., Tensor], window: int | None) -> list[Tensor]:
        output = attend(*(tensor.requires_grad_() for tensor in inputs), Scoring(_PROBE_SCALE, window)).float()
        return [output.detach(), *torch.autograd.grad((output * weights).sum(), inputs, materialize_grads=True)]

    errors = [
        (ours - plain).float().norm() / plain.float().norm()
        for window in (None, 4)
        for ours, plain in zip(
            results(partial(layout(blocks, device).attend, 0), window), results(dense, window), strict=True
        )
    ]
    return float(torch.stack(errors).max())


def choose_path(model: Model, tokenizer: Any, why_not_packed: str | None, ranks: Ranks) -> None:
    """Leaves the policy on the fastest path that passes on every rank."""
    if why_not_packed:
        log.info("Using the plain path, which is slower: %s.", why_not_packed)
    else:
        sequences = probe_sequences(tokenizer)
        plain = measure(model, sequences)
        allowed = tolerance(model, sequences, plain)
        on_flash = model.device.type == "cuda" and model.dtype == torch.bfloat16
        for layout in (VarlenLayout, SdpaLayout) if on_flash else (SdpaLayout,):
            try:
                model.use_layout(layout)
                found = difference(measure(model, sequences), plain)
                fault = None if found.within(allowed) else f"it moves {found}, and rounding at most {allowed}"
                if not (kernel := kernel_error(layout, model.device, model.dtype)) <= KERNEL_TOLERANCE:
                    fault = f"its attention is off by {kernel:.2g}"
            except Exception as error:
                fault = first_line(error)
            model.peft_model.zero_grad()
            if not (faults := [fault for fault in ranks.gather(fault) if fault]):
                return
            log.warning("The fast path with %s failed its check (%s). Falling back.", layout.__name__, faults[0])
        model.use_layout(None)
        log.warning("Using the plain path, which is several times slower. `grpo doctor --full` checks the kernels.")
    if model.sharded:
        raise UsageError("train.fsdp needs the fast path, which this model does not take. Set train.fsdp=false.")
    if not _is_causal(model, tokenizer):
        raise UsageError("This model's log-probs depend on later tokens. Name a causal language model with model.name.")


def _is_causal(model: Model, tokenizer: Any) -> bool:
    """Whether what follows a token leaves its log-prob as it is, which the plain pass's padding relies on."""
    ids = tokenizer.encode(_PROBE_TEXT)
    one, other = (
        model.fixed_logprobs([TokenSequence.of(0, ids[:1], ids[1:4] + end)]) for end in (ids[4:8], ids[20:24])
    )
    return float((one - other)[:3].abs().mean()) <= TOLERANCE[model.dtype].logprobs


def compile_if_right(model: Model, tokenizer: Any, ranks: Ranks) -> None:
    """Compiles the packed pass's elementwise work, if that changes its results only by rounding, on every rank."""
    if not (layout := model.layout):
        log.warning("model.compile has no effect on the plain path.")
        return
    log.info("Compiling the update's elementwise work.")
    if faults := [fault for fault in ranks.gather(try_compiling(model, probe_sequences(tokenizer))) if fault]:
        log.warning("model.compile failed its check (%s). Training goes on without it.", faults[0])
        model.use_layout(layout)


def try_compiling(model: Model, sequences: list[TokenSequence]) -> str | None:
    """Switches to the compiled pass, and says what is wrong with it, if anything is."""
    try:
        eager = measure(model, sequences)
        allowed = tolerance(model, sequences, eager)
        model.use_layout(model.layout, compiles=True)
        found = difference(measure(model, sequences), eager)
    except Exception as error:
        return first_line(error)
    finally:
        model.peft_model.zero_grad()
    return None if found.within(allowed) else f"it moves {found}, and rounding at most {allowed}"
