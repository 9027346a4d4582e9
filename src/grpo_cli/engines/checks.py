"""Checks at start-up that an engine can run, and that it samples from the trainer's adapter."""

import importlib.util
from dataclasses import dataclass

import torch

from grpo_cli.engines.protocol import Decoding, Engine, Request, generate_all
from grpo_cli.errors import RunError, UsageError
from grpo_cli.model.model import Model
from grpo_cli.records import TokenIds, TokenSequence
from grpo_cli.system import nvidia
from grpo_cli.system.packages import how_to_install


def check_installed(engine: str, on_gpu: bool) -> None:
    """Refuses an engine that could not start on this machine."""
    if engine != "vllm":
        return
    instead = "Or add sampler=transformers, which needs no vLLM."
    if importlib.util.find_spec("vllm") is None:
        raise UsageError(f"Sampling with vLLM needs it installed. {how_to_install('vllm')}\n{instead}")
    if on_gpu and (missing := nvidia.missing_build_tools()):
        raise UsageError(f"vLLM compiles kernels as it starts. {missing}\n{instead}")


@dataclass(frozen=True)
class AdapterProbe:
    """Mean absolute differences in log-probs, under a large test adapter."""

    gap: float  # between the sampler and the trainer
    effect: float  # between the trainer with the test adapter and without

    @property
    def follows(self) -> bool:
        return self.gap <= 0.3 * self.effect + 1e-3

    def __str__(self) -> str:
        return (
            f"A test adapter moves the trainer's log-probs by {self.effect:.3f}, "
            f"and the sampler's are {self.gap:.2g} away from them."
        )


def probe_adapter(engine: Engine, model: Model, prompt_ids: TokenIds, max_tokens: int, seed: int = 0) -> AdapterProbe:
    """Loads a large random adapter into the engine, and samples from it.

    One step moves log-probs less than bfloat16 noise does, so only a large adapter can show an engine that ignores it.
    """
    request = Request(prompt_ids, n=4, seed=0, max_tokens=min(max_tokens, 6), decoding=Decoding(model.temperature))
    with model.perturbed(0.3, seed):
        engine.update_weights(-1)
        [turns] = generate_all(engine, [request])
        sequences = [TokenSequence.of(0, prompt_ids, turn.ids) for turn in turns]
        moved = model.fixed_logprobs(sequences).cpu()
    sampled = torch.tensor([logprob for turn in turns for logprob in turn.logprobs or ()])
    unmoved = model.fixed_logprobs(sequences).cpu()
    return AdapterProbe(float((sampled - moved).abs().mean()), float((unmoved - moved).abs().mean()))


def check_adapter_reaches(engine: Engine, model: Model, prompt_ids: TokenIds, max_tokens: int) -> None:
    """Stops the run if the engine's log-probs do not move with the trainer's adapter."""
    if not (probe := probe_adapter(engine, model, prompt_ids, max_tokens)).follows:
        raise RunError(
            f"The sampler does not follow the trainer's adapter, so it would sample from the wrong model. {probe}\n"
            "A server must run the same model, with --logprobs-mode processed_logprobs. "
            "If vLLM cannot apply adapters to this model, use sampler=transformers."
        )
