"""The real vLLM engine, in the trainer's process, on the CPU kernels of support/vllm_on_cpu."""

import json
import os
import shutil
import sys
import time
import uuid
from pathlib import Path
from statistics import fmean

import pytest
from safetensors.torch import load_file

from grpo_cli.records import GAP
from support import processes
from support.agents import GAME, assert_sound_episodes
from support.plain import PlainModel
from support.processes import GRPO, TESTS, family, is_gone, started, steps_done, wait_until
from support.runs import POOL, assert_ends_at_loops, assert_ends_at_stop_strings, assert_pool_was_sound
from support.tiny import IDLE, peft_adapter, read_jsonl, variant

ASKED_FOR_GRAPHS = """
import sys, vllm
from vllm.config import CUDAGraphMode
from vllm.config.model import _FLOAT16_NOT_SUPPORTED_MODELS
from vllm.engine.arg_utils import EngineArgs
from grpo_cli.cli.app import run
from grpo_cli.engines.vllm_params import REFUSE_FLOAT16

def only_configure(model, **arguments):
    config = EngineArgs(model, **arguments).create_engine_config()
    graphs, rows = config.compilation_config, arguments["max_num_seqs"]
    config.model_config.enforce_eager, graphs.cudagraph_mode = False, CUDAGraphMode.FULL_AND_PIECEWISE
    graphs.cudagraph_capture_sizes = arguments.get("cudagraph_capture_sizes")  # which a CPU has cleared
    graphs.max_cudagraph_capture_size = arguments.get("max_cudagraph_capture_size")
    config._set_cudagraph_sizes()
    # A decoding pass takes the next larger graph, and none that has more rows than the engine.
    fits = config.scheduler_config.max_num_batched_tokens <= rows * config.model_config.max_model_len
    raise ValueError(f"{rows} rows: {rows in graphs.cudagraph_capture_sizes}, {fits}")

assert set(REFUSE_FLOAT16) == set(_FLOAT16_NOT_SUPPORTED_MODELS)
vllm.LLM = only_configure
for rows in 3, 904, 1024:
    run(["train", "--config", sys.argv[1], "sampler=vllm", f"sampler.vllm.max_num_seqs={rows}"])
"""
ENGINE = "sampler=vllm", "sampler.vllm.max_num_seqs=32", "sampler.vllm.kv_cache_gib=0.02"


@pytest.mark.parametrize("runner", ["v1", "v2"])
def test_each_published_adapter_is_the_one_that_samples(runner, tiny):
    script = [sys.executable, TESTS / "support/vllm_swaps.py", tiny, runner]
    assert "matched" in processes.run(script, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}).stdout


SEVERAL_RUNS = """
import sys, grpo_cli
def stop(row):
    raise KeyboardInterrupt
options = *sys.argv[2:], "run.dir=run", "train.save_every=1", "train.lr=0.05"
try:
    grpo_cli.train(*options, config=sys.argv[1], on_step=stop)
except KeyboardInterrupt:
    grpo_cli.train(*options, config=sys.argv[1])
grpo_cli.evaluate("run", *sys.argv[2:], "run.dir=curve", "eval.samples=2", checkpoint="all")
"""


def test_one_python_process_starts_vllm_again_after_a_stop_and_swaps_checkpoints_in_it(tiny, models):
    processes.run([sys.executable, "-c", SEVERAL_RUNS, tiny, *ENGINE])
    assert [row[GAP] < 1e-3 for row in read_jsonl("run/metrics.jsonl")] == [True, True]
    for step in 1, 2:
        plain = PlainModel(models["qwen2"], load_file(f"run/checkpoints/step-{step}/adapter_model.safetensors"))
        for row in read_jsonl(f"curve/eval/step-{step}.jsonl"):
            expected = plain.logprobs(row["prompt_ids"], row["completion_ids"])[0].tolist()
            assert row["logprobs"] == pytest.approx(expected, abs=1e-3)


