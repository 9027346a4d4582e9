"""Reads an answer: takes off an option's label, the name of the quantity, the working and the unit."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from grpo_cli.rewards.math import symbolic
from grpo_cli.rewards.math.spelling import normalise, rational, rounds_to, split_outside_brackets
from grpo_cli.rewards.math.units import split_unit

_LABELLED = re.compile(r"(?:\((?P<a>[A-J])\)|(?P<b>[A-J])(?:\)|[.:](?= ))) ?(?P<value>(?![*/^=]|[-+] ).+)")
_ANOTHER_LABEL = re.compile(r"\([A-J]\)|\b(?:or|and)\b|[,/] ?[A-J]\b|^[A-J]$")
_SET_BUILDER = re.compile(r"\\\{ ?[a-z](?: ?\\in ?\\mathbb ?\{?R\}?)? ?(?:\\mid|\||:) ?(?P<condition>.+?) ?\\\}")
_EQUALS = r"=|\\approx|\\in(?![a-z])"
_COMPARISON = r"(<|>|\\le(?![a-z])|\\ge(?![a-z]))"
_VARIABLE = re.compile(r"[A-Za-z](?:_\w)?|\\(?!pi|infty)[a-z]+")
_UNIT_OR_VARIABLE = re.compile(r"(?P<value>-?[\d.,]+) (?P<unit>[mgshlLJKNVW](?:\^\{?[23]\}?)?)")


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
