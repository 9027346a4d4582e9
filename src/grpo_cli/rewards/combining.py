"""Combines the verdicts of a task's rewards on one response into its score."""

from dataclasses import dataclass, replace

from grpo_cli.records import Finish, Score
from grpo_cli.rewards.calls import Verdict
from grpo_cli.rewards.labels import ENV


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
