"""The built-in rewards, each of one response."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from grpo_cli.records import Completion
from grpo_cli.rewards.math.equivalence import canonical, equivalent, is_readable, normalise
from grpo_cli.rewards.math.extraction import after_reasoning, final_answer


@dataclass(frozen=True)
class Rules:
    """The settings that rewards read. With the whole Config, a worker would take twice as long to start."""

    format: str
    pattern: str | None
    max_new_tokens: int
    steps: int


@dataclass
class Verdict:
    value: float | None = None
    answered: bool = True
    extracted: str | None = None
    strict: bool | None = None
    lenient: bool | None = None
    logged: dict[str, Any] = field(default_factory=dict)
    failure: str | None = None  # "failed" or "timed_out"
    error: str | None = None


def _golds(answer: Any) -> list[str]:
    """A list in the answer column holds answers that are each acceptable."""
    return [str(gold) for gold in answer] if isinstance(answer, list) else [str(answer)]


def math(response: Completion, answer: Any, rules: Rules) -> Verdict:
    found = final_answer(response.text, finished=response.finish == "stop")
    if found is None:
        return Verdict(0.0, answered=False, strict=False, lenient=False)
    right = any(equivalent(found.text, gold) for gold in _golds(answer))
    accepted = found.marked or rules.format == "lenient"
    extracted = canonical(found.text) if accepted else None
    return Verdict(float(right and accepted), accepted, extracted, strict=right and found.marked, lenient=right)


def exact(response: Completion, answer: Any, rules: Rules) -> Verdict:
    """The whole response after any thinking, or its marked answer, is the answer, letter for letter."""
    whole, found = after_reasoning(response.text).strip(), final_answer(response.text, response.finish == "stop")
    given = found.written if found and found.marked and whole not in _golds(answer) else whole
    given = given if given in _golds(answer) else given.removesuffix(".")
    return Verdict(float(given in _golds(answer)), bool(given), given or None)


_LETTER = re.compile(r"(?i:option |choice )?\(?([A-J]|[a-j](?=\)|$))(?:$|[).:]|(?<![AI]) )(.*)", re.DOTALL)


def _letter(text: str) -> str | None:
    match = _LETTER.fullmatch(normalise(text[:400]))
    hedges = match and re.search(r"^\W*[A-J]\W*$|(?i:\bor|\band|maybe|[,/]) ?\(?[A-J]\b|\s\(?[A-J][).]", match[2])
    return match[1].upper() if match and not hedges else None


def choice(response: Completion, answer: Any, rules: Rules) -> Verdict:
    """One letter from A to J, marked as the answer or leading the response."""
    text = after_reasoning(response.text).strip()
    found = final_answer(text, response.finish == "stop")
    stated = re.findall(r"(?i:answer is):?\s*([^\n]{1,200})", text)
    letter = _letter(found.written) if found else None
    letter = letter or _letter(stated[0] if len(set(stated)) == 1 else text)
    return Verdict(float(letter is not None and letter in map(_letter, _golds(answer))), letter is not None, letter)


def regex(response: Completion, answer: Any, rules: Rules) -> Verdict:
    """The pattern is found. If it has a group and there is an answer, what it captures is that answer."""
    pattern = re.compile(rules.pattern or "")
    matches = list(pattern.finditer(response.text))
    if not matches or not pattern.groups or answer is None:
        return Verdict(float(bool(matches)), bool(matches))
    captured = {(match[1] or "").strip() for match in matches}
    given = captured.pop() if len(captured) == 1 else None  # several are a hedge
    return Verdict(float(given in _golds(answer)), bool(given), given)


def think_format(response: Completion, answer: Any, rules: Rules) -> Verdict:
    """<think>...</think><answer>...</answer>, once each and not empty. The template may have opened the first."""
    pieces = re.split(r"(</?think>|</?answer>)", response.text.strip().removeprefix("<think>"))
    in_order = pieces[1::2] == ["</think>", "<answer>", "</answer>"]
    return Verdict(float(in_order and [bool(piece.strip()) for piece in pieces[::2]] == [True, False, True, False]))


def length(response: Completion, answer: Any, rules: Rules) -> Verdict:
    """From 0 down to -1 at the length limit."""
    return Verdict(-len(response.ids) / rules.max_new_tokens)


BUILT_IN: dict[str, Callable[[Completion, Any, Rules], Verdict]] = {
    reward.__name__: reward for reward in (math, exact, choice, regex, think_format, length)
}
NEED_ANSWER = ("math", "exact", "choice")


def can_be_earned(name: str, answer: Any, rules: Rules) -> bool:
    """Grades the answer against itself. Equal texts never reach Math-Verify, so this needs no worker."""
    if answer is None or isinstance(answer, dict) or answer == []:
        return False
    gold = _golds(answer)[0]
    if name == "math" and gold.isdigit() and len(gold) < 100:
        return True
    if name == "math" and not is_readable(gold):
        return False
    text = f"\\boxed{{{gold}}}" if name == "math" else gold
    return BUILT_IN[name](Completion([], [], "stop", 0, text=text), answer, rules).value == 1
