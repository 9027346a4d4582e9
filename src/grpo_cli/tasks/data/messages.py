"""Reads a cell that holds a chat, in OpenAI's form or ShareGPT's."""

from typing import Any

from grpo_cli.columns import structured
from grpo_cli.errors import UsageError
from grpo_cli.records import Messages

TEXT_ONLY = "Only text is trained on, in a multimodal model too. Keep the rows that can be solved from their text."
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}


def chat_in(cell: Any) -> Any:
    """The cell, parsed if it is the text that a conversion to CSV made of a chat."""
    if isinstance(cell, str) and cell.startswith("[") and ("role" in cell or ("from" in cell and "value" in cell)):
        return structured(cell, "[")
    return cell


def read_messages(value: Any, place: str) -> Messages:
    """The turns, each with all of its fields but those that are null."""
    turns = []
    for turn in value if isinstance(value, list) else [None]:
        fields = {key: field for key, field in turn.items() if field is not None} if isinstance(turn, dict) else {}
        if "role" not in fields and isinstance(speaker := fields.pop("from", None), str):
            fields |= {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": fields.pop("value", None)}
        content = fields.get("content")
        if isinstance(content, list) and (kind := next(filter(None, map(_medium, content)), None)):
            raise UsageError(f"{place}: the prompt holds {kind} content. {TEXT_ONLY}")
        if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
            content = "".join(part["text"] for part in content)
        has_content = isinstance(content, str) or (content is None and "tool_calls" in fields)
        if not has_content or not isinstance(fields.get("role"), str):
            raise UsageError(f'{place}: a prompt is text, or a list of {{"role": ..., "content": text}} turns.')
        if "tool_calls" in fields:
            fields["tool_calls"] = structured(fields["tool_calls"], "[")
        turns.append({"role": fields["role"], "content": content} | fields | {"content": content})
    return turns


def _medium(part: Any) -> str | None:
    """What a part of a turn's content is, unless it is text."""
    names = [str(part.get("type")), *without_nulls(part)] if isinstance(part, dict) else []
    return next((medium for medium in ("image", "video", "audio") for name in names if medium in name), None)


def without_nulls(value: Any) -> Any:
    """The value without the keys that a table added to it, at any depth."""
    if isinstance(value, dict):
        return {key: without_nulls(each) for key, each in value.items() if each is not None}
    return [without_nulls(each) for each in value] if isinstance(value, list) else value
