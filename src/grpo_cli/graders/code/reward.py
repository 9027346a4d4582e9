"""Reads a row's tests, in the shapes of MBPP, HumanEval and APPS, and finds the program in a response."""

import json
import math
import re
import socket
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from grpo_cli.columns import plain_name, structured
from grpo_cli.graders.base import Bounds, BuiltIn, Response, Traits, Verdict
from grpo_cli.graders.math.extraction import after_reasoning
from grpo_cli.messages import shorten
from grpo_cli.records import Problem
from grpo_cli.system.sandbox.running import MAIN, Outcome, Sandbox, probe, run, started

TEST_COLUMNS = "test_list", "test", "tests", "test_cases", "unit_tests", "input_output"
_REFERENCE_COLUMNS = "code", "canonical_solution", "solutions", "solution"
COLUMNS = (*TEST_COLUMNS, *_REFERENCE_COLUMNS, "entry_point", "test_setup_code", "test_imports")
# Code within a line, which is skipped; or a block, with the indent of its fence, its label and its closing fence.
_FENCED = re.compile(r"```[^\n`]+```|(^[ \t]+)?```[ \t]*([\w+-]*)[ \t]*\r?\n(.*?)(```|\Z)", re.MULTILINE | re.DOTALL)
_READS_INPUT = re.compile(r"\binput\b|\bstdin\b|\bopen\(0")
# APPS's starter code uses these without importing them, as LeetCode allows.
_USUAL_IMPORTS = """import bisect, collections, fractions, functools, heapq, itertools, math, random, re, string, sys
from typing import *
from collections import *
from functools import *
from heapq import *
from itertools import *
from math import ceil, exp, floor, gcd, inf, log, log2, sqrt
"""
_DEFINED = re.compile(r"^(?:def|class) (\w+)", re.MULTILINE)
_STARTING_SECONDS = 2  # for a test's sandboxes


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
    if not all(map(_compiles, scripts)):
        return None
    imports = structured(cells.get("test_imports"), "[") or []
    setup = "\n".join([*([imports] if isinstance(imports, str) else imports), cells.get("test_setup_code") or ""])
    if not entry:
        if any(re.findall(r"(def )?\bcheck\(", each) == ["def "] for each in scripts):
            return None  # HumanEval's form, with no word of what to check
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
    calls: list[str | Streams] = [f"check_call({function!r}, {json.dumps(pair)!r})" for pair in pairs]
    return Tests(calls, _USUAL_IMPORTS, targets=(function,))


def _as_text(lines: Any) -> str:
    return "\n".join(map(str, lines)) if isinstance(lines, list) else str(lines)


def _compiles(source: str) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):  # as of an escape such as \d in a test's text
            compile(source, "tests", "exec")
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
    """The last block of Python that defines what the tests call, or that reads their input; or else the last."""
    blocks = _python_blocks(text)
    if isinstance(tests.cases[0], Streams):
        fitting = [each for each in blocks if _READS_INPUT.search(each)]
    else:
        defining = [each for each in blocks if _DEFINED.search(each)]
        fitting = [each for each in defining if set(_DEFINED.findall(each)) & set(tests.targets)] or defining
    program = (fitting or blocks)[-1]
    if not (tests.given and program.strip()):
        return program
    # A future import must come first, and HumanEval's prompt may be followed by a whole function or by its body.
    futures = "".join(f"{line}\n" for line in program.splitlines() if line.startswith("from __future__"))
    return futures + tests.given + "\n" + re.sub(r"(?m)^from __future__.*$", "", program)


def _python_blocks(text: str) -> list[str]:
    """The blocks that are labelled as Python, or else those with no label, or else the text up to any fence."""
    labelled, unlabelled = [], []
    for indent, label, code, closing in _FENCED.findall(text):
        code = re.sub(rf"(?m)^{indent}", "", code)
        if label.lower() in ("python", "python3", "py"):
            labelled.append(code if closing else code.partition("</answer>")[0])
        elif closing and not label:
            unlabelled.append(code)
    bare = text.rpartition("<answer>")[2].partition("</answer>")[0].partition("```")[0]
    return labelled or unlabelled or [bare]


