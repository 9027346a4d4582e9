"""Takes optimiser steps on one adapter, with the gradient of all ranks, at the schedule's learning rate."""

import math
from dataclasses import dataclass
from typing import Literal

import torch

from grpo_cli.errors import RunError
from grpo_cli.model.model import Model, Role
from grpo_cli.system.ranks import Ranks
from grpo_cli.training.settings import TrainSettings


@dataclass(frozen=True)
class Schedule:
    """A linear warm-up, and then a constant or a decay. It is a function of the step alone, so it resumes exactly."""

    shape: Literal["constant", "linear", "cosine"]
    warmup_steps: int
    steps: int
    floor: float = 0.0  # of the decay, as a share of the peak

    def share_at(self, step: int) -> float:
        """The share of the peak rate. Steps count from 1, and a decay would reach its floor one step after the last."""
        if step <= self.warmup_steps:
            return max(step, 0) / max(self.warmup_steps, 1)
        if self.shape == "constant":
            return 1.0
        done = (step - 1 - self.warmup_steps) / (self.steps - self.warmup_steps)
        left = 1 - done if self.shape == "linear" else (1 + math.cos(math.pi * done)) / 2
        return self.floor + (1 - self.floor) * left


class Optimiser:
    """AdamW on a schedule, with a clip on the gradient's norm."""

    def __init__(
        self,
        model: Model,
        role: Role,
        ranks: Ranks,
        settings: TrainSettings,
        rate: float,
        max_norm: float,
        head_rate: float | None = None,
        idle_steps: int = 0,
    ) -> None:
        """`head_rate` is the rate of the critic's value head, where it has its own.

        `idle_steps` are the run's first steps in which this adapter does not train. Its schedule begins after them.
        """
        self.role, self.ranks, self.peak_rate, self.max_norm = role, ranks, rate, max_norm
        weights = model.weights(role)
        self.parameters = list(weights.values())
        self.idle_steps = idle_steps
        steps = settings.steps - idle_steps
        self.schedule = Schedule(settings.schedule, settings.warmup_in(steps), steps, settings.min_lr / settings.lr)
        groups = [
            {"params": [each for name, each in weights.items() if not name.startswith("value_head")], "factor": 1.0},
            {
                "params": [each for name, each in weights.items() if name.startswith("value_head")],
                "factor": (head_rate or rate) / rate,
            },
        ]
        self.adamw = torch.optim.AdamW(
            [group for group in groups if group["params"]],
            betas=(settings.betas[0], settings.betas[1]),
            eps=settings.eps,
            weight_decay=settings.weight_decay,
            fused=True,
        )

    @property
    def has_had_a_gradient(self) -> bool:
        """In any step of the run, before a resume too."""
        return any(moments["exp_avg_sq"].any() for moments in self.adamw.state.values())

    def rate_at(self, step: int) -> float:
        return self.peak_rate * self.schedule.share_at(step - self.idle_steps)

    def apply(self, rate: float) -> float:
        """Applies the gradient that the backward passes have left, and returns its norm before clipping."""
        self.ranks.sum_gradients(self.parameters)
        norm = torch.nn.utils.clip_grad_norm_(self.parameters, self.max_norm)
        if not norm.isfinite():
            raise RunError(
                f"The {self.role}'s gradient is not finite, so it was not applied. "
                "Check the rewards' scale and any objective of your own, or start a run with a lower train.lr."
            )
        for group in self.adamw.param_groups:
            group["lr"] = rate * group["factor"]
        self.adamw.step()
        self.adamw.zero_grad()
        return float(norm)
