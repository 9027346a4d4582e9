"""`grpo eval --completions`: grades saved text, with no model and no torch."""

import itertools
import json
import logging
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from grpo_cli.columns import plain_name, value_at
from grpo_cli.commands.scorers import grading_watch, start_scorers
from grpo_cli.config.compose import to_yaml
from grpo_cli.config.root import Config
from grpo_cli.data import options
from grpo_cli.data.answers import final_gold, with_decimal_points
from grpo_cli.data.cells import RowReader
from grpo_cli.data.columns import PROMPT_NAMES, ColumnFinder, Columns, header_names
from grpo_cli.data.problems import ProblemSet, finder_for_a_test, fingerprint, is_a_total
from grpo_cli.data.settings import DataSettings
from grpo_cli.data.sources import read_rows
from grpo_cli.data.text import SemicolonRow
from grpo_cli.errors import RunError, UsageError
from grpo_cli.evaluation.evaluator import accuracies_by_source, judged_groups, summarise
from grpo_cli.graders.base import Response, answer_text
from grpo_cli.graders.judge import Judge
from grpo_cli.messages import shorten
from grpo_cli.model.replies import as_decoded
from grpo_cli.records import (
    EnvOutcome,
    Episode,
    Group,
    Problem,
    Score,
    TaskName,
    TokenArray,
    Turn,
    prompt_text,
    token_array,
)
from grpo_cli.rewards.combination import ENV_FAILURE
from grpo_cli.rewards.diagnosis import warn_if_none_is_right
from grpo_cli.rewards.scorer import Scorer
from grpo_cli.rewards.settings import ENV
from grpo_cli.runs.folder import RunFolder, choose_run_dir
from grpo_cli.runs.samples import PER_TOKEN, is_omitted, sample_rows, stored_cell
from grpo_cli.system.concurrency import Background
from grpo_cli.system.garbage import collecting_rarely
from grpo_cli.tasks.screening import ADVICE, doubts_about_rewards, may_be_part_of_a_question
from grpo_cli.tasks.trials import learn_scale

log = logging.getLogger(__name__)
_ROWS_IN_A_CALL = 8
Scorers = dict[TaskName, Scorer]


@dataclass(frozen=True)
class SavedResponse:
    """One row of the file."""

    group: Any
    response: Response


@collecting_rarely()
def grade_file(config: Config, file: Path, dry: bool = False) -> dict[str, Any]:
    if not file.is_file():
        raise UsageError(f"--completions {file}: there is no such file. It takes one file, and no folder.")
    if not any(task.has_reward for task in config.mix.values()):
        raise UsageError("--completions needs a reward. Set reward.fn, or env to reuse an environment's saved rewards.")
    with Background() as background:
        scorers = start_scorers(config, background)
        rows = read_saved_responses(file, config, scorers)
        if any(task.eval.limit for task in config.mix.values()):
            log.warning("eval.limit bounds what is sampled. All %d rows of the file are graded.", len(rows))
        content = fingerprint(row.response.problem for row in rows)
        folder = RunFolder(choose_run_dir(config.run.dir, "eval"))
        if file.resolve() == (folder.path / "samples.jsonl").resolve():
            raise UsageError(f"The verdicts would overwrite {file}. Choose another run.dir.")
        if dry:
            folder.check_writable_by("eval")
            return {"status": "dry_run", "data": {"source": str(file), "problems": len(rows), "fingerprint": content}}
        with folder.locked():
            folder.check_free_for("eval")
            with folder.running("eval", to_yaml(config), data_fingerprint=content):
                _try_reference_answers(rows, scorers, background)
                by_problem = _scored(_by_problem(rows), scorers, background)
                in_order = sorted((each for own in by_problem for each in own), key=lambda each: each.problem.row)
                grading_watch(config, scorers).observe(in_order)
                if all(errors := [each.episodes[0].score.error for each in in_order]):  # too few for the watch
                    raise RunError(
                        f"Grading failed for every response. Mend the reward. At {in_order[0].problem.place}: "
                        f"{errors[0]}"
                    )
                warn_if_none_is_right(summary := _summary(by_problem, scorers))
                unknown: dict[str, Any] = {"logprobs": [], "adapter_version": None}
                folder.write_result(summary, (row | unknown for row in sample_rows(in_order, {})))
    return {"status": "finished", "run_dir": str(folder.path)} | summary


