"""The real vLLM engine, in the trainer's process, on the CPU kernels of support/vllm_on_cpu."""

import json
import os
import sys
from statistics import fmean

from grpo_cli.tracking.metrics import GAP
from support import processes
from support.processes import GRPO, TESTS
from support.tiny import read_jsonl

ENGINE = "sampler=vllm", "sampler.vllm.max_num_seqs=32", "sampler.vllm.kv_cache_gib=0.1"


def test_each_published_adapter_is_the_one_that_samples(tiny):
    script = [sys.executable, TESTS / "support/vllm_swaps.py", tiny]
    assert "matched" in processes.run(script, env=os.environ | {"PYTHONPATH": str(TESTS)}).stdout


def test_training_learns_through_vllm(tiny):
    without_hint = {name: value for name, value in os.environ.items() if name != "VLLM_ENABLE_V1_MULTIPROCESSING"}
    options = "algo=dapo", "train.steps=8", "train.lr=0.01", "rollout.temperature=0.8", "eval.every=8", "run.dir=run"
    done = processes.run([*GRPO, "train", "--config", tiny, *ENGINE, *options, "--json"], env=without_hint)
    metrics = read_jsonl("run/metrics.jsonl")
    assert json.loads(done.stdout)["eval_after"]["accuracy"] == 1
    assert fmean(row["accuracy"] for row in metrics[-2:]) > metrics[0]["accuracy"] + 0.3
    assert all(row[GAP] < 1e-4 for row in metrics)


def test_two_ranks_each_with_an_engine_carry_t_ppo_windows(tiny):
    options = "algo=t_ppo", "algo.critic.pretrain_steps=1", "train.steps=4", "run.dir=run", "--nproc", "2", "--json"
    assert json.loads(processes.run([*GRPO, "train", "--config", tiny, *ENGINE, *options]).stdout)["steps"] == 4
    assert all(row["completions/carried"] > 0 and row[GAP] < 1e-4 for row in read_jsonl("run/metrics.jsonl"))
    assert any(len(row["completion_ids"]) > 4 for row in read_jsonl("run/samples/step-3.jsonl"))
