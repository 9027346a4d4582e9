"""Estimates over problems, with 95% intervals."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from statistics import fmean, pstdev
from typing import TypedDict

Z = 1.959964


class Estimate(TypedDict):
    value: float
    low: float
    high: float


def _estimate(values: Sequence[float], padding: list[float]) -> Estimate:
    """A normal interval after adding a few extreme observations, which keeps it honest near the bounds."""
    padded = [*values, *padding]
    centre, margin = fmean(padded), Z * pstdev(padded) / math.sqrt(len(padded))
    value = fmean(values)
    low, high = max(centre - margin, min(padding)), min(centre + margin, max(padding))
    return {"value": value, "low": min(low, value), "high": max(high, value)}


def share(per_problem: Sequence[float]) -> Estimate:
    """Problems are the independent unit, not responses. For one response each, this is Agresti and Coull's."""
    return _estimate(per_problem, [0.0, 0.0, 1.0, 1.0])


def paired_difference(first: Sequence[float], second: Sequence[float]) -> Estimate:
    """Second minus first, on the same problems. For one response each, this is Bonett and Price's."""
    return _estimate([b - a for a, b in zip(first, second, strict=True)], [-1.0, 1.0])


def pass_at_k(samples: int, correct: int, k: int) -> float:
    """The chance that k of the samples hold a correct one: unbiased, unlike 1 - (1 - p)^k."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def majority_vote(answers: Sequence[Hashable | None], correct: Sequence[bool]) -> float:
    """Whether the commonest answer is right. A tie counts as the chance of picking a right one."""
    votes = Counter(answer for answer in answers if answer is not None)
    most = max(votes.values(), default=0)
    winning = [right for answer, right in zip(answers, correct, strict=True) if votes.get(answer) == most]
    return fmean(winning) if winning else 0.0
