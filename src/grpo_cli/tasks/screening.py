"""Screens a task's rows: leaves out those that cannot be trained on, and names what no prompt or reward reads."""

import functools
import logging
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from grpo_cli.columns import plain_name, value_at
from grpo_cli.data.cells import TEXT_ONLY
from grpo_cli.data.problems import ProblemSet
from grpo_cli.data.settings import DataSettings
from grpo_cli.errors import UsageError
from grpo_cli.graders.base import golds
from grpo_cli.graders.builtin import Math
from grpo_cli.graders.choice import options_in
from grpo_cli.graders.code.cases import TEST_COLUMNS, tests_of
from grpo_cli.graders.code.reward import Code
from grpo_cli.graders.math.equivalence import equivalent
from grpo_cli.graders.reasoning_gym import COLUMN as GYM_COLUMN
from grpo_cli.messages import manual, shorten
from grpo_cli.records import Problem, prompt_text, text_of
from grpo_cli.rewards.scorer import Scorer
from grpo_cli.system.concurrency import Background
from grpo_cli.tasks.chat import Chat
from grpo_cli.tasks.trials import scores_without_answer

log = logging.getLogger(__name__)
_SENTENCE = re.compile(r"[A-Z][a-z]+ [a-z]+ .*\.")
ADVICE = {
    "no_tests": f"reward=code reads them from a column called {', '.join(TEST_COLUMNS)}: see {manual('code')}",
    "no_rubric": "Set reward.rubric, or give each row a rubric column.",
    "no_gym_task": "reward=reasoning_gym scores the rows of data=reasoning_gym:TASK.",
    "total": "A row that is labelled as a total is no problem.",
    "duplicate": "data.duplicates=keep keeps them. For several responses to a test's problems, set eval.samples.",
    "overlong_prompt": "Raise data.max_prompt_tokens, or lower rollout.max_new_tokens if the model's context is full.",
    "unreadable_answer": "The answer is empty (or a formula that was never computed), or the reward cannot match it."
    " Check data.answer_column and reward.",
}
_SAMPLED_ROWS = 1000
_MUST_BE_SEEN = "data.instruction", "data.system_prompt", "system", "tools", "tool_calls"
_OPENING = "add_generation_prompt"
# Columns that are usually part of the question, so that it cannot be solved without them.
_PART_OF_A_QUESTION = re.compile(
    r"(?:.*_)?(?:body|contexts?|passages?|paragraphs?|story|article|documents?|table|premise|hypothesis|text|input"
    r"|options?|choices|endings|system|tools|starter_code|image|images|question|problem)"
)
_SURELY_PART = re.compile(
    r"body|contexts?|passages?|paragraphs?|story|article|documents?|table|premise|hypothesis|endings|starter_code"
)
_IMAGE_COLUMN = re.compile(r"(?:.*_)?(?:image|img|picture|photo|figure|video)s?(?:_.*)?")
_THE_IMAGE = ("image", "images", "img")
_IMAGE_FILE = re.compile(r"(?i)^data:(?:image|video)/|^https?://|\.(?:png|jpe?g|gif|webp|bmp|tiff?|mp4)\b")


def screen(source: ProblemSet, prompt_limit: int | None, chat: Chat, scorer: Scorer, background: Background) -> None:
    if scorer.needs_answer:
        graders = [reward for reward in scorer.built_ins if reward.needs_answer]
        without_answer = _scored_without_answer(source, chat, scorer, background)
        earned: set[str] = set()

        def is_unreadable(problem: Problem) -> bool:
            if problem.answer is None:
                return _kind(problem) not in without_answer
            if isinstance(problem.answer, str) and problem.answer in earned:
                return False
            if not all(reward.can_be_earned(problem) for reward in graders):
                return True
            earned.add(str(problem.answer))
            return False

        source.drop("unreadable_answer", is_unreadable)
    for reward in scorer.built_ins:
        if reward.needs:
            source.drop(f"no_{reward.needs}", reward.is_lacking_in)
    if prompt_limit:
        source.drop("overlong_prompt", lambda problem: chat.longer_than(problem, prompt_limit))
    source.report(ADVICE)
    if (unreadable := source.left_out["unreadable_answer"]) > 20 * len(source.problems):
        source.doubts.append(
            f"The reward cannot match {unreadable} of its answers, so the other {len(source.problems)} are hardly "
            "answers either. Check data.answer_column and reward, or remove those rows."
        )
    source.doubts += doubts_about_rewards(source.problems, scorer, chat.settings)
    for problem in source.problems if chat.without_embedding else ():
        if problem is source.problems[0] or any(
            token in f"{problem.prompt}{problem.system}" for token in chat.without_embedding.values()
        ):
            chat.ids(problem)  # which refuses it
    columns = source.columns
    answers = f"answers from {'.'.join(columns.answer)}" if columns.answer else "no answer column"
    log.info("%s: %d problems; prompts from %s, %s.", source.source, len(source.problems), columns.prompt_name, answers)


