"""Finds the one final answer of a response. Every search is linear in its length."""

import re
from dataclasses import dataclass

from grpo_cli.latex import boxes

_NUMBER = re.compile(
    r"(?:(?<![\w)])[-−])?(?:\\?\$)?"
    r"(?:\\[dt]?frac\{\d+\}\{\d+\}|\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?(?:/\d+)?|(?<!\w)\.\d+)"
)
_TAG = re.compile(r"<answer>((?:(?!</?answer>).)*)</answer>", re.DOTALL | re.IGNORECASE)
_HASHES = re.compile(r"(?<!#)####(?!#)[ \t]*([^\n]{0,300})")
_PHRASE = re.compile(r"\banswer[* ]{0,4}(?:(:)|\b(?:is|would be|will be)\b:?|=)[*\s]{0,8}(?=([^\n]{0,300}))", re.I)
_SENTENCE_END = re.compile(r"[.!?](?:\s|$)|\n")
_MATHS = re.compile(r"\$\$?([^$]+)\$\$?(?!\d)|\\\((.+?)\\\)|\\\[(.+?)\\\]")
_WORD = re.compile(r"(?<![\\A-Za-z])[A-Za-z]{2,}")
_HEDGE = re.compile(r"\b(?:or|either|maybe|perhaps|possibly|alternatively|might|could|may be)\b", re.I)
_CORRECTION = re.compile(
    r"\b(?:wait|actually|mistake|slip|error|wrong|correct|correction|final|therefore|thus)\b", re.I
)
_JOINER = re.compile(r"(?:[\s,;$*.]|\\[()\[\],]|\\q?quad|\\text|[{}]|\band\b|\bor\b|\b[a-z] ?=)*", re.I)
_NEGATION = re.compile(r"(?:\bnot|n't|\bnever|\\neq?|≠|!=)(?: be| equal| equal to)?[\s$*(\\]*$", re.I)
_INTENT = re.compile(r"\b(?:let me|let's|let us|next|i will|i'll|we will|try|suppose|assume|check|test|if)\b", re.I)
_ALTERNATIVE = re.compile(r"\b(?:or|maybe|perhaps|possibly|alternatively)\b.*\d|^\W*(?:and|to)?\s*\d", re.I)
_AFTER_NUMBER = re.compile(r"\d[\s$*]*(?:[,+*×/^-]|\bor\b|\band\b|,\s*or\b)?[\s$]*$")
_SCALE = re.compile(r"\s*(?:hundred|thousand|million|billion|trillion|pi|squared|cubed|sqrt)\b", re.I)


@dataclass(frozen=True)
class Answer:
    text: str
    marked: bool  # in a box, in answer tags, after #### or after "Answer:"


@dataclass(frozen=True)
class _Mark:
    start: int
    end: int
    answer: Answer | None  # None: a mark that was left empty or open


def after_reasoning(text: str) -> str:
    """What follows the thinking. The opening tag may have been the template's."""
    return text.rpartition("</think>")[2].partition("<think>")[0]


def final_answer(text: str, finished: bool = True) -> Answer | None:
    """The last marked answer, unless the response hedges; else the number that a finished response ends on."""
    text = after_reasoning(text)
    marks = _marks(text)
    if not finished and marks and marks[-1].end >= len(text.rstrip()) and not text.rstrip().endswith(("}", ">")):
        return None  # "#### 12" may have been going to be 125
    if marks:
        return _settle(text, marks)
    return _last_number(text) if finished else None


