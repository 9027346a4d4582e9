"""Compares an answer with the reference: lists in any order, tuples in order, numbers exactly, else by Math-Verify."""

import re
from dataclasses import dataclass
from fractions import Fraction

from grpo_cli.graders.math import symbolic
from grpo_cli.graders.math.reading import Reading, members, option_and_value, readings, split_unit, units_conflict
from grpo_cli.graders.math.spelling import (
    MAX_ANSWER_CHARACTERS,
    closing_brace,
    normalise,
    rational,
    split_outside_brackets,
)
from grpo_cli.graders.math.unevaluated import is_unevaluated

_CLOCK_TIME = re.compile(r"[0-2]?\d:[0-5]\d(?::[0-5]\d)?")
_RELATION = re.compile(r"[=<>]|\\(?:[lg]e|neq?)(?![a-z])")
_VARIABLE = re.compile(r"([A-Za-z]|\\[a-z]+)(_.+)?")  # and its subscript
_WORDS = re.compile(r"[A-Za-z ]+")


def equivalent(answer: str, gold: str, question: str = "") -> bool:
    """Whether the answer is right. With the question, one that only repeats it is not."""
    if max(len(answer), len(gold)) > MAX_ANSWER_CHARACTERS:
        return False
    return _Comparison(question).same_answer(normalise(answer), normalise(gold))


def canonical(answer: str) -> str:
    """One spelling for equal numbers, so that a majority vote counts them together."""
    text = split_unit(normalise(answer[:MAX_ANSWER_CHARACTERS]))[0]
    number = rational(text)
    return text.replace(" ", "") if number is None else str(number)


def is_readable(gold: str) -> bool:
    """False for a placeholder, broken LaTeX or a worked solution: no response could match those."""
    if len(gold) > MAX_ANSWER_CHARACTERS or closing_brace(f"{{{gold}}}", 0) != len(gold) + 1:
        return False
    text = normalise(gold)
    words = len(re.findall(r"(?<![\\A-Za-z{])[A-Za-z]{2,}", gold))
    is_working = words >= 6 or (words >= 3 and "=" in text and gold.endswith("."))
    return not is_working and not re.fullmatch(r"|nan|null|none|n/?a|tbd|[?-]|#[a-z/0]+[!?]?", text.casefold())


@dataclass(frozen=True)
class _Comparison:
    question: str

    def same_answer(self, answer: str, gold: str) -> bool:
        if _spelt_alike(answer, gold):
            return bool(answer)
        labelled = option_and_value(answer), option_and_value(gold)
        if labelled[0] and labelled[1]:
            return all(map(self.same_answer, labelled[0], labelled[1]))
        if labelled[0] or labelled[1]:
            return any(self.same_answer(a, g) for a in labelled[0] or [answer] for g in labelled[1] or [gold])
        answers, golds = members(answer), members(gold)
        if len(answers) == len(golds):
            return self._match_in_any_order(answers, golds)
        if r"\cup" in answer + gold and not re.search(r"\band\b", answer + " " + gold):
            return symbolic.are_equal(answer, gold)
        answers, golds = _as_tuple(answers), _as_tuple(golds)
        return len(answers) == len(golds) == 1 and self._same_member(answers[0], golds[0])

    def _match_in_any_order(self, answers: list[str], golds: list[str]) -> bool:
        remaining = list(golds)
        for answer in answers:
            match = next((gold for gold in remaining if self._same_member(answer, gold)), None)
            if match is None:
                return False
            remaining.remove(match)
        return True

    def _same_member(self, answer: str, gold: str) -> bool:
        wanted = list(readings(gold))
        return any(
            _may_match(given, each) and self._same_value(given.value, each.value)
            for given in readings(answer)
            for each in wanted
        )

    def _same_value(self, answer: str, gold: str) -> bool:
        if not answer or not gold or _spelt_alike(answer, gold):
            return bool(answer and gold)
        entries = _entries(answer), _entries(gold)
        if entries[0] and entries[1]:
            same_shape = (answer[0], answer[-1], len(entries[0])) == (gold[0], gold[-1], len(entries[1]))
            return same_shape and all(map(self.same_answer, *entries))
        return _equal(answer, gold) and not is_unevaluated(answer, gold, self.question)


def _equal(answer: str, gold: str) -> bool:
    """Compares two single values. Math-Verify gets none of the kinds that it would take for equal wrongly."""
    numbers = rational(answer), rational(gold)
    if numbers[0] is not None and numbers[1] is not None:
        percents = answer.endswith("%") - gold.endswith("%")  # 50% is both 50 and 0.5
        return numbers[1] in (numbers[0], numbers[0] / Fraction(100) ** percents)
    if _WORDS.fullmatch(answer) and _WORDS.fullmatch(gold):  # it reads a word as a product of letters
        return answer.casefold() == gold.casefold()
    if _CLOCK_TIME.fullmatch(gold):  # and a time as a ratio
        return answer.removeprefix("0") == gold.removeprefix("0")
    primes = [sorted(re.findall("'+", each)) for each in (answer, gold)]
    if all(primes) and primes[0] != primes[1]:  # it drops them
        return False
    if re.search(r"\d_", answer + gold):  # it drops a number's base
        return re.sub("[{} ]", "", answer) == re.sub("[{} ]", "", gold)
    if bool(_RELATION.search(answer)) != bool(_RELATION.search(gold)):  # it takes any equation's right side
        return False
    if re.search(r"(?<![_^])\d \d|\\text", answer + " | " + gold) and not any(
        numbers
    ):  # it adds "1 2", and skips words
        return False
    exact = (  # it rounds decimals
        text if number is None else f"\\frac{{{number.numerator}}}{{{number.denominator}}}"
        for text, number in zip((answer, gold), numbers, strict=True)
    )
    return symbolic.are_equal(*exact)


def _spelt_alike(answer: str, gold: str) -> bool:
    return answer == gold or re.sub(r"(?<!\d) | (?!\d)", "", answer) == re.sub(r"(?<!\d) | (?!\d)", "", gold)


def _may_match(given: Reading, wanted: Reading) -> bool:
    """Whether the two speak of the same variable in the same unit, as far as both say."""
    if len({reading.name.count("'") for reading in (given, wanted)} - {0}) > 1:  # other derivatives
        return False
    names = [_VARIABLE.fullmatch(reading.name) for reading in (given, wanted)]
    if (
        names[0]
        and names[1]
        and any(a and b and a != b for a, b in zip(names[0].groups(), names[1].groups(), strict=True))
    ):
        return False
    if wanted.may_be_variable and not given.unit:
        return False
    return not units_conflict(given.unit, wanted.unit)


def _entries(text: str) -> list[str]:
    """The entries of a tuple or the ends of an interval; empty for anything else."""
    if text[0] not in "([" or text[-1] not in ")]":
        return []
    entries = split_outside_brackets(text[1:-1], ",")
    return entries if len(entries) > 1 else []


def _as_tuple(parts: list[str]) -> list[str]:
    """Values of different variables, as in "y = 3, x = 2", as the one tuple "(2, 3)". Other lists stay as they are."""
    named = {match[1]: match[2] for part in parts if (match := re.fullmatch(r"([a-z]) ?= ?(.+)", part))}
    if len(parts) < 2 or len(named) != len(parts):
        return parts
    return [f"({', '.join(named[name] for name in sorted(named))})"]
