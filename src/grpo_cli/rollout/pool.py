"""The standing pool: the groups that are begun and not yet trained on, and what is decided about them.

A step takes groups that are ready, and the others go on under the next adapter. Two invariants hold:

- Every group is trained on, whole. Dropping the slow ones would be a hidden length penalty.
- No token is trained on more than `staleness` steps after the step that its policy was made for. So each group has a
  step by which it is due, and none is begun that the batches up to that step would have no place for (AReaL's rule;
  Fu et al., 2025).

Every rank holds the same pool, and takes the same decisions. Nothing here waits or samples.
"""

import bisect
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from grpo_cli.records import Batch, Episode, Group
from grpo_cli.rollout.episode import Assignment
from grpo_cli.rollout.rules import InRounds
from grpo_cli.rollout.stored import restored_episode, stored_episode


@dataclass(frozen=True)
class Entry:
    assignment: Assignment  # with its episodes as of the last halt
    due: int  # the last step that may train on it
    scored: Group | None = None

    @property
    def episodes(self) -> tuple[Episode, ...]:
        return self.scored.episodes if self.scored else self.assignment.halted


class Pool:
    def __init__(self, rule: InRounds, staleness: int, step: int) -> None:
        """`step` is the one whose batch comes next."""
        self.rule, self.staleness, self.step = rule, staleness, step
        self.size = rule.prompts.per_step
        self.entries: dict[int, Entry] = {}  # by group id, which is also the order in which they are due
        self.usual_fill = 1.0  # of a group, in recent batches

    @property
    def unscored(self) -> list[Assignment]:
        return [entry.assignment for entry in self.entries.values() if not entry.scored]

    @property
    def tokens(self) -> int:
        """Those that are sampled and not yet trained on, as of the last halt."""
        return sum(episode.length for entry in self.entries.values() for episode in entry.episodes)

    def admit(self, version: int) -> Assignment | None:
        """Begins a group under this version of the policy, unless the batches until it is due are spoken for.

        How many of the running groups will be useful is chance, so they count for one standard deviation more.
        """
        due = version + 1 + self.staleness
        batches = due - self.step + 1 if self.rule.knows_its_size else 1
        scored, running, each = self._scored(), len(self.unscored), self._expected_fill()
        spread = math.sqrt(running * each * max(1 - each, 0))
        if self.rule.fill(scored) + running * each + spread >= batches * self.size:
            return None
        assignment = self._assignment(self.rule.prompts.selector.next())
        self.entries[assignment.group] = Entry(assignment, due)
        return assignment

    def _assignment(self, group: int) -> Assignment:
        """Its seed is the one that it has without a pool, where every step takes one round."""
        return self.rule.prompts.assignment(group // self.size + 1, group)

    def note_halted(self, groups: Iterable[Group]) -> None:
        for group in groups:
            entry = self.entries[group.id]
            self.entries[group.id] = replace(entry, assignment=replace(entry.assignment, halted=group.episodes))

    def note_scored(self, groups: Iterable[Group]) -> None:
        for group in groups:
            self.entries[group.id] = replace(self.entries[group.id], scored=group)

    def may_have_a_batch(self, being_scored: int) -> bool:
        """Whether the scores of so many groups are likely to fill the batch."""
        return self.rule.fill(self._scored()) + being_scored * self._expected_fill() >= self.size

    def take(self) -> Batch | None:
        """The next step's batch: the oldest scored groups that fill it, with all that are due. None if it must wait."""
        scored = self._scored()
        enough = bisect.bisect_left(range(len(scored) + 1), True, key=lambda n: self.rule.fill(scored[:n]) >= self.size)
        if enough > len(scored):
            return None
        chosen = scored[: max(enough, sum(self.entries[group.id].due <= self.step for group in scored))]
        if not self._others_can_wait(self.entries[chosen[-1].id].due):
            return None
        for group in chosen:
            del self.entries[group.id]
        batch = self.rule.pooled_batch(self.step, chosen)
        self.usual_fill = (self.usual_fill + self.rule.fill(chosen) / len(chosen)) / 2
        self.step += 1
        return batch

    def _others_can_wait(self, latest_due: int) -> bool:
        """Whether the running groups that a batch would pass over fit into the batches before they are due."""
        dues, each = [entry.due for entry in self.entries.values() if not entry.scored], self._expected_fill()
        passed_over = {due for due in dues if due < latest_due or due <= self.step}
        return all(bisect.bisect_right(dues, due) * each <= (due - self.step) * self.size for due in passed_over)

    def _scored(self) -> list[Group]:
        return [entry.scored for entry in self.entries.values() if entry.scored]

    def _expected_fill(self) -> float:
        """Of a group that has no score yet: from those that have one, and from a batch's weight of earlier ones."""
        scored = self._scored()
        return (self.rule.fill(scored) + self.usual_fill * self.size) / (len(scored) + self.size)

    def state(self) -> dict[str, Any]:
        """What a checkpoint must hold, in a form that JSON can hold."""
        groups = [
            {"group": group, "due": entry.due, "scored": bool(entry.scored)}
            | {"episodes": [stored_episode(episode) for episode in entry.episodes]}
            for group, entry in self.entries.items()
        ]
        return {"usual_fill": self.usual_fill, "groups": groups}

    def restore(self, state: dict[str, Any], as_group: Callable[[Assignment], Group]) -> None:
        """`as_group` puts a halted assignment's episodes behind their prompt."""
        self.usual_fill = state["usual_fill"]
        for stored in state["groups"]:
            episodes = tuple(map(restored_episode, stored["episodes"]))
            assignment = replace(self._assignment(stored["group"]), halted=episodes)
            scored = as_group(assignment) if stored["scored"] else None
            if any(episode.score.is_ungraded or episode.has_failed for episode in episodes):  # the outage may be over
                assignment, scored = assignment.regrading(episodes), None
            self.entries[assignment.group] = Entry(assignment, stored["due"], scored)
