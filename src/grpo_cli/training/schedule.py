"""The learning rate at each step."""

import math
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Schedule:
    """A linear warm-up, and then a constant or a decay. It is a function of the step alone, so it resumes exactly."""

    shape: Literal["constant", "linear", "cosine"]
    warmup_steps: int
    steps: int

    def share_at(self, step: int) -> float:
        """The share of the peak rate. Steps count from 1, and a decay would reach 0 one step after the last."""
        if step <= self.warmup_steps:
            return max(step, 0) / max(self.warmup_steps, 1)
        if self.shape == "constant":
            return 1.0
        done = (step - 1 - self.warmup_steps) / (self.steps - self.warmup_steps)
        return 1 - done if self.shape == "linear" else (1 + math.cos(math.pi * done)) / 2
