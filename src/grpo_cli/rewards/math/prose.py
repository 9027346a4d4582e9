"""The value that a sentence states, where no box or tag says what the answer is."""

import re

NUMBER = re.compile(
    r"(?:(?<![\w)])[-−–])?(?:\\?\$|[€£₹¥])?"
    r"(?:\\[dt]?frac\{\d+\}\{\d+\}|\d{1,3}(?:(?:,|\{,\})\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?(?:/\d+)?|(?<!\w)\.\d+)"
    r"(?:\\?%)?"
)
WORD = re.compile(r"(?<![\\A-Za-z{])[A-Za-z]{2,}")
SENTENCE_END = re.compile(r"[.!?](?:\s|$)|\n")
DENIED_BEFORE = re.compile(
    r"(?:(?:not|n't|\bnever|\\neq?|≠|!=)(?: be| equal| equal to)?|\b(?:(?:greater|less|more|fewer) than|negative))"
    r"[ \t$*(\\]*$",
    re.I,
)
DENIED_AFTER = re.compile(r"[ $*)\\]*(?:is|was)(?: not (?:the answer|right|correct)| wrong| incorrect)", re.I)

_MATHS = re.compile(r"(?<!\\)\$\$?([^$]+)\$\$?(?!\d)|\\\((.+?)\\\)|\\\[(.+?)\\\]")
_HEADING = re.compile(r"^#+ +\**[A-Za-z].*", re.MULTILINE)
_BOLD = re.compile(r"\*\*([^*]*\d[^*]*)\*\*")
_PLAN = re.compile(r"\b(?:let me|let's|let us|i will|i'll|we will|we'll|next,? (?:i|we)|try|suppose|assume)\b", re.I)
_GUESS = re.compile(r"\b(?:or|either|maybe|perhaps|possibly|alternatively|(?:might|could|may) (?:also )?be)\b", re.I)
_ALTERNATIVE = re.compile(r"\b(?:or|maybe|perhaps|possibly|alternatively)\b.*\d|^\W*(?:and|to)?\s*\d", re.I)
_SCALE = re.compile(r"\s*(?:(?:hundred|thousand|million|billion|trillion|dozen|pi|squared|cubed|sqrt)\b|[π√])", re.I)
# What makes a number one of a list or a part of a formula.
_BOUND_BEFORE = re.compile(
    r"(?:\d[\s$*]*(?:,|\b(?:or|and|to)\b|, *or\b)?|\S *[-+/×÷^_<>≤≥]|[\w)] *(?<!\*)\*|[{√]|\d[:e]|\bsqrt\(|"
    r"\\(?!approx|quad)[a-z]+\(?)[ $]*$"
)
_BOUND_AFTER = re.compile(r"(?![mgshl]\b)[a-z]\b| ?\\(?:pi|sqrt|times|cdot)|:\d|[!^]\d*[+*/]|\^")
_UNIT_POWER = re.compile(r"(?<=[ \d])([ckm]?m|ft|in)\^\{?[23]\}?")


def stated_value(phrase: str) -> str | None:
    """What follows a marker such as "the answer is", without its markup and the words around it."""
    text = phrase.replace("**", "").strip(" \t`_*")
    maths, number = _MATHS.match(text), NUMBER.match(text)
    if lead := (maths if maths and not (number and WORD.search(maths[0])) else number):
        rest = text[lead.end() :]
        is_remark = re.match(r",? +(?:\(?[A-Za-z]{2}|\(\d+ [A-Za-z]{2}|[—✅✓✔])", rest)
        alternative = _ALTERNATIVE.search(re.sub(r"^ \(\d+ ", "", rest))
        return lead[0] if is_remark and not alternative and not _SCALE.match(rest) else text
    outside = _MATHS.sub("", text)
    if not WORD.search(outside) or (len(WORD.findall(outside)) < 3 and re.search(r"[\\=^]", outside)):
        return text or None
    return closing_value(phrase + ".") if re.search(r"\d", text) or _MATHS.search(text) else text


def closing_value(text: str) -> str | None:
    """The value that a text ends on: the last number, or the one that its sentence sets in bold or as maths."""
    tail = _UNIT_POWER.sub(r"\1", _HEADING.sub("", text[-2000:]))
    numbers = list(NUMBER.finditer(tail))
    if not numbers:
        return None
    last = numbers[-1]
    start = last.start() - len(SENTENCE_END.split(tail[: last.start()])[-1][-300:])
    if len(bold := list(_BOLD.finditer(tail, start))) == 1 and not _GUESS.search(tail, start):
        last = list(NUMBER.finditer(tail, *bold[0].span(1)))[-1]
    before, after = tail[start : last.start()], tail[last.end() :]
    if _PLAN.search(before + after) and not SENTENCE_END.search(after.rstrip()):
        return None
    if _GUESS.search(before[-40:]) and re.search(r"\d", tail[max(last.start() - 60, 0) : last.start()]):
        return None
    if DENIED_BEFORE.search(before) or DENIED_AFTER.match(after):
        return None
    if _BOUND_BEFORE.search(before[-40:]) or _BOUND_AFTER.match(after) or _SCALE.match(after):
        formulas = [match[0] for match in _MATHS.finditer(tail, start) if match.start() < last.start() < match.end()]
        return formulas[0] if formulas and len(_MATHS.findall(tail, start)) == 1 else None
    return last[0]
