"""Scores groups with a task's rewards, in worker processes. A hang or a crash costs one score, not the run."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace

from grpo_cli.graders.base import BuiltIn, Response, Traits, Verdict
from grpo_cli.records import Episode, Finish, Group, Score
from grpo_cli.rewards.settings import ENV
from grpo_cli.rewards.workers import Call, Reply, RewardWorkers, UsersReward

ENV_FAILURE = "the environment:\n"  # how the error of an episode begins whose environment has failed


@dataclass(frozen=True)
class Combination:
    """The reward is a weighted sum. Whether a response is correct is a separate question, which one reward decides."""

    labels: list[str]
    weights: list[float]
    deciders: list[int]  # positions. The first of them that gives a number decides; none if correctness is not judged
    require_stop: bool

    def score(self, verdicts: list[Verdict], finish: Finish, env_reward: float | None = None) -> Score:
        """An environment's reward is the last part, in a task that has one."""
        has_env = len(self.labels) > len(verdicts)
        verdicts = [*verdicts, Verdict(env_reward)] if has_env else verdicts
        decider = next((place for place in self.deciders if verdicts[place].value is not None), None)
        if decider is not None and self.require_stop and finish == "length":
            verdicts = [_as_unanswered(each) if place == decider else each for place, each in enumerate(verdicts)]
        labelled = dict(zip(self.labels, verdicts, strict=True))
        if has_env and env_reward is None:
            del labelled[ENV]
        score = Score(
            parts={label: verdict.value for label, verdict in labelled.items()},
            logged={name: value for verdict in verdicts for name, value in verdict.logged.items()},
            retried=next(
                (f"reward {label}:\n{each.retried}" for label, each in labelled.items() if each.retried), None
            ),
            stalled=next((f"reward {label}: {each.stalled}" for label, each in labelled.items() if each.stalled), None),
        )
        for label, verdict in labelled.items():
            if verdict.failure:  # a partial sum would rank this response wrongly in its group
                return replace(score, status=verdict.failure, error=f"reward {label}:\n{verdict.error}")
        # As in TRL, None means that a reward does not apply to this row.
        pairs = zip(self.weights, verdicts, strict=True)
        if terms := [weight * verdict.value for weight, verdict in pairs if verdict.value is not None]:
            score = replace(score, reward=sum(terms), status="scored")
        if decider is None:
            return score
        decisive = verdicts[decider]
        correct = (decisive.value or 0) >= 1
        return replace(
            score,
            correct=correct,
            status="correct" if correct else "wrong" if decisive.answered else "no_answer",
            decided_by=self.labels[decider],
            extracted=decisive.extracted,
            strict=decisive.strict,
            lenient=decisive.lenient,
        )


def _as_unanswered(verdict: Verdict) -> Verdict:
    """The verdict on a response that was cut off: it earns nothing, and keeps any penalty."""
    is_right = None if verdict.strict is None else False
    value = min(verdict.value or 0.0, 0.0)
    return replace(verdict, value=value, answered=False, extracted=None, strict=is_right, lenient=is_right)


@dataclass(frozen=True)
class Limits:
    seconds: float  # for each response
    concurrency: int  # calls in flight for each async reward
    max_new_tokens: int
    last_step: int


class Scorer:
    """Calls every reward at once, each in the way that its convention asks for."""

    def __init__(
        self, workers: RewardWorkers, combination: Combination, limits: Limits, apart: dict[int, RewardWorkers]
    ) -> None:
        """`apart` has, by position, the rewards that run in workers of their own, which tasks may share."""
        self.workers, self.combination, self.limits, self.apart = workers, combination, limits, apart
        self._in_flight = [asyncio.Semaphore(limits.concurrency) for _ in workers.rewards]

    @property
    def built_ins(self) -> list[BuiltIn]:
        return [reward for reward in self.workers.rewards if isinstance(reward, BuiltIn)]

    @property
    def needs_answer(self) -> bool:
        return any(traits.needs_answer for traits in self.workers.traits)

    @property
    def reads(self) -> set[str]:
        """The names by which the rewards may read a row's columns, or an episode's environment."""
        return {name for traits in self.workers.traits for name in traits.reads}

    @property
    def users_rewards(self) -> dict[str, Traits]:
        """The traits of the user's own functions, by their labels. An environment's reward has no function."""
        described = zip(self.combination.labels, self.workers.rewards, self.workers.traits, strict=False)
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
        sampled = tuple(token for turn in episode.turns if turn.is_sampled for token in turn.ids)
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
        """Scores the responses as one group. One whose environment has failed gets no score, and no reward sees it."""
        failures = [response.env_outcome and response.env_outcome.failure for response in responses]
        sound = [response for response, failure in zip(responses, failures, strict=True) if not failure]
        scores = iter(await self._scores(sound, step, retry))
        return [Score(status="failed", error=ENV_FAILURE + each) if each else next(scores) for each in failures]

    async def _scores(self, responses: Sequence[Response], step: int, retry: bool) -> list[Score]:
        if not responses:
            return []
        calls = [
            Call(reward, tuple(responses), self.limits.seconds, step, self.limits.last_step)
            for reward in range(len(self.workers.rewards))
        ]
        by_reward = await asyncio.gather(*(self._verdicts(call, retry) for call in calls))
        return [
            self.combination.score(verdicts, response.finish, response.env_outcome and response.env_outcome.reward)
            for response, *verdicts in zip(responses, *by_reward, strict=True)
        ]

    async def _verdicts(self, call: Call, retry: bool) -> list[Verdict]:
        """A response that stalls a built-in reward gets 0 from it: left unscored, it would escape its penalty."""
        verdicts = await self._attempts(call, retry)
        if not retry or not self.workers.traits[call.reward].blames_response:
            return verdicts
        return [Verdict(0.0, retried=each.retried, stalled=each.error) if each.failure else each for each in verdicts]

    async def _attempts(self, call: Call, retry: bool) -> list[Verdict]:
        if self.workers.traits[call.reward].takes_one_response:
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
        if self.workers.traits[call.reward].may_compare and len(sound) > 1:
            reply = await self._call(replace(call, responses=tuple(call.responses[place] for place in sound)))
            for order, place in enumerate(sound):
                verdicts[place] = reply.failure or reply.verdicts[order]
        return verdicts

    async def _one_at_a_time(self, call: Call) -> list[Verdict]:
        replies = await asyncio.gather(*(self._call(replace(call, responses=(one,))) for one in call.responses))
        return [reply.failure or reply.verdicts[0] for reply in replies]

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
            again, cause = await self.workers.call_alone(call), reply.failure.error
        return replace(
            again,
            verdicts=[replace(verdict, retried=cause) for verdict in again.verdicts],
            failure=again.failure and replace(again.failure, retried=cause),
        )
