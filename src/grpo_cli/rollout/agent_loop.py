"""Runs the episodes of a task with tools or an environment: the policy writes, and the environment answers or ends it.

Each episode advances by itself. Its tokens are only ever appended to, and only those that the policy sampled have
log-probs, which is all that later tells them from observations.
"""

from collections.abc import Coroutine
from dataclasses import replace
from typing import Any

from grpo_cli.environments.terms import EnvFailure
from grpo_cli.environments.world import EnvSession
from grpo_cli.records import EnvOutcome, Episode, Turn, opens_thinking
from grpo_cli.rollout.turn_loop import TurnLoop, latest_message
from grpo_cli.tasks.environment import MultiTurn

_OPENING_TOKENS = 8  # that may hold a template's <think>


class AgentLoop(TurnLoop):
    """Samples one group's episodes, with the environment's answer after each of the policy's messages."""

    @property
    def environment(self) -> MultiTurn:
        assert self.task.environment
        return self.task.environment

    async def _begin(self) -> list[Coroutine[Any, Any, Episode]]:
        episodes = self.assignment.halted or [self.start] * self.assignment.episodes
        return [self._play(number, episode) for number, episode in enumerate(episodes)]

    async def _play(self, number: int, episode: Episode) -> Episode:
        """Takes one episode to its end, or to a pause. Either way, whatever it has opened is closed."""
        environment, ask = self.environment, self.errands.run
        if episode.finished:
            return episode
        async with environment.places:
            if self.is_halted():
                return episode
            visit = environment.visit(self.assignment.env_seed)
            try:
                episode = await self._enter(visit, episode)
                while self._may_go_on(episode):
                    episode = await self._with_policys_turn(number, episode)
                    if episode.finish == "stop":  # nothing runs from a message that was cut off
                        episode = await self._with_reaction(visit, episode)
                play = _play_of(episode)
                leaving = visit.finish(play, environment.is_read_by_a_reward) if episode.finished else visit.pause(play)
                return replace(episode, play=await ask(leaving))
            except EnvFailure as failure:
                await ask(visit.abandon())
                play = replace(_play_of(episode), failure=str(failure), state=None)
                return replace(episode, finish=episode.finish if episode.finished else "stop", play=play)

    async def _enter(self, visit: EnvSession, episode: Episode) -> Episode:
        """Resets the environment for a new episode, or puts it back as it was at the last pause."""
        problem, chat, limit = self.assignment.problem, self.task.chat, self.environment.prompt_tokens
        if not self.environment.world.description.has_state:
            return replace(episode, play=_play_of(episode))
        if episode.play:
            await self.errands.run(visit.restore(episode.play))
            return episode
        opening = await self.errands.run(visit.reset(problem))
        ids = chat.ids(chat.opened(problem, opening)) if opening else ()
        if len(ids) > limit:
            raise EnvFailure(f"its reset makes a prompt of {len(ids)} tokens, over {limit} (data.max_prompt_tokens)")
        if not opening and not problem.prompt:
            raise EnvFailure("its reset gave no text, and the row has no prompt")
        return replace(episode, play=EnvOutcome(opening, ids))

    async def _with_policys_turn(self, number: int, episode: Episode) -> Episode:
        request = self._request(episode, 1, self._seed(number, episode))
        prompt, tokens = _play_of(episode).prompt_ids or self.prompt_ids, min(request.max_tokens, self._room(episode))
        [turn] = await self._sample(
            episode, replace(request, prompt_ids=prompt, max_tokens=tokens, is_one_episode=True)
        )
        episode = self._with_turn(episode, turn)
        if episode.finished or self._room(episode):
            return episode
        return replace(episode, finish="length", text=self.task.chat.decode(latest_message(episode)))

    async def _with_reaction(self, visit: EnvSession, episode: Episode) -> Episode:
        """The episode, open again behind an observation, unless the environment ends it or nothing more fits."""
        environment, replies = self.environment, episode.replies
        is_out_of_turns = replies >= environment.max_turns
        is_last = is_out_of_turns or episode.length >= self.sampling.max_new_tokens
        opened = "<think>" if self._began_in_thought(episode) else ""
        reaction = await self.errands.run(visit.react(opened, episode.text, _play_of(episode), replies, is_last))
        if reaction.observation is None:
            return replace(episode, play=reaction.play)
        cut_off = replace(episode, finish="length", play=replace(reaction.play, out_of_turns=is_out_of_turns))
        if is_last:
            return cut_off
        observation = environment.dialogue.capped(reaction.observation)
        separator = environment.dialogue.separator(self.assignment.problem, observation, episode.ids[-1])
        if len(separator) >= self._room(episode):
            return cut_off
        turns, messages = (*episode.turns, Turn(separator)), [*episode.messages, reaction.message, *observation]
        return replace(episode, turns=turns, messages=messages, finish="paused", text="", play=reaction.play)

    def _room(self, episode: Episode) -> int:
        """How many more tokens fit the model's context."""
        used = len(_play_of(episode).prompt_ids or self.prompt_ids) + len(episode.ids)
        return self.environment.total_tokens - used

    def _began_in_thought(self, episode: Episode) -> bool:
        """Whether the template had opened <think> before the policy's latest message."""
        before = episode.ids[: -len(latest_message(episode))]
        shown = self.task.chat.decode_all(
            (before or _play_of(episode).prompt_ids or self.prompt_ids)[-_OPENING_TOKENS:]
        )
        return opens_thinking("" if before else self.assignment.problem.prompt, shown)


def _play_of(episode: Episode) -> EnvOutcome:
    return episode.play or EnvOutcome()
