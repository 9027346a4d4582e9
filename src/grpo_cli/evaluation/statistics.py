"""Estimates over problems and seeds, with 95% intervals."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from statistics import fmean, pstdev
from typing import Any, TypedDict

import numpy as np
from numpy.typing import ArrayLike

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


def student(degrees_of_freedom: float) -> float:
    """What stands in place of Z when a variance is estimated from few values."""
    import mpmath

    def beyond(t: float) -> float:
        return (
            mpmath.betainc(
                degrees_of_freedom / 2, 0.5, 0, degrees_of_freedom / (degrees_of_freedom + t * t), regularized=True
            )
            - 0.05
        )

    return Z if degrees_of_freedom > 500 else float(mpmath.findroot(beyond, (Z, 13), solver="illinois", tol=1e-8))


def across_seeds(over_problems: Estimate, tables: Sequence[ArrayLike], bounds: tuple[float, float]) -> Estimate:
    """Widens the interval of a mean, or of a difference of means, to cover other seeds as well as other problems.

    Each table is one of those means' [seeds, problems], with two seeds or more. Seeds and problems are crossed random
    effects, whose variances add up. The degrees of freedom are Welch and Satterthwaite's.
    """
    value, low, high = over_problems["value"], over_problems["low"], over_problems["high"]
    of_problems = ((high - low) / 2 / Z) ** 2
    variance, uncertainty = of_problems, 0.0
    for table in map(np.array, tables):
        seeds, problems = table.shape
        of_seeds = table.mean(1).var(ddof=1) / seeds
        # The noise of single answers is in both terms, and must count once.
        residues = table - table.mean(0) - table.mean(1, keepdims=True) + table.mean()
        noise = (residues**2).sum() / max((seeds - 1) * (problems - 1), 1) / table.size
        variance += max(of_seeds - noise, 0)
        uncertainty += max(of_seeds, noise) ** 2 / (seeds - 1)
    freedom = variance**2 / uncertainty if uncertainty else math.inf
    if len(tables) == 1:  # a few seeds that happen to agree would otherwise pass for many
        freedom = min(freedom, 2 * (seeds - 1))
    margin = student(max(freedom, 1)) * math.sqrt(variance)
    return {
        "value": value,
        "low": float(max(min(value - margin, low), bounds[0])),
        "high": float(min(max(value + margin, high), bounds[1])),
    }


def is_clearly_lower(first: Sequence[float], second: Sequence[float]) -> bool:
    """Whether the second's values on the same problems, of any scale, are lower by more than chance would make them."""
    differences = [b - a for a, b in zip(first, second, strict=True)]
    scale = max(map(abs, differences), default=0)
    return bool(scale) and _estimate(differences, [-scale, scale])["high"] < 0


def without_accuracy(summary: dict[str, Any], reason: str | None) -> dict[str, Any]:
    """An evaluation's summary without any estimate that rests on its verdicts."""
    kept = {key: value for key, value in summary.items() if key not in summary.get("intervals", ())}
    return kept | {"accuracy": None, "intervals": {}, "no_accuracy": reason, "decided_by": None}


def pass_at_k(samples: int, correct: int, k: int) -> float:
    """The chance that k of the samples hold a correct one: unbiased, unlike 1 - (1 - p)^k."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def majority_vote(answers: Sequence[Hashable | None], correct: Sequence[bool]) -> float:
    """Whether the commonest answer is right. A tie counts as the chance of picking a right one."""
    votes = Counter(answer for answer in answers if answer is not None)
    most = max(votes.values(), default=0)
    winning = [right for answer, right in zip(answers, correct, strict=True) if votes.get(answer) == most]
    return fmean(winning) if winning else 0.0
