"""Plays episodes: the policy writes, and an environment, if there is one, answers or ends the episode.

Tokens are only ever appended. A window, a pause and an observation are each one more turn, and only the turns that the
policy sampled have log-probs, which is all that later tells them apart.
"""

import asyncio
import contextlib
import copy
import itertools
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from grpo_cli.algorithms.loss import Overlong
from grpo_cli.blame import Failure
from grpo_cli.engines.protocol import Decoding, Repetition, Request, stop_strings
from grpo_cli.records import (
    EnvOutcome,
    Episode,
    Finish,
    Group,
    Problem,
    Score,
    TaskName,
    TokenArray,
    TokenIds,
    Turn,
    opens_thinking,
    token_array,
)
from grpo_cli.seeds import derive_seed
from grpo_cli.tasks.task import MultiTurn, Task

_OPENING_TOKENS = 32  # that may hold a template's <think>

Generate = Callable[[Request], Awaitable[list[Turn]]]  # the engine
Ask = Callable[[Coroutine[Any, Any, Any]], Awaitable[Any]]  # runs an environment's work beside the engine


@dataclass(frozen=True)
class Sampling:
    """How the episodes of a batch or an evaluation are sampled."""

    decoding: Decoding
    max_new_tokens: int  # that the policy samples in a whole episode
    overlong: Overlong = field(default_factory=Overlong)
    pausable: bool = False  # whether the engine may be paused, and given a new adapter, in mid-turn
    stop: tuple[str, ...] = ()  # strings that end a message
    repetition: Repetition | None = None  # the loop that cuts an episode off
    own_limits: Mapping[TaskName, int] = field(default_factory=dict)  # in place of `max_new_tokens`

    def of(self, task: TaskName) -> "Sampling":
        return replace(self, max_new_tokens=self.own_limits[task]) if task in self.own_limits else self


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

    @property
    def rank(self) -> int | None:
        """The rank that holds its paused environments, if it has any."""
        outcomes = (each.env_outcome for each in (self.continues, *self.halted) if each)
        return next((each.rank for each in outcomes if each and each.rank is not None), None)

    def regrading(self, episodes: Iterable[Episode]) -> "Assignment":
        """The work of scoring these episodes again. Those that their environment has failed are played anew."""
        return replace(
            self,
            halted=tuple(
                Episode() if each.has_failed else replace(each, score=Score(), penalty=0.0) for each in episodes
            ),
        )


class Diverged(Exception):
    """An episode was played again, and its environment has answered otherwise."""


async def play_episode(
    episode: Episode, sample: Callable[[Episode], Awaitable[Episode | None]], environment: "EnvTurns | None" = None
) -> Episode:
    """Takes one episode to its end, or to a pause.

    `sample` appends a turn of the policy's, or gives None if the episode must wait for a later step.
    """
    try:
        if environment:
            episode = await environment.enter(episode)
        while not episode.finished and (longer := await sample(episode)):
            episode = longer
            if environment and episode.finish == "stop":  # nothing runs from a message that was cut off
                episode = await environment.answer(episode)
        return await environment.leave(episode) if environment else episode
    except Failure as failure:
        assert environment
        return await environment.abandon(episode, failure)


async def play_group(
    task: Task, assignment: Assignment, sampling: Sampling, generate: Generate, ask: Ask, is_halted: Callable[[], bool]
) -> Group:
    """The assignment's episodes, not yet scored. While `is_halted`, one that the engine has paused is not continued."""
    policy = PolicyTurns(task, assignment, sampling, generate, is_halted)

    async def play(number: int, episode: Episode) -> Episode | None:
        sample, multi_turn = partial(policy.next_turn, number), task.multi_turn
        if not multi_turn or (episode.finished and not multi_turn.lacks_snapshot(episode)):
            return await play_episode(episode, sample)
        async with multi_turn.places:
            if is_halted() and not episode.finished:
                return episode
            with contextlib.suppress(Diverged):
                return await play_episode(episode, sample, EnvTurns(multi_turn, policy, ask))
        return None

    begun = list(assignment.halted) or [policy.start] * assignment.episodes
    if not task.multi_turn and not any(episode.turns for episode in assignment.halted):
        begun = await policy.first_turns()
    episodes = begun
    if task.multi_turn or not all(each.finished for each in begun):
        episodes = [each for each in await asyncio.gather(*map(play, itertools.count(), begun)) if each]
    if task.multi_turn and len(episodes) < len(begun):  # all begin again, or the group would lose its long ones
        for episode in episodes:
            await ask(task.multi_turn.environment.release(_outcome_of(episode).ticket or ""))
        return await play_group(
            task, replace(assignment, continues=None, halted=()), sampling, generate, ask, is_halted
        )
    problem = assignment.problem
    return Group(assignment.group, problem, policy.prompt_ids, tuple(episodes), task.chat.text_for_rewards(problem))


