"""Names for what a Python program hands over in place of a file: a function, or rows of data.

A name is made from the content. So settings stay text, two runs never mistake each other's, and a resume notices a
change. Rows are stored with each run that reads them. A function is not, since it may close over a key.
"""

import contextlib
import dis
import hashlib
import inspect
import json
import os
import pickle
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import cloudpickle

from grpo_cli.errors import UsageError
from grpo_cli.messages import first_line
from grpo_cli.system import files
from grpo_cli.system.plugins import follow_imports_from, is_installed

_NAME = re.compile(r"in-memory-[0-9a-f]{12}(?::\w+)?")
_IN_A_FILE = "Put it in a file, and name it as file.py:name."


@dataclass(frozen=True)
class SentFunction:
    """A function as it goes to a worker, with what the worker could not find out from a file."""

    pickled: bytes
    import_path: list[str]
    quoted: list[str]  # the texts in its code, by which it may read a row's columns

    def load(self) -> Callable[..., Any]:
        sys.path += [folder for folder in self.import_path if folder not in sys.path]
        follow_imports_from(map(Path, self.import_path))  # which the function may make as it runs
        try:
            return pickle.loads(self.pickled)
        except Exception as error:
            raise UsageError(f"it uses what another process cannot find ({first_line(error)}). {_IN_A_FILE}") from None


_functions: dict[str, SentFunction] = {}
_rows: dict[str, str] = {}  # as JSON Lines


def is_name(value: Any) -> bool:
    return isinstance(value, str) and bool(_NAME.fullmatch(value))


def _name_of(content: str) -> str:
    return f"in-memory-{hashlib.sha256(content.encode(errors='replace')).hexdigest()[:12]}"


def add_function(function: Callable[..., Any]) -> str:
    """Takes the function as it is now, with the values that it refers to, and gives its name."""
    inner = getattr(function, "func", function)
    label, reached = getattr(inner, "__name__", type(inner).__name__), dict[int, Any]()
    label = label if label.isidentifier() else "reward"  # a lambda
    try:
        parts = list(_parts(function, reached))
        with contextlib.ExitStack() as undo:
            # Or a worker would import their files, and miss what the program has changed since.
            for module in {
                module for each in reached.values() if (module := inspect.getmodule(each)) and _is_users(module)
            }:
                cloudpickle.register_pickle_by_value(module)
                undo.callback(cloudpickle.unregister_pickle_by_value, module)
            pickled = cloudpickle.dumps(function)
    except Exception as error:
        raise UsageError(f"{label} cannot be sent to a worker process: {first_line(error)}. {_IN_A_FILE}") from None
    name = f"{_name_of(repr(parts))}:{label}"
    _functions[name] = SentFunction(
        pickled, list(map(os.path.abspath, sys.path)), [part for part in parts if isinstance(part, str)]
    )
    return name


def function_named(name: str) -> SentFunction:
    if name not in _functions:
        label = name.partition(":")[2]
        raise UsageError(
            f"The reward {label} was given in Python, and is not stored with a run.\n"
            f"Give it again, as reward={label} in Python, or as reward=file.py:{label} to a command."
        )
    return _functions[name]


def _is_users(module: ModuleType | None) -> bool:
    file = getattr(module, "__file__", None)
    return not is_installed(Path(file)) if file else module is None or module.__name__ == "__main__"


def _parts(value: Any, seen: dict[int, Any]) -> Iterator[Any]:
    """What decides a value's behaviour. Unlike its pickle, it is the same in each process, and has no file's name."""
    if isinstance(value, str | bytes | int | float | None):
        yield value
    elif isinstance(value, set | frozenset):
        yield from sorted((part for each in value for part in _parts(each, dict(seen))), key=repr)
    elif id(value) not in seen:
        seen[id(value)] = value
        for inner in _inside(value):
            yield from _parts(inner, seen)


def _inside(value: Any) -> Iterable[Any]:
    match value:
        case list() | tuple():
            return len(value), *value
        case Mapping():
            return len(value), *value.items()
        case CodeType():
            return value.co_code, value.co_names, value.co_varnames, *value.co_consts
        case ModuleType():
            items = vars(value).items() if _is_users(value) else ()
            return value.__name__, *(item for item in items if not item[0].startswith("__"))
        case partial():
            return value.func, value.args, value.keywords
        case MethodType():
            return value.__func__, value.__self__
        case staticmethod() | classmethod() | property():
            return [value.fget if isinstance(value, property) else value.__func__]
        case FunctionType() if (
            not is_installed(Path(value.__code__.co_filename)) or "<locals>" in value.__code__.co_qualname
        ):
            named = [value.__globals__[name] for name in _names(value.__code__) if name in value.__globals__]
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            return value.__code__, value.__defaults__, value.__kwdefaults__, *cells, *named
        case type() if _is_users(inspect.getmodule(value)):
            own = (item for item in vars(value).items() if isinstance(item[1], FunctionType) or item[0][0] != "_")
            return *own, *value.__bases__
        case type() | FunctionType():
            return [value.__qualname__]
    if _is_users(inspect.getmodule(type(value))) and hasattr(value, "__dict__"):
        return type(value), vars(value)
    return [cloudpickle.dumps(value)]


def _names(code: CodeType) -> list[str]:
    own = (each.argval for each in dis.get_instructions(code) if each.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    return [*own, *(name for each in code.co_consts if isinstance(each, CodeType) for name in _names(each))]


def add_rows(rows: Iterable[Mapping[str, Any]]) -> str:
    """Takes a list of dicts, a `datasets.Dataset` or a pandas frame, and gives its name."""

    def plain(cell: Any) -> Any:
        if hasattr(cell, "tolist"):  # numpy's
            return cell.tolist()
        raise UsageError(f"data= has a cell of the type {type(cell).__name__}. Make it text, a number or a list.")

    lines = []
    for number, row in enumerate(rows.to_dict("records") if hasattr(rows, "iterrows") else rows, 1):  # type: ignore[attr-defined]
        if not isinstance(row, Mapping):
            raise UsageError(f'data=: row {number} is no dict. Write [{{"question": "...", "answer": "..."}}, ...].')
        lines.append(files.json_line(json.loads(json.dumps(dict(row), default=plain))))  # in which NaN is null
    name = _name_of(text := "".join(lines))
    _rows[name] = text
    return name


def _rows_text(name: str) -> str:
    if name not in _rows:
        raise UsageError(f"The rows {name} were given in Python. Give them again, or name a run's data/{name}.jsonl.")
    return _rows[name]


def rows_named(name: str) -> Iterator[dict[str, Any]]:
    return map(json.loads, _rows_text(name).splitlines())


def store_rows(names: Iterable[Any], folder: Path) -> None:
    """Writes the rows of those names that stand for any."""
    for name in (name for name in names if is_name(name) and name in _rows):
        files.write_text(folder / f"{name}.jsonl", _rows[name])


def restore_rows(folder: Path) -> None:
    for file in folder.glob("in-memory-*.jsonl"):
        if _name_of(text := file.read_text(errors="replace")) != file.stem:
            raise UsageError(f"{file} has changed since the run stored it. Restore it, or move it away.")
        _rows[file.stem] = text
