"""Runs a response's program against its problem's tests, and gives the verdict."""

import json
import math
import re
import socket
from pathlib import Path
from typing import Literal

from grpo_cli.graders.base import Bounds, BuiltIn, Response, Traits, Verdict
from grpo_cli.graders.code.cases import COLUMNS, Streams, Tests, reference_of, tests_of
from grpo_cli.graders.code.program import program_in
from grpo_cli.messages import shorten
from grpo_cli.reasoning import after_reasoning
from grpo_cli.records import Problem
from grpo_cli.system.sandbox.running import MAIN, Outcome, Sandbox, probe, run, started

_STARTING_SECONDS = 2  # for a test's sandboxes
_UNDECIDED = 3  # the exit code of remote.py


class _Undecided(Exception):
    """A test needs something that does not cross between the sandboxes."""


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
        reference = reference_of(problem) or ""
        return f"```python\n{reference}\n```" if reference and "```python" not in reference else reference or draft

    def verdict_on(self, response: Response, bounds: Bounds) -> Verdict:
        if not (tests := tests_of(response.problem)):
            return Verdict(logged={"code": "the row has no tests that can be read"})
        if not (program := program_in(after_reasoning(response.whole_text), tests)).strip():
            return Verdict(0.0, answered=False)
        faults, undecided = [], None
        for number, case in enumerate(tests.cases, 1):
            try:
                if isinstance(case, Streams):
                    fault = _fault_in_output(program, case, bounds.sandbox)
                else:
                    fault = _fault_in_calls(program, case, tests, bounds.sandbox)
            except _Undecided as cause:
                undecided, fault = undecided or f"test {number} has no verdict: {shorten(str(cause), 300)}", None
            if fault:
                faults.append(f"test {number}: {shorten(fault, 200)}")
            if fault and self.credit == "all":
                return Verdict(0.0, logged={"code": faults[0]})
        if undecided:
            return Verdict(logged={"code": undecided}, undecided=undecided)
        return Verdict(1 - len(faults) / len(tests.cases), logged={"code": faults[0] if faults else "passed"})


def _fault_in_output(program: str, case: Streams, sandbox: Sandbox) -> str | None:
    outcome = run(sandbox, program, case.stdin)
    wrong = f"wrong output {shorten(outcome.stdout, 60)!r}, not {shorten(case.stdout, 60)!r}"
    return _cause(outcome) or (None if prints_the_same(outcome.stdout, case.stdout) else wrong)


def _fault_in_calls(program: str, script: str, tests: Tests, sandbox: Sandbox) -> str | None:
    parts = {name: getattr(tests, name) for name in ("given", "setup", "targets", "may_supply", "named")}
    described = json.dumps(parts | {"script": script})
    programs_files = _files("program_side.py") | {"solution.py": program}
    one_end, other_end = socket.socketpair()
    with one_end, other_end, started(sandbox, programs_files, descriptors=[one_end.fileno()]) as running:
        one_end.close()
        tests_files = _files("tests_side.py", "remote.py") | {"tests.json": described}
        with started(sandbox, tests_files, descriptors=[other_end.fileno()]) as testing:
            cause = _cause(outcome := testing.outcome(sandbox, beside=running))
        if outcome.code == _UNDECIDED:
            raise _Undecided(cause)
        crash = running.as_it_is().stderr.strip().splitlines() if cause and cause.startswith("the program") else []
    return f"{cause}: {crash[-1]}" if crash else cause


def _files(main: str, *others: str) -> dict[str, str]:
    here = Path(__file__).parent
    return {MAIN: (here / main).read_text()} | {name: (here / name).read_text() for name in ("wire.py", *others)}


def _cause(outcome: Outcome) -> str | None:
    if outcome.code is None:
        return "out of time"
    return (outcome.stderr.strip().splitlines() or [f"exit code {outcome.code}"])[-1] if outcome.code else None