def _joined(rows: list[Group]) -> Group:
    return replace(rows[0], episodes=tuple(each.episodes[0] for each in rows))


def _summary(by_problem: list[list[Group]], scorers: Scorers) -> dict[str, Any]:
    """Leaves out the problems whose own answer would be graded wrong, as an evaluation of a model does."""

    def is_readable(group: Group) -> bool:
        graders = (reward for reward in scorers[group.problem.task].built_ins if reward.needs_answer)
        is_tried = group.problem.answer is not None and not any(each.score.correct for each in group.episodes)
        return not is_tried or all(reward.can_be_earned(group.problem) for reward in graders)

    groups = list(map(_joined, by_problem))
    kept = list(map(is_readable, groups))
    readable = list(itertools.compress(groups, kept))
    if 2 * len(readable) < len(groups):
        first = next(group.problem for group in groups if not is_readable(group))
        raise UsageError(
            f"The reward cannot match {len(groups) - len(readable)} of {len(groups)} answers, as at {first.place}: "
            f"{shorten(str(first.answer))!r}. Check data.answer_column and reward."
        )
    summary, sourced = summarise(readable, scorers), []
    for rows in itertools.compress(by_problem, kept):  # whose sources may differ, as where several models have answered
        sources = dict.fromkeys(filter(None, (row.problem.source for row in rows)))
        sourced += [_joined([row for row in rows if row.problem.source == source]) for source in sources]
    for task, figures in {None: summary, **summary.get("tasks", {})}.items():
        own = [group for group in sourced if task in (None, group.problem.task)]
        figures["by_source"] = (
            accuracies_by_source(judged_groups(own, scorers)[0]) if figures["judged_problems"] else {}
        )
    return summary | {
        "left_out": {"unreadable_answer": len(groups) - len(readable)} if len(readable) < len(groups) else {}
    }


def _by_problem(rows: list[SavedResponse]) -> list[list[SavedResponse]]:
    """Rows are samples of one problem if they share a `group` or a prompt, and differ in no part of the problem."""
    problems: dict[str, list[SavedResponse]] = {}
    for row in rows:
        problem = row.response.problem
        rest = [
            cell
            for name, cell in problem.columns.items()
            if may_be_part_of_a_question(name) and not _echoes(cell, row.response.text)
        ]
        key = json.dumps([row.group, problem.task, problem.prompt, problem.answer, rest], default=str)
        problems.setdefault(key, []).append(row)
    sizes = [len(own) for own in problems.values()]
    if min(sizes) < max(sizes):
        log.warning("Problems have %d to %d samples, so pass@k goes up to the fewest.", min(sizes), max(sizes))
    return list(problems.values())


def _echoes(cell: Any, completion: str) -> bool:
    """A column such as `text` may be the prompt with the response, which differs between a problem's samples."""
    return len(completion) > 20 and completion in str(cell)


def _scored(problems: list[list[SavedResponse]], scorers: Scorers, background: Background) -> list[list[Group]]:
    """Scores each problem's rows together. Each row is returned as a group of its own, since it has its own columns."""
    calls: list[list[SavedResponse]] = []
    for rows in problems:
        if calls and _may_share_a_call(calls[-1], rows, scorers):
            calls[-1] += rows
        else:
            calls.append(list(rows))

    def scores_of(calls: list[list[SavedResponse]]) -> list[list[Score]]:
        scoring = [
            background.submit(scorers[rows[0].response.problem.task].score_responses([row.response for row in rows]))
            for rows in calls
        ]
        return [call.result() for call in scoring]

    found = scores_of(calls)
    # Once more: an outage may be over by now, and a reward has shown what it can grade.
    again = [place for place, scores in enumerate(found) if any(map(_may_change, scores))]
    for place, scores in zip(again, scores_of([calls[place] for place in again]), strict=True):
        found[place] = scores
    in_turn = (score for scores in found for score in _without_a_lone_floor(scores))
    return [[_as_group(row, next(in_turn)) for row in rows] for rows in problems]


