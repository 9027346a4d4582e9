"""The settings of one task."""

from dataclasses import field
from typing import Annotated

from annotated_types import Interval

from grpo_cli.data.settings import DataSettings
from grpo_cli.environments.protocol import BUILT_IN_ENVS
from grpo_cli.errors import naming_task
from grpo_cli.rewards.correctness import Correctness
from grpo_cli.rewards.settings import RewardSettings
from grpo_cli.settings import (
    AS_LIST,
    FUNCTION,
    MAY_CHANGE,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    Section,
)

Tools = Annotated[list[str], AS_LIST] | None


class EvalSampling(Section):
    """The keys under `eval` that a task may have for itself."""

    samples: PositiveInt | None = None
    """How many responses are sampled for each problem. With several, there are also pass@k and a majority vote. Null
    is 1, or as many as `data.eval` has rows for each of its problems."""
    limit: PositiveInt | None = None
    """Evaluates on at most this many problems of each task. Null takes all."""
    temperature: NonNegativeFloat | None = None
    """The temperature in evaluations. Null is 0 (greedy) for one sample, and `rollout.temperature` for several."""
    top_p: Annotated[float, Interval(gt=0, le=1)] = 1.0
    """Samples only among the likeliest tokens that together have this probability."""
    top_k: NonNegativeInt = 0
    """Samples only among this many of the likeliest tokens. 0 allows all."""
    max_new_tokens: PositiveInt | None = None
    """The length limit of a response in evaluations. Null uses `rollout.max_new_tokens`."""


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
    eval: Annotated[EvalSampling, MAY_CHANGE] = field(default_factory=EvalSampling)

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
