"""Runs in the program's sandbox, which holds no test: loads the program, and does what the tests ask of it."""

import operator
import sys
import types
from pathlib import Path
from typing import Any

from wire import Wire

_OPERATIONS: dict[str, Any] = {
    "call": lambda function, arguments, keywords: (function(*arguments, **keywords), arguments),
    **{each.__name__: each for each in (getattr, setattr, bool, len, iter, next, str, operator.getitem)},
}


def main() -> None:
    objects: dict[int, Any] = {}

    def handle_of(value: Any) -> int:
        objects[id(value)] = value
        return id(value)

    wire = Wire(handle_of, objects.__getitem__)
    program = sys.modules["solution"] = types.ModuleType("solution")
    exec(compile(Path(__file__).with_name("solution.py").read_text(), "solution.py", "exec"), vars(program))
    wire.send(program)
    while True:
        operation, *operands = wire.receive()
        try:
            wire.send((None, _OPERATIONS[operation](*operands)))
        except Exception as error:
            kind = next(each for each in type(error).__mro__ if each.__module__ == "builtins")
            wire.send((kind.__name__, str(error)))


if __name__ == "__main__":
    main()
