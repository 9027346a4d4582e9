"""Loads a command's tasks and the model's facts, with every check that needs no weights."""

import hashlib
import logging
from dataclasses import dataclass, replace
from functools import cache, cached_property

from grpo_cli.config.root import Config
from grpo_cli.data.overlap import UNKNOWN, Hashes
from grpo_cli.errors import UsageError, naming_task
from grpo_cli.model.adapters import Shapes, adapter_shapes
from grpo_cli.model.facts import ModelFacts
from grpo_cli.records import TaskName
from grpo_cli.rewards.scorer import Scorer
from grpo_cli.runs.folder import RunFolder
from grpo_cli.runs.forking import Parent
from grpo_cli.runs.identity import check_origin, facts_for
from grpo_cli.runs.resuming import accepted_splits, stored_split
from grpo_cli.system.concurrency import Background
from grpo_cli.system.ranks import Ranks
from grpo_cli.tasks.loading import EpisodeLimits, LoadedTask, Purpose, load_task

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prepared:
    facts: ModelFacts
    adapter_shapes: Shapes
    tasks: dict[TaskName, LoadedTask]
    trained_before: frozenset[str]  # the hashes of the questions that the adapter has been trained on

    @property
    def fingerprint(self) -> str:
        """A hash of the problems to train on, or in an evaluation of those to evaluate."""
        main = [task for task in self.tasks.values() if task.train] or list(self.tasks.values())
        if len(main) == 1:
            return main[0].fingerprint
        return hashlib.sha256(" ".join(task.fingerprint for task in main).encode()).hexdigest()[:16]

    def with_eval_samples(self, config: Config) -> Config:
        """The config with the `eval.samples` that tests have asked for by repeating their problems."""
        for name, samples in {name: task.eval_samples for name, task in self.tasks.items()}.items():
            if samples > 1 and name:
                task = replace(config.tasks[name], eval=replace(config.tasks[name].eval, samples=samples))
                config = replace(config, tasks=config.tasks | {name: task})
            elif samples > 1:
                config = replace(config, eval=replace(config.eval, samples=samples))
        return config

    @cached_property
    def trained_questions(self) -> frozenset[str]:
        """Those of this command and of all earlier training."""
        return self.trained_before.union(*(own for task in self.tasks.values() for own in task.questions))

    @cached_property
    def overlap(self) -> dict[TaskName, int | None]:
        """How many of each task's evaluation problems are among those. None if no such is known, but there may be."""

        def count(test: list[Hashes]) -> int | None:
            trained = self.trained_questions if test else frozenset()
            return sum(not trained.isdisjoint(own) for own in test) or (None if UNKNOWN in trained else 0)

        return {name: count(task.test_questions) for name, task in self.tasks.items()}


def evaluates(config: Config, command: str) -> bool:
    return command == "eval" or (command == "train" and config.eval.every > 0)


def prepare(
    command: str,
    config: Config,
    scorers: dict[TaskName, Scorer],
    background: Background,
    ranks: Ranks,
    run: RunFolder | None = None,
    parent: Parent | None = None,
) -> Prepared:
    """`run` is the stored run that the command takes up. For a new fork that is its `parent`'s folder."""
    if command != "eval" and not config.trained_tasks:
        raise UsageError("Every task has weight 0, so there is nothing to train on. Give one a weight above 0.")
    rollout = config.rollout
    model = cache(lambda: facts_for(config.model, run.info_if_readable() if run else {}, config.chat_template))
    episodes = EpisodeLimits(
        rollout.max_turns,
        rollout.max_observation_tokens,
        config.observed_tokens,
        rollout.tool_timeout,
        rollout.env_concurrency,
        config.sandbox,
        rollout.mcp_variables,
        sum(task.has_turns for task in config.mix.values()),
    )
    purpose = Purpose(
        trains=command != "eval",
        evaluates=evaluates(config, command),
        holds_out=config.eval.every > 0,
        has_teacher=config.algo.has_teacher,
        group_size=rollout.group_size,
        longest_response=config.longest_response,
        episodes=episodes,
        model=model,
        ranks=ranks,
        background=background,
    )
    tasks, splits = {}, {}
    stored_doubts = run.info_if_readable().get("no_accuracy", {}) if run else {}
    if parent and any("reward." in key for key in parent.changes(config)):
        stored_doubts = {}
    for name, settings in (config.mix if purpose.evaluates else config.trained_tasks).items():
        splits[name] = stored_split(run, name, config) if run else None
        with naming_task(name):
            accepted = accepted_splits(run, name, config) if run else ()
            inheritance = parent.inheritance(name, config) if parent else None
            tasks[name] = load_task(name, settings, scorers[name], purpose, splits[name], accepted, inheritance)
        if parent and (stored := splits[name]) and not stored.is_of(tasks[name].fingerprint):
            splits[name] = None
        scorers[name].correctness.learn_from_run(stored_doubts.get(name or ""))
    if not run:
        check_origin(config.model.adapter, model())
    test = {each for task in tasks.values() for own in task.test_questions for each in own}
    for name, task in tasks.items():
        if task.train:
            tasks[name] = task.without(stored.in_the_test if (stored := splits[name]) else _to_leave_out(task, test))
    origin = run if run and run.last_step() else RunFolder.of_checkpoint(config.model.adapter)
    before = (
        origin.trained_questions()
        if origin
        else frozenset([UNKNOWN] if config.model.adapter or command == "eval" else [])
    )
    prepared = Prepared(model(), adapter_shapes(config.model, model()), tasks, before)
    _describe_tests(prepared)
    return prepared


def _to_leave_out(task: LoadedTask, test: set[str]) -> set[str]:
    """The task's questions that are in a test too. If that is most of them, the user means to test on training data."""
    shared = {own[0] for own in task.questions if not test.isdisjoint(own)} if test else set()
    if not shared or 2 * len(shared) > len({own[0] for own in task.questions}):
        return set()
    log.warning("%d prompts of %s overlap with the test, and are not trained on.", len(shared), task.sources[0].source)
    return shared


def _describe_tests(prepared: Prepared) -> None:
    for name, task in prepared.tasks.items():
        whose, prefix = (f" of the task {name}", f"tasks.{name}.") if name else ("", "")
        if count := prepared.overlap[name]:
            log.warning(
                "%d evaluation prompts%s overlap with the training set, which flatters the score.", count, whose
            )
        elif task.eval and task.chat.settings.eval is None:
            log.info(
                "There is no %sdata.eval, so evaluation uses %d problems held out of data.train.",
                prefix,
                len(task.eval),
            )
        correctness = task.scorer.correctness
        if correctness.order and correctness.why_no_accuracy:
            log.warning("There is no accuracy. %s", correctness.why_no_accuracy)
