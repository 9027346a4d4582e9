"""From a command line to the one job that it means: here, on several ranks, or as a sweep."""

import gc
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from grpo_cli.cli import launch, outcome
from grpo_cli.cli.outcome import Result
from grpo_cli.cli.stored_runs import checkpoint_level
from grpo_cli.config import sweep
from grpo_cli.config.checks import SCHEMA, check_evaluation, check_training, only_read
from grpo_cli.config.compose import compose, resolved_settings
from grpo_cli.config.keys import flatten, may_hold_a_secret, nest
from grpo_cli.config.levels import Level, split_argument
from grpo_cli.config.root import Config
from grpo_cli.errors import UsageError
from grpo_cli.redaction import is_masked
from grpo_cli.runs import migrate
from grpo_cli.runs.folder import RunFolder, choose_run_dir, copy_of
from grpo_cli.runs.resuming import adapter_of_resumed, stored_level


@dataclass(frozen=True)
class Invocation:
    command: str
    arguments: list[str]
    files: list[Path]
    config_dirs: list[Path]
    dry_run: bool = False
    sweep: bool = False
    index: int | None = None
    nproc: int = 1
    checkpoint: str | None = None
    completions: Path | None = None
    min_accuracy: float | None = None
    card: str | None = None
    config_name: str | None = None
    cfg: str | None = None

    def respond(self, as_json: bool) -> int:
        return outcome.respond(self.command, self.run, as_json)

    def run(self) -> Result:
        if self.card is not None and (not self.dry_run or self.completions):
            raise UsageError("--card names the GPU that a dry run plans a model's memory for. Add --dry-run.")
        if self.sweep and self.cfg and self.index is None:
            raise UsageError("--cfg prints the settings of one job. Add --index N, or leave -m out.")
        if self.sweep:
            return self._sweep()
        if self.index is not None:
            raise UsageError("--index picks a job of a sweep. Add -m.")
        config = self._compose()
        if self.cfg:
            run_dir = {"run.dir": config.run.dir} if config.run.dir else {}
            return {"status": "config", "config": nest(run_dir | resolved_settings(config))}
        if self.nproc > 1 and not self.dry_run and not self.completions:
            return launch.on_ranks(replace(self, nproc=1)._command_line(), self.nproc)
        return self._gate(self._job(config))

    @property
    def _run_argument(self) -> list[str]:
        """RUN, if one was given. A sweep's folders have = in their names."""
        first = self.arguments[0] if self.arguments and self.command in ("rollout", "eval") else None
        return [first] if first and (os.path.isdir(first) or not ("=" in first or re.match(r"~[^/]", first))) else []

    @property
    def _overrides(self) -> list[str]:
        return self.arguments[len(self._run_argument) :]

    @property
    def _run_folder(self) -> RunFolder | None:
        return RunFolder.of_training(Path(self._run_argument[0])) if self._run_argument else None

    def _compose(self) -> Config:
        run = self._run_folder
        if self.checkpoint and not run:
            raise UsageError("--checkpoint picks one of a run's checkpoints. Name the run folder first.")
        base = None
        if run:
            base = stored_level(run) if self.completions else checkpoint_level(run, self.checkpoint)
        files = list(map(_file_or_runs_level, self.files))
        config = compose(
            self._overrides,
            files,
            self.config_dirs,
            base,
            self.config_name,
            migrate.level,
            self.command == "eval",
            adapter_of_resumed if self.command == "train" else lambda _: None,
        )
        if self.cfg:
            return config
        check_evaluation(config)
        if self.command == "train":
            check_training(config)
        _check_no_secret_is_masked(config, self.command)
        deciding = [task.correctness(name) for name, task in config.mix.items()]
        if self.min_accuracy is not None and all(each.doubt for each in deciding):
            raise UsageError(f"--min-accuracy needs a reward that decides what is correct. {deciding[0].doubt}")
        if run and not self.completions and config.model.adapter is None:
            raise UsageError("model= discards the run's checkpoint. Use model.name for its base, or leave RUN out.")
        return config

    def _job(self, config: Config) -> Result:
        if self.completions:
            from grpo_cli.commands.grade import grade_file

            return grade_file(config, self.completions.expanduser(), self.dry_run)
        if self.command == "fetch":
            from grpo_cli.commands.fetch import fetch

            return fetch(config)
        with _importing_torch():
            from grpo_cli.commands import train
            from grpo_cli.commands.planning import DryRun
            from grpo_cli.commands.sample import eval_model, rollout

        dry_run = DryRun(self.card, self.nproc) if self.dry_run else None
        if self.command == "train":
            return train.train(config, dry_run)
        job = rollout if self.command == "rollout" else eval_model
        return job(config, dry_run, self._run_folder)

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

    def _sweep(self) -> Result:
        for name in "WANDB_RUN_ID", "WANDB_NAME":  # which name one run, and would make all jobs one
            os.environ.pop(name, None)
        jobs = sweep.expand(self._overrides)
        named_dir = [argument for argument in self._overrides if split_argument(argument)[0] == "run.dir"]
        single = replace(self, sweep=False, index=None)

        def invocation(job: sweep.Job, run_dir: list[str]) -> Invocation:
            return replace(single, arguments=self._run_argument + job.arguments + run_dir)

        if self.index is not None and self.index >= len(jobs):
            raise UsageError(f"--index {self.index} is past the end: the sweep has {len(jobs)} jobs, counted from 0.")
        jobs = jobs if self.index is None else [jobs[self.index]]
        # All are checked first, so that a mistake in the last does not surface hours later.
        configs = [invocation(job, named_dir)._compose() for job in jobs]
        root = choose_run_dir(configs[0].run.dir, self.command, sweep=True)
        invocations = {job.name: invocation(job, [f"run.dir={root / job.name}"]) for job in jobs}
        if self.index is not None:
            return invocations[jobs[0].name].run()
        if "RANK" in os.environ:
            raise UsageError("Under torchrun a sweep needs --index. Or let grpo start the ranks, with --nproc.")
        return launch.in_turn({name: job._command_line() for name, job in invocations.items()}, root)

    def _command_line(self) -> list[str]:
        options = [("--config", file) for file in self.files] + [("--config-dir", path) for path in self.config_dirs]
        single = {
            "--checkpoint": self.checkpoint,
            "--completions": self.completions,
            "--min-accuracy": self.min_accuracy,
            "--card": self.card,
            "--config-name": self.config_name,
        }
        given = [f"{name}={value}" for name, value in [*options, *single.items()] if value is not None]
        if self.nproc > 1:
            given.append(f"--nproc={self.nproc}")
        if self.dry_run:
            given.append("--dry-run")
        return [self.command, *self.arguments, *given]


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


def _file_or_runs_level(file: Path) -> Path | Level:
    """A run's config.yaml may have a copy that stands in for it, and paths that have moved with the run."""
    path = Path(os.path.abspath(file.expanduser()))
    is_a_runs = path.name == "config.yaml" and (copy_of(path).exists() or RunFolder(path.parent).last_step())
    return stored_level(RunFolder(path.parent)) if is_a_runs else file
