"""A task: its problems, and all that is needed to sample and score episodes for them."""

from dataclasses import dataclass

from grpo_cli.records import Problem, TaskName
from grpo_cli.rewards.scorer import Scorer
from grpo_cli.tasks.chat import Chat
from grpo_cli.tasks.environment import MultiTurn


@dataclass(frozen=True)
class Task:
    name: TaskName
    weight: float  # its share of the training prompts, relative to the other tasks'
    chat: Chat
    scorer: Scorer
    train: list[Problem]
    eval: list[Problem]
    environment: MultiTurn | None = None  # None where one question gets one response
