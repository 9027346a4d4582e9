"""A task: its problems, and all that is needed to sample and score episodes for them."""

import asyncio
import sys
from dataclasses import dataclass

from grpo_cli.environments.environment import Environment
from grpo_cli.environments.session import EnvSession
from grpo_cli.records import Episode, Problem, TaskName
from grpo_cli.rewards.scorer import Scorer
from grpo_cli.tasks.chat import Chat
from grpo_cli.tasks.dialogue import Dialogue


@dataclass(frozen=True)
class MultiTurn:
    """A task's tools and environment, with the limits on the episodes that use them."""

    environment: Environment
    dialogue: Dialogue
    max_turns: int
    prompt_tokens: int  # at most, with the text of a reset
    total_tokens: int  # at most, in a prompt and its whole episode
    places: asyncio.Semaphore  # for the episodes that are open at once
    rank: int = 0
    is_read_by_a_reward: bool = False  # as TRL's `environments`

    def lacks_snapshot(self, episode: Episode) -> bool:
        """Whether a reward is to read the environment of a finished episode, which a checkpoint has not kept."""
        outcome, has_state = episode.env_outcome, self.environment.description.has_state
        return self.is_read_by_a_reward and has_state and not (outcome and (outcome.snapshot or outcome.failure))

    def session(self, seed: int, retries: bool = True) -> EnvSession:
        chat = self.dialogue.chat
        return EnvSession(self.environment, chat.toolset.dialect, chat.reader.form.without_headers, seed, retries)


@dataclass(frozen=True)
class Task:
    name: TaskName
    weight: float  # its share of the training prompts, relative to the other tasks'
    chat: Chat
    scorer: Scorer
    train: list[Problem]
    eval: list[Problem]
    multi_turn: MultiTurn | None = None  # None where one question gets one response
    too_long: frozenset[int] = frozenset()  # the places in `eval` of the prompts that do not fit the model
    context: int = sys.maxsize  # the model's, in tokens
    is_shuffled: bool = True  # or else `train` is drawn in its own order
