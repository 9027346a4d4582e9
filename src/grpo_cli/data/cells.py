"""Reads a row's cells as a problem: its prompt, all else that the chat template gets, and its answer."""

import json
import re
from dataclasses import dataclass
from typing import Any

from grpo_cli.columns import Keys, structured, value_at
from grpo_cli.data import options
from grpo_cli.data.answers import final_gold
from grpo_cli.data.columns import Columns, fill
from grpo_cli.data.json_rows import WrittenFloat
from grpo_cli.data.settings import DataSettings
from grpo_cli.data.text import Label, SheetRow, TableRow
from grpo_cli.errors import UsageError
from grpo_cli.messages import shorten
from grpo_cli.reasoning import after_reasoning
from grpo_cli.records import Messages, Problem, TaskName, text_of

_STARTS_WITH_A_MARKER = re.compile(r"<[^<>\s]+>|\[INST\]")
TEXT_ONLY = "Only text is trained on, in a multimodal model too. Keep the rows that can be solved from their text."
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}
_OTHER_ROLES = {"function": "tool", "tool_response": "tool", "function_response": "tool"}
_PARTS = {"text": "{}", "reasoning": "<think>{}</think>", "tool_call": ""}  # LLaMA-Factory's, each with a `value`
_CALLING_ROLES = "function_call", "tool_call"


@dataclass(frozen=True)
class RowReader:
    """Turns the rows of one file into problems."""

    file: str
    columns: Columns
    settings: DataSettings
    task: TaskName = None

    def problem(self, number: int, cells: dict[str, Any], kind: type = dict) -> Problem:
        """The row's problem, whose prompt is empty if it has none. `kind` is the type that the row was read as."""
        columns, place = self.columns, f"{self.file}, row {number}"
        prompt, inserted = (
            self._from_template(cells, place, kind) if columns.fields else self._prompt(cells, place, kind)
        )
        answer = value_at(cells, columns.answer) if columns.answer else None
        if isinstance(prompt, list) and prompt and prompt[-1]["role"] == "assistant":
            if self.settings.last_assistant is None:
                raise UsageError(
                    f"{place} ends with an assistant turn. Say what it is with data.last_assistant:\n"
                    "prefill (the model continues it), answer (it is the reference answer) or drop."
                )
            if self.settings.last_assistant != "prefill":
                last = prompt.pop()
                calls = [call["function"] for call in last.get("tool_calls", ())]
                reference = json.dumps(calls, ensure_ascii=False) if calls else last["content"]
                answer = reference if self.settings.last_assistant == "answer" else answer
        answer = answer if self.settings.raw_answer else final_gold(answer)
        if columns.options and prompt and not columns.fields:
            prompt = _with_options(prompt, columns.options_in(cells))
        if prompt and (history := _parsed(cells, columns.history, "[", kind)):
            prompt = _after_history(history, prompt, place)
        system = _text(value_at(cells, columns.system), kind) if columns.system else ""
        arguments = self._template_arguments(cells, place, kind)
        return Problem(prompt, answer, cells, self.file, number, self.task, system or None, arguments, inserted)

    def _prompt(self, cells: dict[str, Any], place: str, kind: type) -> tuple[str | Messages, tuple[str, ...]]:
        cell = chat_in(value_at(cells, self.columns.prompt))
        if isinstance(cell, list | dict):
            return self._messages(cell, place, kind), ()
        if cell is None or not (text := str(cell)).strip():
            return "", ()
        is_padded = issubclass(kind, SheetRow) and not _STARTS_WITH_A_MARKER.match(text)
        if is_padded and self.settings.chat_template:  # where the model continues the text, its last space matters
            text = text.strip()
        if self.columns.context and (context := value_at(cells, self.columns.context)):
            text += f"\n\n{context}"
        return text, ()

    def _messages(self, cell: Any, place: str, kind: type) -> Messages:
        return read_messages(without_nulls(cell) if kind is TableRow else cell, place)

    def _from_template(self, cells: dict[str, Any], place: str, kind: type) -> tuple[str | Messages, tuple[str, ...]]:
        """The filled template, and what was put into it. A chat stands for its last user turn, and keeps the others."""
        values: dict[str, str] = {}
        turns: Messages = []
        for name, path in self.columns.fields:
            cell = chat_in(value_at(cells, path))
            if path in self.columns.options and len(self.columns.options) == 1:
                values[name] = options.shown(cell)
            elif _is_chat(cell):
                turns = self._messages(cell, place, kind)
                values[name] = text_of(_last_user_turn(turns))
            else:
                values[name] = _text(cell, kind)
        if not "".join(values.values()).strip():
            return "", ()
        text = fill(str(self.settings.prompt_template), values.__getitem__)
        _last_user_turn(turns)["content"] = text
        return turns or text, tuple(values.values())

    def _template_arguments(self, cells: dict[str, Any], place: str, kind: type) -> dict[str, Any] | None:
        arguments: dict[str, Any] = {}
        if (own := _parsed(cells, self.columns.template_arguments, "{", kind)) is not None:
            if not isinstance(own, dict):
                raise UsageError(f'{place}: chat_template_kwargs is a mapping, such as {{"enable_thinking": false}}.')
            arguments |= own
        if tools := _parsed(cells, self.columns.tools, "[", kind):
            if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
                raise UsageError(f"{place}: tools is a list of JSON schemas, one for each tool.")
            arguments["tools"] = tools
        return arguments or None


