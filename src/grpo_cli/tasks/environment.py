"""A task's tools and environment, with the limits on the episodes that use them."""

import asyncio
from dataclasses import dataclass

from grpo_cli.environments.world import Environment, EnvSession
from grpo_cli.tasks.dialogue import Dialogue


@dataclass(frozen=True)
class MultiTurn:
    world: Environment
    dialogue: Dialogue
    max_turns: int
    prompt_tokens: int  # at most, with the text of a reset
    total_tokens: int  # at most, in a prompt and its whole episode
    places: asyncio.Semaphore  # for the episodes that are open at once
    is_read_by_a_reward: bool = False  # as TRL's `environments`

    def visit(self, seed: int) -> EnvSession:
        return EnvSession(self.world, self.dialogue.chat.toolset.dialect, seed)
