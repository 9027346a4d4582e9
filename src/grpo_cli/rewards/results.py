"""Reads what a user's reward returned as verdicts. This runs in the worker."""

import math
import numbers
from dataclasses import replace
from decimal import Decimal
from typing import Any, cast

from grpo_cli.messages import shorten
from grpo_cli.rewards.calls import Verdict

# A group's variance squares its rewards. Far beyond this that overflows, and every advantage would be 0.
LARGEST_REWARD = 1e100


def verdicts_of(results: Any, count: int, logged: dict[str, list[Any]]) -> list[Verdict]:
    """A verdict for each of a call's responses, with what the reward logged for it."""
    results = results.tolist() if hasattr(results, "tolist") else results
    if not isinstance(results, list | tuple) or len(results) != count:
        raise ValueError(f"it must return a list with a score for each completion, not {shorten(repr(results))}")
    verdicts = []
    for place, verdict in enumerate(map(verdict_of, results)):
        own = {name: _loggable(values[place]) for name, values in logged.items() if place < len(values)}
        verdicts.append(replace(verdict, logged=verdict.logged | own))
    return verdicts


def verdict_of(result: Any) -> Verdict:
    """From a number, None, or verl's mapping with a `score`, whose other entries are logged."""
    logged = {}
    if isinstance(result, dict) and "score" in result:
        logged = {str(name): _loggable(value) for name, value in result.items() if name != "score"}
        result = result["score"]
    result = result.item() if hasattr(result, "item") else result
    if result is None:
        return Verdict(logged=logged)
    if not isinstance(result, numbers.Real | Decimal) or result != result or abs(result) == math.inf:
        return Verdict(failure="failed", error=f"it returned {shorten(repr(result))}, which is no finite number")
    if abs(cast(float, result)) > LARGEST_REWARD:
        error = f"it returned {shorten(str(result), 20)}, which is too large to train on. Scale it to about 0 to 1"
        return Verdict(failure="failed", error=error)
    return Verdict(float(result), logged=logged)


def _loggable(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, numbers.Real | Decimal):
        return float(value) if math.isfinite(value) else None
    return None if value is None else str(value)