def doubts_about_rewards(problems: list[Problem], scorer: Scorer, settings: DataSettings) -> Iterator[str]:
    """Where a built-in reward would find right responses wrong, or wrong ones right."""
    head = problems[:100]
    is_read = GYM_COLUMN in (*scorer.reads, *settings.ignore)
    if GYM_COLUMN in head[0].columns and not is_read and any(each.needs_answer for each in scorer.built_ins):
        yield f"Its rows have a scorer of their own. Use reward=reasoning_gym, or set data.ignore={GYM_COLUMN}."
    if any(isinstance(each, Code) for each in scorer.built_ins) and (unnamed := list(filter(_lacks_its_name, head))):
        log.warning(
            "%s and %d more of the first rows do not name the function that their tests call, so a model must guess. "
            "Show it a test or the function's head, with data.prompt_template.",
            unnamed[0].place,
            len(unnamed) - 1,
        )
    if not (math := next((each for each in scorer.built_ins if isinstance(each, Math)), None)):
        return
    lettered = sum(
        re.fullmatch("[A-J]", str(each.answer)) is not None
        and (len(options_in(each.question)) > 1 or not {"options", "choices"}.isdisjoint(each.columns))
        for each in head
    )
    if lettered > len(head) / 2 and math.format == "lenient":
        yield (
            "Its answers are options' letters, which `math` misses unless they are marked. "
            "Use reward=choice, or reward=math_strict to ask for marks."
        )
    for problem in (each for each in problems if isinstance(each.answer, list) and not math.answers):
        first, *others = golds(problem.answer) or [""]
        if not all(equivalent(first, other, problem.question) for other in others):
            yield (
                f"Row {problem.row} has several answers, {shorten(str(problem.answer))}. "
                "Set reward.answers=any if each is right by itself, "
                "or reward.answers=all if a response must give them all."
            )
            break
    if sentence := next((each for each in head if _SENTENCE.fullmatch(str(each.answer))), None):
        log.warning(
            "%s: the answer %r is a sentence, which `math` wants word for word.", sentence.place, sentence.answer
        )


def _lacks_its_name(problem: Problem) -> bool:
    targets, prompt = tests.targets if (tests := tests_of(problem)) else (), prompt_text(problem.prompt)
    return bool(prompt and targets) and not any(name in prompt for name in targets)


def _kind(problem: Problem) -> tuple[str | None, ...]:
    """What a reward that serves several kinds of rows would tell them apart by."""
    filled = (name for name, cell in problem.columns.items() if cell not in (None, ""))
    return problem.source, str(problem.columns.get("task")), *filled


def _scored_without_answer(
    source: ProblemSet, chat: Chat, scorer: Scorer, background: Background
) -> set[tuple[str | None, ...]]:
    """The kinds of rows that have no answer, and whose reward needs none. One row of each kind is tried."""
    rows: dict[tuple[str | None, ...], list[Problem]] = {}
    for problem in source.problems:
        if problem.answer is None:
            rows.setdefault(_kind(problem), []).append(problem)
    answered = next((problem for problem in source.problems if problem.answer is not None), None)
    kept = set()
    for kind, own in rows.items():
        if label := scores_without_answer(own[0], answered, chat, scorer, background):
            kept.add(kind)
            log.warning(
                "%d rows have no answer (first, %s). They stay, since %s scores them.", len(own), own[0].place, label
            )
    return kept


