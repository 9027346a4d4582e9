"""`--dry-run`: the checks, and the plan that would follow."""

from statistics import median
from typing import Any

from grpo_cli.config.compose import resolved_settings
from grpo_cli.config.keys import nest
from grpo_cli.config.schema import Config
from grpo_cli.engines.memory_plan import MemoryPlan
from grpo_cli.jobs.memory import describe, engine_for
from grpo_cli.jobs.preflight import Prepared
from grpo_cli.model.footprint import GIB


def plan(command: str, config: Config, prepared: Prepared, memory: MemoryPlan) -> dict[str, Any]:
    source, prompter, lengths = prepared.sources[0], prepared.prompter, prepared.prompt_lengths.sample
    sizes = {"weights": memory.footprint.weights, "sampler": memory.sampler}
    if command == "train":
        sizes |= {"adapters": memory.footprint.adapters, "activations": memory.activations}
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
        "batch": _batch_sentence(command, config, prepared, memory.micro_batch_tokens),
        "sampler": engine_for(config, memory.card),
        "device": "cuda" if memory.card else "cpu",
        "memory_gib": {name: round(size / GIB, 2) for name, size in (sizes | {"total": memory.peak}).items()},
        "gpu": _on_the_card(memory),
        "config": nest(resolved_settings(config)),
    }


def _on_the_card(memory: MemoryPlan) -> dict[str, Any] | None:
    if memory.card is None:
        return None
    return {
        "card": memory.card.name,
        "free_gib": round(memory.card.free / GIB, 2),
        "fits": memory.fits,
        "sleep": memory.sleeps,
        "rows": memory.rows,
        "cache_gib": round(memory.cache / GIB, 2),
        "micro_batch_tokens": memory.micro_batch_tokens,
        "mean_prompt_tokens": round(memory.workload.mean_prompt, 1),
        "longest_prompt_tokens": memory.workload.longest_prompt,
        "summary": describe(memory),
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
        f"{micro_batch_tokens} tokens or one whole response: "
        f"{steps * rollout.prompts / len(prepared.train):,.2f} epochs without resampling."
    )
