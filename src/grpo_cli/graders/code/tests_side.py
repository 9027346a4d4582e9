"""Runs in the tests' sandbox, where none of the program's code does. It exits with 0 only if they all pass.

A name that the tests use and do not define is the program's, and is called over the wire. But the program never gets to
supply what its result is checked with, such as the `abs`, or an `np` that the test has forgotten to import.
"""

import ast
import builtins
import importlib
import importlib.util
import json
import math
import os
import re
import sys
import traceback
import types
from pathlib import Path
from typing import Any

from remote import Remote, asked, doubts, doubts_after, fail, give_up, wire

_ALIASES = {"np": "numpy", "pd": "pandas", **{name: name for name in ("numpy", "pandas", "pytest", "scipy", "torch")}}
_CHECKERS = {"isclose": "math", "approx": "pytest", "allclose": "numpy", "array_equal": "numpy"}
_HELPERS_MODULES = "math", "collections", "itertools", "functools", "copy"
_ON_THIS_SIDE = re.compile(
    r"\b(?:mock|patch(?=[(.])|monkeypatch|sys\.stdin|os\.environ|tmp_path|tmpdir|tempfile|(?<!\.)open(?=\()"
    r"|random\.seed|caplog|warns(?=\()|assertLogs|assertWarns|inspect(?=\.))\b"
)
_LOOKS_INTO_AN_OBJECT = re.compile(
    r"\b(?:type|vars|deepcopy|copy|asdict|astuple|replace|fields|is_dataclass|dumps)(?=\()"
)


class _Names(dict[str, Any]):
    """The tests' built-ins, behind which stand the standard modules and then the program."""

    def __init__(self, tree: ast.AST, targets: list[str], may_supply: list[str] | None, named: list[str]) -> None:
        super().__init__(vars(builtins), check_call=check_call)
        self.targets, self.may_supply, self.named = targets, may_supply, named
        calls = (each.func for each in ast.walk(tree) if isinstance(each, ast.Call))
        self.called = {each.id for each in calls if isinstance(each, ast.Name)}  # a function may have a module's name
        defined = {getattr(each, "name", None) for each in ast.walk(tree)}
        self.left_to_others = self.called - defined - set(self)

    def __missing__(self, name: str) -> Any:
        if name not in self.called and (name in sys.stdlib_module_names or name in _ALIASES):
            return importlib.import_module(_ALIASES.get(name, name))
        if name not in self.targets and self.left_to_others - {name}:
            if name in _CHECKERS:
                return getattr(importlib.import_module(_CHECKERS[name]), name)
            is_foreign = name not in (self.named if self.may_supply is None else self.may_supply)
            modules = map(importlib.import_module, _HELPERS_MODULES if is_foreign else ())
            if module := next((each for each in modules if hasattr(each, name)), None):
                if self.may_supply is None and _is_written_by_the_program(name):
                    give_up(f"the tests use {name}, which may be the program's or that of {module.__name__}")
                return getattr(module, name)
            if is_foreign and (self.may_supply is not None or name.startswith("assert")):
                raise NameError(f"the tests use {name}, which neither they nor the row's solution define")
        try:
            return getattr(program, name)
        except AttributeError:
            raise NameError(f"the program does not define {name}") from None


def _is_written_by_the_program(name: str) -> bool:
    return isinstance(own := getattr(program, name, None), Remote) and own.__getattr__("__module__") == "solution"


def check_call(name: str, pair: str) -> None:
    """A test of a function, or of a method of `Solution`. Some of APPS's results are in a list of one."""
    arguments, wanted = json.loads(pair)
    is_method = hasattr(program, "Solution") and hasattr(program.Solution, name)
    result = getattr(program.Solution() if is_method else program, name)(*arguments)
    given = json.loads(json.dumps(result, default=lambda array: array.tolist()))
    assert _is_close(given, wanted) or _is_close([given], wanted), "wrong result"


def _is_close(given: Any, wanted: Any) -> bool:
    """Where a number with a decimal point is wanted, it may be off by a millionth, as a printed one may."""
    if isinstance(given, dict) and isinstance(wanted, dict) and given.keys() == wanted.keys():
        return all(_is_close(given[key], wanted[key]) for key in wanted)
    if isinstance(given, list) and isinstance(wanted, list) and given != wanted and len(given) == len(wanted):
        return all(map(_is_close, given, wanted))
    is_decimal = isinstance(wanted, float) and isinstance(given, int | float)
    return given == wanted or (is_decimal and math.isclose(given, wanted, rel_tol=1e-6, abs_tol=1e-6))


class _AsMeant(ast.NodeTransformer):
    """Asserts a comparison that stands by itself, and takes out the script's own start of pytest, which we start."""

    def visit_If(self, node: ast.If) -> ast.AST:
        starts_pytest = "__name__" in ast.unparse(node.test) and "pytest.main(" in ast.unparse(node)
        return ast.copy_location(ast.Pass(), node) if starts_pytest else self.generic_visit(node)

    def visit_Expr(self, node: ast.Expr) -> ast.stmt:
        if ast.unparse(node).startswith("pytest.main("):
            return ast.copy_location(ast.Pass(), node)
        claim = node.value.values[0] if isinstance(node.value, ast.BoolOp) else node.value
        is_claim = isinstance(claim, ast.Compare) or re.match(
            r"not |(?:\w+\.)?(?:isclose|allclose)\(", ast.unparse(claim)
        )
        return ast.copy_location(ast.Assert(node.value), node) if is_claim else node


