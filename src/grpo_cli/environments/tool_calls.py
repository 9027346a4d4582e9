"""Finds the tool calls in a model's message, in the form that its chat template writes them in.

A call inside the model's reasoning is only a thought, and is skipped. One that cannot be read is kept with the reason,
so that the model is told, and does not find its episode ended in silence.
"""

import ast
import contextlib
import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from grpo_cli.reasoning import CLOSING, OPENING, THOUGHT, without_reasoning

Schemas = Mapping[str, dict[str, Any]]  # each tool's JSON schema, by its name
_WORD = re.compile(r"\s*([\w-]+(?:[./][\w-]+)*)")  # a tool's name, or an argument's
_PYTHONS_STRING = r"""(?:'{3}.*?'{3}|"{3}.*?"{3}|'(?:\\.|[^\\'])*'|"(?:\\.|[^\\"])*")"""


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
    id: str = field(
        default="", compare=False
    )  # in families where the model names its call, and the result repeats that

    def as_stored(self) -> dict[str, Any]:
        """The call as transformers and TRL put it into a message."""
        return {"type": "function", "function": {"name": self.name, "arguments": self.arguments}}


@dataclass(frozen=True)
class Glue:
    """Fixed text between the parts of a call: as the template writes it, and a pattern that forgives the spacing."""

    text: str
    pattern: str

    def match(self, text: str, start: int) -> re.Match[str] | None:
        return re.compile(r"\s*" + self.pattern).match(text, start)

    def require(self, text: str, start: int) -> re.Match[str]:
        if not (found := self.match(text, start)):
            raise ValueError(f"{' '.join(self.text.split())} is missing")
        return found


@dataclass(frozen=True)
class Dialect:
    """Calls as `head CALL joint CALL tail`, where each is a JSON object with the tool's name and its arguments.

    That is Hermes' form, which Qwen 2.5 and 3 write, and Mistral Nemo's and Cohere's. The subclasses read other calls.
    """

    opening: str  # a pattern for the start of the head, by which a call is known even if the rest is wrong
    head: Glue
    joint: Glue | None  # None where a template writes only one call
    tail: Glue
    keys: tuple[str, str] = ("name", "arguments")

    def parse(self, text: str, schemas: Schemas) -> tuple[str, list[ToolCall]]:
        """The message without its readable calls, and all its calls in order."""
        marks, calls = re.compile(f"{OPENING.pattern}|{CLOSING.pattern}|{self.opening}"), list[ToolCall]()
        rest, place = "", 0
        while mark := marks.search(text, place):
            end = mark.end()
            if thought := THOUGHT.match(text, mark.start()):
                end = thought.end()
            elif CLOSING.fullmatch(mark[0]):  # all so far was reasoning, which nothing had opened
                calls, rest, place = [], "", 0
            else:
                found, after = self._series_at(text, mark.start(), schemas)
                calls += found
                if after:
                    rest, place = rest + text[place : mark.start()], after
                    continue
            rest, place = rest + text[place:end], end
        return (rest + text[place:]).strip(), calls

    def _series_at(self, text: str, start: int, schemas: Schemas) -> tuple[list[ToolCall], int | None]:
        """The calls from a head to a tail, and where the readable ones end."""
        calls, end = list[ToolCall](), None
        try:
            glue: re.Match[str] | None = self.head.require(text, start)
            while glue:
                call, after, (joint, tail) = self._call_at(text, glue, schemas)
                glue, closed = joint.match(text, after) if joint else None, tail.match(text, after)
                end = after if glue and not closed else tail.require(text, after).end()
                calls.append(call)
                # A joint may be mere space, or a tail and a head.
                if closed and glue and (glue.end() <= end or self.head.match(text, end)):
                    break
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError, OverflowError) as error:
            calls.append(ToolCall(fault=f"The tool call cannot be read: {error}"))
        return calls, end

    def _call_at(self, text: str, glue: re.Match[str], schemas: Schemas) -> tuple[ToolCall, int, "Ends"]:
        """The call after this glue, where it ends, and what may follow. A value in JSON may hold any tag."""
        body, end = _json_at(text, glue.end())
        return self._from_json(body), end, (self.joint, self.tail)

    def _from_json(self, body: Any) -> ToolCall:
        name, key = self.keys
        if not isinstance(body, dict) or not isinstance(body.get(name), str):
            raise ValueError(f'it must be {{"{name}": ..., "{key}": {{...}}}}')
        arguments: Any = next((body[each] for each in (key, "arguments", "parameters", "args") if each in body), {})
        return ToolCall(body[name], _as_object(arguments), id=str(body.get("id", "")))


Ends = tuple[Glue | None, Glue]  # a joint and a tail


class BareDialect(Dialect):
    """Llama 3's form, which has no head: a message that starts with {"name": ..., "parameters": ...}."""

    def parse(self, text: str, schemas: Schemas) -> tuple[str, list[ToolCall]]:
        said = without_reasoning(text)
        rest, calls, place = "", list[ToolCall](), 0
        starts = re.compile(r"""[\s;,]*(?:<\|python_tag\|>\s*)?(?:\[\s*)?(?=\{\s*"(?:name|type|parameters)")""")
        while start := starts.search(said, place) if calls else starts.match(said):
            try:
                body, end = _json_at(said, start.end())
                if not (calls or self._is_call(body, schemas)):
                    break
                calls.append(self._from_json(body.get("function", body)))
            except (ValueError, RecursionError) as error:
                if any(f'"{word}"' in said[start.end() :] for word in (self.keys[1], *schemas)):
                    calls.append(ToolCall(fault=f"The tool call cannot be read: {error}"))
                break
            rest, place = rest + said[place : start.start()], end
        return (text.removesuffix(said) + rest + said[place:].removeprefix("]") if place else text).strip(), calls

    def _is_call(self, body: dict[str, Any], schemas: Schemas) -> bool:
        """An answer may be JSON too."""
        has_arguments = "name" in body and bool(body.keys() & {self.keys[1], "arguments"})
        return (
            has_arguments or str(body.get("name")) in schemas or (body.get("type") == "function" and "function" in body)
        )