def test_the_widest_pass_gets_a_graph_and_a_small_engine_holds_its_warm_up(tiny):
    said = processes.run([sys.executable, "-c", ASKED_FOR_GRAPHS, tiny]).stderr
    assert all(f"{rows} rows: True, True" in said for rows in (3, 904, 1024)), said


def test_the_benchmark_of_the_hosts_cost_runs_every_way_on_the_same_tokens():
    script = TESTS.parent / "scripts/benchmark/host_cost.py"
    costs = json.loads(processes.run([sys.executable, script, "--groups=2", "--repeats=1", "--json"]).stdout)
    assert all(costs[name] > 0 for name in ("ours", "ours_pausable", "llm_generate", "embedded", "step"))
    assert costs["rows"] == 16 and 24 * 8 < costs["pass_operations"] <= 450 and 0 < costs["waits_per_pass"] <= 1 / 8


def test_the_benchmark_of_commands_measures_the_cases_that_are_asked_for():
    script = TESTS.parent / "scripts/benchmark/commands.py"
    printed = processes.run([sys.executable, script, "--sizes=small", "--only=help|^exact|^judge", "--json"]).stdout
    helping, *grading = map(json.loads, printed.splitlines())
    assert len(grading) == 2 and all(each["peak_mib"] > helping["peak_mib"] > 0 for each in grading)


@pytest.mark.parametrize("names", [["qwen3_moe+shared"], ["gemma3_text+shared", "gemma2", "mixtral"]], ids="-".join)
def test_windowed_models_and_mixtures_train_through_vllm_also_on_its_copy_of_the_base(names, tiny, models):
    script = [sys.executable, TESTS / "support/vllm_families.py", tiny, models.root, *names]
    printed = processes.run(script, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}).stdout
    assert all(f"trained {name}" in printed for name in names)


def test_training_learns_through_vllm(tiny):
    without_hint = {name: value for name, value in os.environ.items() if name != "VLLM_ENABLE_V1_MULTIPROCESSING"}
    options = "algo=dapo", "train.steps=8", "train.lr=0.01", "rollout.temperature=0.8", "eval.every=8", "run.dir=run"
    done = processes.run([*GRPO, "train", "--config", tiny, *ENGINE, *options, "--json"], env=without_hint)
    metrics = read_jsonl("run/metrics.jsonl")
    assert json.loads(done.stdout)["eval_after"]["accuracy"] == 1
    assert fmean(row["accuracy"] for row in metrics[-2:]) > metrics[0]["accuracy"] + 0.3
    assert all(row[GAP] < 1e-4 for row in metrics)


def test_a_standing_pool_on_two_ranks_continues_rows_and_ends_loops(tiny, models):
    looping = variant(models["qwen2"], "looping", likes=["2"], strength=2.1)
    options = *POOL, f"model.name={looping}", "rollout.max_repeats=2", "train.steps=5", "train.lr=1e-3", "run.dir=run"
    # Narrow, so that rows are still running when a batch is full, however quick the engine is beside the reward.
    engine = "sampler=vllm", "sampler.vllm.max_num_seqs=8", "sampler.vllm.kv_cache_gib=0.02"
    processes.run([*GRPO, "train", "--config", tiny, *engine, *options, IDLE, "--nproc", "2"])
    assert_pool_was_sound("run", 5)
    assert_ends_at_loops([row for file in Path("run/samples").iterdir() for row in read_jsonl(file)], limit=20)


def test_ragged_episodes_each_have_their_own_history(tiny, models):
    runs = {"exact": ["pace=exact"], "fast": ["pace=fast"], "windows": ["algo=t_ppo", "algo.critic.pretrain_steps=1"]}
    command = "train", "--config", str(tiny), *ENGINE, *GAME, "train.steps=3"
    commands = [[*command, *options, f"run.dir={run}"] for run, options in runs.items()]
    processes.run([sys.executable, TESTS / "support/many_on_ranks.py", json.dumps(commands)])
    for run in runs:
        assert_sound_episodes(run, PlainModel(models["qwen2"]))


