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
    if play := episode.play:
        stored["play"] = asdict(play) | {"state": play.state and base64.b64encode(play.state).decode()}
    if episode.finished:
        stored["end"] = {name: getattr(episode, name) for name in ("finish", "text", "penalty", "looped")}
        stored["score"] = asdict(episode.score)
    return stored


def restored_episode(stored: dict[str, Any], step: int) -> Episode:
    """A checkpoint without `turns` has only sampled tokens, which become one turn of the step that saved them."""
    ids, logprobs, turns = iter(stored["ids"]), iter(stored["logprobs"]), []
    for length, version, finish in stored.get("turns", [[len(stored["ids"]), step - 1, "length"]]):
        sampled = None if version is None else tuple(itertools.islice(logprobs, length))
        turns.append(Turn(tuple(itertools.islice(ids, length)), sampled, version, finish))
    episode = Episode(tuple(turns), messages=stored.get("messages", []), **stored.get("end", {}))
    if play := stored.get("play"):
        own = {"prompt_ids": tuple(play["prompt_ids"]), "state": play["state"] and base64.b64decode(play["state"])}
        episode = replace(episode, play=EnvOutcome(**play | own))
    return replace(episode, score=Score(**stored.get("score", {})))
