"""Episodes as a checkpoint holds them: T-PPO's unfinished ones, and the standing pool's. It is all plain JSON."""

import itertools
from dataclasses import asdict, replace
from typing import Any

from grpo_cli.records import EnvOutcome, Episode, Score, Turn


def stored_episode(episode: Episode) -> dict[str, Any]:
    """The episode in a form that `files.json_line` can write."""
    stored: dict[str, Any] = {
        "ids": episode.ids,
        "logprobs": episode.logprobs,
        "turns": [[len(turn.ids), turn.version, turn.finish] for turn in episode.turns],
        "messages": episode.messages,
    }
    if env_outcome := episode.env_outcome:
        stored["env_outcome"] = asdict(replace(env_outcome, ticket=None, snapshot=None))
    if episode.finished:
        stored["end"] = {name: getattr(episode, name) for name in ("finish", "text", "penalty", "looped")}
        stored["score"] = asdict(episode.score)
    return stored


def restored_episode(stored: dict[str, Any]) -> Episode:
    ids, logprobs, turns = iter(stored["ids"]), iter(stored["logprobs"]), []
    for length, version, finish in stored["turns"]:
        sampled = None if version is None else tuple(itertools.islice(logprobs, length))
        turns.append(Turn(tuple(itertools.islice(ids, length)), sampled, version, finish))
    episode = Episode(tuple(turns), messages=stored["messages"], **stored.get("end", {}))
    if outcome := stored.get("env_outcome"):
        episode = replace(episode, env_outcome=EnvOutcome(**outcome | {"prompt_ids": tuple(outcome["prompt_ids"])}))
    return replace(episode, score=Score(**stored.get("score", {})))