@dataclass(frozen=True, kw_only=True)
class NamedDialect(Dialect):
    """The tool's name, and then its arguments as one value, as Mistral's [TOOL_CALLS]add[ARGS]{"a": 1} has them."""

    middle: Glue

    def _call_at(self, text: str, glue: re.Match[str], schemas: Schemas) -> tuple[ToolCall, int, Ends]:
        name, end = _word_at(text, glue.end())
        middle = self.middle.require(text, end)
        arguments, end = self._arguments_at(text, middle.end())
        own_id = (glue.groupdict() | middle.groupdict()).get("id") or ""
        return ToolCall(name, _as_object(arguments), id=own_id), end, (self.joint, self.tail)

    def _arguments_at(self, text: str, start: int) -> tuple[Any, int]:
        return _json_at(text, start)


class PythonDialect(NamedDialect):
    """LFM's form: add(a=1). Nothing but literals is evaluated."""

    def _arguments_at(self, text: str, start: int) -> tuple[Any, int]:
        end = _end_of_brackets(text, start, _PYTHONS_STRING)
        source = re.sub(_PYTHONS_STRING, lambda found: found[0].replace("\n", r"\n"), text[start:end], flags=re.DOTALL)
        call = ast.parse(f"tool{source.strip()}", mode="eval").body
        if not isinstance(call, ast.Call) or call.args or not all(each.arg for each in call.keywords):
            raise ValueError("each argument must have its name")
        return _JSON.decode(json.dumps({each.arg: _literal(each.value) for each in call.keywords})), end


@dataclass(frozen=True, kw_only=True)
class QuotedDialect(NamedDialect):
    """Gemma 4's form, which is JSON with bare keys and with a token for the quotation mark: add{a:<|"|>one<|"|>}."""

    quote: str

    def _arguments_at(self, text: str, start: int) -> tuple[Any, int]:
        quote = re.escape(self.quote)
        end = _end_of_brackets(text, start, f"{quote}.*?{quote}")
        strings = re.compile(rf'{quote}(.*?){quote}|("(?:\\.|[^\\"])*")|(?<![\w.-])([\w.-]+)(?=\s*:)', re.DOTALL)
        as_json = strings.sub(lambda found: found[2] or json.dumps(found[3] or found[1]), text[start:end])
        return _JSON.decode(as_json), end


@dataclass(frozen=True, kw_only=True)
class TaggedDialect(Dialect):
    """Each argument between tags of its own: NAME middle KEY equals VALUE comma KEY equals VALUE.

    Qwen 3.5 writes <function=add><parameter=a>1</parameter></function>, and GLM add<arg_key>a</arg_key><arg_value>1...
    """

    middle: Glue
    equals: Glue
    comma: Glue
    without_arguments: Ends

    def _call_at(self, text: str, glue: re.Match[str], schemas: Schemas) -> tuple[ToolCall, int, Ends]:
        name, end = _word_at(text, glue.end())
        declared = schemas.get(name, {}).get("function", {}).get("parameters", {}).get("properties", {})
        arguments, more = dict[str, Any](), self.middle.match(text, end)
        ends = re.compile("|".join(each.pattern for each in (self.comma, self.joint, self.tail) if each))
        while more:
            key, end = _word_at(text, more.end())
            start = self.equals.require(text, end).end()
            end = after.start() if (after := ends.search(text, start)) else len(text)
            arguments[key], more = _typed(text[start:end], declared.get(key, {})), self.comma.match(text, end)
        return ToolCall(name, arguments), end, (self.joint, self.tail) if arguments else self.without_arguments


def _json_at(text: str, start: int) -> tuple[Any, int]:
    return _JSON.raw_decode(text, len(text) - len(text[start:].lstrip()))


def _word_at(text: str, start: int) -> tuple[str, int]:
    if not (word := _WORD.match(text, start)):
        raise ValueError("a name is missing")
    return word[1], word.end()


def _as_object(arguments: Any) -> dict[str, Any]:
    if not isinstance(arguments, dict):
        raise ValueError("its arguments must be an object")
    return arguments


def _end_of_brackets(text: str, start: int, string: str) -> int:
    """Where the first bracket from here is closed. Those inside a `string` do not count."""
    depth = 0
    for found in re.compile(rf"{string}|([(\[{{])|([)\]}}])", re.DOTALL).finditer(text, start):
        if (depth := depth + bool(found[1]) - bool(found[2])) <= 0:
            return found.end()
    raise ValueError("its arguments do not end")


def _literal(node: ast.expr) -> Any:
    """A value written as in Python, or as in JSON."""
    with contextlib.suppress(ValueError):
        return ast.literal_eval(node)
    try:
        return _JSON.decode(ast.unparse(node).replace("'", '"'))
    except ValueError:
        raise ValueError("each argument must be a plain value") from None


def _typed(text: str, schema: dict[str, Any]) -> Any:
    """An argument that was written without quotes, in the type that its tool declares."""
    kinds = [each.get("type", "") for each in (schema, *schema.get("anyOf", ()))]
    if schema and "string" not in str(kinds):
        with contextlib.suppress(ValueError):
            return _JSON.decode(text)
        with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError, OverflowError):
            return _JSON.decode(json.dumps(ast.literal_eval(text.strip())))
    return text
