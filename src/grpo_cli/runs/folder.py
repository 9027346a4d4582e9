"""The run folder: its layout, its status, and the second copies of run.json and config.yaml."""

import contextlib
import json
import logging
import os
import re
import secrets
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import yaml

from grpo_cli.config.keys import Settings, flatten, without_secrets
from grpo_cli.errors import Interrupted, UsageError
from grpo_cli.messages import warn_once
from grpo_cli.redaction import scrubbed_message
from grpo_cli.runs import lock, migrate
from grpo_cli.runs.samples import write_samples
from grpo_cli.system import files
from grpo_cli.system.packages import installed_version
from grpo_cli.system.signals import held, stop_before_errors

log = logging.getLogger(__name__)
_OURS = (
    "config.yaml",
    "metrics.jsonl",
    "samples.jsonl",
    "summary.json",
    "samples",
    "checkpoints",
    "eval",
    "report.html",
    "trained-on.txt",
)
_PACKAGES = ("grpo-cli", "torch", "transformers", "peft", "vllm", "datasets", "math-verify")


def choose_run_dir(named: str | None, command: str, sweep: bool = False) -> Path:
    """The run's folder. Under Slurm the default comes from the job, so that a requeued job finds its checkpoints."""
    if named:
        return Path(named)
    job = (sweep and os.environ.get("SLURM_ARRAY_JOB_ID")) or os.environ.get("SLURM_JOB_ID")
    if job and command == "train":
        return Path("runs", f"slurm-{job}").absolute()
    return Path("runs", f"{command}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}").absolute()


def _is_info(text: bytes) -> bool:
    """A later format may have other keys, and is refused by its number."""
    stored = files.parsed(text, ["format_version"])
    if stored is None or not migrate.is_known(stored):
        return stored is not None
    return {"command", "status"} <= set(stored) and (stored["command"] != "train" or "data_fingerprint" in stored)


