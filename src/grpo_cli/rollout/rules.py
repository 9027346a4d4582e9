"""Batch rules: each says which groups a step must sample, and makes the batch of them. `algo.collector` names one.

Every rank runs the same rule on the same scored groups, so all of them reach the same batch.
"""

import itertools
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from grpo_cli.algorithms.loss import Overlong
from grpo_cli.records import Batch, Episode, Group
from grpo_cli.rewards.diagnosis import doubt_about_correctness, outcome_shares
from grpo_cli.rollout.episode import Assignment
from grpo_cli.rollout.settings import Budget, Rounds
from grpo_cli.rollout.stored import restored_episode, stored_episode
from grpo_cli.seeds import derive_seed
from grpo_cli.tasks.selection import Selector

log = logging.getLogger(__name__)
# A step's groups in the order in which they were asked for. None stands for one that is not yet scored.
Started = Sequence[Group | None]
MAX_ROUND = 4  # times rollout.prompts


class BatchRule(Protocol):
    asks_once: bool  # whether it names all its work at the start, whatever the results

    def wanted(self, step: int, started: Started) -> list[Assignment]:
        """Further work that the batch is certain to need, however the running groups end.

        So the batch never depends on which groups finish first, which would favour short answers.
        """

    def take(self, step: int, groups: Sequence[Group]) -> Batch:
        """The batch, once all groups are scored and no more are wanted."""

    def state(self) -> dict[str, Any]:
        """What it carries from step to step, in a form that JSON can hold."""


@dataclass(frozen=True)
class Prompts:
    """Where a rule gets its problems, and how many a step has."""

    selector: Selector
    seed: int
    per_step: int
    group_size: int

    def assignment(self, step: int, group: int, slot: int = 0) -> Assignment:
        """A whole group. Its id differs between rounds and between epochs, and so does its seed."""
        seed, env_seed = derive_seed(self.seed, step, group, slot), derive_seed(self.seed, "world", group)
        return Assignment(group, self.selector.problem(group), self.group_size, seed, env_seed=env_seed)


class InRounds(ABC):
    """Each round's size follows from the results of the rounds before it.

    Rounds need not wait for each other. Taking the groups that still run to end as well as they can gives the least
    size that the next round can have, and that much of it starts at once.
    """

    asks_once = False

    def __init__(self, prompts: Prompts) -> None:
        self.prompts = prompts

    @abstractmethod
    def next_round(self, rounds: list[Started]) -> int:
        """The number of groups in the round after these, or 0 for none. A running group counts as the best there is."""

    @abstractmethod
    def batch_of(self, step: int, rounds: list[Sequence[Group]]) -> Batch:
        """Chooses the groups to train on."""

    @abstractmethod
    def fill(self, groups: Sequence[Group]) -> float:
        """How far these groups go toward a batch from a standing pool, which is full at `rollout.prompts`."""

    @abstractmethod
    def pooled_batch(self, step: int, groups: Sequence[Group]) -> Batch:
        """The batch of groups that a standing pool has chosen. It leaves out none that has something to teach."""

    @property
    def knows_its_size(self) -> bool:
        """Whether a pool may sample beyond the first batch yet."""
        return True

    def wanted(self, step: int, started: Started) -> list[Assignment]:
        rounds: list[Started] = []
        needed = 0
        while size := self.next_round(rounds):
            needed += size
            if any(group is None for one in rounds for group in one):
                break  # this size is only the least, so nothing is known of the round after it
            known = started[needed - size : needed]
            rounds.append([*known, *[None] * (size - len(known))])
        return [self.prompts.assignment(step, self.prompts.selector.next()) for _ in range(needed - len(started))]

    def take(self, step: int, groups: Sequence[Group]) -> Batch:
        rounds: list[Sequence[Group]] = []
        while size := self.next_round([*rounds]):
            start = sum(map(len, rounds))
            rounds.append(groups[start : start + size])
        return self.batch_of(step, rounds)

    def state(self) -> dict[str, Any]:
        return {}


class Plain(InRounds):
    """One round, all of which is trained on."""

    asks_once = True

    def next_round(self, rounds: list[Started]) -> int:
        return 0 if rounds else self.prompts.per_step

    def batch_of(self, step: int, rounds: list[Sequence[Group]]) -> Batch:
        return Batch(_joined(rounds), _joined(rounds))

    def fill(self, groups: Sequence[Group]) -> float:
        return len(groups)

    def pooled_batch(self, step: int, groups: Sequence[Group]) -> Batch:
        return self.batch_of(step, [groups])


