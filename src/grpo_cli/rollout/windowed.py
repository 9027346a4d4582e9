"""T-PPO's batch rule (Fan et al., 2025), which trains on windows of episodes that are still being written."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from grpo_cli.records import Batch, Episode, Group
from grpo_cli.rollout.rules import Prompts, Started
from grpo_cli.rollout.stored import restored_episode, stored_episode
from grpo_cli.rollout.turn_loop import Assignment


class Windowed:
    """A step samples one window in each slot. Paused episodes keep their slots, and new ones take the rest."""

    asks_once = True

    def __init__(self, prompts: Prompts, window: int, saved: dict[str, Any], saved_step: int) -> None:
        self.prompts, self.window = prompts, window
        self.carried = [(each["group"], restored_episode(each, saved_step)) for each in saved.get("carried", [])]
        self.queued: int = saved.get("queued", 0)  # episodes of the latest group that still wait for a slot
        self.latest_group: int = saved.get("position", 0) - 1

    def wanted(self, step: int, started: Started) -> list[Assignment]:
        if started:
            return []
        assignments: list[Assignment] = []

        def assign(group: int, episodes: int, continues: Episode | None = None) -> None:
            whole = self.prompts.assignment(step, group, slot=len(assignments))
            assignments.append(replace(whole, episodes=episodes, continues=continues, window=self.window))

        for group, episode in self.carried:
            assign(group, 1, episode)
        free = self.prompts.per_step * self.prompts.group_size - len(assignments)
        while free:
            if not self.queued:
                self.latest_group, self.queued = self.prompts.selector.next(), self.prompts.group_size
            count = min(free, self.queued)
            assign(self.latest_group, count)
            free, self.queued = free - count, self.queued - count
        return assignments

    def take(self, step: int, groups: Sequence[Group]) -> Batch:
        """Joins the pieces of each group, which were sampled apart."""
        whole = []
        for _, run in itertools.groupby(groups, key=lambda group: group.id):
            pieces = list(run)
            whole.append(replace(pieces[0], episodes=tuple(each for piece in pieces for each in piece.episodes)))
        self.carried = [(group.id, episode) for group in whole for episode in group.episodes if not episode.finished]
        return Batch(tuple(whole), tuple(whole))

    def state(self) -> dict[str, Any]:
        return {
            "carried": [{"group": group} | stored_episode(episode) for group, episode in self.carried],
            "queued": self.queued,
        }
