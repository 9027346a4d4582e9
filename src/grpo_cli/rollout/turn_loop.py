"""Runs the episodes of one group, turn by turn: the policy samples, and the environment answers or ends it."""

import asyncio
from dataclasses import dataclass, field, replace

from grpo_cli.algorithms.overlong import Overlong
from grpo_cli.engines.protocol import Decoding, Engine, Request, StopStrings
from grpo_cli.records import Episode, Group, Problem, TokenIds, Turn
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


@dataclass(frozen=True)
class Assignment:
    """Episodes to run for one problem: new ones, or the next window of one that an earlier step began."""

    group: int
    problem: Problem
    episodes: int
    seed: int
    continues: Episode | None = None
    window: int | None = None  # tokens after which an episode is left paused, for a later step


class TurnLoop:
    def __init__(self, engine: Engine, task: Task, assignment: Assignment, sampling: Sampling) -> None:
        self.engine, self.task, self.assignment, self.sampling = engine, task, assignment, sampling
        self.prompt_ids = task.chat.ids(assignment.problem)
        self.stop = StopStrings(sampling.stop, task.chat.decode_all) if sampling.stop else None
        earlier = assignment.continues or Episode()
        self.start = replace(earlier, trained_turns=len(earlier.turns))
        self.stops_at = min(earlier.length + (assignment.window or sampling.max_new_tokens), sampling.max_new_tokens)

    async def run(self) -> Group:
        """The group, not yet scored. Its first turns are one request, which shares the prompt; later ones are apart."""
        assignment = self.assignment
        first_turns = await self._sample(self.start, assignment.episodes, assignment.seed)
        episodes = await asyncio.gather(*(self._play(number, turn) for number, turn in enumerate(first_turns)))
        rendered = self.task.chat.text(assignment.problem)
        return Group(assignment.group, assignment.problem, self.prompt_ids, tuple(episodes), rendered)

    async def _sample(self, episode: Episode, n: int, seed: int) -> list[Turn]:
        sampling, tokens = self.sampling, self.stops_at - episode.length
        request = Request(
            self.prompt_ids + episode.ids, n, seed, tokens, sampling.decoding, sampling.pausable, self.stop
        )
        return [self._cut_at_stop(episode, turn) for turn in await self.engine.generate(request)]

    def _cut_at_stop(self, episode: Episode, turn: Turn) -> Turn:
        """Ends the turn at a stop string. An engine misses one that began before a pause or in an earlier window."""
        earlier = _latest_message(episode)
        if not self.stop or (count := self.stop.tokens_to_keep(earlier + turn.ids)) is None:
            return turn
        kept = count - len(earlier)
        return replace(turn, ids=turn.ids[:kept], logprobs=(turn.logprobs or ())[:kept], finish="stop")

    async def _play(self, number: int, turn: Turn) -> Episode:
        """Takes one episode from its first new turn to its end, or to the end of its window."""
        episode, env = self.start, self.task.new_env()
        while True:
            episode = _with_turn(episode, turn)
            if turn.finish == "stop":
                text = self.task.chat.decode(_latest_message(episode))
                messages = [*episode.messages, {"role": "assistant", "content": text}]
                if (observation := await env.step(messages)) is None:
                    return replace(episode, finish="stop", text=text)
                if episode.length < self.sampling.max_new_tokens:
                    episode = _with_turn(episode, Turn(self.task.chat.observation_ids(observation, turn.ids[-1])))
                    episode = replace(episode, messages=messages + observation)
            if episode.length == self.sampling.max_new_tokens:
                text = self.task.chat.decode(_latest_message(episode))
                return replace(episode, finish="length", text=text)
            if episode.length == self.stops_at:
                return episode
            [turn] = await self._sample(episode, 1, derive_seed(self.assignment.seed, number, len(episode.turns)))


def _with_turn(episode: Episode, turn: Turn) -> Episode:
    """Appends a turn, unless it was paused before its first token."""
    return replace(episode, turns=(*episode.turns, turn)) if turn.ids else episode


def _latest_message(episode: Episode) -> TokenIds:
    """The tokens since the last observation, which windows and pauses may have spread over several turns."""
    ids: TokenIds = ()
    for turn in episode.turns:
        ids = ids + turn.ids if turn.is_sampled else ()
    return ids
