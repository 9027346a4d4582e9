"""How a model is shown its tools: by its chat template if that knows tools, and else in our own words."""

import itertools
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

from grpo_cli.environments.dialects import HERMES, LAST_VALUE, NAME, SAMPLE, dialect_of
from grpo_cli.environments.tool_calls import Dialect, ToolCall
from grpo_cli.errors import UsageError
from grpo_cli.model.replies import ASKED, REASONED, REASONING, THINKS
from grpo_cli.model.tokens import call_id, rendered
from grpo_cli.reasoning import after_reasoning
from grpo_cli.records import Messages, text_of
from grpo_cli.tasks.reading import Reader

_VALUES = {"grpo_a": "two\nlines, \u00e9", "grpo_b": "7", "grpo_c": 7, "grpo_d": ["x", True], "grpo_e": {"grpo_f": 0.5}}
_TYPES = zip(_VALUES, ("string", "string", "integer", "array", "object"), strict=True)
_PARAMETERS = {"type": "object", "properties": {name: {"type": kind, "description": "?"} for name, kind in _TYPES}}
_OTHER = "grpo_other"
_SCHEMA = {"type": "function", "function": {"name": NAME, "description": "?", "parameters": _PARAMETERS}}
_SYSTEM, _RESULT = "grpo-system", "grpo-result"
_HOW_TO_CALL = """You can call these tools:
<tools>
{schemas}
</tools>
To call one, write:
<tool_call>
{{"name": NAME, "arguments": {{ARGUMENT: VALUE}}}}
</tool_call>"""
_PRELUDE = r"""{%- if tools %}
{%- set grpo = namespace(turns=[], parts=[]) %}
{%- for turn in messages %}
  {%- if turn.role == 'tool' %}
    {%- set grpo.parts = grpo.parts + ['<tool_response>\n' ~ turn.content ~ '\n</tool_response>'] %}
  {%- else %}
    {%- set grpo.parts = [turn.content] if turn.content else [] %}
    {%- for each in turn.tool_calls or [] %}
      {%- set call = each.function or each %}
      {%- set body = {'name': call.name, 'arguments': call.arguments} | tojson %}
      {%- set grpo.parts = grpo.parts + ['<tool_call>\n' ~ body ~ '\n</tool_call>'] %}
    {%- endfor %}
  {%- endif %}
  {%- if turn.role != 'tool' or loop.last or loop.nextitem.role != 'tool' %}
    {%- set role = 'user' if turn.role == 'tool' else turn.role %}
    {%- set grpo.turns = grpo.turns + [{'role': role, 'content': grpo.parts | join('\n')}] %}
    {%- set grpo.parts = [] %}
  {%- endif %}
{%- endfor %}
{%- for tool in tools %}{%- set grpo.parts = grpo.parts + [(tool.function or tool) | tojson] %}{%- endfor %}
{%- set text, first = BEFORE ~ grpo.parts | join('\n') ~ AFTER, grpo.turns[0] %}
{%- if first.role == 'system' %}
  {%- set messages = [{'role': 'system', 'content': first.content ~ '\n\n' ~ text}] + grpo.turns[1:] %}
{%- elif HAS_SYSTEM %}
  {%- set messages = [{'role': 'system', 'content': text}] + grpo.turns %}
{%- else %}
  {%- set messages = [{'role': first.role, 'content': text ~ '\n\n' ~ first.content}] + grpo.turns[1:] %}
{%- endif %}
{%- set tools = none %}
{%- endif %}
"""


