"""Math-Verify, with its guesses turned off. It has no time limit of its own: a worker that it stalls is killed."""

import logging
from functools import cache, lru_cache
from typing import Any


@cache
def load_math_verify() -> Any:
    """Imports Math-Verify, which takes a second, and returns how it should read LaTeX."""
    from latex2sympy2_extended import NormalizationConfig
    from math_verify import LatexExtractionConfig

    logging.getLogger("math_verify").setLevel(logging.CRITICAL)
    rewrites = NormalizationConfig(basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="none")
    return LatexExtractionConfig(normalization_config=rewrites)


@lru_cache(maxsize=4096)
def _parsed(text: str) -> Any:
    from math_verify import parse

    found = parse(
        f"${text}$",
        [load_math_verify()],
        fallback_mode="no_fallback",
        extraction_mode="first_match",
        parsing_timeout=None,
    )
    return found[0] if found else None


def numeric_value(text: str) -> Any:
    """An expression's value to 30 digits, or None if it has variables, is not finite or cannot be parsed."""
    if not getattr(expression := _parsed(text), "is_number", False):
        return None
    value = expression.doit().evalf(30)
    return value if value.is_finite else None


def are_equal(answer: str, gold: str) -> bool:
    """Math-Verify's verdict, except that two numbers must agree relative to their size: it takes tiny ones for 0."""
    from math_verify import verify

    given, wanted = _parsed(answer), _parsed(gold)
    if given is None or wanted is None:
        return False
    if not verify(wanted, given, float_rounding=15, numeric_precision=30, timeout_seconds=None):
        return False
    if given == wanted or (a := numeric_value(answer)) is None or (b := numeric_value(gold)) is None:
        return True
    return bool(abs(a - b) <= 1e-12 * abs(b)) or bool(abs(a) < 1e-100 and b == 0)
