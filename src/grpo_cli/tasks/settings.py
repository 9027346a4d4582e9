"""The settings of one task."""

from typing import Annotated

from grpo_cli.data.settings import DataSettings
from grpo_cli.environments.protocol import BUILT_IN_ENVS
from grpo_cli.errors import naming_task
from grpo_cli.rewards.correctness import Correctness
from grpo_cli.rewards.settings import RewardSettings
from grpo_cli.settings import (
    AS_LIST,
    FUNCTION,
    NonNegativeFloat,
    PositiveInt,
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
    max_new_tokens: PositiveInt | None = None
    """The task's own length limit. Null uses `rollout.max_new_tokens`."""

    @property
    def has_turns(self) -> bool:
        """Whether anything answers the policy."""
        return bool(self.tools or self.env)

    @property
    def has_reward(self) -> bool:
        """Whether it may. That the tools' classes have a `get_reward` is only known once they are loaded."""
        return bool(self.reward.fn) or self.has_turns

    def correctness(self, name: str | None = None) -> Correctness:
        """Which reward decides, as far as the settings show. The calculator is there only to answer."""
        with naming_task(name):
            return Correctness.of(self.reward, bool(self.tools or (self.env and self.env not in BUILT_IN_ENVS)), name)
