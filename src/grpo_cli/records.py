"""The records that data flows through: Problem -> Group of Episodes -> Batch -> Sequences.

All are frozen: a stage that adds something returns a new record. Token ids are only ever appended to an episode, and
earlier turns are never rendered or tokenised again, so the trainer sees exactly what the engine saw.
"""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean
from typing import Any, Literal, TypeAlias

from grpo_cli.reasoning import ends_in_thought

Messages = list[dict[str, Any]]
Metrics = dict[str, float | None]
TokenIds = tuple[int, ...]  # a prompt's, by which equal prompts are found
# A response's. A step may have millions, and an array holds each in 4 bytes where Python's own numbers take 40.
TokenArray: TypeAlias = "array[int]"
TaskName = str | None  # None is the one task of a run without `tasks`
# Why sampling ended: at a stop token, at the length limit, or for now, to be continued in a later turn.
Finish = Literal["stop", "length", "paused"]
Status = Literal["correct", "wrong", "no_answer", "scored", "unscored", "timed_out", "failed", "too_long"]
LOOP_RUNS = range(8, 65)  # the lengths of a run of tokens whose repetition makes a loop
SOURCE_NAMES = ("data_source", "datasource", "source")
IS_LIST = "is_list"  # marks the message of a tool whose text is that of a list
LOGGED = "objective/"  # begins the names of the metrics that an objective logs
GAP = "sampling/sampling_logp_difference/mean"  # between the sampler's log-probs and the trainer's


def token_array(*parts: Iterable[int]) -> TokenArray:
    """The tokens end to end."""
    joined = array("i")
    for part in parts:
        joined.extend(part)
    return joined


def text_of(turn: dict[str, Any]) -> str:
    """A message's text. One that only calls a tool may have none."""
    return str(turn.get("content") or "")


def prompt_text(prompt: str | Messages) -> str:
    """A prompt as text for people to read."""
    return prompt if isinstance(prompt, str) else "\n".join(f"{turn['role']}: {message_text(turn)}" for turn in prompt)


def message_text(message: dict[str, Any]) -> str:
    """A message for people to read, with its calls of tools written as in Python."""
    calls = message.get("tool_calls") or []
    written = map(_call_text, calls) if isinstance(calls, list) else [str(calls)]
    return "\n".join(filter(None, [text_of(message), *written]))


def _call_text(call: Any) -> str:
    """A call in a row's own prompt may lack OpenAI's `function` around it, or have its arguments as text."""
    function = call.get("function", call) if isinstance(call, dict) else call
    if not isinstance(function, dict):
        return str(function)
    arguments = function.get("arguments") or ""
    if isinstance(arguments, dict):
        arguments = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
    return f"{function.get('name')}({arguments})"


def opens_thinking(prompt: str | Messages, rendered: str) -> bool:
    """Whether a response starts inside <think>, which the template or a prefilled turn has opened."""
    last = prompt[-1] if isinstance(prompt, list) and prompt else {}
    return ends_in_thought(rendered, text_of(last) if last.get("role") == "assistant" else "")


def mean(values: Iterable[float | None]) -> float | None:
    """The mean of the values that are present, or None if none is."""
    present = [value for value in values if value is not None]
    return fmean(present) if present else None


@dataclass(frozen=True, slots=True)
class Problem:
    """A row of data: a prompt, its reference answer, and the row's columns, which rewards may read."""

    prompt: str | Messages
    answer: Any  # text, unless the file holds a list or a mapping; None without an answer column
    columns: dict[str, Any]
    file: str
    row: int
    task: TaskName = None
    system: str | None = None  # the row's own system prompt
    template_arguments: dict[str, Any] | None = None  # the row's own keywords for the chat template, with its tools
    inserted: tuple[str, ...] = ()  # the cells that data.prompt_template put into the prompt
    setup: str = ""  # where an environment's reset reads the row: all of it, since it may be all that sets it apart

    def opened_with(self, text: str) -> "Problem":
        """The problem with the text of an environment's reset at the end of its prompt."""
        if not text or isinstance(self.prompt, str):
            return replace(self, prompt=f"{self.prompt}{text}") if text else self
        *earlier, last = self.prompt
        if last["role"] != "user":
            return replace(self, prompt=[*self.prompt, {"role": "user", "content": text.lstrip()}])
        return replace(self, prompt=[*earlier, last | {"content": text_of(last) + text}])

    @property
    def place(self) -> str:
        """Where the row is, for messages."""
        return f"{self.file}, row {self.row}"

    @property
    def question(self) -> str:
        """The prompt's text, or its last user turn."""
        if isinstance(self.prompt, str):
            return self.prompt
        return next((text_of(turn) for turn in reversed(self.prompt) if turn.get("role") == "user"), "")

    @property
    def as_row(self) -> dict[str, Any]:
        """For a user's advantage or selector: the columns, with `prompt` and `answer` if it has none of those names."""
        return {"prompt": self.prompt, "answer": self.answer} | self.columns

    @property
    def source(self) -> str | None:
        """The data set that the row says it came from."""
        return next((str(self.columns[name]) for name in SOURCE_NAMES if self.columns.get(name)), None)


