"""Advantages that need no critic: from the rewards of an episode's group, or from a teacher."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from grpo_cli.algorithms.advantages import GroupAdvantage, per_reward, rescaling_for_ties
from grpo_cli.algorithms.distillation import teacher_advantages
from grpo_cli.records import Batch, Group, Metrics, TaskName, TokenSequence
from grpo_cli.training.examples import EpisodeKey, Example

RewardWeights = Mapping[TaskName, Mapping[str, float]]  # by each reward's label


@dataclass(frozen=True)
class GroupBaseline:
    """Compares each episode with the others for its prompt, which takes the place of a critic."""

    advantage: GroupAdvantage
    rescale: bool = False
    reward_weights: RewardWeights | None = None  # where each reward has an advantage of its own
    penalty_weight: float = 0.0  # of the length penalty, which is then one more reward

    def assess(self, examples: list[Example], batch: Batch) -> list[Example]:
        """Gives every token its episode's advantage."""
        advantages = self.advantages(batch.kept)
        values = torch.tensor([advantages[each.key] for each in examples], dtype=torch.float64)
        return [
            replace(each, advantages=own.expand(len(each.sequence))) for each, own in zip(examples, values, strict=True)
        ]

    def advantages(self, groups: Iterable[Group]) -> dict[EpisodeKey, float]:
        """Each scored episode's advantage within its group. One without a score is left out of the baseline."""
        groups, scale = [group for group in groups if group.scored], 1.0
        if self.rescale:
            in_tied_groups = sum(len(group.scored) for group in groups if group.tied)
            scale = rescaling_for_ties(sum(len(group.scored) for group in groups), in_tied_groups)
        advantages = {}
        for group in groups:
            places = [place for place, episode in enumerate(group.episodes) if episode.reward is not None]
            for place, value in zip(places, self._within(group).tolist(), strict=True):
                advantages[group.id, place] = scale * value
        return advantages

    def _within(self, group: Group) -> Tensor:
        """The advantages of the group's scored episodes: from their summed rewards, or from each reward by itself."""
        scored = group.scored
        if self.reward_weights is None:
            return self.advantage.of(
                torch.tensor([each.reward for each in scored], dtype=torch.float64), scored, group.problem
            )
        weights = self.reward_weights[group.problem.task]
        parts = [[each.score.parts.get(label) for each in scored] for label in weights]
        parts.append([each.penalty if self.penalty_weight else None for each in scored])
        rewards = torch.from_numpy(np.array(parts, dtype=np.float64))  # in which None is NaN
        return per_reward(self.advantage, rewards, [*weights.values(), self.penalty_weight], scored, group.problem)


@dataclass(frozen=True)
class Teacher:
    """Judges each token that the student has sampled."""

    logprobs: Callable[[list[TokenSequence]], list[Tensor]]  # at each sequence's targets, on every rank

    def assess(self, examples: list[Example]) -> tuple[list[Example], Metrics]:
        """The student's log-probs are those that it sampled with, and cost no pass."""
        if not examples:
            return [], {"teacher/kl": None, "teacher/tokens": 0}
        sequences = [each.sequence for each in examples]
        assessed = [
            replace(each, advantages=teacher_advantages(logprobs, each.sampler_logprobs))
            for each, logprobs in zip(examples, self.logprobs(sequences), strict=True)
        ]
        prompts = sum(len(prompt) for _, prompt in {(each.group, each.prompt_ids) for each in sequences})
        return assessed, {
            "teacher/kl": -float(torch.cat([each.advantages for each in assessed]).mean()),
            "teacher/tokens": prompts + sum(len(each.ids) for each in sequences),
        }
