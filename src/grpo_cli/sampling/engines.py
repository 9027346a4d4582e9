"""Chooses an engine, and proves at start-up that it samples from the trainer's adapter."""

import importlib.util
from pathlib import Path

import torch

from grpo_cli import nvidia
from grpo_cli.config.schema import Config
from grpo_cli.errors import RunError, UsageError
from grpo_cli.policy.model_info import ModelInfo
from grpo_cli.policy.policy import Policy
from grpo_cli.ranks import Ranks
from grpo_cli.records import Span
from grpo_cli.sampling.embedded import EmbeddedSampler
from grpo_cli.sampling.memory_plan import MemoryPlan
from grpo_cli.sampling.protocol import Decoding, Request, Sampler
from grpo_cli.sampling.vllm_local import VllmSampler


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
            from grpo_cli.sampling.vllm_server import ServerSampler  # the only one that needs an HTTP client

            return ServerSampler(config, info, policy, ranks, run)
        case _:
            return EmbeddedSampler(policy, info.stop_ids, plan.rows)


@torch.no_grad()
def check_adapter_reaches(sampler: Sampler, policy: Policy, prompt_ids: list[int], max_tokens: int) -> None:
    """One step moves log-probs less than bfloat16 noise does, so only a large adapter can show a deaf engine."""
    request = Request(prompt_ids, n=4, seed=0, max_tokens=min(max_tokens, 6))
    with policy.perturbed(0.3):
        sampler.publish(-1)
        [(_, completions)] = sampler.generate([request], Decoding(policy.temperature))
        spans = [Span(0, prompt_ids, completion.ids) for completion in completions]
        moved = policy.fixed_logprobs(spans).cpu()
    engine = torch.tensor([logprob for completion in completions for logprob in completion.logprobs])
    gap, effect = float((engine - moved).abs().mean()), float((policy.fixed_logprobs(spans).cpu() - moved).abs().mean())
    if not gap <= 0.3 * effect + 1e-3:
        raise RunError(
            f"The sampler does not follow the trainer: a test adapter moves the trainer's log-probs by {effect:.3f}, "
            f"and the sampler's are {gap:.3f} away from them.\n"
            "A server must run the same model, with --logprobs-mode processed_logprobs. "
            "If vLLM cannot apply adapters to this model, use sampler=transformers."
        )
