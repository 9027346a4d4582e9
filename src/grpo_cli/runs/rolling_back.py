"""Takes a run's record back to the checkpoint that it resumes from. What came later is set aside, never deleted."""

import itertools
import logging
import re
import shutil
from pathlib import Path
from typing import Any

from grpo_cli.runs import history
from grpo_cli.runs.folder import RunFolder
from grpo_cli.system import files

log = logging.getLogger(__name__)
_OUR_LEFTOVERS = {"checkpoints": r"\.step-\d+\.(?:partial|old)", "adapters": "grpo-[0-9a-f]{12}"}


def roll_back(folder: RunFolder, step: int) -> None:
    """Call it before the config is written again, since what is set aside was made under the stored one."""
    rows = history.metrics(folder)
    kept = [row for row in rows if row["step"] <= step]
    later = [
        folder.path / subfolder / f"step-{number}{suffix}"
        for subfolder, suffix in (("samples", ".jsonl"), ("eval", ".json"), ("eval", ".jsonl"))
        for number in folder.steps_in(subfolder, suffix)
        if number > step or step == 0
    ]
    stored = folder.metrics_file.read_bytes() if folder.metrics_file.is_file() else b""
    if later or stored.count(b"\n") > len(kept) or (not stored.endswith(b"\n") and stored):
        _set_aside(folder, later, step)
    if stored:
        files.write_rows(folder.metrics_file, kept)
    _name_gaps(folder, step, {row["step"]: row for row in kept})
    for subfolder, name in _OUR_LEFTOVERS.items():
        for leftover in folder.path.glob(f"{subfolder}/*"):
            if re.fullmatch(name, leftover.name):
                shutil.rmtree(leftover, ignore_errors=True)


def _set_aside(folder: RunFolder, later: list[Path], step: int) -> None:
    places = (folder.path / "set-aside" / str(number) for number in itertools.count(1))
    place = next(place for place in places if not place.exists())
    place.mkdir(parents=True)
    for file in folder.metrics_file, folder.config_file:
        if file.is_file():
            shutil.copy(file, place)
    for file in later:
        (place / file.parent.name).mkdir(exist_ok=True)
        shutil.move(file, place / file.parent.name)
    start = f"from step {step}" if step else "from the start, since it has no checkpoint"
    log.info("The run goes on %s. Its record as it stood is kept in %s", start, place)


def _name_gaps(folder: RunFolder, step: int, metrics: dict[int, dict[str, Any]]) -> None:
    """Training does not read these files, so it goes on without them."""
    if lost := [number for number in range(1, step + 1) if number not in metrics]:
        log.warning(
            "%s lacks %d steps (first, step %d). Training is not affected.", folder.metrics_file, len(lost), lost[0]
        )
    # A step of T-PPO may finish no response.
    with_samples = (n for n in range(1, step + 1) if metrics.get(n, {}).get("completions/mean_length", 1))
    samples = map(folder.samples_file, with_samples)
    if damaged := [file for file in samples if not files.ends_on_a_whole_line(file)]:
        log.warning(
            "%d files of samples are missing or cut (first, %s). Training is not affected.", len(damaged), damaged[0]
        )
