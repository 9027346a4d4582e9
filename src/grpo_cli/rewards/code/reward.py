"""Runs a response's program against its tests, each in a fresh sandbox.

The expected results never enter the program's sandbox. What it prints is compared out here, and a test that calls it
runs in a second sandbox. So exiting early, printing "passed" or searching its memory earns a program nothing.
"""

import json
import socket
from pathlib import Path
from typing import Literal

from grpo_cli.messages import shorten
from grpo_cli.records import Problem
from grpo_cli.rewards.base import Bounds, BuiltIn
from grpo_cli.rewards.calls import Response, Traits, Verdict
from grpo_cli.rewards.code.cases import COLUMNS, Streams, Tests, prints_the_same, program_in, reference_of, tests_of
from grpo_cli.rewards.math.extraction import after_reasoning
from grpo_cli.sandbox.running import MAIN, Outcome, Sandbox, probe, run, started

_STARTING_SECONDS = 2  # for a test's sandboxes


class Code(BuiltIn):
    """1 if the program passes all tests."""

    name = "code"
    needs = "tests"
    checks_correctness = True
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
        return bounds.seconds + len(tests.cases if tests else ()) * (bounds.sandbox.seconds + _STARTING_SECONDS)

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
            cause = _cause(testing.outcome(sandbox.seconds))
        crash = running.outcome(0).stderr.strip().splitlines() if cause and cause.startswith("the program") else []
    return f"{cause}: {crash[-1]}" if crash else cause


def _files(main: str) -> dict[str, str]:
    here = Path(__file__).parent
    return {MAIN: (here / main).read_text(), "wire.py": (here / "wire.py").read_text()}


def _cause(outcome: Outcome) -> str | None:
    if outcome.code is None:
        return "out of time"
    return (outcome.stderr.strip().splitlines() or [f"exit code {outcome.code}"])[-1] if outcome.code else None
