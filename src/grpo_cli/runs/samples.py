"""The rows in which a run stores its episodes."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from grpo_cli.records import EnvOutcome, Episode, Group, Problem, opens_thinking
from grpo_cli.system import files

LARGEST_CELL = 8192  # characters
_LOGPROB_DECIMALS = 6
PER_TOKEN = "prompt_ids", "completion_ids", "logprobs", "adapter_versions", "loss_mask"


def sample_rows(groups: Iterable[Group], advantages: Mapping[tuple[int, int], float]) -> Iterator[dict[str, Any]]:
    """A row for each finished episode. `advantages` is by the group's id and the episode's place in it."""
    for group in groups:
        problem = _stored_problem(group.problem)
        for place, episode in enumerate(group.episodes):
            if episode.finished:
                yield _row(group, episode, advantages.get((group.id, place))) | problem


def write_samples(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    """A row at a time, since a step's may take hundreds of megabytes."""
    files.write_text(path, map(_line, rows))


def _line(row: dict[str, Any]) -> str:
    """Most of a row is its numbers for each token, which orjson writes ten times as fast."""
    per_token = {name: row[name] for name in PER_TOKEN if name in row}
    rest = files.json_line({name: value for name, value in row.items() if name not in per_token})
    return f"{rest[:-2]}, {orjson.dumps(per_token, option=orjson.OPT_SERIALIZE_NUMPY).decode()[1:]}\n"


def stored_cell(cell: Any) -> Any:
    """The cell, or for a large one its size and its hash. Every response's row would repeat it, and the data has it."""
    text = cell if isinstance(cell, str) else json.dumps(cell, default=str, ensure_ascii=False)
    if len(text) <= LARGEST_CELL:
        return cell
    return {"omitted_characters": len(text), "sha256": hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]}


def is_omitted(cell: Any) -> bool:
    return isinstance(cell, dict) and "omitted_characters" in cell


def _stored_problem(problem: Problem) -> dict[str, Any]:
    answer, columns = stored_cell(problem.answer), {name: stored_cell(cell) for name, cell in problem.columns.items()}
    stored = {"answer": answer, "columns": columns}
    return stored | {"file": problem.file} if any(map(is_omitted, (answer, *columns.values()))) else stored


def _row(group: Group, episode: Episode, advantage: float | None) -> dict[str, Any]:
    problem, score, sampled = group.problem, episode.score, [turn for turn in episode.turns if turn.is_sampled]
    row: dict[str, Any] = {
        "group": group.id,
        "task": problem.task,
        "row": problem.row,
        "prompt": group.problem_of(episode).prompt,
        "completion": episode.text,
        "reward": episode.reward,
        "correct": score.correct,
        "status": score.status,
        "finish": episode.finish,
        "rewards": score.parts,
        "overlong_penalty": episode.penalty,
        "advantage": advantage,
        "extracted": score.extracted,
        "strict": score.strict,
        "lenient": score.lenient,
        "logged": score.logged,
        "error": score.error,
        "adapter_version": sampled[-1].version if sampled else None,
        "prompt_ids": group.prompt_ids_of(episode),
        "completion_ids": np.asarray(episode.ids),
        "logprobs": _logprobs(episode),
    }
    if len({turn.version for turn in sampled}) > 1:
        row["adapter_versions"] = [turn.version for turn in episode.turns for _ in turn.ids]
    if episode.looped:
        row["looped"] = True
    if opens_thinking(problem.prompt, group.rendered_prompt):
        row["thinking_opened"] = True
    return row | _exchange(episode, episode.env_outcome) if episode.env_outcome else row


def _logprobs(episode: Episode) -> np.ndarray:
    """An observation's are NaN, which is written as null."""
    turns = [np.full(len(turn.ids), np.nan) if turn.logprobs is None else turn.logprobs for turn in episode.turns]
    return np.concatenate([(), *turns]).round(_LOGPROB_DECIMALS)


def _exchange(episode: Episode, env_outcome: EnvOutcome) -> dict[str, Any]:
    """What an episode with tools or an environment adds: its messages, and which of its tokens the policy sampled."""
    return {
        "messages": episode.exchange,
        "turns": episode.replies,
        "loss_mask": [int(turn.is_sampled) for turn in episode.turns for _ in turn.ids],
        "tool_calls": env_outcome.calls,
        "tool_errors": env_outcome.failed_calls,
    }
