"""Keeps a run that an earlier release began on the problems and prompts that it began with, and says what differs."""

import logging
from typing import Any

from grpo_cli.config.schema import DataSettings
from grpo_cli.errors import UsageError
from grpo_cli.records import Problem
from grpo_cli.tasks.data.problems import Needs, ProblemSet, fingerprint, load_problems

log = logging.getLogger(__name__)
READING = 2  # the version of the rules by which a row becomes a prompt, which run.json stores


def reads_as_first_release(run: dict[str, Any]) -> bool:
    return bool(run) and run.get("reading", 1) < READING


def explain_reading(
    loaded: ProblemSet, source: str | list[str], split: str, settings: DataSettings, needs: Needs
) -> None:
    """Logs the first row that a new run would read otherwise."""
    try:
        today = load_problems(source, split, settings, Needs(needs.answer, needs.letters)).problems
    except UsageError:
        return
    if fingerprint(today) != fingerprint(loaded.problems):
        pairs = zip(loaded.problems, today, strict=False)
        old, new = next(((a, b) for a, b in pairs if fingerprint([a]) != fingerprint([b])), (today[-1], today[-1]))
        log.warning(
            "grpo now reads %s differently (first, the %s of row %d). This run goes on reading it the old way.",
            loaded.source,
            _differing_part(old, new),
            old.row,
        )


def _differing_part(old: Problem, new: Problem) -> str:
    parts = {
        "prompt": "prompt",
        "answer": "answer",
        "system": "system prompt",
        "template_arguments": "template's fields",
    }
    return next((words for name, words in parts.items() if getattr(old, name) != getattr(new, name)), "repeats")


def explain_corrections() -> None:
    log.info(
        "An earlier release began this run. It keeps its reading of the data and its tokenizer, and takes today's "
        "corrections of the built-in graders, of which reward decides `correct`, of stop and control tokens, and of "
        "Gemma 2's cap on attention scores."
    )
