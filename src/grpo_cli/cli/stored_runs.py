"""The commands that take no settings, since they read them from run folders: `export`, `push` and `report`."""

import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from grpo_cli.cli.outcome import Result
from grpo_cli.config.compose import compose
from grpo_cli.config.keys import is_free_text
from grpo_cli.config.levels import Level
from grpo_cli.errors import RunError, UsageError
from grpo_cli.messages import first_line
from grpo_cli.redaction import MASK
from grpo_cli.reporting.experiments import in_order
from grpo_cli.reporting.stored_run import has_steps
from grpo_cli.runs.folder import RunFolder
from grpo_cli.runs.history import collapse, find_checkpoint
from grpo_cli.runs.integrity import foreign_files
from grpo_cli.runs.resuming import checkpoint_level
from grpo_cli.system import files

log = logging.getLogger(__name__)
_COPY_PREFIX = "grpo-export-"


def export(path: Path, checkpoint: str | None, target: Path, merge: bool, dtype: str, base: str | None) -> Result:
    run, stored = RunFolder.of_training(path), {}
    if checkpoint is None and (fall := collapse(run)):
        raise UsageError(
            f"{run.path} ends worse than it has been. {fall}\nSay which to export: --checkpoint best, or last."
        )
    try:
        stored = run.settings()
    except UsageError as error:
        log.warning("%s\nThe export has the weights alone, without the run's way of prompting.", first_line(error))

    def choose() -> Level:
        if stored:
            return checkpoint_level(run, checkpoint)
        adapter = str(find_checkpoint(run, checkpoint or "last"))
        return Level(str(run.path), values={"data.train": None, "model.adapter": adapter})

    with _safe_from_pruning(run, choose) as level:
        if base:
            level.values |= {"model.name": base, "model.revision": None}
        # No reward or server is called, so none of their secrets need be at hand.
        level.values = {
            key: MASK if "${oc.env:" in str(value) and not is_free_text(key, value) else value
            for key, value in level.values.items()
        }
        config = compose(base=level)
        from grpo_cli.commands.export import export

        return export(run, stored, config, target, merge, dtype)


@contextmanager
def _safe_from_pruning(run: RunFolder, choose: Callable[[], Level]) -> Iterator[Level]:
    """The chosen settings, with a temporary copy of their checkpoint as the adapter.

    Training may prune a checkpoint at any time, and a mark in it would outlast an export that is killed. One that goes
    before it is copied is chosen anew. Pruning renames it first, so one that is still there afterwards was whole.
    """
    temporary = Path(tempfile.gettempdir())
    for leftover in files.abandoned(temporary, _COPY_PREFIX):
        shutil.rmtree(leftover, ignore_errors=True)
    with ExitStack() as cleanup:
        cleanup.callback((scratch := files.ScratchFolder(temporary, _COPY_PREFIX)).remove)
        while True:
            saved = set(run.steps_in("checkpoints"))
            try:
                level = choose()
                checkpoint = Path(level.values["model.adapter"])
                level.values["model.adapter"] = str(_copy_adapter(checkpoint, scratch.files / checkpoint.name))
                checkpoint.stat()
                break
            except (RunError, OSError) as error:
                if saved != set(run.steps_in("checkpoints")):
                    continue
                if files.is_out_of_space(error):
                    raise RunError(f"{temporary} has no room for a copy of the adapter. Set TMPDIR.") from None
                raise
        yield level


def _copy_adapter(checkpoint: Path, copy: Path) -> Path:
    """Without the optimiser's state. A user's own files may be large, and keep it from being pruned: they are links."""
    copy.mkdir(exist_ok=True)
    foreign = foreign_files(checkpoint)
    for file in filter(Path.is_file, list(checkpoint.iterdir())):
        (copy / file.name).unlink(missing_ok=True)
        (os.symlink if file in foreign else shutil.copyfile)(file, copy / file.name)
    return copy


def check_push(repository: str | None, public: bool) -> None:
    if repository is not None:
        from grpo_cli.commands.publish import check_can_push

        check_can_push(repository)
    elif public:
        raise UsageError("--public is for a repository on the hub. Add --push OWNER/NAME.")


def push(folder: Path, repository: str, public: bool) -> Result:
    from grpo_cli.commands.publish import push

    folder = folder.expanduser().absolute()
    return {"status": "finished", "path": str(folder), "pushed_to": push(folder, repository, public)}


def report(paths: list[Path], target: Path | None, baseline: str | None = None) -> Result:
    from grpo_cli.reporting.report import write_report

    found = dict.fromkeys(run.resolve() for path in paths if not path.is_file() for run in _runs_in(path))
    if not found:
        raise UsageError(f"{paths[0]} is a file. Name a run's folder.")
    folders = list(map(RunFolder, found))
    default = paths[0] / "report.html" if len(paths) == 1 else Path("report.html")
    target = (target or default).expanduser().absolute()
    try:
        return write_report(folders, target / "report.html" if target.is_dir() else target, baseline=baseline)
    except OSError as error:
        if files.is_out_of_space(error):
            raise
        raise UsageError(f"{target} cannot be written: {error.strerror}. Name another file with --to.") from None


def _runs_in(path: Path) -> list[Path]:
    """The folder itself, or the runs in a sweep's folder in the order of their settings."""
    folder = RunFolder(Path(os.path.abspath(path.expanduser())))
    if has_steps(folder):
        return [folder.path]
    places = {file.parent for name in ("run.json", "checkpoints") for file in folder.path.glob(f"*/{name}")}
    inside = [RunFolder(place) for place in sorted(places)]
    if runs := list(filter(has_steps, inside)):
        return [run.path for run in in_order(runs)]
    if command := next(filter(None, (each.info().get("command") for each in (folder, *inside))), None):
        raise UsageError(
            f"{path} is no training run. It holds the results of `grpo {command}`, which have no steps to draw.\n"
            "For a curve of evaluations, report the folder that `grpo eval RUN --checkpoint all` writes."
        )
    return [RunFolder.of_training(path).path]  # which refuses it, and says what it is
