"""Reads a row's tests, in the shapes of the usual data sets."""

import ast
import base64
import contextlib
import io
import json
import pickle
import re
import warnings
import zlib
from dataclasses import dataclass
from typing import Any

from grpo_cli.columns import plain_name, structured, value_at
from grpo_cli.records import Problem

# The first tier that a row has counts, with all of its columns: the hidden tests and the shown ones.
_TIERS = (
    *((name,) for name in ("test_list", "test", "tests", "test_cases", "unit_tests", "test_code", "input_output")),
    ("official_tests",),
    ("public_test_cases", "private_test_cases"),
    ("public_tests", "private_tests", "generated_tests"),
    ("verification_info",),
    ("assertion",),
)
TEST_COLUMNS = tuple(name for tier in _TIERS for name in tier)
_REFERENCE_COLUMNS = "code", "canonical_solution", "solutions", "solution", "gold_standard_solution"
_NOT_COMPARED = "generated_checker", "interaction_format"  # a problem with many right outputs, or with a dialogue
_FURTHER = "entry_point", "test_setup_code", "test_imports", "metadata", "reward_model", "input_mode"
COLUMNS = (*TEST_COLUMNS, *_REFERENCE_COLUMNS, *_NOT_COMPARED, *_FURTHER)
_WRAPPERS = "tests", "test_cases", "functional", "pytest", "assert_case"
DEFINED = re.compile(r"^(?:async )?(?:def|class) (\w+)", re.MULTILINE)
_METHOD = re.compile(r"^class Solution\b.*\n(?:.*\n)*?[ \t]+def (?!_)(\w+)\(", re.MULTILINE)
_LARGEST_PACKED = 1 << 28  # bytes


@dataclass(frozen=True)
class Streams:
    """What a program must print when it reads this input."""

    stdin: str
    stdout: str


@dataclass(frozen=True)
class Tests:
    cases: list[str | Streams]  # a script that calls the program, or its input and output
    given: str = ""  # goes before the program, as HumanEval's prompt does: imports, helpers, and the function's head
    setup: str = ""  # runs before each script
    targets: tuple[str, ...] = ()  # the names that the program must define, as far as they are known
    may_supply: tuple[str, ...] | None = (
        None  # all that a script may take from the program, if the row's solution tells
    )
    named: tuple[str, ...] = ()  # the words of the question
    are_calls: bool = False  # of a function with given arguments, as on LeetCode


def tests_of(problem: Problem) -> Tests | None:
    """None if the row has none that can be read."""
    cells = {plain_name(name): cell for name, cell in problem.columns.items()}
    if any(cells.get(name) for name in _NOT_COMPARED) or cells.get("input_mode") == "file":
        return None
    tiers = ([cells[name] for name in tier if cells.get(name)] for tier in _TIERS)
    found = [
        _unwrapped(cell) for cell in next(filter(None, tiers), [value_at(cells, ("reward_model", "ground_truth"))])
    ]
    if (pairs := [_pairs_in(cell) for cell in found]) and None not in pairs:
        return _of_pairs([pair for own in pairs for pair in own or ()], cells, problem)
    scripts = [found[0]] if isinstance(found[0], str) else found[0]
    if not isinstance(scripts, list) or not scripts or not all(isinstance(each, str) for each in scripts):
        return None
    return _of_scripts(scripts, cells, problem) if all(map(_may_check, scripts)) else None


def _unwrapped(cell: Any) -> Any:
    """The tests themselves, out of any JSON text and any object around them."""
    if isinstance(cell, str) and re.fullmatch(r"eJ[\w+/=]{20,}", cell):
        cell = _unpacked(cell)
    cell = structured(structured(structured(cell, '"'), "["), "{")
    inner = next((cell[name] for name in _WRAPPERS if cell.get(name)), None) if isinstance(cell, dict) else None
    return cell if inner is None else _unwrapped(inner)


