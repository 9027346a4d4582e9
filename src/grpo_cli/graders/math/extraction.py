"""Finds the one final answer of a response, in a time that is linear in its length.

The answer is the last one that is marked, and without a mark the formula that the response ends on. There is none if
the response denies it, offers another beside it, or takes it back.
"""

import re
from dataclasses import dataclass, replace
from typing import Literal

from grpo_cli.graders.math import prose
from grpo_cli.graders.math.equivalence import canonical
from grpo_cli.graders.math.spelling import MAX_ANSWER_CHARACTERS, boxes, normalise, rational, rounds_to
from grpo_cli.reasoning import after_reasoning

_LAST_MARKS = 20
_ANSWER_TAG = re.compile(r"<answer>((?:(?!</?answer>).)*)</answer>", re.DOTALL | re.I)
_HASHES = re.compile(r"(?<!#)####(?!#)[ \t]*(?=([^\n]{0,300}))")
_HEADING = re.compile(r"\**(?:\d+[.)] +\**[A-Za-z]|[A-Za-z]{2})")
_PHRASE = re.compile(
    r"\banswer[* ]{0,4}(?:(?P<colon>:)|\b(?:is|(?P<would>would be)|will be)\b:?|=|(?<=final answer)\**\n)[*\s]{0,8}",
    re.I,
)
_HEDGE = re.compile(r"\b(?:or|either|maybe|perhaps|possibly|alternatively|might|could|may be)\b", re.I)
_CORRECTION = re.compile(r"\b(?:no,|(?:wait|actually|oops|mistake|slip|error|wrong|correction|correct answer)\b)", re.I)
_CONCLUSION = re.compile(r"\b(?:final|therefore|thus|hence)\b", re.I)
# What stands between the parts of one answer: punctuation, "and", "or", bullets and labels such as "x_2 =".
_JOINER = re.compile(
    r"(?:[\s,;$*./•{}-]|\\[()\[\],]|\\q?quad|\\text|\band\b|\bor\b|\d\d?[.)]|\(\w\)"
    r"|\\?[A-Za-z]++(?:_\{?\w+\}?)?(?:\(\w+\))? ?=)*+",
    re.I,
)
_SECOND_THOUGHTS = re.compile(
    r"^[\s$.,()\]\\]*(?:(?:or|maybe|perhaps|possibly|alternatively)\b[^.\n]{0,24}\d|no[,.!]|\?)"
    r"|(?:could|might|may) also be \W*\d|\d\W* is also possible|\b(?:oops|scratch that|just kidding)\b"
    r"|(?<!if )(?<!whether )\b(?:that|this|it)(?: answer)?(?:['’]s| is| was) (?:wrong|incorrect|not (?:right|correct)"
    r"|an? (?:mistake|error|slip))|(?<!if )\bI (?:made an? (?:mistake|error)|was wrong|miscalculated)"
    r"|\b(?:actually|wait|correction)[,:]? (?:no\b|it(?:['’]s| is| should be) \W*\d)",
    re.I,
)
_REVISION = re.compile(r"(?is)\b(?:wait|actually)\b.{0,80}\bit(?:['’]s| is| should be) \$?(-?\d+(?:\.\d+)?)\W*$")


@dataclass(frozen=True)
class Answer:
    text: str
    marked: bool  # in a box, in answer tags, after #### or after "Answer:"
    written: str = ""  # all that the mark holds, letter for letter
    end: int = 0  # of the mark, in the text after the thinking


@dataclass(frozen=True)
class _Mark:
    kind: Literal["tag", "box", "hashes", "phrase"]
    start: int
    end: int
    answer: Answer | None  # None: a mark that is empty, open, in doubt or at odds with an earlier one


def final_answer(text: str, finished: bool = True, question: str = "") -> Answer | None:
    """The response's answer. One that was cut off has only an answer that it had marked and closed."""
    text = after_reasoning(text)
    marks = _marks(text)
    if marks and all(mark.kind == "phrase" and mark.answer is None for mark in marks):
        text, marks = text[marks[-1].end :], []  # as after "the answer is not 19"
    if marks:
        is_last_line = marks[-1].kind in ("hashes", "phrase") and not text[marks[-1].end :].strip()
        if marks[-1].kind == "phrase" and prose.is_a_difference(text[marks[-1].end : marks[-1].end + 60], question):
            return None
        return None if is_last_line and not finished else _settle(text, marks)  # "#### 12" may be going on to 125
    value = prose.closing_value(text, question) if finished else None
    return Answer(_said_once(value), False) if value else None


def _marks(text: str) -> list[_Mark]:
    """The marks in order. Where there are answer tags, only they count."""
    if tags := list(_ANSWER_TAG.finditer(text))[-_LAST_MARKS:]:
        return [_Mark("tag", *tag.span(), _inside_tag(tag[1].strip())) for tag in tags]
    marks = [_Mark("box", start, end, _inside_box(content)) for start, end, content in list(boxes(text))[-_LAST_MARKS:]]
    for match in list(_HASHES.finditer(text))[-_LAST_MARKS:]:
        line = match[1].strip()
        ends_on_words = not re.search(r"\d", line) and not text[match.end(1) :].strip() and not marks
        if line and "\\boxed" not in line and (ends_on_words or not _HEADING.match(line)):
            value = line if line.isdigit() else _stated(line)
            marks.append(_Mark("hashes", match.start(), match.end(1), Answer(value, True, line) if value else None))
    for match in list(_PHRASE.finditer(text))[-_LAST_MARKS:]:
        if phrase := _phrase(text, match, marks):
            marks.append(phrase)
    return sorted(marks, key=lambda mark: mark.start)


def _stated(text: str) -> str:
    value = prose.stated_value(text, 0)
    return value.text if value else ""


