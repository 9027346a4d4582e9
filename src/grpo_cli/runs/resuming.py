"""Takes a stored run up again: finds its files if they have moved, and the step to go on from.

It refuses settings, data or code that would make it a different run.
"""

import glob
import logging
import os
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from grpo_cli.config import tasks
from grpo_cli.config.compose import resolved_settings
from grpo_cli.config.keys import DEFAULTS, TASK_KEY, Settings, has_tag, names_functions, setting_of
from grpo_cli.config.levels import Level
from grpo_cli.config.root import Config
from grpo_cli.data.problems import StoredSplit
from grpo_cli.data.sources import source_hash
from grpo_cli.errors import UsageError
from grpo_cli.messages import shorten, warn_once
from grpo_cli.records import TaskName
from grpo_cli.redaction import is_secret_name
from grpo_cli.runs import history, migrate
from grpo_cli.runs.folder import RunFolder, choose_run_dir
from grpo_cli.runs.integrity import check_checkpoint, damage_in
from grpo_cli.settings import PATH, PATH_OR_HUB_ID, as_list
from grpo_cli.system import in_memory

log = logging.getLogger(__name__)
_NOT_SET = "(not set)"
_OF_THE_ONE_TASK = "data.", "reward.", "tools", "env"


def stored_split(folder: RunFolder, name: TaskName, config: Config) -> StoredSplit | None:
    """What the run has kept of a task's training data, or None if it never trained on that task."""
    info = folder.info_if_readable()
    record = info if name is None and "tasks" not in info else info.get("tasks", {}).get(name)
    if not record:
        return None
    prefix = f"tasks.{name}.data." if name else "data."
    before, now = (tasks.expanded(DEFAULTS | each) for each in (folder.settings(), resolved_settings(config)))
    changed = {key.removeprefix(prefix) for key in now if key.startswith(prefix) and before.get(key) != now[key]}
    rows, data = record.get("held_out_rows", {}), config.mix[name].data

    def rows_if_same_files() -> Collection[str] | None:
        """Other settings, or less room for a prompt, would also give other problems."""
        limits = [key for key in now if key.endswith("eval.max_new_tokens")]
        if changed - {"train", "eval"} or any(before.get(key) != now[key] for key in limits):
            return None
        if record.get("data_hash"):
            return rows if source_hash(data.train or [], "train") == record["data_hash"] else None
        sampled = [folder.samples_file(step) for step in folder.steps_in("samples", ".jsonl")]
        return migrate.held_out_rows(folder.info_as_stored(), folder.eval_file(0, ".jsonl"), sampled, data)

    is_split_alike = not changed & {"holdout", "seed"}
    tickets = set(rows.values()) if is_split_alike else ()
    is_of = partial(migrate.is_same_fingerprint, folder.info_as_stored(), record["data_fingerprint"])
    return StoredSplit(
        is_of, record["held_out"], tickets, rows_if_same_files, set(record.get("in_the_test", ())), is_split_alike
    )


def accepted_splits(folder: RunFolder, name: TaskName, config: Config) -> list[str]:
    """The task's splits that the run has already read one way, where a new run would be asked which."""
    if not folder.info_if_readable().get("accepts_doubts"):
        return []
    prefix = f"tasks.{name}.data." if name else "data."
    before, now = (tasks.expanded(DEFAULTS | each) for each in (stored_level(folder).values, resolved_settings(config)))
    return [
        split for split, key in (("train", "train"), ("test", "eval")) if before.get(prefix + key) == now[prefix + key]
    ]


@dataclass(frozen=True)
class ResumePoint:
    step: int  # 0 for a new run
    is_finished: bool  # whether nothing is left to do


def resume_point(folder: RunFolder, config: Config, facts: dict[str, Any], reread: Collection[TaskName]) -> ResumePoint:
    """Where `train` goes on from. A run without a checkpoint has nothing to lose, and starts again under any settings.

    `facts` are those that run.json would now get. `reread` has the tasks whose unchanged files give other problems.
    """
    folder.check_free_for("train")
    step, status, train = folder.last_step(), folder.info().get("status"), config.train
    if not step:
        if status == "finished" or (status == "interrupted" and history.metrics(folder)):
            raise UsageError(
                f"{folder.path} is a run whose checkpoints are gone. Put one back into {folder.path / 'checkpoints'}, "
                "or choose another run.dir."
            )
        return ResumePoint(0, False)
    _check_same_run(folder, resolved_settings(config), facts, reread)
    gave_up = history.is_out_of_patience(folder, step, config.eval, config.algo.pretrain_steps)
    is_finished = (step >= train.steps or gave_up) and status == "finished"
    if step > train.steps and not is_finished:
        way_out = "Raise train.epochs" if train.epochs else f"Set train.steps to {step} or more"
        raise UsageError(f"{folder.path} is unfinished at step {step}. {way_out}.")
    if not is_finished or damage_in(folder.checkpoint(step), with_state=False):
        check_checkpoint(folder, step, with_state=True)
    return ResumePoint(step, is_finished)