def _parsed(cells: dict[str, Any], path: Keys | None, opening: str, kind: type) -> Any:
    cell = structured(value_at(cells, path), opening) if path else None
    return None if cell == "" else without_nulls(cell) if kind is TableRow else cell


def _after_history(history: Any, prompt: str | Messages, place: str) -> Messages:
    """Alpaca's and ms-swift's `history` has the earlier turns, as pairs."""
    earlier: list[Any] = []
    for each in history:
        is_pair = isinstance(each, list) and len(each) == 2
        earlier += (
            [{"role": "user", "content": each[0]}, {"role": "assistant", "content": each[1]}] if is_pair else [each]
        )
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    start = int(turns[0]["role"] == "system")
    return [*turns[:start], *read_messages(earlier, f"{place}, history"), *turns[start:]]


def _is_chat(cell: Any) -> bool:
    return isinstance(cell, list) and any(isinstance(t, dict) and ("role" in t or "from" in t) for t in cell[:1])


def _last_user_turn(turns: Messages) -> dict[str, Any]:
    return next((turn for turn in reversed(turns) if turn["role"] == "user"), {})


def _with_options(prompt: str | Messages, cell: Any) -> str | Messages:
    """The prompt with the options after its question, unless that lists them itself."""
    question = prompt if isinstance(prompt, str) else text_of(_last_user_turn(prompt))
    if not (shown := options.shown(cell)) or options.are_shown_in(question, cell):
        return prompt
    if isinstance(prompt, str):
        return f"{question}\n\n{shown}"
    _last_user_turn(prompt)["content"] = f"{question}\n\n{shown}"
    return prompt


def _text(cell: Any, kind: type) -> str:
    """A cell as it should read in a prompt. A list of texts, such as a passage's paragraphs, has one on each line."""
    if isinstance(cell, list) and all(isinstance(each, str) for each in cell):
        return "\n".join(cell)
    if isinstance(cell, list | dict):
        return json.dumps(cell, ensure_ascii=False, default=str)
    if cell is None or cell != cell:
        return ""
    if isinstance(cell, Label):
        return cell.name or ""
    text = cell.text if isinstance(cell, WrittenFloat) else str(cell)
    return text.strip() if issubclass(kind, SheetRow) else text


def chat_in(cell: Any) -> Any:
    """The cell, parsed if it is the text that a conversion to CSV made of a chat."""
    if isinstance(cell, str) and cell.startswith("[") and ("role" in cell or ("from" in cell and "value" in cell)):
        return structured(cell, "[")
    return cell


