"""The commands that take no settings, since they read them from run folders: `export`, `push` and `report`."""

import logging
from pathlib import Path

from grpo_cli.cli.outcome import Result
from grpo_cli.config.compose import compose
from grpo_cli.config.keys import has_tag
from grpo_cli.config.levels import Level
from grpo_cli.errors import UsageError
from grpo_cli.messages import first_line
from grpo_cli.redaction import MASK
from grpo_cli.runs.folder import RunFolder
from grpo_cli.runs.history import collapse, find_checkpoint
from grpo_cli.runs.resuming import stored_level
from grpo_cli.settings import FREE_TEXT
from grpo_cli.system import files

log = logging.getLogger(__name__)


def checkpoint_level(run: RunFolder, checkpoint: str | None) -> Level:
    """A stored run's settings, with one of its checkpoints as the adapter."""
    level = stored_level(run)
    level.values["model.adapter"] = str(find_checkpoint(run, checkpoint or "last"))
    # How the run sampled and logged belongs to the machine that it ran on.
    level.values = {key: value for key, value in level.values.items() if not key.startswith(("sampler.", "logger."))}
    return level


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
        level = Level(str(run.path), values={"data.train": None})
        level.values["model.adapter"] = str(find_checkpoint(run, checkpoint or "last"))
    else:
        level = checkpoint_level(run, checkpoint)
    if base:
        level.values |= {"model.name": base, "model.revision": None}
    # No reward or server is called, so none of their secrets need be at hand.
    level.values = {
        key: MASK if "${oc.env:" in str(value) and not has_tag(key, FREE_TEXT) else value
        for key, value in level.values.items()
    }
    config = compose(base=level)
    from grpo_cli.commands.export import export

    return export(run, stored, config, target, merge, dtype)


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
    folders = [RunFolder.of_training(run) for run in found]
    default = paths[0] / "report.html" if len(paths) == 1 else Path("report.html")
    target = (target or default).expanduser().absolute()
    try:
        return write_report(folders, target / "report.html" if target.is_dir() else target)
    except OSError as error:
        if files.is_out_of_space(error):
            raise
        raise UsageError(f"{target} cannot be written: {error.strerror}. Name another file with --to.") from None


def _runs_in(path: Path) -> list[Path]:
    """The training runs in a sweep's folder, or else the folder itself."""
    inside = sorted({file.parent for name in ("run.json", "checkpoints") for file in path.glob(f"*/{name}")})
    runs = [run for run in inside if RunFolder(run).last_step() or RunFolder(run).info().get("command") == "train"]
    return runs or [path]
