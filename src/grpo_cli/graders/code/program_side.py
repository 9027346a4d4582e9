"""Runs in the program's sandbox, which holds no test: loads the program, and does what the tests ask of it."""

import contextlib
import io
import operator
import sys
import types
from pathlib import Path
from typing import Any

from wire import Wire


def _awaited(coroutine: Any) -> Any:
    import asyncio

    return asyncio.run(coroutine)


_OPERATIONS: dict[str, Any] = {
    "call": lambda function, arguments, keywords: function(*arguments, **dict(keywords)),
    "await": _awaited,
    "defines": lambda value, method: getattr(type(value), method, None) not in (None, getattr(object, method, None)),
    **{each.__name__: each for each in (getattr, setattr, isinstance, bool, len, iter, next, str, repr, hash)},
    **{each.__name__: each for each in (int, float, abs, reversed)},
}


class ProgramsWire(Wire):
    def __init__(self) -> None:
        super().__init__()
        self.objects: dict[int, Any] = {}

    def handle_of_subclass(self, value: Any) -> int:
        self.objects[id(value)] = value
        return id(value)

    def reference_to(self, value: Any) -> Any:
        """A handle, and for a class what the tests need to find it or to catch it."""
        handle = self.handle_of_subclass(value)
        if not isinstance(value, type):
            return [handle, "coroutine" if isinstance(value, types.CoroutineType) else "object"]
        bases = [self.reference_to(base) for base in value.__bases__ if issubclass(base, Exception)]
        return [handle, "class", value.__module__, value.__name__, bases]

    def referred_to(self, reference: Any) -> Any:
        return (
            self.objects[reference] if isinstance(reference, int) else getattr(sys.modules[reference[0]], reference[1])
        )

    def with_rest(self, plain: Any, handle: int) -> Any:
        return self.objects[handle]


def main() -> None:
    wire = ProgramsWire()
    program = sys.modules["solution"] = types.ModuleType("solution")
    exec(compile(Path(__file__).with_name("solution.py").read_text(), "solution.py", "exec"), vars(program))
    wire.send(program)
    wire.records = {name: getattr(program, name) for name in wire.receive()}
    while True:
        operation, *operands = wire.receive()
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            try:
                outcome: tuple[Any, Any] = None, (_OPERATIONS.get(operation) or getattr(operator, operation))(*operands)
            except (Exception, SystemExit) as error:
                outcome = (type(error), error.args, str(error)), error
        wire.send((*outcome, printed.getvalue()))


if __name__ == "__main__":
    main()