@dataclass(frozen=True, slots=True)
class Turn:
    """A run of tokens that one version of the policy sampled, or an observation that the environment added.

    A T-PPO window, the part of a response before a pause and a reply to a tool are each one turn.
    """

    ids: Sequence[int]
    logprobs: Sequence[float] | None = None  # the engine's; None for an observation
    version: int | None = None  # the steps that the sampling adapter had been trained for; None for an observation
    finish: Finish = "stop"

    def __post_init__(self) -> None:
        object.__setattr__(self, "ids", array("i", self.ids))
        object.__setattr__(self, "logprobs", None if self.logprobs is None else array("f", self.logprobs))

    @property
    def is_sampled(self) -> bool:
        return self.logprobs is not None


@dataclass(frozen=True, slots=True)
class Score:
    """What a task's rewards made of one episode."""

    reward: float | None = None  # the weighted sum of the parts; None if the episode takes no part in training
    correct: bool | None = None
    status: Status = "unscored"
    parts: dict[str, float | None] = field(default_factory=dict)  # by each reward's label
    decided_by: str | None = None  # the label of the reward that decided `correct`
    extracted: str | None = None  # the answer that this reward found
    strict: bool | None = None  # whether that answer is right and marked as the answer
    lenient: bool | None = None  # whether it is right, marked or not
    logged: dict[str, Any] = field(default_factory=dict)  # what the rewards asked to record
    error: str | None = None  # how its grading has failed. It then has a reward only if it was to blame
    has_escaped: bool = False  # whether it made a reward fail or give None, and so earns its group's lowest
    doubt: str | None = None  # why nobody can say whether it is correct
    retried: str | None = None  # why a reward was called again for this episode
    stalled: str | None = None  # how the episode defeated a built-in reward, which then gave it 0

    @property
    def is_ungraded(self) -> bool:
        """Whether a machine or a service has failed it, so that it must count neither as right nor as wrong."""
        return self.error is not None and self.reward is None


@dataclass(frozen=True, slots=True)
class EnvOutcome:
    """What an episode with tools or an environment has beside its turns."""

    opening: str = ""  # the text that the environment's reset added to the prompt
    prompt_ids: TokenIds = ()  # of the prompt with that text, if there is any
    reward: float | None = None  # the sum of the environment's rewards; None if it gives none
    calls: int = 0  # of tools
    failed_calls: int = 0
    cut_observations: int = 0
    out_of_turns: bool = False
    last_calls: dict[str, Any] | None = None  # the last message with its calls apart, if it made any. They were not run
    worst_turn: float = 0.0  # the lowest reward of one turn, or 0
    forfeit: float | None = None  # if it ran out of tokens: the penalties, in `reward`, of the turns that it left
    failure: str | None = None  # how the environment failed
    is_to_blame: bool = False  # whether the policy's message made it fail
    rank: int | None = None  # while it is paused: whose process holds the environment
    ticket: str | None = None  # by which that rank finds it. It is never stored
    snapshot: bytes | None = None  # of the environment at its end, for a reward to read. It is never stored


@dataclass(frozen=True)
class Episode:
    """All that follows one prompt: a list of turns. In a single-turn task it is one response."""

    turns: tuple[Turn, ...] = ()
    finish: Finish = "paused"
    text: str = ""  # the policy's last message, which rewards read
    messages: Messages = field(default_factory=list)  # the exchange that came before that message
    earlier_turns: int = 0  # those of earlier steps' windows
    score: Score = field(default_factory=Score)
    penalty: float = 0.0  # for its length
    looped: bool = False  # whether it was cut off before the limit, since it repeated itself
    env_outcome: EnvOutcome | None = None  # None in a task with one turn

    @property
    def exchange(self) -> Messages:
        """All messages after the prompt."""
        return [*self.messages, {"role": "assistant", "content": self.text}]

    @property
    def replies(self) -> int:
        """The number of the policy's messages, which `rollout.max_turns` bounds."""
        return sum(message["role"] == "assistant" for message in self.exchange)

    @property
    def has_failed(self) -> bool:
        """Whether its environment has failed, through no fault of its own."""
        return bool(self.env_outcome and self.env_outcome.failure and not self.env_outcome.is_to_blame)

    @property
    def finished(self) -> bool:
        return self.finish != "paused"

    @property
    def reward(self) -> float | None:
        """What training maximises: the task's reward and the length penalty."""
        return None if self.score.reward is None else self.score.reward + self.penalty

    @property
    def ids(self) -> TokenArray:
        """Every token after the prompt, observations too."""
        return token_array(*[turn.ids for turn in self.turns])

    @property
    def logprobs(self) -> "array[float]":
        """The engine's, for each token that the policy sampled."""
        joined = array("f")
        for turn in self.turns:
            joined.extend(turn.logprobs or ())
        return joined

    @property
    def length(self) -> int:
        """The number of tokens that the policy sampled."""
        return sum(len(turn.ids) for turn in self.turns if turn.is_sampled)

    @property
    def fresh_turns(self) -> list[Turn]:
        """The turns that were sampled for this step."""
        return [turn for turn in self.turns[self.earlier_turns :] if turn.is_sampled]

    @property
    def sampled_places(self) -> Sequence[int]:
        """The places in `ids` of the tokens that the policy sampled."""
        runs, start = [], 0
        for turn in self.turns:
            runs += [range(start, start + len(turn.ids))] * turn.is_sampled
            start += len(turn.ids)
        return range(start) if len(runs) == len(self.turns) else token_array(*runs)


