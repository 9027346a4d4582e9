"""What a batch rule is: it says which groups a step must sample, and makes the batch of them.

Every rank runs the same rule on the same scored groups, so all of them reach the same batch.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from grpo_cli.records import Batch, Group
from grpo_cli.rollout.turn_loop import Assignment
from grpo_cli.seeds import derive_seed
from grpo_cli.tasks.selection import Selector

# A step's groups in the order in which they were asked for. None stands for one that is not yet scored.
Started = Sequence[Group | None]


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
