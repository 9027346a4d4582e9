"""The settings under `logger`."""

from typing import Annotated, Literal

from grpo_cli.settings import (
    NonNegativeInt,
    PositiveInt,
    ReadBy,
    Section,
)


class WandbSettings(Section):
    project: str | None = None
    """The wandb project. Null uses `WANDB_PROJECT`, or else `grpo`."""
    entity: str | None = None
    """The wandb user or team."""
    name: str | None = None
    """The run's name in wandb. Null uses `WANDB_NAME`, or else its folder's name."""
    mode: Literal["online", "offline"] | None = None
    """Whether wandb uploads during the run. Null follows `WANDB_MODE`. Without a key it is always offline."""
    samples_every: NonNegativeInt = 10
    """A table of responses is sent every so many steps. 0 sends none."""


class LoggerSettings(Section):
    backend: Literal["local", "wandb", "tensorboard"] = "local"
    """A dashboard to send the figures to. The run's folder gets them in any case."""
    sample_groups: PositiveInt | None = None
    """How many of a step's groups are kept in `samples/`, where a token takes about 20 bytes. Null keeps all."""
    report: bool = True
    """Writes `report.html` into the run's folder when training ends."""
    wandb: Annotated[WandbSettings, ReadBy("logger.backend", ("wandb",))]
