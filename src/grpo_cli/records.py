"""The small records that data flows through: Problem -> Group of Completions -> Rollout."""

from dataclasses import dataclass, field
from typing import Any, Literal

Messages = list[dict[str, Any]]
Metrics = dict[str, float | None]
Finish = Literal["stop", "length", "window"]
Status = Literal["correct", "wrong", "no_answer", "scored", "unscored", "timed_out", "failed"]


def prompt_text(prompt: str | Messages) -> str:
    """For people to read."""
    return prompt if isinstance(prompt, str) else "\n".join(f"{turn['role']}: {turn['content']}" for turn in prompt)


@dataclass(slots=True)
class Problem:
    prompt: str | Messages
    answer: Any  # text, unless the file holds a list or a mapping; None without an answer column
    columns: dict[str, Any]
    file: str
    row: int

    @property
    def place(self) -> str:
        return f"{self.file}, row {self.row}"

    @property
    def source(self) -> str | None:
        names = ("data_source", "datasource", "source")
        return next((str(self.columns[name]) for name in names if self.columns.get(name)), None)


@dataclass(slots=True)
class Score:
    reward: float | None = None  # None: the response takes no part in training
    correct: bool | None = None
    status: Status = "unscored"
    parts: dict[str, float | None] = field(default_factory=dict)
    extracted: str | None = None
    strict: bool | None = None
    lenient: bool | None = None
    logged: dict[str, Any] = field(default_factory=dict)  # what the reward asked to record
    error: str | None = None


@dataclass(slots=True)
class Completion:
    ids: list[int]
    logprobs: list[float]
    finish: Finish
    version: int  # of the adapter that sampled it: the steps trained until then
    start: int = 0  # tokens from earlier windows, which are only context for the policy
    text: str = ""
    score: Score = field(default_factory=Score)
    penalty: float = 0.0
    advantage: float | None = None  # the mean over its tokens; None if it was not in the batch

    @property
    def reward(self) -> float | None:
        return None if self.score.reward is None else self.score.reward + self.penalty

    @property
    def finished(self) -> bool:
        return self.finish != "window"


@dataclass(slots=True)
class Group:
    id: int
    problem: Problem
    prompt_ids: list[int]
    completions: list[Completion]

    @property
    def scored(self) -> list[Completion]:
        return [completion for completion in self.completions if completion.reward is not None]

    @property
    def tied(self) -> bool:
        return len({completion.reward for completion in self.scored}) < 2

    @property
    def outcome(self) -> Literal["mixed", "all_right", "all_wrong", "tied"]:
        """Judged by correctness, or else by task reward: a length penalty makes no group informative."""
        verdicts = {c.score.correct for c in self.scored} - {None}
        if len(verdicts) == 1:
            return "all_right" if True in verdicts else "all_wrong"
        return "mixed" if verdicts or len({c.score.reward for c in self.scored}) > 1 else "tied"


@dataclass(slots=True)
class Rollout:
    sampled: list[Group]
    kept: list[Group]  # those to train on
    rounds: int = 1
    token_budget: int | None = None


@dataclass(slots=True)
class Span:
    """A response as the model sees it. Tokens from `start` on are the ones to predict."""

    group: int
    prompt_ids: list[int]
    ids: list[int]
    start: int = 0

    def __len__(self) -> int:
        return len(self.ids) - self.start
