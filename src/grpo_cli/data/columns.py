"""Finds the columns of the prompt, the answer and a problem's other parts, by their usual names or by the user's."""

import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from string import ascii_uppercase
from typing import Any

from grpo_cli.columns import Keys, entries_of, plain_name, structured, value_at
from grpo_cli.data.options import shown
from grpo_cli.data.settings import DataSettings
from grpo_cli.errors import UsageError
from grpo_cli.graders.code.cases import TEST_COLUMNS
from grpo_cli.messages import nearest
from grpo_cli.settings import with_line_breaks

PROMPT_NAMES = ("prompt", "question", "problem", "input", "query", "instruction", "messages", "context_messages")
_LAST_PROMPT_NAMES = ("conversations", "conversation")  # beside a question, a chat is a worked example of it
# In tiers: a later one counts only where no earlier one is found. Beside `answer`, `solution` is a worked one.
ANSWER_NAMES = (
    ("reward_model.ground_truth",),
    ("answer", "ground_truth", "final_answer", "expected_answer", "gold", "label", "target"),
    ("solution",),
    ("output", "response"),
    ("answerkey", "answer_key"),
)
_FIELD = re.compile(r"\{\{|\}\}|\{(\w[\w .-]*)\}")


@dataclass(frozen=True)
class Columns:
    """Where a file's rows hold each part of a problem."""

    prompt: Keys  # with a template, its first field
    answer: Keys | None
    context: Keys | None = None  # Alpaca's `input`, which follows its `instruction`
    fields: tuple[tuple[str, Keys], ...] = ()  # of data.prompt_template, by their names there
    system: Keys | None = None
    options: tuple[Keys, ...] = ()  # one column with all of them, or a column for each
    history: Keys | None = None  # earlier turns, as pairs of a question and its reply
    tools: Keys | None = None
    template_arguments: Keys | None = None
    twins: tuple[tuple[str, Keys, Keys], ...] = ()  # a role, its column, and another that so far has the same cells

    @property
    def paths(self) -> list[Keys]:
        """All that is read."""
        single = self.prompt, self.answer, self.context, self.system, self.history, self.tools, self.template_arguments
        others = *(path for _, path in self.fields), *(twin for _, _, twin in self.twins)
        return [path for path in (*single, *others, *(() if self.fields else self.options)) if path]

    @property
    def are_mmlus(self) -> bool:
        """Whether they have its names, under which an answer counts the options from 0."""
        return (self.options, self.answer) == ((("choices",),), ("answer",))

    @property
    def prompt_name(self) -> str:
        return ", ".join(name for name, _ in self.fields) or ".".join(self.prompt)

    def options_in(self, row: dict[str, Any]) -> Any:
        cells = [value_at(row, path) for path in self.options]
        return cells[0] if len(cells) == 1 else [cell for cell in cells if cell not in (None, "")]


def header_names(settings: DataSettings) -> set[str]:
    """The plain names that show which row of a CSV file is its header."""
    named = [name for name in (settings.prompt_column, settings.answer_column) if name]
    named += field_names(settings.prompt_template or "")
    known = [*PROMPT_NAMES, *(name for tier in ANSWER_NAMES for name in tier), *named]
    return {plain_name(part) for name in known for part in (name, name.split(".")[0])}


def _resolve(row: Any, name: str) -> Keys | None:
    """The keys that a column's name or dotted path stands for in this row, whatever their letter case."""
    row = entries_of(row)
    keys = {plain_name(key): key for key in row}
    if key := (name if name in row else keys.get(plain_name(name))):
        return (key,)
    first, dot, rest = name.partition(".")
    outer = _resolve(row, first) if dot else None
    inner = _resolve(row[outer[0]], rest) if outer else None
    return outer + inner if outer and inner else None


