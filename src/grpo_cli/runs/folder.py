"""The run folder: its layout, its lock and its status."""

import fcntl
import json
import logging
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml

from grpo_cli.config.keys import Settings, flatten
from grpo_cli.errors import Interrupted
from grpo_cli.errors import UsageError
from grpo_cli.system.packages import installed_version
from grpo_cli.records import Group
from grpo_cli.system.signals import raise_if_signalled
from grpo_cli.system import files

log = logging.getLogger(__name__)

Evaluations = dict[int, dict[str, Any]]  # summaries by step

FORMAT = 1
_OURS = (
    "config.yaml",
    "metrics.jsonl",
    "samples.jsonl",
    "summary.json",
    "samples",
    "checkpoints",
    "eval",
    "report.html",
)
_PACKAGES = ("grpo-cli", "torch", "transformers", "peft", "vllm", "datasets", "math-verify")


def choose_run_dir(named: str | None, command: str, sweep: bool = False) -> Path:
    """Under Slurm the default comes from the job, so that a requeued job finds its checkpoints."""
    if named:
        return Path(named)
    job = (sweep and os.environ.get("SLURM_ARRAY_JOB_ID")) or os.environ.get("SLURM_JOB_ID")
    if job and command == "train":
        return Path("runs", f"slurm-{job}").absolute()
    return Path("runs", f"{command}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}").absolute()


def check_format(stored: dict[str, Any], place: Path) -> None:
    if stored.get("format_version") != FORMAT:
        found = stored.get("format_version")
        raise UsageError(f"{place} has format {found}, and this grpo reads format {FORMAT}. Upgrade grpo.")


