"""The line between the tests' sandbox and the program's. It is copied into both, and imports nothing of ours.

Only plain data crosses it, as JSON. Any other object stays with the program, and the tests get a handle on it. So a
program cannot pass with an object that claims to equal everything, nor run any code beside the tests.
"""

import json
import socket
import sys
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import Any

_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset, deque)}
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (Counter, OrderedDict, dict)}
_SPELT: dict[str, Any] = {kind.__name__: kind for kind in (complex, Decimal, Fraction)}
_TYPES = {kind.__name__: kind for kind in (bool, int, float, str, list, tuple, set, dict)}


class Wire:
    def __init__(self, handle_of: Callable[[Any], int], object_of: Callable[[int], Any]) -> None:
        sys.set_int_max_str_digits(0)
        self.handle_of, self.object_of = handle_of, object_of
        self.stream = socket.socket(fileno=int(sys.argv.pop(1))).makefile("rw", encoding="utf-8")

    def send(self, value: Any) -> None:
        line = json.dumps(self._encoded(value))
        self.stream.write(line + "\n")
        self.stream.flush()

    def receive(self) -> Any:
        return self._decoded(json.loads(self.stream.readline()))

    def _encoded(self, value: Any) -> Any:
        if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
            value = value.tolist()
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, type) and value in _TYPES.values():
            return ["type", value.__name__]
        if isinstance(value, bytes | bytearray):
            return ["bytes", value.hex()]
        for name, kind in (_COLLECTIONS | _MAPPINGS | _SPELT).items():
            if isinstance(value, kind) and name in _SPELT:
                return [name, str(value)]
            if isinstance(value, kind):
                return [name, [self._encoded(each) for each in (value.items() if name in _MAPPINGS else value)]]
        return ["handle", self.handle_of(value)]

    def _decoded(self, value: Any) -> Any:
        if not isinstance(value, list):
            return value
        name, content = value
        if name in _MAPPINGS:
            return _MAPPINGS[name](dict(map(self._decoded, content)))
        if name in _COLLECTIONS:
            return _COLLECTIONS[name](map(self._decoded, content))
        return {"bytes": bytes.fromhex, "handle": self.object_of, "type": _TYPES.get, **_SPELT}[name](content)