def first_values(rows: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """Each column with its first value, since a row may leave some out."""
    known: dict[str, Any] = {}
    for row in rows:
        known |= {key: value for key, value in row.items() if not known.get(key)}
    return known


def several_columns(file: str, role: str, paths: Sequence[Keys]) -> UsageError:
    names = [".".join(path) for path in paths]
    return UsageError(
        f"{file} has several columns that could be the {role}: {', '.join(names)}.\n"
        f"Choose one, as in data.{role}_column={names[0]}"
    )


class ColumnFinder:
    """Chooses a file's columns from its first rows.

    `lenient` is for the evaluation source, where the names given for the training source may not apply.
    """

    def __init__(self, rows: list[dict[str, Any]], file: str, settings: DataSettings, lenient: bool) -> None:
        self.rows, self.row, self.file, self.settings, self.lenient = rows, first_values(rows), file, settings, lenient
        self.listing = f"Its columns are: {', '.join(self.row)}."

    def choose(self, needs_answer: bool, needs_prompt: bool = True) -> Columns:
        fields = self._template_fields()
        prompts, context = ([fields[0][1]], None) if fields else self._prompts()
        answers = self.answers(taken=[] if fields else prompts)
        prompts = prompts if prompts or needs_prompt else [("prompt",)]  # which no row has
        twins = []
        for role, paths in ("prompt", prompts), ("answer", answers if needs_answer else []):
            if any(value_at(row, path) != value_at(row, paths[0]) for path in paths[1:] for row in self.rows):
                by_variety = sorted(paths, key=lambda path: -len({str(value_at(row, path)) for row in self.rows}))
                raise several_columns(self.file, role, by_variety if role == "prompt" else paths)
            twins += [(role, paths[0], twin) for twin in paths[1:]]
        if not prompts or (needs_answer and self.settings.last_assistant != "answer" and not answers):
            raise self._missing(prompts, answers, needs_answer)
        answer = answers[0] if len(answers) == 1 or (answers and needs_answer) else None
        return self.with_further_parts(Columns(prompts[0], answer, context, fields, twins=tuple(twins)))

    def lacks(self, name: str | None) -> bool:
        return bool(name and not _resolve(self.row, name))

    def answers(self, taken: Sequence[Keys] = ()) -> list[Keys]:
        """The columns that could be the answer."""
        return self._find("answer", self.settings.answer_column, ANSWER_NAMES, taken)

    def _find(
        self, role: str, named: str | None, tiers: tuple[tuple[str, ...], ...], taken: Sequence[Keys | None]
    ) -> list[Keys]:
        if named and (path := _resolve(self.row, named)):
            return [path]
        if named and not self.lenient:
            suggestion = nearest(named, self.row)
            raise UsageError(f"{self.file} has no column {named} (data.{role}_column). {suggestion} {self.listing}")
        found = ([path for name in tier if (path := _resolve(self.row, name)) and path not in taken] for tier in tiers)
        paths = next(filter(None, found), [])
        return [path for path in paths if value_at(self.row, path) not in (None, "")] or paths

    def _prompts(self) -> tuple[list[Keys], Keys | None]:
        taken = [_resolve(self.row, self.settings.answer_column or "")]
        prompts = self._find("prompt", self.settings.prompt_column, (PROMPT_NAMES, _LAST_PROMPT_NAMES), taken)
        context = _resolve(self.row, "input") if prompts and plain_name(prompts[-1][0]) == "instruction" else None
        stems = ((path, _resolve(value_at(self.row, path), "stem")) for path in prompts if path != context)
        return [path + (stem or ()) for path, stem in stems], context  # as in CommonsenseQA's and ARC's own files

    def _template_fields(self) -> tuple[tuple[str, Keys], ...]:
        if (template := self.settings.prompt_template) is None:
            return ()
        fields = []
        for name in field_names(template):
            if command := re.search(rf"\\(?!n\b)[A-Za-z]+\{{{re.escape(name)}\}}", template):
                raise UsageError(
                    f"In data.prompt_template, {command[0]} would put the column {name} into the prompt. "
                    f"For braces that are text, double them: {{{{{name}}}}}."
                )
            if not (path := _resolve(self.row, name)):
                raise UsageError(
                    f"{self.file} has no column {name}, which data.prompt_template names. {nearest(name, self.row)} "
                    f"{self.listing}\nFor braces that are text, double them: {{{{{name}}}}}."
                )
            fields.append((name, path))
        if not fields:
            raise UsageError(f"data.prompt_template names no column. Write one in single braces. {self.listing}")
        return tuple(fields)

    def with_further_parts(self, columns: Columns) -> Columns:
        """Adds the columns that are no question, but that the model must see with it."""

        def first(*names: str, taken: Sequence[Keys] = columns.paths) -> Keys | None:
            return next((path for name in names if (path := _resolve(self.row, name)) and path not in taken), None)

        beside_the_prompt = (".".join((*columns.prompt[:-1], name)) for name in ("options", "choices"))
        together = first(*beside_the_prompt, "options", "choices", taken=[columns.answer] if columns.answer else [])
        options: tuple[Keys, ...] = (together,) if together and shown(value_at(self.row, together)) else ()
        for prefix in ("", "option_", "choice_", "op") if not options else ():
            paths = (_resolve(self.row, prefix + letter) for letter in ascii_uppercase)
            apart = tuple(filter(None, itertools.takewhile(bool, paths)))
            # Columns called a, b and c may just as well hold a sum's operands.
            if len(apart) > 1 and (prefix or str(value_at(self.row, columns.answer or ())) in set(ascii_uppercase)):
                options = apart
        tools = first("tools", "functions", "function")
        listed = (structured(value_at(self.row, tools), "[") or []) if tools else None
        holds_schemas = isinstance(listed, list) and all(isinstance(tool, dict) for tool in listed)
        history = first("history")
        pairs = (structured(value_at(self.row, history), "[") or []) if history else None
        holds_turns = isinstance(pairs, list) and all(isinstance(each, list | dict) for each in pairs)
        return replace(
            columns,
            history=columns.history or (history if holds_turns else None),
            system=columns.system or first("system", "system_prompt"),
            options=columns.options or options,
            tools=columns.tools or (tools if holds_schemas else None),
            template_arguments=columns.template_arguments or first("chat_template_kwargs"),
        )

    def _missing(self, prompts: list[Keys], answers: list[Keys], needs_answer: bool) -> UsageError:
        missing = [] if prompts else ["prompt"]
        if needs_answer and self.settings.last_assistant != "answer" and not answers:
            missing.append("answer")
        plain = [name for name, cell in self.row.items() if not isinstance(structured(cell, "[{"), list)]
        unused = [name for name in plain if (name,) not in prompts + answers][-len(missing) :] + ["NAME"] * 2
        if not prompts and "text" in self.row and "text" not in unused:  # as in MBPP
            unused[0] = "text"
        names = [f"'{name}'" if " " in name else name for name in unused]
        example = " ".join(f"data.{role}_column={name}" for role, name in zip(missing, names, strict=False))
        advice = f"Name {'them' if len(missing) > 1 else 'it'} with {example}"
        if missing == ["answer"] and isinstance(value_at(self.row, prompts[0]), list):
            advice += ", or take the final assistant turn with data.last_assistant=answer"
        elif missing == ["answer"]:
            advice += ", or choose a reward that needs none, such as an environment's own: reward=env"
            advice += " (with algo=distill, 'reward.fn=[]')"
        if "answer" in missing and set(TEST_COLUMNS) & set(self.row):
            advice += ". To run its tests, use reward=code"
        if list(self.row) == ["seed"]:
            advice = "Rows of seeds are for an env whose reset states the task, with reward=env."
        if any(name.strip().isdigit() or name.endswith("?") or len(name) > 60 for name in self.row):
            advice = "That looks like a problem, not a header. Add a first row such as: question,answer"
            advice += "\nWith options it might be: question,A,B,C,D,answer"
        return UsageError(f"{self.file} has no {' or '.join(missing)} column. {self.listing}\n{advice}")


def field_names(template: str) -> list[str]:
    return list(dict.fromkeys(filter(None, _FIELD.findall(template))))


def fill(template: str, value_of: Callable[[str], str]) -> str:
    """Replaces each {name}, once: braces in a cell stay text. As in Python's format strings, {{ is a brace."""
    doubles_braces = "{{" in template

    def replacement(match: re.Match[str]) -> str:
        if match[1]:
            return value_of(match[1])
        return match[0][0] if doubles_braces else match[0]

    return _FIELD.sub(replacement, with_line_breaks(template))
