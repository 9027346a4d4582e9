"""A calculator, as a tool for `tools=calculator` and as a text environment for `env=calculator`."""

import ast
import operator
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_MOST_BITS = 4096
_CALL = re.compile(r"<calc>(.*?)</calc>", re.DOTALL)


def calculator(expression: str) -> str:
    """Computes an arithmetic expression.

    Args:
        expression: Numbers with + - * / // % ** and brackets, such as (2 + 3) * 4.
    """
    value = _value(ast.parse(str(expression).strip().replace("^", "**"), mode="eval").body)
    return str(value.numerator) if value.denominator == 1 else f"{float(value):.12g}"


def _value(node: ast.expr) -> Fraction:
    """Walks the tree, and runs none of it. Fractions keep 0.1 + 0.2 at 0.3."""
    match node:
        case ast.Constant(value=int() | float() as number) if not isinstance(number, bool):
            return Fraction(str(number))
        case ast.UnaryOp(op=sign, operand=operand) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_value(operand))
        case ast.BinOp(left=left, op=operation, right=right) if type(operation) in _OPERATORS:
            first, second = _value(left), _value(right)
            size = max(first.numerator.bit_length(), first.denominator.bit_length()) - 1
            if size * (abs(second) if isinstance(operation, ast.Pow) else 1) > _MOST_BITS:
                raise ValueError("the result is too large")
            if not second and isinstance(operation, ast.Div | ast.FloorDiv | ast.Mod):
                raise ZeroDivisionError("division by zero")
            return Fraction(_OPERATORS[type(operation)](first, second))
    raise ValueError("only numbers, brackets and + - * / // % ** are allowed")


class Calculator:
    """Answers <calc>expression</calc> with <result>value</result>. Any other message ends the episode.

    The tag takes a third of a JSON call's tokens, and a very small model can learn it. It gives no reward of its own.
    """

    def step(self, text: str) -> tuple[str, float, bool]:
        if not (call := _CALL.search(text)):
            return "", 0.0, True
        try:
            result = calculator(call[1])
        except (SyntaxError, ValueError, ArithmeticError, TypeError, RecursionError, MemoryError) as error:
            result = f"error: {getattr(error, 'msg', error)}"
        return f"<result>{result}</result>", 0.0, False
