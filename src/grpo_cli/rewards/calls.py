"""What the trainer and a reward's worker process send each other."""

from dataclasses import dataclass, field
from typing import Any, Literal

from grpo_cli.records import EnvOutcome, Finish, Messages, Problem, TokenIds, opens_thinking

CompletionsForm = Literal["auto", "text", "chat", "with_prompt"]


@dataclass(frozen=True)
class Response:
    """An episode as a reward sees it."""

    problem: Problem
    text: str
    ids: TokenIds = ()  # those that the policy sampled
    finish: Finish = "stop"
    length_limit: int = 1  # rollout.max_new_tokens
    rendered_prompt: str = ""
    messages: Messages = field(default_factory=list)  # the exchange before `text`, which is the policy's last message
    play: EnvOutcome | None = None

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
    failure: Literal["failed", "timed_out"] | None = None
    error: str | None = None
    retried: str | None = None  # the error of an earlier call
    stalled: str | None = None  # the failure of a built-in reward, which counts against the response


@dataclass(frozen=True)
class UsersReward:
    """Names a user's function, for a worker to load."""

    target: str
    arguments: dict[str, Any]
    completions: CompletionsForm


@dataclass(frozen=True)
class Traits:
    """What a worker found out about a reward by loading it."""

    needs_answer: bool
    is_async: bool = False
    takes_one_response: bool = False
    may_compare: bool = False  # whether a response's score may depend on the others in its call
    blames_response: bool = False  # whether a failure is the response's doing, which then gets 0 and not no score
    reads: frozenset[str] = frozenset()  # the names by which it may read a row's columns


@dataclass(frozen=True)
class Call:
    """Asks for one reward's verdicts on some responses."""

    reward: int  # its position in reward.fn
    responses: tuple[Response, ...]
    seconds: float  # the time limit
    step: int
    last_step: int


@dataclass(frozen=True)
class Reply:
    """A worker's answer. Its first is to loading the rewards, and has no verdicts."""

    verdicts: list[Verdict] = field(default_factory=list)
    failure: Verdict | None = None  # of the whole call
    traits: list[Traits] = field(default_factory=list)
    source_files: dict[str, str] = field(default_factory=dict)  # the hash of each of the user's newly imported files
    may_be_anothers_fault: bool = False  # the worker was lost with other calls in flight


def timed_out(seconds: float) -> Verdict:
    return Verdict(failure="timed_out", error=f"its call took over {seconds:g} s (reward.timeout)")
