"""Finds the formulas in running text, each one whole, and tells whether a sentence asserts its formula."""

import re
from dataclasses import dataclass

from grpo_cli.graders.math.reading import SHORT_MEASURE

_TAIL_CHARACTERS = 2000
_DISPLAY = r"\$\$[^$]{1,400}\$\$|\\\[.{1,400}?\\\]|\\\(.{1,400}?\\\)"
# Dollar signs are prices where words stand between them, or a digit follows the second.
_INLINE = r"\$(?:\\text\{[^{}]*\}|\\.|(?! [a-z]{3,}[ ,.]| (?:or|to|is|in|of) )[^$\n\\]){1,400}+\$(?!\d)"
_TOKEN = re.compile(
    rf"(?P<maths>{_DISPLAY}|{_INLINE}|\\begin\{{.{{1,400}}?\\end\{{\w+\}}|\\text\{{[^{{}}]*\}}|\\[A-Za-z]+|\\[^\s()\[\]]"
    r"|\d+(?:[.,:]\d+)*|(?<![\w.])\.\d+|(?:sqrt|pi|sin|cos|tan|log|ln)\b|(?<=\d)(?!st|nd|rd|th)[a-z]{1,2}\b"
    r"|(?![aAI] [A-Za-z]{2})[A-Za-z](?![A-Za-z]|['’.-][A-Za-z]{2}|['’][a-z]\b)|!(?=[^\s*!])|!(?= [=+*/-] )"
    r"|(?<!\*)\*(?!\*)|[-+/=<>^_|(){}\[\]%$€£₹¥'−–×·÷±≤≥≈≠√π∞°∪∈¼-¾⅐-⅞⁰¹²³⁴-⁹⁻])"
    r"|(?P<joiner>[,;]|(?:or|and|to)\b)|[^\W\d_]+(?:['’][a-z]+)?|[^ \t]",
    re.DOTALL,
)
_MEASURE = re.compile(
    rf"(?<=\d)( ?(?:{SHORT_MEASURE}|[mgshlL])(?:/[a-z]+)?(?:\^\{{?[23]\}}?|[²³])?)(?= [a-z]{{2}}|[.,]|$)"
)
_HEADING = re.compile(r"^#+ +\**[A-Za-z].*|^ *(?:[-*•]|\d\d?[.)])(?= +\S)", re.MULTILINE)
_SENTENCE_END = re.compile(r"(?<!\\)[.!?](?:\s|$)|\n|。")
_REMARK = re.compile(
    r"\((?=[^()]*(?<![\\A-Za-z{])[A-Za-z]{3})(?!or |maybe |not )[^()$\\]*(?:\$\d[^()]*)?\)"
    r"|(?<=\d )\([^()a-z]*\)(?=\.|$)"
)
_OPENING_CLAUSE = re.compile(r"\b(?:for|if|when|with|since|in|after|given|as)\s*$", re.I)

