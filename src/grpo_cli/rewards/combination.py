"""Makes a group's scores from its rewards' verdicts, such that no response gains by escaping one of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from grpo_cli.blame import Failure
from grpo_cli.graders.base import Response, Verdict
from grpo_cli.records import EnvOutcome, Episode, Group, Score
from grpo_cli.rewards.correctness import Correctness
from grpo_cli.rewards.settings import ENV

ENV_FAILURE = "the environment:\n"  # how the error of an episode begins whose environment has failed
Verdicts = dict[str, Verdict]  # on one response, by each reward's label


@dataclass(frozen=True)
class Combination:
    weights: dict[str, float]  # by label, with the environment's own reward last
    need_stop: set[str]  # the rewards that give nothing for a response that was cut off
    correctness: Correctness

    def scores(self, responses: Sequence[Response], verdicts: list[Verdicts]) -> list[Score]:
        outcomes = [response.env_outcome for response in responses]
        worst_turn = min((outcome.worst_turn for outcome in outcomes if outcome), default=0.0)
        verdicts = [own | _of_environment(each, worst_turn) for own, each in zip(verdicts, outcomes, strict=True)]
        for response, own in zip(responses, verdicts, strict=True):
            for label in self.need_stop & own.keys() if response.finish == "length" else ():
                own[label] = own[label] if own[label].value is None else _unanswered(own[label])
        floors = self._floors(verdicts)
        passed = {label for own in verdicts for label, each in own.items() if (each.value or 0) >= 1}
        # Where another response has passed, one that the reward cannot decide has escaped it.
        verdicts = [
            own | {label: replace(own[label], undecided=None) for label in passed & own.keys()} for own in verdicts
        ]
        verdicts = [_with_floors(own, floors) for own in verdicts]
        return self.correctness.judged([self._score(own) for own in verdicts], verdicts)

    def with_peers(self, groups: Sequence[Group]) -> list[Group]:
        """Lowers an escaped response's reward to its task's worst in the batch. Its group may hold no wrong one."""
        episodes = [episode for group in groups for episode in group.scored]
        lowest = min((each.score.reward or 0.0 for each in episodes), default=0.0)
        worst_turn = min((each.env_outcome.worst_turn for each in episodes if each.env_outcome), default=0.0)

        def lowered(episode: Episode, is_alone: bool) -> Episode:
            score, outcome = episode.score, episode.env_outcome
            if score.reward is not None and score.has_escaped:
                return replace(episode, score=replace(score, reward=lowest))
            if score.reward is not None and outcome and is_alone:
                more = _further_forfeit(outcome, worst_turn) - _further_forfeit(outcome, outcome.worst_turn)
                return replace(episode, score=replace(score, reward=score.reward + self.weights.get(ENV, 0.0) * more))
            return episode

        return [
            replace(group, episodes=tuple(map(partial(lowered, is_alone=len(group.scored) == 1), group.episodes)))
            for group in groups
        ]

    def _floors(self, verdicts: list[Verdicts]) -> dict[str, float]:
        """For each reward that applies to the group: its worst value there, or 0 if that is worse."""
        floors = {}
        for label, weight in self.weights.items():
            given = [own[label] for own in verdicts if label in own]
            if any(each.value is not None or (each.failure and each.failure.is_the_responses) for each in given):
                floors[label] = (min if weight >= 0 else max)(0.0, *(each.value or 0.0 for each in given))
        return floors

    def _score(self, verdicts: Verdicts) -> Score:
        def first(name: str, separator: str) -> str | None:
            notes = ((label, getattr(verdict, name)) for label, verdict in verdicts.items())
            return next((f"reward {label}:{separator}{note}" for label, note in notes if note), None)

        # As in TRL, None means that a reward does not apply to this row.
        terms = [self.weights[label] * each.value for label, each in verdicts.items() if each.value is not None]
        terms = [] if first("undecided", " ") else terms  # a partial sum would rank it wrongly
        score = Score(
            reward=sum(terms) if terms else None,
            status="scored" if terms else "unscored",
            parts={label: verdict.value for label, verdict in verdicts.items()},
            logged={name: value for verdict in verdicts.values() for name, value in verdict.logged.items()},
            has_escaped=any(verdict.has_escaped for verdict in verdicts.values()),
            retried=first("retried", "\n"),
            stalled=first("stalled", " "),
        )
        failures = [(label, verdict.failure) for label, verdict in verdicts.items() if verdict.failure]
        if not failures:
            return score
        label, failure = max(failures, key=lambda pair: pair[1].is_the_responses)
        return replace(
            score,
            reward=score.reward if failure.is_the_responses else None,  # a partial sum would rank it wrongly
            status="timed_out" if failure.timed_out else "failed",
            error=f"{ENV_FAILURE}{failure}" if label == ENV else f"reward {label}:\n{failure}",
        )


def _of_environment(outcome: EnvOutcome | None, worst_turn: float) -> Verdicts:
    """An episode that ran out of tokens pays at least what its group's worst turn did."""
    if outcome and outcome.failure:
        failure = Failure(outcome.failure)
        failure.is_the_responses = outcome.is_to_blame
        return {ENV: Verdict(outcome.reward, failure=failure)}
    if outcome is None or outcome.reward is None:
        return {}
    return {ENV: Verdict(outcome.reward + _further_forfeit(outcome, worst_turn))}


def _further_forfeit(outcome: EnvOutcome, worst_turn: float) -> float:
    return 0.0 if outcome.forfeit is None else min(worst_turn - outcome.forfeit, 0.0)


def _with_floors(verdicts: Verdicts, floors: dict[str, float]) -> Verdicts:
    """A response that a reward has passed over gets its floor. One that has made any fail gets all of them."""
    failures = [verdict.failure for verdict in verdicts.values() if verdict.failure]
    if any(failure.is_the_responses for failure in failures):
        return verdicts | {
            label: replace(verdicts.get(label, Verdict()), value=floor, has_escaped=True)
            for label, floor in floors.items()
        }
    passed_over = (label for label in floors if label in verdicts and verdicts[label].is_silent and not failures)
    return verdicts | {label: replace(verdicts[label], value=floors[label], answered=False) for label in passed_over}


def _unanswered(verdict: Verdict) -> Verdict:
    """The verdict on a response that was cut off: it earns nothing, and keeps any penalty."""
    is_right = None if verdict.strict is None else False
    value = min(verdict.value or 0.0, 0.0)
    return replace(verdict, value=value, answered=False, extracted=None, strict=is_right, lenient=is_right)
