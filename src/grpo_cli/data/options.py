"""A multiple-choice question's options: shows them with letters, and reads an answer that is an index as its letter."""

import re
from collections.abc import Callable, Sequence
from string import ascii_uppercase
from typing import Any

from grpo_cli.columns import structured
from grpo_cli.errors import UsageError

Options = list[tuple[str, str]]  # each one's label in the data, which may be empty, and its text


def read_options(cell: Any) -> Options:
    """From a list, a mapping by label, ARC's lists of `label` and `text`, or a list of such pairs."""
    cell = structured(structured(cell, "["), "{")
    if isinstance(cell, dict) and isinstance(cell.get("text"), list):
        cell = dict(zip(cell.get("label") or ascii_uppercase, cell["text"], strict=False))
    if isinstance(cell, list) and all(isinstance(each, dict) and set(each) == {"key", "value"} for each in cell):
        cell = {each["key"]: each["value"] for each in cell}
    if isinstance(cell, dict) and all(re.fullmatch(r"[A-Za-z]|\d\d?", str(label)) for label in cell):
        options = [(str(label), str(text)) for label, text in cell.items() if text not in (None, "")]
    elif isinstance(cell, list) and all(isinstance(each, dict) and "text" in each for each in cell):
        options = [(str(each.get("label") or ""), str(each["text"])) for each in cell]
    elif isinstance(cell, list) and not any(isinstance(each, dict | list) for each in cell):
        options = [("", str(text)) for text in cell if text is not None]
    else:
        return []
    own = [re.match(rf"\s*\(?({letter})[).:]\s*", text, re.I) for letter, (_, text) in _lettered(options)]
    if all(own):
        options = [(match[1], match.string[match.end() :]) for match in own if match]
    return options if len(options) <= len(ascii_uppercase) else []


def _lettered(options: Options) -> list[tuple[str, tuple[str, str]]]:
    return list(zip(ascii_uppercase, options, strict=False))


def shown(cell: Any) -> str:
    """The options on a line each. A cell of plain text has lettered them already."""
    if options := read_options(cell):
        return "\n".join(f"{letter}) {text}" for letter, (_, text) in _lettered(options))
    return cell.strip() if isinstance(cell, str) and structured(structured(cell, "["), "{") == cell else ""


def are_shown_in(question: str, cell: Any) -> bool:
    """Whether the question lists the options itself."""
    has_labels = re.search(r"(?si)(?<!\w)A ?[).:].*(?<!\w)B ?[).:]|(?<!\S)\(?[01][).:] .*(?<!\S)\(?2[).:] ", question)
    return bool(has_labels) and all(text in question for _, text in read_options(cell) or [("", shown(cell))])


def as_letters(
    questions: Sequence[tuple[Options, Any]],
    meaning: str | None,
    is_mmlu: bool = False,
    elsewhere: Callable[[], int | None] = lambda: None,
) -> tuple[list[str | None], str | None]:
    """For each question, the letter that its answer stands for as an index or a label, or else None.

    One row cannot tell an index from an option that is a number, nor whether it counts from 0. All rows together may.
    If they do not, and `meaning` is not given, the likeliest reading comes with a doubt. `elsewhere` is what the
    answers of the data's other split are proven to count from.
    """
    indexed = _indexed(questions)
    if indexed and not meaning and len(_fitting(indexed)) == 2 and (proven := elsewhere()) is not None:
        meaning = f"from_{proven}"
    first, doubt = _first_index(indexed, meaning, is_mmlu) if indexed else (None, None)
    letters: list[str | None] = []
    for options, answer in questions:
        by_label = {label: letter for letter, (label, _) in _lettered(options)}
        if answer is not None and str(answer) in by_label:
            letters.append(by_label[str(answer)])
        elif options and answer is not None and first is not None:
            letters.append(ascii_uppercase[int(answer) - first])
        else:
            letters.append(None)
    return letters, doubt


def proven_first_index(questions: Sequence[tuple[Options, Any]]) -> int | None:
    fitting = _fitting(indexed := _indexed(questions))
    return fitting[0] if len(fitting) == 1 and not _first_index(indexed, None, False)[1] else None


def _indexed(questions: Sequence[tuple[Options, Any]]) -> list[tuple[Options, Any]]:
    return [
        (options, answer)
        for options, answer in questions
        if options and answer is not None and not any(label == str(answer) for label, _ in options)
    ]


def _fitting(questions: Sequence[tuple[Options, Any]]) -> list[int]:
    """What the answers may count from."""
    if not all(re.fullmatch(r"[0-9]{1,2}", str(answer)) for _, answer in questions):
        return []
    return [first for first in (0, 1) if all(0 <= int(index) - first < len(own) for own, index in questions)]


def _first_index(
    questions: Sequence[tuple[Options, Any]], meaning: str | None, is_mmlu: bool
) -> tuple[int | None, str | None]:
    """What the answers count from, or None if they are no indices."""
    if meaning == "text" or not all(re.fullmatch(r"[0-9]{1,2}", str(answer)) for _, answer in questions):
        return None, None
    fitting = _fitting(questions)
    if meaning:
        if (first := int(meaning[-1])) not in fitting:
            raise UsageError(f"With data.option_answers={meaning}, an answer names an option that its row lacks.")
        return first, None
    if fitting and all(str(answer) in [text for _, text in options] for options, answer in questions):
        doubt = (
            "Each answer may be an option's position or its text. Set data.option_answers to text, from_0 or from_1."
        )
        return fitting[0] if all(isinstance(answer, int) for _, answer in questions) else None, doubt
    if len(fitting) == 2 and not is_mmlu:
        return 0, "The answers may count the options from 0 or from 1. Set data.option_answers to from_0 or from_1."
    return next(iter(fitting), None), None