def _marks(text: str) -> list[_Mark]:
    if tags := list(_TAG.finditer(text)):
        return [_Mark(tag.start(), tag.end(), _inside_tag(tag[1].strip())) for tag in tags]
    marks = [
        _Mark(start, end, Answer(content.strip(), True) if content and content.strip() else None)
        for start, end, content in boxes(text)
    ]
    boxed = bool(marks)
    phrases = [(match.start(), match.start(1), match[1], True) for match in _HASHES.finditer(text)]
    phrases += [(match.start(), match.start(2), match[2], bool(match[1])) for match in _PHRASE.finditer(text)]
    for start, value_start, line, marked in phrases:
        sentence = _SENTENCE_END.split(line, maxsplit=1)[0]
        is_heading = re.match(r"\d+[.)] +\**[A-Z]|Step \d", line) and text[start] == "#"
        if is_heading or "\\boxed" in line or not (value := _value(sentence)):
            continue
        # "This answer is correct" names no answer. A word counts only after a marker, and never against a box.
        if not _WORD.search(value) or _NUMBER.match(value) or (marked and not boxed and text[start] != "#"):
            marks.append(_Mark(start, value_start + len(sentence), Answer(value, marked)))
    return sorted(marks, key=lambda mark: mark.start)


def _inside_tag(content: str) -> Answer | None:
    marks = _marks(content)
    inner = _settle(content, marks) if marks else None
    text = inner.text if inner else None if marks else _value(content[:1000].rstrip("."))
    return Answer(text, True) if text else None


def _value(phrase: str) -> str | None:
    """The answer that a phrase gives, without its markup and the words after it."""
    phrase = phrase.replace("**", "").strip(" \t`_*")
    maths, number = _MATHS.match(phrase), _NUMBER.match(phrase)
    if lead := (maths if maths and not (number and _WORD.search(maths[0])) else number):
        rest = phrase[lead.end() :]
        if not _ALTERNATIVE.search(rest) and not _SCALE.match(rest) and re.match(r",? +\(?[A-Za-z]{2}", rest):
            return lead[0]
        return phrase
    if _WORD.search(phrase) and re.search(r"\d", phrase) and not re.search(r"[\\=^]", phrase):
        in_prose = _last_number(phrase + ".")
        return in_prose.text if in_prose else None
    return phrase or None


def _settle(text: str, marks: list[_Mark]) -> Answer | None:
    """A later answer may correct an earlier one. Side by side they are one list, and offered as options none."""
    last = marks[-1]
    if last.answer is None or _NEGATION.search(text[max(last.start - 24, 0) : last.start]):
        return None
    following = text[last.end : last.end + 80]
    if re.match(r"[\s$.,()\\]*(?:or|maybe|perhaps|possibly|alternatively)\b[^.\n]{0,24}\d", following, re.I):
        return None
    parts, later = [last.answer.text], last
    for mark in reversed(marks[-20:-1]):
        between = text[mark.end : later.start]
        if mark.answer and _digits_and_letters(mark.answer.text) != _digits_and_letters(parts[0]):
            if len(between) < 40 and _JOINER.fullmatch(between):
                parts.insert(0, mark.answer.text)
            elif _HEDGE.search(between[-80:]) and not _CORRECTION.search(between[-200:]):
                return None
            else:
                break
        later = mark
    marked = any(m.answer and m.answer.marked and m.answer.text == last.answer.text for m in marks[-20:])
    return Answer(", ".join(parts), marked)


def _digits_and_letters(answer: str) -> str:
    """Enough to tell a repeated answer from another one."""
    return re.sub(r"\\text\{[^}]*\}|\\[a-z]+|[^\w./-]", "", answer)


def _last_number(text: str) -> Answer | None:
    tail = text[-2000:]
    numbers = list(_NUMBER.finditer(tail))
    if not numbers:
        return None
    last = numbers[-1]
    before = _SENTENCE_END.split(tail[: last.start()])[-1][-200:]
    after = tail[last.end() :]
    unfinished = _INTENT.search(before + after) and not _SENTENCE_END.search(after.rstrip())
    # One of a list, an operand, or part of a formula such as \sqrt{2} or 2x.
    not_alone = (
        _AFTER_NUMBER.search(before[-40:]) or before.endswith(("^", "{", "_")) or re.match(r"[a-z]\b|\\[a-z]", after)
    )
    hedged = _HEDGE.search(before[-40:]) and re.search(r"\d", tail[max(last.start() - 60, 0) : last.start()])
    if unfinished or not_alone or hedged or _NEGATION.search(before) or _SCALE.match(after):
        return None
    return Answer(last[0], False)