def _check_same_run(folder: RunFolder, settings: Settings, facts: dict[str, Any], reread: Collection[TaskName]) -> None:
    stored = folder.info()
    as_stored, base = folder.info_as_stored(), stored.get("base_model", {})
    before = migrate.as_resumed(folder.settings(), settings, as_stored)
    if _may_have_moved(before["model.name"], settings["model.name"], base, facts["base_model"]):
        before["model.name"] = settings["model.name"]
    for key in "model.adapter", "algo.critic.init":  # only a new run reads their weights
        if before.get(key) and settings.get(key) and _is_gone_to(before[key], settings[key]):
            before[key] = settings[key]
    differences = [
        *(
            f"{key}: {shorten(str(old), 200)} -> {shorten(str(new), 200)}"
            for key, (old, new) in changed_settings(before, settings).items()
        ),
        *changed_base(base, facts["base_model"]),
        *_changed_teacher(stored.get("teacher"), facts.get("teacher")),
        *_changed_data(stored, facts, reread, partial(migrate.is_same_fingerprint, as_stored)),
        *(
            f"reward.model: the weights of {name} differ ({then} -> {now})"
            for name, then in stored.get("reward_models", {}).items()
            if (now := facts["reward_models"].get(name, then)) != then
        ),
        *changed_code(stored, facts),
    ]
    if not differences and not reread and stored.get("rows_hash") not in (None, facts["rows_hash"]):
        differences.append("data.train: its columns differ, which your advantage or selector gets")
    if differences:
        raise UsageError(
            f"{folder.path} holds a run with other settings:\n  " + "\n  ".join(dict.fromkeys(differences)) + "\n"
            f"To resume, undo that (--config {folder.config_file} has the settings). Or choose another run.dir.\n"
            f"To go on under the new ones, fork it there with --from {folder.checkpoint(folder.last_step())}"
        )


def changed_base(stored: dict[str, Any], now: dict[str, Any], key: str = "model.name") -> Iterator[str]:
    """The parts of the base model that differ, of those that both records have a hash of."""
    for part in "weights", "config", "tokenizer", "chat_template":
        if stored.get(part) and now[part] and stored[part] != now[part]:
            differ = "differ" if part == "weights" else "differs"
            yield f"{key}: the {part.replace('_', ' ')} of {now['name']} {differ} ({stored[part]} -> {now[part]})"
    if stored.get("revision") and now["revision"] not in (None, stored["revision"]) and not now["weights"]:
        yield f"model.revision: {stored['revision']} -> {now['revision']}"


def _changed_teacher(stored: dict[str, Any] | None, now: dict[str, Any] | None) -> Iterator[str]:
    """A teacher may move to another folder or address. One on a server is known only by its model's name."""
    if not (stored and now):
        return
    names = [each.get("served") or each["name"] for each in (stored, now)]
    if stored.get("served") != now.get("served"):
        yield f"algo.teacher: {' -> '.join(names)}, of which a server's cannot be shown to be the same"
    elif "served" not in now:
        yield from changed_base(stored, now, "algo.teacher")
        if names[0] != names[1] and not (stored["weights"] and now["weights"]):
            yield f"algo.teacher: {' -> '.join(names)}"
        if stored["adapter"] != now["adapter"]:
            yield f"algo.teacher: its adapter differs ({stored['adapter']} -> {now['adapter']})"


def _may_have_moved(old_name: str, name: str, stored: dict[str, Any], now: dict[str, Any]) -> bool:
    """Whether the base's content decides, and not its name. A run that stored no hash has only the folder's name."""
    return bool(stored.get("weights") and now["weights"]) or _is_gone_to(old_name, name)


def _is_gone_to(old: str, new: str) -> bool:
    return Path(old).is_absolute() and not Path(old).exists() and Path(old).name == Path(new).name


def changed_settings(stored: Settings, settings: Settings) -> dict[str, tuple[Any, Any]]:
    """The old and the new value of each setting that shapes training, and differs."""
    changed = {}
    before, now = _shaping_training(DEFAULTS | stored), _shaping_training(DEFAULTS | settings)
    for key in before | now:
        old, new = before.get(key, _NOT_SET), now.get(key, _NOT_SET)
        of_task = TASK_KEY.fullmatch(key)
        weight = f"tasks.{of_task['task']}.weight" if of_task else key
        if key != weight and (weight not in before or weight not in now):
            continue  # a whole task was added or taken away, which its weight shows
        if not of_task and key.startswith(_OF_THE_ONE_TASK) and (_is_a_mix(stored) or _is_a_mix(settings)):
            continue  # and so was the one task of a run without a mix
        if _comparable(key, old) != _comparable(key, new):
            changed[key] = old, new
    return changed


