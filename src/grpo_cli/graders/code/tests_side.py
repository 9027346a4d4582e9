"""Runs in the tests' sandbox, where none of the program's code does. It exits with 0 only if they all pass.

A name that the tests use and do not define is the program's, and is called over the wire. But the program never gets to
replace a built-in or a standard module, such as the `abs` or the `math` with which its result is checked.
"""

import builtins
import importlib
import inspect
import json
import os
import re
import sys
import traceback
import types
import unittest
from pathlib import Path
from typing import Any

from wire import Wire


class Remote:
    """An object of the program's. It equals only itself."""

    def __init__(self, handle: int) -> None:
        vars(self)["_handle"] = handle

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        result, after = _ask("call", self, arguments, keywords)
        for before, changed in zip(arguments, after, strict=True):  # as a function that sorts in place does
            if isinstance(before, list):
                before[:] = changed
            elif isinstance(before, dict | set):
                before.clear()
                before.update(changed)
        return result

    def __getattr__(self, name: str) -> Any:
        return _ask("getattr", self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        _ask("setattr", self, name, value)

    def __getitem__(self, key: Any) -> Any:
        return _ask("getitem", self, key)

    def __bool__(self) -> bool:
        return _ask("bool", self)

    def __len__(self) -> int:
        return _ask("len", self)

    def __iter__(self) -> Any:
        return _ask("iter", self)

    def __next__(self) -> Any:
        return _ask("next", self)

    def __str__(self) -> str:
        return _ask("str", self)


_remotes: dict[int, Remote] = {}
_asked: list[str] = []


def _handle_of(value: Any) -> int:
    if not isinstance(value, Remote):
        _fail(f"a test passes the program a {type(value).__name__}, and only plain data can be passed")
    return vars(value)["_handle"]


def _fail(reason: str) -> None:
    """Ends at once, so that no `except` in a test can take it for the error that it expects."""
    print(reason, file=sys.stderr, flush=True)
    os._exit(1)


def _ask(*request: Any) -> Any:
    _asked.append(request[0])
    try:
        wire.send(request)
        error, result = wire.receive()
        kind = error and getattr(builtins, error)
    except Exception:
        _fail("the program ended before the tests did")
    if error:
        # Anywhere else, a StopIteration would end a test's own loop, as in all(map(...)), and so pass it.
        is_stray = kind is StopIteration and request[0] != "next"
        is_exception = inspect.isclass(kind) and issubclass(kind, Exception)
        raise kind(result) if is_exception and not is_stray else RuntimeError(result)
    return result


class _Names(dict[str, Any]):
    """The tests' built-ins, behind which stand the standard modules and then the program."""

    def __init__(self, script: str) -> None:
        super().__init__(vars(builtins), check_call=check_call)
        self.called = set(re.findall(r"(?<![\w.])(\w+)\(", script))  # a function may have a module's name

    def __missing__(self, name: str) -> Any:
        if name in sys.stdlib_module_names and name not in self.called:
            return importlib.import_module(name)
        try:
            return getattr(program, name)
        except AttributeError:
            raise NameError(f"the program does not define {name}") from None


def check_call(name: str, pair: str) -> None:
    """APPS's test of a function, or of a method of `Solution`. Its outputs are JSON, and some are in a list of one."""
    arguments, wanted = json.loads(pair)
    is_method = hasattr(program, "Solution") and hasattr(program.Solution, name)
    function = getattr(program.Solution() if is_method else program, name)
    given = json.loads(json.dumps(function(*arguments)))
    assert wanted in (given, [given]), "wrong result"


def _run(script: str, given: str, setup: str, targets: list[str]) -> None:
    names: dict[str, Any] = {"__builtins__": _Names(f"{setup}\n{script}"), "__name__": "__main__"}
    vars(unittest)["main"] = lambda *_, **__: None  # pytest runs its cases
    exec(given, names)
    for target in targets:
        if hasattr(program, target):
            names[target] = getattr(program, target)
        else:
            names.pop(target, None)
    exec(setup, names)
    exec(compile(script, "tests", "exec"), names)
    own = {name: value for name, value in names.items() if not isinstance(value, Remote)}
    if any(name.lower().startswith("test") and callable(value) for name, value in own.items()) or "TestCase" in script:
        _run_with_pytest(own, script)
    assert "call" in _asked, "the tests never call the program"


def _run_with_pytest(names: dict[str, Any], script: str) -> None:
    """Has pytest find and run the script's tests. It starts too slowly to be used for a script of plain asserts."""
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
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
            return [] if has_parameters and len(re.findall(rf"\b{name}\(", script)) > 1 else None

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
            _fail(_cause(call.excinfo.value, script))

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
    wire = Wire(_handle_of, lambda handle: _remotes.setdefault(handle, Remote(handle)))
    try:
        program = wire.receive()
    except Exception:
        _fail("the program did not load")
    sys.modules["solution"] = solution = types.ModuleType("solution")
    vars(solution).update(__getattr__=lambda name: getattr(program, name), __all__=[])
    tests = json.loads(Path(__file__).with_name("tests.json").read_text())
    try:
        _run(**tests)
    except SystemExit:
        _fail("a test has called exit")
    except AssertionError as error:
        _fail(_cause(error, tests["script"]))
