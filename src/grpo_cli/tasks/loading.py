"""Loads a task and tries it: its data, its prompts, its environment and its rewards. No weights load."""

import asyncio
import heapq
import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from grpo_cli.data.overlap import Hashes, question_hashes
from grpo_cli.data.problems import (
    Inheritance,
    Needs,
    ProblemSet,
    StoredSplit,
    columns_hash,
    fingerprint,
    hold_out,
    load_problems,
    prompt_key,
    subset,
    ticket,
)
from grpo_cli.data.settings import DataSettings
from grpo_cli.environments.environment import Environment
from grpo_cli.environments.protocol import is_url
from grpo_cli.errors import UsageError
from grpo_cli.messages import warn_once
from grpo_cli.records import Problem, TaskName, prompt_text
from grpo_cli.rewards.conventions import ENVIRONMENTS
from grpo_cli.rewards.scorer import Scorer
from grpo_cli.system import files
from grpo_cli.system.concurrency import Background
from grpo_cli.system.sandbox.running import Sandbox
from grpo_cli.tasks.chat import Chat
from grpo_cli.tasks.dialogue import Dialogue
from grpo_cli.tasks.screening import check_no_images, screen, unread_parts
from grpo_cli.tasks.settings import EvalSampling, TaskSettings
from grpo_cli.tasks.task import MultiTurn, Task
from grpo_cli.tasks.trials import Trial, try_environment, try_rewards

if TYPE_CHECKING:
    from grpo_cli.model.facts import ModelFacts
    from grpo_cli.system.ranks import Ranks

log = logging.getLogger(__name__)

_SAMPLED_PROMPTS, _LARGEST_PROMPTS = 1000, 50


@dataclass(frozen=True)
class EpisodeLimits:
    max_turns: int
    observation_tokens: int | None  # in one turn
    observed_tokens: int  # in a whole episode
    tool_seconds: float
    concurrency: int
    sandbox: Sandbox
    mcp_variables: list[str]
    tasks: int  # that have episodes, and so share this process's open files


@dataclass(frozen=True)
class Purpose:
    """What a command asks of each of its tasks, and what it lends them."""

    trains: bool  # whether it draws training prompts, from the tasks that have a weight
    evaluates: bool
    holds_out: bool  # whether a new run would keep problems from training, if it has no others to evaluate on
    has_teacher: bool
    group_size: int
    longest_response: int
    episodes: EpisodeLimits
    model: Callable[[], "ModelFacts"]  # called late, so that a fault in the data waits for no download
    ranks: "Ranks"
    background: Background


