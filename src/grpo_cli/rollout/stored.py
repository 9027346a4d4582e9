"""Episodes as a checkpoint holds them: T-PPO's unfinished ones, and the standing pool's."""

import base64
import itertools
from dataclasses import asdict, replace
from typing import Any

from grpo_cli.records import EnvOutcome, Episode, Score, Turn


def stored_episode(episode: Episode) -> dict[str, Any]:
    """The episode in a form that JSON can hold."""
    stored: dict[str, Any] = {
        "ids": episode.ids,
        "logprobs": [logprob for turn in episode.turns for logprob in turn.logprobs or ()],
        "turns": [[len(turn.ids), turn.version, turn.finish] for turn in episode.turns],
        "messages": episode.messages,
    }
    if env_outcome := episode.env_outcome:
        stored["env_outcome"] = asdict(env_outcome) | {
            "state": env_outcome.state and base64.b64encode(env_outcome.state).decode()
        }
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
        state = outcome["state"] and base64.b64decode(outcome["state"])
        own = {"prompt_ids": tuple(outcome["prompt_ids"]), "state": state}
        episode = replace(episode, env_outcome=EnvOutcome(**outcome | own))
    return replace(episode, score=Score(**stored.get("score", {})))