_CONDITION = re.compile(
    r"\b(?:after|before|in|for|from|per|within|during|with|among|across|each|every|on|at|over|by|of|when|if"
    r"|to (?!be\b)[a-z]+)(?: (?:a|an|her|his|their|its|all|day|week|year))? $"
)
_COMPARISON = re.compile(
    r"[$* ]*(?:(?!is |are |was |were )[a-z]+ )?(?!rather|other)"
    r"(less|more|fewer|[a-z]{3,7}er) (?:[a-z]+ )?than [A-Za-z]{2}"
)
_ASKS_FOR_A_DIFFERENCE = re.compile(
    r"(?i)\b(?:more|less|fewer|than|differ|extra|addition|exceed|compar|(?:in|de)creas|sav|by\b|above|below|gap|apart"
    r"|much [a-z]+er\b|[a-z]+er is)"
)
_MARKUP = r"[ \t$*(\\\[]*"
_NEGATION = (
    r"(?:\bnot|n['’]t|\bnever|\bcannot|\bno longer)(?: (?:be|been|equal|equal to|exactly|quite|just))?|\\neq?|≠"
    r"|(?<![\d)}])!=|\b(?:anything|everything|all) but|\bexcept|\bthan|\binstead of|\bnegative"
)
_DENIED_BEFORE = re.compile(rf"(?:{_NEGATION}){_MARKUP}$", re.I)
_DENIED_AFTER = re.compile(
    r"[ $*)\]\\]*(?:,? which )?(?:(?:is|was|would be) (?:not (?:the|a valid) (?:\w+ )?(?:answer|solution)"
    r"|not (?:right|correct|it)|wrong|incorrect|impossible|too \w+)"
    r"|(?:isn['’]t|cannot be|can['’]t be) (?:the|right|correct))",
    re.I,
)
# Words beside a number that make it a bound, or an operand.
_QUALIFIED_BEFORE = re.compile(
    r"\b(?:at (?:most|least)|(?<!adds )(?<!add )(?<!sums )up to|over|under|above|below|beyond|between|near|close to"
    r"|plus|minus|times|twice|double"
    rf"|(?:half|root|square|cube|power|multiple|factor|divisor|reciprocal) of|(?:divided|multiplied|divisible) by)"
    rf"{_MARKUP}$",
    re.I,
)
_QUALIFIED_AFTER = re.compile(
    r"[ *]*(?:hundred|thousand|[mb]illion|trillion|dozen|thirds?|halves|fifths?|tenths?"
    r"|squared|cubed|factorial|plus|minus|divided by|multiplied by"
    r"|(?:hours?|minutes?|feet|foot|dollars?|pounds?|years?),? (?:and )?\d+ (?:min|sec|inch|cent|ounce|month)\w*"
    r"|times \W*\d|to the|and a half|at (?:most|least)|or (?:more|less|fewer|so|greater|higher|lower))\b",
    re.I,
)
_IN_DOUBT = re.compile(
    r"\b(?:(?:not|n['’]t) (?:think|believe|know|sure|true|say)|don['’]t (?:think|believe|know)|doubt|false that|no way"
    r"|whether|suppose|assume|unlikely|wrong to|if the answer"
    r"|(?:not enough|insufficient) (?:information|data)|(?:can(?:not|['’]t)|unable to) (?:solve|tell|determine|answer)"
    r"|let me|let['’]s|let us|i will|i['’]ll|we will|we['’]ll|try)\b"
    r"[^,:;=]*$",
    re.I,
)
_GUESS = re.compile(r"\b(?:or|either|maybe|perhaps|possibly|alternatively|(?:might|could|may) (?:also )?be)\b", re.I)
CHECK = re.compile(r"\b(?:check(?:ing)?(?! for \$)|verif(?:y|ying|ication)|confirm(?:ing)?|double-check\w*)\b", re.I)
_AFTER_A_CHECK = re.compile(r"\b(?:therefore|thus|hence|final|wrong|mistake|actually|instead)\b", re.I)
_STARTS_A_CHECK = re.compile(
    rf"(?:^|(?<=[.!?\n]))[\s*#(]*(?:(?:now|let me|let['’]s|let us|we can|to|as a|a|quick|sanity),? )*{CHECK.pattern}",
    re.I,
)


@dataclass(frozen=True)
class Formula:
    start: int
    end: int
    text: str


def stated_value(text: str, start: int) -> Formula | None:
    """What follows a mark such as "the answer is", up to the end of its sentence.

    That is the formula which comes at once, or else the one that the sentence ends on, or else its words.
    """
    window = _blanked(text[start : start + 500])
    found = _formulas(window)
    end = _sentence_end(window, found)
    found = [each for each in found if each.start < end]
    if not found:
        words = text[start : start + end].replace("**", "").strip(" \t`_*")
        return Formula(start, start + end, words) if words else None
    leads = not window[: found[0].start].strip(" \t\n*`_:\0")
    chosen = found[0] if leads else _emphasised(window, found) or found[-1]
    offers_another = any(_GUESS.search(window, chosen.end, other.start) for other in found if other.start > chosen.end)
    if offers_another or not _is_asserted(window, chosen, 0):
        return Formula(start, start + end, "")
    return Formula(start + chosen.start, start + chosen.end, chosen.text if leads else _result(chosen.text))


