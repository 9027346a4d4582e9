"""Forks a run: gives a new folder a copy of one checkpoint, from which it then resumes as any run does.

A resume refuses other settings. A fork takes all that keep the adapter's shape, and of its parent's state it drops only
what they make void. It reads nothing of its parent once it has begun.
"""

import json
import os
import re
import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from grpo_cli.config import tasks
from grpo_cli.config.compose import resolved_settings
from grpo_cli.config.keys import DEFAULTS, TASK_KEY
from grpo_cli.config.levels import Level
from grpo_cli.config.root import Config
from grpo_cli.data.problems import Inheritance
from grpo_cli.data.sources import source_hash
from grpo_cli.errors import RunError, UsageError
from grpo_cli.messages import first_line
from grpo_cli.records import TaskName
from grpo_cli.runs import history, migrate
from grpo_cli.runs.folder import RunFolder
from grpo_cli.runs.integrity import CRITIC, IN_USE, PROGRESS, damage_in, foreign_files, write_checksums
from grpo_cli.runs.resuming import changed_code, changed_settings, data_records, stored_level, with_moved_paths
from grpo_cli.system import files
from grpo_cli.tasks.selection import Origin, origin_after

UNFINISHED = "carried", "queued", "pool", "chosen"  # in a checkpoint's state of the sampling
# Changes that leave half-sampled groups as they would have been; and those after which evaluations still compare.
_SAMPLES_ALIKE = re.compile(r"train\.(?!updates)|algo\.(?!collector|window|overlong|budget|rounds)")
_EVALUATES_ALIKE = re.compile(r"seed|train\.|algo\.|rollout\.(?!max_turns|max_obs)|data\.(train|shuffle)|weight")
_SIZES_A_BUDGET = re.compile(r"algo\.budget|train\.updates|rollout\.(prompts|group_size|max_new)|max_new|data\.train")


def is_fork_of(folder: RunFolder, source: Path) -> bool:
    """Whether the folder holds a begun fork of what `--from` names, which need not be there any more."""
    origin = folder.info().get("forked_from") if folder.last_step() else None
    places = [RunFolder(Path(origin["run"])).checkpoint(origin["step"]), Path(origin["run"])] if origin else []
    return source.expanduser().resolve() in places


def settings_to_fork(folder: RunFolder) -> Level:
    """A run's settings, in which a number of updates that was only its algorithm's default stays one."""
    level = stored_level(folder)
    values = level.values
    if values.get("train.updates") == min(values.get("algo.default_updates", 0), values["rollout.prompts"]):
        del values["train.updates"]
    return level


def settings_forked_from(fork: RunFolder) -> Level:
    """Those that a begun fork had of its parent, to which the same command applies as it did then."""
    info, own = fork.info(), stored_level(fork)
    return Level(own.origin, with_moved_paths(info["forked_from"]["settings"], fork, info))


