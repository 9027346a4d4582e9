"""Finds the rows of an Arrow table that repeat an earlier one, without making Python objects of them.

DAPO-Math-17k holds each of its problems a hundred times, and converting and parsing a row costs far more than
comparing it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


@dataclass(slots=True)
class Repeat:
    """Stands for a row whose compared columns equal those of the row numbered `first`."""

    first: int
    read: Callable[[], Any]


@dataclass
class RepeatFinder:
    columns: tuple[str, ...] = ()  # to compare; the reader of the rows names them once it has seen some
    _first_rows: dict[int, int] = field(default_factory=dict)

    def first_rows(self, batch: Any, start: int) -> list[int]:
        """For each row of the batch, numbered from `start`, the number of the first row that equals it."""
        numbers = range(start, start + len(batch))
        if not self.columns:
            return list(numbers)
        try:
            keys = _joined([_as_text(batch.column(name)) for name in self.columns]).to_pylist()
        except _NotComparable:
            return list(numbers)
        return list(map(self._first_rows.setdefault, map(hash, keys), numbers))


class _NotComparable(Exception):
    """The column's type has no exact form as text here, so its rows are compared after parsing."""


def _joined(texts: list[Any]) -> Any:
    import pyarrow.compute

    return pyarrow.compute.binary_join_element_wise(*texts, "")


def _as_text(column: Any) -> Any:
    """Each value as a text that starts with its length, so that joined texts are equal only for equal values."""
    import pyarrow
    from pyarrow import compute, types

    if isinstance(column, pyarrow.ChunkedArray):
        column = column.combine_chunks()
    kind = column.type
    if types.is_struct(kind) and kind.num_fields:
        text = compute.if_else(column.is_valid(), _joined([_as_text(part) for part in column.flatten()]), None)
    elif types.is_list(kind):
        items = pyarrow.ListArray.from_arrays(column.offsets, _as_text(column.values))
        text = compute.if_else(column.is_valid(), compute.binary_join(items, ""), None)
    elif any(is_a(kind) for is_a in (types.is_string, types.is_large_string, types.is_integer, types.is_null)):
        text = column.cast("string")
    else:
        raise _NotComparable
    return compute.binary_join_element_wise(compute.binary_length(text).cast("string"), text, ":").fill_null("-")