def closing_value(text: str, question: str = "") -> str | None:
    """The formula that a text ends on, or the one that its last sentence sets in bold. A closing check is left out."""
    tail = _blanked(text[-_TAIL_CHARACTERS:])
    found = _formulas(tail)
    check = _STARTS_A_CHECK.search(tail, found[0].end) if found else None
    if check and not _AFTER_A_CHECK.search(tail, check.end()):
        found = [each for each in found if each.start < check.start()]
    if not found:
        return None
    ends = (
        end.end() for end in _SENTENCE_END.finditer(tail, 0, found[-1].start + 1) if not _inside(found, end.start())
    )
    start = max((end for end in ends if end <= found[-1].start), default=0)
    in_sentence = [each for each in found if each.start >= start]
    new = [each for each in in_sentence if not _is_given(tail, each)]
    while len(new) > 1 and _is_a_condition(tail, new[-2], new[-1], question):
        new.pop()
    chosen = _emphasised(tail, in_sentence) or (new or found)[-1]
    is_asserted = _is_asserted(tail, chosen, start) and not _is_a_bare_difference(tail, chosen, question)
    return _result(chosen.text) if is_asserted else None


def is_denied(before: str, after: str) -> bool:
    """Whether the words directly around a value say that it is not the answer."""
    return bool(_DENIED_BEFORE.search(before[-40:]) or _DENIED_AFTER.match(after))


def is_altered(before: str, after: str) -> bool:
    """Whether a box is disbelieved, or is only a part of the number that the text states."""
    disbelieved = re.search(r"(?i)\b(?:(?:not|don['’]t) (?:think|believe)|doubt)\b[^,:;=.\n]*$", before)
    is_part = re.search(r"(?:^|[ $(=])-$|\\frac\{$", before) or re.match(r"[ $]*(?:thousand|[mb]illion)\b", after)
    return bool(disbelieved or is_part)


def is_in_doubt(before: str) -> bool:
    """Whether the clause that this text ends in only supposes, plans or doubts."""
    return bool(_IN_DOUBT.search(_SENTENCE_END.split(before[-100:])[-1]))


def _is_given(text: str, formula: Formula) -> bool:
    """Whether a number only refers to something known, as the second does in "$64 for the 16 glasses"."""
    before, has_noun = text[max(formula.start - 7, 0) : formula.start], re.match(" [a-z]{3}", text[formula.end :])
    is_a_rate = formula.text == "1" and re.search(r"\b(?:in|per|for) $", before)
    return bool(
        re.search(r"\ball $", before) or (has_noun and (is_a_rate or re.search(r"\b(?:the|these|those) $", before)))
    )


def _is_a_condition(text: str, earlier: Formula, formula: Formula, question: str) -> bool:
    """Whether it only says something of the earlier number, as the question's 2 does in "42 pears after 2 days"."""
    if _is_a_bare_difference(text, formula, question):
        return True
    between = text[earlier.end : formula.start]
    is_given = (
        bool(re.match(" [a-z]{3}", text[formula.end :])) and _is_in(question, formula) and not _is_in(question, earlier)
    )
    return (
        is_given and bool(_CONDITION.search(between[-30:])) and _is_asserted(text, earlier, max(earlier.start - 40, 0))
    )


def _is_in(question: str, formula: Formula) -> bool:
    return formula.text.strip("$%") in re.findall(r"\d+(?:[.,]\d+)*", question)


def _is_a_bare_difference(text: str, formula: Formula, question: str) -> bool:
    """One that a calculation has just given is its result, however the sentence goes on."""
    return not text[: formula.end].rpartition("\n")[2].count("=") and is_a_difference(text[formula.end :], question)


def is_a_difference(after: str, question: str) -> bool:
    """Whether a number is one, as in "18 less than Tom", where the question asks for none."""
    if not (question and (comparison := _COMPARISON.match(after))):
        return False
    *before, asked = re.split(r"(?i)\b(?=how\b|what\b)", question)
    return bool(before) and comparison[1] not in asked and not _ASKS_FOR_A_DIFFERENCE.search(asked)