def _is_a_mix(settings: Settings) -> bool:
    return any(map(TASK_KEY.fullmatch, settings))


def _shaping_training(settings: Settings) -> Settings:
    """The settings that may not change: not those of a task that is only evaluated, nor defaults that no task takes."""
    own = tasks.own_settings(settings)
    idle = tuple(f"tasks.{name}." for name, task in own.items() if task["weight"] == 0)
    if own:
        idle += _OF_THE_ONE_TASK
    return {
        key: value
        for key, value in tasks.expanded(settings).items()
        if not key.startswith(idle) and not ((setting := setting_of(key)) and setting.may_change)
    }


def _comparable(key: str, value: Any) -> Any:
    """The value without the place of a user's file or server, which may move: a file's name and content count."""
    if is_secret_name(key.rpartition(".")[2]):
        return None  # a key may be replaced
    if names_functions(key):
        return [
            "a server" if re.search(r"://|^\$\{", str(each)) else str(each).rpartition("/")[2]
            for each in as_list(value)
        ]
    return value


def data_records(info: dict[str, Any]) -> dict[TaskName, dict[str, Any]]:
    """What a run.json has of each trained task's data."""
    return info.get("tasks", {None: info})


def _changed_data(
    stored: dict[str, Any], facts: dict[str, Any], reread: Collection[TaskName], is_same: Callable[[str, str], bool]
) -> Iterator[str]:
    before, now = data_records(stored), data_records(facts)
    for name in sorted(before.keys() & now.keys() - set(reread), key=str):
        if not is_same(old := before[name]["data_fingerprint"], new := now[name]["data_fingerprint"]):
            yield f"{f'tasks.{name}.' if name else ''}data.train: its problems differ ({old} -> {new})"


def changed_code(stored: dict[str, Any], facts: dict[str, Any]) -> Iterator[str]:
    """The files that the settings name are matched by their order, and those that they import by their names."""
    for old, new in zip(stored.get("code", []), facts["code"], strict=False):
        if old["sha256"] != new["sha256"]:
            yield f"{new['file']}: the file has changed"
    for new in facts["imported_code"]:
        namesakes = [old for old in stored.get("imported_code", []) if Path(old["file"]).name == Path(new["file"]).name]
        if namesakes and new["sha256"] not in [old["sha256"] for old in namesakes]:
            yield f"{new['file']}: the file has changed"


def adapter_of_resumed(settings: Settings) -> tuple[str | None, Path] | None:
    """If these settings resume a run: the adapter that it began from, and its own latest checkpoint."""
    folder = RunFolder(choose_run_dir(settings["run.dir"], "train"))
    return (folder.settings().get("model.adapter"), folder.checkpoint(step)) if (step := folder.last_step()) else None


def stored_level(folder: RunFolder) -> Level:
    """A run's config.yaml as a level of settings. Rows that it was given in Python are at hand again."""
    in_memory.restore_rows(folder.path / "data")
    return Level(str(folder.config_file), with_moved_paths(folder.settings(), folder, folder.info_if_readable()))


def checkpoint_level(run: RunFolder, checkpoint: str | None) -> Level:
    """A stored run's settings, with one of its checkpoints as the adapter."""
    level = stored_level(run)
    level.values["model.adapter"] = str(history.find_checkpoint(run, checkpoint or "last"))
    # How the run sampled and logged belongs to the machine that it ran on.
    level.values = {key: value for key, value in level.values.items() if not key.startswith(("sampler.", "logger."))}
    return level


def with_moved_paths(settings: Settings, folder: RunFolder, info: dict[str, Any]) -> Settings:
    """The stored settings, where each path that is gone is replaced by the one that lies as it did from the run."""
    origin = info.get("folder")
    if not origin or origin == str(folder.path):
        return settings

    def found(value: Any, separator: str) -> Any:
        if isinstance(value, list):
            return [found(each, separator) for each in value]
        if not isinstance(value, str) or not os.path.isabs(value) or _exists(value, separator):
            return value
        moved = os.path.normpath(folder.path / os.path.relpath(value, origin))
        if not _exists(moved, separator):
            return value
        warn_once(log, f"{value} has moved with the run, to {moved}", logging.INFO)
        return moved

    paths = {key: "@" for key in settings if has_tag(key, PATH) or has_tag(key, PATH_OR_HUB_ID)}
    separators = paths | {key: ":" for key in settings if names_functions(key)}
    return settings | {key: found(settings[key], separator) for key, separator in separators.items()}


def _exists(path: str, separator: str) -> bool:
    """A split or a function's name may follow the separator."""
    return (
        os.path.exists(path) or os.path.exists(path.rpartition(separator)[0]) or bool(glob.glob(path, recursive=True))
    )
