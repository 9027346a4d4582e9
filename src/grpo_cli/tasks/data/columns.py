"""Finds the prompt's and the answer's column, by their usual names or by the user's."""

from dataclasses import dataclass
from typing import Any

from grpo_cli.columns import Keys, plain_name, structured, value_at
from grpo_cli.config.schema import Data
from grpo_cli.errors import UsageError
from grpo_cli.messages import nearest

PROMPT_NAMES = ("prompt", "question", "problem", "input", "query", "instruction", "messages", "context_messages")
# In tiers: a later one counts only where no earlier one is found. Beside `answer`, `solution` is a worked one.
ANSWER_NAMES = (
    ("reward_model.ground_truth",),
    ("answer", "ground_truth", "final_answer", "expected_answer", "gold", "label", "target"),
    ("solution",),
    ("output", "response"),
)


@dataclass(frozen=True)
class Columns:
    prompt: Keys
    answer: Keys | None
    context: Keys | None = None  # Alpaca's `input`, which follows its `instruction`


def header_names(settings: Data) -> set[str]:
    """The plain names that show which row of a CSV file is its header."""
    named = [name for name in (settings.prompt_column, settings.answer_column) if name]
    known = [*PROMPT_NAMES, *(name for tier in ANSWER_NAMES for name in tier), *named]
    return {plain_name(part) for name in known for part in (name, name.split(".")[0])}


def _resolve(row: Any, name: str) -> Keys | None:
    """The keys that a column's name or dotted path stands for in this row, whatever their letter case."""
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


def choose_columns(row: dict[str, Any], file: str, settings: Data, needs_answer: bool, lenient: bool) -> Columns:
    """The columns that hold the prompt and the answer.

    `lenient` is for the evaluation source, where the names given for the training source may not apply.
    """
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
    missing = [] if prompts else ["prompt"]
    if needs_column and not answers:
        missing.append("answer")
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
