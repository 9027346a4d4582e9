"""The benchmark's reward, for both trainers."""

from typing import Any


def parity(completion_ids: list[list[int]], tie: list[bool], trainer_state: Any, **_: Any) -> list[float]:
    """Leaves almost no group tied. On steps 3, 5, ... it ties the groups that are marked, which are half of them."""
    tying = trainer_state.global_step > 0 and trainer_state.global_step % 2 == 0
    return [0.0 if tying and marked else float(sum(ids) % 2) for ids, marked in zip(completion_ids, tie, strict=True)]