@dataclass(frozen=True)
class Group:
    """Several episodes for one problem. GRPO's baseline for each of them comes from the others."""

    id: int
    problem: Problem
    prompt_ids: TokenIds
    episodes: tuple[Episode, ...]
    rendered_prompt: str = ""  # the text of `prompt_ids`

    def prompt_ids_of(self, episode: Episode) -> TokenIds:
        """An environment may open each episode with a text of its own."""
        return (
            episode.env_outcome.prompt_ids if episode.env_outcome and episode.env_outcome.opening else self.prompt_ids
        )

    def problem_of(self, episode: Episode) -> Problem:
        return self.problem.opened_with(episode.env_outcome.opening) if episode.env_outcome else self.problem

    @property
    def scored(self) -> list[Episode]:
        return [episode for episode in self.episodes if episode.reward is not None]

    @cached_property
    def tied(self) -> bool:
        """Whether all rewards are equal, so that a baseline from the group leaves no advantage."""
        return len({episode.reward for episode in self.scored}) < 2

    @property
    def rewards_vary(self) -> bool:
        """Whether the task's own rewards differ, without the length penalty."""
        return len({episode.score.reward for episode in self.scored}) > 1

    @cached_property
    def outcome(self) -> Literal["mixed", "all_right", "all_wrong", "tied"]:
        """Whether the episodes differ in correctness, or where that is not judged, in the task's reward.

        The length penalty is left out: it makes rewards differ in a group that shows nothing about the task.
        """
        verdicts = {episode.score.correct for episode in self.scored} - {None}
        if len(verdicts) == 1:
            return "all_right" if True in verdicts else "all_wrong"
        return "mixed" if verdicts or self.rewards_vary else "tied"


def by_task(groups: Iterable[Group]) -> dict[TaskName, list[Group]]:
    """The groups of each task, in the order of the tasks' names."""
    tasks: dict[TaskName, list[Group]] = {}
    for group in groups:
        tasks.setdefault(group.problem.task, []).append(group)
    return {task: tasks[task] for task in sorted(tasks, key=str)}


@dataclass(frozen=True)
class Batch:
    """One step's scored groups. Every rank holds all of it."""

    sampled: tuple[Group, ...]
    kept: tuple[Group, ...]  # those to train on
    rounds: int = 1
    token_budget: int | None = None  # for each update, under C3PO
    metrics: Metrics = field(default_factory=dict)  # of how it was made
    version: int = 0  # of the policy that will train on it; tokens of an earlier one are stale
    probe: Group | None = None  # a few fresh tokens, never trained on, for a batch that has none


@dataclass(frozen=True, slots=True)
class TokenSequence:
    """An episode as the model runs it. Its length is the number of its targets.

    Only the targets' log-probs are gathered, so objectives and reductions never see a mask.
    """

    group: int  # sequences of one group share their prompt, unless an environment has opened them differently
    prompt_ids: TokenIds
    ids: TokenArray  # after the prompt, up to the last target
    targets: Sequence[int]  # the places in `ids` that are in the loss, in order

    @classmethod
    def of(
        cls, group: int, prompt_ids: Iterable[int], ids: Iterable[int], targets: Sequence[int] | None = None
    ) -> "TokenSequence":
        """Every token is a target unless some are named. Tokens after the last target cannot matter, and are cut."""
        ids = token_array(ids)
        targets = range(len(ids)) if targets is None else targets
        return cls(group, tuple(prompt_ids), ids[: targets[-1] + 1], targets)

    def __len__(self) -> int:
        return len(self.targets)