def read_messages(value: Any, place: str) -> Messages:
    """The turns, each with all of its fields but those that are null."""
    turns: Messages = []
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], list):  # as BFCL has it
        value = value[0]
    for turn in value if isinstance(value, list) else [None]:
        fields = {key: field for key, field in turn.items() if field is not None} if isinstance(turn, dict) else {}
        if "role" not in fields and isinstance(speaker := fields.pop("from", None), str):
            fields |= {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": fields.pop("value", None)}
        content = fields.get("content")
        if isinstance(content, list) and (kind := next(filter(None, map(_medium, content)), None)):
            raise UsageError(f"{place}: the prompt holds {kind} content. {TEXT_ONLY}")
        if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
            content = "".join(part["text"] for part in content)
        if isinstance(content, list) and all(
            value_at(part, ("type",)) in _PARTS and "value" in part for part in content
        ):
            calls = [structured(part["value"], "{") for part in content if part["type"] == "tool_call"]
            content = "".join(_PARTS[part["type"]].format(part["value"]) for part in content)
            fields |= {"tool_calls": calls} if calls else {}
        role = fields.get("role")
        fields = {key: each for key, each in fields.items() if each != "" or key not in ("tool_calls", "function_call")}
        if role in _CALLING_ROLES:
            role, content, fields["tool_calls"] = "assistant", *_written_calls(content)
        elif "function_call" in fields:  # OpenAI's earlier form
            fields["tool_calls"] = [structured(fields.pop("function_call"), "{")]
        has_content = isinstance(content, str) or (content is None and "tool_calls" in fields)
        if not has_content or not isinstance(role, str):
            raise UsageError(f'{place}: a prompt is text, or a list of {{"role": ..., "content": text}} turns.')
        if "tool_calls" in fields:
            fields["tool_calls"] = _read_calls(structured(fields["tool_calls"], "["), place)
        if fields["role"] in _CALLING_ROLES and turns and turns[-1]["role"] == role and not content:
            turns[-1]["tool_calls"] = [*turns[-1].get("tool_calls", ()), *fields["tool_calls"]]  # of one message
        else:
            own = {"role": _OTHER_ROLES.get(role, role), "content": content}
            turns.append(own | fields | own)
    return turns


def _written_calls(content: Any) -> tuple[str, list[Any]]:
    """Any reasoning and the calls in ShareGPT's `function_call` turn."""
    text = content if isinstance(content, str) else json.dumps(content)
    said = after_reasoning(text)
    written = re.findall(r"(?s)<tool_call>(.*?)</tool_call>", said) or [said]
    calls = [structured(structured(each.strip(), "{"), "[") for each in written]
    return text.removesuffix(said), [each for own in calls for each in (own if isinstance(own, list) else [own])]


def _read_calls(calls: Any, place: str) -> list[dict[str, Any]]:
    """Calls as chat templates take them: with `function` around each, and with arguments in JSON text as objects."""
    read = []
    for call in calls if isinstance(calls, list) else [calls]:
        function = call.get("function", call) if isinstance(call, dict) else None
        given: Any = (
            next(filter(None, map(function.get, ("arguments", "parameters", "args"))), {})
            if isinstance(function, dict)
            else None
        )
        arguments = structured(given, "{")
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise UsageError(f'{place}: a call is {{"name": ..., "arguments": {{...}}}}, not {shorten(str(call))}.')
        if function is call:
            call, function = (
                {"type": "function"} | {key: call[key] for key in call if key == "id"},
                {"name": call["name"]},
            )
        read.append(call | {"function": function | {"arguments": arguments}})
    return read


def _medium(part: Any) -> str | None:
    """What a part of a turn's content is, unless it is text."""
    names = [str(part.get("type")), *without_nulls(part)] if isinstance(part, dict) else []
    return next((medium for medium in ("image", "video", "audio") for name in names if medium in name), None)


def without_nulls(value: Any) -> Any:
    """The value without the keys that a table added to it, at any depth."""
    if isinstance(value, dict):
        return {key: without_nulls(each) for key, each in value.items() if each is not None}
    return [without_nulls(each) for each in value] if isinstance(value, list) else value
