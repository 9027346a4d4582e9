"""Stores what the first release, commit decd744, gives on a tiny model. test_first_release.py compares with it.

git worktree add ../first decd744
PYTHONPATH=../first/src:../first/tests OMP_NUM_THREADS=1 python tests/data/first-release/make.py
"""

import json
import shutil
import tempfile
from pathlib import Path

from grpo_cli.cli.app import run
from grpo_cli.errors import Interrupted
from grpo_cli.training import loop
from support.tiny import Models, read_jsonl, task_file

HERE = Path(__file__).parent
CASES = json.loads((HERE / "cases.json").read_text())


def stopping_at_step_3(rollout, step, *rest, estimate=loop.estimate):
    if step == 3:
        raise Interrupted("stopped by SIGTERM")
    return estimate(rollout, step, *rest)


with tempfile.TemporaryDirectory() as scratch:
    root, stored = Path(scratch), Path(scratch, "stored")
    tiny = task_file(root, Models(root)["qwen2"])

    def train(name, folder):
        options = [*CASES["shared"], *CASES["runs"][name].split()]
        return run(["train", "--config", str(tiny), *options, f"run.dir={folder}"])

    for name in CASES["runs"]:
        assert train(name, root / name) == 0
        (whole := stored / "whole" / name).mkdir(parents=True)
        shutil.copy(root / name / "checkpoints/step-4/adapter_model.safetensors", whole)
        shutil.copy(root / name / "metrics.jsonl", whole)
        steps = [read_jsonl(root / name / f"samples/step-{step}.jsonl") for step in range(1, 5)]
        samples = [[[row[key] for key in ("group", "completion_ids", "advantage")] for row in rows] for rows in steps]
        (whole / "samples.json").write_text(json.dumps(samples))
    loop.estimate = stopping_at_step_3
    for name in CASES["stopped"]:
        assert train(name, stored / "stopped" / name) == 75
    for file in stored.rglob("*"):
        if file.suffix in (".json", ".jsonl", ".yaml"):
            file.write_text(file.read_text().replace(scratch, "/ROOT"))
    shutil.make_archive(str(HERE / "runs"), "xztar", stored)
