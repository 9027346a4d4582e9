"""Which runs share a row of a report, and the rows' order, labels and baseline."""

import hashlib
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from grpo_cli.config.keys import Settings
from grpo_cli.errors import UsageError
from grpo_cli.messages import shorten
from grpo_cli.records import mean
from grpo_cli.reporting.stored_run import Fork, Scores, StoredRun, compared_settings, defines_an_experiment
from grpo_cli.runs.folder import RunFolder

_LONGEST_VALUE = 60  # characters, in a label or a table
_MOST_CHANGES = 3  # that a fork's label names
_NUMBER = re.compile(r"(?<==)[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?(?=,|$)")


@dataclass
class Experiment:
    """Runs that differ only in their seed."""

    label: str
    runs: list[StoredRun]
    number: int  # among the report's experiments, which gives it its colour

    @property
    def start(self) -> int:
        return self.runs[0].start

    @property
    def _evaluated_steps(self) -> set[int]:
        """Those at which every seed was evaluated, so that a running sweep mixes no steps."""
        return set.intersection(*(set(run.evaluations) for run in self.runs))

    @property
    def first_step(self) -> int | None:
        """The evaluation that a gain counts from. A fork's goes as far back as its parent's can be compared."""
        return min((step for step in self._evaluated_steps if step <= self.start), default=None)

    @property
    def latest_step(self) -> int | None:
        """The last evaluation that follows some training of its own."""
        return max((step for step in self._evaluated_steps if step > self.start), default=None)

    @property
    def runs_by_seed(self) -> list[list[StoredRun]]:
        """Runs with one seed are no independent tries, and count as one."""
        return _grouped(self.runs, lambda run: run.seeds)

    def by_seed(self, step: int | None) -> list[Scores]:
        return [mean_scores([run.scores(step) for run in runs]) for runs in self.runs_by_seed]

    def figure(self, name: str, step: int | None) -> float | None:
        return mean(run.evaluations[step].get(name) for run in self.runs if step in run.evaluations)


def mean_scores(each: list[Scores]) -> Scores:
    """On the problems that all have."""
    return {p: fmean(scores[p] for scores in each) for p in each[0] if all(p in scores for scores in each)}


def _grouped(runs: Iterable[StoredRun], by: Callable[[StoredRun], Any]) -> list[list[StoredRun]]:
    groups: dict[Any, list[StoredRun]] = defaultdict(list)
    for run in runs:
        groups[by(run)].append(run)
    return list(groups.values())


def experiments_of(runs: list[StoredRun]) -> list[Experiment]:
    groups = _grouped(runs, lambda run: run.experiment)
    return [Experiment(*each, number) for number, each in enumerate(zip(_labels(groups), groups, strict=True))]


def experiments_by_task(experiments: list[Experiment]) -> dict[str, list[Experiment]]:
    """For each task, the experiments that have it, narrowed to it."""
    tasks = sorted({task for experiment in experiments for task in experiment.runs[0].tasks})
    return {
        task: [
            replace(experiment, runs=[run.of_task(task) for run in experiment.runs])
            for experiment in experiments
            if task in experiment.runs[0].tasks
        ]
        for task in tasks
    }


def differing_settings(each: list[Settings], counts: Callable[[str], bool] = defines_an_experiment) -> list[str]:
    keys = filter(counts, dict.fromkeys(key for settings in each for key in settings))
    return [key for key in keys if len({repr(settings.get(key)) for settings in each}) > 1]


def in_order(folders: list[RunFolder]) -> list[RunFolder]:
    """A sweep's runs by the values of their settings. Forks come after their parents, and evaluations last."""
    infos = [folder.info_as_stored() for folder in folders]
    settings = list(map(compared_settings, folders, infos))
    keys = [*differing_settings(settings), "seed"]

    def place(index: int) -> tuple[Any, ...]:
        info, values = infos[index], [*map(settings[index].get, keys), folders[index].path.name]
        return bool(info.get("evaluated_run")), (info.get("forked_from") or {}).get("step", 0), _sortable(values)

    return [folders[index] for index in sorted(range(len(folders)), key=place)]


def _sortable(value: Any) -> tuple[int, Any]:
    """Null, then numbers, then text, in which step-2 comes before step-10, and then lists."""
    if value is None:
        return 0, 0
    if isinstance(value, int | float):
        return 1, value
    if isinstance(value, list):
        return 3, list(map(_sortable, value))
    return 2, [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d{1,18})", str(value)))]