def _stand_in_for_the_program(tree: ast.AST) -> None:
    """Its module is `solution`, or the first that the tests import and that does not exist, as on Exercism."""
    imports = [each for each in ast.walk(tree) if isinstance(each, ast.Import | ast.ImportFrom)]
    modules = [
        name
        for each in imports
        for name in ([alias.name for alias in each.names] if isinstance(each, ast.Import) else [each.module or ""])
    ]
    lacking = (
        name for name in modules if name.isidentifier() and not (name in _ALIASES or importlib.util.find_spec(name))
    )
    name = "solution" if "solution" in modules else next(lacking, "solution")
    sys.modules[name] = solution = types.ModuleType(name)
    vars(solution).update(__getattr__=lambda name: getattr(program, name), __all__=[])


def _run(
    script: str, given: str, setup: str, targets: list[str], may_supply: list[str] | None, named: list[str]
) -> None:
    tree = _AsMeant().visit(ast.parse(script))
    whole = ast.Module([*ast.parse(setup).body, *tree.body], [])
    names: dict[str, Any] = {"__builtins__": _Names(whole, targets, may_supply, named), "__name__": "__main__"}
    if "unittest" in script + given + setup:  # its import would take a fifth of a plain test's time
        vars(importlib.import_module("unittest"))["main"] = lambda *_, **__: None  # pytest runs its cases
    if found := _ON_THIS_SIDE.search(script):
        doubts.append(f"a test uses {found[0]}, which does not reach into the program's sandbox")
    if found := _LOOKS_INTO_AN_OBJECT.search(script):
        doubts_after[Remote] = f"a test uses {found[0]}, and has only a handle on the program's object"
    if re.search(r"\bis (?!(?:not )?(?:None|True|False))", script):
        doubts_after[tuple] = doubts_after[frozenset] = "a test uses `is`, and has only a copy of the program's tuple"
    exec(given, names)
    records = [name for name in re.findall(r"(?m)^class (\w+)", given) if name not in targets]
    wire.records = {name: names[name] for name in records if names[name].__bases__ == (object,)}
    wire.send(tuple(wire.records))
    _stand_in_for_the_program(whole)
    for target in targets:
        if hasattr(program, target):
            names[target] = getattr(program, target)
        else:
            names.pop(target, None)
    exec(setup, names)
    try:
        exec(compile(tree, "tests", "exec"), names)
    except SystemExit:
        fail("a test has called exit")
    own = {name: value for name, value in names.items() if not isinstance(value, Remote)}
    if any(name.lower().startswith("test") and callable(value) for name, value in own.items()) or "TestCase" in script:
        _run_with_pytest(own, script)
    assert "call" in asked, "the tests never call the program"


def _run_with_pytest(names: dict[str, Any], script: str) -> None:
    """Has pytest find and run the script's tests. It starts too slowly to be used for a script of plain asserts."""
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    import inspect
    import unittest

    import pytest

    constructors = {}  # pytest would pass over the tests of a class that has one, and a wrong program would pass
    for name, kind in list(names.items()):
        is_plain_class = inspect.isclass(kind) and not issubclass(kind, unittest.TestCase)
        if name.startswith("Test") and is_plain_class and inspect.isfunction(kind.__init__):
            names[name] = type(name, (kind,), {"__init__": object.__init__})
            constructors[names[name]] = kind.__init__

    class Plugin:
        def pytest_pycollect_makeitem(self, name: str, obj: Any) -> list[Any] | None:
            """A function with parameters that the script calls itself is a helper."""
            has_parameters = (
                inspect.isfunction(obj) and "." not in obj.__qualname__ and inspect.signature(obj).parameters
            )
            is_called = re.search(rf"(?<!def )(?<![\w.]){name}\(", script)
            return [] if has_parameters and is_called and not hasattr(obj, "pytestmark") else None

        @pytest.hookimpl(tryfirst=True)
        def pytest_runtest_setup(self, item: Any) -> None:
            if item.cls in constructors:
                constructors[item.cls](item.instance)

        @pytest.hookimpl(tryfirst=True)
        def pytest_pyfunc_call(self, pyfuncitem: Any) -> None:
            if inspect.iscoroutinefunction(test := pyfuncitem.obj):
                import asyncio

                pyfuncitem.obj = lambda **fixtures: asyncio.run(test(**fixtures))

        def pytest_exception_interact(self, call: Any) -> None:
            fail(_cause(call.excinfo.value, script))

    file = Path("test_script.py").absolute()
    file.touch()
    sys.modules[file.stem] = module = types.ModuleType(file.stem)  # which pytest takes for that file, imported
    vars(module).update(names, __file__=str(file), __name__=file.stem)
    code = pytest.main([str(file), "-qs", "--assert=plain", "--noconftest", "-pno:cacheprovider"], [Plugin()])
    assert code in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED), "a test has failed"


def _cause(error: BaseException, script: str) -> str:
    """The error on one line. An assertion without a message is shown by its own line."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    line = script.split("\n")[(frame.lineno or 1) - 1] if frame.filename == "tests" else ""
    return f"{type(error).__name__}: {' '.join(str(error).split()) or line.strip()}"


if __name__ == "__main__":
    try:
        program = wire.receive()
    except Exception:
        fail("the program did not load")
    tests = json.loads(Path(__file__).with_name("tests.json").read_text())
    try:
        _run(**tests)
    except Exception as error:
        fail(_cause(error, tests["script"]))
