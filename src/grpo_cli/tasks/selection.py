"""Chooses which problem to train on next."""

import heapq
import itertools
import random
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, TypedDict

from grpo_cli.records import Group, Problem, TaskName
from grpo_cli.seeds import derive_seed
from grpo_cli.tasks.task import Task


class Origin(TypedDict):
    """Where a mix begins. A fork with other weights or data begins a new one."""

    position: int
    draws: dict[str, int]  # that each task has had before
    names: dict[str, TaskName]  # that renamed tasks had at first, by which they are still shuffled


_START = Origin(position=0, draws={}, names={})


class Mix:
    """An endless order of tasks, with no randomness: every run of it is as close to the weights as it can be.

    A task of weight w has its draws at the times 0.5 / w, 1.5 / w, 2.5 / w and so on, and the order is that of time.
    So a step's shares carry no sampling noise, and a position is all the state that there is.
    """

    def __init__(self, weights: dict[TaskName, float]) -> None:
        self._upcoming = heapq.merge(*(_draws(task, weight) for task, weight in weights.items() if weight > 0))
        self._order: list[tuple[TaskName, int]] = []

    def __getitem__(self, position: int) -> tuple[TaskName, int]:
        """The task at this position, and how many of its draws came before."""
        while len(self._order) <= position:
            self._order.append(next(self._upcoming)[1:])
        return self._order[position]


class Selector:
    """Goes through each task's problems once an epoch, in a new random order or the file's, whatever their outcomes.

    Every rank runs its own.
    """

    def __init__(self, tasks: Iterable[Task], seed: int, saved: dict[str, Any]) -> None:
        self.tasks, self.seed = {task.name: task for task in tasks}, seed
        self.mix = Mix({name: task.weight for name, task in self.tasks.items()})
        self.position: int = saved.get("position", 0)
        self.origin: Origin = saved.get("origin", _START)
        self._orders: dict[TaskName, tuple[int, list[int]]] = {}  # each task's latest epoch, with its order

    def next(self) -> int:
        """Draws a problem, and returns the id of the group that it will get. Ids count up from 0 over the run."""
        self.position += 1
        return self.position - 1

    def draw_of(self, group: int) -> tuple[TaskName, int]:
        """The group's task, and how many of that task's draws came before."""
        name, draw = self.mix[group - self.origin["position"]]
        return name, self.origin["draws"].get(name or "", 0) + draw

    def problem(self, group: int) -> Problem:
        name, draw = self.draw_of(group)
        problems = self.tasks[name].train
        epoch, place = divmod(draw, len(problems))
        if not self.tasks[name].is_shuffled:
            return problems[place]
        if name not in self._orders or self._orders[name][0] != epoch:
            order = list(range(len(problems)))
            first_name = self.origin["names"].get(name or "", name)
            random.Random(derive_seed(self.seed, "order", epoch, *filter(None, [first_name]))).shuffle(order)
            self._orders[name] = epoch, order
        return problems[self._orders[name][1][place]]

    def observe(self, groups: Iterable[Group]) -> None:
        """Is shown each step's scored groups, for a selector that goes by them."""

    def state(self) -> dict[str, Any]:
        return {"position": self.position} | ({"origin": self.origin} if self.origin != _START else {})


def origin_after(saved: dict[str, Any], weights: dict[TaskName, float]) -> Origin:
    """Where a selector with this state stands, for one that goes on under other weights."""
    origin, mix = saved.get("origin", _START), Mix(weights)
    drawn = Counter(mix[place][0] or "" for place in range(saved["position"] - origin["position"]))
    return Origin(position=saved["position"], draws=dict(drawn + Counter(origin["draws"])), names=dict(origin["names"]))


def _draws(task: TaskName, weight: float) -> Iterator[tuple[float, TaskName, int]]:
    return (((draw + 0.5) / weight, task, draw) for draw in itertools.count())
