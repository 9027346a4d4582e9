"""Advantages from a teacher: on-policy distillation (Agarwal et al., 2024, arXiv:2306.13649).

A reward judges a whole response. A teacher judges each token of it, and so says much more about every sample.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


def teacher_advantages(teacher_logprobs: Tensor, student_logprobs: Tensor) -> Tensor:
    """How much likelier the teacher finds each sampled token than the student did, [tokens].

    Their mean is minus the KL divergence of the student from the teacher, which training so lowers.
    """
    return (teacher_logprobs - student_logprobs).double()
