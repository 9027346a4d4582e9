"""Reads an answer: takes off an option's label, the name of the quantity, the working and the unit."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from grpo_cli.graders.math import symbolic
from grpo_cli.graders.math.spelling import normalise, rational, rounds_to, split_outside_brackets

_LABELLED = re.compile(r"(?:\((?P<a>[A-J])\)|(?P<b>[A-J])(?:\)|[.:](?= ))) ?(?P<value>(?![*/^=]|[-+] ).+)")
_ANOTHER_LABEL = re.compile(r"\([A-J]\)|\b(?:or|and)\b|[,/] ?[A-J]\b|^[A-J]$")
_SET_BUILDER = re.compile(r"\\\{ ?[a-z](?: ?\\in ?\\mathbb ?\{?R\}?)? ?(?:\\mid|\||:) ?(?P<condition>.+?) ?\\\}")
_EQUALS = r"=|\\approx|\\in(?![a-z])"
_COMPARISON = r"(<|>|\\le(?![a-z])|\\ge(?![a-z]))"
_VARIABLE = re.compile(r"[A-Za-z](?:_\w)?|\\(?!pi|infty)[a-z]+")
_UNIT_OR_VARIABLE = re.compile(r"(?P<value>-?[\d.,]+) (?P<unit>[mgshlLJKNVW](?:\^\{?[23]\}?)?)")
# Measures, each with its spellings. Two answers that name different ones differ, whatever their numbers.
_SPELLINGS = (
    "mm millimeter millimetre, cm centimeter centimetre, m meter metre, km kilometer kilometre, nm nanometer, "
    "in inch inches, ft foot feet, yd yard, mi mile, mg milligram, g gram, kg kilogram, oz ounce, lb pound, "
    "ml milliliter millilitre, l liter litre, ms millisecond, s sec second, min minute, h hr hour, day, week, month, "
    "year yr, cent, dollar, am, pm"
)
_MEASURES = {word: group.split()[0] for group in _SPELLINGS.split(", ") for word in group.split()}
SHORT_MEASURE = "(?:[ckmn]m|[km]g|m[lLsi]|ft|in|lb|oz|hr|yd|[AaPp][Mm])"
# Words that change a value or put it in doubt, and letters that are constants or variables even in upright type.
_NOT_A_UNIT = re.compile(
    r"\b(?:(?i:(?:hundred|thousand|[mbt]r?illion|dozen|third|fourth|fifth|sixth|seventh|eighth|ninth|tenth)(?:th)?s?"
    r"(?![ -]grade)|zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|\w+teen"
    r"|(?:twen|thir|for|fif|six|seven|eigh|nine)ty|half|halves|quarter|lakh|crore|plus|minus|negative"
    r"|times(?= \w)|over|divided|multiplied|doubled|halved|factorial|root|sqrt|power(?! (?!of)[a-z]{3})"
    r"|sin|cos|tan|log|ln|exp|mod|pi|choose|and|or|not|no|but"
    r"|than|least|most|maybe|perhaps|is|wrong|incorrect|false)|[eiknxyz]|^(?i:squared|cubed))\b|[万亿千百]"
)
_PART = (
    r"\\text\{[^{}\d]*+\}|\([A-Za-z ./-]{2,}+\)|(?<= )\([mglsh]\)|[A-Za-z]++(?:[.-][A-Za-z]++)*+\.?"
    r"|[\u4e00-\u9fff]++|\\Omega|\\mu"
)
_TAIL = re.compile(
    rf"(?:(?<=[\d}})%])|(?<=\\pi))(?P<space> ?)(?P<unit>(?:{_PART})(?: ?(?:{_PART}|/|\\cdot|\^\{{?-?\d\}}?))*+)$"
)
_BARE_FIRST = re.compile(r"[A-Za-z]++(?![.-]\w)")


@dataclass(frozen=True)
class Reading:
    """One way to understand an answer."""

    value: str
    name: str = ""
    unit: str = ""
    may_be_variable: bool = False  # whether the unit is one bare letter, as in "3 m"


def option_and_value(text: str) -> tuple[str, str] | None:
    """The two parts of an answer such as "(C) 12"."""
    match = _LABELLED.fullmatch(text)
    if not match or _ANOTHER_LABEL.search(match["value"]):
        return None
    return match["a"] or match["b"], normalise(match["value"])


def members(text: str) -> list[str]:
    """The parts of an answer that is a list, a set or a union. A part with one ± in it is two."""
    if rational(text) is not None or _SET_BUILDER.fullmatch(text):
        return [text]
    if text.startswith(r"\{") and text.endswith(r"\}") and r"\cup" not in text:
        text = text[2:-2].strip() or text
    parts = split_outside_brackets(text, r"[,;]|\bor\b|\band\b|\\cup")
    if re.search(r"\band\b", text) and all(re.search(_COMPARISON, part) for part in parts):
        return [text]  # both conditions at once, which is no union
    return [
        member
        for part in parts
        for member in ([part.replace(r"\pm", sign) for sign in "+-"] if part.count(r"\pm") == 1 else [part])
    ]


def readings(text: str) -> Iterator[Reading]:
    """What one normalised answer can stand for, the plainest first. All of them state the same thing."""
    if re.search(r"\bnot\b|[A-Za-z] ! ?=", text):
        yield Reading(text)  # a denial gives no value
        return
    if builder := _SET_BUILDER.fullmatch(text):
        text = builder["condition"]
    if interval := _as_interval(text):
        yield interval
    sides = split_outside_brackets(text, _EQUALS)
    names = []
    while len(sides) > 1 and _is_name(sides[0]):
        names.append(sides.pop(0))
    for value in _agreeing(sides, is_named=bool(names), is_approximate=r"\approx" in text):
        for reading in _without_unit(value):
            yield replace(reading, name=names[0].replace(" ", "") if names else "")
    if len(names) + len(sides) == 2 and "=" in text:
        yield Reading(text)


def _is_name(side: str) -> bool:
    """Whether one side of an equation only names a quantity: x, a_1, f(3), |PQ|, dy/dx, but not 2x or x + y."""
    bare = re.sub(r"_\{[^{}]*\}|_\w|(?<=[A-Za-z'])(?:\^\{-1\})?\([^()]*\)|\\text\{[^{}]*\}", "x", side)
    return bool(re.search("[A-Za-z]", bare)) and not re.search(r"[\d+<>^-]|\\(?:[lg]e|neq?|sqrt|pi)(?![a-z])", bare)


def _agreeing(sides: list[str], is_named: bool, is_approximate: bool) -> list[str]:
    """The sides that give the value: all of a true calculation, and none of a false one or of an equation to solve."""
    if len(sides) == 1:
        return sides
    bare = [split_unit(side)[0] for side in sides]
    if any(re.search(r"\\text|(?<![\\A-Za-z])[A-Za-z]{3}", side) for side in bare):
        return sides[-1:]  # working with words in it cannot be checked
    values = [symbolic.numeric_value(side.rstrip("%")) for side in bare]
    if any(value is None for value in values):
        return sides[-1:] if is_named else []

    def follows(before: complex, side: str, value: complex, scale: float) -> bool:
        slack = 0.5 * scale if is_approximate and side.lstrip("-").isdigit() else 1e-12 * abs(value)
        return abs(before - value) <= slack or rounds_to(before.real / scale, side)

    for percent in 1, 0.01:  # 25% is 25 throughout, or else 0.25
        scales = [percent if side.endswith("%") else 1 for side in bare]
        numbers = [complex(value) * scale for value, scale in zip(values, scales, strict=True)]
        if all(map(follows, numbers, bare[1:], numbers[1:], scales[1:])):
            return sides[::-1]
    return []


def _without_unit(text: str) -> Iterator[Reading]:
    value, unit = split_unit(text)
    yield Reading(normalise(value), unit=unit)
    if not unit and (ambiguous := _UNIT_OR_VARIABLE.fullmatch(text)):
        yield Reading(ambiguous["value"], unit=ambiguous["unit"], may_be_variable=True)


def _as_interval(text: str) -> Reading | None:
    """An inequality that bounds one variable, as the interval that it describes."""
    pieces = [piece.strip() for piece in re.split(_COMPARISON, text)]
    sides, signs = pieces[::2], pieces[1::2]
    if signs and set(signs) <= {">", r"\ge"}:
        sides, signs = sides[::-1], signs[::-1]
    elif not signs or not set(signs) <= {"<", r"\le"}:
        return None
    if len(sides) == 2 and bool(_VARIABLE.fullmatch(sides[0])) != bool(_VARIABLE.fullmatch(sides[1])):
        is_upper_bound = bool(_VARIABLE.fullmatch(sides[0]))
        sides, signs = ([r"-\infty", *sides], ["<", *signs]) if is_upper_bound else ([*sides, r"\infty"], [*signs, "<"])
    if len(sides) != 3 or not _VARIABLE.fullmatch(sides[1]):
        return None
    opening, closing = "(" if signs[0] in "<>" else "[", ")" if signs[1] in "<>" else "]"
    return Reading(f"{opening}{sides[0]}, {sides[2]}{closing}", name=sides[1])


def split_unit(text: str) -> tuple[str, str]:
    """The value and the unit that follows it, which is empty if there is none.

    A unit is set as text, stands in brackets, is a word of three letters or more, or is a known measure. Other letters
    are variables.
    """
    for tail in _TAIL.finditer(text):
        unit = " ".join(re.sub(r"\\text|[{}().]", "", tail["unit"].replace("}\\text", " ")).split())
        bare = _BARE_FIRST.match(tail["unit"])
        is_measure = bare and (re.fullmatch(SHORT_MEASURE, bare[0]) or re.match(r"m/s|sq ", unit))
        is_word = not bare or (tail["space"] and len(bare[0]) > 2) or bare[0] in ("st", "nd", "rd", "th")
        if (is_measure or is_word) and not _NOT_A_UNIT.search(unit) and len(unit.split()) <= 5:
            return text[: tail.start()].strip(), unit
    return text, ""


def units_conflict(first: str, second: str) -> bool:
    """Whether both name known measures, and not the same ones. Other words are not compared."""
    measures = _measures(first), _measures(second)
    return all(measures) and measures[0] != measures[1]


def _measures(unit: str) -> list[str]:
    """The measures in a unit with their powers, in one spelling; empty if any word of it is unknown."""
    text = re.sub(r"\b(?:square|sq) (\w+)", r"\1^2", re.sub(r"\b(?:cubic|cu) (\w+)", r"\1^3", unit.lower()))
    text = text.replace(" squared", "^2").replace(" cubed", "^3").replace(" per ", "/")
    words = re.findall(r"[a-z]+|-?\d", text)
    found = [_MEASURES.get(word) or _MEASURES.get(word.removesuffix("s")) or word for word in words]
    return found if all(word in _MEASURES or word[-1].isdigit() for word in found) else []
