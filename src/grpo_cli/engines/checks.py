"""Chooses an engine, and proves at start-up that it samples from the trainer's adapter."""

import importlib.util
from dataclasses import dataclass
from pathlib import Path

import torch

from grpo_cli.config.schema import Config
from grpo_cli.engines.embedded import EmbeddedSampler
from grpo_cli.engines.memory_plan import MemoryPlan
from grpo_cli.engines.protocol import Decoding, Request, Sampler
from grpo_cli.engines.vllm_local import VllmSampler
from grpo_cli.errors import RunError, UsageError
from grpo_cli.model.facts import ModelInfo
from grpo_cli.model.policy import Policy
from grpo_cli.records import Span
from grpo_cli.system import nvidia
from grpo_cli.system.ranks import Ranks


def check_installed(engine: str, on_gpu: bool) -> None:
    """Refuses an engine that could not start on this machine."""
    if engine != "vllm":
        return
    instead = "Or add sampler=transformers, which is much slower on a GPU."
    if importlib.util.find_spec("vllm") is None:
        raise UsageError(
            'Sampling with vLLM needs it installed: run pip install -c constraints.txt ".[vllm]" in the checkout.\n'
            + instead
        )
    if on_gpu and (missing := nvidia.missing_build_tools()):
        raise UsageError(f"vLLM compiles kernels as it starts. {missing}\n{instead}")


def open_sampler(
    engine: str, config: Config, info: ModelInfo, plan: MemoryPlan, policy: Policy, ranks: Ranks, run: Path
) -> Sampler:
    match engine:
        case "vllm":
            return VllmSampler(config, info, plan, policy, ranks)
        case "vllm_server":
            from grpo_cli.engines.vllm_server import ServerSampler  # the only one that needs an HTTP client

            return ServerSampler(config, info, policy, ranks, run)
        case _:
            return EmbeddedSampler(policy, info.stop_ids, plan.rows)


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


def probe_adapter(
    sampler: Sampler, policy: Policy, prompt_ids: list[int], max_tokens: int, seed: int = 0
) -> AdapterProbe:
    """Publishes a large random adapter, and samples from it.

    One step moves log-probs less than bfloat16 noise does, so only a large adapter can show an engine that ignores it.
    """
    request = Request(prompt_ids, n=4, seed=0, max_tokens=min(max_tokens, 6))
    with policy.perturbed(0.3, seed):
        sampler.publish(-1)
        [(_, completions)] = sampler.generate([request], Decoding(policy.temperature))
        spans = [Span(0, prompt_ids, completion.ids) for completion in completions]
        moved = policy.fixed_logprobs(spans).cpu()
    engine = torch.tensor([logprob for completion in completions for logprob in completion.logprobs])
    unmoved = policy.fixed_logprobs(spans).cpu()
    return AdapterProbe(float((engine - moved).abs().mean()), float((unmoved - moved).abs().mean()))


def check_adapter_reaches(sampler: Sampler, policy: Policy, prompt_ids: list[int], max_tokens: int) -> None:
    if not (probe := probe_adapter(sampler, policy, prompt_ids, max_tokens)).follows:
        raise RunError(
            f"The sampler does not follow the trainer. {probe}\n"
            "A server must run the same model, with --logprobs-mode processed_logprobs. "
            "If vLLM cannot apply adapters to this model, use sampler=transformers."
        )
