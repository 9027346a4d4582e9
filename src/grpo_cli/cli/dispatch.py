"""From a command line to the one job that it means: here, on several ranks, or as a sweep."""

import os
from dataclasses import dataclass, replace

from grpo_cli import api
from grpo_cli.cli import launch, outcome
from grpo_cli.commands.request import DryRun, Request, Result
from grpo_cli.config import sweep
from grpo_cli.config.compose import resolved_settings
from grpo_cli.config.keys import nest
from grpo_cli.config.levels import split_argument
from grpo_cli.errors import UsageError
from grpo_cli.runs.folder import choose_run_dir


@dataclass(frozen=True)
class Invocation(Request):
    """A request, with what only a command line can add to it."""

    dry_run: bool = False
    card: str | None = None
    sweep: bool = False
    index: int | None = None
    nproc: int = 1
    cfg: str | None = None

    def respond(self, as_json: bool) -> int:
        return outcome.respond(self.command, self.dispatch, as_json)

    def dispatch(self) -> Result:
        if self.card is not None and (not self.dry_run or self.completions):
            raise UsageError("--card names the GPU that a dry run plans a model's memory for. Add --dry-run.")
        if self.sweep and self.cfg and self.index is None:
            raise UsageError("--cfg prints the settings of one job. Add --index N, or leave -m out.")
        if self.sweep:
            return self._sweep()
        if self.index is not None:
            raise UsageError("--index picks a job of a sweep. Add -m.")
        if self.cfg:
            config = self.compose()
            run_dir = {"run.dir": config.run.dir} if config.run.dir else {}
            return {"status": "config", "config": nest(run_dir | resolved_settings(config))}
        if self.nproc > 1 and not self.dry_run and not self.completions:
            self.checked_config()
            return launch.on_ranks(replace(self, nproc=1)._command_line(), self.nproc)
        return self._here()

    def _here(self) -> Result:
        shared: api.Options = {
            "config_dir": self.config_dirs,
            "config_name": self.config_name,
            "dry_run": self.dry_run and DryRun(self.card, self.nproc),
        }
        files = [file for file in self.files if isinstance(file, os.PathLike)]
        match self.command:
            case "train":
                return api.train(*self.arguments, config=files, from_checkpoint=self.from_checkpoint, **shared)
            case "rollout":
                return api.rollout(*self.arguments, config=files, checkpoint=self.checkpoint, **shared)
            case "eval":
                return api.evaluate(
                    *self.arguments,
                    config=files,
                    checkpoint=self.checkpoint,
                    completions=self.completions,
                    min_accuracy=self.min_accuracy,
                    **shared,
                )
        return self.run()

    def _sweep(self) -> Result:
        for name in "WANDB_RUN_ID", "WANDB_NAME":  # which name one run, and would make all jobs one
            os.environ.pop(name, None)
        jobs = sweep.expand(self.overrides)
        named_dir = [argument for argument in self.overrides if split_argument(argument)[0] == "run.dir"]
        single = replace(self, sweep=False, index=None)

        def invocation(job: sweep.Job, run_dir: list[str]) -> Invocation:
            return replace(single, arguments=self.run_argument + job.arguments + run_dir)

        if self.index is not None and self.index >= len(jobs):
            raise UsageError(f"--index {self.index} is past the end: the sweep has {len(jobs)} jobs, counted from 0.")
        jobs = jobs if self.index is None else [jobs[self.index]]
        # All are checked first, so that a mistake in the last does not surface hours later.
        named = [invocation(job, named_dir) for job in jobs]
        configs = [each.compose() if self.cfg else each.checked_config() for each in named]
        root = choose_run_dir(configs[0].run.dir, self.command, sweep=True)
        invocations = {job.name: invocation(job, [f"run.dir={root / job.name}"]) for job in jobs}
        if self.index is not None:
            return invocations[jobs[0].name].dispatch()
        if "RANK" in os.environ:
            raise UsageError("Under torchrun a sweep needs --index. Or let grpo start the ranks, with --nproc.")
        return launch.in_turn({name: job._command_line() for name, job in invocations.items()}, root)

    def _command_line(self) -> list[str]:
        options = [("--config", file) for file in self.files] + [("--config-dir", path) for path in self.config_dirs]
        single = {
            "--from": self.from_checkpoint,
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
