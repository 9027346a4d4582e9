"""`--dry-run`: the checks, and the plan that would follow."""

from statistics import median
from typing import Any

import torch

from grpo_cli.config.compose import resolved_settings
from grpo_cli.config.keys import nest
from grpo_cli.config.schema import Config
from grpo_cli.jobs.preflight import Prepared
from grpo_cli.policy.model_info import GIB, footprint
from grpo_cli.sampling.engines import engine_name

_MEASURED_PROMPTS = 1000


def plan(command: str, config: Config, prepared: Prepared, device: torch.device) -> dict[str, Any]:
    source, prompter = prepared.sources[0], prepared.prompter
    measured = source.problems[:: max(len(source.problems) // _MEASURED_PROMPTS, 1)]
    lengths = [len(prompter.ids(problem)) for problem in measured]
    engine, sizes = engine_name(config, device), footprint(prepared.info, config, device)
    rows = config.sampler.max_rows if engine == "transformers" else config.sampler.vllm.max_num_seqs
    cache = min(rows, config.rollout.prompts * config.rollout.group_size) * config.longest_response
    memory = {"weights": sizes.weights, "sampler": (engine != "vllm_server") * cache * sizes.cache_per_token}
    memory["sampler"] += sizes.weights * (engine == "vllm")
    if command == "train":
        memory |= {"adapters": sizes.adapters, "activations": sizes.activations}
    assert prepared.trial
    text, score = prepared.trial
    return {
        "status": "dry_run",
        "data": {
            "source": source.source,
            "problems": len(source.problems),
            "fingerprint": prepared.fingerprint,
            "train": len(prepared.train),
            "eval": len(prepared.eval),
            "prompt_column": ".".join(source.columns.prompt),
            "answer_column": ".".join(source.columns.answer or ()) or None,
            "left_out": dict(source.left_out),
            "overlap": prepared.overlap,
            "example": {"prompt": prompter.render(source.problems[0])[0], "answer": source.problems[0].answer},
            "prompt_tokens": {"min": min(lengths), "median": median(lengths), "max": max(lengths), "of": len(lengths)},
        },
        "reward": {"response": text, "reward": score.reward, "correct": score.correct, "parts": score.parts},
        "batch": _batch_sentence(command, config, prepared, sizes.micro_batch_tokens),
        "sampler": engine,
        "device": device.type,
        "memory_gib": {name: round(size / GIB, 2) for name, size in (memory | {"total": sum(memory.values())}).items()},
        "config": nest(resolved_settings(config)),
    }


def _batch_sentence(command: str, config: Config, prepared: Prepared, micro_batch_tokens: int) -> str:
    rollout, steps = config.rollout, config.train.steps
    if command == "eval":
        responses = f"{config.eval.samples} responses of up to {config.eval_max_new_tokens} tokens"
        return f"{len(prepared.eval)} problems x {responses}."
    sampling = (
        f"{rollout.prompts} prompts x {rollout.group_size} = {rollout.prompts * rollout.group_size} responses "
        f"of up to {rollout.max_new_tokens} tokens"
    )
    if command == "rollout":
        return f"{sampling}."
    return (
        f"Each of {steps} steps samples {sampling} and takes {config.updates} updates, in passes of up to "
        f"{micro_batch_tokens} tokens: {steps * rollout.prompts / len(prepared.train):,.2f} epochs without resampling."
    )
