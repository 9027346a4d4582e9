"""Stores runs that the first release began on inputs which are now read otherwise. Run it as make.py is run."""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

from grpo_cli.cli.app import run
from support.tiny import Models, read_jsonl, task_file

HERE = Path(__file__).absolute().parent
sys.path.append(str(HERE.parents[1] / "support"))
from first_readings import COMMANDS, write_inputs  # noqa: E402

with tempfile.TemporaryDirectory() as scratch:
    root, stored = Path(scratch), Path(scratch, "stored")
    tiny = task_file(root, Models(root)["qwen2"])
    (root / "inputs").mkdir()
    os.chdir(root / "inputs")
    write_inputs(root / "qwen2")
    for name, options in COMMANDS.items():
        command = ["train", "--config", str(tiny), *options]
        assert run([*command, f"run.dir={stored / name}", "train.steps=1"]) == 0
        assert run([*command, f"run.dir={root / name}"]) == 0
        rows = read_jsonl(root / name / "samples/step-2.jsonl")
        (stored / f"{name}.json").write_text(json.dumps([[row["prompt_ids"], row["completion_ids"]] for row in rows]))
    for file in stored.rglob("*"):
        if file.suffix in (".json", ".jsonl", ".yaml"):
            file.write_text(file.read_text().replace(f"{scratch}/inputs", "/INPUTS").replace(scratch, "/ROOT"))
    shutil.make_archive(str(HERE / "readings"), "xztar", stored)
