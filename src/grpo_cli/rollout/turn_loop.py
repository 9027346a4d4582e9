"""Runs the episodes of one group, turn by turn: the policy samples, and the environment answers or ends it."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from grpo_cli.algorithms.overlong import Overlong
from grpo_cli.engines.protocol import Decoding, Engine, Repetition, Request, StopStrings
from grpo_cli.records import Episode, Finish, Group, Problem, TokenIds, Turn
from grpo_cli.seeds import derive_seed
from grpo_cli.tasks.environment import Env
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


class TurnLoop:
    def __init__(
        self,
        engine: Engine,
        task: Task,
        assignment: Assignment,
        sampling: Sampling,
        is_halted: Callable[[], bool] = lambda: False,
    ) -> None:
        """While `is_halted`, an episode that the engine has paused is returned as it is, and not continued."""
        self.engine, self.task, self.assignment, self.sampling = engine, task, assignment, sampling
        self.prompt_ids, self.is_halted = task.chat.ids(assignment.problem), is_halted
        self.stop = StopStrings(sampling.stop, task.chat.decode_all) if sampling.stop else None
        earlier = assignment.continues or Episode()
        self.start = replace(earlier, trained_turns=len(earlier.turns))
        self.stops_at = min(earlier.length + (assignment.window or sampling.max_new_tokens), sampling.max_new_tokens)

    async def run(self) -> Group:
        """The group, not yet scored. Its first turns are one request, which shares the prompt; later ones are apart."""
        assignment = self.assignment
        if any(episode.turns for episode in assignment.halted):
            playing = [self._play(number, episode) for number, episode in enumerate(assignment.halted)]
        else:
            first_turns = await self._sample(self.start, assignment.episodes, assignment.seed)
            playing = [self._play(number, self.start, turn) for number, turn in enumerate(first_turns)]
        episodes, rendered = await asyncio.gather(*playing), self.task.chat.text(assignment.problem)
        return Group(assignment.group, assignment.problem, self.prompt_ids, tuple(episodes), rendered)

    async def _sample(self, episode: Episode, n: int, seed: int) -> list[Turn]:
        if self.is_halted():
            return [Turn((), finish="paused")] * n
        sampling, tokens = self.sampling, self.stops_at - episode.length
        request = Request(
            *(self.prompt_ids, n, seed, tokens, sampling.decoding, sampling.pausable, self.stop),
            context=episode.ids,
            repetition=sampling.repetition,
        )
        return [self._cut_at_ending(_latest_message(episode), turn) for turn in await self.engine.generate(request)]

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

    async def _play(self, number: int, episode: Episode, turn: Turn | None = None) -> Episode:
        """Takes one episode to its end, to the end of its window, or to a halt."""
        env = self.task.new_env()
        if turn:
            episode = await self._after(turn, episode, env)
        while not episode.finished and episode.length < self.stops_at and not self.is_halted():
            [turn] = await self._sample(episode, 1, derive_seed(self.assignment.seed, number, len(episode.turns)))
            episode = await self._after(turn, episode, env)
        return episode

    async def _after(self, turn: Turn, episode: Episode, env: Env) -> Episode:
        """The episode with the policy's turn and the environment's answer, and finished if either ends it."""
        episode, limit, chat = _with_turn(episode, turn), self.sampling.max_new_tokens, self.task.chat
        if turn.finish == "stop":
            text = chat.decode(_latest_message(episode))
            messages = [*episode.messages, {"role": "assistant", "content": text}]
            if (observation := await env.step(messages)) is None:
                return replace(episode, finish="stop", text=text)
            if episode.length < limit:
                episode = _with_turn(episode, Turn(chat.observation_ids(observation, turn.ids[-1])))
                return replace(episode, messages=messages + observation)
        message, repetition = _latest_message(episode), self.sampling.repetition
        if episode.length == limit or (repetition and repetition.ends(message)):
            return replace(episode, finish="length", text=chat.decode(message), looped=episode.length < limit)
        return episode


def _cut(turn: Turn, count: int, finish: Finish) -> Turn:
    return replace(turn, ids=turn.ids[:count], logprobs=(turn.logprobs or ())[:count], finish=finish)


def _with_turn(episode: Episode, turn: Turn) -> Episode:
    """Appends a turn, unless it was paused before its first token."""
    return replace(episode, turns=(*episode.turns, turn)) if turn.ids else episode


def _latest_message(episode: Episode) -> TokenIds:
    """The tokens since the last observation, which windows and pauses may have spread over several turns."""
    ids: TokenIds = ()
    for turn in episode.turns:
        ids = ids + turn.ids if turn.is_sampled else ()
    return ids
