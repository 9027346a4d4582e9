"""Finds the prompt's and the answer's column, by their usual names or by the user's."""

import ast
import contextlib
import json
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from grpo_cli.errors import UsageError, nearest

if TYPE_CHECKING:  # the rewards' workers import this module, and the schema is slow to import
    from grpo_cli.config.schema import Data

PROMPT_NAMES = ("prompt", "question", "problem", "input", "query", "instruction", "messages", "context_messages")
# In tiers: a later one counts only where no earlier one is found. Beside `answer`, `solution` is a worked one.
ANSWER_NAMES = (
    ("reward_model.ground_truth",),
    ("answer", "ground_truth", "final_answer", "expected_answer", "gold", "label", "target"),
    ("solution",),
    ("output", "response"),
)

Keys = tuple[str, ...]  # a column, and the keys inside it


@dataclass(frozen=True)
class Columns:
    prompt: Keys
    answer: Keys | None
    context: Keys | None = None  # Alpaca's `input`, which follows its `instruction`


def plain_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def header_names(settings: "Data") -> set[str]:
    named = [name for name in (settings.prompt_column, settings.answer_column) if name]
    known = [*PROMPT_NAMES, *(name for tier in ANSWER_NAMES for name in tier), *named]
    return {plain_name(part) for name in known for part in (name, name.split(".")[0])}


def structured(value: Any, opening: str) -> Any:
    """A structure that a conversion to CSV left as text: JSON, or Python's own form, as pandas writes it."""
    if isinstance(value, str) and value.startswith(opening):
        for parse in (json.loads, ast.literal_eval)[: 1 + value.startswith(("[{'", "{'"))]:
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(value)
    return value


def value_at(row: Any, path: Keys) -> Any:
    for key in path:
        row = structured(row, "{")
        row = row.get(key) if isinstance(row, dict) else None
    return row


def _resolve(row: Any, name: str) -> Keys | None:
    row = structured(row, "{")
    if not isinstance(row, dict):
        return None
    keys = {plain_name(key): key for key in row}
    if key := (name if name in row else keys.get(plain_name(name))):
        return (key,)
    first, dot, rest = name.partition(".")
    outer = _resolve(row, first) if dot else None
    inner = _resolve(row[outer[0]], rest) if outer else None
    return outer + inner if outer and inner else None


def choose_columns(row: dict[str, Any], file: str, settings: "Data", needs_answer: bool, lenient: bool) -> Columns:
    """`lenient` is for the evaluation source, where the names given for the training source may not apply."""
    listing = f"Its columns are: {', '.join(row)}."

    def find(role: str, named: str | None, tiers: tuple[tuple[str, ...], ...], taken: list[Keys | None]) -> list[Keys]:
        if named and (path := _resolve(row, named)):
            return [path]
        if named and not lenient:
            raise UsageError(f"{file} has no column {named} (data.{role}_column). {nearest(named, row)} {listing}")
        found = ([path for name in tier if (path := _resolve(row, name)) and path not in taken] for tier in tiers)
        return next(filter(None, found), [])

    def ask(role: str, paths: list[Keys]) -> UsageError:
        names = [".".join(path) for path in paths]
        return UsageError(
            f"{file} has several columns that could be the {role}: {', '.join(names)}.\n"
            f"Choose one, as in data.{role}_column={names[0]}"
        )

    prompts = find("prompt", settings.prompt_column, (PROMPT_NAMES,), [_resolve(row, settings.answer_column or "")])
    context = _resolve(row, "input") if prompts and plain_name(prompts[-1][0]) == "instruction" else None
    prompts = [path for path in prompts if path != context]
    if len(prompts) > 1:
        raise ask("prompt", prompts)
    answers = find("answer", settings.answer_column, ANSWER_NAMES, list(prompts))
    if len(answers) > 1 and needs_answer:
        raise ask("answer", answers)
    needs_column = needs_answer and settings.last_assistant != "answer"
    missing = ["prompt"] * (not prompts) + ["answer"] * (needs_column and not answers)
    if missing:
        unused = [name for name in row if (name,) not in prompts + answers][-len(missing) :] + ["NAME"] * 2
        names = [f"'{name}'" if " " in name else name for name in unused]
        example = " ".join(f"data.{role}_column={name}" for role, name in zip(missing, names, strict=False))
        advice = f"Name {'them' if len(missing) > 1 else 'it'} with {example}"
        if missing == ["answer"] and isinstance(value_at(row, prompts[0]), list):
            advice += ", or take the final assistant turn with data.last_assistant=answer"
        if any(name.strip().isdigit() or name.endswith("?") for name in row):
            advice = "That looks like a problem, not a header. Add a first row such as: question,answer"
        raise UsageError(f"{file} has no {' or '.join(missing)} column. {listing}\n{advice}")
    return Columns(prompts[0], answers[0] if len(answers) == 1 else None, context)
