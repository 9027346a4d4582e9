"""Reads scored groups for trouble: grading that fails, and rewards that leave nothing to learn."""

import logging
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from statistics import fmean

from grpo_cli.errors import RunError
from grpo_cli.records import Group, TaskName, by_task
from grpo_cli.rewards.scorer import ENV_FAILURE

log = logging.getLogger(__name__)
_RECENT, _ENOUGH = 256, 16  # responses that the failure rate looks back on, and needs at least


class FailureWatch:
    """Each task has its own rate, so that a broken reward cannot hide behind a larger task."""

    def __init__(self, max_rates: dict[TaskName, float]) -> None:
        self.max_rates = max_rates
        self._recent: dict[TaskName, deque[str | None]] = {task: deque(maxlen=_RECENT) for task in max_rates}

    def observe(self, groups: Iterable[Group]) -> None:
        failed, retried, stalled = [], [], []
        for group in groups:
            for score in (episode.score for episode in group.episodes if episode.finished):
                failure = score.error and f"{group.problem.place}: {score.error}"
                self._recent[group.problem.task].append(failure)
                if failure:
                    failed.append(failure)
                if score.retried:
                    retried.append(f"{group.problem.place}: {score.retried}")
                if score.stalled:
                    stalled.append(f"{group.problem.place}: {score.stalled}")
        if stalled:
            log.warning(
                "%d responses stalled a built-in reward, and count as wrong (grading/stalled). The first, at %s",
                len(stalled),
                stalled[0],
            )
        if retried:
            log.warning(
                "A call of a reward failed, so %d responses were graded again (grading/retried), and %d in all have "
                "no score. The first failure, at %s",
                len(retried),
                len(failed),
                retried[0],
            )
        self._check_rates()
        if failed and not retried:
            log.warning("%d responses have no score. The first failure, at %s", len(failed), failed[0])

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


def check_any_was_graded(groups: list[Group]) -> None:
    """Refuses a result that rests on no verdict at all. A handful of failures is too few for the watch to stop."""
    errors = [episode.score.error for group in groups for episode in group.episodes]
    if all(errors):
        raise RunError(f"Grading failed for every response. Mend the reward. At {groups[0].problem.place}: {errors[0]}")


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
    """Advice if the wrong reward seems to decide what is correct, as when a format reward is listed first.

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
