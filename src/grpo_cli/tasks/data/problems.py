"""Turns a source's rows into problems, and counts every row that it leaves out."""

import gc
import hashlib
import itertools
import json
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import astuple, dataclass, field
from typing import Any

from grpo_cli.config.schema import Data
from grpo_cli.errors import UsageError
from grpo_cli.records import Problem, TaskName
from grpo_cli.tasks.data.cells import parse_cells
from grpo_cli.tasks.data.columns import Columns, choose_columns, header_names
from grpo_cli.tasks.data.repeats import Repeat, RepeatFinder
from grpo_cli.tasks.data.sources import read_rows

log = logging.getLogger(__name__)

# What \frac, \boxed, \times and \right become when JSON is written with single backslashes.
_LOST_BACKSLASH = re.compile("[\b\f]|\t(?:imes|ext|heta|riangle|(?:an|o)\\b)|\r(?:ight|ho\\b)|\neq\\b")
_SURROGATE = re.compile("[\ud800-\udfff]")
_DECIMAL_COMMA = re.compile(r"-?\d+,\d{1,2}")


@dataclass
class ProblemSet:
    """A source's problems, and the count of its other rows by the reason for leaving them out."""

    source: str
    columns: Columns
    problems: list[Problem] = field(default_factory=list)
    left_out: Counter[str] = field(default_factory=Counter)
    _examples: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))

    def leave_out(self, reason: str, row: int) -> None:
        self.left_out[reason] += 1
        if len(self._examples[reason]) < 10:
            self._examples[reason].append(row)

    def drop(self, reason: str, unfit: Callable[[Problem], bool]) -> None:
        kept = []
        for problem in self.problems:
            if unfit(problem):
                self.leave_out(reason, problem.row)
            else:
                kept.append(problem)
        self.problems = kept

    def report(self, advice: dict[str, str]) -> None:
        """Warns of what was left out, with the advice for each reason, and refuses a source with nothing left."""
        for reason, count in self.left_out.items():
            rows = ", ".join(map(str, self._examples[reason])) + (", ..." if count > 10 else "")
            log.warning("%s: %d left out as %s (row %s). %s", self.source, count, reason, rows, advice.get(reason, ""))
        if not self.problems:
            reasons = ", ".join(f"{count} {reason}" for reason, count in self.left_out.items())
            ways_out = " ".join(advice.get(reason, "") for reason in self.left_out)
            raise UsageError(f"{self.source} has no usable problem: {reasons}. {ways_out}")


def prompt_key(problem: Problem) -> str:
    return problem.prompt if isinstance(problem.prompt, str) else json.dumps(problem.prompt, sort_keys=True)


def _content(problem: Problem) -> str:
    answer = problem.answer
    if not isinstance(answer, str):
        answer = json.dumps(answer, sort_keys=True, default=str)
    return f"{prompt_key(problem)}\0{answer}\0"


def fingerprint(problems: Iterable[Problem]) -> str:
    """A hash of the parsed prompts and answers in order, so that it does not depend on the file's form."""
    digest = hashlib.sha256()
    for problem in problems:
        digest.update(_content(problem).encode())
    return digest.hexdigest()[:16]


def load_problems(source: str, split: str, settings: Data, needs_answer: bool, task: TaskName = None) -> ProblemSet:
    """Reads a source. Rows without a prompt, and duplicates unless they are to be kept, are left out and counted."""
    repeats = RepeatFinder()
    rows = read_rows(source, split, settings.encoding, header_names(settings), repeats)
    head = list(itertools.islice(rows, 100))
    if not head:
        raise UsageError(f"{source} has no rows. It needs a row for each problem, and in CSV a header above them.")
    known: dict[str, Any] = {}  # each column with its first value, since a row may leave some out
    for number, row in head:
        known |= {key: value for key, value in _as_row(row, source, number).items() if not known.get(key)}
    loaded = ProblemSet(source, choose_columns(known, source, settings, needs_answer, lenient=split != "train"))
    if settings.duplicates == "drop":
        repeats.columns = tuple(path[0] for path in astuple(loaded.columns) if path)
    gc.disable()  # a million new containers would start one full collection after another
    try:
        _fill(loaded, itertools.chain(head, rows), dict.fromkeys(known), settings, task)
    finally:
        gc.enable()
    return loaded


def _as_row(row: Any, source: str, number: int) -> dict[str, Any]:
    if not isinstance(row, dict):
        raise UsageError(f'{source}, row {number} is no object. Write {{"question": "...", "answer": "..."}}.')
    return row


def _fill(
    loaded: ProblemSet, rows: Iterable[tuple[int, Any]], blank: dict[str, None], settings: Data, task: TaskName
) -> None:
    seen, mangled = set(), []
    incomplete: set[int] = set()  # rows without a prompt or an answer, whose repeats need not be duplicates
    for number, row in rows:
        if isinstance(row, Repeat):
            if row.first not in incomplete:
                loaded.leave_out("duplicate", number)
                continue
            row = row.read()
        # Merging gives every row every column, and one copy of the column names.
        cells = blank | _as_row(row, loaded.source, number)
        prompt, answer = parse_cells(cells, loaded.columns, settings, f"{loaded.source}, row {number}")
        problem = Problem(prompt, answer, cells, loaded.source, number, task)
        content = _content(problem)
        if not content.isascii() and _SURROGATE.search(content):
            raise UsageError(f"{problem.place} holds half of a Unicode character (a lone \\ud800-\\udfff). Remove it.")
        if not content.replace("\0", "").isprintable() and _LOST_BACKSLASH.search(content):
            mangled.append(number)
        # Without an answer, other columns may be what sets two rows apart.
        identity = hash(content if problem.answer is not None else json.dumps(row, sort_keys=True, default=str))
        if not problem.prompt or problem.answer is None:
            incomplete.add(number)
        if not problem.prompt:
            loaded.leave_out("empty_prompt", number)
        elif identity in seen and settings.duplicates == "drop":
            loaded.leave_out("duplicate", number)
        else:
            seen.add(identity)
            loaded.problems.append(problem)
    commas = [p.row for p in loaded.problems[:1000] if isinstance(p.answer, str) and _DECIMAL_COMMA.fullmatch(p.answer)]
    if commas:
        log.warning("%s, row %d: an answer like 4,5 is a list. Write a decimal as 4.5.", loaded.source, commas[0])
    if mangled:
        log.warning(
            "%s: %d rows hold control characters (first, row %d). In JSON, write \\frac as \\\\frac.",
            *(loaded.source, len(mangled), mangled[0]),
        )
