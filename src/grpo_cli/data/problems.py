"""Turns a source's rows into problems, counts every row that it leaves out, and picks those to hold out."""

import contextlib
import hashlib
import heapq
import itertools
import json
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from grpo_cli.columns import plain_name, value_at
from grpo_cli.data import options
from grpo_cli.data.answers import with_decimal_points
from grpo_cli.data.arrow import Repeat, RepeatFinder
from grpo_cli.data.cells import RowReader
from grpo_cli.data.columns import ColumnFinder, Columns, header_names, several_columns
from grpo_cli.data.overlap import question_hashes
from grpo_cli.data.settings import DataSettings
from grpo_cli.data.sources import parts_of, read_rows, source_name
from grpo_cli.data.text import DateCell, Rows, SemicolonRow, SheetRow
from grpo_cli.errors import UsageError
from grpo_cli.records import Problem, TaskName
from grpo_cli.seeds import derive_seed
from grpo_cli.system.garbage import collecting_rarely

log = logging.getLogger(__name__)
# What \frac, \boxed, \times and \right become when JSON is written with single backslashes.
_LOST_BACKSLASH = re.compile("[\b\f]|\t(?:imes|ext|heta|riangle|(?:an|o)\\b)|\r(?:ight|ho\\b)|\neq\\b")
_TOTAL = re.compile(r"(?i)\s*(?:(?:grand |sub)?totals?|summe|gesamt|итого|合计|总计|合計)\s*:?\s*")
_SURROGATE = re.compile("[\ud800-\udfff]")
_ROWS_FOR_COLUMNS = 100
MAX_HELD_OUT = 1000


@dataclass
class ProblemSet:
    """A source's problems, and the count of its other rows by the reason for leaving them out."""

    source: str
    files: list[str] = field(default_factory=list)
    parts: list[tuple[Columns, list[str]]] = field(default_factory=list)  # each file's chosen columns, and all of them
    problems: list[Problem] = field(default_factory=list)
    left_out: Counter[str] = field(default_factory=Counter)
    doubts: list[str] = field(default_factory=list)  # where a setting must say what the rows mean, each with its name
    rows_for_each: int = 1  # of a test that repeats all its problems alike, which it has only once
    _examples: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    @property
    def columns(self) -> Columns:
        return self.parts[0][0]

    def row_id(self, problem: Problem) -> str:
        """Its file's position and its number there, which stay the same if the files move."""
        return f"{self.files.index(problem.file)}:{problem.row}"

    def leave_out(self, reason: str, file: str, row: int) -> None:
        self.left_out[reason] += 1
        if len(self._examples[reason]) < 10:
            self._examples[reason].append(str(row) if file == self.source else f"{row} of {Path(file).name}")

    def drop(self, reason: str, unfit: Callable[[Problem], bool]) -> None:
        kept = []
        for problem in self.problems:
            if unfit(problem):
                self.leave_out(reason, problem.file, problem.row)
            else:
                kept.append(problem)
        self.problems = kept

    def settle_doubts(self, are_accepted: bool = False) -> None:
        """Refuses to guess, unless a stored run has already trained on the guess."""
        doubts = [f"{self.source}: {doubt}" for doubt in dict.fromkeys(self.doubts)]
        if doubts and not are_accepted:
            raise UsageError("\n".join(doubts))
        for doubt in doubts:
            log.warning("%s", doubt)

    def report(self, advice: dict[str, str]) -> None:
        """Warns of what was left out, with the advice for each reason, and refuses a source with nothing left."""
        for reason, count in self.left_out.items():
            rows = ", ".join(self._examples[reason]) + (", ..." if count > 10 else "")
            log.warning("%s: %d left out as %s (row %s). %s", self.source, count, reason, rows, advice.get(reason, ""))
        if not self.problems:
            reasons = ", ".join(f"{count} {reason}" for reason, count in self.left_out.items())
            ways_out = " ".join(advice.get(reason, "") for reason in self.left_out)
            raise UsageError(f"{self.source} has no usable problem: {reasons}. {ways_out}")


def prompt_key(problem: Problem) -> str:
    """What makes two rows the same question."""
    prompt = problem.prompt
    return (prompt if isinstance(prompt, str) else json.dumps(prompt, sort_keys=True, default=str)) + problem.setup


