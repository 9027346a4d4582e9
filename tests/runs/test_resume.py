"""A run is never lost, and a resumed one is the unbroken one."""

import errno
import itertools
import json
import random
import shlex
import shutil
import signal
from pathlib import Path

import pytest
import torch

from grpo_cli.runs import checkpoints
from grpo_cli.runs.folder import RunFolder, choose_run_dir
from grpo_cli.training.trainer import Trainer
from support.processes import TESTS, run_forked, steps_done
from support.runs import assert_identical
from support.tiny import read_jsonl, two_tasks

SYNC = "grpo_cli.system.files.sync"
APPLY = "grpo_cli.training.optimiser:Optimiser.apply"
DECODE = "grpo_cli.engines.embedded.step:DecodingStep.advance"
EVALUATE = "grpo_cli.evaluation.evaluator:Evaluator.evaluate"


def status(run):
    return json.loads(Path(run, "run.json").read_text())["status"]


@pytest.mark.parametrize(
    "algo",
    [
        "dapo",
        "r1 algo.kl.refresh_every=2",
        "vapo algo.critic.pretrain_steps=1",
        "t_ppo algo.critic.pretrain_steps=1",
        "c3po",
        "dapo TWO_TASKS",
        "dapo TWO_TASKS pace=fast rollout.max_new_tokens=20 rollout.group_size=4 sampler.max_rows=24",
        "t_ppo algo.critic.pretrain_steps=1 TWO_TASKS",
    ],
)
def test_a_run_killed_again_and_again_ends_bit_identical(algo, tiny):
    """Fourteen problems at four a step, so that epochs end along the way."""
    options = f"algo={algo}".replace("TWO_TASKS", " ".join(map(shlex.quote, two_tasks(tiny))))
    command = ["train", "--config", tiny, *shlex.split(options), "train.steps=10", "train.save_every=1"]
    command += ["train.keep_checkpoints=1", "eval.every=5"]
    assert run_forked([*command, "run.dir=whole"]) == 0
    draw = random.Random(algo)
    kills = [(SYNC, draw.randint(18, 28), 0), (APPLY, draw.randint(5, 7), 0), (SYNC, draw.randint(6, 16), 0)]
    for hook, nth, delay in [*kills, (DECODE, 3, draw.uniform(0.001, 0.05))]:
        assert run_forked([*command, "run.dir=broken"], hook, nth, delay) == -signal.SIGKILL
    assert run_forked([*command, "run.dir=broken"]) == 0
    assert_identical("whole", "broken", 10)


def test_a_kill_after_any_write_of_a_save_leaves_a_whole_checkpoint(train, tiny):
    options = "train.save_every=1", "train.keep_checkpoints=1"
    train(*options, "run.dir=whole").ok()
    train(*options, "run.dir=start", "train.steps=1").ok()
    saved_steps, statuses = [], []
    for nth in itertools.count(6):  # until a run outlives its last write
        shutil.copytree("start", run := f"killed-{nth}")
        if (code := run_forked(["train", "--config", tiny, *options, f"run.dir={run}"], SYNC, nth)) == 0:
            break
        assert code == -signal.SIGKILL
        statuses.append(status(run))
        saved_steps.append(RunFolder(Path(run)).last_step())
        resumed = f"Resuming from step {saved_steps[-1]}" in train(*options, f"run.dir={run}").ok().err
        assert resumed == (statuses[-1] == "running")
        assert_identical("whole", run, 2)
    # Kills fell on each of the checkpoint's files before it had its name, and after.
    assert saved_steps.count(1) >= 7 and saved_steps[-3:] == [2, 2, 2]
    assert statuses == ["running"] * (len(statuses) - 1) + ["finished"]  # the last write is run.json's copy


def test_signals_save_the_last_whole_step(train, tiny):
    """While sampling, between two updates, while saving and while evaluating."""
    options = "train.steps=6", "train.save_every=100", "eval.every=6"
    train(*options, "run.dir=whole").ok()
    command = ["train", "--config", tiny, *options, "run.dir=run"]
    stops = [
        (DECODE, 18, signal.SIGTERM),
        (APPLY, 6, signal.SIGUSR1),
        (SYNC, 9, signal.SIGINT),
        (EVALUATE, 1, signal.SIGTERM),
    ]
    for hook, nth, number in stops:
        before = steps_done("run")
        assert run_forked(command, hook, nth, number=number) == 75
        assert status("run") == "interrupted" and RunFolder(Path("run")).last_step() == steps_done("run") > before
    assert "eval_after" in train(*options, "run.dir=run", "--json").ok().json
    assert_identical("whole", "run", 6)


def test_a_finished_run_is_left_alone_and_can_be_extended(train):
    train("run.dir=whole", "train.steps=4").ok()
    train("run.dir=run").ok()

    def contents():
        return {path: path.stat().st_mtime_ns for path in Path("run").rglob("*") if path.is_file()}

    before = contents()
    assert "Loading" not in train("run.dir=run").ok().err and contents() == before
    train("run.dir=run", "train.steps=4", "sampler.max_rows=1000", "train.activation_checkpointing=true").ok()
    assert_identical("whole", "run", 4)
    assert "eval_after" in train("run.dir=run", "train.steps=5", "eval.every=1", "--json").ok().json