class Dynamic(InRounds):
    """DAPO's dynamic sampling (Yu et al., 2025): keeps only groups with both right and wrong episodes."""

    def __init__(self, prompts: Prompts, settings: Rounds, saved: dict[str, Any]) -> None:
        super().__init__(prompts)
        self.settings = settings
        self.useful_share: float | None = saved.get("useful_share")

    def next_round(self, rounds: list[Started]) -> int:
        """Enough to expect the missing groups, and one standard deviation more."""
        missing, share = self.prompts.per_step - sum(map(_count_mixed, rounds)), self._share_after(rounds)
        if missing <= 0 or len(rounds) == self.settings.max:
            return 0
        if not self.settings.adaptive or share is None:
            return self.prompts.per_step
        enough = (missing + math.sqrt(missing * (1 - share))) / max(share, 1e-3)
        return min(math.ceil(enough), MAX_ROUND * self.prompts.per_step)

    def _share_after(self, rounds: Sequence[Started]) -> float | None:
        """A moving estimate of the share of mixed groups. A small round says little, so it moves it little."""
        estimate = self.useful_share
        for groups in rounds:
            share, trust = _count_mixed(groups) / len(groups), len(groups) / (len(groups) + 2 * self.prompts.per_step)
            estimate = share if estimate is None else estimate + trust * (share - estimate)
        return estimate

    def batch_of(self, step: int, rounds: list[Sequence[Group]]) -> Batch:
        self.useful_share, sampled = self._share_after(rounds), _joined(rounds)
        return self._explained(step, Batch(sampled, self._useful(sampled)[: self.prompts.per_step], len(rounds)))

    def _useful(self, groups: Sequence[Group]) -> tuple[Group, ...]:
        """The mixed groups. If those are too few, also others whose rewards vary, as by partial credit."""
        spare = [group.id for group in groups if group.outcome != "mixed" and group.rewards_vary]
        added = spare[: max(self.prompts.per_step - _count_mixed(groups), 0)]
        return tuple(group for group in groups if group.outcome == "mixed" or group.id in added)

    def fill(self, groups: Sequence[Group]) -> float:
        """The mixed groups. It is full too with as many groups as the most rounds could have."""
        largest_round = MAX_ROUND if self.settings.adaptive else 1
        return max(_count_mixed(groups), len(groups) / (self.settings.max * largest_round))

    def pooled_batch(self, step: int, groups: Sequence[Group]) -> Batch:
        return self._explained(step, Batch(tuple(groups), self._useful(groups)))

    def _explained(self, step: int, batch: Batch) -> Batch:
        if len(batch.kept) < self.prompts.per_step:
            mixed = f"only {len(batch.kept)} of the {self.prompts.per_step} that it needs have rewards that vary"
            _explain_shortfall(step, mixed, batch)
        return batch

    def state(self) -> dict[str, Any]:
        return {"useful_share": self.useful_share}


class Refill(InRounds):
    """GPG's rule (Chu et al., 2025): while too few groups are useful, useful new ones replace tied ones."""

    def __init__(self, prompts: Prompts, settings: Rounds) -> None:
        super().__init__(prompts)
        self.settings = settings

    def next_round(self, rounds: list[Started]) -> int:
        is_done = bool(rounds) and (self._has_enough(rounds) or len(rounds) == self.settings.max)
        return 0 if is_done else self.prompts.per_step

    def _has_enough(self, rounds: Sequence[Started]) -> bool:
        useful = sum(group is None or not group.tied for groups in rounds for group in groups)
        return useful >= self.settings.min_useful * self.prompts.per_step

    def batch_of(self, step: int, rounds: list[Sequence[Group]]) -> Batch:
        replacements = (group for group in _joined(rounds[1:]) if not group.tied)
        kept = tuple(next(replacements, group) if group.tied else group for group in rounds[0])
        return self._explained(step, Batch(_joined(rounds), kept, len(rounds)))

    def fill(self, groups: Sequence[Group]) -> float:
        """The groups, but no more of them than their useful ones make up for."""
        useful, least = sum(not group.tied for group in groups), self.settings.min_useful
        return max(min(len(groups), useful / least if least else math.inf), len(groups) / self.settings.max)

    def pooled_batch(self, step: int, groups: Sequence[Group]) -> Batch:
        tied = [group.id for group in groups if group.tied]
        left_out = set(tied[::-1][: max(len(groups) - self.prompts.per_step, 0)])
        return self._explained(step, Batch(tuple(groups), tuple(each for each in groups if each.id not in left_out)))

    def _explained(self, step: int, batch: Batch) -> Batch:
        if not self._has_enough([batch.sampled]):
            _explain_shortfall(step, "fewer are useful than algo.rounds.min_useful asks", batch)
        return batch