def _content(problem: Problem) -> str:
    answer = problem.answer
    if not isinstance(answer, str):
        answer = json.dumps(answer, sort_keys=True, default=str)
    if problem.system or problem.template_arguments:
        answer += json.dumps(
            [problem.system, problem.template_arguments], sort_keys=True, default=str, ensure_ascii=False
        )
    return f"{prompt_key(problem)}\0{answer}\0"


def fingerprint(problems: Iterable[Problem]) -> str:
    """A hash of the parsed prompts and answers in order, so that it does not depend on the file's form."""
    digest = hashlib.sha256()
    for problem in problems:
        digest.update(_content(problem).encode())
    return digest.hexdigest()[:16]


def columns_hash(problems: Sequence[Problem], read: Collection[str]) -> str | None:
    """A hash of the other columns that rewards read, such as a program's tests. None if there are none."""
    wanted = set(map(plain_name, read)) - {"prompt", "answer"}
    present = {name for problem in problems for name in problem.columns} if wanted else set()
    if not (names := [name for name in present if plain_name(name) in wanted]):
        return None
    digest = hashlib.sha256()
    for problem in problems:
        digest.update(_as_written({plain_name(name): problem.columns.get(name) for name in names}).encode())
    return digest.hexdigest()[:8]


def finder_for_a_test(
    rows: list[dict[str, Any]], file: str, settings: DataSettings, names: Iterable[str | None]
) -> ColumnFinder:
    """A column's name may be meant for the training data. If that lacks it too, it is mistyped."""
    finder, training = ColumnFinder(rows, file, settings, lenient=True), list[dict[str, Any]]()
    if lacking := list(filter(finder.lacks, names)):
        with contextlib.suppress(UsageError):
            for part in parts_of(settings.train or [], "train")[:1]:
                head = itertools.islice(
                    read_rows(part, "train", settings.encoding, header_names(settings)), _ROWS_FOR_COLUMNS
                )
                training = [_as_row(row, part, number) for number, row in head]
        finder.lenient = not any(map(ColumnFinder(training, file, settings, True).lacks, lacking))
    return finder


@dataclass(frozen=True)
class Needs:
    """What a task's rewards and environment ask of the reading of its data."""

    answer: bool = True
    letters: bool | None = None  # in place of answers that are indices; None for where we have lettered the options
    whole_rows: bool = False  # for an environment's reset, which may also stand in for the prompt
    columns: Collection[str] = ()  # that they may read


def load_problems(
    source: str | list[str], split: str, settings: DataSettings, needs: Needs, task: TaskName = None
) -> ProblemSet:
    """Reads a source. Rows without a prompt, and duplicates unless they are to be kept, are left out and counted."""

    def read(source: str | list[str], split: str) -> _Loader:
        loader = _Loader(ProblemSet(source_name(source)), settings, needs, task, is_a_test=split != "train")
        with collecting_rarely():
            for part in parts_of(source, split):
                loader.read(part, split)
        return loader

    def first_index_elsewhere() -> int | None:
        other, its_split = (settings.eval, "test") if split == "train" else (settings.train, "train")
        with contextlib.suppress(UsageError):
            return options.proven_first_index(read(other, its_split).questions) if other else None
        return None

    return read(source, split).finished(first_index_elsewhere)


def _as_row(row: Any, source: str, number: int) -> dict[str, Any]:
    if not isinstance(row, dict):
        raise UsageError(f'{source}, row {number} is no object. Write {{"question": "...", "answer": "..."}}.')
    return row


def is_a_total(row: Any, problem: Problem) -> bool:
    """Whether it is the line under a sheet's rows, whose label stands in the first cell or in place of a question."""
    if not isinstance(row, SheetRow):
        return False
    first = next((cell for cell in problem.columns.values() if cell), "")
    return bool(_TOTAL.fullmatch(problem.question) or (_TOTAL.fullmatch(str(first)) and problem.question.isdigit()))


def _with_backslashes(cell: Any) -> Any:
    if isinstance(cell, dict):
        return {name: _with_backslashes(each) for name, each in cell.items()}
    if isinstance(cell, list):
        return [_with_backslashes(each) for each in cell]
    return _LOST_BACKSLASH.sub(lambda found: json.dumps(found[0])[1:-1], cell) if type(cell) is str else cell


