"""Two gloo ranks, through the real torchrun."""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from grpo_cli.cli.launch import _cause
from grpo_cli.cli.outcome import failure
from grpo_cli.errors import Interrupted, PeerFailed
from grpo_cli.system.ranks import torchrun_options
from support import processes
from support.agents import GAME, assert_sound_episodes
from support.plain import ALGORITHMS, WITH_CRITIC
from support.processes import GRPO, TESTS, family, is_gone, started, steps_done, wait_until
from support.runs import POOL, assert_identical, assert_pool_was_sound, assert_same_step, copies
from support.tiny import IDLE, read_jsonl, two_tasks

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
TORCHRUN += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


def test_two_ranks_give_the_ids_and_gradients_of_one_for_every_algorithm(grpo, tiny, models, wandb_home):
    """Three prompts, so the ranks' work is unequal; and one prompt, so that a rank has none."""
    cases = {algo: [f"algo={algo}", "rollout.prompts=3"] for algo in ALGORITHMS}
    cases["distill"] = ["algo=distill", "rollout.prompts=3", f"algo.teacher={models.teacher}"]
    cases["idle"] = ["algo=ppo", "rollout.prompts=1", "algo.kl.beta=0.1"]
    cases["mix"] = ["algo=dapo", "rollout.prompts=3", "rollout.group_size=3", *two_tasks(tiny)]
    for algo in ALGORITHMS:
        cases[f"{algo}+game"] = [*cases[algo], *GAME, "reward.correct_at=1"]
    # T-PPO has no gradient until a rewarded sequence has finished, which takes three windows.
    steps, on_two = dict.fromkeys(cases, 2) | {"t_ppo": 4, "t_ppo+game": 4}, []
    for name, options in cases.items():
        options += ["algo.critic.pretrain_steps=0"] * (name.removesuffix("+game") in WITH_CRITIC)
        command = ["train", "--config", str(tiny), *options, "train.updates=1", "train.max_grad_norm=1e9", IDLE]
        grpo(*command, f"train.steps={steps[name] - 1}", f"run.dir={name}-one").ok()
        copies(f"{name}-one", f"{name}-two")
        command.append(f"train.steps={steps[name]}")
        grpo(*command, f"run.dir={name}-one").ok()
        on_two.append([*command, f"run.dir={name}-two"])
    evaluation = ["eval", "grpo-one", "eval.samples=4", "data.holdout=0.4"]
    grpo(*evaluation, "run.dir=eval-one").ok()
    grpo("eval", "mix-one", *evaluation[2:], "run.dir=eval-mix-one").ok()
    on_two.append(["eval", "mix-one", *evaluation[2:], "run.dir=eval-mix-two"])
    on_two += [[*evaluation, "run.dir=eval-two"], ["train", "--config", str(tiny), "logger=wandb", "run.dir=logged"]]
    pooled = ["train", "--config", str(tiny), *POOL, "algo=dapo", "rollout.prompts=3"]
    pooled.append(f"rollout.selector._target_={TESTS.parent}/examples/methods/pass_rate.py:PassRate")
    for folder, last in ("pool-whole", 5), ("pool-resumed", 2), ("pool-resumed", 5):
        on_two.append([*pooled, f"train.steps={last}", f"run.dir={folder}"])
    on_two.append(["train", "--from", "pool-resumed/checkpoints/step-2", "run.dir=pool-forked"])
    curve = ["eval", "grpo-one", "--checkpoint=all", "eval.samples=4", "logger.report=false"]
    grpo(*curve, "run.dir=curve-one").ok()
    on_two.append([*curve, "run.dir=curve-two"])
    processes.run([*TORCHRUN, TESTS / "support/many_on_ranks.py", json.dumps(on_two)])

    for name in cases:
        roles = ["policy"] + ["critic"] * (name.removesuffix("+game") in (*WITH_CRITIC, "idle"))
        assert_same_step(f"{name}-one", f"{name}-two", steps[name], roles)
    assert_sound_episodes("gspo+game-two")
    assert_identical("pool-whole", "pool-resumed", 5)
    ends = [Path(f"pool-{run}/checkpoints/step-5/state/checksums.json").read_text() for run in ("whole", "forked")]
    assert ends[0] == ends[1]
    grpo(*pooled, "train.steps=7", "run.dir=pool-resumed").ok()  # on one rank
    assert_pool_was_sound("pool-resumed", 7)
    assert len(list(Path("logged/wandb").glob("offline-run-*/*.wandb"))) == 1
    for name in ("eval", "eval-mix", "curve"):
        assert Path(f"{name}-one/summary.json").read_text() == Path(f"{name}-two/summary.json").read_text()


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGTERM])
def test_a_signal_to_two_ranks_ends_in_75_and_one_rank_resumes(number, tiny, train):
    command = [*GRPO, "train", "--config", tiny, "train.steps=9999", "run.dir=run", "--nproc", "2", "--json"]
    with started(command, "log") as launcher:
        wait_until(lambda: steps_done("run") >= 2, launcher)
        members = family(launcher)
        for _ in range(4):  # people, and schedulers, signal more than once
            launcher.send_signal(number)
            time.sleep(0.02)
        output, _ = launcher.communicate(timeout=60)
    assert (launcher.returncode, json.loads(output)["status"]) == (75, "interrupted")
    assert len(members) == 7 and all(map(is_gone, members))
    assert json.loads(Path("run/run.json").read_text())["status"] == "interrupted"
    done = steps_done("run")
    assert json.loads(output)["new_steps"] == done
    assert f"Resuming from step {done}" in train("run.dir=run", f"train.steps={done + 1}").ok().err


