"""Recognises a test's problem in training data, where it may have another form, instruction or system prompt."""

import hashlib
import re
from collections.abc import Sequence

from grpo_cli.records import Problem, text_of

Hashes = tuple[str, ...]  # of one problem. Two that share any are the same
UNKNOWN = "unknown"  # among a run's hashes: it began from an adapter whose training data it does not know
_SENTENCES = 2
_SHORTEST_CORE = 20  # characters. What is left of a shorter question might be another task's


def question_hashes(problems: Sequence[Problem]) -> list[Hashes]:
    """For each problem, a hash of its whole prompt, and some of its answer with what may be the bare question.

    That is the prompt without its system turn, without the words that all of these prompts begin or end with, or just
    the cells that a template has put into it.
    """
    asked = [_text(problem, without="system") for problem in problems]
    start, end = _shared_start(asked), _shared_start([text[::-1] for text in asked])
    cuts = {(start, 0), (0, end), (start, end)} - {(0, 0)}
    for first in asked[:1]:  # the questions themselves may begin or end alike, so also at the shared sentences
        breaks = [found.end() for found in re.finditer(r"[.?!:] ", first)]
        cuts.update([(at, 0) for at in breaks if at <= start][-_SENTENCES:])
        cuts.update([(0, len(first) - at + 1) for at in breaks if len(first) - at < end][:_SENTENCES])
    found = []
    for problem, text in zip(problems, asked, strict=True):
        cores = (text[before : len(text) - after] for before, after in cuts)
        bare = {
            text,
            _plain(" ".join(problem.inserted)) or text,
            *(core for core in cores if len(core) >= _SHORTEST_CORE),
        }
        whole = text if isinstance(problem.prompt, str) else _text(problem)
        found.append(
            (_hash(whole + problem.setup), *(_hash(f"{each}{problem.setup}\0{problem.answer}") for each in bare))
        )
    return found


def _text(problem: Problem, without: str | None = None) -> str:
    prompt = problem.prompt
    return _plain(
        prompt if isinstance(prompt, str) else " ".join(text_of(turn) for turn in prompt if turn["role"] != without)
    )


def _plain(text: str) -> str:
    return " ".join(text.casefold().split())


def _shared_start(texts: list[str]) -> int:
    """The length of the whole words that all begin with, and of the space after them."""
    first, last = min(texts, default=""), max(texts, default="")
    shared = next(
        (place for place, (one, other) in enumerate(zip(first, last, strict=False)) if one != other), len(first)
    )
    return first.rfind(" ", 0, shared) + 1


def _hash(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=8).hexdigest()
