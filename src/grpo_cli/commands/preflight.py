"""Loads a command's tasks and the model's facts, with every check that needs no weights."""

import hashlib
import logging
from dataclasses import dataclass, field, replace
from functools import cache

from grpo_cli.config.root import Config
from grpo_cli.data.problems import prompt_key
from grpo_cli.errors import UsageError, naming_task
from grpo_cli.model.adapters import Shapes, adapter_shapes
from grpo_cli.model.facts import ModelFacts
from grpo_cli.records import Problem, TaskName
from grpo_cli.rewards.scorer import Scorer
from grpo_cli.runs.folder import RunFolder
from grpo_cli.runs.identity import check_origin, facts_for
from grpo_cli.runs.resuming import stored_split
from grpo_cli.system.concurrency import Background
from grpo_cli.system.ranks import Ranks
from grpo_cli.tasks.loading import EpisodeLimits, LoadedTask, Purpose, load_task

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prepared:
    facts: ModelFacts
    adapter_shapes: Shapes
    tasks: dict[TaskName, LoadedTask]
    overlap: dict[TaskName, int] = field(default_factory=dict)  # each one's evaluation prompts that are trained on

    @property
    def fingerprint(self) -> str:
        """A hash of the problems to train on, or in an evaluation of those to evaluate."""
        main = [task for task in self.tasks.values() if task.train] or list(self.tasks.values())
        if len(main) == 1:
            return main[0].fingerprint
        return hashlib.sha256(" ".join(task.fingerprint for task in main).encode()).hexdigest()[:16]

    @property
    def train(self) -> list[Problem]:
        return [problem for task in self.tasks.values() for problem in task.train]

    def with_overlap(self, train: list[Problem]) -> "Prepared":
        """Counts each task's evaluation prompts that are among these, and warns of them."""
        trained = set(map(prompt_key, train)) if any(task.eval for task in self.tasks.values()) else set()
        overlap = {name: len(trained.intersection(map(prompt_key, task.eval))) for name, task in self.tasks.items()}
        for name, count in overlap.items():
            if count:
                whose = f" of the task {name}" if name else ""
                log.warning(
                    "%d evaluation prompts%s overlap with the training set, which flatters the score.", count, whose
                )
        return replace(self, overlap=overlap)


def evaluates(config: Config, command: str) -> bool:
    return command == "eval" or (command == "train" and config.eval.every > 0)


def prepare(
    command: str,
    config: Config,
    scorers: dict[TaskName, Scorer],
    background: Background,
    ranks: Ranks,
    run: RunFolder | None = None,
) -> Prepared:
    """`run` is the stored run that the command takes up."""
    if command != "eval" and not config.trained_tasks:
        raise UsageError("Every task has weight 0, so there is nothing to train on. Give one a weight above 0.")
    rollout = config.rollout
    model = cache(lambda: facts_for(config.model, run.info_if_readable() if run else {}))
    episodes = EpisodeLimits(
        rollout.max_turns,
        rollout.max_observation_tokens,
        config.observed_tokens,
        rollout.tool_timeout,
        rollout.env_concurrency,
        config.sandbox,
        paused_by=_why_paused(config) if command == "train" else None,
    )
    purpose = Purpose(
        trains=command != "eval",
        evaluates=evaluates(config, command),
        holds_out=config.eval.every > 0,
        has_teacher=config.algo.has_teacher,
        group_size=rollout.group_size,
        eval_samples=config.eval.samples,
        eval_limit=config.eval.limit,
        longest_response=config.longest_response,
        episodes=episodes,
        model=model,
        ranks=ranks,
        background=background,
    )
    tasks = {}
    for name, settings in (config.mix if purpose.evaluates else config.trained_tasks).items():
        stored = stored_split(run, name, config) if run else None
        with naming_task(name):
            tasks[name] = load_task(name, settings, scorers[name], purpose, stored)
    if not run:
        check_origin(config.model.adapter, model())
    prepared = Prepared(model(), adapter_shapes(config.model, model()), tasks)
    return prepared.with_overlap(prepared.train)


def _why_paused(config: Config) -> str | None:
    if config.algo.collector == "windowed":
        return "algo.collector=windowed"
    return "rollout.staleness (pace=fast)" if config.has_pool else None
