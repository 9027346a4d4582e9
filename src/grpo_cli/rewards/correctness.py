"""Decides whether a response is correct, and whether anybody can know. Nothing else does.

The reward is a weighted sum, of any scale. Accuracy is another question, which one of the rewards answers. Where we
would have to guess which, or from what value, there is no accuracy, and training goes on by the reward.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

from grpo_cli.errors import UsageError
from grpo_cli.graders.base import BuiltIn, Verdict
from grpo_cli.graders.builtin import BUILT_IN
from grpo_cli.graders.judge import Judge
from grpo_cli.graders.reward_model import RewardModel
from grpo_cli.messages import NO_VALUE, nearest
from grpo_cli.records import Score
from grpo_cli.rewards.settings import ENV, RewardSettings, labels_of, position_of
from grpo_cli.settings import build_part

_OF_FORM = re.compile(r"(?i)format|length|penalty|repetition|overlong|xml_?count|tag_count")


@dataclass
class Correctness:
    checkers: list[str]  # the labels of the built-in rewards that may decide
    users: list[str]  # those of the user's functions and environment that may
    is_chosen: bool  # whether the user has said which decides. The first of `order` that gives a number then does
    order: list[str]
    at: float | None
    prefix: str  # of the task's keys, for messages
    has_judge: bool  # or a reward model
    doubt: str | None = None  # why no response gets a verdict. It is settled before training, and so on all ranks
    later_doubt: str | None = None  # why those that got one since make no accuracy

    @classmethod
    def of(cls, settings: RewardSettings, has_own_reward: bool, task: str | None = None) -> "Correctness":
        """`has_own_reward` says whether the task's environment or tools may give a reward that means something."""
        named = dict(zip(labels_of(settings.fn), settings.fn, strict=True)) | ({ENV: ENV} if has_own_reward else {})
        built_ins: dict[str, BuiltIn] = {
            label: build_part(BUILT_IN[name], settings) for label, name in named.items() if name in BUILT_IN
        }
        checkers = [label for label, reward in built_ins.items() if reward.checks_answers]
        users = [label for label in named if label not in built_ins]
        prefix, wanted, order = f"tasks.{task}." if task else "", settings.correct, [*checkers, *users]
        if wanted is None:
            order = []
        elif wanted == "first":
            order = [label for label in named if label in order]
        elif wanted != "auto":
            place = position_of(wanted, list(named.values()))
            if place is None:
                way_out = "For none, write null." if wanted in NO_VALUE else nearest(wanted, named)
                raise UsageError(f"reward.correct={wanted} is not in reward.fn. {way_out}")
            order = [list(named)[place]]
        made = cls(
            checkers,
            users,
            wanted != "auto",
            order,
            settings.correct_at,
            prefix,
            bool({Judge.name, RewardModel.name} & {*settings.fn}),
        )
        if not order:
            cause = "reward.correct is null" if wanted is None else "No reward checks the answer"
            made.doubt = (
                f"{prefix if wanted is None else ''}{cause}. Name the one that does with {prefix}reward.correct."
            )
        elif not checkers and not made.is_chosen:
            made.doubt = made._among_several([label for label in users if label != ENV])
        return made

    @property
    def why_no_accuracy(self) -> str | None:
        return self.doubt or self.later_doubt

    @property
    def threshold(self) -> float:
        """The value from which the deciding reward counts a response as correct."""
        return 1.0 if self.at is None else self.at

    def decider(self, verdicts: Mapping[str, Verdict]) -> str | None:
        """The label of the reward that decides on a response. A user's does so only where no built-in check applies."""
        has_env = ENV in verdicts
        for label in self.order:
            if label in verdicts and verdicts[label].value is not None:
                if self.is_chosen or label in self.checkers:
                    return label
                return label if len([each for each in self.users if each != ENV or has_env]) == 1 else None
        return None

    def judged(self, scores: list[Score], verdicts: list[dict[str, Verdict]]) -> list[Score]:
        """A group's scores with their verdicts. One value that casts doubt on their meaning takes them all away."""
        doubts = (self._doubt_from(each) for each in verdicts)
        if doubt := self.doubt or next(filter(None, doubts), None):
            return [replace(score, doubt=doubt) for score in scores]
        return [self._judged(score, own) for score, own in zip(scores, verdicts, strict=True)]

    def _judged(self, score: Score, verdicts: dict[str, Verdict]) -> Score:
        if score.error:
            return score if score.is_ungraded else replace(score, correct=False)
        if not (label := self.decider(verdicts)):
            return score
        verdict = verdicts[label]
        correct = verdict.answered and (verdict.value or 0) >= self.threshold
        return replace(
            score,
            correct=correct,
            status="correct" if correct else "wrong" if verdict.answered else "no_answer",
            decided_by=label,
            extracted=verdict.extracted,
            strict=verdict.strict,
            lenient=verdict.lenient,
        )

    def _doubt_from(self, verdicts: dict[str, Verdict]) -> str | None:
        if not (label := self.decider(verdicts)):
            is_open = not (self.is_chosen or self.checkers)
            return self._among_several([each for each in self.users if each in verdicts]) if is_open else None
        if verdicts[label].is_of_form and not self.is_chosen:
            return (
                f"Without an answer, {label} checks only the form. Set {self.prefix}reward.correct={label} to count it."
            )
        value = verdicts[label].value or 0
        return self._other_scale(label, f"{value:g}") if value > 1 and self.at is None else None

    def _among_several(self, labels: list[str]) -> str | None:
        if len(labels) < 2:
            return None
        return (
            f"Any of {', '.join(labels)} might be the reward that checks the answer. Name it with "
            f"{self.prefix}reward.correct."
        )

    def _other_scale(self, label: str, given: str) -> str:
        return (
            f"The reward {label} gave {given}, so 1 need not mean correct. "
            f"Set {self.prefix}reward.correct_at to the value from which a response is."
        )

    def learn_who_is_blind(self, labels: Collection[str]) -> None:
        """Takes in which of the user's functions are not given the answer. Such a one may still work it out."""
        for label in set(self.order) & set(labels) if not (self.is_chosen or self.checkers or self.doubt) else ():
            if self.has_judge or _OF_FORM.search(label):
                self.doubt = (
                    f"The reward {label} takes no answer. If it checks one, set {self.prefix}reward.correct={label}."
                )

    def learn_from_trial(self, right: Score, has_answer: bool, wrong: Score | None = None) -> None:
        """Takes in the score of the reference answer itself, which shows a scale on which right is not 1."""
        self.doubt = self.doubt or right.doubt
        label = right.decided_by or ""
        value = right.parts.get(label) or 0
        is_preferred = value > 0 or (wrong and value > (wrong.parts.get(label) or 0))
        if has_answer and label in self.users and self.at is None and value < 1 and is_preferred:
            self.doubt = self._other_scale(label, f"{value:g} for the reference answer")

    def learn_from(self, scores: Iterable[Score]) -> None:
        self.later_doubt = self.why_no_accuracy or next((score.doubt for score in scores if score.doubt), None)

    def learn_from_run(self, doubt: str | None) -> None:
        """Keeps what a stored run has found out about the scale of the same reward."""
        if doubt and self.at is None and doubt.startswith(tuple(f"The reward {label} gave" for label in self.order)):
            self.later_doubt = doubt
