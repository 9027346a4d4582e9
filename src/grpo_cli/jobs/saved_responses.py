"""Reads a file of saved responses: a run's own samples, or rows of training data with a `completion` added."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from grpo_cli.columns import value_at
from grpo_cli.config.root import Config
from grpo_cli.config.schema import DataSettings
from grpo_cli.errors import UsageError
from grpo_cli.records import EnvOutcome, Problem, TaskName, prompt_text
from grpo_cli.rewards.calls import Response
from grpo_cli.rewards.grader import Grader
from grpo_cli.rewards.labels import ENV
from grpo_cli.rewards.scorer import ENV_FAILURE
from grpo_cli.runs.samples import is_omitted, stored_cell
from grpo_cli.tasks.data import options
from grpo_cli.tasks.data.answers import final_gold
from grpo_cli.tasks.data.cells import RowReader
from grpo_cli.tasks.data.columns import PROMPT_NAMES, ColumnFinder, Columns, header_names
from grpo_cli.tasks.data.decimals import with_decimal_points
from grpo_cli.tasks.data.rows import SemicolonRow
from grpo_cli.tasks.data.sources import read_rows


@dataclass(frozen=True)
class SavedResponse:
    """One row of the file."""

    group: Any
    response: Response


def read_saved_responses(file: Path, config: Config, grader: Grader) -> list[SavedResponse]:
    numbered = list(read_rows(str(file), "test", config.data.encoding, ("completion", "answer")))
    if not numbered:
        raise UsageError(f"{file} has no rows. Each needs a completion and an answer.")
    by_task: dict[TaskName, dict[int, Any]] = {}
    for number, row in numbered:
        if not isinstance(row, dict) or not isinstance(row.get("completion"), str):
            raise UsageError(f'{file}, row {number} has no completion. Write {{"completion": "...", "answer": "..."}}.')
        by_task.setdefault(_task_of(row, f"{file}, row {number}", grader), {})[number] = row
    saved = {}
    for task, rows in by_task.items():
        scorer = grader.scorers[task]
        problems = _problems(rows, str(file), config.mix[task].data, task)
        # Beside rows with an answer, one without may be for a reward of the user's that needs none.
        may_lack = len(scorer.built_ins) < len(scorer.pool.rewards) and any(p.answer is not None for p in problems)
        for (number, row), problem in zip(rows.items(), problems, strict=True):
            if scorer.needs_answer and problem.answer is None and not may_lack:
                raise UsageError(f"{problem.place} has no answer, which the reward needs. Set data.answer_column.")
            response = Response(
                problem,
                row["completion"],
                tuple(row["completion_ids"]) if isinstance(row.get("completion_ids"), list) else (),
                "length" if row.get("finish") == "length" else "stop",
                scorer.limits.max_new_tokens,
                # No tokenizer is loaded here, so it is not in the model's chat template.
                rendered_prompt=prompt_text(problem.prompt) + ("\n<think>" if row.get("thinking_opened") else "\n"),
                messages=row["messages"][:-1] if "loss_mask" in row else [],
                play=_play_of(row) if "loss_mask" in row else None,
            )
            saved[number] = SavedResponse(row.get("group", 0 if problem.prompt else number - 1), response)
    return [saved[number] for number in sorted(saved)]


def _play_of(row: dict[str, Any]) -> EnvOutcome:
    """What a saved episode's environment gave. That is not played again."""
    error = row.get("error") or ""
    failure = error.removeprefix(ENV_FAILURE) if error.startswith(ENV_FAILURE) else None
    return EnvOutcome(reward=row["rewards"].get(ENV), failure=failure)


def _task_of(row: dict[str, Any], place: str, grader: Grader) -> TaskName:
    task = None if None in grader.scorers else str(row.get("task"))
    if task not in grader.scorers:
        names = ", ".join(map(str, grader.scorers))
        fault = f"has the unknown task {task}" if row.get("task") else 'needs a "task"'
        raise UsageError(f"{place} {fault}. Whose rewards grade it? The tasks are: {names}.")
    return task


def _problems(rows: dict[int, Any], file: str, settings: DataSettings, task: TaskName) -> list[Problem]:
    """The rows' problems, by the columns that training would choose. Here a row needs no prompt."""
    first = next(iter(rows.values()))
    if isinstance(first.get("columns"), dict):
        data: dict[str, dict[int, Any]] = {}
        return [_from_sample(row, number, file, settings, task, data) for number, row in rows.items()]
    columns = _columns(list(rows.values()), file, settings)
    reader = RowReader(file, columns, replace(settings, last_assistant=settings.last_assistant or "prefill"), task)
    problems = [reader.problem(number, row, type(row)) for number, row in rows.items()]
    if settings.raw_answer:
        return problems
    if columns.options and columns.answer:
        cells = [(problem, value_at(problem.columns, columns.answer)) for problem in problems]
        questions = [
            (options.read_options(columns.options_in(problem.columns)), cell if type(cell) is int else problem.answer)
            for problem, cell in cells
        ]
        letters = options.as_letters(questions, file)
        problems = [replace(each, answer=letter or each.answer) for each, letter in zip(problems, letters, strict=True)]
    return with_decimal_points(problems, settings.decimal_comma, isinstance(first, SemicolonRow))


def _columns(rows: list[dict[str, Any]], file: str, settings: DataSettings) -> Columns:
    """Where the prompt cannot be built as in training, it is the first column of a usual name, if there is one."""
    finder = ColumnFinder(rows, file, settings, lenient=True)
    answer = next(iter(finder.answers()), None)
    try:
        return replace(finder.choose(needs_answer=False), answer=answer)
    except UsageError:
        return Columns((next((name for name in PROMPT_NAMES if finder.row.get(name)), "prompt"),), answer)


def _from_sample(
    row: dict[str, Any], number: int, file: str, settings: DataSettings, task: TaskName, data: dict[str, dict[int, Any]]
) -> Problem:
    """The problem of a row that a run has saved. Cells that were too large to save are read from its data again."""
    columns, answer = row.get("columns") or {}, row.get("answer")
    if any(map(is_omitted, (answer, *columns.values()))):
        split = "train" if row["file"] == settings.train or not settings.eval else "test"
        if row["file"] not in data:
            data[row["file"]] = dict(read_rows(row["file"], split, settings.encoding, header_names(settings)))
        whole = data[row["file"]].get(row["row"], {})
        columns = {name: whole.get(name) if is_omitted(cell) else cell for name, cell in columns.items()}
        if is_omitted(answer):
            cell = value_at(whole, next(iter(ColumnFinder([whole], file, settings, True).answers()), ("answer",)))
            answer = cell if settings.raw_answer else final_gold(cell)
        restored = [answer, *columns.values()]
        if list(map(stored_cell, restored)) != [row.get("answer"), *row["columns"].values()]:
            raise UsageError(
                f"{file}, row {number} needs large cells from {row['file']}, whose row {row['row']} has changed."
            )
    prompt = row.get("prompt") or ""
    return Problem(prompt, answer if settings.raw_answer else final_gold(answer), columns, file, number, task)
