"""Runs in the tests' sandbox: the program's objects, as the tests hold them.

An expected value never goes to the program, which could answer that it is equal. A test that needs this, or that
passes the program a function or an object of its own, cannot be decided here.
"""

import builtins
import importlib
import os
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from wire import Wire

FAILED, UNDECIDED = 1, 3  # exit codes
_UNARY = "bool", "len", "iter", "next", "str", "repr", "hash", "int", "float", "abs", "reversed", "neg", "pos", "invert"
_BINARY = "lt", "le", "gt", "ge", "add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"
asked: set[str] = set()
doubts: list[str] = []  # why a failure may not be the program's fault
doubts_after: dict[type, str] = {}  # those that hold once a call has given a value of this type


def fail(reason: str) -> NoReturn:
    """Ends at once, so that no `except` in a test can take it for the error that it expects."""
    is_doubted = doubts and "call" in asked
    print(f"{doubts[0]}, and failed: {reason}" if is_doubted else reason, file=sys.stderr, flush=True)
    os._exit(UNDECIDED if is_doubted else FAILED)


def give_up(reason: str) -> NoReturn:
    print(reason, file=sys.stderr, flush=True)
    os._exit(UNDECIDED)


def ask(*request: Any) -> Any:
    asked.add(request[0])
    try:
        wire.part_old_twins()
        wire.send(request)
        raised, result, printed = wire.receive()
        sys.stdout.write(printed)
        error = _error(result, *raised) if raised else None
    except Exception:
        doubts.clear()
        fail("the program ended before the tests did")
    # Anywhere else, a StopIteration would end a test's own loop, as in all(map(...)), and so pass it.
    if isinstance(error, StopIteration) and request[0] != "next":
        raise RuntimeError(error)
    if error is not None:
        raise error
    return result


def _error(original: "Remote", kind: Any, arguments: tuple[Any, ...], message: str) -> BaseException:
    if not (isinstance(kind, type) and issubclass(kind, Exception | SystemExit)):
        return RuntimeError(message)
    if kind in wire.handles:
        error = kind.__new__(kind, *arguments)
        vars(error)["_handle"], error.args = vars(original)["_handle"], arguments
        return error
    try:
        return kind(*arguments)
    except TypeError:
        return kind.__new__(kind, message)