def stopped_while_it_holds_an_adapter(trainer):
    """The adapter's lock. Each step has a new one, so the process is stopped while it is looked for."""
    process = family(trainer)[0]
    while True:
        process.suspend()
        wait_until(lambda: process.status() == "stopped", trainer)
        for file in process.open_files():
            if "grpo-adapters-" in file.path and file.path.endswith(".owner"):
                return Path(file.path)
        process.resume()
        time.sleep(0.01)


def test_stop_strings_an_adapter_with_several_ranks_beside_its_base_and_a_killed_runs_leftovers(tiny, models):
    shutil.copytree(
        models["qwen2"], peft_adapter(models["qwen2"], "both", rank_pattern={"down_proj": 16}), dirs_exist_ok=True
    )
    options = "model.name=both", 'rollout.stop=[12,"3 "]', "rollout.max_new_tokens=12", "run.dir=run"
    command = [*GRPO, "train", "--config", tiny, *ENGINE, *options]
    with started([*command, "train.steps=999", "train.save_every=1"], "log") as trainer:
        wait_until(lambda: steps_done("run") >= 3, trainer)
        lock = stopped_while_it_holds_an_adapter(trainer)
    (lock.parent / (mark := uuid.uuid4().hex)).touch()
    processes.run([*command, f"train.steps={steps_done('run') + 1}"])
    assert not list(lock.parents[1].glob(f"grpo-adapters-*/{mark}")) and not lock.parent.exists()
    assert_ends_at_stop_strings(
        [row for file in Path("run/samples").iterdir() for row in read_jsonl(file)], ["12", "3 "]
    )
    assert all(row[GAP] < 1e-4 for row in read_jsonl("run/metrics.jsonl"))


def test_two_ranks_each_with_an_engine_carry_t_ppo_windows(tiny):
    options = "algo=t_ppo", "algo.critic.pretrain_steps=1", "train.steps=4", "run.dir=run", "--nproc", "2", "--json"
    assert json.loads(processes.run([*GRPO, "train", "--config", tiny, *ENGINE, *options]).stdout)["steps"] == 4
    assert all(row["completions/carried"] > 0 and row[GAP] < 1e-4 for row in read_jsonl("run/metrics.jsonl"))
    longest = max(read_jsonl("run/samples/step-3.jsonl"), key=lambda row: len(row["completion_ids"]))
    assert longest["adapter_versions"] == [0, 0, 1, 1, 2, 2] and longest["adapter_version"] == 2


BLOCKED_SHUTDOWN = """
import os, time
from pathlib import Path

calls = []

def objective(tokens):
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.executor.uniproc_executor import UniProcExecutor

    # As under NCCL when the other ranks do not come. vLLM's exit handler has bound the first, and calls the second.
    EngineCore.shutdown = UniProcExecutor.shutdown = lambda self: time.sleep(3600)
    calls.append(1)
    assert os.environ["RANK"] == "0" or len(calls) < 2 + 3, "rank one is unwell"  # it is tried twice at the start
    return tokens.ratio * tokens.advantages
"""


def test_a_rank_that_fails_ends_them_all_though_the_engines_shutdown_never_returns(tiny):
    Path("own.py").write_text(BLOCKED_SHUTDOWN)
    options = "algo.objective._target_=own.py:objective", "train.updates=1", "train.steps=9", "run.dir=run"
    with started([*GRPO, "train", "--config", tiny, *ENGINE, *options, "--nproc", "2", "--json"], "log") as launcher:
        wait_until(lambda: steps_done("run") >= 2, launcher)
        members = family(launcher)
        output, _ = launcher.communicate(timeout=25)
    assert launcher.returncode == 1 and "rank one is unwell" in json.loads(output)["error"]
    wait_until(lambda: all(map(is_gone, members)), seconds=5)
    assert Path("run/checkpoints/step-2").exists()
    stored = json.loads(Path("run/run.json").read_text())
    assert stored["status"] == "failed" and "rank one is unwell" in stored["error"]
