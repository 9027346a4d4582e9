"""The built-in rewards that read a response's text, and the table of all built-in rewards."""

import contextlib
import re
from dataclasses import replace
from typing import Annotated, Literal

from grpo_cli.errors import UsageError
from grpo_cli.graders.base import Bounds, BuiltIn, Response, Traits, Verdict, golds
from grpo_cli.graders.choice import chosen_letter, gold_letter, options_in
from grpo_cli.graders.code.reward import Code
from grpo_cli.graders.judge import Judge
from grpo_cli.graders.math.equivalence import canonical, equivalent, is_readable
from grpo_cli.graders.math.extraction import final_answer
from grpo_cli.graders.math.symbolic import load_math_verify
from grpo_cli.graders.reasoning_gym import ReasoningGym
from grpo_cli.graders.reward_model import RewardModel
from grpo_cli.reasoning import CLOSING, OPENING, after_reasoning
from grpo_cli.records import Problem
from grpo_cli.settings import FREE_TEXT, MAY_CHANGE


class Math(BuiltIn):
    """1 if the response's final answer is mathematically equal to the problem's."""

    name = "math"
    needs_answer = needs_stop = True
    format: Literal["lenient", "strict"] = "lenient"
    """Whether `math` wants the answer marked, as by `\\boxed{}` (`strict`), or also takes a response's last formula."""
    answers: Annotated[Literal["any", "all"] | None, MAY_CHANGE] = None
    """Where a row's answer is a list of different values: whether `math` wants `any` one of them, or `all`, as for the
    roots of an equation. With null, such a row is refused."""

    def golds_of(self, problem: Problem) -> list[str]:
        """Each of them is right by itself."""
        own = golds(problem.answer)
        return [", ".join(own)] if self.answers == "all" else own

    def grade(self, response: Response) -> Verdict:
        found = final_answer(response.whole_text, response.finish == "stop", response.problem.question)
        if found is None:
            return Verdict(0.0, answered=False, strict=False, lenient=False)
        problem = response.problem
        right = any(equivalent(found.text, gold, problem.question) for gold in self.golds_of(problem))
        accepted = found.marked or self.format == "lenient"
        extracted = canonical(found.text) if accepted else None
        return Verdict(float(right and accepted), accepted, extracted, strict=right and found.marked, lenient=right)

    def load(self, bounds: Bounds) -> None:
        load_math_verify()

    def right_response(self, problem: Problem, draft: str) -> str:
        return f"\\boxed{{{self.golds_of(problem)[0] if self.answers == 'all' else draft}}}"

    def can_be_earned(self, problem: Problem) -> bool:
        gold = next(iter(golds(problem.answer)), "")
        is_whole_number = gold.isdigit() and len(gold) < 100  # most answers, which need no grading
        return is_whole_number or (is_readable(gold) and super().can_be_earned(problem))


class Exact(BuiltIn):
    """1 if the whole response after any thinking, or its marked answer, is the answer letter for letter."""

    name = "exact"
    needs_answer = needs_stop = True

    def grade(self, response: Response) -> Verdict:
        accepted, text = golds(response.problem.answer), response.whole_text
        whole, found = after_reasoning(text).strip(), final_answer(text, response.finish == "stop")
        given = found.written if found and found.marked and whole not in accepted else whole
        given = given if given in accepted else given.removesuffix(".")
        return Verdict(float(given in accepted), bool(given), given or None)


class Choice(BuiltIn):
    """1 for the right letter from A to J, or its option, marked as the answer or at an end of the response."""

    name = "choice"
    needs_answer = needs_stop = True

    def grade(self, response: Response) -> Verdict:
        options = options_in(response.problem.question)
        letter = chosen_letter(response.whole_text, response.finish == "stop", options, response.problem.question)
        right = letter is not None and letter in (gold_letter(gold, options) for gold in golds(response.problem.answer))
        return Verdict(float(right), letter is not None, letter)

    def right_response(self, problem: Problem, draft: str) -> str:
        return gold_letter(draft, options_in(problem.question)) or draft


class Regex(BuiltIn):
    """1 if the pattern is found. If it has a group and there is an answer, what it captures must be that answer."""

    name = "regex"
    pattern: Annotated[str | None, FREE_TEXT] = None
    """The regular expression of the `regex` reward."""

    @property
    def checks_answers(self) -> bool:
        with contextlib.suppress(re.error):
            return re.compile(self.pattern or "").groups > 0
        return False

    def grade(self, response: Response) -> Verdict:
        pattern, answer = re.compile(self.pattern or ""), response.problem.answer
        matches = list(pattern.finditer(response.text))
        if not matches or not pattern.groups or answer is None:
            return Verdict(float(bool(matches)), bool(matches), is_of_form=answer is None)
        captured = {(match[1] or "").strip() for match in matches}
        given = captured.pop() if len(captured) == 1 else None  # several are a hedge
        return Verdict(float(given in golds(answer)), bool(given), given)

    def load(self, bounds: Bounds) -> None:
        try:
            re.compile(self.pattern or "")
        except re.error as error:
            raise UsageError(f"reward.pattern is no regular expression: {error}.") from None


class ThinkFormat(BuiltIn):
    """1 for <think>...</think><answer>...</answer>, once each and not empty. The template may have opened the first."""

    name = "think_format"

    def grade(self, response: Response) -> Verdict:
        text = OPENING.sub("<think>", CLOSING.sub("</think>", response.text))
        pieces = re.split(r"(</?think>|</?answer>)", text.strip().removeprefix("<think>"))
        in_order = pieces[1::2] == ["</think>", "<answer>", "</answer>"]
        has_text = [bool(piece.strip()) for piece in pieces[::2]]
        return Verdict(float(in_order and has_text == [True, False, True, False]))


class Length(BuiltIn):
    """From 0 for an empty response down to -1 at the length limit."""

    name = "length"

    @property
    def traits(self) -> Traits:
        return replace(super().traits, reads_ids=True)

    def grade(self, response: Response) -> Verdict:
        return Verdict(-len(response.ids) / response.length_limit)


_KINDS = Math, Exact, Choice, Regex, ThinkFormat, Length, Code, Judge, RewardModel, ReasoningGym
BUILT_IN: dict[str, type[BuiltIn]] = {kind.name: kind for kind in _KINDS}