@dataclass(frozen=True)
class Parent:
    """The run and the step that a fork begins from."""

    folder: RunFolder
    step: int

    @classmethod
    def named(cls, source: Path) -> "Parent":
        """By a checkpoint, or by a run's folder for its latest."""
        path = Path(os.path.abspath(source.expanduser()))
        path = path if path.parent.name == "checkpoints" else path.resolve()
        found = re.fullmatch(r"step-(\d+)", path.name) if path.parent.name == "checkpoints" else None
        folder = RunFolder((path.parent.parent if found else path).resolve())
        if not (saved := folder.steps_in("checkpoints")):
            advice = "Name one as RUN/checkpoints/step-N."
            if (path / "adapter_config.json").is_file():
                advice = f"To start a new run from that adapter, write model.adapter={source}"
            raise UsageError(f"--from {source} is no checkpoint of a run. {advice}")
        if found and int(found[1]) not in saved:
            raise UsageError(f"--from {source} is not there. That run has the steps {', '.join(map(str, saved))}.")
        if not folder.info():
            raise UsageError(f"{folder.info_file} is missing. Restore it, or start anew with model.adapter={source}")
        return cls(folder, int(found[1]) if found else saved[-1])

    @property
    def checkpoint(self) -> Path:
        return self.folder.checkpoint(self.step)

    @cached_property
    def info(self) -> dict[str, Any]:
        return self.folder.info()

    @cached_property
    def settings(self) -> dict[str, Any]:
        return stored_level(self.folder).values

    @property
    def origin(self) -> dict[str, Any]:
        """Its own `forked_from`."""
        return self.info.get("forked_from") or {}

    def changes(self, config: Config) -> list[str]:
        """The keys that shape training, and differ."""
        return list(changed_settings(self.settings, resolved_settings(config)))

    def check(self, config: Config) -> None:
        """Refuses a damaged checkpoint, and settings that its adapter does not fit."""
        if fault := damage_in(self.checkpoint, with_state=True):
            raise RunError(f"{fault}.\nFork from another checkpoint.")
        before, now = DEFAULTS | self.settings, resolved_settings(config)
        for key in self.changes(config):
            if key.startswith("model.lora.") or key == "model.adapter":
                raise UsageError(
                    f"A fork goes on with its parent's adapter, which has {key}={before[key]}, and not {now[key]}.\n"
                    "Leave that out, or start a new run."
                )
        if 0 < config.algo.pretrain_steps <= self.step and not self.has_critic:
            raise UsageError(
                "The fork's critic is new, and would get no pretraining: algo.critic.pretrain_steps counts from the "
                f"parent's first step.\nSet it to {self.step + config.algo.pretrain_steps}, or to 0 for none."
            )

    @property
    def has_critic(self) -> bool:
        return (self.checkpoint / CRITIC).is_file()

    @cached_property
    def held_out(self) -> set[str]:
        """The hashes of the questions that it, or any run before it, has held out."""
        evaluations = [self.folder.eval_file(step, ".jsonl") for step in self.folder.steps_in("eval", ".jsonl")]
        own = (migrate.held_out_questions(each, evaluations, name) for name, each in data_records(self.info).items())
        return set(self.origin.get("held_out", "").split()).union(*own)

    @cached_property
    def trained(self) -> frozenset[str]:
        return self.folder.trained_questions()

    def inheritance(self, name: TaskName, config: Config) -> Inheritance:
        """What decides a task's held-out problems, where its data is not read as the parent's was."""
        records, data = data_records(self.info), config.mix[name].data
        files_hash = source_hash(data.train or [], "train")
        same = [own for own in records.values() if files_hash and own.get("data_hash") == files_hash]
        rows = {row for record in same for row in record.get("held_out_rows", {})}
        count = len(set(records.get(name, {}).get("held_out_rows", {}).values()))
        return Inheritance(self.held_out, rows, count, self.trained)