@dataclass(frozen=True, kw_only=True)
class LoadedTask(Task):
    """A task, with what was found out while it was loaded."""

    sources: list[ProblemSet]  # the first is the command's main one
    fingerprint: str  # of that source
    held_out: dict[str, str] | None  # each row that is kept from training, with its ticket; None if none is
    held_out_questions: list[Hashes]
    is_reread: bool  # whether a stored run had other problems from the same files
    trial: Trial
    eval_samples: int = 1  # for each problem
    longest_test: int = 0  # in tokens, of the evaluation's prompts that are over data.max_prompt_tokens
    in_the_test: frozenset[str] = frozenset()  # the questions that have left its training problems for that reason
    unread: list[str]  # what its rows hold that neither the prompt nor a reward reads

    @cached_property
    def prompt_lengths(self) -> list[int]:
        """The tokens, after templating, of prompts that are spread evenly over the main source."""
        main = self.sources[0].problems
        return [len(self.chat.ids(self.as_opened(each))) for each in main[:: max(len(main) // _SAMPLED_PROMPTS, 1)]]

    @cached_property
    def questions(self) -> list[Hashes]:
        """Of each training problem."""
        return question_hashes(self.train)

    @cached_property
    def test_questions(self) -> list[Hashes]:
        """Of each evaluation problem."""
        return question_hashes(self.eval)

    @property
    def left_out_of_the_test(self) -> dict[str, int]:
        """The rows of data.eval that cannot be graded, by the reason."""
        is_own = self.eval and self.chat.settings.eval is not None
        return {
            reason: count for reason, count in self.sources[-1].left_out.items() if is_own and reason != "duplicate"
        }

    def without(self, questions: Collection[str]) -> "LoadedTask":
        """The task without the training problems that have these as their first hash."""
        if not questions:
            return self
        train = [each for each, own in zip(self.train, self.questions, strict=True) if own[0] not in questions]
        self.sources[0].left_out["in_the_test"] = len(self.train) - len(train)
        return replace(self, train=train, in_the_test=frozenset(questions))

    def as_opened(self, problem: Problem) -> Problem:
        """The problem with the text of the one reset that was tried, which stands for that of its own."""
        return self.chat.opened(problem, self.trial.opening) if self.trial.opening else problem

    @cached_property
    def longest_prompt(self) -> int:
        """The most tokens among the prompts that have most characters, and some others."""
        if self.multi_turn and self.trial.opening:
            return self.multi_turn.prompt_tokens  # a reset may give any text
        unfit = {id(self.eval[place]) for place in self.too_long}
        every = (problem for problem in (*self.train, *self.eval) if id(problem) not in unfit)
        largest = heapq.nlargest(_LARGEST_PROMPTS, every, key=lambda problem: len(prompt_text(problem.prompt)))
        usual = (length for length in self.prompt_lengths if length <= self.chat.settings.max_prompt_tokens)
        return max(self.longest_test, 1, *usual, *(len(self.chat.ids(problem)) for problem in largest))


def load_task(
    name: TaskName,
    settings: TaskSettings,
    scorer: Scorer,
    purpose: Purpose,
    stored: StoredSplit | None = None,
    accepted: Collection[str] = (),
    inheritance: Inheritance | None = None,
) -> LoadedTask:
    """Refuses whatever would stop a run on this task later.

    `stored` is what a run that is taken up has kept of it, and `accepted` the splits whose doubts it has passed over.
    A new fork has an `inheritance` too, which holds where its problems are not the stored ones.
    """
    data, trains, background = settings.data, purpose.trains and settings.weight > 0, purpose.background
    environment = _open_environment(settings, purpose) if settings.has_turns else None
    has_reset = bool(environment and environment.description.has_reset)
    loaded = _load(
        name,
        data,
        Needs(scorer.needs_answer, _wants_letters(scorer), has_reset, scorer.reads),
        trains,
        purpose.evaluates,
    )

    model = purpose.model()
    if (room := model.context - purpose.longest_response) < 1:
        raise UsageError(f"The model's context is {model.context} tokens. Lower rollout.max_new_tokens.")
    prompt_limit = min(data.max_prompt_tokens, room)
    chat = Chat(
        model.tokenizer, data, model.stop_ids, [*environment.schemas.values()] if environment else [], model.embeddings
    )
    chat.reader.check()
    read, unread = scorer.reads | (environment.description.reads if environment else set()), list[str]()
    for split, source in loaded.items():
        check_no_images(source, read.union(data.ignore))
        screen(source, prompt_limit if split == "train" else None, chat, scorer, background)
        unread += [part for part in unread_parts(source, chat, read) if part not in unread]
        source.settle_doubts(split in accepted)

    main = next(iter(loaded.values()))
    content = "-".join(filter(None, [fingerprint(main.problems), columns_hash(main.problems, scorer.reads)]))
    wants_a_test = purpose.holds_out and data.eval is None
    tickets: Collection[str]
    if inheritance and "train" in loaded and not (stored and stored.is_of(content) and stored.is_split_alike):
        tickets, is_reread = inheritance.held_out(main, data, wants_a_test), False
        holds_out = wants_a_test or bool(tickets)
    else:
        tickets, is_reread = _stored_tickets(stored, main, content, data) if "train" in loaded else ((), False)
        holds_out = stored.held_out if stored else wants_a_test
    train, test = (loaded[split].problems if split in loaded else [] for split in ("train", "test"))
    held: list[Problem] = []
    if train and (holds_out or (purpose.evaluates and not test)):
        rest, held = hold_out(train, data.holdout, data.seed, tickets)
        train = rest if holds_out else train
    test = subset(test or held, settings.eval.limit, data.seed) if purpose.evaluates else []
    lengths = {place: len(chat.ids(each)) for place, each in enumerate(test) if chat.longer_than(each, prompt_limit)}
    too_long = frozenset(place for place, length in lengths.items() if length >= model.context)
    longest_test = max((length for length in lengths.values() if length < model.context), default=0)
    if test and len(too_long) == len(test):
        raise UsageError(f"No prompt of {data.eval} fits the model's {model.context} tokens.")

    samples = _eval_samples(settings.eval, loaded.get("test"))
    multi_turn, tried, outcome = None, main.problems, None
    if environment:
        multi_turn = _multi_turn(environment, chat, scorer, max(prompt_limit, longest_test), purpose)
        problem, outcome = try_environment(multi_turn, tried, settings.reward.max_failure_rate < 1, background)
        tried = [problem] if environment.description.has_state else tried
    trial = try_rewards(tried, purpose.group_size if trains else samples, chat, scorer, background, outcome)
    return LoadedTask(
        name,
        settings.weight,
        chat,
        scorer,
        train if trains else [],
        test,
        multi_turn,
        too_long,
        model.context,
        is_shuffled=data.shuffle,
        eval_samples=samples,
        longest_test=longest_test,
        sources=list(loaded.values()),
        fingerprint=content,
        held_out={main.row_id(each): ticket(prompt_key(each), data.seed) for each in held} if holds_out else None,
        held_out_questions=question_hashes(held) if holds_out else [],
        is_reread=is_reread,
        trial=trial,
        unread=unread,
    )


def _eval_samples(settings: EvalSampling, test: ProblemSet | None) -> int:
    """A test file that repeats every problem, as DAPO's AIME does, means so many samples of each."""
    rows = test.rows_for_each if test else 1
    samples = settings.samples or (1 if settings.temperature == 0 else rows)
    if test and rows > 1:
        said = f"{test.source} has each problem {rows} times, which means eval.samples={rows}"
        log.log(*((logging.INFO, f"{said}.") if samples == rows else (logging.WARNING, f"{said}. It gets {samples}.")))
    return samples


def _open_environment(settings: TaskSettings, purpose: Purpose) -> Environment:
    limits, background = purpose.episodes, purpose.background
    environment = Environment(
        settings.tools or [], settings.env, limits.sandbox, limits.tool_seconds, limits.mcp_variables
    )
    background.close_at_exit(environment.close)
    if is_url(settings.env or ""):  # a rank that counts an OpenEnv server's sessions takes them all
        purpose.ranks.in_turn(lambda: background.run(environment.open()))
    else:
        background.run(environment.open())
    if not (environment.schemas or settings.env):
        raise UsageError(
            f"tools={settings.tools} has no tool. A class needs a public method beside reset and get_reward."
        )
    if not (settings.reward.fn or environment.description.has_reward or purpose.has_teacher):
        raise UsageError("reward.fn is empty, and the tools give no reward. Name one, or give their class get_reward.")
    return environment


def _wants_letters(scorer: Scorer) -> bool | None:
    """`choice` needs an answer's letter. A user's reward that takes the answer was written for the data as it is."""
    if any(reward.name == "choice" for reward in scorer.built_ins):
        return True
    return False if any(traits.needs_answer for traits in scorer.users_rewards.values()) else None


def _load(name: TaskName, data: DataSettings, needs: Needs, trains: bool, evaluates: bool) -> dict[str, ProblemSet]:
    """The sources that the command reads, by their split."""
    needs_train = trains or (evaluates and data.eval is None)
    if needs_train and data.train is None:
        only_evaluated = " A task that is only evaluated needs data.eval and weight=0." if name else ""
        key = f"tasks.{name}.data" if name else "data"
        raise UsageError(
            f"There is no data to train on. Set {key}.train=FILE, or a preset such as {key}=gsm8k.{only_evaluated}"
        )
    wanted = {"train": data.train if needs_train else None, "test": data.eval if evaluates else None}
    return {split: load_problems(source, split, data, needs, name) for split, source in wanted.items() if source}


def _stored_tickets(
    stored: StoredSplit | None, source: ProblemSet, content: str, data: DataSettings
) -> tuple[Collection[str], bool]:
    """The tickets of the prompts that a stored run held out, and whether its files now give other problems."""
    if stored is None or stored.is_of(content):
        return stored.tickets if stored else (), False
    if (rows := stored.rows_if_same_files()) is None:
        return (), False
    tickets = {ticket(prompt_key(each), data.seed) for each in source.problems if source.row_id(each) in rows}
    if stored.held_out and not tickets:
        return (), False  # none of them can still be read
    warn_once(
        log,
        f"{source.source} is unchanged, but this grpo reads it otherwise than the one that began the run. "
        "The run goes on with the new problems, and holds out the same rows as before.",
    )
    return tickets, True


def _multi_turn(environment: Environment, chat: Chat, scorer: Scorer, prompt_limit: int, purpose: Purpose) -> MultiTurn:
    limits, ranks = purpose.episodes, purpose.ranks.size
    environment.most_processes = most = files.room_to_open() // 2 // limits.tasks or 1  # each takes a pipe
    if capacity := environment.description.capacity:
        url = environment.env
        if capacity < ranks:
            raise UsageError(f"{url} takes {capacity} sessions, for {ranks} ranks. Raise its max_concurrent_envs.")
        environment.most_processes = most = min(most, capacity // ranks)
        log.warning("%s takes %d sessions at once, so episodes queue. Raise its max_concurrent_envs.", url, capacity)
    places = asyncio.Semaphore(min(limits.concurrency, most))
    total = min(prompt_limit + purpose.longest_response + limits.observed_tokens, purpose.model().context)
    dialogue, is_read = Dialogue(chat, limits.observation_tokens), ENVIRONMENTS in scorer.reads
    return MultiTurn(environment, dialogue, limits.max_turns, prompt_limit, total, places, purpose.ranks.rank, is_read)