@pytest.mark.parametrize("rank", ["0", "1"])
def test_a_rank_that_is_killed_leaves_a_failed_run_that_no_script_would_requeue(rank, tiny):
    with started(
        [*TORCHRUN, "-m", "grpo_cli", "train", "--config", tiny, "train.steps=9999", "run.dir=run"], "log"
    ) as launcher:
        wait_until(lambda: steps_done("run") >= 2, launcher)
        next(child for child in family(launcher)[0].children() if child.environ()["RANK"] == rank).kill()
        launcher.communicate(timeout=60)
    stored = json.loads(Path("run/run.json").read_text())
    assert (stored["status"], stored["error"][:11]) == ("failed", f"Rank {rank} died")


def test_ranks_that_are_stuck_for_good_still_end_with_the_cause():
    with started([*TORCHRUN, TESTS / "support/stuck_rank.py"], "log") as launcher:
        wait_until(Path("run/.failure").exists, launcher)
        output, _ = launcher.communicate(timeout=20)
    assert launcher.returncode == 1 and json.loads(output)["error"] == "rank 1: rank one is unwell"
    assert json.loads(Path("run/run.json").read_text())["status"] == "failed"


JOIN_ALONE = """
import signal, sys, threading, os
from grpo_cli.cli.outcome import respond
from grpo_cli.system.exiting import leave
from grpo_cli.system.ranks import join_ranks

if sys.argv[1] == "signalled":
    threading.Timer(1, os.kill, (os.getpid(), signal.SIGTERM)).start()
leave(respond("train", join_ranks(first_contact_seconds=3).__enter__, as_json=True))
"""


@pytest.mark.parametrize(
    ("case", "code", "phrase"),
    [
        ("waits", 1, "Not all of the 2 ranks joined"),
        ("signalled", 75, "SIGTERM"),
        ("no_interface", 1, "GLOO_SOCKET_IFNAME"),
    ],
)
def test_a_rank_whose_peer_never_comes_ends_with_the_cause(case, code, phrase):
    """The store is there, as torchrun's is when another node's rank has failed before joining."""
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    place = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port)}
    place |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "GLOO_SOCKET_IFNAME": "none0" if case == "no_interface" else "lo"}
    done = subprocess.run(
        [sys.executable, "-c", JOIN_ALONE, case], env=os.environ | place, capture_output=True, timeout=90
    )
    result = json.loads(done.stdout)
    assert done.returncode == code and phrase in result["error"] and "traceback" not in result
    assert ("could not connect" in result["error"]) == (case == "no_interface")


def test_an_exit_handler_that_blocks_does_not_keep_a_process():
    script = (
        "import atexit, time; from grpo_cli.system import exiting; exiting.EXIT_SECONDS = 0.1\n"
        "assert not exiting.finishes_within(0.01, lambda: time.sleep(3600)) and exiting.finishes_within(60, int)\n"
        "atexit.register(time.sleep, 3600); exiting.leave(75)"
    )
    assert subprocess.run([sys.executable, "-c", script], timeout=60).returncode == 75


def test_the_launcher_reports_the_cause_and_not_its_effects():
    def report(error, is_effect=False):
        return {"result": failure(error), "is_effect": is_effect}

    stopped, broken = report(Interrupted("stopped")), report(RuntimeError("[gloo] connection closed"))
    effect, crash = report(PeerFailed("rank 2: division by zero"), is_effect=True), report(ZeroDivisionError())
    assert _cause([effect, broken, crash, stopped], 4) == crash["result"]
    assert _cause([effect], 2) == effect["result"]
    assert _cause([broken, stopped], 2) == stopped["result"]
    assert _cause([stopped], 2) is None


def test_torchrun_is_given_only_options_that_it_has(monkeypatch):
    from torch.distributed import run

    assert run.parse_args([*torchrun_options(2), "script.py"]).shutdown_timeout == 120
    monkeypatch.setattr(run, "get_args_parser", argparse.ArgumentParser)
    assert not any("shutdown" in option for option in torchrun_options(2))


def test_a_signal_stops_a_sweep_and_a_failed_job_does_not(tiny):
    sweep = "-m", f"data.train=gone.csv,{tiny.with_name('task.jsonl')}", "train.steps=9999", "run.dir=sweep", "--json"
    with started([*GRPO, "train", "--config", tiny, *sweep], "log") as launcher:
        wait_until(lambda: any(map(steps_done, Path("sweep").glob("*"))), launcher)
        members = family(launcher)
        launcher.send_signal(signal.SIGTERM)
        output, _ = launcher.communicate(timeout=60)
    assert json.loads(output)["new_steps"] == sum(map(steps_done, Path("sweep").glob("*")))
    assert launcher.returncode == 75 and all(map(is_gone, members)) and list(Path("sweep").glob("*/checkpoints/*"))
    assert "no file gone.csv" in Path("log").read_text()


def test_a_sweep_runs_each_job_in_its_own_folder(grpo, train, tiny):
    sweep = "-m", "algo=grpo,dapo", "seed=0,1", "run.dir=sweep", "eval.every=2", "data.holdout=0.3"
    train(*sweep, "--index", "4").refused("4 jobs")
    train("-m", "algo=grpo,dapoo").refused("Did you mean dapo")
    assert train(*sweep, "--index", "3", "--json").ok().json["run_dir"].endswith("sweep/algo=dapo,seed=1")
    assert [path.name for path in Path("sweep").iterdir()] == ["algo=dapo,seed=1"]
    jobs = train("-m", "seed=0,1", "run.dir=seeds", "--json").ok().json["jobs"]
    assert [(job["name"], job["status"]) for job in jobs] == [("seed=0", "finished"), ("seed=1", "finished")]
    assert read_jsonl("seeds/seed=0/samples/step-1.jsonl") != read_jsonl("seeds/seed=1/samples/step-1.jsonl")
    grpo("eval", "sweep/algo=dapo,seed=1").ok()
