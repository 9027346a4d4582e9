"""Proves that a checkpoint's files are the ones that were written, without loading them."""

import contextlib
import hashlib
import json
from pathlib import Path

from safetensors import SafetensorError, safe_open

from grpo_cli.errors import RunError
from grpo_cli.runs import migrate
from grpo_cli.runs.folder import RunFolder
from grpo_cli.system import files

CHECKSUMS, PROGRESS, OPTIMIZER = "state/checksums.json", "state/progress.json", "state/optimizer.safetensors"
ADAPTER_CONFIG, ADAPTER = "adapter_config.json", "adapter_model.safetensors"
CRITIC, REFERENCE = "state/critic.safetensors", "state/reference.safetensors"
IN_USE = "state/in-use"  # an empty file in a checkpoint that another run has begun from


def write_checksums(checkpoint: Path) -> None:
    paths = sorted(path for path in checkpoint.rglob("*") if path.is_file() and path != checkpoint / CHECKSUMS)
    files.write_json(checkpoint / CHECKSUMS, {str(path.relative_to(checkpoint)): _checksum(path) for path in paths})


def _checksum(file: Path) -> str:
    """That of the adapter's config leaves out where its base is, which users edit."""
    if file.name != ADAPTER_CONFIG:
        return files.file_hash(file)
    described = (files.parsed(file.read_bytes()) or {}) | {"base_model_name_or_path": None}
    return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()


def damage_in(checkpoint: Path, with_state: bool) -> str | None:
    """What is wrong with the first damaged file. Without `with_state`, only the adapter is looked at.

    A file whose checksum is not known is checked as far as its own structure allows.
    """
    optional = (name for name in (CHECKSUMS, CRITIC, REFERENCE) if (checkpoint / name).exists())
    for name in dict.fromkeys([ADAPTER_CONFIG, ADAPTER, PROGRESS, OPTIMIZER, *optional, *_stored(checkpoint)]):
        if (with_state or not name.startswith("state/")) and (fault := damage_to(checkpoint, name)):
            return fault
    if with_state:
        migrate.progress(json.loads((checkpoint / PROGRESS).read_bytes()), checkpoint)  # which refuses a later format
    return None


def damage_to(checkpoint: Path, name: str) -> str | None:
    fault = _damage(checkpoint / name, _stored(checkpoint).get(name))
    return fault and f"{checkpoint / name} {fault}"


def _stored(checkpoint: Path) -> dict[str, str]:
    file = checkpoint / CHECKSUMS
    return (files.parsed(file.read_bytes()) or {}) if file.is_file() else {}


def _damage(file: Path, checksum: str | None) -> str | None:
    if not file.is_file():
        return "is missing"
    try:
        if checksum:
            return None if _checksum(file) == checksum else "is damaged: its checksum differs"
        if file.suffix == ".json":
            return None if files.parsed(file.read_bytes()) else "is damaged: it is no whole JSON object"
        with safe_open(file, "numpy"):
            return None
    except (OSError, SafetensorError):
        return "is damaged: it cannot be read"


def check_checkpoint(folder: RunFolder, step: int, with_state: bool) -> None:
    """Refuses a damaged checkpoint, and offers the latest earlier one that is whole."""
    checkpoint = folder.checkpoint(step)
    if not (fault := damage_in(checkpoint, with_state)):
        return
    saved = folder.steps_in("checkpoints")
    earlier = (other for other in reversed(saved) if other < step)
    whole = next((other for other in earlier if not damage_in(folder.checkpoint(other), with_state)), None)
    if whole is None:
        advice = "No earlier checkpoint is whole. Restore the file, or start again in another run.dir."
    elif with_state:
        later = " ".join(str(folder.checkpoint(other)) for other in saved if other > whole)
        advice = f"step-{whole} is whole. To resume from it, move {later} out of {checkpoint.parent}."
    else:
        advice = f"step-{whole} is whole: use --checkpoint {whole}."
    if with_state and not damage_in(checkpoint, with_state=False):
        advice += f"\nThe adapter of step {step} is whole: `grpo eval`, `grpo export` and model.adapter can use it."
    raise RunError(f"{fault}.\n{advice}")


def foreign_files(checkpoint: Path) -> list[Path]:
    """What someone else has put into a checkpoint's folder."""
    ours = {ADAPTER_CONFIG, ADAPTER, PROGRESS, OPTIMIZER, CRITIC, REFERENCE, CHECKSUMS, *_stored(checkpoint)}
    paths = (path for path in checkpoint.rglob("*") if path.is_symlink() or not path.is_dir())
    return [path for path in paths if str(path.relative_to(checkpoint)) not in ours]


def mark_in_use(checkpoint: Path) -> None:
    """Keeps a run's checkpoint from being pruned. Any other folder is left alone, and so is a read-only one."""
    if (checkpoint / PROGRESS).is_file():
        with contextlib.suppress(OSError):
            (checkpoint / IN_USE).touch()
