"""Tells a unit after a value from a part of that value."""

import re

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
    r"|zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|\w+teen|(?:twen|thir|for|fif|six|seven"
    r"|eigh|nine)ty|half|halves|quarter|lakh|crore|plus|minus|negative|times(?= \w)|over|divided|multiplied|doubled"
    r"|halved|factorial|root|sqrt|power|sin|cos|tan|log|ln|exp|mod|pi|choose|and|or|not|no|but|than|least|most|maybe"
    r"|perhaps|is|wrong|incorrect|false)|[eiknxyz]|^(?i:squared|cubed))\b|[万亿千百]"
)
_PART = r"\\text\{[^{}\d]*+\}|\([A-Za-z ./-]{2,}+\)|[A-Za-z]++(?:[.-][A-Za-z]++)*+\.?|[\u4e00-\u9fff]++|\\Omega|\\mu"
_TAIL = re.compile(
    rf"(?:(?<=[\d}})%])|(?<=\\pi))(?P<space> ?)(?P<unit>(?:{_PART})(?: ?(?:{_PART}|/|\\cdot|\^\{{?-?\d\}}?))*+)$"
)
_BARE_FIRST = re.compile(r"[A-Za-z]++(?![.-]\w)")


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
