"""Finds the option that a response chooses, in a question whose options are lettered from A to J."""

import re

from grpo_cli.graders.math.extraction import after_reasoning, final_answer
from grpo_cli.graders.math.prose import is_in_doubt
from grpo_cli.graders.math.spelling import normalise

_CHARACTERS = 400  # of a statement
_OPTION = re.compile(r"(?<!\S)\(?([A-J])[).:] *(.+?)(?=[,;]? +\(?[A-J][).:] |$)", re.MULTILINE)
_LEADING = re.compile(
    r"(?i:option |choice )?\(?([A-J]|[a-j](?=\)|$))(?:$|[):,]|\.(?![a-z]\.)|(?<![AI]) )(.*)", re.DOTALL
)
# "A" and "I" are words where another word follows them.
_LETTER = r"(?<![\w°'’-])(?:[B-HJ]|[AI](?! (?!is\b|or\b|and\b|too\b|also\b)[a-z]|['’]))(?![\w-])"
_DENIAL = re.compile(
    r"^\W*(?:(?:is|was|would be|seems|looks) )?(?:wrong|incorrect|unlikely|not (?:right|correct|it|the answer))\b"
    r"|^\W*(?:is (?:not|false)|isn['’]t|can(?:not|['’]t))\b|^\W*\?",
    re.I,
)
_ANOTHER_OFFER = re.compile(
    rf"(?i:(?:^|[.\n(])\W*(?:or|and)|\b(?:maybe|perhaps|possibly|actually|(?:could|might|may)(?: also)? be"
    rf"|it(?: i|['’])s|answer is|pick|choose|go with))\W*(?i:option |choice )?\(?({_LETTER})"
    rf"|({_LETTER})\W*(?i:(?:is )?(?:also )?(?:the )?(?:correct|right|answer|best|better))\b|^\W*({_LETTER})\W*$",
    re.MULTILINE,
)
_LISTED = re.compile(r"^\W*([A-J])[).:]", re.MULTILINE)


def options_in(question: str) -> dict[str, str]:
    """The text of each option that a question shows, by its letter."""
    return {letter: normalise(text) for letter, text in _OPTION.findall(question[-10 * _CHARACTERS :])}


def gold_letter(gold: str, options: dict[str, str]) -> str | None:
    """The right option, from a reference that gives its letter or its text."""
    text = normalise(gold[:_CHARACTERS])
    by_text = [letter for letter, option in options.items() if option == text]
    if len(by_text) == 1 and text not in options:
        return by_text[0]
    return match[1].upper() if (match := _LEADING.fullmatch(text)) else None


def chosen_letter(response: str, finished: bool, options: dict[str, str]) -> str | None:
    """The letter that starts the marked answer, or else the response, unless it is denied or another is offered."""
    text = after_reasoning(response).strip()
    found = final_answer(text, finished)
    stated = list(re.finditer(r"(?i:answer|(?:correct|right|best) (?:option|choice)) is:?\s*([^\n]{1,200})", text))
    stated = stated or list(
        re.finditer(r'(?:\bI(?: would)? (?:choose|pick) |"answer": ?")([A-J]\b[^\n"]{0,200})', text)
    )
    if found and _LEADING.fullmatch(normalise(found.written[:_CHARACTERS])):
        return _only_letter(found.written, text[found.end :], options)
    if found and found.marked:
        return None
    if len({match[1] for match in stated}) == 1:
        is_doubted = is_in_doubt(text[: stated[-1].start()])
        return None if is_doubted else _only_letter(stated[-1][1], text[stated[-1].end() :], options)
    first_line, _, rest = text.partition("\n")
    letter = _only_letter(first_line, rest, options)
    return None if set(_LISTED.findall(rest)) - {letter} else letter


def _only_letter(statement: str, rest: str, options: dict[str, str]) -> str | None:
    """The letter that a statement starts with. An option's own text may hold other letters, as "vitamin C" does."""
    if not (match := _LEADING.fullmatch(normalise(statement[:_CHARACTERS]))):
        return None
    letter = match[1].upper()
    remark, _, reason = match[2].strip().removeprefix(options.get(letter, "")).partition("because ")
    rest = f"{reason}\n{rest}"
    offered = {"".join(groups) for groups in _ANOTHER_OFFER.findall(rest[: 10 * _CHARACTERS])}
    named = {each[0] for each in re.finditer(_LETTER, remark) if not _DENIAL.match(remark[each.end() :])}
    named |= {other.upper() for other in re.findall(r"(?:\bor |/)\(?([a-j])\W*$", remark)}
    named |= {other for other, own in options.items() if own and own == remark.strip(" .") != options.get(letter)}
    return None if _DENIAL.match(remark) or (offered | named) - {letter} else letter
