"""Reads a row's cells as a prompt and a final answer."""

import itertools
import re
from typing import Any

from grpo_cli.columns import structured, value_at
from grpo_cli.config.schema import Data
from grpo_cli.errors import UsageError
from grpo_cli.records import Messages
from grpo_cli.rewards.math.latex import boxes
from grpo_cli.tasks.data.columns import Columns
from grpo_cli.tasks.data.json_rows import WrittenFloat

_BETWEEN_PARTS = re.compile(r"(?:[\s$,]|and|or|[a-z] ?=){0,16}")  # boxes that are one answer together
_THOUSANDS = re.compile(r"-?\d{1,3}(,\d{3})+")


def parse_cells(row: dict[str, Any], columns: Columns, settings: Data, place: str) -> tuple[str | Messages, Any]:
    """The row's prompt, which is empty if it has none, and its answer."""
    cell = value_at(row, columns.prompt)
    answer = value_at(row, columns.answer) if columns.answer else None
    prompt: str | Messages = ""
    if isinstance(cell, str) and cell.startswith("[") and "role" in cell:
        cell = structured(cell, "[")
    if isinstance(cell, list | dict):
        prompt = _messages(cell, place)
        if prompt and prompt[-1]["role"] == "assistant":
            if settings.last_assistant is None:
                raise UsageError(
                    f"{place} ends with an assistant turn. Say what it is with data.last_assistant:\n"
                    "prefill (the model continues it), answer (it is the reference answer) or drop."
                )
            if settings.last_assistant != "prefill":
                reference = prompt.pop()["content"]
                answer = reference if settings.last_assistant == "answer" else answer
    elif cell is not None and str(cell).strip():
        # Where the model continues the text itself, its last space matters.
        prompt = str(cell).strip() if settings.chat_template else str(cell)
        if columns.context and (context := value_at(row, columns.context)):
            prompt += f"\n\n{context}"
    return prompt, answer if settings.raw_answer else final_gold(answer)


def _messages(value: Any, place: str) -> Messages:
    turns = []
    for turn in value if isinstance(value, list) else [None]:
        role, content = (turn.get("role"), turn.get("content")) if isinstance(turn, dict) else (None, None)
        if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
            content = "".join(part["text"] for part in content)
        if not isinstance(content, str) or not isinstance(role, str):
            raise UsageError(f'{place}: a prompt is text, or a list of {{"role": ..., "content": text}} turns.')
        turns.append({"role": role, "content": content})
    return turns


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
