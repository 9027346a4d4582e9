"""Scores responses in worker processes. A hang or a crash costs one score, not the run."""

import re
import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Self

from grpo_cli.config.schema import Config, Reward
from grpo_cli.errors import RunError, UsageError, nearest
from grpo_cli.records import Completion, Group, Problem, Score, Status
from grpo_cli.rewards.builtin import BUILT_IN, Rules, Verdict
from grpo_cli.rewards.calling import Call
from grpo_cli.rewards.worker import Worker

_RECENT, _ENOUGH = 256, 16  # responses that the failure rate looks back on, and needs at least


def reward_rules(config: Config) -> Rules:
    return Rules(config.reward.format, config.reward.pattern, config.rollout.max_new_tokens, config.train.steps)


def reward_labels(settings: Reward) -> list[str]:
    names = [re.split("[:.]", name)[-1] for name in settings.fn]
    return [name if names.count(name) == 1 else f"{name}_{place}" for place, name in enumerate(names)]


def deciding_reward(settings: Reward) -> int | None:
    """The position of the reward that decides `correct`."""
    labels, wanted = reward_labels(settings), settings.correct
    if wanted is None:
        return None
    for place, (name, label) in enumerate(zip(settings.fn, labels, strict=True)):
        if wanted in (name, label, str(place)):
            return place
    if wanted == "first":
        return 0
    if (function := wanted.rpartition(":")[2]) in labels:
        return labels.index(function)
    raise UsageError(f"reward.correct={wanted} is not in reward.fn. {nearest(wanted, labels)}")


def _check(settings: Reward) -> None:
    for name in settings.fn:
        if name not in BUILT_IN and not set(name) & set(":."):
            raise UsageError(f"{name} is no built-in reward. {nearest(name, BUILT_IN)} Name your own as file.py:name.")
    if settings.weights and len(settings.weights) != len(settings.fn):
        raise UsageError(f"reward.weights needs one weight for each of the {len(settings.fn)} rewards in reward.fn.")
    if ("regex" in settings.fn) != (settings.pattern is not None):
        raise UsageError("The regex reward and reward.pattern go together: reward=regex 'reward.pattern=^\\d+$'.")
    try:
        re.compile(settings.pattern or "")
    except re.error as error:
        raise UsageError(f"reward.pattern is no regular expression: {error}.") from None


class Grader:
    def __init__(self, config: Config) -> None:
        _check(config.reward)
        self.rules, self.settings = reward_rules(config), config.reward
        self.labels, self.decider = reward_labels(config.reward), deciding_reward(config.reward)
        self._threads = ThreadPoolExecutor(config.reward.workers)
        self._workers: dict[int, Worker] = {}  # by thread
        self._lock, self._closed = threading.Lock(), False
        self._recent: deque[str | None] = deque(maxlen=_RECENT)
        self.needs_answer, self._singly = False, list[bool]()

    def __enter__(self) -> Self:
        try:
            self._threads.submit(self._worker).result()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._closed = True
        for worker in self._workers.values():
            worker.kill()
        self._threads.shutdown(cancel_futures=True)

    def submit(self, problem: Problem, responses: list[Completion], step: int = 0) -> Future[None]:
        """Sets each response's score."""
        return self._threads.submit(self._score, Call(problem, responses, step))

    def check_failures(self, groups: Sequence[Group]) -> None:
        for group in groups:
            errors = (response.score.error for response in group.completions if response.finished)
            self._recent.extend(error and f"{group.problem.place}: {error}" for error in errors)
        failures = [failure for failure in self._recent if failure]
        if len(failures) > self.settings.max_failure_rate * max(len(self._recent), _ENOUGH):
            raise RunError(
                f"Grading failed for {len(failures)} of the last {len(self._recent)} responses. Mend the reward, "
                f"or raise reward.timeout or reward.max_failure_rate. The last failure, at {failures[-1]}"
            )

    def _worker(self) -> Worker:
        worker = self._workers.get(threading.get_ident())
        if worker is None or not worker.alive:
            with self._lock:
                if self._closed:
                    raise RunError("Grading has stopped.")
                worker = self._workers[threading.get_ident()] = Worker()
            self.needs_answer, self._singly = worker.load(self.settings.fn, self.rules)
        return worker

    def _score(self, call: Call) -> None:
        if call.responses:
            by_reward = [self._verdicts(reward, call) for reward in range(len(self.labels))]
            for response, *verdicts in zip(call.responses, *by_reward, strict=True):
                response.score = self._combine(response, verdicts)

    def _verdicts(self, reward: int, call: Call) -> list[Verdict]:
        if len(call.responses) == 1 or not self._singly[reward]:
            reply = self._worker().grade(reward, call, self.settings.timeout)
            if isinstance(reply, list):
                return reply
            if len(call.responses) == 1:
                return [reply]
        # One at a time. After a failure, this finds the response that did it and spares the others.
        return [self._verdicts(reward, replace(call, responses=[response]))[0] for response in call.responses]

    def _combine(self, response: Completion, verdicts: list[Verdict]) -> Score:
        decisive = Verdict() if self.decider is None else verdicts[self.decider]
        if self.settings.require_stop and response.finish == "length" and decisive.value is not None:
            decisive.value, decisive.answered, decisive.extracted = min(decisive.value, 0.0), False, None
            if decisive.strict is not None:
                decisive.strict = decisive.lenient = False
        score = Score(parts={label: verdict.value for label, verdict in zip(self.labels, verdicts, strict=True)})
        for label, verdict in zip(self.labels, verdicts, strict=True):
            score.logged |= verdict.logged
            if verdict.failure:  # a partial sum would rank this response wrongly among its siblings
                failure: Status = "timed_out" if verdict.failure == "timed_out" else "failed"
                return replace(score, status=failure, error=f"reward {label}:\n{verdict.error}")
        weights = self.settings.weights or [1.0] * len(verdicts)
        # As in TRL, None means that a reward does not apply to this row.
        if terms := [weight * v.value for weight, v in zip(weights, verdicts, strict=True) if v.value is not None]:
            score.reward, score.status = sum(terms), "scored"
        if decisive.value is not None:
            score.correct = decisive.value >= 1
            score.status = "correct" if score.correct else "wrong" if decisive.answered else "no_answer"
            score.extracted, score.strict, score.lenient = decisive.extracted, decisive.strict, decisive.lenient
        return score
