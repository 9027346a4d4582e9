"""Everything that can be checked before any weights load: the data, the prompts and the rewards of each task.

`--dry-run` stops after this.
"""

import hashlib
import heapq
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal

from grpo_cli.config.root import Config
from grpo_cli.config.schema import DataSettings, TaskSettings
from grpo_cli.environments.terms import is_url
from grpo_cli.environments.world import Environment
from grpo_cli.errors import UsageError
from grpo_cli.jobs import first_release
from grpo_cli.jobs.base_model import check_origin, facts_for
from grpo_cli.jobs.environments import environment_of, open_world, rehearse, why_paused
from grpo_cli.jobs.screening import screen
from grpo_cli.jobs.task_errors import naming_task
from grpo_cli.jobs.trial import Trial, try_rewards
from grpo_cli.model.adapter_checks import Shapes, adapter_shapes
from grpo_cli.model.facts import ModelFacts
from grpo_cli.records import Problem, TaskName, prompt_text
from grpo_cli.rewards.calls import UsersReward
from grpo_cli.rewards.grader import Grader
from grpo_cli.rewards.scorer import Scorer_
from grpo_cli.system.ranks import Ranks
from grpo_cli.tasks.chat import Chat
from grpo_cli.tasks.data.problems import Needs, ProblemSet, fingerprint, load_problems, prompt_key
from grpo_cli.tasks.data.splits import hold_out, subset
from grpo_cli.tasks.task import Task
from grpo_cli.tasks.unread import check_no_images, unread_parts

log = logging.getLogger(__name__)

Command = Literal["train", "rollout", "eval"]
_SAMPLED_PROMPTS, _LARGEST_PROMPTS = 1000, 50