def _without_a_lone_floor(scores: list[Score]) -> list[Score]:
    """A response that derails the judge earns the lowest of its peers. Here there is no batch, so it may have none."""
    if not all(score.has_escaped and str(score.error).startswith(f"reward {Judge.name}:") for score in scores):
        return scores
    return [replace(score, reward=None, correct=None, parts=score.parts | {Judge.name: None}) for score in scores]


def _may_change(score: Score) -> bool:
    return score.reward is None or (score.correct is None and None in score.parts.values())


def _try_reference_answers(rows: list[SavedResponse], scorers: Scorers, background: Background) -> None:
    """As a run does at its start. A file of wrong responses would not show that a right one earns more than 1."""
    for task, scorer in scorers.items():
        own = (row.response for row in rows if row.response.problem.task == task)
        first = next((each for each in own if each.problem.answer is not None and not each.env_outcome), None)
        if first and scorer.users_rewards.keys() & scorer.correctness.order and not scorer.correctness.doubt:
            right = replace(first, text=answer_text(first.problem.answer), finish="stop")
            [score] = background.run(scorer.score_responses([right], retry=False))
            learn_scale(right, score, scorer, background)
            if numbers := list(re.finditer(r"\d[\d,.]*\d|\d", first.text)):  # it may want the responses' own form
                text = first.text[: numbers[-1].start()] + right.text + first.text[numbers[-1].end() :]
                [score] = background.run(scorer.score_responses([replace(right, text=text)], retry=False))
                scorer.correctness.learn_from_trial(score, has_answer=False)


def _may_share_a_call(earlier: list[SavedResponse], rows: list[SavedResponse], scorers: Scorers) -> bool:
    """Rewards that only read text grade each response by itself, in less time than a call to a worker takes."""
    scorer = scorers[task := rows[0].response.problem.task]
    are_quick = not scorer.users_rewards and all(each.traits.only_reads_text for each in scorer.built_ins)
    return are_quick and earlier[0].response.problem.task == task and len(earlier) < _ROWS_IN_A_CALL


def _as_group(row: SavedResponse, score: Score) -> Group:
    response = row.response
    episode = Episode((Turn(response.ids, (), 0, response.finish),), response.finish, response.text, score=score)
    return Group(row.group, response.problem, (), (episode,), response.rendered_prompt)


def read_saved_responses(file: Path, config: Config, scorers: Scorers) -> list[SavedResponse]:
    read = read_rows(str(file), "test", config.data.encoding, ("completion", "answer"))
    numbered = [(number, _without_token_lists(row)) for number, row in read]
    if not numbered:
        raise UsageError(f"{file} has no rows. Each needs a completion and an answer.")
    by_task: dict[TaskName, dict[int, Any]] = {}
    for number, row in numbered:
        for name in [name for name in row if plain_name(name) == "completion"] if isinstance(row, dict) else ():
            row["completion"] = row.pop(name)
        if not isinstance(row, dict) or not isinstance(row.get("completion"), str):
            raise UsageError(
                f'{file}, row {number} has no completion as text. Write {{"completion": "...", "answer": "..."}}.'
            )
        by_task.setdefault(_task_of(row, f"{file}, row {number}", scorers), {})[number] = row
    saved = {}
    for task, rows in by_task.items():
        scorer = scorers[task]
        source = _problems(rows, str(file), config.mix[task].data, task)
        source.doubts += doubts_about_rewards(problems := source.problems, scorer, config.mix[task].data)
        source.settle_doubts()
        for reward in scorer.built_ins:
            if reward.needs and all(map(reward.is_lacking_in, problems)):
                raise UsageError(
                    f"No row of {file} has the {reward.needs} that it needs. {ADVICE[f'no_{reward.needs}']}"
                )
        # Beside rows with an answer, one without may be for a reward of the user's that needs none.
        may_lack = scorer.users_rewards and any(p.answer is not None for p in problems)
        for (number, row), problem in zip(rows.items(), problems, strict=True):
            if len(numbered) > 1 and number == numbered[-1][0] and is_a_total(row, problem):
                log.warning("%s is left out. %s", problem.place, ADVICE["total"])
                continue
            if scorer.needs_answer and problem.answer is None and not may_lack:
                raise UsageError(
                    f"{problem.place} has no answer, which the reward needs. Remove the row, or set data.answer_column."
                )
            response = Response(
                problem,
                as_decoded(row["completion"]),
                _token_ids(row.get("completion_ids")),
                "length" if "length" in (row.get("finish"), row.get("finish_reason")) else "stop",
                scorer.limits.max_new_tokens,
                # No tokenizer is loaded here, so it is not in the model's chat template.
                rendered_prompt=prompt_text(problem.prompt) + ("\n<think>" if row.get("thinking_opened") else "\n"),
                messages=row["messages"][:-1] if "loss_mask" in row else [],
                env_outcome=_env_outcome_of(row) if "loss_mask" in row else None,
            )
            if scorer.reads_ids and response.text and not response.ids:
                raise UsageError(
                    f"{problem.place} has no completion_ids, which a reward reads. "
                    "Add the response's token ids under that name, or grade without that reward."
                )
            saved[number] = SavedResponse(row.get("group", 0 if problem.prompt else number - 1), response)
    return [saved[number] for number in sorted(saved)]


