"""Reads a row's tests, in the shapes of MBPP, HumanEval and APPS, and finds the program in a response."""

import json
import re
from dataclasses import dataclass
from typing import Any

from grpo_cli.columns import plain_name, structured
from grpo_cli.records import Problem

TEST_COLUMNS = "test_list", "test", "tests", "test_cases", "unit_tests", "input_output"
_REFERENCE_COLUMNS = "code", "canonical_solution", "solutions", "solution"
COLUMNS = (*TEST_COLUMNS, *_REFERENCE_COLUMNS, "entry_point", "test_setup_code", "test_imports")
_FENCED = re.compile(
    r"^ {0,3}```[ \t]*(?:python3?|py)?[ \t]*\r?\n(.*?)^ {0,3}```|^ {0,3}```\w.*?^ {0,3}```", re.M | re.S | re.I
)
_DEFINED = re.compile(r"^(?:def|class) (\w+)", re.MULTILINE)


@dataclass(frozen=True)
class Streams:
    """What a program must print when it reads this input."""

    stdin: str
    stdout: str


@dataclass(frozen=True)
class Tests:
    cases: list[str | Streams]  # a script that calls the program, or its input and output
    given: str = ""  # HumanEval's prompt: imports, helpers, and the function's head
    setup: str = ""  # runs before each script
    targets: tuple[str, ...] = ()  # the names that the program must define, as far as they are known


def tests_of(problem: Problem) -> Tests | None:
    """None if the row has none that can be read."""
    cells = {plain_name(name): cell for name, cell in problem.columns.items()}
    cell = next((cells[name] for name in TEST_COLUMNS if cells.get(name)), None)
    cell, entry = structured(structured(cell, "["), "{"), cells.get("entry_point")
    if isinstance(cell, dict):
        return _pairs(cell.get("inputs"), cell.get("outputs"), cell.get("fn_name"))
    if isinstance(cell, list) and all(isinstance(each, dict) and {"input", "output"} <= set(each) for each in cell):
        return _pairs([each["input"] for each in cell], [each["output"] for each in cell], None)
    scripts = [cell] if isinstance(cell, str) else cell
    if not isinstance(scripts, list) or not scripts or not all(isinstance(each, str) for each in scripts):
        return None
    imports = structured(cells.get("test_imports"), "[") or []
    setup = "\n".join([*([imports] if isinstance(imports, str) else imports), cells.get("test_setup_code") or ""])
    if not entry:
        return Tests(list(scripts), setup=setup, targets=tuple(_DEFINED.findall(reference_of(problem) or "")))
    head = cells.get("prompt")
    given = head if isinstance(head, str) and entry in _DEFINED.findall(head) and _compiles(head) else ""
    checked = [f"{each}\ncheck({entry})" if "check" in _DEFINED.findall(each) else each for each in scripts]
    return Tests(list(checked), given, setup, (entry,))


def _pairs(inputs: Any, outputs: Any, function: str | None) -> Tests | None:
    if not (isinstance(inputs, list) and isinstance(outputs, list) and 0 < len(inputs) == len(outputs)):
        return None
    pairs = list(zip(inputs, outputs, strict=True))
    if not function:
        return Tests([Streams(_as_text(given), _as_text(wanted)) for given, wanted in pairs])
    return Tests([f"check_call({function!r}, {json.dumps(pair)!r})" for pair in pairs], targets=(function,))


def _as_text(lines: Any) -> str:
    return "\n".join(map(str, lines)) if isinstance(lines, list) else str(lines)


def _compiles(source: str) -> bool:
    try:
        compile(source, "prompt", "exec")
    except (SyntaxError, ValueError):
        return False
    return True


def reference_of(problem: Problem) -> str | None:
    """The data's own solution. It only shows the names that the tests ask for, and serves as the trial response."""
    cells = {plain_name(name): cell for name, cell in problem.columns.items()}
    found = structured(next((cells[name] for name in _REFERENCE_COLUMNS if cells.get(name)), None), "[")
    found = found[0] if isinstance(found, list) and found else found
    return found if isinstance(found, str) else None


def program_in(text: str, tests: Tests) -> str:
    """The last block of Python that defines something that the tests call, or else the last, or the whole text."""
    blocks = [found[1] for found in _FENCED.finditer(text) if found[1]] or [text]
    if not isinstance(tests.cases[0], Streams):
        defining = [each for each in blocks if _DEFINED.search(each)]
        blocks = [each for each in defining if set(_DEFINED.findall(each)) & set(tests.targets)] or defining or blocks
    # A future import must come first, and HumanEval's prompt may be followed by a whole function or by its body.
    futures = "".join(f"{line}\n" for line in blocks[-1].splitlines() if line.startswith("from __future__"))
    return (
        futures + tests.given + "\n" + re.sub(r"(?m)^from __future__.*$", "", blocks[-1]) if tests.given else blocks[-1]
    )


def prints_the_same(given: str, wanted: str) -> bool:
    """Line by line, whatever the spaces around and between the words."""
    return [line.split() for line in given.strip().splitlines()] == [
        line.split() for line in wanted.strip().splitlines()
    ]
