"""Arithmetic on the numbers in a recipe, bounded so that no expression takes long."""

import ast
import operator
from collections.abc import Callable
from typing import Any

_LARGEST = 2**63
_OPERATORS: dict[type[ast.AST], Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


def calculate(operation: ast.AST, left: Any, right: Any) -> Any:
    """One of Python's operations on two numbers. Raises ArithmeticError for any other, and for a huge result."""
    if not all(isinstance(each, int | float) and abs(each) < _LARGEST for each in (left, right)):
        raise ArithmeticError
    if type(operation) not in _OPERATORS or (isinstance(operation, ast.Pow | ast.LShift) and right > 64):
        raise ArithmeticError
    try:
        result = _OPERATORS[type(operation)](left, right)
    except (TypeError, ValueError):
        raise ArithmeticError from None
    if isinstance(result, complex) or abs(result) >= _LARGEST:
        raise ArithmeticError
    return result


def shell_arithmetic(expression: str, variable: Callable[[str], str]) -> int:
    """The value of bash's `$((expression))`, whose common part is Python's too. Raises ArithmeticError outside it."""

    def value(node: ast.AST) -> int:
        match node:
            case ast.Constant(int(number)):
                return number
            case ast.Name(name):
                return int(variable(name))
            case ast.UnaryOp(ast.USub(), operand):
                return -value(operand)
            case ast.BinOp(left, ast.Div() | ast.Mod() as operation, right):  # bash rounds towards 0
                dividend, divisor = value(left), value(right)
                is_negative = dividend * (divisor if isinstance(operation, ast.Div) else 1) < 0
                whole = ast.FloorDiv() if isinstance(operation, ast.Div) else operation
                return calculate(whole, abs(dividend), abs(divisor)) * (-1 if is_negative else 1)
            case ast.BinOp(left, operation, right) | ast.Compare(left, [operation], [right]):
                return int(calculate(operation, value(left), value(right)))
        raise ArithmeticError

    try:
        return value(ast.parse(" ".join(expression.split()), mode="eval").body)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise ArithmeticError from None