class PolicyTurns:
    """The policy's side of one group's episodes: asks the engine for their turns, and sees where they end."""

    def __init__(
        self, task: Task, assignment: Assignment, sampling: Sampling, generate: Generate, is_halted: Callable[[], bool]
    ) -> None:
        self.task, self.assignment, self.sampling = task, assignment, sampling
        self.generate, self.is_halted, self.prompt_ids = generate, is_halted, task.chat.ids(assignment.problem)
        self.stop = stop_strings(sampling.stop, task.chat.reader.decode_all) if sampling.stop else None
        earlier = assignment.continues or Episode()
        self.start = replace(earlier, earlier_turns=len(earlier.turns))
        self.stops_at = min(earlier.length + (assignment.window or sampling.max_new_tokens), sampling.max_new_tokens)

    async def first_turns(self) -> list[Episode]:
        """Begins all episodes with one request, which shares their prompt."""
        if self.is_halted():
            return [self.start] * self.assignment.episodes
        return await self._sample(self.start, self.assignment.episodes, self.assignment.seed)

    async def next_turn(self, number: int, episode: Episode) -> Episode | None:
        if episode.length >= self.stops_at or self.is_halted():
            return None
        [longer] = await self._sample(episode, 1, derive_seed(self.assignment.seed, number, len(episode.turns)))
        return longer

    def prompt_of(self, episode: Episode) -> TokenIds:
        return (episode.env_outcome and episode.env_outcome.prompt_ids) or self.prompt_ids

    def room(self, episode: Episode) -> int:
        """How many more tokens fit the model's context, or what is set aside of it for an episode with turns."""
        total = self.task.multi_turn.total_tokens if self.task.multi_turn else self.task.context
        return total - len(self.prompt_of(episode)) - len(episode.ids)

    async def _sample(self, episode: Episode, n: int, seed: int) -> list[Episode]:
        request = Request(
            self.prompt_of(episode),
            n,
            seed,
            min(self.stops_at - episode.length, self.room(episode)),
            self.sampling.decoding,
            self.sampling.pausable,
            self.stop,
            context=episode.ids,
            repetition=self.sampling.repetition,
            is_one_episode=bool(self.task.multi_turn),
        )
        earlier = latest_message(episode)
        return [self._with_turn(episode, self._cut_at_ending(earlier, turn)) for turn in await self.generate(request)]

    def _cut_at_ending(self, earlier: TokenArray, turn: Turn) -> Turn:
        """Ends the turn at a stop string or a loop. An engine misses one that began in an earlier turn."""
        repetition = self.sampling.repetition
        if self.stop and (count := self.stop.tokens_to_keep(token_array(earlier, turn.ids))) is not None:
            turn = _cut(turn, count - len(earlier), "stop")
        if repetition and earlier:
            before_stop = turn.ids[:-1] if turn.finish == "stop" else turn.ids
            if count := repetition.first_end(token_array(earlier, before_stop), len(earlier)):
                turn = _cut(turn, count - len(earlier), "length")
        return turn

    def _with_turn(self, episode: Episode, turn: Turn) -> Episode:
        """Appends the policy's turn, and finishes the episode if that has ended its message or was cut off."""
        if turn.ids:  # it may have been paused before its first token
            episode = replace(episode, turns=(*episode.turns, turn))
        message, limit, repetition = latest_message(episode), self.sampling.max_new_tokens, self.sampling.repetition
        if turn.finish == "stop":
            return replace(episode, finish="stop", text=self.task.chat.reader.decode(message))
        looped = episode.length < limit and repetition is not None and repetition.ends(message)
        if episode.length == limit or looped or not self.room(episode):
            return replace(episode, finish="length", text=self.task.chat.reader.decode(message), looped=looped)
        return episode


