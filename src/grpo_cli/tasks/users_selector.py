"""Lets a user's class choose the problems. Each task has an instance, and the weights still choose the task."""

import json
import operator
import random
from collections.abc import Iterable
from typing import Any

from grpo_cli.errors import UsageError
from grpo_cli.records import Episode, Group, Problem, Score, TaskName
from grpo_cli.seeds import derive_seed
from grpo_cli.system.plugin_settings import Plugin
from grpo_cli.system.plugins import call_users, load_function
from grpo_cli.tasks.selection import Selector
from grpo_cli.tasks.task import Task


class UsersSelector(Selector):
    """Every rank shows its instances the same groups in the same order, and gives them the same random numbers."""

    def __init__(
        self, tasks: Iterable[Task], seed: int, saved: dict[str, Any], plugin: Plugin, group_size: int
    ) -> None:
        super().__init__(tasks, seed, saved)
        self.target, self.group_size, kind = plugin.target, group_size, load_function(plugin.target)
        self.instances = {
            name: call_users(self.target, kind, [each.as_row for each in task.train], **plugin.settings)
            for name, task in self.tasks.items()
            if task.train
        }
        for name, instance in self.instances.items():
            self._check_methods(instance)
            if (name or "") in saved.get("selectors", {}):
                self._call(name, "load_state_dict", saved["selectors"][name or ""])
        # For each group that has unfinished episodes: its problem's index, and how many they are.
        self.open = {group: (index, left) for group, index, left in saved.get("chosen", [])}

    def _check_methods(self, instance: Any) -> None:
        has_state = any(hasattr(instance, name) for name in ("observe", "state_dict", "load_state_dict"))
        for name in ("choose", "state_dict", "load_state_dict") if has_state else ("choose",):
            if not hasattr(instance, name):
                raise UsageError(
                    f"{self.target} has no method {name}. A selector needs choose(rng). One that remembers anything, "
                    "as with observe(index, rewards, correct), needs state_dict() and load_state_dict(state) to resume."
                )

    def _call(self, task: TaskName, method: str, *arguments: Any) -> Any:
        function = getattr(self.instances[task], method, lambda *_: None)
        return call_users(f"{self.target}.{method}", function, *arguments)

    def next(self) -> int:
        group = super().next()
        task, _ = self.draw_of(group)
        index = self._call(task, "choose", random.Random(derive_seed(self.seed, "choose", group)))
        count = len(self.tasks[task].train)
        if not hasattr(index, "__index__") or not 0 <= index < count:
            raise UsageError(f"{self.target}.choose must return an index from 0 to {count - 1}, not {index!r}.")
        self.open[group] = operator.index(index), self.group_size
        return group

    def problem(self, group: int) -> Problem:
        return self.tasks[self.draw_of(group)[0]].train[self.open[group][0]]

    def observe(self, groups: Iterable[Group]) -> None:
        for group in groups:
            index, left = self.open.pop(group.id)
            if left := left - sum(each.finished for each in group.episodes):  # as under T-PPO
                self.open[group.id] = index, left
            if scores := [each.score for each in group.scored]:
                rewards, correct = [each.reward for each in scores], [each.correct for each in scores]
                self._call(group.problem.task, "observe", index, rewards, correct)

    def state(self) -> dict[str, Any]:
        states = {name or "": self._stored(self._call(name, "state_dict")) for name in self.instances}
        return super().state() | {"selectors": states, "chosen": [[group, *own] for group, own in self.open.items()]}

    def _stored(self, state: Any) -> Any:
        """A copy, as a resume will read it. JSON makes text of a number as a key, which would then never be found."""
        try:
            if (copy := json.loads(json.dumps(state, allow_nan=False))) == state:
                return copy
        except (TypeError, ValueError):
            pass
        raise UsageError(
            f"{self.target}.state_dict must return what JSON gives back unchanged: lists, finite numbers, and dicts "
            "whose keys are text."
        )

    def try_out(self, has_verdicts: dict[TaskName, bool]) -> None:
        """Calls each method, so that a fault shows before the model loads. The selector is spoilt by it."""
        group, rewards = self.next(), [float(place % 2) for place in range(self.group_size)]
        is_judged = has_verdicts[self.draw_of(group)[0]]
        episodes = (Episode(finish="stop", score=Score(each, bool(each) if is_judged else None)) for each in rewards)
        self.observe([Group(group, self.problem(group), (), tuple(episodes))])
        for name in self.instances:
            self._call(name, "load_state_dict", self._stored(self._call(name, "state_dict")))
        self.next()
