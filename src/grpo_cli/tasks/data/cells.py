"""Reads a row's cells as a prompt and a final answer."""

import itertools
import re
from typing import Any

from grpo_cli.config.schema import Data
from grpo_cli.errors import UsageError
from grpo_cli.records import Messages, Problem
from grpo_cli.rewards.math.latex import boxes
from grpo_cli.tasks.data.columns import Columns, structured, value_at
from grpo_cli.tasks.data.json_rows import WrittenFloat

_BETWEEN_PARTS = re.compile(r"(?:[\s$,]|and|or|[a-z] ?=){0,16}")  # boxes that are one answer together
_THOUSANDS = re.compile(r"-?\d{1,3}(,\d{3})+")


def parse_cells(problem: Problem, columns: Columns, settings: Data) -> None:
    """Sets the problem's prompt and answer from its columns."""
    prompt = value_at(problem.columns, columns.prompt)
    answer = value_at(problem.columns, columns.answer) if columns.answer else None
    if isinstance(prompt, str) and prompt.startswith("[") and "role" in prompt:
        prompt = structured(prompt, "[")
    if isinstance(prompt, list | dict):
        problem.prompt = _messages(prompt, problem.place)
        if problem.prompt and problem.prompt[-1]["role"] == "assistant":
            if settings.last_assistant is None:
                raise UsageError(
                    f"{problem.place} ends with an assistant turn. Say what it is with data.last_assistant:\n"
                    "prefill (the model continues it), answer (it is the reference answer) or drop."
                )
            if settings.last_assistant != "prefill":
                reference = problem.prompt.pop()["content"]
                answer = reference if settings.last_assistant == "answer" else answer
    elif prompt is not None and str(prompt).strip():
        # Where the model continues the text itself, its last space matters.
        problem.prompt = str(prompt).strip() if settings.chat_template else str(prompt)
        if columns.context and (context := value_at(problem.columns, columns.context)):
            problem.prompt += f"\n\n{context}"
    problem.answer = answer if settings.raw_answer else final_gold(answer)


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
