"""Finds the option that a response chooses, in a question whose options are lettered from A to J."""

import re

from grpo_cli.graders.math.extraction import final_answer
from grpo_cli.graders.math.prose import is_in_doubt
from grpo_cli.graders.math.spelling import normalise
from grpo_cli.reasoning import after_reasoning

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
_STATED = re.compile(r"(?i:(?:answer|(?:correct|right|best) (?:option|choice)) is[:,]?|answer:)\s*(?=([^\n]{1,200}))")
_CONCLUDED = re.compile(
    r"(?:\b(?i:(?:so|thus|hence|therefore),? (?:it(?: i|['’])s )?"
    r"|(?:answer|ans|(?:correct )?(?:option|choice)(?=\W*:)|correct (?:option|choice))\b)|^)"
    r"\W*?(?=((?i:option |choice )?\(?[A-J]\b.*))"
)
_AFFIRMED = re.compile(r"(?i)(?:is (?:the )?(?:correct|right|best|answer)(?: answer| option| choice)?)?")
_TAKEN_BACK = re.compile(
    r"(?i)^\W*(?:no\b|wait|oops|actually|scratch)|\b(?:that|this)(?: is|['’]s) (?:wrong|incorrect)"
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


def chosen_letter(response: str, finished: bool, options: dict[str, str], question: str = "") -> str | None:
    """The option that is marked or stated as the answer, or else that starts or ends the response.

    There is none if it is denied, or if another is offered.
    """
    text = after_reasoning(response).strip()
    found = final_answer(text, finished)
    if found and _is_an_option(found.written, options):
        return _only_letter(found.written, text[found.end :], options)
    stated = [each for each in _STATED.finditer(text) if _is_an_option(_unwrapped(each[1]), options)]
    stated = stated or list(
        re.finditer(r'(?:\bI(?: would)? (?:choose|pick) |"answer": ?")([A-J]\b[^\n"]{0,200})', text)
    )
    if (
        found
        and found.marked
        and not (stated and (not found.written or stated[-1].start() >= found.end or _STATED.search(found.written)))
    ):
        return None
    if stated:
        letters = {_only_letter(_unwrapped(each[1]), text[each.end(1) :], options) for each in stated}
        return letters.pop() if len(letters) == 1 and not is_in_doubt(text[: stated[-1].start()]) else None
    first_line, _, rest = text.partition("\n")
    # Where the question has parts (a) and (b), such a label starts the work on one.
    is_a_part = (
        (part := re.match(r"\W*([a-j])\)", first_line))
        and (f"({part[1]})" in question or re.search(r"(?m)(?:^|\. )\W*[a-j]\)", text[part.end() :]))
        and normalise(first_line[part.end() :]) not in ("", options.get(part[1].upper()))
    )
    # An option's text, such as "No" or "1", may start a response by chance.
    leads = _LEADING.fullmatch(normalise(first_line[:_CHARACTERS])) or not (rest or re.search(r"\. ", first_line))
    if leads and not is_a_part and (letter := _only_letter(first_line, rest, options)):
        return None if set(_LISTED.findall(rest)) - {letter} else letter
    return _closing_letter(text, options)


def _closing_letter(text: str, options: dict[str, str]) -> str | None:
    """One that stands alone or with its option on the last line, or after "so". The last of a list is no choice."""
    before, _, line = text.rpartition("\n")
    for start in _CONCLUDED.finditer(line.replace("**", "")[-_CHARACTERS:]):
        letter, remark = _led_by(start[1], options)
        if (
            letter
            and (start.start() or not before or _LEADING.fullmatch(normalise(start[1])))
            and _AFFIRMED.fullmatch(remark.strip(" .*").removeprefix(options.get(letter, "").rstrip(".")).strip())
            and not is_in_doubt(line[: start.start()])
        ):
            earlier = f"{before}\n{line[: start.start()]}".rstrip()
            is_one_of_several = set(_LISTED.findall(earlier.rpartition("\n")[2])) - {letter} or re.search(
                rf"(?:\bor|\bnot|\b(?:wrong|incorrect|not|out|eliminate|exclude)\b.*:|^\W*{_LETTER}\W*)$",
                earlier.rpartition("\n")[2],
            )
            return None if is_one_of_several or _offers(earlier[-_CHARACTERS:]) - {letter} else letter
    return None


def _unwrapped(statement: str) -> str:
    """Without the brace of a \\text{...} that it stands in."""
    return statement.rstrip("}$ .") if statement.count("}") > statement.count("{") else statement


def _is_an_option(statement: str, options: dict[str, str]) -> bool:
    return _led_by(statement, options)[0] is not None


def _led_by(statement: str, options: dict[str, str]) -> tuple[str | None, str]:
    """The letter that a statement starts with, or whose option it is, and the rest of it."""
    text = normalise(statement[:_CHARACTERS])
    sentence = re.split(r"\.(?:\s|$)", text)[0].casefold()
    named = [letter for letter, own in options.items() if own.casefold() in (text.casefold(), sentence)]
    match = _LEADING.fullmatch(text)
    if len(named) == 1 and not (match and not match[2]):
        return named[0], text[len(options[named[0]]) :]
    return (match[1].upper(), match[2]) if match else (None, "")


def _offers(text: str) -> set[str]:
    return {"".join(groups) for groups in _ANOTHER_OFFER.findall(text)}


def _only_letter(statement: str, rest: str, options: dict[str, str]) -> str | None:
    """The letter that a statement starts with. An option's own text may hold other letters, as "vitamin C" does."""
    letter, remark = _led_by(statement, options)
    if not letter:
        return None
    remark, *reasons = re.split(r"\b(?:because|since|whereas) ", remark.strip().removeprefix(options.get(letter, "")))
    reason = " ".join(reasons)
    # A later sentence may speak of another letter, as long as it does not offer it.
    remark, _, later = remark.partition(". ")
    if re.match(
        rf"(?i:note|notice|beware|although|while|many|some)\b|(?i:option |choice )?\(?{_LETTER}\)? (?:is|would|does)\b",
        remark,
    ):
        remark, later = "", f"{remark}. {later}"
    offered = _offers(f"{later}\n{reason}\n{rest}"[: 10 * _CHARACTERS])
    if _TAKEN_BACK.search(later):
        return None
    named = {each[0] for each in re.finditer(_LETTER, remark) if not _DENIAL.match(remark[each.end() :])}
    named |= {other.upper() for other in re.findall(r"(?:\bor |/)\(?([a-j])\W*$", remark)}
    named |= {other for other, own in options.items() if own and own == remark.strip(" .") != options.get(letter)}
    return None if _DENIAL.match(remark) or (offered | named) - {letter} else letter
