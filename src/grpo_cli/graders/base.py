"""What a built-in reward is: a class that gives a verdict on one response. Its fields are keys under `reward`."""

import json
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from grpo_cli.blame import Failure
from grpo_cli.records import EnvOutcome, Finish, Messages, Problem, opens_thinking
from grpo_cli.settings import Section
from grpo_cli.system.sandbox.running import Sandbox


@dataclass(frozen=True)
class Response:
    """An episode as a reward sees it."""

    problem: Problem
    text: str
    ids: Sequence[int] = ()  # those that the policy sampled
    finish: Finish = "stop"
    length_limit: int = 1  # rollout.max_new_tokens
    rendered_prompt: str = ""
    messages: Messages = field(default_factory=list)  # the exchange before `text`, which is the policy's last message
    env_outcome: EnvOutcome | None = None

    @property
    def whole_text(self) -> str:
        """The text with any <think> that the prompt has opened for it."""
        return f"<think>{self.text}" if opens_thinking(self.problem.prompt, self.rendered_prompt) else self.text


@dataclass(frozen=True)
class Verdict:
    """What one reward says of one response."""

    value: float | None = None  # None: the reward does not apply, or has failed
    answered: bool = True
    extracted: str | None = None
    strict: bool | None = None
    lenient: bool | None = None
    logged: dict[str, Any] = field(default_factory=dict)
    is_of_form: bool = False  # whether, for lack of an answer to compare with, it speaks only of the form
    has_escaped: bool = False  # whether the value stands in for one that the response kept the reward from giving
    failure: Failure | None = None
    undecided: str | None = None  # why a reward that applies can give no value
    retried: str | None = None  # the error of an earlier call
    stalled: str | None = None  # the failure of a built-in reward, which counts against the response

    @property
    def is_silent(self) -> bool:
        return self.value is None and not (self.failure or self.undecided)


@dataclass(frozen=True)
class Traits:
    """What a worker found out about a reward by loading it."""

    needs_answer: bool
    is_async: bool = False
    takes_one_response: bool = False
    may_compare: bool = False  # whether a response's score may depend on the others in its call
    only_reads_text: bool = False  # so that it has no service to fail it
    retries_itself: bool = False  # in an outage
    reads_ids: bool = False  # of a response's tokens, which saved text may lack
    reads: frozenset[str] = frozenset()  # the names by which it may read a row's columns


def answer_text(answer: Any) -> str:
    """An answer as a model would write it, which for an object or a list is JSON."""
    return json.dumps(answer, ensure_ascii=False, default=str) if isinstance(answer, dict | list) else str(answer)


def golds(answer: Any) -> list[str]:
    """The answers. A list in the answer column holds several."""
    return [answer_text(gold) for gold in (answer if isinstance(answer, list) else [answer])]


@dataclass(frozen=True)
class Bounds:
    """The limits within which a task's built-in rewards work."""

    seconds: float = 10.0  # reward.timeout
    sandbox: Sandbox = field(default_factory=Sandbox)


class BuiltIn(Section):
    name: ClassVar[str]
    needs_answer: ClassVar[bool] = False
    needs: ClassVar[str | None] = None  # what else it needs of a row
    runs_a_check: ClassVar[bool] = False  # of correctness, though it needs no answer
    needs_stop: ClassVar[bool] = False  # since an answer that was cut off may be only the start of a wrong one
    uses_sandbox: ClassVar[bool] = False

    @property
    def traits(self) -> Traits:
        return Traits(self.needs_answer, only_reads_text=True)

    @property
    def checks_answers(self) -> bool:
        """Whether its 1 means that a response is correct, and not that it has some form or is well liked."""
        return self.needs_answer or self.runs_a_check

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
