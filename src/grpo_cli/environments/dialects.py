"""Works out a family's dialect from sample calls that its chat template has written.

Whatever stands between the samples' names and values is the dialect's glue, so no family's tags are listed here.
"""

import json
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from grpo_cli.environments.tool_calls import (
    BareDialect,
    Dialect,
    Glue,
    NamedDialect,
    PythonDialect,
    QuotedDialect,
    TaggedDialect,
    ToolCall,
)

NAME, LAST_VALUE = "grpo_tool", "grpo-value-b"
_A, _B, _FIRST_VALUE = "grpo_a", "grpo_b", "grpo-value-a"
SAMPLE, WITHOUT_ARGUMENTS = ToolCall(NAME, {_A: _FIRST_VALUE, _B: LAST_VALUE}), ToolCall(NAME)
# What differs from call to call: its id, its number, and the type of a value.
_VARYING = {r"call\d{5}": r"(?P<id>[\w-]*)", r"\d+": r"\d+", "string|true": r"\w+", NAME: r"[\w./-]+"}

Write = Callable[[list[ToolCall]], str]  # gives these calls as the model writes them, or nothing if it cannot


def dialect_of(write: Write, mark: str, in_any_reply: str, header_end: str | None) -> Dialect | None:
    """`mark` is a pattern for the family's tags. Those that are `in_any_reply` do not tell that a call follows."""
    one, two, glue = write([SAMPLE]), write([SAMPLE, SAMPLE]), partial(_glue, header_end=header_end)
    if not (split := _split(one)):
        return None
    kind, before, middle, body, after = split
    tags = (each for each in re.finditer(rf"{mark}(?:\w+{mark})?", before) if each[0] not in in_any_reply)
    first = next(tags, None)
    head = before[first.start() :] if first else before.strip()
    opening = _glue(first[0] if first else head).pattern
    if header_end and head and not first:  # any recipient in a header, such as gpt-oss's built-in to=python
        opening = rf"{re.escape(head.partition('=')[0])}=(?=[^\n]*?{re.escape(header_end)})" if "=" in head else opening
    if kind is Dialect:
        keys = [
            next(key for key, value in json.loads(body).items() if value == each) for each in (NAME, SAMPLE.arguments)
        ]
        parts = re.split(r"\{[^{}]*\{[^{}]*\}[^{}]*\}", two)  # each may have an id of its own
        joint = glue(parts[1]) if len(parts) == 3 else None
        return (Dialect if head else BareDialect)(opening, glue(head), joint, glue(after), (keys[0], keys[1]))
    joint = glue(two.split(body)[1].rpartition(NAME)[0]) if two.count(body) == 2 else None
    if kind is not TaggedDialect:
        quote = {"quote": body.partition(f"{_A}:")[2].partition(_FIRST_VALUE)[0]} if kind is QuotedDialect else {}
        return kind(opening, glue(head), joint, glue(after), middle=glue(middle), **quote)
    equals, comma = (
        body.partition(start)[2].partition(end)[0] for start, end in ((_A, _FIRST_VALUE), (_FIRST_VALUE, _B))
    )
    alone, twice = (write([WITHOUT_ARGUMENTS] * count)[len(before + NAME) :] for count in (1, 2))
    return TaggedDialect(
        opening,
        glue(head),
        joint,
        glue(after),
        middle=glue(middle),
        equals=glue(equals),
        comma=glue(comma),
        without_arguments=(joint and glue(twice.rpartition(NAME)[0]), glue(alone)),
    )


def _split(text: str) -> tuple[Any, str, str, str, str] | None:
    """The kind of dialect, and the text before the call, between its name and its body, of that body, and after it."""
    for start in reversed([found.start() for found in re.finditer(r"\{", text)]):
        try:
            value, end = json.JSONDecoder().raw_decode(text, start)
        except ValueError:
            continue
        if NAME in value.values() and SAMPLE.arguments in value.values():
            return Dialect, text[:start], "", text[start:end], text[end:]
    for kind, body in (
        (NamedDialect, rf'\{{\s*"{_A}":.*{LAST_VALUE}"\s*\}}'),
        (PythonDialect, rf"\({_A}=.*{LAST_VALUE}['\"]\)"),
        (QuotedDialect, rf"\{{{_A}:.*{LAST_VALUE}[^{{}}]*\}}"),
        (TaggedDialect, f"{_A}.*{LAST_VALUE}"),
    ):
        if found := re.fullmatch(f"(.*){NAME}(.*?)({body})(.*)", text, re.DOTALL):
            return kind, found[1], found[2], found[3], found[4]
    return None


def _glue(text: str, header_end: str | None = None) -> Glue:
    """Only the space at its ends is matched to the letter, since it may border on a value."""
    if header_end and text.endswith(header_end) and " " in text:  # models vary a header's words
        return Glue(text, rf"[^\n{{]*?{re.escape(header_end)}")
    if own_id := re.fullmatch(r"(\[\w+\]call\d{5})(\[.+)", text):  # which Mistral's models may leave out
        return Glue(own_id[2], f"(?:{_glue(own_id[1]).pattern})?{_glue(own_id[2]).pattern}")
    parts = [
        next((pattern for sample, pattern in _VARYING.items() if re.fullmatch(sample, part)), re.escape(part))
        for part in re.findall(r"\w+|\S", text)
    ]
    before, after = (re.escape(space) for space in (text.removesuffix(text.lstrip()), text.removeprefix(text.rstrip())))
    return Glue(text, f"(?:{before})?" + r"\s*".join(parts) + f"(?:{after})?")


HERMES = Dialect("<tool_call>", _glue("<tool_call>"), None, _glue("</tool_call>"))