def _phrase(text: str, match: re.Match[str], marks: list[_Mark]) -> _Mark | None:
    """The mark that "Answer:" or "the answer is" makes, or None where it is only talk about an answer."""
    line = text[match.end() : match.end() + 300].partition("\n")[0].strip()
    sentence = re.split(r"[.!?\n]", text[max(match.start() - 100, 0) : match.start()])[-1]
    value = prose.stated_value(text, match.end())
    if value is None or "\\boxed" in text[match.end() : value.end] or _PHRASE.search(text, match.end(), value.end):
        return None  # the box, or the inner phrase, is the mark
    if any(mark.kind != "phrase" and mark.start < match.start() < mark.end for mark in marks):
        return None
    if match["colon"] and prose.CHECK.search(sentence):
        return None
    marked = bool(match["colon"] or match[0].rstrip("* ").endswith("\n") or re.search(r"(?i)answer\W*:", sentence))
    earlier = [mark for mark in marks if mark.end <= match.start() and mark.answer and mark.answer.marked]
    is_words = not re.search(r"[\d\\=+^]|^\W*[A-Za-z]?\W*$", value.text)
    if is_words and (earlier or not marked):
        return None
    is_asserted = value.text and not prose.is_in_doubt(text[: match.start()][-100:] + "answer")
    mark = _Mark(
        "phrase", match.start(), value.end, Answer(_said_once(value.text), marked, line) if is_asserted else None
    )
    if not earlier or (marked and is_asserted):
        return mark
    # After a marked answer, a mere phrase corrects it, contradicts it, or says nothing new.
    previous = max(earlier, key=lambda mark: mark.end)
    between = text[previous.end : match.end()][-400:]
    if not mark.answer or not previous.answer or match["would"] or _restates(mark.answer.text, previous.answer.text):
        return None
    if _CORRECTION.search(between):
        return mark
    is_aside = prose.CHECK.search(between) or re.search(r"(?i)\b(?:if|when|for|in|with)\b", sentence)
    are_numbers = all(rational(_identity(each.text)) is not None for each in (mark.answer, previous.answer))
    return replace(mark, answer=None) if are_numbers and not is_aside else None


def _inside_box(content: str | None) -> Answer | None:
    written = (content or "").strip()
    value = re.sub(r"^\\text\{[^{}]*answer(?: is)?:? *\}", "", written, flags=re.I).strip()
    return Answer(value, True, written) if value else None


def _inside_tag(content: str) -> Answer | None:
    if marks := _marks(content):
        inner = _settle(content, marks)
        return inner and replace(inner, marked=True)
    is_one_sentence = not re.search(r"[.!?]\s|\n", content)
    value = _stated(content) if is_one_sentence else prose.closing_value(content)
    return Answer(value or content, True, content) if content else None


def _settle(text: str, marks: list[_Mark]) -> Answer | None:
    """A later answer corrects or restates an earlier one. Side by side they are one list, and as options none."""
    last = marks[-1]
    before, after = text[max(last.start - 40, 0) : last.start], text[last.end : last.end + 300]
    if last.answer is None or prose.is_denied(before if last.kind == "box" else "", after):
        return None
    if _SECOND_THOUGHTS.search(after) or (last.kind == "box" and prose.is_altered(before, after)):
        return None
    if (revised := _REVISION.search(after)) and not _restates(revised[1], last.answer.text):
        return None
    parts, later, marked = [last.answer.text], last, last.answer.marked
    for mark in reversed(marks[:-1]):
        between = text[mark.end : later.start]
        if mark.answer and _restates(parts[0], mark.answer.text) and len(parts) == 1:
            parts, marked = [mark.answer.text if later.kind == "phrase" else parts[0]], marked or mark.answer.marked
        elif mark.answer and mark.kind == later.kind and _are_side_by_side(between):
            parts.insert(0, mark.answer.text)
        elif mark.answer:
            settled = _CORRECTION.search(between[-200:]) or _CONCLUSION.search(between[-200:]) or later.kind == "hashes"
            if _HEDGE.search(between[-20 if settled else -80 :]):
                return None
            break
        later = mark
    parts = list({_identity(part): part for part in parts}.values())
    return Answer(", ".join(parts), marked, last.answer.written if len(parts) == 1 else "", last.end)


def _are_side_by_side(between: str) -> bool:
    """Whether two marks are parts of one answer, by the text between them."""
    if len(between) > 60:
        return False
    in_one_sentence = re.fullmatch(r"[\s$,\\)\]]*(?:and|or) [^.!?\n]*", between)
    draws_a_conclusion = _CONCLUSION.search(between) or re.search(r"\b(?:so|answer|then|total)\b", between)
    return bool(_JOINER.fullmatch(between) or (in_one_sentence and not draws_a_conclusion))


def _said_once(value: str) -> str:
    """A value without a second spelling of it, as in "3/8, or 37.5%". That is no hedge."""
    first, *others = re.split(r",? or ", value)
    return first if len(others) == 1 and _restates(others[0], first) else value


def _restates(later: str, earlier: str) -> bool:
    """Whether an answer is an earlier one again: in another spelling, as a percentage, or rounded."""
    if _identity(later) == _identity(earlier):
        return True
    exact, again = rational(_identity(earlier)), rational(_identity(later))
    if exact is None or again is None:
        return False
    if ("%" in later) != ("%" in earlier):
        exact = exact * 100 if "%" in later else exact / 100
    is_fraction = "/" in earlier or "frac" in earlier
    return exact == again or (is_fraction and rounds_to(exact, normalise(later[:MAX_ANSWER_CHARACTERS])))


def _identity(answer: str) -> str:
    """Enough to tell a repeated answer from another one."""
    return canonical(re.sub(r"^\W*[A-Za-z] *=", "", answer))
