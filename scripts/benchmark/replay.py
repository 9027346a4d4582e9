"""Runs the real scheduler, batch rules and standing pool on recorded lengths and verdicts, with no model."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from grpo_cli.commands.build import build_feed
from grpo_cli.commands.scorers import grading_watch
from grpo_cli.config.root import Config
from grpo_cli.engines.stepped import Job, Sample, SteppedEngine
from grpo_cli.memory.plan import PASS_TOKENS
from grpo_cli.records import Batch, Group, Problem, Score
from grpo_cli.rewards.combination import Combination
from grpo_cli.rewards.correctness import Correctness
from grpo_cli.rewards.settings import RewardSettings
from grpo_cli.rollout.feeds import Position
from grpo_cli.rollout.scheduler import Scheduler
from grpo_cli.system.concurrency import Background
from grpo_cli.system.ranks import Ranks
from grpo_cli.tasks.task import Task
from grpo_cli.training.loop import Progress

_PROMPT_TOKENS = 105  # the mean of GSM8K


@dataclass(frozen=True)
class Recorded:
    """One prompt's group."""

    lengths: Sequence[int]
    verdicts: Sequence[bool]


class ReplayEngine(SteppedEngine):
    """Decodes as vLLM does: a pass adds a token to each row, and reads only so many tokens of new rows.

    A response's tokens are its place in its group.
    """

    is_repeatable = True

    def __init__(self, groups: Sequence[Recorded], max_rows: int) -> None:
        super().__init__(max_rows)
        self.groups, self.read_again = groups, 0  # the tokens of continued responses, which a prefill must run
        self._waiting: deque[tuple[int, list[tuple[Sample, int, int]]]] = deque()  # each with its tokens to read
        self._running: list[tuple[Sample, int, int]] = []  # each with its token, and how many it has to sample

    def update_weights(self, version: int) -> None:
        self.version = version

    def rest(self) -> None:
        """It holds no memory."""

    def _add(self, job: Job) -> None:
        lengths, context = self.groups[job.request.prompt_ids[0]].lengths, job.request.context
        places = context[:1] or range(job.request.n)
        self.read_again += len(context)
        rows = [
            (sample, place, lengths[place] - len(context)) for sample, place in zip(job.samples, places, strict=True)
        ]
        self._waiting.append((_PROMPT_TOKENS + len(context), rows))

    def _step(self) -> None:
        tokens = len(self._running)
        while self._waiting and tokens < PASS_TOKENS and len(self._running) + len(self._waiting[0][1]) <= self.max_rows:
            to_read, rows = self._waiting.popleft()
            tokens += to_read
            self._running += rows
        for sample, token, length in self._running:
            sample.ids.append(token)
            sample.logprobs.append(0.0)
            if len(sample.ids) == length:
                sample.finish = "stop"
        self.usage = self.usage.with_pass(len(self._running))
        self._running = [row for row in self._running if not row[0].finished]

    def _drop(self, jobs: list[Job]) -> None:
        self._waiting.clear()
        self._running.clear()


@dataclass(frozen=True)
class _ChatAndScorer:
    groups: Sequence[Recorded]
    mostly_waits = False
    correctness = Correctness.of(RewardSettings(), has_own_reward=False)
    combination = Combination({}, set(), correctness)

    def ids(self, problem: Problem) -> tuple[int, ...]:
        return (problem.row,)

    def text(self, _: Any) -> str:
        return ""

    decode = text_for_rewards = text

    @property
    def reader(self) -> Any:
        return self

    async def score(self, group: Group, step: int) -> list[Score]:
        return [Score(float(right), right) for right in self.groups[group.problem.row].verdicts]


def task_of(groups: Sequence[Recorded]) -> Task:
    recorded: Any = _ChatAndScorer(groups)
    return Task(None, 1, recorded, recorded, [Problem("", "", {}, "recorded", row) for row in range(len(groups))], [])


@contextmanager
def replayed(
    config: Config, engine: ReplayEngine, progress: Progress | None = None
) -> Iterator[Callable[[int], tuple[Batch, Position]]]:
    """The function that samples a step of a run with this config, from its start or from a checkpoint's progress."""
    tasks = {None: task_of(engine.groups)}
    with Background() as background:
        scheduler = Scheduler(
            engine,
            background,
            tasks,
            grading_watch(config, {name: task.scorer for name, task in tasks.items()}),
            Ranks(torch.device("cpu")),
        )
        feed = build_feed(config, scheduler, progress or Progress())

        def sample(step: int) -> tuple[Batch, Position]:
            scheduler.sync_weights(step - 1)
            return feed.next_batch(step), feed.halt()

        yield sample
