"""The `reasoning_gym` reward: the scorer of the task that made the row.

Some scorers evaluate the answer, so all of them run in the sandbox.
"""

import atexit
import contextlib
import functools
import json
import re
import socket
from pathlib import Path
from typing import IO

from grpo_cli.errors import UsageError
from grpo_cli.graders.base import Bounds, BuiltIn, Response, Traits, Verdict
from grpo_cli.graders.math.extraction import final_answer
from grpo_cli.reasoning import after_reasoning
from grpo_cli.records import Problem
from grpo_cli.system.packages import how_to_install, installed_version
from grpo_cli.system.sandbox.running import MAIN, Sandbox, SandboxError, probe, started

COLUMN = "reasoning_gym"  # JSON with the task's name, its options and the entry, pickled since its types matter
_STARTING_SECONDS = 120
_DENIAL = re.compile(r"(?i)\b(?:not|never|cannot|wrong|incorrect|or)\b|n['’]t\b")
_TAGGED = re.compile(r"<answer>(.*?)</answer>", re.DOTALL)


def check_installed() -> None:
    if not installed_version("reasoning-gym"):
        raise UsageError(f"reasoning-gym is not installed. {how_to_install('reasoning-gym')}")


class ReasoningGym(BuiltIn):
    """The task's own score, from 0 to 1, for the answer in <answer> tags, or else a marked one, or a bare right one."""

    name = "reasoning_gym"
    needs = "gym_task"
    runs_a_check = needs_stop = uses_sandbox = True

    @property
    def traits(self) -> Traits:
        return Traits(needs_answer=False, takes_one_response=True, reads=frozenset([COLUMN]))

    def load(self, bounds: Bounds) -> None:
        check_installed()
        probe(bounds.sandbox, "reward=reasoning_gym")
        _scorer(bounds.sandbox)

    def is_lacking_in(self, problem: Problem) -> bool:
        return not problem.columns.get(COLUMN)

    def seconds_for(self, response: Response, bounds: Bounds) -> float:
        return bounds.seconds + 2 * bounds.sandbox.clock_seconds

    def right_response(self, problem: Problem, draft: str) -> str:
        return draft if problem.answer is None else f"<answer>{problem.columns.get('answer', draft)}</answer>"

    def verdict_on(self, response: Response, bounds: Bounds) -> Verdict:
        text = after_reasoning(response.whole_text)
        found = final_answer(text, response.finish == "stop")
        marked = _TAGGED.findall(text) or ([found.written] if found and found.marked else [])
        given = (marked or [text])[-1].strip()
        if not given:
            return Verdict(0.0, answered=False)
        if not marked and _DENIAL.search(given) and not _DENIAL.search(str(response.problem.answer)):
            return Verdict(0.0, answered=False)  # some scorers pick the answer out of any words
        stream = _scorer(bounds.sandbox)[0]
        request = {"given": given, "seconds": bounds.sandbox.seconds, "clock_seconds": bounds.sandbox.clock_seconds}
        request |= json.loads(response.problem.columns[COLUMN])
        try:
            print(json.dumps(request), file=stream, flush=True)
            score = json.loads(stream.readline())
        except (OSError, ValueError):
            _scorer(bounds.sandbox)[1].close()
            _scorer.cache_clear()
            raise SandboxError("The sandbox of reasoning-gym's scorers has ended.") from None
        if score is None:
            raise SandboxError("reasoning-gym's scorer fails on this row's own answer too, or got no time to run.")
        if isinstance(score, str):
            late = f"ran over {bounds.sandbox.seconds:g} s (sandbox.seconds)" if score == "out of time" else None
            return Verdict(0.0, extracted=given, logged={self.name: f"its scorer: {score}"}, stalled=late)
        # Many scorers pay a share for any text that holds the answer, or part of it.
        return Verdict(score if marked or score == 1 else 0.0, extracted=given)


@functools.cache
def _scorer(sandbox: Sandbox) -> tuple[IO[str], contextlib.ExitStack]:
    """The line to a sandbox that lasts, since reasoning-gym takes seconds to import, and the means to end it."""
    stack, (ours, theirs) = contextlib.ExitStack(), socket.socketpair()
    atexit.register(stack.close)
    files = {MAIN: Path(__file__).with_name("reasoning_gym_side.py").read_text()}
    with theirs:
        running = stack.enter_context(started(sandbox, files, descriptors=[theirs.fileno()]))
    stream = stack.enter_context(ours).makefile("rw")
    ours.settimeout(_STARTING_SECONDS)
    if not stream.readline():
        cause = running.outcome(sandbox).stderr.strip()[-500:]
        raise UsageError(f"reasoning-gym does not load within the sandbox.* limits: {cause}")
    return stream, stack