def sample_rows(groups: Sequence[Group]) -> list[dict[str, Any]]:
    """A row for each finished response."""
    return [
        {
            "group": group.id,
            "row": group.problem.row,
            "prompt": group.problem.prompt,
            "completion": response.text,
            "answer": group.problem.answer,
            "reward": response.reward,
            "correct": response.score.correct,
            "status": response.score.status,
            "finish": response.finish,
            "rewards": response.score.parts,
            "overlong_penalty": response.penalty,
            "advantage": response.advantage,
            "extracted": response.score.extracted,
            "strict": response.score.strict,
            "lenient": response.score.lenient,
            "logged": response.score.logged,
            "error": response.score.error,
            "adapter_version": response.version,
            "columns": group.problem.columns,
            "prompt_ids": group.prompt_ids,
            "completion_ids": response.ids,
            "logprobs": response.logprobs,
        }
        for group in groups
        for response in group.completions
        if response.finished
    ]


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config_file, self.metrics_file = path / "config.yaml", path / "metrics.jsonl"
        self._failure_file = path / ".failure"

    @classmethod
    def of_training(cls, path: Path) -> "RunFolder":
        folder = cls(path.expanduser().absolute())
        if folder.info().get("command") != "train":
            inside = sorted(str(run.parent) for run in path.glob("*/run.json"))
            advice = f"Did you mean {inside[-1]}?" if inside else "Name the run.dir of a `grpo train`."
            raise UsageError(f"{path} is no training run. {advice}")
        return folder

    def info(self) -> dict[str, Any]:
        """run.json, or nothing for a new folder."""
        file = self.path / "run.json"
        if not file.is_file():
            return {}
        try:
            stored = dict(json.loads(file.read_text()))
        except (ValueError, TypeError):
            raise UsageError(f"{file} is damaged, or is not this program's. Choose another run.dir.") from None
        check_format(stored, file)
        return stored

    def settings(self) -> Settings:
        return flatten(yaml.safe_load(self.config_file.read_text(encoding="utf-8")))

    def update_info(self, **changes: Any) -> None:
        files.write_json(self.path / "run.json", {"format_version": FORMAT} | self.info() | changes)

    def check_free_for(self, command: str) -> None:
        owner = self.info().get("command")
        if owner not in (None, command):
            raise UsageError(f"{self.path} holds the results of `grpo {owner}`. Choose another run.dir.")
        if owner is None and (taken := [name for name in _OURS if (self.path / name).exists()]):
            raise UsageError(f"{self.path} is no run, and its {taken[0]} would be overwritten. Choose another run.dir.")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The kernel frees the lock when its holder dies, so there is never a stale one."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / ".lock").open("a")
        except OSError as error:
            raise UsageError(f"{self.path} cannot be written: {error.strerror}. Choose another run.dir.") from None
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UsageError(f"Another run is writing to {self.path}. Stop it, or set another run.dir.") from None
            except OSError:
                log.warning("The file system of %s has no locks, so a second writer would go unnoticed.", self.path)
            yield

    @contextmanager
    def running(self, command: str, config_yaml: str, **facts: Any) -> Iterator[None]:
        """Keeps `status` true, however the block ends."""
        installed = {name: version for name in _PACKAGES if (version := installed_version(name))}
        self.update_info(command=command, status="running", error=None, packages=installed, **facts)
        files.write_text(self.config_file, config_yaml)
        try:
            try:
                yield
            except Exception:
                raise_if_signalled()
                raise
        except BaseException as error:
            try:
                self.update_info(status="interrupted" if isinstance(error, Interrupted) else "failed", error=str(error))
            except OSError:
                log.warning("The status in %s could not be updated.", self.path)
            raise
        self.update_info(status="finished")

    def note_failure(self, message: str) -> None:
        """Tells the other ranks why this one is ending. The first note stands."""
        with suppress(OSError):
            if not self.failure():
                files.write_text(self._failure_file, message)

    def failure(self) -> str | None:
        try:
            return self._failure_file.read_text(encoding="utf-8")
        except OSError:
            return None

    def clear_failure(self) -> None:
        self._failure_file.unlink(missing_ok=True)

    def write_result(self, summary: dict[str, Any], groups: Sequence[Group]) -> None:
        """Of `rollout` or `eval`."""
        files.write_rows(self.path / "samples.jsonl", sample_rows(groups))
        files.write_json(self.path / "summary.json", summary)

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step}"

    def samples_file(self, step: int) -> Path:
        return self.path / "samples" / f"step-{step}.jsonl"

    def eval_file(self, step: int, suffix: str = ".json") -> Path:
        """The summary, or with `.jsonl` the verdicts."""
        return self.path / "eval" / f"step-{step}{suffix}"

    def steps_in(self, subfolder: str, suffix: str = "") -> list[int]:
        names = (
            re.fullmatch(rf"step-(\d+){re.escape(suffix)}", path.name) for path in self.path.glob(f"{subfolder}/*")
        )
        return sorted(int(name[1]) for name in names if name)

    def last_step(self) -> int:
        """Of the checkpoints. One that has its name is whole."""
        return max(self.steps_in("checkpoints"), default=0)

    def _evaluation_series(self) -> list[Evaluations]:
        """Evaluations on the same problems and settings, since no others compare. The latest series is first."""
        series: dict[str, Evaluations] = {}
        for step in reversed(self.steps_in("eval", ".json")):
            result = json.loads(self.eval_file(step).read_text())
            terms = repr([result[key] for key in ("fingerprint", "samples", "sampling")])
            series[terms] = {step: result} | series.get(terms, {})
        return list(series.values())

    def evaluations(self) -> Evaluations:
        return next(iter(self._evaluation_series()), {})

    def _best_of(self, evaluations: Evaluations) -> int | None:
        saved = self.steps_in("checkpoints")
        scores = {
            step: (result["accuracy"] or 0, result["reward"], step)
            for step, result in evaluations.items()
            if step in saved and result["reward"] is not None
        }
        return max(scores, key=lambda step: scores[step], default=None)

    def find_checkpoint(self, which: str) -> Path:
        saved = self.steps_in("checkpoints")
        if not saved:
            raise UsageError(f"{self.path} has no checkpoint yet.")
        step = self._best_of(self.evaluations()) if which == "best" else saved[-1] if which == "last" else which
        if step is None:
            raise UsageError(f"{self.path} was never evaluated, so it has no best checkpoint. Use --checkpoint last.")
        if str(step) not in map(str, saved):
            raise UsageError(f"{self.path} has no checkpoint {which}. Use last, best or {', '.join(map(str, saved))}.")
        return self.checkpoint(int(step))

    def roll_back(self, step: int) -> None:
        """Removes what was written after a checkpoint, since the resumed run writes it again."""
        files.write_rows(self.metrics_file, [row for row in files.read_rows(self.metrics_file) if row["step"] <= step])
        for subfolder, suffix in ("samples", ".jsonl"), ("eval", ".json"), ("eval", ".jsonl"):
            for later in self.steps_in(subfolder, suffix):
                if later > step or step == 0:
                    (self.path / subfolder / f"step-{later}{suffix}").unlink()
        for leftover in [*self.path.glob("checkpoints/.step-*"), *self.path.glob("adapters/grpo-*")]:
            shutil.rmtree(leftover, ignore_errors=True)

    def prune(self, keep: int) -> None:
        """Keeps the best of each series too, so that changing the evaluation removes no earlier best."""
        best = [self._best_of(series) for series in self._evaluation_series()]
        for step in self.steps_in("checkpoints")[:-keep]:
            if step not in best:  # renamed first, so that a half-removed one never looks whole
                shutil.rmtree(self.checkpoint(step).rename(self.checkpoint(step).with_name(f".step-{step}.old")))
