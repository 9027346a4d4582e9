"""`grpo eval --completions`: grades saved text, with no model and no torch."""

import json
import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from grpo_cli.config.compose import to_yaml
from grpo_cli.config.root import Config
from grpo_cli.errors import UsageError
from grpo_cli.evaluation.summary import summarise
from grpo_cli.jobs.rewards import failure_watch, grader_for, judged_tasks
from grpo_cli.records import Episode, Group, Problem, Score, Turn, prompt_text
from grpo_cli.rewards.calls import Response
from grpo_cli.rewards.grader import Grader
from grpo_cli.runs.folder import RunFolder, choose_run_dir
from grpo_cli.runs.samples import sample_rows
from grpo_cli.tasks.data.cells import final_gold
from grpo_cli.tasks.data.columns import PROMPT_NAMES
from grpo_cli.tasks.data.problems import fingerprint
from grpo_cli.tasks.data.sources import read_rows

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SavedResponse:
    """One row of the file."""

    group: Any
    response: Response


def grade_file(config: Config, file: Path, dry: bool = False) -> dict[str, Any]:
    if not file.is_file():
        raise UsageError(f"--completions {file}: there is no such file.")
    with grader_for(config) as grader:
        numbered = read_rows(str(file), "test", config.data.encoding, ("completion", "answer"))
        rows = [_read_row(row, number, file, grader) for number, row in numbered]
        if not rows:
            raise UsageError(f"{file} has no rows. Each needs a completion and an answer.")
        content = fingerprint(row.response.problem for row in rows)
        if dry:
            return {"status": "dry_run", "data": {"source": str(file), "problems": len(rows), "fingerprint": content}}
        folder = RunFolder(choose_run_dir(config.run.dir, "eval"))
        if file.resolve() == (folder.path / "samples.jsonl").resolve():
            raise UsageError(f"The verdicts would overwrite {file}. Choose another run.dir.")
        with folder.locked():
            folder.check_free_for("eval")
            with folder.running("eval", to_yaml(config), data_fingerprint=content):
                by_problem = _scored(_by_problem(rows), grader)
                in_order = sorted((each for own in by_problem for each in own), key=lambda each: each.problem.row)
                failure_watch(config).observe(in_order)
                groups = [replace(own[0], episodes=tuple(each.episodes[0] for each in own)) for own in by_problem]
                summary = summarise(groups, judged_tasks(config))
                folder.write_result(summary, [row | {"logprobs": []} for row in sample_rows(in_order, {})])
    return {"status": "finished", "run_dir": str(folder.path)} | summary


def _read_row(row: Any, number: int, file: Path, grader: Grader) -> SavedResponse:
    if not isinstance(row, dict) or not isinstance(row.get("completion"), str):
        raise UsageError(f'{file}, row {number} has no completion. Write {{"completion": "...", "answer": "..."}}.')
    task = None if None in grader.scorers else str(row.get("task"))
    if task not in grader.scorers:
        names = ", ".join(map(str, grader.scorers))
        fault = f"has the unknown task {task}" if row.get("task") else 'needs a "task"'
        raise UsageError(f"{file}, row {number} {fault}. Whose rewards grade it? The tasks are: {names}.")
    answer, scorer = final_gold(row.get("answer")), grader.scorers[task]
    if scorer.needs_answer and answer is None:
        raise UsageError(f"{file}, row {number} has no answer, which the reward needs.")
    columns = row["columns"] if isinstance(row.get("columns"), dict) else row
    prompt = next((row[name] for name in PROMPT_NAMES if row.get(name)), "")
    response = Response(
        Problem(prompt, answer, columns, str(file), number, task),
        row["completion"],
        tuple(row["completion_ids"]) if isinstance(row.get("completion_ids"), list) else (),
        "length" if row.get("finish") == "length" else "stop",
        scorer.limits.max_new_tokens,
        rendered_prompt=_without_template(prompt) + ("<think>" if row.get("thinking_opened") else ""),
    )
    return SavedResponse(row.get("group", 0 if prompt else number - 1), response)


def _without_template(prompt: Any) -> str:
    """The prompt as text. No tokenizer is loaded here, so it is not in the model's chat template."""
    is_chat = isinstance(prompt, list) and all(
        isinstance(turn, dict) and {"role", "content"} <= set(turn) for turn in prompt
    )
    return (prompt_text(prompt) if is_chat else str(prompt)) + "\n"


def _by_problem(rows: list[SavedResponse]) -> list[list[SavedResponse]]:
    """Rows are samples of one problem if they share a `group` or a prompt, and differ in neither, nor in the answer."""
    problems: dict[str, list[SavedResponse]] = {}
    for row in rows:
        problem = row.response.problem
        key = json.dumps([row.group, problem.task, problem.prompt, problem.answer], default=str)
        problems.setdefault(key, []).append(row)
    sizes = [len(own) for own in problems.values()]
    if min(sizes) < max(sizes):
        log.warning("Problems have %d to %d samples, so pass@k goes up to the fewest.", min(sizes), max(sizes))
    return list(problems.values())


def _scored(problems: list[list[SavedResponse]], grader: Grader) -> list[list[Group]]:
    """Scores each problem's rows together. Each row is returned as a group of its own, since it has its own columns."""
    scoring = [
        grader.submit(grader.scorers[rows[0].response.problem.task].score_responses([row.response for row in rows]))
        for rows in problems
    ]
    return [
        [_as_group(row, score) for row, score in zip(rows, scores.result(), strict=True)]
        for rows, scores in zip(problems, scoring, strict=True)
    ]


def _as_group(row: SavedResponse, score: Score) -> Group:
    response = row.response
    episode = Episode((Turn(response.ids, (), 0, response.finish),), response.finish, response.text, score=score)
    return Group(row.group, response.problem, (), (episode,), response.rendered_prompt)
