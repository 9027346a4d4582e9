"""Chooses which problem to train on next."""

import random
from collections.abc import Iterable
from typing import Any, Protocol

from grpo_cli.records import Group, Problem, TaskName
from grpo_cli.seeds import derive_seed
from grpo_cli.tasks.mix import Mix
from grpo_cli.tasks.task import Task


class Selector(Protocol):
    """Every rank runs its own, on the same groups in the same order."""

    def next(self) -> int:
        """Draws a problem, and returns the id of the group that it will get. Ids count up from 0 over the run."""

    def problem(self, group: int) -> Problem:
        """The problem that was drawn for a group."""

    def observe(self, group: Group) -> None:
        """Learns how a drawn problem went."""

    def state(self) -> dict[str, Any]:
        """What a checkpoint must hold to go on from here, in a form that JSON can hold."""


class Shuffled:
    """Goes through each task's problems in a new random order each epoch, whatever their outcomes."""

    def __init__(self, tasks: Iterable[Task], seed: int, saved: dict[str, Any]) -> None:
        self.tasks, self.seed = {task.name: task for task in tasks}, seed
        self.mix = Mix({name: task.weight for name, task in self.tasks.items()})
        self.position: int = saved.get("position", 0)
        self._orders: dict[TaskName, tuple[int, list[int]]] = {}  # each task's latest epoch, with its order

    def next(self) -> int:
        self.position += 1
        return self.position - 1

    def problem(self, group: int) -> Problem:
        name, draw = self.mix[group]
        problems = self.tasks[name].train
        epoch, place = divmod(draw, len(problems))
        if name not in self._orders or self._orders[name][0] != epoch:
            order = list(range(len(problems)))
            random.Random(derive_seed(self.seed, "order", epoch, *filter(None, [name]))).shuffle(order)
            self._orders[name] = epoch, order
        return problems[self._orders[name][1][place]]

    def observe(self, group: Group) -> None:
        """The order does not depend on outcomes."""

    def state(self) -> dict[str, Any]:
        return {"position": self.position}