class TokenBudget(InRounds):
    """C3PO's rule (Ling Team, 2025): samples until there are enough tokens to fill every update's budget."""

    def __init__(
        self,
        prompts: Prompts,
        settings: Budget,
        max_rounds: int,
        updates: int,
        overlong: Overlong,
        saved: dict[str, Any],
    ) -> None:
        super().__init__(prompts)
        self.share, self.max_rounds, self.updates, self.overlong = settings.share, max_rounds, updates, overlong
        self.budget: int | None = saved.get("token_budget") or settings.tokens

    def next_round(self, rounds: list[Started]) -> int:
        if rounds and (len(rounds) == self.max_rounds or self._tokens(rounds) >= self._budget(rounds) * self.updates):
            return 0
        return self.prompts.per_step

    def _tokens(self, rounds: Sequence[Started]) -> float:
        """The tokens to train on. A group that still runs might bring all that are missing."""
        return sum(
            math.inf
            if group is None
            else sum(each.length for each in group.episodes if self.overlong.is_trainable(each))
            for groups in rounds
            for group in groups
        )

    def _budget(self, rounds: Sequence[Started]) -> int:
        """The tokens of one update. Unless it is set, the run's first round fixes it."""
        sampled = sum(episode.length for group in rounds[0] if group for episode in group.episodes)
        return self.budget or max(int(self.share * sampled / self.updates), 1)

    def batch_of(self, step: int, rounds: list[Sequence[Group]]) -> Batch:
        self.budget = self._budget(rounds)
        if (tokens := self._tokens(rounds)) < (needed := self.budget * self.updates):
            advice = "Raise algo.rounds.max or rollout.prompts."
            log.warning("Step %d has %d of the %d tokens that its budgets need. %s", step, tokens, needed, advice)
        return Batch(_joined(rounds), _joined(rounds), len(rounds), self.budget)

    @property
    def knows_its_size(self) -> bool:
        return self.budget is not None

    def fill(self, groups: Sequence[Group]) -> float:
        """By their share of the tokens that the updates need."""
        if self.budget is None:
            return len(groups)
        share = self._tokens([groups]) / (self.budget * self.updates)
        return max(share * self.prompts.per_step, len(groups) / self.max_rounds)

    def pooled_batch(self, step: int, groups: Sequence[Group]) -> Batch:
        return self.batch_of(step, [groups])

    def state(self) -> dict[str, Any]:
        return {"token_budget": self.budget}


def _joined(rounds: list[Sequence[Group]]) -> tuple[Group, ...]:
    return tuple(group for groups in rounds for group in groups)


def _count_mixed(groups: Started) -> int:
    return sum(group is None or group.outcome == "mixed" for group in groups)


def _explain_shortfall(step: int, shortfall: str, batch: Batch) -> None:
    shares = outcome_shares(batch.sampled)
    log.warning(
        f"Step {step} has sampled {len(batch.sampled)} groups, which is all that algo.rounds.max allows, and "
        f"{shortfall}. It trains on what there is. "
        f"Groups: {shares['all_wrong']:.0%} all wrong, {shares['all_right']:.0%} all right. "
        f"Responses: {shares['cut_off']:.0%} cut off. {doubt_about_correctness(batch.sampled) or ''}"
    )


class Windowed:
    """T-PPO's rule (Fan et al., 2025), which trains on windows of episodes that are still being written.

    A step samples one window in each slot. Paused episodes keep their slots, and new ones take the rest.
    """

    asks_once = True

    def __init__(self, prompts: Prompts, window: int, saved: dict[str, Any]) -> None:
        self.prompts, self.window = prompts, window
        self.carried = [(each["group"], restored_episode(each)) for each in saved.get("carried", [])]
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
