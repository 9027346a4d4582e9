"""Leaves out the problems of a source that cannot be trained on, and says so."""

import logging
import re
from dataclasses import replace

from grpo_cli.jobs.trial import scores_without_answer
from grpo_cli.records import Problem
from grpo_cli.rewards.code.cases import TEST_COLUMNS
from grpo_cli.rewards.grader import Grader
from grpo_cli.rewards.scorer import Scorer_
from grpo_cli.tasks.chat import Chat
from grpo_cli.tasks.data.problems import ProblemSet

log = logging.getLogger(__name__)
_SENTENCE = re.compile(r"[A-Z][a-z]+ [a-z]+ .*\.")
_ADVICE = {
    "no_tests": f"reward=code reads them from a column called {', '.join(TEST_COLUMNS)}: see docs/code.md.",
    "no_rubric": "Set reward.rubric, or give each row a rubric column.",
    "no_gym_task": "reward=reasoning_gym scores the rows of data=reasoning_gym:TASK.",
    "duplicate": "data.duplicates=keep keeps them.",
    "overlong_prompt": "Raise data.max_prompt_tokens, or lower rollout.max_new_tokens if the model's context is full.",
    "unreadable_answer": "The answer is empty (or a formula that was never computed), or the reward cannot match it."
    " Check data.answer_column and reward.",
}


def screen(
    source: ProblemSet, prompt_limit: int, chat: Chat, scorer: Scorer_, grader: Grader, as_first_release: bool
) -> None:
    if scorer.needs_answer:
        graders = [reward for reward in scorer.built_ins if reward.needs_answer]
        without_answer = set() if as_first_release else _scored_without_answer(source, chat, scorer, grader)
        earned: set[str] = set()

        def is_unreadable(problem: Problem) -> bool:
            if problem.answer is None:
                return _kind(problem) not in without_answer
            if isinstance(problem.answer, str) and problem.answer in earned:
                return False
            tried = replace(problem, prompt="") if as_first_release else problem
            if not all(reward.can_be_earned(tried) for reward in graders):
                return True
            earned.add(str(problem.answer))
            return False

        source.drop("unreadable_answer", is_unreadable)
    for reward in scorer.built_ins:
        if reward.needs:
            source.drop(f"no_{reward.needs}", reward.is_lacking_in)
    source.drop("overlong_prompt", lambda problem: chat.longer_than(problem, prompt_limit))
    source.report(_ADVICE)
    if any(reward.name == "math" for reward in scorer.built_ins):
        _doubt_math(source)
    columns = source.columns
    answers = f"answers from {'.'.join(columns.answer)}" if columns.answer else "no answer column"
    log.info("%s: %d problems; prompts from %s, %s.", source.source, len(source.problems), columns.prompt_name, answers)


def _doubt_math(source: ProblemSet) -> None:
    """Warns of answers that `math` can match, but only in a response that no model would write."""
    first = source.problems[0]
    if source.columns.options and re.fullmatch("[A-J]", str(first.answer)):
        log.warning("%s has options, and `math` misses a letter that is not marked. Use reward=choice.", source.source)
    if sentence := next((each for each in source.problems[:100] if _SENTENCE.fullmatch(str(each.answer))), None):
        log.warning(
            "%s: the answer %r is a sentence, which `math` wants word for word.", sentence.place, sentence.answer
        )


def _kind(problem: Problem) -> tuple[str | None, ...]:
    """What a reward that serves several kinds of rows would tell them apart by."""
    filled = (name for name, cell in problem.columns.items() if cell not in (None, ""))
    return problem.source, str(problem.columns.get("task")), *filled


def _scored_without_answer(
    source: ProblemSet, chat: Chat, scorer: Scorer_, grader: Grader
) -> set[tuple[str | None, ...]]:
    """The kinds of rows that have no answer, and whose reward needs none. One row of each kind is tried."""
    rows: dict[tuple[str | None, ...], list[Problem]] = {}
    for problem in source.problems:
        if problem.answer is None:
            rows.setdefault(_kind(problem), []).append(problem)
    answered = next((problem for problem in source.problems if problem.answer is not None), None)
    kept = set()
    for kind, own in rows.items():
        if label := scores_without_answer(own[0], answered, chat, scorer, grader):
            kept.add(kind)
            log.warning(
                "%d rows have no answer (first, %s). They stay, since %s scores them.", len(own), own[0].place, label
            )
    return kept