def _is_asserted(text: str, formula: Formula, sentence_start: int) -> bool:
    before, after = text[sentence_start : formula.start], text[formula.end :]
    if is_denied(before, after) or _QUALIFIED_BEFORE.search(before[-40:]) or _QUALIFIED_AFTER.match(after):
        return False
    ending = _SENTENCE_END.search(after)
    if (ending and ending[0].startswith("?")) or (is_in_doubt(before) and not (ending and "=" in formula.text)):
        return False
    is_second_guess = _GUESS.search(before[-40:]) and re.search(r"\d", text[max(formula.start - 60, 0) : formula.start])
    return not is_second_guess


def _result(formula: str) -> str:
    """A calculation's result. In prose its left side may have words in it, so it cannot be checked."""
    working, equals, result = formula.rpartition("=")
    has_variable = re.search(r"(?<![\\A-Za-z])[A-Za-z](?![A-Za-z])", re.sub(r"(?<=[\d)]) ?x ?(?=[\d($])", "*", working))
    is_bare = not re.search(r"\$.*\$$|\\[(\[]|[<>]$|, ", formula if re.search(r"\$$|\\[)\]]$", formula) else working)
    return result.strip() if equals and is_bare and not has_variable else formula


def _blanked(text: str) -> str:
    """The text with NULs in place of headings, bullets, remarks in brackets and measures, which hold no answer."""
    for pattern in (_HEADING, _REMARK, _MEASURE):
        text = pattern.sub(lambda match: "\0" * len(match[0]), text)
    return text


def _formulas(text: str) -> list[Formula]:
    """Each unbroken run of numbers, symbols, single letters and LaTeX. A list such as "3 or 4" is one formula."""
    runs: list[list[re.Match[str]]] = [[]]
    for token in _TOKEN.finditer(text):
        opens_clause = token[0] == "," and runs[-1] and _OPENING_CLAUSE.search(text[: runs[-1][0].start()][-10:])
        if token.lastgroup and not (opens_clause and _is_balanced(text[runs[-1][0].start() : token.start()])):
            runs[-1].append(token)
        elif runs[-1]:
            runs.append([])
    trimmed = (_trimmed(run, text) for run in runs if run)
    return [each for each in trimmed if each and re.search(r"\d|\\(?!text)[a-z]{2}|[π∞¼-¾=+^]", each.text)]


def _is_balanced(text: str) -> bool:
    return sum(map(text.count, "([{")) == sum(map(text.count, ")]}"))


def _trimmed(run: list[re.Match[str]], text: str) -> Formula | None:
    """A run without the joining words, stray operators and unpaired brackets at its ends."""
    while run:
        balance = sum((token[0] in "([{") - (token[0] in ")]}") for token in run)
        is_hyphen = run[0][0] in "-–" and text[run[0].start() - 1 : run[0].start()].isalpha()
        if run[0].lastgroup == "joiner" or run[0][0] in ")]}'*_" or is_hyphen or (balance > 0 and run[0][0] in "(["):
            run = run[1:]
        elif run[-1].lastgroup == "joiner" or run[-1][0] in "([{-–/*_'" or (balance < 0 and run[-1][0] in ")]}"):
            run = run[:-1]
        else:
            return Formula(run[0].start(), run[-1].end(), text[run[0].start() : run[-1].end()])
    return None


def _inside(formulas: list[Formula], place: int) -> bool:
    return any(each.start <= place < each.end for each in formulas)


def _sentence_end(text: str, formulas: list[Formula]) -> int:
    ends = (end.start() for end in _SENTENCE_END.finditer(text) if not _inside(formulas, end.start()))
    return next(ends, len(text))


def _emphasised(text: str, formulas: list[Formula]) -> Formula | None:
    """The one formula of a sentence that is set in bold."""
    bold = [match.span() for match in re.finditer(r"\*\*[^*]+\*\*", text)]
    inside = [each for each in formulas if any(start < each.start < end for start, end in bold)]
    return inside[0] if len(inside) == 1 and not _GUESS.search(text, formulas[0].start) else None