class Remote:
    """An object of the program's."""

    def __init__(self, handle: int) -> None:
        vars(self)["_handle"] = handle

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        result = ask("call", self, arguments, tuple(keywords.items()))
        if type(result) in doubts_after:
            doubts.append(doubts_after.pop(type(result)))
        return result

    def __getattr__(self, name: str) -> Any:
        return ask("getattr", self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        ask("setattr", self, name, value)

    def __getitem__(self, key: Any) -> Any:
        return ask("getitem", self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        ask("setitem", self, key, value)

    def __delitem__(self, key: Any) -> None:
        ask("delitem", self, key)

    def __instancecheck__(self, value: Any) -> bool:
        return isinstance(value, Remote | Copy) and ask("isinstance", value, self)

    def __eq__(self, other: object) -> bool:
        if self is other or not ask("defines", self, "__eq__") or _equals_everything(self):
            return self is other
        return bool(_operate("eq", self, other))

    def __contains__(self, item: Any) -> bool:
        is_iterable = ask("defines", self, "__iter__") or not ask("defines", self, "__contains__")
        return any(each == item for each in iter(self)) if is_iterable else _operate("contains", self, item)

    def __enter__(self) -> NoReturn:
        give_up("a test enters an object of the program's in `with`")

    __exit__ = __enter__

    def __mro_entries__(self, bases: Any) -> NoReturn:
        give_up("a test derives a class from one of the program's")


def _equals_everything(value: Remote) -> bool:
    try:
        return bool(ask("eq", value, os.urandom(8).hex()))
    except Exception:
        return False


def _operate(operation: str, own: Remote, other: Any) -> Any:
    if not isinstance(other, Remote):
        give_up(f"a test applies `{operation}` to an object of the program's and a {type(other).__name__} of its own")
    return ask(f"__{operation}__", own, other)


def _binary(operation: str, method: str) -> Callable[[Remote, Any], Any]:
    def operate(own: Remote, other: Any) -> Any:
        is_defined = isinstance(other, Remote) or ask("defines", own, method)
        return _operate(operation, own, other) if is_defined else NotImplemented

    return operate


for _name in _UNARY:
    setattr(Remote, f"__{_name}__", lambda self, operation=_name: ask(operation, self))
for _name in _BINARY:
    for _method in f"__{_name}__", f"__r{_name}__":
        setattr(Remote, _method, _binary(_name, _method))


class Copy:
    """The plain data or the exception in an object of the program's. Its other attributes are asked for."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return ask("getattr", Remote(vars(self)["_handle"]), name)

    def __missing__(self, key: Any) -> Any:
        return ask("getitem", Remote(vars(self)["_handle"]), key)

    def __str__(self) -> str:
        return ask("str", Remote(vars(self)["_handle"]))


class TestsWire(Wire):
    def __init__(self) -> None:
        super().__init__()
        self.known: dict[int, Any] = {}  # by handle
        self.handles: dict[type, int] = {}  # of the program's exceptions

    def handle_of_subclass(self, value: Any) -> int | None:
        if not isinstance(value, Copy):
            doubts.append(
                f"a test has passed the program a {type(value).__name__}, of which only the plain data crosses"
            )
        return vars(value)["_handle"] if isinstance(value, Copy) else None

    def with_rest(self, plain: Any, handle: int) -> Any:
        if isinstance(self.known.get(handle), int | float | str | tuple):  # so that an enum's member is itself
            return self.known[handle]
        kind = type(type(plain).__name__, (Copy, type(plain)), {})
        copy = kind(plain) if isinstance(plain, int | float | str | tuple | list | dict | set) else plain
        getattr(copy, "__dict__", {})["_handle"] = handle
        return self.known.setdefault(handle, copy) if isinstance(copy, int | float | str | tuple) else copy

    def reference_to(self, value: Any) -> Any:
        if isinstance(value, Remote | Copy):
            return vars(value)["_handle"]
        if isinstance(value, type) and value in self.handles:
            return self.handles[value]
        if callable(value) and getattr(builtins, name := getattr(value, "__name__", ""), None) is value:
            return ["builtins", name]
        give_up(f"a test passes the program a {type(value).__name__} of its own, and only plain data can be passed")

    def referred_to(self, reference: Any) -> Any:
        handle, kind, *about = reference
        if kind == "coroutine":
            return _awaiting(Remote(handle))
        if handle not in self.known:
            own = self._class(handle, *about) if kind == "class" else None
            self.known[handle] = Remote(handle) if own is None else own
        return self.known[handle]

    def _class(self, handle: int, module: str, name: str, bases: list[Any]) -> type | None:
        """One of Python's own that is harmless to hold, or a stand-in for an exception of the program's."""
        if module in _SHARED_MODULES and isinstance(own := getattr(importlib.import_module(module), name, None), type):
            return own if issubclass(own, Exception | SystemExit) or own in _SHARED_TYPES else None
        if not (parents := [each for each in map(self.referred_to, bases) if isinstance(each, type)]):
            return None
        self.handles[stand_in := type(name, (*([] if issubclass(parents[0], Copy) else [Copy]), *parents), {})] = handle
        return stand_in


# Not unittest's or pytest's, with whose exceptions a program could have its tests skipped.
_SHARED_MODULES = (
    "builtins",
    "json.decoder",
    "statistics",
    "decimal",
    "queue",
    "_queue",
    "re",
    "binascii",
    "dataclasses",
)
_SHARED_TYPES = bool, int, float, complex, str, bytes, list, tuple, set, frozenset, dict


async def _awaiting(coroutine: Remote) -> Any:
    return ask("await", coroutine)


wire = TestsWire()
