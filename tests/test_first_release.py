"""Today's code against what the first release gave and stored. data/first-release/make.py says how that was made."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from support.first_readings import COMMANDS, write_inputs
from support.plain import ALGORITHMS
from support.tiny import read_jsonl

STORED = Path(__file__).parent / "data" / "first-release"
CASES = json.loads((STORED / "cases.json").read_text())
ADAPTER = "adapter_model.safetensors"


@pytest.fixture(scope="module")
def stored(tmp_path_factory, models):
    """The stored runs, with this machine's paths."""
    folder = tmp_path_factory.mktemp("first-release")
    with tarfile.open(STORED / "runs.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    for file in folder.rglob("*"):
        if file.suffix in (".json", ".jsonl", ".yaml"):
            file.write_text(file.read_text().replace("/ROOT", str(models.root)))
    return folder


def command(name):
    return [*CASES["shared"], *CASES["runs"][name].split(), "run.dir=run"]


def assert_as_released(whole):
    """The same tokens. Numbers may differ by another processor's rounding, which AdamW magnifies."""
    for step, expected in enumerate(json.loads((whole / "samples.json").read_text()), 1):
        rows = read_jsonl(f"run/samples/step-{step}.jsonl")
        assert [[row["group"], row["completion_ids"]] for row in rows] == [row[:2] for row in expected]
        assert [row["advantage"] for row in rows] == pytest.approx([row[2] for row in expected], abs=1e-4)
    for ours, theirs in zip(read_jsonl("run/metrics.jsonl"), read_jsonl(whole / "metrics.jsonl"), strict=True):
        theirs = {name: value for name, value in theirs.items() if "time" not in name.replace("timed", "")}
        theirs.pop("critic/explained_variance", None)  # it was measured against the critic's own targets
        for name, value in theirs.items():
            assert ours[name] == (None if value is None else pytest.approx(value, rel=1e-3, abs=1e-5)), name
    ours, theirs = load_file(f"run/checkpoints/step-4/{ADAPTER}"), load_file(whole / ADAPTER)
    assert ours.keys() == theirs.keys()
    for matrix in ("lora_A", "lora_B"):  # apart, since A's random start would hide a change in B
        found, expected = (torch.cat([t[key].flatten() for key in theirs if matrix in key]) for t in (ours, theirs))
        assert expected.any() and (found - expected).norm() <= 1e-4 * expected.norm()


def test_the_first_releases_fifteen_presets_are_stored():
    assert len(set(CASES["runs"]) & set(ALGORITHMS)) == 15


@pytest.mark.parametrize("name", CASES["runs"])
def test_a_preset_samples_the_same_tokens_and_reaches_the_same_adapter(name, train, stored):
    train(*command(name)).ok()
    assert_as_released(stored / "whole" / name)


@pytest.mark.parametrize("name", CASES["stopped"])
def test_a_run_that_the_first_release_began_resumes_under_its_command(name, train, stored):
    """One for each collector, two of them with a critic."""
    shutil.copytree(stored / "stopped" / name, "run")
    assert "Resuming from step 2" in train(*command(name)).ok().err
    assert_as_released(stored / "whole" / name)


def test_its_runs_can_be_evaluated_reported_and_exported(grpo, stored):
    runs = sorted((stored / "stopped").iterdir())
    assert len(grpo("report", *runs, "--json").ok().json["runs"]) == len(CASES["stopped"])
    for run in stored / "stopped/dapo", stored / "stopped/t_ppo":
        evaluated, then = grpo("eval", run, "--json").ok().json, json.loads((run / "eval/step-2.json").read_text())
        assert {name: evaluated[name] for name in then} == then
        assert grpo("export", run, "--to", run.name, "--json").ok().json["logit_change"] > 0


@pytest.mark.parametrize(
    ("name", "difference"),
    [
        ("columns", "now reads"),
        ("turns", "now reads"),
        ("answers", "the answer of row 2"),
        ("thinking", "model=qwen3-0.6b now sets data.chat_template_kwargs.enable_thinking=False"),
        ("template", "keeps its reading of the data and its tokenizer"),
        ("beside", "An earlier release began this run"),
        ("critic", "recipe=quickstart now sets algo.critic.pretrain_steps=3"),
    ],
)
def test_a_run_keeps_the_reading_that_it_began_with_and_the_log_says_so(name, difference, train, grpo, models):
    write_inputs(models["qwen2"])
    with tarfile.open(STORED / "readings.tar.xz") as archive:
        archive.extractall("stored", filter="data")
    for file in Path("stored", name).rglob("*"):
        if file.suffix in (".json", ".jsonl", ".yaml"):
            file.write_text(file.read_text().replace("/ROOT", str(models.root)).replace("/INPUTS", str(Path.cwd())))
    command = *COMMANDS[name], f"run.dir=stored/{name}"
    assert difference in train(*command).ok().err
    found = [[row["prompt_ids"], row["completion_ids"]] for row in read_jsonl(f"stored/{name}/samples/step-2.jsonl")]
    assert found == json.loads(Path(f"stored/{name}.json").read_text())
    assert "Resuming from step 2" in train(*command, "train.steps=3").ok().err
    grpo("eval", f"stored/{name}").ok()
    if name == "critic":
        assert "head_lr: null" in Path("stored/critic/config.yaml").read_text()