def _as_written(cells: dict[str, Any]) -> str:
    """A row as text, alike whether its file knows numbers or only text."""
    return json.dumps({name: str(cell) for name, cell in cells.items() if cell not in (None, "")}, sort_keys=True)


@dataclass
class _Loader:
    loaded: ProblemSet
    settings: DataSettings
    needs: Needs
    task: TaskName
    is_a_test: bool
    seen: Counter[int] = field(default_factory=Counter)  # the rows of each problem
    variants: set[tuple[int, str | None]] = field(default_factory=set)  # of a test's rows, by the columns read
    further_rows: set[int] = field(default_factory=set)  # the places of the duplicates that were kept
    mangled: list[Problem] = field(default_factory=list)
    with_options: list[tuple[int, options.Options, Any]] = field(default_factory=list)  # place, options, answer's cell
    has_semicolons: bool = False
    games: Counter[str] = field(default_factory=Counter)

    def read(self, file: str, split: str) -> None:
        settings, repeats = self.settings, RepeatFinder()
        self.loaded.files.append(file)
        rows = read_rows(file, split, settings.encoding, header_names(settings), repeats)
        if not (head := list(itertools.islice(rows, _ROWS_FOR_COLUMNS))):
            raise UsageError(f"{file} has no rows. It needs a row for each problem, and in CSV a header above them.")
        first_rows = [_as_row(row, file, number) for number, row in head]
        if split == "train":
            finder = ColumnFinder(first_rows, file, settings, lenient=False)
        else:
            finder = finder_for_a_test(first_rows, file, settings, [settings.prompt_column, settings.answer_column])
        columns = finder.choose(self.needs.answer, needs_prompt=not self.needs.whole_rows)
        self.loaded.parts.append((columns, list(finder.row)))
        if columns.answer in dict(columns.fields).values() and not settings.shows_answer:
            self.loaded.doubts.append(
                f"data.prompt_template shows the model its answer, from {'.'.join(columns.answer or ())}. "
                "Take it out, or name the real one with data.answer_column. If it is meant, set data.shows_answer=true."
            )
        self.has_semicolons |= isinstance(head[0][1], SemicolonRow)
        if settings.duplicates == "drop" and not (self.needs.whole_rows or self.is_a_test):
            repeats.columns = tuple(path[0] for path in columns.paths)
        self._add(itertools.chain(head, rows), RowReader(file, columns, settings, self.task), finder.row)

    def _add(self, rows: Rows, reader: RowReader, names: Iterable[str]) -> None:
        loaded, file, columns, blank = self.loaded, reader.file, reader.columns, dict.fromkeys(names)
        incomplete: set[int] = set()  # rows without a prompt or an answer, whose repeats need not be duplicates
        for number, row in rows:
            if isinstance(row, Repeat):
                if row.first not in incomplete:
                    loaded.leave_out("duplicate", file, number)
                    continue
                row = row.read()
            # Merging gives every row every column, and one copy of the column names.
            cells = blank | _as_row(row, file, number)
            if len(cells) > len(blank):
                reader, blank = self._with_late_columns(reader, cells), dict.fromkeys(cells)
                columns = reader.columns
            for role, path, twin in columns.twins:
                if value_at(cells, path) != value_at(cells, twin):
                    raise several_columns(f"{file}, from row {number} on,", role, [path, twin])
            if type(row) is SheetRow:
                cells |= self._dates_in(cells, columns, number)
            if self.settings.lost_backslashes == "restore":
                cells = _with_backslashes(cells)
            problem = reader.problem(number, cells, type(row))
            if self.needs.whole_rows:
                problem = self._with_setup(problem, cells)
            content = self._checked_content(problem)
            # Without an answer, other columns may be what sets two rows apart.
            is_known = problem.answer is not None or problem.setup
            identity = hash(content if is_known else json.dumps(row, sort_keys=True, default=str))
            if self.is_a_test:
                self.variants.add((identity, columns_hash([problem], self.needs.columns)))
            if not problem.prompt or problem.answer is None:
                incomplete.add(number)
            if not (problem.prompt or problem.setup):
                loaded.leave_out("empty_prompt", file, number)
            elif is_a_total(row, problem):
                loaded.leave_out("total", file, number)
            elif identity in self.seen and self.settings.duplicates == "drop":
                self.seen[identity] += 1
                loaded.leave_out("duplicate", file, number)
            else:
                if identity in self.seen:
                    self.further_rows.add(len(loaded.problems))
                self.seen[identity] = self.seen.get(identity, 0) + 1
                if columns.options and columns.answer and self._needs_letter(problem, columns):
                    cell = value_at(cells, columns.answer)
                    own = options.read_options(columns.options_in(cells))
                    self.with_options.append((len(loaded.problems), own, cell if type(cell) is int else problem.answer))
                loaded.problems.append(problem)

    def _dates_in(self, cells: dict[str, Any], columns: Columns, number: int) -> dict[str, str]:
        """The dates among the cells that are read, without their midnight, if they are meant as dates."""
        dated = {
            name: cell
            for name, cell in cells.items()
            if type(cell) is DateCell and (name,) in (*columns.paths, *columns.options)
        }
        if dated and not (self.settings.dates or self.loaded.doubts):
            self.loaded.doubts.append(
                f"Row {number} holds a date as its {min(dated)}, which is what Excel makes of a fraction such as 1/2. "
                "Format the column as text, and type it again. If it is a date, set data.dates=true."
            )
        return {name: cell.removesuffix(" 00:00:00") for name, cell in dated.items() if self.settings.dates}

    def _with_setup(self, problem: Problem, cells: dict[str, Any]) -> Problem:
        """Equal rows without an answer are further games, which a reset makes different. They are numbered."""
        written = _as_written(cells)
        self.games[written] += problem.answer is None
        return replace(problem, setup=written if self.games[written] < 2 else f"{written} {self.games[written]}")

    def _with_late_columns(self, reader: RowReader, cells: dict[str, Any]) -> RowReader:
        """A reader for a row that has a column, such as its tools, which the file's first rows lacked."""
        columns = ColumnFinder([cells], reader.file, self.settings, lenient=True).with_further_parts(reader.columns)
        self.loaded.parts[-1] = columns, list(cells)
        return replace(reader, columns=columns)

    def _needs_letter(self, problem: Problem, columns: Columns) -> bool:
        if self.settings.raw_answer or self.needs.letters is not None:
            return not self.settings.raw_answer and bool(self.needs.letters)
        return options.shown(columns.options_in(problem.columns)) in problem.question

    def _checked_content(self, problem: Problem) -> str:
        content = _content(problem)
        if not content.isascii() and _SURROGATE.search(content):
            raise UsageError(f"{problem.place} holds half of a Unicode character (a lone \\ud800-\\udfff). Remove it.")
        if not content.replace("\0", "").isprintable() and _LOST_BACKSLASH.search(content):
            self.mangled.append(problem)
        return content

    @property
    def questions(self) -> list[tuple[options.Options, Any]]:
        return [(own, answer) for _, own, answer in self.with_options]

    def finished(self, elsewhere: Callable[[], int | None]) -> ProblemSet:
        """Reads the answers that only all rows together show the meaning of."""
        loaded = self.loaded
        meaning, are_mmlus = self.settings.option_answers, loaded.columns.are_mmlus
        letters, doubt = options.as_letters(self.questions, meaning, are_mmlus, elsewhere)
        loaded.doubts += filter(None, [doubt])
        for (place, _, _), letter in zip(self.with_options, letters, strict=True):
            if letter:
                loaded.problems[place] = replace(loaded.problems[place], answer=letter)
        if not self.settings.raw_answer:
            loaded.problems, doubt = with_decimal_points(
                loaded.problems, self.settings.decimal_comma, self.has_semicolons
            )
            loaded.doubts += filter(None, [doubt])
        if self.mangled and not self.settings.lost_backslashes:
            loaded.doubts.append(
                f"{len(self.mangled)} rows hold control characters (first, row {self.mangled[0].row}), which is what "
                "JSON makes of \\frac or \\times with one backslash. Double it, or set data.lost_backslashes=restore. "
                "If they are meant, set it to keep."
            )
        are_copies = sum(identity in self.seen for identity, _ in self.variants) == len(self.seen)
        if self.is_a_test and are_copies and len(self.seen) > 1 and len(counts := set(self.seen.values())) == 1:
            loaded.rows_for_each = counts.pop()
            loaded.problems = [each for place, each in enumerate(loaded.problems) if place not in self.further_rows]
            del loaded.left_out["duplicate"]
        return loaded


