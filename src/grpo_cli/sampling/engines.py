"""Chooses an engine, and proves at start-up that it samples from the trainer's adapter."""

import importlib.util
from pathlib import Path

import torch

from grpo_cli.config.schema import Config
from grpo_cli.errors import RunError, UsageError
from grpo_cli.policy.model_info import Footprint, ModelInfo
from grpo_cli.policy.policy import Policy
from grpo_cli.ranks import Ranks
from grpo_cli.records import Span
from grpo_cli.sampling.embedded import EmbeddedSampler
from grpo_cli.sampling.protocol import Decoding, Request, Sampler
from grpo_cli.sampling.vllm_local import VllmSampler
from grpo_cli.sampling.vllm_server import ServerSampler


def engine_name(config: Config, device: torch.device) -> str:
    name = config.sampler.engine
    if name == "auto":
        name = "vllm" if device.type == "cuda" else "transformers"
    if name == "vllm" and importlib.util.find_spec("vllm") is None:
        raise UsageError(
            'Sampling with vLLM needs it installed: run pip install -c constraints.txt ".[vllm]" in the checkout.\n'
            "Or add sampler=transformers, which is much slower on a GPU."
        )
    return name


def open_sampler(config: Config, info: ModelInfo, sizes: Footprint, policy: Policy, ranks: Ranks, run: Path) -> Sampler:
    match engine_name(config, ranks.device):
        case "vllm":
            return VllmSampler(config, info, sizes, policy, ranks)
        case "vllm_server":
            return ServerSampler(config, info, policy, ranks, run)
        case _:
            return EmbeddedSampler(policy, info.stop_ids, config.sampler.max_rows)


@torch.no_grad()
def check_adapter_reaches(sampler: Sampler, policy: Policy, prompt_ids: list[int], max_tokens: int) -> None:
    """One step moves log-probs less than bfloat16 noise does, so only a large adapter can show a deaf engine."""
    request = Request(prompt_ids, n=4, seed=0, max_tokens=min(max_tokens, 6))
    with policy.perturbed(0.3):
        sampler.publish(-1)
        [(_, completions)] = sampler.generate([request], Decoding(policy.temperature))
        spans = [Span(0, prompt_ids, completion.ids) for completion in completions]
        moved = policy.logprobs(spans)[0].cpu()
    engine = torch.tensor([logprob for completion in completions for logprob in completion.logprobs])
    gap, effect = float((engine - moved).abs().mean()), float((policy.logprobs(spans)[0].cpu() - moved).abs().mean())
    if not gap <= 0.3 * effect + 1e-3:
        raise RunError(
            f"The sampler does not follow the trainer: a test adapter moves the trainer's log-probs by {effect:.3f}, "
            f"and the sampler's are {gap:.3f} away from them.\n"
            "A server must run the same model, with --logprobs-mode processed_logprobs. "
            "If vLLM cannot apply adapters to this model, use sampler=transformers."
        )
