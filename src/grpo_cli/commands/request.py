"""What is asked of a command, by a command line or by Python: composes its config, and runs its one job."""

import gc
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grpo_cli.config.checks import SCHEMA, check_evaluation, check_training, only_read
from grpo_cli.config.compose import compose
from grpo_cli.config.keys import Settings, flatten, may_hold_a_secret
from grpo_cli.config.levels import Level, from_file, split_argument
from grpo_cli.config.root import Config
from grpo_cli.errors import UsageError
from grpo_cli.records import Metrics
from grpo_cli.redaction import is_masked
from grpo_cli.runs import migrate
from grpo_cli.runs.folder import RunFolder, choose_run_dir, copy_of
from grpo_cli.runs.forking import Parent, is_fork_of, settings_forked_from, settings_to_fork
from grpo_cli.runs.resuming import adapter_of_resumed, checkpoint_level, stored_level

Result = dict[str, Any]  # what --json prints


@dataclass(frozen=True)
class DryRun:
    """The machine that a dry run plans for, where it is not this one."""

    card: str | None = None
    ranks: int = 1


@dataclass(frozen=True)
class Request:
    command: str
    arguments: list[str]
    files: Sequence[Path | Level] = ()
    config_dirs: Sequence[Path] = ()
    config_name: str | None = None
    from_checkpoint: Path | None = None
    checkpoint: str | None = None
    completions: Path | None = None
    min_accuracy: float | None = None

    @property
    def run_argument(self) -> list[str]:
        """RUN, if one was given. A sweep's folders have = in their names."""
        first = self.arguments[0] if self.arguments and self.command in ("rollout", "eval") else None
        return [first] if first and (os.path.isdir(first) or not ("=" in first or re.match(r"~[^/]", first))) else []

    @property
    def overrides(self) -> list[str]:
        return self.arguments[len(self.run_argument) :]

    @property
    def _run_folder(self) -> RunFolder | None:
        return RunFolder.of_training(Path(self.run_argument[0])) if self.run_argument else None

    def compose(self) -> Config:
        """The config, before the checks of what the command would do with it."""
        run, (forked, base) = self._run_folder, self._forked()
        if self.checkpoint and not run:
            raise UsageError("--checkpoint picks one of a run's checkpoints. Name the run folder first.")
        if self.checkpoint == "all" and (self.command != "eval" or self.completions or self.min_accuracy is not None):
            raise UsageError("--checkpoint all is for `grpo eval`, without --completions and --min-accuracy.")
        if run:
            which = None if self.checkpoint == "all" else self.checkpoint
            base = stored_level(run) if self.completions else checkpoint_level(run, which)

        def resumed(settings: Settings) -> tuple[str | None, Path] | None:
            if forked:
                return forked.settings.get("model.adapter"), forked.checkpoint
            return adapter_of_resumed(settings) if self.command == "train" else None

        files = list(map(_file_or_runs_level, self.files))
        only_evaluates = self.command == "eval"
        return compose(
            self.overrides, files, self.config_dirs, base, self.config_name, migrate.level, only_evaluates, resumed
        )

    def _forked(self) -> tuple[Parent | None, Level | None]:
        """The checkpoint that a fork goes on from, and the settings below its own. Once begun it has both itself."""
        if not self.from_checkpoint:
            return None, None
        in_files = [(each if isinstance(each, Level) else from_file(each.expanduser())).values for each in self.files]
        named = [level.get("run.dir") for level in (*in_files, dict(map(split_argument, self.overrides)))]
        place = choose_run_dir(next(filter(None, reversed(named)), None), "train").expanduser().absolute()
        begun = (RunFolder(path) for path in (place, *sorted(place.glob("*=*"))))  # a sweep's jobs are inside
        own = next((folder for folder in begun if is_fork_of(folder, self.from_checkpoint)), None)
        if own and (own.path == place or not self.from_checkpoint.expanduser().exists()):
            return Parent(own, own.last_step()), settings_forked_from(own)
        parent = Parent.named(self.from_checkpoint)
        return parent, settings_to_fork(parent.folder)

    def checked_config(self) -> Config:
        config = self.compose()
        check_evaluation(config)
        if self.command == "train":
            check_training(config)
        _check_no_secret_is_masked(config, self.command)
        deciding = [task.correctness(name) for name, task in config.mix.items()]
        if self.min_accuracy is not None and all(each.doubt for each in deciding):
            raise UsageError(f"--min-accuracy needs a reward that decides what is correct. {deciding[0].doubt}")
        if self.run_argument and not self.completions and config.model.adapter is None:
            raise UsageError("model= discards the run's checkpoint. Use model.name for its base, or leave RUN out.")
        return config

    def run(self, dry: DryRun | None = None, on_step: Callable[[Metrics], object] | None = None) -> Result:
        config = self.checked_config()
        if self.completions:
            from grpo_cli.commands.grade import grade_file

            return self._gate(grade_file(config, self.completions.expanduser(), bool(dry)))
        if self.command == "fetch":
            from grpo_cli.commands.fetch import fetch

            return fetch(config)
        with _importing_torch():
            from grpo_cli.commands import sample, train

        if self.command == "train":
            return train.train(config, dry, self.from_checkpoint, on_step)
        if self.command == "rollout":
            return sample.rollout(config, dry, self._run_folder)
        return self._gate(sample.eval_model(config, dry, self._run_folder, self.checkpoint == "all"))

    def _gate(self, result: Result) -> Result:
        """Passes only on an accuracy that is known, and that would hold if all the rows left out were wrong."""
        if self.min_accuracy is None or "accuracy" not in result:
            return result  # a dry run has none, nor has any rank but the first
        if result["accuracy"] is None:
            message = f"There is no accuracy for --min-accuracy to go by. {result['no_accuracy']}"
            return result | {"status": "failed", "error": message, "exit_code": 1 if result["ungraded"] else 2}
        judged, left_out = result["judged_problems"], sum(result.get("left_out", {}).values())
        if (least := result["accuracy"] * (judged / (judged + left_out))) >= self.min_accuracy:
            return result
        counting = f" with the {left_out} rows that were left out counted as wrong" if left_out else ""
        message = f"The accuracy, {least:.4f}{counting}, is below --min-accuracy {self.min_accuracy}."
        return result | {"status": "below_min_accuracy", "error": message, "exit_code": 3}


def _check_no_secret_is_masked(config: Config, command: str) -> None:
    """A run's config.yaml has a mask in place of any secret that was typed."""
    for key, value in only_read(flatten(SCHEMA.dump_python(config))).items():
        is_used = command == "train" or not key.startswith("algo.")
        if is_used and may_hold_a_secret(key, value) and is_masked(key.rpartition(".")[2], value):
            raise UsageError(f"{key} held a secret, which was not stored. Give it again, best as ${{oc.env:NAME}}.")


@contextmanager
def _importing_torch() -> Iterator[None]:
    """Pauses the garbage collector. What torch imports lives for ever, so looking through it only costs time."""
    is_first = "torch" not in sys.modules
    gc.disable()
    try:
        yield
    finally:
        if is_first:
            gc.freeze()
        gc.enable()


def _file_or_runs_level(file: Path | Level) -> Path | Level:
    """A run's config.yaml may have a copy that stands in for it, and paths that have moved with the run."""
    if isinstance(file, Level):
        return file
    path = Path(os.path.abspath(file.expanduser()))
    is_a_runs = path.name == "config.yaml" and (copy_of(path).exists() or RunFolder(path.parent).last_step())
    return stored_level(RunFolder(path.parent)) if is_a_runs else file