@dataclass(frozen=True)
class PreparedTask:
    """A task, with what was found out while it was loaded."""

    task: Task
    sources: list[ProblemSet]  # the first is the command's main one
    fingerprint: str  # of that source
    held_out: bool  # whether training leaves out the split that evaluation uses where there is no data.eval
    trial: Trial
    unread: list[str]  # what its rows hold that neither the prompt nor a reward reads
    overlap: int = 0  # evaluation prompts that some task trains on

    @cached_property
    def prompt_lengths(self) -> list[int]:
        """The tokens, after templating, of prompts that are spread evenly over the main source."""
        main = self.sources[0].problems
        return [
            len(self.task.chat.ids(self.as_opened(each))) for each in main[:: max(len(main) // _SAMPLED_PROMPTS, 1)]
        ]

    def as_opened(self, problem: Problem) -> Problem:
        """The problem with the text of the one reset that was tried, which stands for that of its own."""
        return self.task.chat.opened(problem, self.trial.opening) if self.trial.opening else problem

    @cached_property
    def longest_prompt(self) -> int:
        """The most tokens among those prompts, and among the prompts of every source that have most characters."""
        if self.task.environment and self.trial.opening:
            return self.task.environment.prompt_tokens  # a reset may give any text
        every = (problem for source in self.sources for problem in source.problems)
        largest = heapq.nlargest(_LARGEST_PROMPTS, every, key=lambda problem: len(prompt_text(problem.prompt)))
        return max(*self.prompt_lengths, *(len(self.task.chat.ids(problem)) for problem in largest))


@dataclass(frozen=True)
class Prepared:
    facts: ModelFacts
    adapter_shapes: Shapes
    by_name: dict[TaskName, PreparedTask]

    @property
    def tasks(self) -> dict[TaskName, Task]:
        return {name: each.task for name, each in self.by_name.items()}

    @property
    def fingerprint(self) -> str:
        """A hash of the problems to train on, or in an evaluation of those to evaluate."""
        main = [each for each in self.by_name.values() if each.task.train] or list(self.by_name.values())
        if len(main) == 1:
            return main[0].fingerprint
        return hashlib.sha256(" ".join(each.fingerprint for each in main).encode()).hexdigest()[:16]

    @property
    def train(self) -> list[Problem]:
        return [problem for task in self.tasks.values() for problem in task.train]

    def with_overlap(self, train: list[Problem]) -> "Prepared":
        """Counts each task's evaluation prompts that are among these, and warns of them."""
        trained = set(map(prompt_key, train)) if any(task.eval for task in self.tasks.values()) else set()
        counted = {}
        for name, each in self.by_name.items():
            counted[name] = replace(each, overlap=len(trained.intersection(map(prompt_key, each.task.eval))))
            if count := counted[name].overlap:
                whose = f" of the task {name}" if name else ""
                log.warning(
                    "%d evaluation prompts%s overlap with the training set, which flatters the score.", count, whose
                )
        return replace(self, by_name=counted)


def prepare(
    config: Config, grader: Grader, command: Command, run: dict[str, Any] | None = None, ranks: Ranks | None = None
) -> Prepared:
    """Loads and checks the model's facts and the tasks that a command needs. `run` is the run.json that it takes up."""
    run = run or {}
    is_old = first_release.reads_as_first_release(run)
    evaluates = command == "eval" or (command == "train" and config.eval.every > 0)
    if command != "eval" and not config.trained_tasks:
        raise UsageError("Every task has weight 0, so there is nothing to train on. Give one a weight above 0.")
    needed = config.mix if evaluates else config.trained_tasks
    loaded, worlds = {}, {}
    for name, settings in needed.items():
        with naming_task(name):
            trains = command != "eval" and settings.weight > 0
            world = worlds[name] = _in_turn(
                ranks if is_url(settings.env or "") else None, partial(open_world, settings, config, grader)
            )
            has_reset = bool(world and world.description.has_reset)
            needs = Needs(grader.scorers[name].needs_answer, _wants_letters(grader.scorers[name]), is_old, has_reset)
            loaded[name] = _load(name, settings.data, needs, trains, evaluates)

    facts, by_name = facts_for(config.model, run, is_old), {}
    if not run:
        check_origin(config.model.adapter, facts)
    shapes = adapter_shapes(config.model, facts)
    for name, settings in needed.items():
        with naming_task(name):
            world, scorer, limit = worlds[name], grader.scorers[name], _prompt_limit(config, settings.data, facts)
            chat = Chat(
                facts.tokenizer, settings.data, facts.stop_ids, is_old, [*world.schemas.values()] if world else []
            )
            read, unread = scorer.reads | (world.description.reads if world else set()), list[str]()
            for source in loaded[name].values():
                if not run:  # one that began with such data goes on with it
                    check_no_images(source, read)
                screen(source, limit, chat, scorer, grader, is_old)
                unread += [part for part in unread_parts(source, chat, read) if part not in unread]
            trains = command != "eval" and settings.weight > 0
            held_out = _holds_out(name, settings, config, run)
            train, test = _split(loaded[name], settings.data, held_out, evaluates)
            test = subset(test, config.eval.limit, settings.data.seed)
            if evaluates and settings.data.eval is None:
                whose = f"tasks.{name}." if name else ""
                log.info(
                    "There is no %sdata.eval, so evaluation uses %d problems held out of data.train.", whose, len(test)
                )
            sources = list(loaded[name].values())
            group_size = config.rollout.group_size if trains else config.eval.samples
            environment, tried, play = None, sources[0].problems, None
            if world:
                environment = environment_of(
                    world, chat, config, limit, facts.context, scorer.reads, ranks.size if ranks else 1
                )
                paused_by = why_paused(config) if command == "train" and trains else None
                problem, play = rehearse(environment, tried, paused_by, grader)
                tried = [problem] if world.description.has_state else tried
            trial = try_rewards(tried, group_size, chat, scorer, grader, play)
            task = Task(name, settings.weight, chat, scorer, train if trains else [], test, environment)
            by_name[name] = PreparedTask(task, sources, fingerprint(sources[0].problems), held_out, trial, unread)
    prepared = Prepared(facts, shapes, by_name)
    return prepared.with_overlap(prepared.train)


def _in_turn(ranks: Ranks | None, opening: Callable[[], Environment | None]) -> Environment | None:
    """One rank after another, since a rank that counts an OpenEnv server's sessions takes them all."""
    if ranks is None:
        return opening()
    for rank in range(ranks.size):
        if rank == ranks.rank:
            world = opening()
        ranks.gather(None)
    return world


def _wants_letters(scorer: Scorer_) -> bool | None:
    """`choice` needs an answer's letter. A user's reward that takes the answer was written for the data as it is."""
    if any(reward.name == "choice" for reward in scorer.built_ins):
        return True
    rewards = zip(scorer.pool.rewards, scorer.pool.traits, strict=True)
    return False if any(isinstance(each, UsersReward) and traits.needs_answer for each, traits in rewards) else None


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
    loaded = {}
    for split, source in wanted.items():
        if source:
            loaded[split] = load_problems(source, split, data, needs, name)
            if needs.as_first_release:
                first_release.explain_reading(loaded[split], source, split, data, needs)
    return loaded


def _holds_out(name: TaskName, settings: TaskSettings, config: Config, run: dict[str, Any]) -> bool:
    """Whether part of data.train is kept from training. A run keeps its training set, even if evaluation changes."""
    stored = run if name is None else run.get("tasks", {}).get(name, {})
    return stored.get("held_out", config.eval.every > 0 and settings.data.eval is None)


def _split(
    loaded: dict[str, ProblemSet], data: DataSettings, held_out: bool, evaluates: bool
) -> tuple[list[Problem], list[Problem]]:
    """The problems to train on, and those to evaluate."""
    train = loaded["train"].problems if "train" in loaded else []
    test = loaded["test"].problems if "test" in loaded else []
    if train and (held_out or (evaluates and not test)):
        rest, held = hold_out(train, data.holdout, data.seed)
        train, test = rest if held_out else train, test or held
    return train, test if evaluates else []


def _prompt_limit(config: Config, data: DataSettings, facts: ModelFacts) -> int:
    room = facts.context - config.longest_response
    if room < 1:
        raise UsageError(f"The model's context is {facts.context} tokens. Lower rollout.max_new_tokens.")
    return min(data.max_prompt_tokens, room)