def unread_parts(source: ProblemSet, chat: Chat, read_by_rewards: Collection[str]) -> list[str]:
    """The columns and the fields of turns that neither the prompt nor a reward reads. Some get a warning too."""
    rows = source.problems[:: max(len(source.problems) // _SAMPLED_ROWS, 1)]
    unread: dict[str, None] = {}
    for columns, names in source.parts:
        read = {plain_name(name) for name in (*(path[0] for path in columns.paths), *read_by_rewards)}
        unread |= dict.fromkeys(name for name in names if plain_name(name) not in read)
    meant = set(map(plain_name, chat.settings.ignore))
    if needed := [name for name in unread if plain_name(name) not in meant and _is_part_of_the_question(name, rows)]:
        columns = source.columns
        shown = [name for name, _ in columns.fields] or [".".join(columns.prompt)]
        options = [".".join(path) for path in columns.options if ".".join(path) not in shown]
        parts = *(name for name in needed if name not in options), *shown, *options
        example = "\\n\\n".join(f"{{{name}}}" for name in parts)
        message = f"The model is not shown the column {', '.join(needed)}. "
        message += f"If it should be, set 'data.prompt_template={example}'"
        if surely := [name for name in needed if _SURELY_PART.fullmatch(plain_name(name))]:
            source.doubts.append(f"{message}. If not, set 'data.ignore=[{','.join(surely)}]'")
        else:
            log.warning("%s: %s", source.source, message)
    source.doubts += [
        f"The chat template drops a turn with the role {role}. Rename that role, or set data.ignore={role}."
        for role in _dropped_roles(rows, chat)
        if plain_name(role) not in meant
    ]
    ignored = _ignored_by_the_template(rows, chat)
    cause = "the chat template does not read" if chat.uses_template(rows[0]) else "no chat template is applied to"
    for name in (name for name in ignored if plain_name(name) not in meant):
        message = f"The model is not shown {name}, since {cause} that."
        if name in _MUST_BE_SEEN:
            source.doubts.append(f"{message} Put it into the prompts' text, or set data.ignore={name}.")
        else:
            log.warning("%s: %s", source.source, message)
    if (
        chat.tokenizer.chat_template
        and not chat.markers.opens_reply
        and chat.uses_template(rows[0])
        and _OPENING not in meant
    ):
        source.doubts.append(
            f"The chat template ignores {_OPENING}, so each prompt ends on the user's turn. "
            "Add the opening of the model's turn to its chat_template.jinja. "
            f"If it is meant to write that itself, set data.ignore={_OPENING}."
        )
    return [*unread, *(name for name in ignored if not name.startswith("data."))]


def check_no_images(source: ProblemSet, not_for_the_model: Collection[str]) -> None:
    """Refuses a column of images, without which the model would be trained to guess.

    A link in a column such as `video_url` may only say where a text is from, and so is a doubt.
    """
    for name in {name for _, names in source.parts for name in names if name not in not_for_the_model}:
        cells = (value_at(row.columns, (name,)) for row in source.problems)
        if not _IMAGE_COLUMN.fullmatch(plain_name(name)) or not (image := next(filter(_is_image, cells), None)):
            continue
        is_link = isinstance(image, str) and not image.startswith("data:") and plain_name(name) not in _THE_IMAGE
        if not is_link or any("<image>" in row.question for row in source.problems):
            raise UsageError(f"{source.source}: the column {name} holds images. {TEXT_ONLY} Then remove the column.")
        source.doubts.append(
            f"The model is not shown what the column {name} links to. {TEXT_ONLY} If they can be, set "
            f"data.ignore={name}."
        )


def _is_image(cell: Any) -> bool:
    """Whether it is a decoded image, its bytes, or the name or address of its file."""
    if isinstance(cell, list | dict):
        return any(map(_is_image, cell.values() if isinstance(cell, dict) else cell))
    if isinstance(cell, str):
        return bool(_IMAGE_FILE.search(cell))
    return isinstance(cell, bytes) or hasattr(cell, "getpixel")


@functools.cache
def may_be_part_of_a_question(column: str) -> bool:
    return bool(_PART_OF_A_QUESTION.fullmatch(plain_name(column)))


def _is_part_of_the_question(name: str, rows: list[Problem]) -> bool:
    """Whether a column has such a name, and a cell that its prompt lacks."""
    cells = ((value_at(row.columns, (name,)), row) for row in rows)
    return may_be_part_of_a_question(name) and any(
        cell and str(cell).strip() not in row.question for cell, row in cells
    )


def _dropped_roles(rows: list[Problem], chat: Chat) -> Iterator[str]:
    """Those whose turns leave no trace in the prompt. One row is tried for each."""
    with_role = {turn["role"]: row for row in rows if isinstance(row.prompt, list) for turn in row.prompt}
    for role, row in with_role.items():
        if role not in ("user", "assistant") and isinstance(row.prompt, list):
            marked = [turn | {"content": "grpo-turn"} if turn["role"] == role else turn for turn in row.prompt]
            if "grpo-turn" not in chat.text(replace(row, prompt=marked)):
                yield role


def _ignored_by_the_template(rows: list[Problem], chat: Chat) -> list[str]:
    """The fields and the settings that are given to the template for nothing."""
    template, settings, ignored = str(chat.tokenizer.chat_template or ""), chat.settings, dict[str, None]()
    words = set(re.findall(r"\w+", template))
    if chat.describes_tools:
        words |= {"tools", "tool_calls", "name"}
    for row in rows:
        known = words if chat.uses_template(row) else set()
        turns = [] if isinstance(row.prompt, str) else row.prompt
        fields = [name for turn in turns for name in turn if name not in ("role", "content", "tool_call_id")]
        ignored |= dict.fromkeys(name for name in (*fields, *(row.template_arguments or ())) if name not in known)
        if template and settings.chat_template:
            names = (name for name in settings.chat_template_kwargs if name not in known)
            ignored |= dict.fromkeys(f"data.chat_template_kwargs.{name}" for name in names)
        if chat.was_templated(row):
            given = {"data.system_prompt": settings.system_prompt, "data.instruction": settings.instruction}
            ignored |= dict.fromkeys(name for name, text in (given | {"system": row.system}).items() if text)
        elif row.system and turns and turns[0]["role"] == "system" and text_of(turns[0]) != row.system:
            ignored["system"] = None
        if settings.instruction and turns and not any(turn["role"] == "user" for turn in turns):
            ignored["data.instruction"] = None
    return list(ignored)
