"""The settings under `eval`."""

from typing import Annotated

from annotated_types import Interval

from grpo_cli.settings import (
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    Section,
)


class EvalSettings(Section):
    every: NonNegativeInt = 50
    """The model is evaluated every so many steps, and before and after training. 0 turns all of that off."""
    patience: PositiveInt | None = None
    """Ends training after this many evaluations in a row that do not beat the best. Null never does."""
    samples: PositiveInt = 1
    """How many responses are sampled for each problem. With several, there are also pass@k and a majority vote."""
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