@dataclass(frozen=True)
class Fork:
    """A run that is about to begin from a parent. `facts` are those that its run.json gets of its data and code."""

    parent: Parent
    config: Config
    facts: dict[str, Any]

    @cached_property
    def changed(self) -> list[str]:
        """The keys that differ, and `code` if a file of the user's does, and `tasks` if data has another task."""
        before, now = data_records(self.parent.info), data_records(self.facts)
        data = (
            f"tasks.{name}.data.train" if name else "data.train"
            for name in now
            if name not in self._heirs or not self._reads_alike(before[self._heirs[name]], now[name])
        )
        code = ["code"] if any(changed_code(self.parent.info, self.facts)) else []
        renamed = ["tasks"] if any(old != name for name, old in self._heirs.items()) else []
        return [*self.parent.changes(self.config), *data, *code, *renamed]

    def _reads_alike(self, before: dict[str, Any], now: dict[str, Any]) -> bool:
        stored = self.parent.folder.info_as_stored()
        return migrate.is_same_fingerprint(stored, before["data_fingerprint"], now["data_fingerprint"])

    @cached_property
    def _heirs(self) -> dict[TaskName, TaskName]:
        """For each task that has the data of one of the parent's: that task, and of several its namesake."""

        def is_same(before: dict[str, Any], now: dict[str, Any]) -> bool:
            prompts = [own["data_fingerprint"].partition("-")[0] for own in (before, now)]
            return prompts[0] == prompts[1] or bool(now["data_hash"] and before.get("data_hash") == now["data_hash"])

        before = data_records(self.parent.info)
        found = {
            name: sorted((old for old in before if is_same(before[old], record)), key=lambda old: old != name)
            for name, record in data_records(self.facts).items()
        }
        return {name: olds[0] for name, olds in found.items() if olds}

    def _changes_only(self, harmless: re.Pattern[str]) -> bool:
        return all(harmless.match(_within_its_task(key)) for key in self.changed)

    @property
    def _goes_on_in_its_data(self) -> bool:
        same = {name: name for name in data_records(self.parent.info)}
        is_same_mix = self._heirs == same and same.keys() == data_records(self.facts).keys()
        return is_same_mix and "weight" not in map(_within_its_task, self.changed)

    def record(self) -> dict[str, Any]:
        """What its run.json takes over from the parent's, and `forked_from`."""
        parent, earlier = self.parent, self.parent.origin
        rows = [row for row in history.metrics(parent.folder) if row["step"] <= parent.step]
        drawn = earlier.get("prompts", 0) + (parent.step - earlier.get("step", 0)) * parent.settings["rollout.prompts"]
        kept = ["accepts_doubts"] + ["critic_head_lr"] * parent.has_critic
        kept += ["no_accuracy", "void_until"] * self._changes_only(_EVALUATES_ALIKE)
        origin = {
            "run": str(parent.folder.path),
            "step": parent.step,
            "changed": self.changed,
            "seconds": earlier.get("seconds", 0) + sum(row["step_time"] for row in rows),
            "metrics": next(
                (row for row in rows if row["step"] == parent.step), None if rows else earlier.get("metrics")
            ),
            "prompts": drawn if self._goes_on_in_its_data else 0,  # that count toward train.epochs
            "held_out": " ".join(sorted(parent.held_out)),
            "settings": settings_to_fork(parent.folder).values,
        }
        return {key: parent.info[key] for key in kept if key in parent.info} | {"forked_from": origin}

    def write(self, folder: RunFolder) -> None:
        """Copies the earlier evaluations that still compare, and last the checkpoint, by which the fork has begun."""
        parent, target = self.parent, folder.checkpoint(self.parent.step)
        partial = target.with_name(f".{target.name}.partial")
        left_out = {parent.checkpoint / IN_USE, *foreign_files(parent.checkpoint)}
        try:
            for suffix in (".jsonl", ".json") if self._changes_only(_EVALUATES_ALIKE) else ():
                for step in (step for step in parent.folder.steps_in("eval", suffix) if step < parent.step):
                    folder.eval_file(step).parent.mkdir(exist_ok=True)
                    shutil.copyfile(parent.folder.eval_file(step, suffix), folder.eval_file(step, suffix))
            for file in (file for file in parent.checkpoint.rglob("*") if file.is_file() and file not in left_out):
                (copy := partial / file.relative_to(parent.checkpoint)).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, copy)
            if damage_in(partial, with_state=True):
                raise RunError(f"{parent.checkpoint} was pruned or changed as it was copied. Fork from another.")
            progress = migrate.progress(json.loads((partial / PROGRESS).read_bytes()), parent.checkpoint)
            files.write_rows(partial / PROGRESS, [self._adapted(progress)])
            if "data.chat_template" in map(_within_its_task, self.changed) and not self.config.model.adapter:
                for file in (
                    file for file in partial.iterdir() if file.is_file() and not file.name.startswith("adapter_")
                ):
                    file.unlink()  # the tokenizer, with the parent's template
            write_checksums(partial)
            files.publish(partial, target)
        except OSError as error:
            raise RunError(f"{parent.checkpoint} could not be copied: {first_line(error)}") from None

    def _adapted(self, progress: dict[str, Any]) -> dict[str, Any]:
        """The parent's progress, without what the fork's settings make void."""
        state, keys = progress["collector"], set(map(_within_its_task, self.changed))
        if not self._changes_only(_SAMPLES_ALIKE) or self.parent.step <= (self.parent.info.get("reread_at") or 0):
            progress["backlog"], state = 0, {name: own for name, own in state.items() if name not in UNFINISHED}
        if any(map(_SIZES_A_BUDGET.match, keys)):
            state.pop("token_budget", None)
        if "selectors" in state:
            before, now = data_records(self.parent.info), data_records(self.facts)
            same_rows = [
                name or "" for name in before.keys() & now.keys() if _rows_of(before[name]) == _rows_of(now[name])
            ]
            kept = () if "rollout.selector._target_" in keys else same_rows
            state["selectors"] = {name: own for name, own in state["selectors"].items() if name in kept}
        if not self._goes_on_in_its_data:
            state["origin"] = self._origin(state)
        return progress | {"collector": state}

    def _origin(self, state: dict[str, Any]) -> Origin:
        """Each task goes on where the parent was in its data, or at the start of new data.

        One that the parent did not train on keeps any place that it had before that.
        """
        own = tasks.own_settings(tasks.expanded(self.parent.settings))
        before = origin_after(state, {name: own[name]["weight"] for name in sorted(own)} or {None: 1.0})
        draws, names = dict(before["draws"]), dict(before["names"])
        for name in data_records(self.facts):
            if name in self._heirs:
                old = self._heirs[name]
                draws[name or ""] = before["draws"].get(old or "", 0)
                names[name or ""] = before["names"].get(old or "", old)
            elif name in data_records(self.parent.info):
                draws[name or ""] = 0
        return Origin(position=before["position"], draws=draws, names=names)


def _rows_of(record: dict[str, Any]) -> list[Any]:
    """What decides the list of a task's training problems."""
    return [record.get(name) for name in ("data_fingerprint", "in_the_test")] + [set(record["held_out_rows"])]


def _within_its_task(key: str) -> str:
    return found["key"] if (found := TASK_KEY.fullmatch(key)) else key