class _OnlyText(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(name)


def _unpacked(cell: str) -> Any:
    """LiveCodeBench's hidden tests are JSON text that is pickled, compressed and in base 64."""
    with contextlib.suppress(ValueError, EOFError, zlib.error, pickle.UnpicklingError):
        return _OnlyText(io.BytesIO(zlib.decompressobj().decompress(base64.b64decode(cell), _LARGEST_PACKED))).load()
    return None


def _pairs_in(cell: Any) -> list[dict[str, Any]] | None:
    """A list of objects with `input` and `output`, from that or from an object with a list of each."""
    if isinstance(cell, dict):
        inputs, outputs = (cell.get(f"{name}s", cell.get(name)) for name in ("input", "output"))
        if isinstance(inputs, list) and isinstance(outputs, list) and len(inputs) == len(outputs):
            return [cell | {"input": given, "output": wanted} for given, wanted in zip(inputs, outputs, strict=True)]
    are_pairs = isinstance(cell, list) and all(isinstance(e, dict) and {"input", "output"} <= set(e) for e in cell)
    return cell if are_pairs else None


def _of_pairs(pairs: list[dict[str, Any]], cells: dict[str, Any], problem: Problem) -> Tests | None:
    if not pairs:
        return None
    first, kind = pairs[0], pairs[0].get("testtype") or pairs[0].get("type")
    function = first.get("fn_name") or value_at(first, ("metadata", "func_name"))
    function = function or value_at(cells, ("metadata", "func_name"))
    if not function and kind in ("functional", "function_call"):
        starter = str(cells.get("starter_code") or "")
        if not (function := next(iter(_METHOD.findall(starter or problem.question) or DEFINED.findall(starter)), None)):
            return None
    if not function or kind in ("stdin", "stdin_stdout"):
        return Tests(
            [Streams(_as_text(pair["input"], "stdin"), _as_text(pair["output"], "stdout")[:-1]) for pair in pairs]
        )
    try:
        calls = [json.dumps(_as_call(pair["input"], pair["output"])) for pair in pairs]
    except ValueError:
        return None
    return Tests([f"check_call({function!r}, {call!r})" for call in calls], targets=(function,), are_calls=True)


def _as_call(given: Any, wanted: Any) -> tuple[Any, Any]:
    """The arguments and the result. LiveCodeBench writes each of them as a line of JSON."""
    if not isinstance(given, str):
        return given if isinstance(given, list) else [given], wanted
    if isinstance(wanted, str):
        with contextlib.suppress(ValueError):
            wanted = json.loads(wanted)
    return [json.loads(line) for line in given.split("\n") if line.strip()], wanted


def _as_text(lines: Any, stream: str) -> str:
    """Every line ends, the last one too."""
    lines = lines.get(stream, lines) if isinstance(lines, dict) else lines
    text = "".join(str(line).removesuffix("\n") + "\n" for line in lines) if isinstance(lines, list) else str(lines)
    return text.removesuffix("\n") + "\n" if text else text


def _of_scripts(scripts: list[str], cells: dict[str, Any], problem: Problem) -> Tests | None:
    imports, entry = structured(cells.get("test_imports"), "[") or [], cells.get("entry_point")
    setup = "\n".join([*([imports] if isinstance(imports, str) else imports), cells.get("test_setup_code") or ""])
    reference = reference_of(problem) or ""
    named = tuple(set(re.findall(r"\w+", problem.question)))
    words = (*named, *re.findall(r"\w+", reference)) if DEFINED.search(reference) else None
    if not entry:
        if any(re.findall(r"(def )?\bcheck\(", each) == ["def "] for each in scripts):
            return None  # HumanEval's form, with no word of what to check
        return Tests(list(scripts), "", setup, tuple(DEFINED.findall(reference)), words, named)
    head, target = cells.get("prompt"), re.split(r"\W", entry)[0]  # LeetCodeDataset's is Solution().name
    is_code = isinstance(head, str) and DEFINED.search(head) and parsed(head)
    checked = [f"{each}\ncheck({entry})" if "check" in DEFINED.findall(each) else each for each in scripts]
    return Tests(list(checked), str(head) if is_code else "", setup, (target,), words, named)


def parsed(source: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings(action="ignore"):  # as of an escape such as \d in a test's text
            compile(tree := ast.parse(source), "tests", "exec")  # which alone finds a stray `return`
            return tree
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _may_check(script: str) -> bool:
    """An answer such as 42 or x + 1 is Python too."""
    return "(" in script and parsed(script) is not None


def reference_of(problem: Problem) -> str | None:
    """The data's own solution. It only shows the names that the tests ask for, and serves as the trial response."""
    cells = {plain_name(name): cell for name, cell in problem.columns.items()}
    found = structured(next((cells[name] for name in _REFERENCE_COLUMNS if cells.get(name)), None), "[")
    found = found[0] if isinstance(found, list) and found else found
    return found if isinstance(found, str) else None
