"""What a built-in reward is: a class that grades one response. Its fields are keys under `reward`."""

from collections.abc import Awaitable
from dataclasses import dataclass, field
from typing import Any, ClassVar

from grpo_cli.records import Problem
from grpo_cli.rewards.calls import Response, Traits, Verdict
from grpo_cli.sandbox.running import Sandbox
from grpo_cli.settings import Section


def golds(answer: Any) -> list[str]:
    """The acceptable answers. A list in the answer column holds several."""
    return [str(gold) for gold in answer] if isinstance(answer, list) else [str(answer)]


@dataclass(frozen=True)
class Bounds:
    """The limits within which a task's built-in rewards work."""

    seconds: float = 10.0  # reward.timeout
    sandbox: Sandbox = field(default_factory=Sandbox)


class BuiltIn(Section):
    name: ClassVar[str]
    needs_answer: ClassVar[bool] = False
    needs: ClassVar[str | None] = None  # what else it needs of a row
    checks_correctness: ClassVar[bool] = False  # though it needs no answer
    is_a_grade: ClassVar[bool] = False  # which says how good a response is, and never whether it is correct

    @property
    def traits(self) -> Traits:
        return Traits(self.needs_answer, blames_response=True)

    def load(self, bounds: Bounds) -> None:
        """Does in a new worker whatever is slow or may fail, before any response's time limit runs."""

    def grade(self, response: Response) -> Verdict:
        raise NotImplementedError

    def verdict_on(self, response: Response, bounds: Bounds) -> Verdict | Awaitable[Verdict]:
        """The grade, or no value for a row without the answer that this reward needs, which another must score."""
        return Verdict() if self.needs_answer and response.problem.answer is None else self.grade(response)

    def seconds_for(self, response: Response, bounds: Bounds) -> float:
        """How long one call may take."""
        return bounds.seconds

    def is_lacking_in(self, problem: Problem) -> bool:
        """Whether the row lacks what `needs` names."""
        return False

    def right_response(self, problem: Problem, draft: str) -> str:
        """A response that gives the problem's answer, made from a draft that is at first just that answer."""
        return draft

    def can_be_earned(self, problem: Problem) -> bool:
        """Whether the answer, graded against itself, is right. Equal texts are quick, so this needs no worker."""
        answer = problem.answer
        if answer is None or isinstance(answer, dict) or answer == []:
            return False
        return self.grade(Response(problem, self.right_response(problem, golds(answer)[0]))).value == 1