@dataclass(frozen=True)
class Toolset:
    schemas: list[dict[str, Any]] = field(default_factory=list)
    dialect: Dialect = HERMES
    is_native: bool = False  # whether the template shows tools, calls and results
    has_system_turn: bool = True
    after_value: str = ""  # what the template writes from a call's last value to where the model stops

    @classmethod
    def of(cls, reader: Reader, schemas: list[dict[str, Any]], describes: bool = False) -> Self:
        """Has the template write calls, works out their dialect, and refuses one in which we misread a further call."""
        if not (schemas and reader.uses_template):
            return cls(schemas)
        show = partial(rendered, reader.tokenizer, opens_reply=True, tools=[_SCHEMA])
        exchange = show([ASKED, *_with_stand_in([{"role": "tool", "name": NAME, "content": _RESULT}])])
        if describes or NAME not in show([ASKED]) or LAST_VALUE not in exchange or _RESULT not in exchange:
            system = {"role": "system", "content": _SYSTEM}
            return cls(schemas, has_system_turn=_SYSTEM in rendered(reader.tokenizer, [system, ASKED], True))

        def written(calls: list[ToolCall], **reasoning: Any) -> str:
            thinks = THINKS if reasoning else {}
            opened, ids = reader.sampled(_calling(calls) | reasoning, tools=[_SCHEMA], **thinks)
            return opened + reader.written(ids)

        form, call = reader.form, ToolCall(_OTHER, _VALUES)
        in_any_reply = form.opening + form.between + form.ending
        dialect = dialect_of(lambda calls: after_reasoning(written(calls)), form.mark, in_any_reply, form.header_end)
        text = written([call], **REASONED)
        rest, calls = dialect.parse(text, {_OTHER: _SCHEMA}) if dialect else (text, [])
        if not dialect or calls != [call] or REASONING in after_reasoning(rest):
            raise UsageError(
                f"The model's chat template writes a tool call in a form that grpo cannot read: {text!r}.\n"
                "Set data.describe_tools=true, and the model is asked for calls as JSON in <tool_call> tags."
            )
        after_value, *stopped = re.split(reader.stops, exchange.partition(LAST_VALUE)[2].partition(_RESULT)[0])
        if not stopped:
            after_value = reader.decode_all(reader.sampled(_calling([SAMPLE]), tools=[_SCHEMA])[1]).partition(
                LAST_VALUE
            )[2]
        return cls(schemas, dialect, is_native=True, after_value=after_value.rstrip())

    def after_calls(self, render: Callable[[Messages], str], results: Messages) -> str:
        """The template's text from the end of the policy's calls, through their results, to its next turn."""
        turns = _with_stand_in(results, one_call=self.dialect.joint is None)
        last_id = turns[0]["tool_calls"][-1]["id"]
        return (
            render([ASKED, *turns]).partition(LAST_VALUE)[2].removeprefix(self.after_value.replace(call_id(1), last_id))
        )

    def in_prompt(self, turns: Messages, schemas: list[dict[str, Any]]) -> Messages:
        """A prompt's messages with our description of these tools: in the system turn, or else ahead of the first."""
        lines = "\n".join(json.dumps(schema.get("function", schema), ensure_ascii=False) for schema in schemas)
        text, turns = _HOW_TO_CALL.format(schemas=lines), self._with_calls_as_text(turns)
        first, *rest = turns
        if first["role"] == "system":
            return [first | {"content": f"{text_of(first)}\n\n{text}"}, *rest]
        if self.has_system_turn:
            return [{"role": "system", "content": text}, *turns]
        return [first | {"content": f"{text}\n\n{text_of(first)}"}, *rest]

    def _with_calls_as_text(self, turns: Messages) -> Messages:
        """Calls and results that the prompt itself holds, as examples do, in the form that the episode's will have."""
        shown: Messages = []
        for are_results, run in itertools.groupby(turns, lambda turn: turn["role"] == "tool"):
            written = list(map(_with_written_calls, run))
            shown += self.as_shown(written) if are_results else written
        return shown

    def as_shown(self, observation: Messages) -> Messages:
        """Where the template has no turn for tools' results, they come in one turn of the user's."""
        if self.is_native or observation[0]["role"] != "tool":
            return observation
        results = (f"<tool_response>\n{text_of(result)}\n</tool_response>" for result in observation)
        return [{"role": "user", "content": "\n".join(results)}]


def _calling(calls: list[ToolCall]) -> dict[str, Any]:
    stored = [call.as_stored() | {"id": call.id or call_id(number)} for number, call in enumerate(calls, 1)]
    return {"role": "assistant", "content": "", "tool_calls": stored}


def _with_stand_in(results: Messages, one_call: bool = False) -> Messages:
    """The results after a message that has called for them, without which many templates cannot write them."""
    ids = [each.get("tool_call_id", "") for each in results]
    ids = [own if len(own) == len(call_id(1)) else call_id(number) for number, own in enumerate(ids, 1)]
    calls = [ToolCall(each["name"] or "tool", id=own) for each, own in zip(results, ids, strict=True)][
        : 1 if one_call else None
    ]
    calls[-1] = replace(calls[-1], arguments=SAMPLE.arguments)
    return [_calling(calls), *(each | {"tool_call_id": own} for each, own in zip(results, ids, strict=True))]


def template_prelude(has_system_turn: bool) -> str:
    """Jinja that does to `messages` and `tools` what `in_prompt` does, for the template of an exported model."""
    before, _, after = _HOW_TO_CALL.format(schemas="\0").partition("\0")
    return (
        _PRELUDE.replace("BEFORE", repr(before))
        .replace("AFTER", repr(after))
        .replace("HAS_SYSTEM", str(has_system_turn))
    )


def _with_written_calls(turn: dict[str, Any]) -> dict[str, Any]:
    if not turn.get("tool_calls"):
        return turn
    parts = [text_of(turn)]
    for call in (each["function"] for each in turn["tool_calls"]):
        body = {"name": call["name"], "arguments": call["arguments"]}
        parts.append(f"<tool_call>\n{json.dumps(body, ensure_ascii=False)}\n</tool_call>")
    return {"role": turn["role"], "content": "\n".join(filter(None, parts))}