def ticket(key: str, seed: int) -> str:
    """A prompt's lot, drawn from its content, so that adding or reordering rows moves few problems."""
    return hashlib.blake2b(f"{seed}{key}".encode(), digest_size=8).hexdigest()


@dataclass(frozen=True)
class StoredSplit:
    """What a run has kept of a task's training data, so that no later reading moves a held-out row into training."""

    is_of: Callable[[str], bool]  # whether the problems with this fingerprint are the run's
    held_out: bool
    tickets: Collection[str]  # of the held-out prompts, where they are known
    rows_if_same_files: Callable[[], Collection[str] | None]  # the held-out rows, unless the files have changed
    in_the_test: Collection[str]  # the questions that it has left out of training, since its test had them
    is_split_alike: bool  # whether data.holdout and data.seed are as they were


@dataclass(frozen=True)
class Inheritance:
    """What a new fork knows of the data of the runs before it, so that it trains on none of their tests."""

    questions: set[str]  # the hashes of all that they have held out
    rows: Collection[str]  # that the parent held out, if these are its files
    count: int  # of the prompts that the parent held out for this task
    trained: frozenset[str]  # the hashes of their training questions

    def held_out(self, source: ProblemSet, settings: DataSettings, needs_a_test: bool) -> set[str]:
        """The tickets of those that the source has. If they are too few for a test, prompts that are new fill it up."""
        drawn = [ticket(prompt_key(each), settings.seed) for each in source.problems]
        rows = list(zip(drawn, question_hashes(source.problems), map(source.row_id, source.problems), strict=True))
        held = {own for own, hashes, row in rows if row in self.rows or not self.questions.isdisjoint(hashes)}
        if len(held) == len(set(drawn)) > 1:
            raise UsageError(f"{source.source} has only problems that the fork's parent holds out. Name other data.")
        if not needs_a_test or 0 < self.count <= len(held):
            return held
        unseen = set(drawn) - held - {own for own, hashes, _ in rows if not self.trained.isdisjoint(hashes)}
        return held.union(heapq.nsmallest(held_out_count(settings.holdout, len(set(drawn))) - len(held), unseen))


