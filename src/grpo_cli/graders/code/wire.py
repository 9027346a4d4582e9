"""The line between the tests' sandbox and the program's. It is copied into both, and imports nothing of ours.

Only plain data crosses it, as JSON. Any other object stays with the program, and the tests get a handle on it. So a
program cannot pass with an object that claims to equal everything, nor run any code beside the tests.

A list, a dict or a set has one twin on the other side, and each message brings the twins up to date. So a change in
place is seen, and what is one object here is one object there.
"""

import json
import operator
import socket
import sys
from collections import Counter, OrderedDict, deque
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from itertools import accumulate, chain
from typing import Any

_PLAIN = {type(None), bool, int, float, str}
_CHANGEABLE: dict[str, Any] = {kind.__name__: kind for kind in (list, set, bytearray, Counter, OrderedDict, dict)}
# Each with the arguments that make it again, and what takes those.
_VALUES: dict[str, tuple[Any, Any, Any]] = {
    **{kind.__name__: (kind, list, lambda *items, kind=kind: kind(items)) for kind in (tuple, frozenset)},
    **{kind.__name__: (kind, lambda value: [str(value)], kind) for kind in (complex, Decimal, Fraction)},
    **{kind.__name__: (kind, lambda value: [value.isoformat()], kind.fromisoformat) for kind in (datetime, date, time)},
    "timedelta": (timedelta, operator.attrgetter("days", "seconds", "microseconds"), timedelta),
    "range": (range, operator.attrgetter("start", "stop", "step"), range),
    "bytes": (bytes, lambda value: [value.hex()], bytes.fromhex),
    "int": (int, lambda value: [int.__int__(value)], int),
    "float": (float, lambda value: [float.__float__(value)], float),
    "str": (str, lambda value: [str.__str__(value)], str),
}
_KEPT_ITEMS = 20_000  # in the twins of earlier calls, each of which is looked through at every message


