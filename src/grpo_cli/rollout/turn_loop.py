"""Samples the responses of one group, turn by turn: a window or a pause ends a turn, and the next continues it."""

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field, replace
from typing import Any

from grpo_cli.algorithms.overlong import Overlong
from grpo_cli.engines.protocol import Decoding, Repetition, Request, stop_strings
from grpo_cli.records import Episode, Finish, Group, Problem, TokenIds, Turn
from grpo_cli.rollout.errands import Errands
from grpo_cli.seeds import derive_seed
from grpo_cli.tasks.task import Task


@dataclass(frozen=True)
class Sampling:
    """How the episodes of a batch or an evaluation are sampled."""

    decoding: Decoding
    max_new_tokens: int  # that the policy samples in a whole episode
    overlong: Overlong = field(default_factory=Overlong)
    pausable: bool = False  # whether the engine may be paused, and given a new adapter, in mid-turn
    stop: tuple[str, ...] = ()  # strings that end a message
    repetition: Repetition | None = None  # the loop that cuts an episode off


@dataclass(frozen=True)
class Assignment:
    """Episodes to run for one problem: new ones, the next window of one, or the rest of a group that was halted."""

    group: int
    problem: Problem
    episodes: int
    seed: int
    continues: Episode | None = None
    window: int | None = None  # tokens after which an episode is left paused, for a later step
    halted: tuple[Episode, ...] = ()  # all of the group's episodes, as far as they have come
    env_seed: int = 0  # for an environment's reset, which all episodes of the group share


class TurnLoop:
    """Samples one assignment: a group's responses, or the next part of some that were paused."""

    def __init__(
        self,
        errands: Errands,
        task: Task,
        assignment: Assignment,
        sampling: Sampling,
        is_halted: Callable[[], bool] = lambda: False,
    ) -> None:
        """While `is_halted`, an episode that the engine has paused is returned as it is, and not continued."""
        self.errands, self.task, self.assignment, self.sampling = errands, task, assignment, sampling
        self.prompt_ids, self.is_halted = task.chat.ids(assignment.problem), is_halted
        self.stop = stop_strings(sampling.stop, task.chat.decode_all) if sampling.stop else None
        earlier = assignment.continues or Episode()
        self.start = replace(earlier, trained_turns=len(earlier.turns))
        self.stops_at = min(earlier.length + (assignment.window or sampling.max_new_tokens), sampling.max_new_tokens)

    async def run(self) -> Group:
        """The group, not yet scored."""
        assignment, episodes = self.assignment, await asyncio.gather(*await self._begin())
        rendered = self.task.chat.text(assignment.problem)
        return Group(assignment.group, assignment.problem, self.prompt_ids, tuple(episodes), rendered)

    async def _begin(self) -> list[Coroutine[Any, Any, Episode]]:
        """The rest of each episode. The first turns are one request, which shares the prompt; later ones are apart."""
        assignment = self.assignment
        if any(episode.turns for episode in assignment.halted):
            return [self._continue(number, episode) for number, episode in enumerate(assignment.halted)]
        first_turns = await self._sample(self.start, self._request(self.start, assignment.episodes, assignment.seed))
        return [self._continue(number, self._with_turn(self.start, turn)) for number, turn in enumerate(first_turns)]

    async def _continue(self, number: int, episode: Episode) -> Episode:
        """Takes one response to its end, to the end of its window, or to a halt."""
        while self._may_go_on(episode):
            [turn] = await self._sample(episode, self._request(episode, 1, self._seed(number, episode)))
            episode = self._with_turn(episode, turn)
        return episode

    def _may_go_on(self, episode: Episode) -> bool:
        return not episode.finished and episode.length < self.stops_at and not self.is_halted()

    def _seed(self, number: int, episode: Episode) -> int:
        return derive_seed(self.assignment.seed, number, len(episode.turns))

    def _request(self, episode: Episode, n: int, seed: int) -> Request:
        sampling, tokens = self.sampling, self.stops_at - episode.length
        return Request(
            self.prompt_ids,
            n,
            seed,
            tokens,
            sampling.decoding,
            sampling.pausable,
            self.stop,
            context=episode.ids,
            repetition=sampling.repetition,
        )

    async def _sample(self, episode: Episode, request: Request) -> list[Turn]:
        if self.is_halted():
            return [Turn((), finish="paused")] * request.n
        return [self._cut_at_ending(latest_message(episode), turn) for turn in await self.errands.generate(request)]

    def _cut_at_ending(self, earlier: TokenIds, turn: Turn) -> Turn:
        """Ends the turn at a stop string or a loop. An engine misses one that began in an earlier turn."""
        repetition = self.sampling.repetition
        if self.stop and (count := self.stop.tokens_to_keep(earlier + turn.ids)) is not None:
            turn = _cut(turn, count - len(earlier), "stop")
        if repetition and earlier:
            before_stop = turn.ids[:-1] if turn.finish == "stop" else turn.ids
            if count := repetition.first_end(earlier + before_stop, len(earlier)):
                turn = _cut(turn, count - len(earlier), "length")
        return turn

    def _with_turn(self, episode: Episode, turn: Turn) -> Episode:
        """Appends the policy's turn, and finishes the episode if that has ended its message or was cut off."""
        if turn.ids:  # it may have been paused before its first token
            episode = replace(episode, turns=(*episode.turns, turn))
        message, limit, repetition = latest_message(episode), self.sampling.max_new_tokens, self.sampling.repetition
        if turn.finish == "stop":
            return replace(episode, finish="stop", text=self.task.chat.decode(message))
        if episode.length == limit or (repetition and repetition.ends(message)):
            return replace(episode, finish="length", text=self.task.chat.decode(message), looped=episode.length < limit)
        return episode


def _cut(turn: Turn, count: int, finish: Finish) -> Turn:
    return replace(turn, ids=turn.ids[:count], logprobs=(turn.logprobs or ())[:count], finish=finish)


def latest_message(episode: Episode) -> TokenIds:
    """The tokens since the last observation, which windows and pauses may have spread over several turns."""
    ids: TokenIds = ()
    for turn in episode.turns:
        ids = ids + turn.ids if turn.is_sampled else ()
    return ids