def hold_out(
    problems: list[Problem], share: float, seed: int, tickets: Collection[str] = ()
) -> tuple[list[Problem], list[Problem]]:
    """Training and held-out problems: those with these tickets, or else the lowest. A prompt stays on one side.

    Where all rows have one prompt, it is the reward that draws the problem, and the last rows are held out.
    """
    drawn = [ticket(prompt_key(problem), seed) for problem in problems]
    if len(problems) < 2:
        raise UsageError(
            f"{problems[0].file} has one prompt, so none can be held out. Set data.eval, or eval.every=0. "
            "If it is repeated on purpose, set data.duplicates=keep."
        )
    if len(prompts := set(drawn)) == 1:
        count = held_out_count(share, len(problems))
        return problems[:-count], problems[-count:]
    held = set(tickets or heapq.nsmallest(held_out_count(share, len(prompts)), prompts))
    sides: tuple[list[Problem], list[Problem]] = [], []
    for problem, own in zip(problems, drawn, strict=True):
        sides[own in held].append(problem)
    return sides


def held_out_count(share: float, prompts: int) -> int:
    return min(max(round(share * prompts), 1), MAX_HELD_OUT, prompts - 1)


def subset(problems: list[Problem], limit: int | None, seed: int) -> list[Problem]:
    """At most `limit` problems, in their own order."""
    if limit is None or limit >= len(problems):
        return problems
    seed = derive_seed(seed, "subset")
    chosen = heapq.nsmallest(limit, range(len(problems)), key=lambda index: ticket(prompt_key(problems[index]), seed))
    return [problems[index] for index in sorted(chosen)]
