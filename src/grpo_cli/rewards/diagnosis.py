"""Reads scored groups for trouble: grading that fails, and rewards that leave nothing to learn."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean
from typing import Any

from grpo_cli.errors import RunError, UsageError
from grpo_cli.graders.builtin import BUILT_IN
from grpo_cli.records import Group, Score, TaskName, by_task
from grpo_cli.rewards.combination import ENV_FAILURE
from grpo_cli.rewards.correctness import Correctness
from grpo_cli.rewards.settings import ENV

log = logging.getLogger(__name__)
_RECENT, _ENOUGH = 256, 16  # responses that the failure rate looks back on, and needs at least
_NOTES: dict[str, Callable[[Score], str | None]] = {
    "stalled a built-in reward, and count as wrong (grading/stalled)": lambda score: score.stalled,
    "were graded again, since a call of a reward failed (grading/retried)": lambda score: (
        None if score.error else score.retried
    ),
    "made their grading fail, and earn their group's lowest": lambda score: None if score.is_ungraded else score.error,
    "have no score, since their grading failed": lambda score: score.error if score.is_ungraded else None,
}


class GradingWatch:
    """Sees every scored group, on every rank. It stops a run whose grading fails, and knows which has an accuracy.

    Each task has its own rate of failures, so that a broken reward cannot hide behind a larger task.
    """

    def __init__(self, max_rates: dict[TaskName, float], correctness: dict[TaskName, Correctness]) -> None:
        self.max_rates, self.correctness = max_rates, correctness
        self.needs_verdicts = False  # as training on correct responses does
        self._recent: dict[TaskName, list[str | None]] = {task: [] for task in max_rates}

    def observe(self, groups: Iterable[Group]) -> None:
        scored = [(group, each.score) for group in groups for each in group.episodes if each.finished]
        for task, correctness in self.correctness.items():
            own = [(group, score) for group, score in scored if group.problem.task == task]
            had_accuracy = not correctness.why_no_accuracy
            correctness.learn_from(score for _, score in own)
            if self.needs_verdicts and own and correctness.order and correctness.why_no_accuracy:
                raise UsageError(f"algo.nll trains on correct responses. {correctness.why_no_accuracy}")
            if had_accuracy and correctness.why_no_accuracy:
                log.warning("There is no accuracy. %s", correctness.why_no_accuracy)
            failures = [score.error and f"{group.problem.place}: {score.error}" for group, score in own]
            self._recent[task] = (self._recent[task] + failures)[-max(_RECENT, len(failures)) :]
        self._check_rates()
        for what, note in _NOTES.items():
            if noted := [f"{group.problem.place}: {text}" for group, score in scored if (text := note(score))]:
                log.warning("%d responses %s. The first, at %s", len(noted), what, noted[0])

    def _check_rates(self) -> None:
        for task, recent in self._recent.items():
            failures = [failure for failure in recent if failure]
            if len(failures) > self.max_rates[task] * max(len(recent), _ENOUGH):
                whose = f" of the task {task}" if task else ""
                way_out = "Mend the reward, raise reward.timeout, for a busy judge lower reward.concurrency,"
                if ENV_FAILURE in failures[-1]:
                    way_out = "Mend the environment,"
                raise RunError(
                    f"Grading failed for {len(failures)} of the last {len(recent)} responses{whose}. {way_out} "
                    f"or raise reward.max_failure_rate. The last failure, at {failures[-1]}"
                )


def outcome_shares(groups: Sequence[Group]) -> dict[str, float]:
    """The shares of groups by outcome, and of episodes that were cut off."""
    counts = Counter(group.outcome for group in groups)
    shares: dict[str, float] = {
        name: counts[name] / len(groups) for name in ("all_wrong", "all_right", "mixed", "tied")
    }
    return shares | {"cut_off": fmean(episode.finish == "length" for group in groups for episode in group.episodes)}


def is_limit_too_low(cut_off: float, accuracy: float) -> bool:
    """Whether most responses are cut off, to their harm. Where most right ones must be among them, it does none."""
    return cut_off > 0.5 and accuracy < 2 * (1 - cut_off) + 0.1


def doubt_about_correctness(groups: Sequence[Group]) -> str | None:
    """Advice if the wrong reward seems to decide what is correct.

    The sign is that it judges all episodes of a task alike, while another reward reaches 1 for some and not for others.
    """
    for task, own in by_task(groups).items():
        judged = [each.score for group in own for each in group.scored if each.score.correct is not None]
        if len({score.correct for score in judged}) != 1:
            continue
        deciders = {score.decided_by for score in judged}
        for label in judged[0].parts:
            values = [value for score in judged if (value := score.parts.get(label)) is not None]
            if label not in deciders and {value >= 1 for value in values} == {True, False}:
                key = f"tasks.{task}.reward.correct" if task else "reward.correct"
                return (
                    f"The reward {judged[0].decided_by} decides what is correct, and finds every response "
                    f"{'right' if judged[0].correct else 'wrong'}, while {label} tells them apart. "
                    f"If {label} is the one that checks the answer, set {key}={label}. "
                    f"If not, the task is just too {'easy' if judged[0].correct else 'hard'} for the model as it is."
                )
    return None


def warn_if_none_is_right(summary: dict[str, Any]) -> None:
    """A reward that was written for another trainer may never match here, and then gives a quiet 0."""
    if summary["accuracy"] == 0 and summary["decided_by"] and summary["decided_by"] not in (*BUILT_IN, ENV):
        log.warning(
            "The reward %s finds no response right. If some are, it may expect reward.completions=with_prompt, the "
            "answer in another form (data.raw_answer), or pay less than 1 (reward.correct_at).",
            summary["decided_by"],
        )