def test_a_change_that_shapes_the_training_is_refused(train, tiny):
    shutil.copy(tiny.with_name("rewards.py"), "rewards.py")
    shutil.copy(tiny.with_name("task.jsonl"), "task.jsonl")
    own = "run.dir=run", "reward.fn=rewards.py:starts_with_one", "data.train=task.jsonl"
    train(*own).ok()
    train(*own, "train.lr=0.1").refused("train.lr: 0.005 -> 0.1")
    train(*own, "seed=1").refused("seed: 0 -> 1")
    train(*own, "algo=dapo").refused("algo.collector: plain -> dynamic")
    train("run.dir=run").ok()  # the same files in another place
    Path("rewards.py").write_text(Path("rewards.py").read_text().replace('"1"', '"2"'))
    Path("task.jsonl").write_text(Path("task.jsonl").read_text().replace("Q1", "Z1"))
    train(*own).refused("rewards.py: the file has changed", "data.train: its problems differ")
    assert status("run") == "finished"


def test_the_last_few_and_the_best_checkpoints_are_kept(train, grpo):
    train("run.dir=run", "train.steps=1", "eval.every=1").ok()
    summary = Path("run/eval/step-1.json")
    summary.write_text(json.dumps(json.loads(summary.read_text()) | {"accuracy": 2.0}))
    train("run.dir=run", "train.steps=5", "eval.every=1", "train.keep_checkpoints=2").ok()
    assert RunFolder(Path("run")).steps_in("checkpoints") == [1, 4, 5]
    for which, step in ("best", 1), ("last", 5), ("4", 4):
        plan = grpo("eval", "run", "--checkpoint", which, "--dry-run", "--json").ok().json
        assert plan["config"]["model"]["adapter"].endswith(f"step-{step}")
    grpo("eval", "run", "--checkpoint", "3").refused("1, 4, 5")
    train("run.dir=run", "train.steps=6", "eval.every=1", "eval.samples=2", "train.keep_checkpoints=1").ok()
    assert RunFolder(Path("run")).steps_in("checkpoints") == [1, 6]
    shutil.rmtree("run/checkpoints")
    train("run.dir=run").refused("checkpoints are gone")


def test_a_full_disk_keeps_the_last_checkpoint(train, monkeypatch):
    train("run.dir=whole").ok()
    train("run.dir=run", "train.steps=1").ok()

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "save_tensors", full)
        train("run.dir=run").refused("No space left", "resume", code=1)
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-1"]
    train("run.dir=run").ok()
    assert_identical("whole", "run", 2)


def test_running_out_of_memory_saves_and_says_what_to_lower(train, monkeypatch):
    def learn(self, plan, step, learn=Trainer.update):
        return learn(self, plan, step) if step == 1 else torch.empty(1 << 50)

    monkeypatch.setattr(Trainer, "update", learn)
    train("run.dir=run").refused("train.micro_batch_tokens", code=1)
    assert status("run") == "failed" and RunFolder(Path("run")).last_step() == 1


def test_a_damaged_or_newer_run_is_refused(train):
    train("run.dir=run").ok()
    Path("run/checkpoints/step-2/state/optimizer.safetensors").write_text("x")
    train("run.dir=run", "train.steps=3").refused("is damaged", code=1)
    Path("run/run.json").write_text('{"format_version": 99}')
    train("run.dir=run").refused("Upgrade")


def test_a_folder_has_one_writer_and_one_purpose(train, grpo):
    with RunFolder(Path("run")).locked():
        train("run.dir=run").refused("Another run is writing")
    train("run.dir=run").ok()
    grpo("rollout", "run", "run.dir=run").refused("holds the results of `grpo train`")
    Path("mine/checkpoints").mkdir(parents=True)
    train("run.dir=mine").refused("would be overwritten")


def test_default_folders_differ_except_for_one_slurm_job(monkeypatch):
    assert len({choose_run_dir(None, "train") for _ in range(20)}) == 20
    monkeypatch.setenv("SLURM_JOB_ID", "41")
    monkeypatch.setenv("SLURM_ARRAY_JOB_ID", "40")
    assert (choose_run_dir(None, "train").name, choose_run_dir(None, "train", sweep=True).name) == (
        "slurm-41",
        "slurm-40",
    )


def test_a_stored_run_of_format_1_resumes_and_reports(train, grpo, tiny, models):
    """The folder in tests/data was written by the first release. Only its paths are this machine's."""
    shutil.copytree(TESTS / "data" / "run-format-1", "run")
    config = Path("run/config.yaml")
    config.write_text(config.read_text().replace("/ROOT", str(models.root)))
    assert "Resuming from step 2" in grpo("train", "--config", config, "run.dir=run", "train.steps=3").ok().err
    assert [row["step"] for row in read_jsonl("run/metrics.jsonl")] == [1, 2, 3]
    grpo("report", "run").ok()
