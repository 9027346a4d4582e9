"""What answers the policy between the turns of an episode."""

from typing import Protocol

from grpo_cli.records import Messages


class Env(Protocol):
    async def step(self, messages: Messages) -> Messages | None:
        """The observation that follows the policy's latest message, or None to end the episode.

        `messages` is all that came after the prompt.
        """


class SingleTurn:
    """The environment of a task with one question and one response."""

    async def step(self, messages: Messages) -> Messages | None:
        return None
