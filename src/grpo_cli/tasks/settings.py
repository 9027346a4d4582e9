"""The settings of one task."""

from typing import Annotated

from grpo_cli.data.settings import DataSettings
from grpo_cli.rewards.settings import RewardSettings
from grpo_cli.settings import (
    AS_LIST,
    FUNCTION,
    NonNegativeFloat,
    Section,
)

Tools = Annotated[list[str], AS_LIST] | None


class TaskSettings(Section):
    weight: NonNegativeFloat = 1.0
    """The task's share of the prompts, relative to the other tasks'. At 0 it is only evaluated."""
    data: DataSettings
    reward: RewardSettings
    tools: Annotated[Tools, FUNCTION] = None
    """The task's tools; `[]` for none."""
    env: Annotated[str | None, FUNCTION] = None
    """The task's environment."""

    @property
    def has_turns(self) -> bool:
        """Whether anything answers the policy."""
        return bool(self.tools or self.env)

    @property
    def has_reward(self) -> bool:
        """Whether it may. That the tools' classes have a `get_reward` is only known once they are loaded."""
        return bool(self.reward.fn) or self.has_turns

    @property
    def judges_correctness(self) -> bool:
        return self.has_reward and self.reward.judges_correctness
