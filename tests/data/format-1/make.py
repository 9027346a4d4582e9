"""Stores what commit 5241963 gives on a tiny model, and what it makes of configs. test_migrate.py compares with it.

git worktree add ../released 5241963
PYTHONPATH=../released/src:../released/tests OMP_NUM_THREADS=1 python tests/data/format-1/make.py ../released
"""

import json
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

from grpo_cli.cli.app import run
from grpo_cli.config.compose import compose, resolved_settings
from grpo_cli.config.presets import GROUPS, presets
from grpo_cli.errors import Interrupted
from grpo_cli.training.trainer import Trainer
from support.tiny import Models, read_jsonl, task_file

HERE, RELEASED = Path(__file__).absolute().parent, Path(sys.argv[1]).absolute()
CASES = json.loads((HERE / "cases.json").read_text())
os.environ |= CASES["environment"]


def stopping_at_step_3(trainer, batch, step, prepare=Trainer.prepare):
    if step == 3:
        raise Interrupted("stopped by SIGTERM")
    return prepare(trainer, batch, step)


def train(name, folder):
    return run(["train", "--config", "tiny.yaml", *CASES["shared"], *CASES["runs"][name].split(), f"run.dir={folder}"])


def store_runs(root):
    models = Models(root)
    task_file(root, models["qwen2"])
    assert models.teacher
    shutil.copy(RELEASED / "tests/support/game.py", root)
    for name in CASES["runs"]:
        finished, whole = root / "finished" / name, root / "whole" / name
        assert train(name, finished) == 0
        whole.mkdir(parents=True)
        shutil.copy(finished / "checkpoints/step-4/adapter_model.safetensors", whole)
        shutil.copy(finished / "metrics.jsonl", whole)
        steps = [read_jsonl(finished / f"samples/step-{step}.jsonl") for step in range(1, 5)]
        samples = [[[row[key] for key in ("group", "completion_ids", "advantage")] for row in rows] for rows in steps]
        (whole / "samples.json").write_text(json.dumps(samples))
        if name not in CASES["finished"]:
            shutil.rmtree(finished)
    Trainer.prepare = stopping_at_step_3
    for name in CASES["stopped"]:
        assert train(name, root / "stopped" / name) == 75


def store_configs(root):
    """Every preset, every example, every whole config in the manual, and some commands."""
    texts = {f"{file.parent.name}.yaml": file.read_text() for file in RELEASED.glob("examples/*/experiment.yaml")}
    for page in RELEASED / "README.md", *sorted(RELEASED.glob("docs/*.md")):
        blocks = re.findall(r"```yaml\n(?!# presets/)(.*?)```", page.read_text(), re.DOTALL)
        texts |= {f"{page.stem}-{number}.yaml": text for number, text in enumerate(blocks)}
    (root / "configs").mkdir()
    for name, text in texts.items():
        (root / "configs" / name).write_text(text)
    commands = [f"{group}={name}" for group in GROUPS for name in presets(group)] + CASES["commands"]
    resolved = {command: resolved_settings(compose(command.split())) for command in commands}
    for name in texts:
        resolved[f"--config configs/{name}"] = resolved_settings(compose(files=[Path("configs", name)]))
    (root / "resolved.json").write_text(json.dumps(resolved))


with tempfile.TemporaryDirectory() as scratch:
    os.chdir(scratch)
    store_configs(Path(scratch))
    store_runs(Path(scratch))
    for file in Path(scratch).rglob("*"):
        if file.suffix in (".json", ".jsonl", ".yaml", ".copy"):
            file.write_text(file.read_text().replace(scratch, "/ROOT"))
    shutil.make_archive(str(HERE / "runs"), "xztar", scratch)
