"""Reads reference answers: the final one out of a worked solution, and those written with a decimal comma."""

import itertools
import logging
import re
from dataclasses import replace
from typing import Any

from grpo_cli.columns import structured
from grpo_cli.data.json_rows import WrittenFloat
from grpo_cli.data.text import Label
from grpo_cli.graders.math.spelling import boxes
from grpo_cli.records import Problem

log = logging.getLogger(__name__)
_BETWEEN_PARTS = re.compile(r"(?:[\s$,]|and|or|[a-z] ?=){0,16}")  # boxes that are one answer together
_THOUSANDS = re.compile(r"-?\d{1,3}(,\d{3})+")
_WITH_COMMA = re.compile(r"-?(?:[1-9]\d{0,2}(?:[. \xa0\u202f]\d{3})+|\d+)(?:,\d+)? ?%?")
_NEITHER_LIST_NOR_THOUSANDS = re.compile(r"-?(?:0,\d{2,}|\d+,0\d?|\d{1,3}(?:\.\d{3})+,\d+) ?%?")
_NOT_THOUSANDS = re.compile(r"-?(?:0,\d+|[\d.]+,(?:\d{1,2}|\d{4,})) ?%?")
_MAY_BE_THOUSANDS = re.compile(r"-?\d{1,3},\d{3}")
_WRITTEN_WITH_POINTS = re.compile(
    r"-?\d*\.\d{1,2} ?%?|.*(?:[\\=^(]|,.*,).*"
)  # a decimal point, a formula or a longer list
_WITH_POINT = re.compile(r"-?\d*\.\d+ ?%?")


def final_gold(value: Any) -> Any:
    """The final answer as text, out of a worked solution where the cell holds one."""
    if isinstance(value, list | dict):
        return value
    if isinstance(value, Label):
        return value.name
    if value is None or value != value:
        return None
    text = (value.text if isinstance(value, WrittenFloat) else str(value)).strip()
    if isinstance(structured(text, "[" if text[:1] == "[" else "{"), list | dict):
        return text  # such as test cases, for a user's reward
    if "####" in text and "\n" not in (marked := text.rpartition("####")[2].strip()):
        return (marked.replace(",", "") if _THOUSANDS.fullmatch(marked) else marked) or None
    if "box" in text and (found := list(boxes(text))) and found[-1][2] is not None:
        parts = [found[-1][2].strip()]
        for (_, end, content), (start, _, _) in reversed(list(itertools.pairwise(found))):
            if not _BETWEEN_PARTS.fullmatch(text, end, start):
                break
            parts.insert(0, str(content).strip())
        return ", ".join(dict.fromkeys(parts)) or None
    return text or None


def with_decimal_points(
    problems: list[Problem], decimal_comma: bool | None, has_semicolons: bool
) -> tuple[list[Problem], str | None]:
    """The problems with their answers in the usual spelling, and any doubt. Only clear evidence rewrites them."""
    written = [each for each in problems if isinstance(each.answer, str) and not each.answer.isdigit()]

    def first_like(pattern: re.Pattern[str]) -> Problem | None:
        return next((each for each in written if pattern.fullmatch(each.answer)), None)

    if decimal_comma is None:
        proof = first_like(_NEITHER_LIST_NOR_THOUSANDS) if has_semicolons else None
        if proof and not any(_WITH_POINT.fullmatch(p.answer) and not _WITH_COMMA.fullmatch(p.answer) for p in written):
            decimal_comma = True
            log.warning(
                "%s: %s has a decimal comma, so in all answers a comma is decimal and a point marks thousands. "
                "data.decimal_comma=false keeps them as they are.",
                proof.place,
                proof.answer,
            )
        elif doubt := first_like(_NOT_THOUSANDS) or (first_like(_MAY_BE_THOUSANDS) if has_semicolons else None):
            message = (
                f"The comma in the answer {doubt.answer} (row {doubt.row}) may separate a list, or thousands. "
                "If it is a decimal comma, set data.decimal_comma=true. If not, set it to false."
            )
            # Semicolons are how spreadsheets save where commas are decimal.
            if has_semicolons or not first_like(_WRITTEN_WITH_POINTS):
                return problems, message
    return [_with_point(each) for each in problems] if decimal_comma else problems, None


def _with_point(problem: Problem) -> Problem:
    if not isinstance(problem.answer, str) or not _WITH_COMMA.fullmatch(problem.answer):
        return problem
    return replace(problem, answer=re.sub(r"[. \xa0\u202f]", "", problem.answer).replace(",", "."))