def prints_the_same(given: str, wanted: str) -> bool:
    """Line by line, whatever the spaces around and between the words."""
    ours, theirs = ([line.split() for line in text.strip().splitlines()] for text in (given, wanted))
    return list(map(len, ours)) == list(map(len, theirs)) and all(map(_same_word, given.split(), wanted.split()))


def _same_word(given: str, wanted: str) -> bool:
    """Where a number with a decimal point is wanted, it may be off by a millionth, as on contest sites."""
    if given == wanted or not (re.fullmatch(r"-?\d+\.\d+", wanted) and re.fullmatch(r"-?\d+\.?\d*(e-?\d+)?", given)):
        return given == wanted
    return math.isclose(float(given), float(wanted), rel_tol=1e-6, abs_tol=1e-6)


class Code(BuiltIn):
    """1 if the program passes all tests."""

    name = "code"
    needs = "tests"
    runs_a_check = uses_sandbox = True
    credit: Literal["all", "share"] = "all"
    """Whether `code` gives 1 only if all tests pass, or the share of them that do."""

    @property
    def traits(self) -> Traits:
        return Traits(needs_answer=False, takes_one_response=True, reads=frozenset(COLUMNS))

    def load(self, bounds: Bounds) -> None:
        probe(bounds.sandbox, "reward=code")

    def is_lacking_in(self, problem: Problem) -> bool:
        return tests_of(problem) is None

    def seconds_for(self, response: Response, bounds: Bounds) -> float:
        """Enough for every test to reach its own limit: a slow program must get its 0, and not go unscored."""
        tests = tests_of(response.problem)
        return bounds.seconds + len(tests.cases if tests else ()) * (bounds.sandbox.clock_seconds + _STARTING_SECONDS)

    def right_response(self, problem: Problem, draft: str) -> str:
        return f"```python\n{reference}\n```" if (reference := reference_of(problem)) else draft

    def verdict_on(self, response: Response, bounds: Bounds) -> Verdict:
        if not (tests := tests_of(response.problem)):
            return Verdict()
        if not (program := program_in(after_reasoning(response.whole_text), tests)).strip():
            return Verdict(0.0, answered=False)
        faults = []
        for number, case in enumerate(tests.cases, 1):
            if isinstance(case, Streams):
                fault = _fault_in_output(program, case, bounds.sandbox)
            else:
                fault = _fault_in_calls(program, case, tests, bounds.sandbox)
            if fault:
                faults.append(f"test {number}: {shorten(fault, 200)}")
            if fault and self.credit == "all":
                return Verdict(0.0, logged={"code": faults[0]})
        return Verdict(1 - len(faults) / len(tests.cases), logged={"code": faults[0] if faults else "passed"})


def _fault_in_output(program: str, case: Streams, sandbox: Sandbox) -> str | None:
    outcome = run(sandbox, program, case.stdin)
    wrong = f"wrong output {shorten(outcome.stdout, 60)!r}, not {shorten(case.stdout, 60)!r}"
    return _cause(outcome) or (None if prints_the_same(outcome.stdout, case.stdout) else wrong)


def _fault_in_calls(program: str, script: str, tests: Tests, sandbox: Sandbox) -> str | None:
    described = json.dumps({"script": script, "given": tests.given, "setup": tests.setup, "targets": tests.targets})
    programs_files = _files("program_side.py") | {"solution.py": program}
    one_end, other_end = socket.socketpair()
    with one_end, other_end, started(sandbox, programs_files, descriptors=[one_end.fileno()]) as running:
        one_end.close()
        tests_files = _files("tests_side.py") | {"tests.json": described}
        with started(sandbox, tests_files, descriptors=[other_end.fileno()]) as testing:
            cause = _cause(testing.outcome(sandbox, beside=running))
        crash = running.as_it_is().stderr.strip().splitlines() if cause and cause.startswith("the program") else []
    return f"{cause}: {crash[-1]}" if crash else cause


def _files(main: str) -> dict[str, str]:
    here = Path(__file__).parent
    return {MAIN: (here / main).read_text(), "wire.py": (here / "wire.py").read_text()}


def _cause(outcome: Outcome) -> str | None:
    if outcome.code is None:
        return "out of time"
    return (outcome.stderr.strip().splitlines() or [f"exit code {outcome.code}"])[-1] if outcome.code else None
