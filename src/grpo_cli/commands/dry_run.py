"""`--dry-run`: the checks, and the plan that would follow."""

from collections import Counter
from statistics import median
from typing import Any

from grpo_cli.commands.preflight import Prepared
from grpo_cli.config.compose import resolved_settings
from grpo_cli.config.keys import nest
from grpo_cli.config.root import Config
from grpo_cli.graders.code.cases import reference_of
from grpo_cli.graders.code.reward import Code
from grpo_cli.memory.footprint import GIB
from grpo_cli.memory.plan import MemoryPlan, describe
from grpo_cli.model import targets
from grpo_cli.records import Problem
from grpo_cli.tasks.loading import LoadedTask
from grpo_cli.tasks.task import MultiTurn


def plan(command: str, config: Config, prepared: Prepared, memory: MemoryPlan) -> dict[str, Any]:
    """What a dry run prints. In a mix, `data` has the totals, and its example and `reward` are the first task's."""
    sizes = {"weights": memory.footprint.weights, "sampler": memory.sampler}
    if command == "train":
        sizes |= {"adapters": memory.footprint.adapters, "activations": memory.activations}
    tasks = {name: _task_plan(each, prepared.overlap[name], command, config) for name, each in prepared.tasks.items()}
    return {
        "status": "dry_run",
        "data": _totals([task["data"] for task in tasks.values()]) | {"fingerprint": prepared.fingerprint},
        "reward": next(iter(tasks.values()))["reward"],
        "episodes": next(iter(tasks.values()))["episodes"],
        **({"tasks": tasks} if config.tasks else {}),
        "batch": _batch_sentence(command, config, prepared, memory.micro_batch_tokens),
        "sampler": memory.engine,
        "adapter": targets.describe(prepared.adapter_shapes, prepared.facts.config),
        "device": "cuda" if memory.card else "cpu",
        "memory_gib": {name: round(size / GIB, 2) for name, size in (sizes | {"total": memory.peak}).items()},
        "gpu": _on_the_card(memory),
        "config": nest(resolved_settings(config)),
    }


def _task_plan(task: LoadedTask, overlap: int | None, command: str, config: Config) -> dict[str, Any]:
    source, lengths, trial = task.sources[0], task.prompt_lengths, task.trial
    first, no_accuracy = source.problems[0], task.scorer.correctness.why_no_accuracy
    is_no_program = trial.score.decided_by == Code.name and not reference_of(first)
    share = task.weight / (sum(each.weight for each in config.mix.values()) or 1)
    draws = config.train.steps * config.rollout.prompts * share
    return {
        "weight": task.weight,
        "share": share,
        "epochs": draws / len(task.train) if command == "train" and task.train else None,
        "data": {
            "source": source.source,
            "problems": len(source.problems),
            "fingerprint": task.fingerprint,
            "train": len(task.train),
            "eval": len(task.eval),
            "prompt_column": source.columns.prompt_name,
            "answer_column": ".".join(source.columns.answer or ()) or None,
            "unread": task.unread,
            "left_out": dict(source.left_out),
            "overlap": overlap or 0,
            "example": {"prompt": task.chat.text(task.as_opened(first)), "answer": first.answer},
            "prompt_tokens": {"min": min(lengths), "median": median(lengths), "max": max(lengths), "of": len(lengths)},
        },
        "reward": {
            "response": trial.response,
            "reward": trial.score.reward,
            "correct": None if no_accuracy or is_no_program else trial.score.correct,
            "parts": trial.score.parts,
            "decided_by": None if no_accuracy else trial.score.decided_by or task.scorer.correctness.order[0],
            "correct_at": task.scorer.correctness.threshold,
            "no_accuracy": no_accuracy,
        },
        "episodes": _episodes(task.multi_turn, first) if task.multi_turn else None,
    }


def _episodes(multi_turn: MultiTurn, problem: Problem) -> dict[str, Any]:
    environment, dialogue = multi_turn.environment, multi_turn.dialogue
    limit = f"of up to {dialogue.observation_tokens} tokens" if dialogue.observation_tokens else "as long as they fit"
    summary = f"up to {multi_turn.max_turns} turns, with observations {limit}"
    if environment.schemas:
        shown_by = "the chat template" if dialogue.chat.toolset.is_native else "grpo"
        summary += f"; the tools {', '.join(environment.schemas)}, described by {shown_by}"
    return {
        "tools": list(environment.schemas.values()),
        "between_turns": [dialogue.example(problem, role) for role in environment.roles],
        "summary": summary,
    }


def _totals(tasks: list[dict[str, Any]]) -> dict[str, Any]:
    counts: dict[str, Any] = {
        name: sum(data[name] for data in tasks) for name in ("problems", "train", "eval", "overlap")
    }
    left_out = sum((Counter(data["left_out"]) for data in tasks), Counter[str]())
    counts["unread"] = list(dict.fromkeys(name for data in tasks for name in data["unread"]))
    return tasks[0] | counts | {"source": ", ".join(data["source"] for data in tasks), "left_out": dict(left_out)}


def _on_the_card(memory: MemoryPlan) -> dict[str, Any] | None:
    if memory.card is None:
        return None
    return {
        "card": memory.card.name,
        "free_gib": round(memory.card.free / GIB, 2),
        "fits": memory.fits,
        "sleep": memory.sleeps,
        "share_base": memory.shares_base,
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
        problems = Counter[tuple[int, int]]()
        for name, task in prepared.tasks.items():
            problems[config.mix[name].eval.samples or 1, config.eval_length_limit(name)] += len(task.eval)
        parts = (f"{count} problems x {own[0]} responses of up to {own[1]} tokens" for own, count in problems.items())
        return f"{', and '.join(parts)}."
    sampling = (
        f"{rollout.prompts} prompts x {rollout.group_size} = {rollout.prompts * rollout.group_size} responses "
        f"of up to {config.max_new_tokens} tokens"
    )
    if command == "rollout":
        return f"{sampling}."
    updates = config.updates * config.train.passes
    stale = (
        f" A standing pool keeps the engine full, at a staleness of {config.rollout.staleness}."
        if config.has_pool
        else ""
    )
    return (
        f"Each of {steps} steps samples {sampling} and takes {updates} updates, in passes of up to "
        f"{micro_batch_tokens} tokens or one whole response: "
        f"{steps * rollout.prompts / sum(len(task.train) for task in prepared.tasks.values()):,.2f} epochs "
        f"without resampling.{stale}"
    )