def _is_config(text: bytes) -> bool:
    try:
        stored = yaml.load(text, yaml.CSafeLoader)
    except yaml.YAMLError:
        return False
    return isinstance(stored, dict) and all(isinstance(stored.get(name), dict) for name in ("algo", "model", "train"))


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config_file, self.metrics_file = path / "config.yaml", path / "metrics.jsonl"
        self.info_file, self.report_file = path / "run.json", path / "report.html"

    @classmethod
    def of_training(cls, path: Path) -> "RunFolder":
        """A training run's folder. One that has checkpoints counts even without its run.json."""
        folder = cls(Path(os.path.abspath(path.expanduser())))
        if not folder.last_step() and folder.info().get("command") != "train":
            inside = sorted(str(run.parent) for run in path.glob("*/run.json"))
            advice = f"Did you mean {inside[0]}?" if inside else "Name the run.dir of a `grpo train`."
            if len(inside) > 1:
                advice = f"It holds {len(inside)} runs. `grpo report {path}` ranks them, so that you can name one."
            if path.suffix in (".yaml", ".yml"):
                advice = f"For a file of settings, write --config {path}"
            for file, key in ("config.json", "model.name"), ("adapter_config.json", "model.adapter"):
                if (path / file).is_file():
                    advice = f"To evaluate it, write {key}={path}"
            raise UsageError(f"{path} is no training run. {advice}")
        return folder

    @classmethod
    def of_checkpoint(cls, adapter: str | None) -> "RunFolder | None":
        """The run that an adapter is a checkpoint of, if it is one."""
        path = Path(adapter or "").resolve()
        return (
            cls(path.parent.parent)
            if adapter and path.parent.name == "checkpoints" and (path.parent.parent / "run.json").is_file()
            else None
        )

    def trained_questions(self) -> frozenset[str]:
        """The hashes of all that this run, and any that it began from, had to train on."""
        file = self.path / "trained-on.txt"
        *hashes, check = (file.read_text(errors="replace").split() if file.is_file() else []) or [""]
        if check == _checksum(hashes):
            return frozenset(hashes)
        return migrate.trained_questions(list(map(self.samples_file, self.steps_in("samples", ".jsonl"))))

    def keep_trained_questions(self, hashes: Iterable[str]) -> None:
        lines = sorted(hashes)
        files.write_text(self.path / "trained-on.txt", "\n".join([*lines, _checksum(lines), ""]))

    def info(self) -> dict[str, Any]:
        """run.json, or nothing for a new folder."""
        if not (file := whole_one(self.info_file, _is_info, self._way_out())):
            return {}
        return migrate.info(json.loads(file.read_bytes()), self.info_file)

    def info_as_stored(self) -> dict[str, Any]:
        """run.json before its migration, or nothing if it cannot be read."""
        with contextlib.suppress(UsageError):
            if file := whole_one(self.info_file, _is_info, ""):
                return json.loads(file.read_bytes())
        return {}

    def info_if_readable(self) -> dict[str, Any]:
        """run.json, for a command that can do without it."""
        is_there = self.info_as_stored()
        if not is_there:
            warn_once(log, f"{self.info_file} is missing or damaged, so the run's base and data are not checked.")
        return self.info() if is_there else {}

    def readable_config(self) -> Path:
        """config.yaml, or the copy that stands in for it."""
        if not (file := whole_one(self.config_file, _is_config, self._way_out())):
            raise UsageError(f"{self.config_file} is missing. {self._way_out()}")
        return file

    def settings(self) -> Settings:
        stored = flatten(yaml.load(self.readable_config().read_bytes(), yaml.CSafeLoader))
        adapter = self.checkpoint(step) / "adapter_model.safetensors" if (step := self.last_step()) else None
        return without_secrets(migrate.run_settings(stored, self.info_as_stored(), adapter))

    def _way_out(self) -> str:
        if not (step := self.last_step()):
            return "Choose another run.dir."
        return (
            "Restore it to resume. The checkpoints are plain adapters, which need no other file:\n"
            f"`grpo export {self.path}` works, and so does model.adapter={self.checkpoint(step)} in a new run.dir."
        )

    def update_info(self, **changes: Any) -> None:
        info = {"format_version": migrate.FORMAT} | self.info() | changes
        info |= {"error": scrubbed_message(str(info["error"]))} if info.get("error") else {}
        write_twice(self.info_file, files.json_line(info, indent=2))

    def check_free_for(self, command: str) -> None:
        """Refuses a folder that holds another command's results, or a user's files under our names."""
        owner = self.info().get("command")
        if owner not in (None, command):
            raise UsageError(f"{self.path} holds the results of `grpo {owner}`. Choose another run.dir.")
        if owner is None and self.last_step():
            raise UsageError(f"{self.info_file} is missing. {self._way_out()}")
        if owner is None and (taken := [name for name in _OURS if (self.path / name).exists()]):
            raise UsageError(f"{self.path} is no run, and its {taken[0]} would be overwritten. Choose another run.dir.")

    def check_writable_by(self, command: str) -> None:
        """Refuses what taking the folder for this command would, and changes nothing."""
        files.check_writable(self.path, "run.dir")
        if (self.path / ".lock").exists():
            with lock.locked(self.path, writes=False):
                pass
        self.check_free_for(command)

    def locked(self) -> AbstractContextManager[None]:
        """Keeps a second writer out."""
        return lock.locked(self.path)

    @contextmanager
    def running(self, command: str, config_yaml: str, **facts: Any) -> Iterator[None]:
        """Writes the config and run.json, and keeps `status` true however the block ends."""
        installed = {name: version for name in _PACKAGES if (version := installed_version(name))}
        try:
            with stop_before_errors():
                with held():  # the two files belong together
                    started = {"command": command, "status": "running", "error": None, "folder": str(self.path)}
                    self.update_info(**started, packages=installed, **facts)
                    write_twice(self.config_file, config_yaml)
                yield
        except BaseException as error:
            try:
                self.update_info(status="interrupted" if isinstance(error, Interrupted) else "failed", error=str(error))
            except OSError:
                log.warning("The status in %s could not be updated.", self.path)
            raise
        self.update_info(status="finished")

    def clear_result(self) -> None:
        """Removes the curve of an earlier `eval --checkpoint all`, which would mix with this folder's next result."""
        if self.info().get("evaluated_run"):
            for suffix in ".json", ".jsonl":
                for step in self.steps_in("eval", suffix):
                    self.eval_file(step, suffix).unlink()
            self.report_file.unlink(missing_ok=True)
            self.update_info(evaluated_run=None)

    def write_result(self, summary: dict[str, Any], samples: Iterable[dict[str, Any]]) -> None:
        """Writes what `rollout` or `eval` found."""
        write_samples(self.path / "samples.jsonl", samples)
        files.write_json(self.path / "summary.json", summary)

    def write_evaluation(self, step: int, summary: dict[str, Any], samples: Iterable[dict[str, Any]]) -> None:
        write_samples(self.eval_file(step, ".jsonl"), samples)
        files.write_json(self.eval_file(step), summary)

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step}"

    def samples_file(self, step: int) -> Path:
        return self.path / "samples" / f"step-{step}.jsonl"

    def eval_file(self, step: int, suffix: str = ".json") -> Path:
        """The summary, or with `.jsonl` the verdicts."""
        return self.path / "eval" / f"step-{step}{suffix}"

    def steps_in(self, subfolder: str, suffix: str = "") -> list[int]:
        """The steps that have a file or folder there, in order."""
        names = (
            re.fullmatch(rf"step-(\d+){re.escape(suffix)}", path.name) for path in self.path.glob(f"{subfolder}/*")
        )
        return sorted(int(name[1]) for name in names if name)

    def last_step(self) -> int:
        """The latest checkpoint's step, or 0. A checkpoint that has its name is whole."""
        return max(self.steps_in("checkpoints"), default=0)


def _checksum(lines: list[str]) -> str:
    """A list that was cut short would make its missing prompts look held out."""
    return f"crc:{zlib.crc32(''.join(lines).encode()):08x}"


def copy_of(file: Path) -> Path:
    return file.with_name(f".{file.name}.copy")


def write_twice(file: Path, text: str) -> None:
    """The file first: a crash between the two then leaves a whole file, which wins over its older copy."""
    files.write_text(file, text)
    files.write_text(copy_of(file), text)


def whole_one(file: Path, is_whole: Callable[[bytes], bool], advice: str) -> Path | None:
    """The file, or its copy if it is damaged or gone; None if neither exists. A file that was edited counts."""
    own, spare = (path.read_bytes() if path.is_file() else None for path in (file, copy_of(file)))
    is_cut = own is not None and spare is not None and own.rstrip() != spare.rstrip() and spare.startswith(own)
    if own is not None and not is_cut and is_whole(own):
        return file
    if spare is not None and is_whole(spare):
        fault = "is missing" if own is None else "is damaged"
        warn_once(log, f"{file} {fault}, so its copy {copy_of(file).name} is read.")
        return copy_of(file)
    if own is not None:
        raise UsageError(f"{file} is damaged, or is not this program's. {advice}")
    return None
