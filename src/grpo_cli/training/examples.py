"""The records that a batch becomes on its way to the optimiser. Every tensor is [targets], on the CPU."""

from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from grpo_cli.records import Episode, Group, Metrics, TokenSequence

EpisodeKey = tuple[int, int]  # its group's id, and its place in that group


@dataclass(frozen=True)
class Example:
    """An episode in the policy's loss. Its targets are the sampled tokens that no earlier step has trained on."""

    key: EpisodeKey
    episode: Episode
    sequence: TokenSequence
    sampler_logprobs: Tensor
    advantages: Tensor = field(default_factory=torch.Tensor)
    weight: float = 0.0  # of each of its tokens, from the reduction
    nll_weight: float = 0.0
    old_logprobs: Tensor | None = None  # None where the update's own pass gives them
    reference_logprobs: Tensor | None = None
    stale_targets: int = 0  # the first so many were sampled by an earlier policy than the one that trains on them

    @classmethod
    def of(cls, group: Group, place: int, version: int, backlog: int = 0) -> "Example":
        """`backlog` is how many tokens of an episode's earlier windows are still to be trained on."""
        episode = group.episodes[place]
        count = min(sum(len(turn.ids) for turn in episode.fresh_turns) + backlog, episode.length)
        targets = episode.sampled_places[-count:]
        sequence = TokenSequence.of(group.id, group.prompt_ids_of(episode), episode.ids, targets)
        logprobs = torch.from_numpy(np.asarray(episode.logprobs)[-count:])
        current = sum(len(turn.ids) for turn in episode.fresh_turns if turn.version == version)
        return cls((group.id, place), episode, sequence, logprobs, stale_targets=count - current)

    @property
    def has_fresh_targets(self) -> bool:
        return self.stale_targets < len(self.sequence)

    def cut_to(self, count: int) -> "Example":
        """The example with only its first targets."""
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        tensors: dict[str, Any] = {name: value[:count] for name, value in values.items() if isinstance(value, Tensor)}
        whole = self.sequence
        return replace(
            self, sequence=TokenSequence.of(whole.group, whole.prompt_ids, whole.ids, whole.targets[:count]), **tensors
        )


@dataclass(frozen=True)
class ValueExample:
    """A finished episode in the critic's loss. Its targets are all of its sampled tokens."""

    sequence: TokenSequence
    old_values: Tensor
    value_targets: Tensor
    returns: Tensor


@dataclass(frozen=True)
class Updates:
    """A step's updates, with all that they need fixed before the first of them is taken."""

    policy: list[list[Example]]
    critic: list[list[ValueExample]]
    probe: Example | None  # on which to compare the sampler with the trainer, if no trained token is fresh
    advantages: dict[EpisodeKey, float]  # each episode's mean, for the saved samples
    metrics: Metrics
    backlog: int = 0  # the tokens of each unfinished episode that are left for a later step
