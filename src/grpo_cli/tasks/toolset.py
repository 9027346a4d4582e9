"""How a model is shown its tools: by its chat template if that knows tools, and else in our own words."""

import itertools
import json
import re
from dataclasses import dataclass, field
from typing import Any, Self

from grpo_cli.columns import structured
from grpo_cli.environments.tool_calls import DIALECTS, Dialect, ToolCall
from grpo_cli.model.tokens import rendered
from grpo_cli.records import Messages, text_of

_CALL = ToolCall("grpo_tool", {"grpo_argument": "grpo-value"})
_PARAMETERS = {"type": "object", "properties": {"grpo_argument": {"type": "string", "description": "?"}}}
_SCHEMA = {"type": "function", "function": {"name": _CALL.name, "description": "?", "parameters": _PARAMETERS}}
_QUESTION = {"role": "user", "content": "?"}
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
    dialect: Dialect = DIALECTS[0]
    is_native: bool = False  # whether the template shows tools, calls and results
    has_system_turn: bool = True

    @classmethod
    def of(cls, tokenizer: Any, schemas: list[dict[str, Any]], uses_template: bool) -> Self:
        """Has the template write a call, and takes the dialect that reads it back."""
        if not (schemas and uses_template and tokenizer.chat_template):
            return cls(schemas)
        message = {"role": "assistant", "content": "", "tool_calls": [_CALL.as_stored()]}
        prompt, called = (rendered(tokenizer, [_QUESTION, *own], not own, tools=[_SCHEMA]) for own in ([], [message]))
        reply = {"role": "assistant", "content": "?"}
        result = {"role": "tool", "name": _CALL.name, "content": _RESULT}
        if _CALL.name in prompt and _RESULT in rendered(tokenizer, [_QUESTION, reply, result], True, tools=[_SCHEMA]):
            # A prompt may end by opening the model's reasoning, which a finished turn shows closed, or not at all.
            written = called.removeprefix(re.sub(r"<think>\s*(</think>\s*)?\Z", "", prompt))
            for dialect in DIALECTS:
                if dialect.parse(written, {})[1] == [_CALL]:
                    return cls(schemas, dialect, is_native=True)
        system = {"role": "system", "content": _SYSTEM}
        return cls(schemas, has_system_turn=_SYSTEM in rendered(tokenizer, [system, _QUESTION], True))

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
    for call in (each.get("function", each) for each in turn["tool_calls"]):
        body = {"name": call.get("name"), "arguments": structured(call.get("arguments", {}), "{")}
        parts.append(f"<tool_call>\n{json.dumps(body, ensure_ascii=False)}\n</tool_call>")
    return {"role": turn["role"], "content": "\n".join(filter(None, parts))}