def shown(value: Any) -> str:
    """A setting's value on one short line. If it is cut, a hash tells it from one that differs only in the middle."""
    text = str(value)
    if len(text) <= _LONGEST_VALUE:
        return text.replace("\n", "\\n").replace("\t", "\\t")
    digest = hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:4]
    return f"{shorten(' '.join(text.split()), _LONGEST_VALUE - 20)} #{digest}"


def _values(run: StoredRun, keys: list[str]) -> str:
    return ",".join(f"{key.removesuffix('.name')}={shown(_value(run, key))}" for key in keys)


def _value(run: StoredRun, key: str) -> Any:
    """A part of the user's own goes by its function's or its class's name."""
    target = run.settings.get(f"{key}._target_")
    return str(target).rpartition(":")[2] if target else run.settings.get(key)


def _telling_apart(runs: list[StoredRun], counts: Callable[[str], bool] = defines_an_experiment) -> list[str]:
    """The parts of the user's own that differ, and the fewest further keys that tell the runs apart."""
    differing = differing_settings([run.settings for run in runs], counts)
    naming = [key.removesuffix("._target_") for key in differing if key.endswith("._target_")]
    for key in differing:
        if len({_values(run, [*naming, key]) for run in runs}) > len({_values(run, naming) for run in runs}):
            naming.append(key)
    return naming


def _labels(groups: list[list[StoredRun]]) -> list[str]:
    """Each says where the runs come from, and the settings that set them apart. No two are equal."""
    firsts, sources = [group[0] for group in groups], list(map(_source, groups))
    changes = [key for run in firsts if run.fork for key in _changes(run.fork, run.settings)]
    plain = [run for run in firsts if not (run.fork or run.evaluated_run)]
    plain_keys = _telling_apart(plain) or changes[:1] or ["algo.name"]
    labels = []
    for run, source in zip(firsts, sources, strict=True):
        alike = [other for other, its in zip(firsts, sources, strict=True) if its == source]
        if run.fork:
            keys = list(dict.fromkeys([*_changes(run.fork, run.settings)[:_MOST_CHANGES], *_telling_apart(alike)]))
        elif run.evaluated_run:
            keys = _telling_apart(alike, lambda key: key == "seed" or defines_an_experiment(key))
        else:
            keys = plain_keys
        labels.append(": ".join(filter(None, [source, _values(run, keys)])))
    counts = Counter(labels)
    return [label + f" ({run.folder.path})" * (counts[label] > 1) for label, run in zip(labels, firsts, strict=True)]


def _changes(fork: Fork, settings: Settings) -> list[str]:
    """The keys that a fork has changed. Another algorithm's name stands for all of its keys."""
    keys = [key.removesuffix("._target_") for key in fork.changed if defines_an_experiment(key) and key != "tasks"]
    keys = list(dict.fromkeys(keys))
    if fork.parent_algo in (None, settings["algo.name"]):
        return keys
    return ["algo.name", *(key for key in keys if not key.startswith("algo."))]


def _source(runs: list[StoredRun]) -> str:
    if evaluated := runs[0].evaluated_run:
        return f"eval of {shown(evaluated.name)}"
    parents = list(dict.fromkeys(run.fork.parent for run in runs if run.fork))
    others = f" and {len(parents) - 1} more" * (len(parents) > 1)
    return f"fork of {shown(parents[0].name)}{others} at step {runs[0].start}" if parents else ""


def find_baseline(experiments: list[Experiment], name: str) -> Experiment:
    """The experiment that has this label, or a run in this folder, or else one in a folder of this name."""

    def plain(label: str) -> str:
        """A label has 1e-06 where the user wrote 1e-6."""
        return _NUMBER.sub(lambda number: repr(float(number[0])), label)

    path = os.path.realpath(os.path.expanduser(name))
    for found in (
        [each for each in experiments if plain(each.label) == plain(name)],
        [each for each in experiments if any(os.path.realpath(run.folder.path) == path for run in each.runs)],
        [each for each in experiments if any(run.folder.path.name == name for run in each.runs)],
    ):
        if len(found) == 1:
            return found[0]
    labels = "".join(f"\n  {each.label}" for each in experiments)
    raise UsageError(f"--baseline {name} is no single row of this report. Name a run's folder, or one of:{labels}")
