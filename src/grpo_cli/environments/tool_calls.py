"""Finds the tool calls in a model's message, in each of the forms that models are trained to write them.

A call inside the model's reasoning is only a thought, and is skipped. One that cannot be read is kept with the reason,
so that the model is told, and does not find its episode ended in silence.
"""

import contextlib
import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

Schemas = Mapping[str, dict[str, Any]]  # each tool's JSON schema, by its name
_SPACE = re.compile(r"\s*")
_THOUGHT = re.compile(r"<think>.*?(?:</think>|\Z)", re.DOTALL)
_CLOSING = "</tool_call>"


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is no number that JSON can hold")
    return number


# Not strict, since small models put real line breaks into strings.
_JSON = json.JSONDecoder(strict=False, parse_float=_finite, parse_constant=_finite)


@dataclass(frozen=True)
class ToolCall:
    name: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    fault: str | None = None  # why it cannot be read

    def as_stored(self) -> dict[str, Any]:
        """The call as transformers and TRL put it into a message."""
        return {"type": "function", "function": {"name": self.name, "arguments": self.arguments}}


def without_reasoning(text: str) -> str:
    """What the model says, as against what it thinks."""
    said = _THOUGHT.sub("", text).rpartition("</think>")[2]
    return said if said == text else said.lstrip()


class Dialect:
    """Hermes' form, which Qwen 2.5 and 3 and SmolLM3 write: <tool_call>{"name": ..., "arguments": ...}</tool_call>."""

    opening = "<tool_call>"  # a regular expression

    def parse(self, text: str, schemas: Schemas) -> tuple[str, list[ToolCall]]:
        """The message without its readable calls, and all its calls in order."""
        marks, calls = re.compile(f"<think>|</think>|{self.opening}"), list[ToolCall]()
        rest, place = "", 0
        while mark := marks.search(text, place):
            end = mark.end()
            if thought := _THOUGHT.match(text, mark.start()):
                end = thought.end()
            elif mark[0] == "</think>":  # all so far was reasoning, which nothing had opened
                calls, rest, place = [], "", 0
            else:
                try:
                    call, end = self._call_at(text, end, schemas)
                except (ValueError, RecursionError) as error:
                    calls.append(ToolCall(fault=f"The tool call cannot be read: {error}"))
                else:
                    calls.append(call)
                    rest, place = rest + text[place : mark.start()], end
                    continue
            rest, place = rest + text[place:end], end
        return (rest + text[place:]).strip(), calls

    def _call_at(self, text: str, start: int, schemas: Schemas) -> tuple[ToolCall, int]:
        """The call that starts here, and where it ends. JSON ends itself, so an argument may hold the closing tag."""
        body, end = _JSON.raw_decode(text, _after_space(text, start))
        return _from_json(body, "arguments"), _after(text, end, _CLOSING)


class XmlDialect(Dialect):
    """Qwen 3.5's form: <tool_call><function=NAME><parameter=NAME>VALUE</parameter></function></tool_call>."""

    _FUNCTION = re.compile(r"\s*<function=([^>\n]+)>")
    _PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>(?=\s*<(?:parameter=|/function>))", re.S)

    def _call_at(self, text: str, start: int, schemas: Schemas) -> tuple[ToolCall, int]:
        if not (function := self._FUNCTION.match(text, start)):
            raise ValueError("it must start with <function=NAME>")
        declared = schemas.get(function[1], {}).get("function", {}).get("parameters", {}).get("properties", {})
        arguments, end = {}, function.end()
        while parameter := self._PARAMETER.match(text, end):
            name, end = parameter[1], parameter.end()
            arguments[name] = _typed(parameter[2], declared.get(name, {}))
        return ToolCall(function[1], arguments), _after(text, _after(text, end, "</function>"), _CLOSING)


class LlamaDialect(Dialect):
    """Llama 3's form: a message, or its part after the reasoning, that is {"name": ..., "parameters": ...}."""

    opening = r"""\s*(?:<\|python_tag\|>)?(?=\{\s*"(?:name|type)")"""

    def parse(self, text: str, schemas: Schemas) -> tuple[str, list[ToolCall]]:
        said = without_reasoning(text)
        if not (opening := re.match(self.opening, said)):
            return text.strip(), []
        try:
            body, end = _JSON.raw_decode(said, opening.end())
            call = _from_json(body, "parameters")
        except (ValueError, RecursionError) as error:
            return text.strip(), [ToolCall(fault=f"The tool call cannot be read: {error}")]
        return (text.removesuffix(said) + said[end:]).strip(), [call]


DIALECTS = Dialect(), XmlDialect(), LlamaDialect()


def _from_json(body: Any, arguments_key: str) -> ToolCall:
    if not isinstance(body, dict) or not isinstance(body.get("name"), str):
        raise ValueError(f'it must be {{"name": ..., "{arguments_key}": {{...}}}}')
    arguments = body.get("arguments", body.get("parameters", {}))
    if not isinstance(arguments, dict):
        raise ValueError(f"its {arguments_key} must be an object")
    return ToolCall(body["name"], arguments)


def _typed(text: str, schema: dict[str, Any]) -> Any:
    """An argument that was written without quotes, in the type that its tool declares."""
    kinds = [each.get("type", "") for each in (schema, *schema.get("anyOf", ()))]
    if schema and "string" not in str(kinds):
        with contextlib.suppress(ValueError):
            return _JSON.decode({"True": "true", "False": "false", "None": "null"}.get(text.strip(), text))
    return text


def _after_space(text: str, start: int) -> int:
    space = _SPACE.match(text, start)
    return space.end() if space else start


def _after(text: str, start: int, tag: str) -> int:
    if not text.startswith(tag, start := _after_space(text, start)):
        raise ValueError(f"{tag} is missing")
    return start + len(tag)
