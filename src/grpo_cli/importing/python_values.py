"""The value of a Python expression, as far as constants give it. Nothing is imported, and no call is made."""

import ast
from dataclasses import dataclass
from typing import Any

from grpo_cli.importing.arithmetic import calculate
from grpo_cli.importing.source import MOST_CHARACTERS, Unknown, unknown_in
from grpo_cli.redaction import learn_setting

_ON_CONSTANTS: dict[str, Any] = {"int": int, "float": float, "min": min, "max": max, "len": len}
_TEXT_METHODS = "strip", "lstrip", "rstrip", "lower", "upper", "replace"
_MOST_ITEMS = 10_000


@dataclass(frozen=True, eq=False)
class Call(Unknown):
    """What a call would return, with the arguments that it would get."""

    function: str  # its dotted name, with imports resolved
    positional: list[Any]
    keywords: dict[str, Any]

    @property
    def name(self) -> str:
        return self.function.rpartition(".")[2]


@dataclass(frozen=True)
class Reference(Unknown):
    """A function of the script's own, whose module is empty, or something that it imports."""

    module: str
    name: str


class Evaluator:
    def __init__(self) -> None:
        self.variables: dict[str, Any] = {}  # by name, or as `object.attribute`
        self.calls: list[Call] = []

    def value(self, node: ast.expr) -> Any:
        try:
            value = self._value(node)
        except (ArithmeticError, LookupError, TypeError, ValueError):
            return Unknown(ast.unparse(node))
        return value if _is_small(value) else Unknown(ast.unparse(node))

    def _known(self, node: ast.expr) -> Any:
        if unknown_in(value := self.value(node)):
            raise ValueError
        return value

    def _value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(str() | int() | float() | None as constant):
                return constant
            case ast.Name(name):
                return self.variables[name]
            case ast.Attribute(owner, name):
                return self._attribute(ast.unparse(node), self.value(owner), name)
            case ast.List(items) | ast.Tuple(items) | ast.Set(items):
                return [self.value(each) for each in items]
            case ast.Dict(keys, values):
                return self._mapping([key and str(self._known(key)) for key in keys], values)
            case ast.Subscript(owner, index):
                return self.value(owner)[self._known(index)]
            case ast.JoinedStr(parts):
                return "".join(str(self._known(each)) for each in parts)
            case ast.FormattedValue(inner, -1, None):
                return self._known(inner)
            case ast.UnaryOp(ast.USub(), operand):
                return -self._known(operand)
            case ast.UnaryOp(ast.Not(), operand):
                return not self._known(operand)
            case ast.IfExp(test, chosen, otherwise):
                return self.value(chosen if self._known(test) else otherwise)
            case ast.BoolOp(operation, [left, right]):
                first = self._known(left)
                return first if bool(first) == isinstance(operation, ast.Or) else self.value(right)
            case ast.Compare(left, [ast.Eq() | ast.Is() | ast.NotEq() | ast.IsNot() as operation], [right]):
                return (self._known(left) == self._known(right)) == isinstance(operation, ast.Eq | ast.Is)
            case ast.BinOp(left, operation, right) | ast.Compare(left, [operation], [right]):
                first, second = self.value(left), self.value(right)
                is_joined = isinstance(operation, ast.Add) and isinstance(first, str | list)
                return first + second if is_joined else calculate(operation, first, second)
            case ast.Call():
                return self._call(node)
        raise ValueError

    def _attribute(self, dotted: str, owner: Any, name: str) -> Any:
        if dotted in self.variables:
            return self.variables[dotted]
        if isinstance(owner, Reference):
            module = f"{owner.module}.{owner.name}".lstrip(".")
            return name if module == "torch" and "float" in name else Reference(dotted, module, name)
        if isinstance(owner, Call):
            return owner.keywords[name]
        raise LookupError

    def _mapping(self, names: list[Any], values: list[ast.expr]) -> dict[str, Any]:
        """A name of None spreads a mapping. One that is not known is kept under its own text."""
        mapping: dict[str, Any] = {}
        for name, node in zip(names, values, strict=True):
            value = self.value(node)
            mapping |= (
                {name: value} if name else value if isinstance(value, dict) else {f"**{ast.unparse(node)}": value}
            )
        return mapping

    def _call(self, node: ast.Call) -> Any:
        positional = [self.value(each) for each in node.args]
        keywords = self._mapping([each.arg for each in node.keywords], [each.value for each in node.keywords])
        for name, value in [*keywords.items(), *(("", each) for each in positional)]:
            learn_setting(name, None, value if isinstance(value, str) else None)  # since a comment may quote the call
        function = ast.unparse(node.func)
        if isinstance(node.func, ast.Attribute):
            owner, method = self.value(node.func.value), node.func.attr
            if isinstance(owner, str) and method in _TEXT_METHODS and not unknown_in(positional):
                if method == "replace" and owner.count(positional[0]) * len(positional[1]) > MOST_CHARACTERS:
                    raise ValueError
                return getattr(owner, method)(*positional)
            called = (
                Reference(function, f"{owner.module}.{owner.name}", method) if isinstance(owner, Reference) else None
            )
        else:
            called = self.variables.get(function)
        if function == "dict" and not positional:
            return keywords
        if function in _ON_CONSTANTS and not keywords and not unknown_in(positional) and called is None:
            return _ON_CONSTANTS[function](*positional)
        if isinstance(called, Reference):
            function = f"{called.module}.{called.name}".lstrip(".")
        self.calls.append(call := Call(ast.unparse(node), function, positional, keywords))
        return call


def _is_small(value: Any) -> bool:
    """Lists that hold each other can stand for more than any machine could write out."""
    queue = [value]
    for each in queue:
        queue += each.values() if isinstance(each, dict) else each if isinstance(each, list) else []
        if len(queue) > _MOST_ITEMS or (isinstance(each, str) and len(each) > MOST_CHARACTERS):
            return False
        if isinstance(each, int) and abs(each) >= 2**63:
            return False
    return True
