"""Gives an answer one spelling, by removing what is only typesetting, and reads plain numbers exactly."""

import re
import unicodedata
from collections.abc import Iterator
from fractions import Fraction
from functools import lru_cache

MAX_ANSWER_CHARACTERS = 400
_SYMBOLS = str.maketrans(
    {"−": "-", "–": "-", "⁄": "/", "×": r"\times ", "·": r"\cdot ", "⋅": r"\cdot ", "÷": r"\div ", "±": r"\pm "}
    | {"π": r"\pi ", "∞": r"\infty ", "≤": r"\le ", "≥": r"\ge ", "≈": r"\approx ", "∪": r"\cup ", "∈": r"\in "}
)
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"(?<=\d),\\! ?(?=\d{3})|(?<=\d)\{,\}(?=\d{3}(?!\d))", ","),  # thousands, where ", " would be a list
        (r"\\(?:left|right|[bB]igg?[lr]?|displaystyle)(?![a-z])|(?<!\\)\\[!()\[\]]|\\?\$|[€£₹¥]", ""),
        (r"(?<=[\w)]) ?\*\* ?(?=[\w(])", "^"),
        (r"\*\*", ""),
        (r"(?<!\\)\\[,;: ]|\\q?quad|~", " "),
        (r"\\[dtc]frac", r"\\frac"),
        (r"\\[dt]binom", r"\\binom"),
        (r"\\(?:mathbf|boldsymbol|mathit|bm)\s*\{((?:[^{}]|\{[^{}]*\})*)\}", r" \1 "),
        (r"\\(?:text(?:bf|it|rm|normal|sf)?|mathrm|mbox)\s*\{", r"\\text{"),
        (r"\\text\{\s*(?i:percent|per cent)\s*\}|(?<=\d) (?i:percent|per cent)\b|\\%", "%"),
        (r"\\text\{([\s,]*(?:or|and|[ei]|\(?[A-E]\)|[^{}]*\d[^{}]*|[^{}A-Za-z\u4e00-\u9fff]*)\s*)\}", r" \1 "),
        (r"\\(?:leq|leqslant)(?![a-z])|<=", r"\\le "),
        (r"\\(?:geq|geqslant)(?![a-z])|>=", r"\\ge "),
        (r"\\lt(?![a-z])", "<"),
        (r"\\gt(?![a-z])", ">"),
        (r"√\s*(?:(\d+|[a-z])|\(([^()]*)\))|(?<!\\)\bsqrt\(([^()]*)\)", r"\\sqrt{\1\2\3}"),
        (r"(?<![\\A-Za-z])pi\b", r"\\pi "),
        (r"\\frac\s*(?:(\d)|\{(\d+)\})\s*(?:(\d)|\{(\d+)\})", r"\\frac{\1\2}{\3\4}"),
        (r"\^\{ ?\\prime ?\\prime ?\\prime ?\}", "'''"),
        (r"\^\{ ?\\prime ?\\prime ?\}", "''"),
        (r"\^\{ ?\\prime ?\}|\^\\prime|′", "'"),
        (r"_\{(\w)\}", r"_\1"),
        (r"(?<=[(\[,])\s*\+\s*(?=\\infty)", ""),
        (r"\s+", " "),
        (r" ?(?:\^ ?\\circ|\^ ?\{ ?\\circ ?\}|°|\\degree)(?: ?(?:[CF]\b|\\text\{ ?[CF]\}))?", ""),
    ]
]
_DECIMAL = r"(?:[1-9]\d{0,2}(?:[, ]\d{3})+|\d+)(?:\.\d*)?|\.\d+"
_RATIONAL = re.compile(
    rf"(?P<sign>[-+]?) ?(?:(?P<whole>\d+)(?: ?(?=\\frac)| (?=\d+/)))?"
    rf"(?:\\frac ?\{{ ?(?P<top>-?(?:{_DECIMAL})) ?\}} ?\{{ ?(?P<bottom>-?(?:{_DECIMAL})) ?\}}"
    rf"|(?P<plain>{_DECIMAL})(?: ?/ ?(?P<divisor>{_DECIMAL}))?)"
    r"(?:(?:[eE]| ?\\(?:times|cdot) ?10\^\{?)(?P<exponent>[-+]?\d{1,3})\}?)? ?%?"
)
_BOX = re.compile(r"\\(?:boxed|fbox)\s*")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_BARE = re.compile(r"(?<=\s)[^\s$]+")


@lru_cache(maxsize=4096)  # a group has one right answer, and few wrong ones
def normalise(answer: str) -> str:
    """The answer without dollar signs, spacing, fonts and degrees, and with LaTeX in place of Unicode's symbols."""
    if answer.isascii() and answer.isdigit():  # most answers
        return answer
    text = re.sub(r"(?<=\d)(?=[¼-¾⅐-⅞])", " ", answer)
    text = re.sub("[⁻⁰¹²³⁴-⁹]+", r"^{\g<0>}", text)
    text = unicodedata.normalize("NFKC", text).translate(_SYMBOLS)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    text = text.strip().rstrip(".").strip()
    for opening in ("{", r"\text{"):
        if text.startswith(opening) and closing_brace(text, len(opening) - 1) == len(text) - 1:
            text = text[len(opening) : -1].strip().rstrip(".")
    if text.startswith("(") and text.endswith(")") and "," not in text:
        inside = text[1:-1].strip()
        return inside if re.fullmatch("[A-Za-z]", inside) or rational(inside) is not None else text
    return text


def rational(text: str) -> Fraction | None:
    """The exact value of a decimal, a fraction, a mixed number or scientific notation. A percent sign is ignored."""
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


def rounds_to(value: Fraction | float, decimal: str) -> bool:
    """Whether the text is this value, cut or rounded to the decimal places that it has."""
    written, places = rational(decimal), re.search(r"\.(\d+)", decimal)
    if written is None or places is None:
        return False
    return abs(Fraction(value) - written) * 10 ** len(places[1]) < 1 - 1e-9


def split_outside_brackets(text: str, separator: str) -> list[str]:
    """The text's parts between the matches of a pattern. It stays whole if its brackets do not pair."""
    parts, depth, start = [], 0, 0
    for match in re.finditer(rf"(?P<opening>[({{\[])|(?P<closing>[)}}\]])|{separator}", text):
        depth += bool(match["opening"]) - bool(match["closing"])
        if depth < 0:
            return [text]
        if depth == 0 and not match["closing"]:
            parts.append(text[start : match.start()])
            start = match.end()
    return [part.strip() for part in [*parts, text[start:]] if part.strip()] or [text]


def closing_brace(text: str, opening: int) -> int | None:
    depth = 0
    for match in _BRACE.finditer(text, opening):
        depth += {"{": 1, "}": -1}.get(match[0], 0)
        if depth == 0:
            return match.start()
    return None


def boxes(text: str) -> Iterator[tuple[int, int, str | None]]:
    """The start, end and content of each box. One that never closes has no content, and is the last."""
    place = 0
    while box := _BOX.search(text, place):
        place = box.end()
        if text.startswith("{", place):
            end = closing_brace(text, place)
            if end is None:
                yield box.start(), len(text), None
                return
            yield box.start(), end + 1, text[place + 1 : end]
            place = end + 1
        elif bare := _BARE.match(text, place):
            place = bare.end()
            yield box.start(), place, bare[0].rstrip(".,")
