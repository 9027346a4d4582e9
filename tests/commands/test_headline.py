"""`grpo train algo=dapo model=qwen-0.5b`, from a hub, and from an installed package."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from safetensors.torch import load_file

from support import processes
from support.hub import serve_hub
from support.processes import GRPO, TESTS
from support.tiny import NO_TEXT, STOPS, read_jsonl, tokenizer

HEADLINE = ["algo=dapo", "model=qwen-0.5b"]
SIZES = ["train.steps=2", "rollout.prompts=4", "rollout.max_new_tokens=8"]
CARD = """---
configs:
- config_name: main
  data_files:
  - {split: train, path: main/train-*}
  - {split: test, path: main/test-*}
---
"""


@pytest.fixture
def hub(models, tmp_path):
    data = tmp_path / "gsm8k"
    (data / "main").mkdir(parents=True)
    (data / "README.md").write_text(CARD)
    for split, numbers in ("train", range(20)), ("test", range(20, 26)):
        rows = [
            {"question": f"Ann has {n + 1} and eats {n}.", "answer": f"<<{n + 1}-{n}=1>>1\n#### 1"} for n in numbers
        ]
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), data / "main" / f"{split}-00000-of-00001.parquet")
    with serve_hub({"Qwen/Qwen2.5-0.5B-Instruct": models["qwen2"], "openai/gsm8k": data}, tmp_path / "cache") as env:
        yield env


def test_the_headline_command_with_only_sizes_changed(hub):
    result = json.loads(processes.run([*GRPO, "train", *HEADLINE, *SIZES, "--json"], env=hub).stdout)
    run = Path(result["run_dir"])
    assert run.parent.name == "runs" and result["eval_after"]["problems"] == 6
    assert all(row["groups/kept"] == 4 and row["grad_norm"] > 0 for row in read_jsonl(run / "metrics.jsonl"))
    rows = read_jsonl(run / "samples/step-1.jsonl")
    assert {row["completion_ids"][-1] for row in rows if row["finish"] == "stop"} == set(STOPS)
    assert any(NO_TEXT in row["completion_ids"] for row in rows) and {row["answer"] for row in rows} == {"1"}
    assert "\\boxed{}" in tokenizer().decode(rows[0]["prompt_ids"])
    assert all(t.any() for t in load_file(run / "checkpoints/step-2/adapter_model.safetensors").values())


def test_after_fetch_the_headline_command_needs_no_hub(hub):
    processes.run([*GRPO, "fetch", *HEADLINE], env=hub)
    processes.run([*GRPO, "train", *HEADLINE, *SIZES, "eval.limit=2"], env=hub | {"HF_HUB_OFFLINE": "1"})


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_trains_outside_the_checkout(source, tiny, tmp_path):
    """The tests themselves run on the editable install."""
    copy, uv = tmp_path / "copy", [sys.executable, "-m", "uv"]
    for name in ("src", "conf", "docs", "examples"):
        shutil.copytree(TESTS.parent / name, copy / name)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(TESTS.parent / name, copy)
    if source == "wheel":
        processes.run([*uv, "build", "--wheel", "--no-build-isolation", "--python", sys.executable, "-o", "dist", copy])
        [package] = Path("dist").glob("*.whl")
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for step in ["init"], ["add", "."], ["commit", "-m", "copy"]:
            processes.run(["git", *identity, *step], cwd=copy)
        package = f"git+file://{copy}"
    options = (
        "--no-deps",
        "--no-build-isolation",
        "--offline",
        "--no-cache",
        "--target=site",
        "--python",
        sys.executable,
    )
    processes.run([*uv, "pip", "install", *options, package])
    shutil.rmtree(copy)
    # -S leaves out the .pth file of the editable install.
    env = os.environ | {"PYTHONPATH": f"{tmp_path / 'site'}:{sysconfig.get_path('purelib')}"}
    command = [sys.executable, "-S", "site/bin/grpo", "train", "--config", tiny, "algo=dapo", "logger.report=true"]
    processes.run([*command, "run.dir=run"], env=env)
    assert Path("run/report.html").exists() and Path("site/grpo_cli/conf/algo/dapo.yaml").exists()
    refusal = subprocess.run([*command, "num_iterations=2"], env=env, capture_output=True, text=True).stderr
    assert (page := Path(refusal.split()[-1])).is_relative_to(tmp_path) and page.read_text().startswith("# Coming from")
    where = subprocess.check_output([sys.executable, "-S", "-c", "import grpo_cli; print(grpo_cli.__file__)"], env=env)
    assert where.startswith(bytes(tmp_path))
