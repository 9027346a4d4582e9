"""Reads the final answer out of an answer's cell."""

import itertools
import re
from typing import Any

from grpo_cli.columns import structured
from grpo_cli.rewards.math.latex import boxes
from grpo_cli.tasks.data.json_rows import WrittenFloat

_BETWEEN_PARTS = re.compile(r"(?:[\s$,]|and|or|[a-z] ?=){0,16}")  # boxes that are one answer together
_THOUSANDS = re.compile(r"-?\d{1,3}(,\d{3})+")


def final_gold(value: Any) -> Any:
    """The final answer as text, out of a worked solution where the cell holds one."""
    if isinstance(value, list | dict):
        return value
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
