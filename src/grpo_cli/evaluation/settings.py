"""The settings under `eval`."""

from grpo_cli.settings import NonNegativeInt, PositiveInt
from grpo_cli.tasks.settings import EvalSampling


class EvalSettings(EvalSampling):
    every: NonNegativeInt = 50
    """The model is evaluated every so many steps, and before and after training. 0 turns all of that off."""
    patience: PositiveInt | None = None
    """Ends training after this many evaluations in a row that do not beat the best. Null never does."""
