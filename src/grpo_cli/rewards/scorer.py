"""Scores groups with a task's rewards, in worker processes. A hang or a crash costs one score, not the run."""

import asyncio
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from grpo_cli.blame import Failure, Inquiry
from grpo_cli.graders.base import BuiltIn, Response, Traits, Verdict
from grpo_cli.messages import warn_once
from grpo_cli.records import Episode, Group, Score, token_array
from grpo_cli.rewards.combination import Combination, Verdicts
from grpo_cli.rewards.workers import Call, Reply, RewardWorkers, UsersReward


@dataclass(frozen=True)
class Limits:
    seconds: float  # for each response
    concurrency: int  # calls in flight for each async reward
    max_new_tokens: int
    last_step: int


log = logging.getLogger(__name__)


class Scorer:
    """Calls every reward at once, each in the way that its convention asks for."""

    def __init__(
        self, workers: RewardWorkers, combination: Combination, limits: Limits, apart: dict[int, RewardWorkers]
    ) -> None:
        """`apart` has, by position, the rewards that run in workers of their own, which tasks may share."""
        self.workers, self.combination, self.limits, self.apart = workers, combination, limits, apart
        self.correctness, self.labels = combination.correctness, list(combination.weights)[: len(workers.rewards)]
        self._in_flight = [asyncio.Semaphore(limits.concurrency) for _ in workers.rewards]
        self._inquiries = [Inquiry() for _ in workers.rewards]
        # For each reward, the response that it has liked best, which has gone through most of its code, and the least
        # that it has given.
        self._controls: dict[int, tuple[float, Response]] = {}
        self._lowest: dict[int, float] = {}

    @property
    def built_ins(self) -> list[BuiltIn]:
        return [reward for reward in self.workers.rewards if isinstance(reward, BuiltIn)]

    @property
    def needs_answer(self) -> bool:
        return any(traits.needs_answer for traits in self.workers.traits)

    @property
    def reads_ids(self) -> bool:
        return any(traits.reads_ids for traits in self.workers.traits)

    @property
    def reads(self) -> set[str]:
        """The names by which the rewards may read a row's columns, or an episode's environment."""
        return {name for traits in self.workers.traits for name in traits.reads}

    @property
    def users_rewards(self) -> dict[str, Traits]:
        """The traits of the user's own functions, by their labels."""
        described = zip(self.labels, self.workers.rewards, self.workers.traits, strict=True)
        return {label: traits for label, reward, traits in described if isinstance(reward, UsersReward)}

    @property
    def may_compare(self) -> bool:
        """Whether a response's score may depend on the others that are scored with it."""
        return any(traits.may_compare for traits in self.workers.traits)

    @property
    def source_files(self) -> dict[str, str]:
        """The hash of each of the user's files that the rewards have imported."""
        return self.workers.source_files

    @property
    def mostly_waits(self) -> bool:
        """Whether scoring is spent waiting, as for a judge on a server, so that many groups take as long as one."""
        return any(traits.is_async for traits in self.workers.traits)

    async def score(self, group: Group, step: int) -> list[Score]:
        """A score for each of the group's episodes, all of which are finished."""
        return await self.score_responses([self._response(group, episode) for episode in group.episodes], step)

    def _response(self, group: Group, episode: Episode) -> Response:
        sampled = token_array(*[turn.ids for turn in episode.turns if turn.is_sampled])
        return Response(
            group.problem_of(episode),
            episode.text,
            sampled,
            episode.finish,
            self.limits.max_new_tokens,
            group.rendered_prompt,
            episode.messages,
            episode.env_outcome,
        )

    async def score_responses(self, responses: Sequence[Response], step: int = 0, retry: bool = True) -> list[Score]:
        """Scores the responses as one group. No reward sees one whose environment has failed."""
        sound = {
            place: each for place, each in enumerate(responses) if not (each.env_outcome and each.env_outcome.failure)
        }
        verdicts: list[Verdicts] = [{} for _ in responses]
        if sound:
            limits = self.limits
            calls = [
                Call(each, (*sound.values(),), limits.seconds, step, limits.last_step)
                for each in range(len(self.labels))
            ]
            by_reward = await asyncio.gather(*(self._verdicts(call, retry) for call in calls))
            is_silent = [retry and all(each.is_silent for each in own) for own in by_reward]
            for place, label in enumerate(self.labels):
                if is_silent[place] and (all(is_silent) or label in self.correctness.order):
                    by_reward[place] = await self._without_a_number(calls[place], by_reward[place])
            for place, *own in zip(sound, *by_reward, strict=True):
                verdicts[place] = dict(zip(self.labels, own, strict=True))
        for label in {label for own in verdicts for label in own if own[label].undecided}:
            warn_once(log, f"The reward {label} has no verdict on some responses. Their logged.{label} says why.")
        return self.combination.scores(responses, verdicts)

    async def _verdicts(self, call: Call, retry: bool) -> list[Verdict]:
        """After a failure each response is graded alone, to find those that break the reward and spare the others.

        A reward that may compare responses gets those others again as one group: alone, each would be its own best.
        """
        traits = self.workers.traits[call.reward]
        is_alone = traits.takes_one_response or len(call.responses) == 1
        verdicts = await (self._one_at_a_time(call) if is_alone else self._together(call))
        if not retry or not any(verdict.failure for verdict in verdicts):
            return verdicts
        causes = [verdict.retried or (str(verdict.failure) if verdict.failure else None) for verdict in verdicts]
        is_regrouped = not is_alone and all(verdict.failure for verdict in verdicts)
        if is_regrouped:
            verdicts = await self._one_at_a_time(call)
        verdicts = await asyncio.gather(*map(partial(self._settled, call), call.responses, verdicts))
        sound = [place for place, verdict in enumerate(verdicts) if not verdict.failure]
        if traits.may_compare and len(sound) > 1 and any(causes[place] for place in sound):
            again = await self._regraded(replace(call, responses=tuple(call.responses[place] for place in sound)))
            for place, verdict in zip(sound, again, strict=True):
                verdicts[place] = verdict
        return [replace(verdict, retried=cause) for verdict, cause in zip(verdicts, causes, strict=True)]

    async def _settled(self, call: Call, response: Response, verdict: Verdict) -> Verdict:
        """The verdict on a response after all of its tries. One that stalls a built-in reward gets 0 from it."""
        traits, alone = self.workers.traits[call.reward], replace(call, responses=(response,))
        if not verdict.failure or (verdict.failure.is_outage and traits.retries_itself):
            return verdict

        is_a_services = bool(verdict.failure.status)

        async def others_succeed() -> bool:
            best = self._controls.get(call.reward, (-math.inf,))[0]
            if is_a_services and best <= self._lowest.get(call.reward, 0.0):
                return False  # what has earned nothing may never have reached the service
            return traits.only_reads_text or not (await self._on_another_response(alone)).failure

        try:
            [verdict] = await self._inquiries[call.reward].retried(
                verdict.failure, partial(self._attempt, alone), others_succeed, traits.retries_itself
            )
        except Failure as failure:
            is_stalled = traits.only_reads_text and failure.is_the_responses
            return Verdict(0.0, stalled=str(failure)) if is_stalled else Verdict(failure=failure)
        return verdict

    async def _regraded(self, call: Call) -> list[Verdict]:
        """Responses that are each sound by themselves, as a group. If that fails, none of them is to blame."""
        try:
            return await self._attempt(call)
        except Failure as first:
            try:
                return await self._inquiries[call.reward].retried(first, partial(self._attempt, call), _never)
            except Failure as last:
                return [Verdict(failure=last)] * len(call.responses)

    async def _without_a_number(self, call: Call, verdicts: list[Verdict]) -> list[Verdict]:
        """None is for a row that a reward does not apply to. If another response gets a number here, it does."""
        if (value := (await self._on_another_response(call)).value) is None:
            return verdicts
        return [replace(verdict, value=min(value, 0.0), answered=False, has_escaped=True) for verdict in verdicts]

    async def _on_another_response(self, call: Call) -> Verdict:
        """What the reward makes of a text that it could grade before, as a response to this call's problem."""
        if not (known := self._controls.get(call.reward)):
            return Verdict(failure=Failure("it has graded no response yet"))
        own = call.responses[0]
        other = replace(known[1], problem=own.problem, rendered_prompt=own.rendered_prompt)
        return (await self._together(replace(call, responses=(other,))))[0]

    async def _attempt(self, call: Call) -> list[Verdict]:
        verdicts = await self._together(call)
        if failure := next((verdict.failure for verdict in verdicts if verdict.failure), None):
            raise failure
        return verdicts

    async def _one_at_a_time(self, call: Call) -> list[Verdict]:
        found = await asyncio.gather(*(self._together(replace(call, responses=(one,))) for one in call.responses))
        return [verdict for [verdict] in found]

    async def _together(self, call: Call) -> list[Verdict]:
        reply = await self._call(call)
        verdicts = [Verdict(failure=reply.failure)] * len(call.responses) if reply.failure else reply.verdicts
        for response, verdict in zip(call.responses, verdicts, strict=True):
            if verdict.value is not None and verdict.answered:
                self._lowest[call.reward] = min(verdict.value, self._lowest.get(call.reward, 0.0))
                if verdict.value >= self._controls.get(call.reward, (-math.inf,))[0]:
                    self._controls[call.reward] = verdict.value, response
        return verdicts

    async def _call(self, call: Call) -> Reply:
        traits = self.workers.traits[call.reward]
        if traits.may_compare:  # a built-in takes a millisecond or stalls, so its call needs no more than one limit
            call = replace(call, seconds=call.seconds * len(call.responses))
        if isinstance(reward := self.workers.rewards[call.reward], BuiltIn) and traits.takes_one_response:
            call = replace(call, seconds=reward.seconds_for(call.responses[0], self.workers.bounds))
        if call.reward in self.apart:
            return await self.apart[call.reward].call_alone(replace(call, reward=0))
        if not traits.is_async:
            return await self.workers.call_alone(call)
        async with self._in_flight[call.reward]:
            reply = await self.workers.call_among_others(call)
            if not (reply.failure and reply.may_be_anothers_fault):
                return reply
            again, cause = await self.workers.call_alone(call), str(reply.failure)
        return replace(again, verdicts=[replace(verdict, retried=cause) for verdict in again.verdicts])


async def _never() -> bool:
    return False
