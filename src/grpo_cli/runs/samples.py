"""The rows in which a run stores its episodes."""

from collections.abc import Iterable, Mapping
from typing import Any

from grpo_cli.records import Episode, Group, opens_thinking


def sample_rows(groups: Iterable[Group], advantages: Mapping[tuple[int, int], float]) -> list[dict[str, Any]]:
    """A row for each finished episode. `advantages` is by the group's id and the episode's place in it."""
    return [
        _row(group, episode, advantages.get((group.id, place)))
        for group in groups
        for place, episode in enumerate(group.episodes)
        if episode.finished
    ]


def _row(group: Group, episode: Episode, advantage: float | None) -> dict[str, Any]:
    problem, score, sampled = group.problem, episode.score, [turn for turn in episode.turns if turn.is_sampled]
    row = {
        "group": group.id,
        "task": problem.task,
        "row": problem.row,
        "prompt": problem.prompt,
        "completion": episode.text,
        "answer": problem.answer,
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
        "adapter_version": sampled[-1].version,
        "columns": problem.columns,
        "prompt_ids": group.prompt_ids,
        "completion_ids": episode.ids,
        "logprobs": [logprob for turn in episode.turns for logprob in turn.logprobs or [None] * len(turn.ids)],
    }
    if opens_thinking(problem.prompt, group.rendered_prompt):
        row["thinking_opened"] = True
    return row | _exchange(episode) if episode.messages else row


def _exchange(episode: Episode) -> dict[str, Any]:
    """What an episode with several turns adds: its messages, and which of its tokens the policy sampled."""
    messages = [*episode.messages, {"role": "assistant", "content": episode.text}]
    return {
        "messages": messages,
        "turns": sum(message["role"] == "assistant" for message in messages),
        "loss_mask": [int(turn.is_sampled) for turn in episode.turns for _ in turn.ids],
    }