class Wire:
    """`records` are the classes that both sides define, such as a ListNode. Their objects have twins too."""

    def __init__(self) -> None:
        sys.set_int_max_str_digits(0)
        self.stream = socket.socket(fileno=int(sys.argv.pop(1))).makefile("rw", encoding="utf-8")
        self.records: dict[str, type] = {}
        self._twins: dict[int, tuple[Any, list[Any]]] = {}  # by number, each with its items at the last message
        self._numbers: dict[int, int] = {}  # by id
        self._count, self._due, self._parted = 0, list[int](), list[int]()

    def reference_to(self, value: Any) -> Any:
        """What stands for an object that is no plain data."""
        raise NotImplementedError

    def referred_to(self, reference: Any) -> Any:
        raise NotImplementedError

    def handle_of_subclass(self, value: Any) -> int | None:
        """A handle for the rest of an object of which only the plain data crosses, as a named tuple's fields are."""
        return None

    def with_rest(self, plain: Any, handle: int) -> Any:
        return plain

    def send(self, value: Any) -> None:
        self._due = [number for number, (own, items) in self._twins.items() if not _are_same(_items(own), items)]
        body, contents = self._encoded(value), []
        for number in self._due:  # which grows meanwhile
            own = self._twins[number][0]
            self._twins[number] = own, (items := _items(own))
            contents.append([number, self._kind_of(own), [e if type(e) in _PLAIN else self._encoded(e) for e in items]])
        self.stream.write(json.dumps([body, contents, self._parted]) + "\n")
        self._parted = []
        self.stream.flush()

    def receive(self) -> Any:
        body, contents, parted = json.loads(self.stream.readline())
        self._part(parted)
        for number, kind, _ in contents:
            if number not in self._twins:
                self._pair(self._empty(*kind), number)
        for number, _, items in reversed(contents):
            _fill(own := self._twins[number][0], [self._decoded(e) if type(e) is list else e for e in items])
            self._twins[number] = own, _items(own)
        return self._decoded(body)

    def part_old_twins(self) -> None:
        """Keeps the latest of those that this side still holds. The next message tells the other side."""
        for number in list(self._twins):
            if sys.getrefcount(self._twins[number][0]) <= 2 and _are_same(
                _items(self._twins[number][0]), self._twins[number][1]
            ):
                self._part([number])
                self._parted.append(number)
        sizes = accumulate(len(items) + 200 for _, items in reversed(self._twins.values()))
        old = [number for number, size in zip(reversed(self._twins), sizes, strict=True) if size > _KEPT_ITEMS]
        self._part(old)
        self._parted += old

    def _part(self, numbers: list[int]) -> None:
        for number in numbers:
            del self._numbers[id(self._twins.pop(number)[0])]

    def _pair(self, own: Any, number: int) -> None:
        self._twins[number], self._numbers[id(own)], self._count = (own, []), number, max(self._count, number + 1)

    def _kind_of(self, value: Any) -> list[Any] | None:
        """How its twin is made, if it can have one."""
        kind = type(value)
        if self.records.get(kind.__name__) is kind:
            return ["record", kind.__name__]
        if kind.__name__ == "ndarray" and value.dtype.kind in "biufcU":
            return ["ndarray", value.shape, value.dtype.str]
        if kind is deque:
            return ["deque", value.maxlen]
        if kind.__module__ == "solution" and any(map(callable, vars(kind).values())):
            return None  # a copy would lack its own methods
        name = next((name for name, base in _CHANGEABLE.items() if isinstance(value, base)), None)
        return [name, None if kind is _CHANGEABLE[name] else self.handle_of_subclass(value)] if name else None

    def _empty(self, name: str, *about: Any) -> Any:
        if name == "record":
            return object.__new__(self.records[about[0]])
        if name == "ndarray":
            import numpy

            return numpy.zeros(*about)
        if name == "deque":
            return deque(maxlen=about[0])
        return _CHANGEABLE[name]() if about[0] is None else self.with_rest(_CHANGEABLE[name](), about[0])

    def _encoded(self, value: Any) -> Any:
        if type(value).__module__ == "numpy" and getattr(value, "shape", None) == ():
            value = value.item()
        if type(value) in _PLAIN:
            return value
        if id(value) not in self._numbers and self._kind_of(value):
            self._due.append(self._count)
            self._pair(value, self._count)
        if id(value) in self._numbers:
            return ["twin", self._numbers[id(value)]]
        for name, (kind, taken_apart, _) in _VALUES.items():
            if isinstance(value, kind):
                rest = None if type(value) is kind else self.handle_of_subclass(value)
                return [name, [self._encoded(each) for each in taken_apart(value)], rest]
        return ["reference", self.reference_to(value)]

    def _decoded(self, value: Any) -> Any:
        if not isinstance(value, list):
            return value
        name, content, *rest = value
        if name in ("twin", "reference"):
            return self._twins[content][0] if name == "twin" else self.referred_to(content)
        plain = _VALUES[name][2](*map(self._decoded, content))
        return plain if rest[0] is None else self.with_rest(plain, rest[0])


def _items(value: Any) -> list[Any]:
    if type(value).__name__ == "ndarray":
        return value.ravel().tolist()
    if isinstance(value, list | set | deque | bytearray):
        return list(value)
    return list(chain.from_iterable((value if isinstance(value, dict) else vars(value)).items()))


def _are_same(items: list[Any], others: list[Any]) -> bool:
    return len(items) == len(others) and all(map(operator.is_, items, others))


def _fill(value: Any, items: list[Any]) -> None:
    if type(value).__name__ == "ndarray":
        value.flat[:] = items
    elif isinstance(value, list | set | deque | bytearray):
        value.clear()
        value.update(items) if isinstance(value, set) else value.extend(items)
    else:
        (mapping := value if isinstance(value, dict) else vars(value)).clear()
        for key, item in zip(items[::2], items[1::2], strict=True):
            mapping[key] = item