def _without_token_lists(row: Any) -> Any:
    """Most of a run's own row is numbers for each token, of which a reward gets only the response's ids."""
    if not isinstance(row, dict) or not isinstance(row.get("columns"), dict):
        return row
    return row | dict.fromkeys(row.keys() & PER_TOKEN) | {"completion_ids": _token_ids(row.get("completion_ids"))}


def _token_ids(cell: Any) -> TokenArray:
    """Empty unless the cell holds token ids."""
    try:
        return token_array(cell)
    except (TypeError, OverflowError):
        return token_array()


def _env_outcome_of(row: dict[str, Any]) -> EnvOutcome:
    """What a saved episode's environment gave. That is not played again."""
    error = row.get("error") or ""
    failure = error.removeprefix(ENV_FAILURE) if error.startswith(ENV_FAILURE) else None
    return EnvOutcome(
        reward=row["rewards"].get(ENV), failure=failure, is_to_blame=bool(failure) and row.get("reward") is not None
    )


def _task_of(row: dict[str, Any], place: str, scorers: Scorers) -> TaskName:
    task = None if None in scorers else str(row.get("task"))
    if task not in scorers:
        names = ", ".join(map(str, scorers))
        fault = f"has the unknown task {task}" if row.get("task") else 'needs a "task"'
        raise UsageError(f"{place} {fault}. Whose rewards grade it? The tasks are: {names}.")
    return task


def _problems(rows: dict[int, Any], file: str, settings: DataSettings, task: TaskName) -> ProblemSet:
    """The rows' problems, by the columns that training would choose. Here a row needs no prompt."""
    first = next(iter(rows.values()))
    if isinstance(first.get("columns"), dict):
        data: dict[str, dict[int, Any]] = {}
        return ProblemSet(
            file, problems=[_from_sample(row, number, file, settings, task, data) for number, row in rows.items()]
        )
    columns = _columns(list(rows.values()), file, settings)
    reader = RowReader(file, columns, replace(settings, last_assistant=settings.last_assistant or "prefill"), task)
    problems = [reader.problem(number, row, type(row)) for number, row in rows.items()]
    doubt = None
    if settings.raw_answer:
        return ProblemSet(file, problems=problems)
    if columns.options and columns.answer:
        cells = [(problem, value_at(problem.columns, columns.answer)) for problem in problems]
        questions = [
            (options.read_options(columns.options_in(problem.columns)), cell if type(cell) is int else problem.answer)
            for problem, cell in cells
        ]
        letters, doubt = options.as_letters(questions, settings.option_answers, columns.are_mmlus)
        problems = [replace(each, answer=letter or each.answer) for each, letter in zip(problems, letters, strict=True)]
    problems, of_commas = with_decimal_points(problems, settings.decimal_comma, isinstance(first, SemicolonRow))
    return ProblemSet(file, problems=problems, doubts=list(filter(None, [doubt, of_commas])))


def _columns(rows: list[dict[str, Any]], file: str, settings: DataSettings) -> Columns:
    """Where the prompt cannot be built as in training, it is the first column of a usual name, if there is one."""
    answer = next(iter(finder_for_a_test(rows, file, settings, [settings.answer_column]).answers()), None)
    finder = ColumnFinder(rows, file, settings, lenient=True)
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
