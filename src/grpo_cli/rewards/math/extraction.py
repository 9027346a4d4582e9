"""Finds the one final answer of a response, in a time that is linear in its length."""

import re
from dataclasses import dataclass, replace
from typing import Literal

from grpo_cli.rewards.math import prose
from grpo_cli.rewards.math.equivalence import canonical
from grpo_cli.rewards.math.latex import boxes

_LAST_MARKS = 20
_TAG = re.compile(r"<answer>((?:(?!</?answer>).)*)</answer>", re.DOTALL | re.I)
_HASHES = re.compile(r"(?<!#)####(?!#)[ \t]*(?=([^\n]{0,300}))")
_PHRASE = re.compile(
    r"\banswer[* ]{0,4}(?:(?P<colon>:)|\b(?:is|would be|will be)\b:?|=)[*\s]{0,8}"
    r"(?=(?P<line>\\\[[^\]]{0,300}\\\]|\$\$[^$]{1,300}\$\$|[^\n]{0,300}))",
    re.I,
)
_HEADING = re.compile(r"\**(?:\d+[.)] +\**[A-Za-z]|[A-Za-z]{2})")
_HEDGE = re.compile(r"\b(?:or|either|maybe|perhaps|possibly|alternatively|might|could|may be)\b", re.I)
_RETRACTION = re.compile(r"\b(?:wait|actually|mistake|slip|error|wrong|correction|correct answer)\b", re.I)
_CONCLUSION = re.compile(r"\b(?:final|therefore|thus)\b", re.I)
_JOINER = re.compile(r"(?:[\s,;$*./•-]|\\[()\[\],]|\\q?quad|\\text|[{}]|\band\b|\bor\b|\b[a-z] ?=|\d\d?[.)])*", re.I)
_SECOND_THOUGHTS = re.compile(
    r"^[\s$.,()\\]*(?:or|maybe|perhaps|possibly|alternatively)\b[^.\n]{0,24}\d"
    r"|(?:could|might|may) also be \W*\d|\d\W* is also possible|\bwait\b.{0,24}\b(?:wrong|mistake|incorrect)",
    re.I,
)


@dataclass(frozen=True)
class Answer:
    text: str
    marked: bool  # in a box, in answer tags, after #### or after "Answer:"
    written: str = ""  # all that the mark holds, letter for letter


@dataclass(frozen=True)
class _Mark:
    kind: Literal["tag", "box", "hashes", "phrase"]
    start: int
    end: int
    answer: Answer | None  # None: a mark that was left empty or open


def after_reasoning(text: str) -> str:
    """What follows the thinking. The opening tag may have been the template's."""
    return text.rpartition("</think>")[2].partition("<think>")[0]


def final_answer(text: str, finished: bool = True) -> Answer | None:
    """The last marked answer, unless the response hedges; else the number that a finished response ends on."""
    text = after_reasoning(text)
    if marks := _marks(text):
        still_writing = marks[-1].kind in ("hashes", "phrase") and marks[-1].end >= len(text.rstrip())
        return None if still_writing and not finished else _settle(text, marks)  # "#### 12" may be going on to 125
    value = prose.closing_value(text) if finished else None
    return Answer(value, False) if value else None


def _marks(text: str) -> list[_Mark]:
    if tags := list(_TAG.finditer(text))[-_LAST_MARKS:]:
        return [_Mark("tag", *tag.span(), _inside_tag(tag[1].strip())) for tag in tags]
    marks = [_Mark("box", start, end, _inside_box(content)) for start, end, content in list(boxes(text))[-_LAST_MARKS:]]
    for match in list(_HASHES.finditer(text))[-_LAST_MARKS:]:
        line = match[1].strip()
        ends_on_words = not re.search(r"\d", line) and not text[match.end(1) :].strip() and not marks
        if line and "\\boxed" not in line and (ends_on_words or not _HEADING.match(line)):
            value = prose.stated_value(prose.SENTENCE_END.split(line)[0])
            marks.append(_Mark("hashes", match.start(), match.end(1), Answer(value, True, line) if value else None))
    for match in list(_PHRASE.finditer(text))[-_LAST_MARKS:]:
        if phrase := _phrase(text, match, marks):
            outer = [mark for mark in marks if mark.kind == "phrase" and mark.end > phrase.start]
            if outer and phrase.answer:  # "Answer: The answer is 5."
                phrase = replace(phrase, answer=replace(phrase.answer, marked=True))
            marks = [mark for mark in marks if mark not in outer] + [phrase]
    return sorted(marks, key=lambda mark: mark.start)


def _phrase(text: str, match: re.Match[str], marks: list[_Mark]) -> _Mark | None:
    """A phrase such as "the answer is". After a firmer mark, it is mostly just talk about that one."""
    line, marked = match["line"].strip(), bool(match["colon"])
    firmer = [mark for mark in marks if mark.kind != "phrase"]
    sentence = " ".join(line.split()) if line.startswith(("\\[", "$$")) else prose.SENTENCE_END.split(line)[0]
    value = None if "\\boxed" in line else prose.stated_value(sentence)
    names_no_value = value and prose.WORD.search(value) and not prose.NUMBER.match(value) and (firmer or not marked)
    if not value or names_no_value or any(mark.start < match.start() < mark.end for mark in firmer):
        return None
    previous = max((mark.end for mark in firmer if mark.end <= match.start()), default=None)
    if previous is not None and not marked and not _RETRACTION.search(text[previous : match.end()][-400:]):
        return None
    return _Mark("phrase", match.start(), match.start("line") + len(sentence), Answer(value, marked, line))


def _inside_box(content: str | None) -> Answer | None:
    written = (content or "").strip()
    value = re.sub(r"^\\text\{[^{}]*answer(?: is)?:? *\}", "", written, flags=re.I).strip()
    return Answer(value, True, written) if value else None


def _inside_tag(content: str) -> Answer | None:
    if marks := _marks(content):
        inner = _settle(content, marks)
        return inner and replace(inner, marked=True)
    value = prose.stated_value(content[-1000:].rstrip("."))
    return Answer(value or content, True, content) if content else None


def _settle(text: str, marks: list[_Mark]) -> Answer | None:
    """A later answer may correct an earlier one. Side by side they are one list, and offered as options none."""
    last = marks[-1]
    before, after = text[max(last.start - 24, 0) : last.start], text[last.end : last.end + 120]
    denied = (last.kind == "box" and prose.DENIED_BEFORE.search(before)) or prose.DENIED_AFTER.match(after)
    if last.answer is None or denied or _SECOND_THOUGHTS.search(after):
        return None
    parts, later, marked = [last.answer.text], last, last.answer.marked
    for mark in reversed(marks[:-1]):
        between = text[mark.end : later.start]
        if mark.answer and _identity(mark.answer.text) == _identity(parts[0]):
            marked = marked or mark.answer.marked
        elif mark.answer and mark.kind == later.kind and len(between) < 40 and _JOINER.fullmatch(between):
            parts.insert(0, mark.answer.text)
        elif mark.answer:
            settled = _RETRACTION.search(between[-200:]) or _CONCLUSION.search(between[-200:]) or later.kind == "hashes"
            if _HEDGE.search(between[-80:]) and not settled:
                return None
            break
        later = mark
    return Answer(", ".join(parts), marked, last.answer.written if len(parts) == 1 else "")


def _identity(answer: str) -> str:
    """Enough to tell a repeated answer from another one."""
    return canonical(re.sub(r"^\W*[A-Za-z] *=", "", answer))