class EnvTurns:
    """The environment's side of one episode: turns its answers into tokens. Whatever it opens, it closes."""

    def __init__(self, multi_turn: MultiTurn, policy: PolicyTurns, ask: Ask) -> None:
        self.limits, self.dialogue, self.policy, self.ask = multi_turn, multi_turn.dialogue, policy, ask
        self.problem, self.session = policy.assignment.problem, multi_turn.session(policy.assignment.env_seed)

    async def enter(self, episode: Episode) -> Episode:
        """Resets the environment for a new episode, or takes it up where it was paused."""
        if not episode.env_outcome:
            return await self._reset(episode)
        # As one request, so that the episode joins the engine at the same pass whether or not it is played again.
        beside_the_engine = copy.copy(self)
        beside_the_engine.ask = lambda work: work
        return await self.ask(beside_the_engine._taken_up(episode))

    async def _taken_up(self, episode: Episode) -> Episode:
        """If its environment is gone, a new one is brought there by the same seed and messages. No state is stored."""
        if self.session.take_up(_outcome_of(episode)):
            return episode
        again = await self._reset(Episode())
        for turn, following in itertools.zip_longest(episode.turns, episode.turns[1:]):
            if turn.is_sampled:
                again = replace(again, turns=(*again.turns, turn), finish=episode.finish, text=episode.text)
                if not following.is_sampled if following else turn.finish == "stop":
                    text = self.dialogue.chat.reader.decode(latest_message(again))
                    again = await self.answer(replace(again, finish="stop", text=text))
        outcomes = _outcome_of(again), _outcome_of(episode)
        if (again.turns, again.finish, outcomes[0].opening) != (episode.turns, episode.finish, outcomes[1].opening):
            await self.ask(self.session.abandon())
            raise Diverged
        return replace(episode, env_outcome=outcomes[0])

    async def _reset(self, episode: Episode) -> Episode:
        chat, limit = self.dialogue.chat, self.limits.prompt_tokens
        if not self.limits.environment.description.has_state:
            return replace(episode, env_outcome=EnvOutcome())
        opening = await self.ask(self.session.reset(self.problem))
        ids = chat.ids(chat.opened(self.problem, opening)) if opening else ()
        if len(ids) > limit:
            raise Failure(f"its reset makes a prompt of {len(ids)} tokens, over {limit} (data.max_prompt_tokens)")
        if not opening and not self.problem.prompt:
            raise Failure("its reset gave no text, and the row has no prompt")
        return replace(episode, env_outcome=EnvOutcome(opening, ids))

    async def answer(self, episode: Episode) -> Episode:
        """The episode, open again behind an observation, unless the environment ends it or nothing more fits."""
        is_out_of_turns = episode.replies >= self.limits.max_turns
        is_last = is_out_of_turns or episode.length >= self.policy.sampling.max_new_tokens
        opened = "<think>" if self._began_in_thought(episode) else ""
        written = self.dialogue.chat.reader.written(latest_message(episode))
        reacting = self.session.react(opened, written, _outcome_of(episode), episode.replies, is_last)
        reaction = await self.ask(reacting)
        if reaction.observation is None:
            return replace(episode, env_outcome=reaction.outcome)
        cut_off = replace(episode, finish="length", env_outcome=replace(reaction.outcome, out_of_turns=is_out_of_turns))
        if is_last:
            return cut_off
        room, to_sample = self.policy.room(episode), self.policy.sampling.max_new_tokens - episode.length
        fitting = room - min(to_sample, room // 4)  # so that the policy can still reply
        observation, separator, is_cut = self.dialogue.fitted(
            self.problem, reaction.observation, episode.ids[-1], fitting
        )
        if len(separator) >= room:
            return cut_off
        outcome = replace(reaction.outcome, cut_observations=reaction.outcome.cut_observations + is_cut)
        turns, messages = (*episode.turns, Turn(separator)), [*episode.messages, reaction.message, *observation]
        return replace(episode, turns=turns, messages=messages, finish="paused", text="", env_outcome=outcome)

    async def leave(self, episode: Episode) -> Episode:
        """The episode with its whole reward, or if it is paused with the ticket for its environment."""
        outcome, limits, turns_left = _outcome_of(episode), self.limits, None
        if not episode.finished:
            return replace(episode, env_outcome=await self.ask(self.session.pause(outcome, limits.rank)))
        if episode.finish == "length":  # its last message has been answered only if it was whole
            turns_left = range(episode.replies + (episode.turns[-1].finish == "stop"), limits.max_turns + 1)
        finishing = self.session.finish(outcome, limits.is_read_by_a_reward, turns_left)
        return replace(episode, env_outcome=await self.ask(finishing))

    async def abandon(self, episode: Episode, failure: Failure) -> Episode:
        await self.ask(self.session.abandon())
        outcome = replace(_outcome_of(episode), failure=str(failure), is_to_blame=failure.is_the_responses, rank=None)
        return replace(episode, finish=episode.finish if episode.finished else "stop", env_outcome=outcome)

    def _began_in_thought(self, episode: Episode) -> bool:
        """Whether the template had opened <think> before the policy's latest message."""
        before = episode.ids[: -len(latest_message(episode))]
        reader = self.dialogue.chat.reader
        shown = reader.form.as_opened(reader.decode_all((before or self.policy.prompt_of(episode))[-_OPENING_TOKENS:]))
        return opens_thinking("" if before else self.problem.prompt, shown)


def latest_message(episode: Episode) -> TokenArray:
    """The tokens since the last observation, which windows and pauses may have spread over several turns."""
    latest = [turn.ids for turn in itertools.takewhile(lambda turn: turn.is_sampled, reversed(episode.turns))]
    return token_array(*reversed(latest))


def _cut(turn: Turn, count: int, finish: Finish) -> Turn:
    return replace(turn, ids=turn.ids[:count], logprobs=(turn.logprobs or ())[:count], finish=finish)


def _outcome_of(episode: Episode) -> EnvOutcome:
    return episode.env_outcome or EnvOutcome()
