"""`grpo eval --completions`: grades saved text, with no model and no torch."""

import json
import logging
from pathlib import Path
from typing import Any

from grpo_cli.config.compose import to_yaml
from grpo_cli.config.schema import Config
from grpo_cli.errors import UsageError
from grpo_cli.evaluation.summary import summarise
from grpo_cli.records import Completion, Group, Problem
from grpo_cli.rewards.grader import Grader
from grpo_cli.runs.folder import RunFolder, choose_run_dir
from grpo_cli.tasks.data.cells import final_gold
from grpo_cli.tasks.data.columns import PROMPT_NAMES
from grpo_cli.tasks.data.problems import fingerprint
from grpo_cli.tasks.data.sources import read_rows

log = logging.getLogger(__name__)


def grade_file(config: Config, file: Path, dry: bool = False) -> dict[str, Any]:
    if not file.is_file():
        raise UsageError(f"--completions {file}: there is no such file.")
    with Grader(config) as grader:
        rows = [
            _group(row, number, file, grader.needs_answer)
            for number, row in read_rows(str(file), "test", config.data.encoding, ("completion", "answer"))
        ]
        if not rows:
            raise UsageError(f"{file} has no rows. Each needs a completion and an answer.")
        content = fingerprint(row.problem for row in rows)
        if dry:
            return {"status": "dry_run", "data": {"source": str(file), "problems": len(rows), "fingerprint": content}}
        folder = RunFolder(choose_run_dir(config.run.dir, "eval"))
        if file.resolve() == (folder.path / "samples.jsonl").resolve():
            raise UsageError(f"The verdicts would overwrite {file}. Choose another run.dir.")
        with folder.locked():
            folder.check_free_for("eval")
            with folder.running("eval", to_yaml(config), data_fingerprint=content):
                for future in [grader.submit(row.problem, row.completions) for row in rows]:
                    future.result()
                grader.check_failures(rows)
                summary = summarise(_by_problem(rows), config)
                folder.write_result(summary, rows)
    return {"status": "finished", "run_dir": str(folder.path)} | summary


def _group(row: Any, number: int, file: Path, needs_answer: bool) -> Group:
    """One saved response, with whatever else its row has."""
    if not isinstance(row, dict) or not isinstance(row.get("completion"), str):
        raise UsageError(f'{file}, row {number} has no completion. Write {{"completion": "...", "answer": "..."}}.')
    answer = final_gold(row.get("answer"))
    if needs_answer and answer is None:
        raise UsageError(f"{file}, row {number} has no answer, which the reward needs.")
    columns = row["columns"] if isinstance(row.get("columns"), dict) else row
    prompt = next((row[name] for name in PROMPT_NAMES if row.get(name)), "")
    problem = Problem(prompt, answer, columns, str(file), number)
    ids = row["completion_ids"] if isinstance(row.get("completion_ids"), list) else []
    response = Completion(ids, [], "length" if row.get("finish") == "length" else "stop", 0, text=row["completion"])
    return Group(row.get("group", 0 if prompt else number - 1), problem, [], [response])


def _by_problem(rows: list[Group]) -> list[Group]:
    """Rows are samples of one problem if they share a `group` or a prompt, and differ in neither, nor in the answer."""
    groups: dict[str, Group] = {}
    for row in rows:
        key = json.dumps([row.id, row.problem.prompt, row.problem.answer], default=str)
        groups.setdefault(key, Group(row.id, row.problem, [], [])).completions.extend(row.completions)
    sizes = [len(group.completions) for group in groups.values()]
    if min(sizes) < max(sizes):
        log.warning("Problems have %d to %d samples, so pass@k goes up to the fewest.", min(sizes), max(sizes))
    return list(groups.values())
