"""Whether two mathematical answers are the same: by text, then exactly as rationals, and only then by Math-Verify."""

import logging
import re
import unicodedata
from collections.abc import Callable
from fractions import Fraction
from functools import cache
from typing import Any

from grpo_cli.rewards.math.latex import closing_brace

MAX_ANSWER_CHARACTERS = 400

_SYMBOLS = {"−": "-", "–": "-", "×": r"\times ", "·": r"\cdot ", "π": r"\pi ", "∞": r"\infty ", "±": r"\pm ", "⁄": "/"}
_NOT_UNITS = (
    "(?i:(?:hundred|thousand|million|billion|trillion|dozen|third|fourth|quarter|fifth|sixth|eighth|tenth)s?"
    "|half|halves|and|not|sqrt|squared|cubed|sin|cos|tan|log|exp)"
)
_SHORT_UNITS = "[ckm]m|[km]g|m[lLi]|ft|in|lb|oz|hr|yd|sq|of|[mgshlL]"
_UNIT = rf"(?!{_NOT_UNITS}\b)(?:(?:[a-z]-)?[A-Za-z]{{3,}}|{_SHORT_UNITS}|[\u4e00-\u9fff]+)"
_REWRITES = [
    (r"\\(?:left|right|displaystyle)(?![a-z])|\\[!()\[\]]|\*\*|\\?\$|[€£₹¥]", ""),
    (r"\\[dt]frac", r"\\frac"),
    (r"(?<!\\)\\[,;: ]|\\q?quad|~", " "),
    (r"\{,\}", ","),
    (r"\\%", "%"),
    (r"√\s*(\d+)", r"\\sqrt{\1}"),
    (r"\\frac\s*(\d)\s*(\d)", r"\\frac{\1}{\2}"),
    (r"\\(?:text(?:bf|it|rm)?|math(?:rm|bf)|mbox|boldsymbol)\s*\{([^{}]*)\}", r" \1 "),
    (r"\s+", " "),
    (r"(?:\^ ?\{?\\circ\}?|°)(?: ?[CF]\b)?", ""),
    # Units after a number. A letter that touches it is a variable, as are two letters that are no unit.
    (
        rf"(?<=[\d}}])(?: |(?=[ckm][mg]\b|[\u4e00-\u9fff])){_UNIT}(?:[ /]{_UNIT}){{0,4}} ?(?:\^\{{?\d\}}?)?[ .]*$",
        "",
    ),
]
_DECIMAL = r"(?:\d{1,3}(?:[, ]\d{3})+|\d+)(?:\.\d*)?|\.\d+"
_RATIONAL = re.compile(
    rf"(?P<sign>[-+]?) ?(?:(?P<whole>\d+)(?: ?(?=\\frac)| (?=\d+/)))?"
    rf"(?:\\frac ?\{{ ?(?P<top>-?(?:{_DECIMAL})) ?\}} ?\{{ ?(?P<bottom>-?(?:{_DECIMAL})) ?\}}"
    rf"|(?P<plain>{_DECIMAL})(?: ?/ ?(?P<divisor>{_DECIMAL}))?)"
    r"(?:(?:[eE]| ?\\(?:times|cdot) ?10\^\{?)(?P<exponent>[-+]?\d{1,3})\}?)? ?(?P<percent>%?)"
)
_ASSIGNMENT = re.compile(
    r"(?:(?:\\?[A-Za-z]+(?:_\{?\w+\}?)?(?:\([a-z]\))?|\([a-z, ]+\)) ?(?:=|\\in\b)"
    r"|(?:[\d\s+*/().-]|\\times|\\cdot|\\div)+=)(?P<value>[^=]+)"
)
_SUM = re.compile(r"(?:[\d\s+*/().-]|\\times|\\cdot|\\div)+")
_SEPARATOR = re.compile(r"[({\[]|[)}\]]|[,;]|\bor\b|\band\b")


def normalise(answer: str) -> str:
    if answer.isascii() and answer.isdigit():  # most answers
        return answer
    text = re.sub(r"(?<=\d)(?=[¼-¾⅐-⅞])", " ", answer).replace("²", "^2").replace("³", "^3")
    text = unicodedata.normalize("NFKC", text).translate(str.maketrans(_SYMBOLS))
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    text = text.strip().rstrip(".").strip()
    if text.startswith("{") and closing_brace(text, 0) == len(text) - 1:
        text = text[1:-1].strip()
    return text[1] if re.fullmatch(r"\([A-Za-z]\)", text) else text


def rational(text: str) -> Fraction | None:
    match = _RATIONAL.fullmatch(text)
    if not match:
        return None
    top, bottom = (
        Fraction(re.sub("[, ]", "", digits))
        for digits in (match["top"] or match["plain"], match["bottom"] or match["divisor"] or "1")
    )
    if not bottom:
        return None
    value = (int(match["whole"] or 0) + top / bottom) * Fraction(10) ** int(match["exponent"] or 0)
    return -value if match["sign"] == "-" else value


def canonical(answer: str) -> str:
    """One spelling for equal numbers, so that a majority vote counts them together."""
    text = normalise(answer[:MAX_ANSWER_CHARACTERS])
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


