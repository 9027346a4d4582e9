"""The built-in rewards. Each is a class that grades one response, and its fields are keys under `reward`."""

import re
from typing import Annotated, Any, ClassVar, Literal

from grpo_cli.errors import UsageError
from grpo_cli.records import Problem
from grpo_cli.rewards.calls import Response, Verdict
from grpo_cli.rewards.math.equivalence import canonical, equivalent, is_readable, normalise, symbolic_judge
from grpo_cli.rewards.math.extraction import after_reasoning, final_answer
from grpo_cli.settings import FREE_TEXT, Section, parts_by_name


def _golds(answer: Any) -> list[str]:
    """The acceptable answers. A list in the answer column holds several."""
    return [str(gold) for gold in answer] if isinstance(answer, list) else [str(answer)]


class BuiltIn(Section):
    name: ClassVar[str]
    needs_answer: ClassVar[bool] = False

    def grade(self, response: Response) -> Verdict:
        raise NotImplementedError

    def load(self) -> None:
        """Does in a new worker whatever is slow or may fail, before any response's time limit runs."""

    def response_with(self, answer: str) -> str:
        """A response that gives this answer."""
        return answer

    def can_be_earned(self, answer: Any) -> bool:
        """Whether the answer, graded against itself, is right. Equal texts are quick, so this needs no worker."""
        if answer is None or isinstance(answer, dict) or answer == []:
            return False
        problem = Problem("", answer, {}, "", 0)
        return self.grade(Response(problem, self.response_with(_golds(answer)[0]))).value == 1


class Math(BuiltIn):
    """1 if the response's final answer is mathematically equal to the problem's."""

    name = "math"
    needs_answer = True
    format: Literal["lenient", "strict"] = "lenient"
    """Whether `math` needs a marked answer."""

    def grade(self, response: Response) -> Verdict:
        found = final_answer(response.text, finished=response.finish == "stop")
        if found is None:
            return Verdict(0.0, answered=False, strict=False, lenient=False)
        right = any(equivalent(found.text, gold) for gold in _golds(response.problem.answer))
        accepted = found.marked or self.format == "lenient"
        extracted = canonical(found.text) if accepted else None
        return Verdict(float(right and accepted), accepted, extracted, strict=right and found.marked, lenient=right)

    def load(self) -> None:
        symbolic_judge()

    def response_with(self, answer: str) -> str:
        return f"\\boxed{{{answer}}}"

    def can_be_earned(self, answer: Any) -> bool:
        gold = next(iter(_golds(answer)), "")
        is_whole_number = gold.isdigit() and len(gold) < 100  # most answers, which need no grading
        return is_whole_number or (is_readable(gold) and super().can_be_earned(answer))


class Exact(BuiltIn):
    """1 if the whole response after any thinking, or its marked answer, is the answer letter for letter."""

    name = "exact"
    needs_answer = True

    def grade(self, response: Response) -> Verdict:
        golds = _golds(response.problem.answer)
        whole, found = after_reasoning(response.text).strip(), final_answer(response.text, response.finish == "stop")
        given = found.written if found and found.marked and whole not in golds else whole
        given = given if given in golds else given.removesuffix(".")
        return Verdict(float(given in golds), bool(given), given or None)


_LETTER = re.compile(r"(?i:option |choice )?\(?([A-J]|[a-j](?=\)|$))(?:$|[).:]|(?<![AI]) )(.*)", re.DOTALL)


def _letter(text: str) -> str | None:
    """The option that the text starts with, unless it goes on to offer another."""
    match = _LETTER.fullmatch(normalise(text[:400]))
    hedges = match and re.search(r"^\W*[A-J]\W*$|(?i:\bor|\band|maybe|[,/]) ?\(?[A-J]\b|\s\(?[A-J][).]", match[2])
    return match[1].upper() if match and not hedges else None


class Choice(BuiltIn):
    """1 for the right letter from A to J, marked as the answer or leading the response."""

    name = "choice"
    needs_answer = True

    def grade(self, response: Response) -> Verdict:
        text = after_reasoning(response.text).strip()
        found = final_answer(text, response.finish == "stop")
        stated = re.findall(r"(?i:answer is):?\s*([^\n]{1,200})", text)
        letter = _letter(found.written) if found else None
        letter = letter or _letter(stated[0] if len(set(stated)) == 1 else text)
        right = letter is not None and letter in map(_letter, _golds(response.problem.answer))
        return Verdict(float(right), letter is not None, letter)


class Regex(BuiltIn):
    """1 if the pattern is found. If it has a group and there is an answer, what it captures must be that answer."""

    name = "regex"
    pattern: Annotated[str | None, FREE_TEXT] = None
    """The regular expression of the `regex` reward."""

    def grade(self, response: Response) -> Verdict:
        pattern, answer = re.compile(self.pattern or ""), response.problem.answer
        matches = list(pattern.finditer(response.text))
        if not matches or not pattern.groups or answer is None:
            return Verdict(float(bool(matches)), bool(matches))
        captured = {(match[1] or "").strip() for match in matches}
        given = captured.pop() if len(captured) == 1 else None  # several are a hedge
        return Verdict(float(given in _golds(answer)), bool(given), given)

    def load(self) -> None:
        try:
            re.compile(self.pattern or "")
        except re.error as error:
            raise UsageError(f"reward.pattern is no regular expression: {error}.") from None


class ThinkFormat(BuiltIn):
    """1 for <think>...</think><answer>...</answer>, once each and not empty. The template may have opened the first."""

    name = "think_format"

    def grade(self, response: Response) -> Verdict:
        pieces = re.split(r"(</?think>|</?answer>)", response.text.strip().removeprefix("<think>"))
        in_order = pieces[1::2] == ["</think>", "<answer>", "</answer>"]
        has_text = [bool(piece.strip()) for piece in pieces[::2]]
        return Verdict(float(in_order and has_text == [True, False, True, False]))


class Length(BuiltIn):
    """From 0 for an empty response down to -1 at the length limit."""

    name = "length"

    def grade(self, response: Response) -> Verdict:
        return Verdict(-len(response.ids) / response.length_limit)


BUILT_IN = parts_by_name(BuiltIn)
