"""Scores groups with a task's rewards, in worker processes. A hang or a crash costs one score, not the run."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from grpo_cli.records import Episode, Group, Score
from grpo_cli.rewards.base import BuiltIn
from grpo_cli.rewards.calls import Call, Reply, Response, Verdict
from grpo_cli.rewards.combining import Combination
from grpo_cli.rewards.pool import RewardWorkers

ENV_FAILURE = "the environment:\n"  # how the error of an episode begins whose environment has failed


class Scorer(Protocol):
    @property
    def mostly_waits(self) -> bool:
        """Whether scoring is spent waiting, as for a judge on a server, so that many groups take as long as one."""

    async def score(self, group: Group, step: int) -> list[Score]:
        """A score for each of the group's episodes, all of which are finished."""


@dataclass(frozen=True)
class Limits:
    seconds: float  # for each response
    concurrency: int  # calls in flight for each async reward
    max_new_tokens: int
    last_step: int


class Scorer_:
    """Calls every reward at once, each in the way that its convention asks for."""

    def __init__(
        self, pool: RewardWorkers, combination: Combination, limits: Limits, apart: dict[int, RewardWorkers]
    ) -> None:
        """`apart` has, by position, the rewards that run in a pool of their own, which tasks may share."""
        self.pool, self.combination, self.limits, self.apart = pool, combination, limits, apart
        self._in_flight = [asyncio.Semaphore(limits.concurrency) for _ in pool.rewards]

    @property
    def built_ins(self) -> list[BuiltIn]:
        return [reward for reward in self.pool.rewards if isinstance(reward, BuiltIn)]

    @property
    def needs_answer(self) -> bool:
        return any(traits.needs_answer for traits in self.pool.traits)

    @property
    def reads(self) -> set[str]:
        """The names by which the rewards may read a row's columns, or an episode's environment."""
        return {name for traits in self.pool.traits for name in traits.reads}

    @property
    def mostly_waits(self) -> bool:
        return any(traits.is_async for traits in self.pool.traits)

    async def score(self, group: Group, step: int) -> list[Score]:
        return await self.score_responses([self._response(group, episode) for episode in group.episodes], step)

    def _response(self, group: Group, episode: Episode) -> Response:
        sampled = tuple(token for turn in episode.turns if turn.is_sampled for token in turn.ids)
        return Response(
            group.problem_of(episode),
            episode.text,
            sampled,
            episode.finish,
            self.limits.max_new_tokens,
            group.rendered_prompt,
            episode.messages,
            episode.play,
        )

    async def score_responses(self, responses: Sequence[Response], step: int = 0, retry: bool = True) -> list[Score]:
        """Scores the responses as one group. One whose environment has failed gets no score, and no reward sees it."""
        failures = [response.play and response.play.failure for response in responses]
        sound = [response for response, failure in zip(responses, failures, strict=True) if not failure]
        scores = iter(await self._scores(sound, step, retry))
        return [Score(status="failed", error=ENV_FAILURE + each) if each else next(scores) for each in failures]

    async def _scores(self, responses: Sequence[Response], step: int, retry: bool) -> list[Score]:
        if not responses:
            return []
        calls = [
            Call(reward, tuple(responses), self.limits.seconds, step, self.limits.last_step)
            for reward in range(len(self.pool.rewards))
        ]
        by_reward = await asyncio.gather(*(self._verdicts(call, retry) for call in calls))
        return [
            self.combination.score(verdicts, response.finish, response.play and response.play.reward)
            for response, *verdicts in zip(responses, *by_reward, strict=True)
        ]

    async def _verdicts(self, call: Call, retry: bool) -> list[Verdict]:
        """A response that stalls a built-in reward gets 0 from it: left unscored, it would escape its penalty."""
        verdicts = await self._attempts(call, retry)
        if not retry or not self.pool.traits[call.reward].blames_response:
            return verdicts
        return [Verdict(0.0, retried=each.retried, stalled=each.error) if each.failure else each for each in verdicts]

    async def _attempts(self, call: Call, retry: bool) -> list[Verdict]:
        if self.pool.traits[call.reward].takes_one_response:
            return await self._one_at_a_time(call)
        reply = await self._call(call)
        if reply.failure is None:
            return reply.verdicts
        if not retry or len(call.responses) == 1:
            return [reply.failure] * len(call.responses)
        return [replace(verdict, retried=reply.failure.error) for verdict in await self._after_failure(call)]

    async def _after_failure(self, call: Call) -> list[Verdict]:
        """Finds the responses that break the reward, by calling it on each alone, and spares the others.

        A reward that may compare responses gets those others again as one group: alone, each would be its own best.
        """
        verdicts = await self._one_at_a_time(call)
        sound = [place for place, verdict in enumerate(verdicts) if verdict.failure is None]
        if self.pool.traits[call.reward].may_compare and len(sound) > 1:
            reply = await self._call(replace(call, responses=tuple(call.responses[place] for place in sound)))
            for order, place in enumerate(sound):
                verdicts[place] = reply.failure or reply.verdicts[order]
        return verdicts

    async def _one_at_a_time(self, call: Call) -> list[Verdict]:
        replies = await asyncio.gather(*(self._call(replace(call, responses=(one,))) for one in call.responses))
        return [reply.failure or reply.verdicts[0] for reply in replies]

    async def _call(self, call: Call) -> Reply:
        traits = self.pool.traits[call.reward]
        if traits.may_compare:  # a built-in takes a millisecond or stalls, so its call needs no more than one limit
            call = replace(call, seconds=call.seconds * len(call.responses))
        if isinstance(reward := self.pool.rewards[call.reward], BuiltIn) and traits.takes_one_response:
            call = replace(call, seconds=reward.seconds_for(call.responses[0], self.pool.bounds))
        if call.reward in self.apart:
            return await self.apart[call.reward].call_alone(replace(call, reward=0))
        if not traits.is_async:
            return await self.pool.call_alone(call)
        async with self._in_flight[call.reward]:
            reply = await self.pool.call_among_others(call)
            if not (reply.failure and reply.may_be_anothers_fault):
                return reply
            again, cause = await self.pool.call_alone(call), reply.failure.error
        return replace(
            again,
            verdicts=[replace(verdict, retried=cause) for verdict in again.verdicts],
            failure=again.failure and replace(again.failure, retried=cause),
        )