def equivalent(answer: str, gold: str) -> bool:
    if max(len(answer), len(gold)) > MAX_ANSWER_CHARACTERS:
        return False
    return _same(normalise(answer), normalise(gold))


def _same(answer: str, gold: str) -> bool:
    if not answer or not gold:
        return False
    if re.sub(r"(?<!\d) | (?!\d)", "", answer) == re.sub(r"(?<!\d) | (?!\d)", "", gold):
        return True
    numbers = rational(answer), rational(gold)
    if numbers[0] is not None and numbers[1] is not None:
        percents = answer.endswith("%") - gold.endswith("%")  # 50% is both 50 and 0.5
        return numbers[1] in (numbers[0], numbers[0] / Fraction(100) ** percents)
    answers, golds = _items(answer), _items(gold)
    if answers != [answer] or golds != [gold]:
        return len(answers) == len(golds) and _match_in_any_order(answers, golds)
    if ("=" in answer or r"\in " in answer) != ("=" in gold or r"\in " in gold):
        # Only an assignment gives a value. Math-Verify would take any equation's right side.
        named = _ASSIGNMENT.fullmatch(answer), _ASSIGNMENT.fullmatch(gold)
        if any(named):
            return _same(*((m["value"].strip() if m else t) for m, t in zip(named, (answer, gold), strict=True)))
        if not re.search(r"\\[lg]eq?|[<>]", answer + gold):
            return False
    if (answer[0] in "([" and "," in answer) or (gold[0] in "([" and "," in gold):
        answers, golds = _split(answer[1:-1]), _split(gold[1:-1])
        if answers and golds:  # a tuple or an interval; a union of them is Math-Verify's
            same_shape = (answer[0], answer[-1], len(answers)) == (gold[0], gold[-1], len(golds))
            return same_shape and all(map(_same, answers, golds))
    if re.fullmatch(r"[A-Za-z ]+", answer) and re.fullmatch(r"[A-Za-z ]+", gold):
        return answer.casefold() == gold.casefold()
    if numbers[1] is not None and _SUM.fullmatch(answer) and not re.fullmatch(r"\([^()+*]*\)", answer):
        return False  # repeating the question's sum is not answering it
    if re.search(r"\d_", answer + gold):  # Math-Verify would drop a number's base
        return re.sub("[{} ]", "", answer) == re.sub("[{} ]", "", gold)
    # As fractions, since it rounds decimals.
    exact = (
        t if n is None else f"\\frac{{{n.numerator}}}{{{n.denominator}}}"
        for t, n in zip((answer, gold), numbers, strict=True)
    )
    return symbolic_judge()(*exact)


def _split(text: str) -> list[str]:
    """At separators outside brackets; empty if the brackets do not pair."""
    parts, depth, start = [], 0, 0
    for match in _SEPARATOR.finditer(text):
        depth += (match[0] in "({[") - (match[0] in ")}]")
        if depth < 0:
            return []
        if depth == 0 and match[0] not in ")}]":
            parts.append(text[start : match.start()])
            start = match.end()
    return [part.strip() for part in [*parts, text[start:]] if part.strip()]


def _items(text: str) -> list[str]:
    """The members of an answer with several parts."""
    if rational(text) is not None:
        return [text]
    if text.startswith(r"\{") and text.endswith(r"\}"):
        return _split(text[2:-2]) or [text]
    parts = _split(text) or [text]
    signs = ("+", "-") if text.count(r"\pm") <= len(parts) else ()
    return [
        item
        for part in parts
        for item in ([part.replace(r"\pm", s).strip() for s in signs] if signs and r"\pm" in part else [part])
    ]


def _match_in_any_order(answers: list[str], golds: list[str]) -> bool:
    remaining = list(golds)
    for answer in answers:
        match = next((gold for gold in remaining if _same(answer, gold)), None)
        if match is None:
            return False
        remaining.remove(match)
    return True


@cache
def symbolic_judge() -> Callable[[str, str], bool]:
    """Math-Verify with its guesses turned off. Its own time limit needs the main thread; the grader's kills."""
    from latex2sympy2_extended import NormalizationConfig
    from math_verify import LatexExtractionConfig, parse, verify

    logging.getLogger("math_verify").setLevel(logging.CRITICAL)
    rewrites = NormalizationConfig(basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="none")
    latex = LatexExtractionConfig(normalization_config=rewrites)

    def read(text: str) -> Any:
        return parse(
            f"${text}$", [latex], fallback_mode="no_fallback", extraction_mode="first_match", parsing_timeout=None
        )

    def judge(answer: str, gold: str) -> bool:
        given, wanted = read(answer), read(gold)
        if not verify(wanted, given, float_rounding=15, numeric_precision=30, timeout_seconds=None):
            return False
        if not all(getattr(value, "is_number", False) for value in (given[0], wanted[0])) or given[0] == wanted[0]:
            return True
        a, b = given[0].doit().evalf(30), wanted[0].doit().evalf(30)  # it takes any two tiny numbers for equal
        return a == b or not (a.is_finite and b.is_finite) or bool(abs(a - b) <= 1e-12 * abs(b))

    return judge
