"""`grpo train`, from the command line to the run folder."""

import json
import shutil
import weakref
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from grpo_cli.engines.embedded.engine import EmbeddedEngine
from grpo_cli.model import loading
from grpo_cli.model.kernels.attention import SdpaLayout
from grpo_cli.model.model import Model
from grpo_cli.records import GAP
from support.tiny import IDLE, NO_TEXT, read_jsonl, tokenizer

OWN_PARTS = """
import torch

def zero(completions, **_):
    return [0.0] * len(completions)

def truncated(tokens, cap):
    return tokens.ratio.clamp(max=cap) * tokens.advantages

def one_number(tokens):
    return tokens.logprobs.sum()

def infinite(tokens):
    return tokens.logprobs * torch.inf

def above_median(rewards):
    return (rewards > rewards.median()).double()
"""


@pytest.fixture(autouse=True)
def own_parts(in_own_folder):
    Path("own.py").write_text(OWN_PARTS)


def metrics(run="run"):
    return read_jsonl(f"{run}/metrics.jsonl")


def adapter(step, run="run"):
    return load_file(f"{run}/checkpoints/step-{step}/adapter_model.safetensors")


def same(first, second):
    return all(torch.equal(first[name], second[name]) for name in first)


def test_the_run_folder(train, grpo, models):
    ran = train("run.dir=run", "eval.every=2", "logger.report=true", "--json").ok()
    assert ran.json["run_dir"] == str(Path("run").absolute())
    assert 0 <= ran.json["eval_before"]["accuracy"] <= 1 and 0 <= ran.json["eval_after"]["accuracy"] <= 1
    assert [line.split()[1] for line in ran.err.splitlines() if line.startswith("step ")] == ["1/2", "2/2"]
    assert "\x1b" not in ran.err
    info = json.loads(Path("run/run.json").read_text())
    assert (info["status"], info["format_version"]) == ("finished", 2) and "torch" in info["packages"]
    samples = [read_jsonl(f"run/samples/step-{step}.jsonl") for step in (1, 2)]
    assert [row["step"] for row in metrics()] == [1, 2]
    assert metrics()[-1]["num_tokens"] == sum(len(row["completion_ids"]) for rows in samples for row in rows)
    assert all(row[GAP] < 1e-5 and row["grad_norm"] > 0 for row in metrics())
    assert [{row["adapter_version"] for row in rows} for rows in samples] == [{0}, {1}]
    promised = {"group", "prompt", "prompt_ids", "completion", "completion_ids", "logprobs", "finish", "answer"}
    assert promised | {"reward", "correct"} <= set(samples[0][0])
    assert Path("run/report.html").exists() and samples[0][0]["task"] is None
    assert ran.json["forward"] == info["forward"] == "packed"
    for row, rows in zip(metrics(), samples, strict=True):
        lengths = [len(sample["completion_ids"]) for sample in rows]
        assert (row["sampling/decode_passes"], row["sampling/staleness/max"]) == (max(lengths), 0)
        assert row["sampling/occupancy"] == pytest.approx(sum(lengths) / max(lengths) / 32)
    PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(models["qwen2"]), "run/checkpoints/step-2")

    grpo("train", "--config", "run/config.yaml", "run.dir=again").ok()
    assert same(adapter(2), adapter(2, "again"))


def test_evaluation_does_not_disturb_training(train, tiny):
    data = f"data.eval={tiny.with_name('task.jsonl')}"
    train("run.dir=run", data).ok()
    assert "overlap" in train("run.dir=evaluated", data, "eval.every=1", "eval.samples=2").ok().err
    assert same(adapter(2), adapter(2, "evaluated"))


def test_seeds_differ_across_samples_prompts_rounds_and_steps(train, monkeypatch):
    seeds, generate = [], EmbeddedEngine.generate

    def spy(self, request):
        seeds.extend(request.seed + sample for sample in range(request.n))
        return generate(self, request)

    monkeypatch.setattr(EmbeddedEngine, "generate", spy)
    train("algo=dapo", "run.dir=run", "rollout.group_size=2", "train.steps=3").ok()
    assert metrics()[0]["sampling/rounds"] > 1 and len(seeds) == len(set(seeds))


def test_dapo_trains_on_full_batches_of_mixed_groups(train):
    train("algo=dapo", "run.dir=run", "rollout.group_size=4", "train.lr=1e-6", "algo.rounds.max=20").ok()
    rows = read_jsonl("run/samples/step-1.jsonl")
    kept = {row["group"] for row in rows if row["advantage"] is not None}
    assert len(kept) == 4 < len({row["group"] for row in rows})
    assert all({row["correct"] for row in rows if row["group"] == group} == {True, False} for group in kept)
    for row in rows:
        penalty = {5: -0.5 / 6, 6: -0.5}.get(len(row["completion_ids"]), 0)
        assert row["reward"] == pytest.approx(row["correct"] + penalty)


def test_dapo_with_nothing_to_learn_is_bounded_and_says_why(train):
    ran = train("algo=dapo", "reward.fn=own.py:zero", "algo.rounds.max=2", "run.dir=run").refused(code=1)
    assert "100% all wrong" in ran.err and "cut off" in ran.err
    assert [(row["sampling/rounds"], row["updates/taken"], row["grad_norm"]) for row in metrics()] == [(2, 0, 0.0)] * 2
    assert metrics()[0][GAP] < 1e-5
    assert not any(tensor.any() for name, tensor in adapter(2).items() if "lora_B" in name)


def test_gpg_replaces_tied_groups(train):
    train("algo=gpg", "run.dir=run", "rollout.group_size=2", "algo.rounds.max=30", "train.steps=1").ok()
    kept = [row for row in read_jsonl("run/samples/step-1.jsonl") if row["advantage"] is not None]
    useful = [abs(row["advantage"]) for row in kept if row["advantage"]]
    assert metrics()[0]["sampling/rounds"] > 1 and len(kept) == 8 and len(useful) >= 6
    assert useful == pytest.approx([0.5 * 8 / len(useful)] * len(useful))


def test_c3po_takes_exactly_its_budget_or_logs_the_shortfall(train):
    train("algo=c3po", "algo.budget.tokens=50", "run.dir=run").ok()
    assert all(row["trained_tokens"] == 200 and row["sampling/rounds"] > 1 for row in metrics())
    assert "budgets need" in train("algo=c3po", "algo.budget.tokens=900", "run.dir=short").ok().err
    assert all(row["budget/shortfall"] == 3600 - row["trained_tokens"] > 0 for row in metrics("short"))


def test_t_ppo_carries_sequences_across_steps(train):
    train("algo=t_ppo", "algo.critic.pretrain_steps=1", "train.steps=5", "run.dir=run").ok()
    steps = [read_jsonl(f"run/samples/step-{step}.jsonl") for step in range(1, 6)]
    for step, (rows, row) in enumerate(zip(steps, metrics(), strict=True), 1):
        assert len(rows) + row["completions/carried"] == 32 and row[GAP] < 1e-5
        assert all(len(r["logprobs"]) == len(r["completion_ids"]) <= 2 * step for r in rows)
        assert all(len(r["completion_ids"]) == 6 for r in rows if r["finish"] == "length")
    everything = [row for rows in steps for row in rows]
    assert any(NO_TEXT in row["completion_ids"][:2] and len(row["completion_ids"]) > 2 for row in everything)
    per_group = Counter(row["group"] for row in everything)
    assert max(per_group.values()) == 8 and all(per_group[group] == 8 for group in range(4))
    for rows, row in zip(
        steps[1:], metrics()[1:], strict=True
    ):  # its critic has not earned trust, so each trains whole
        assert not row["critic/judged_windows"] and row["trained_tokens"] == sum(len(r["completion_ids"]) for r in rows)
    train("algo=t_ppo", "algo.critic.pretrain_steps=0", "algo.critic.trusted_at=null", "run.dir=always").ok()
    first, second = read_jsonl("always/metrics.jsonl")
    assert second["trained_tokens"] == second["num_tokens"] - first["num_tokens"]


def test_t_ppo_without_a_finished_sequence_has_no_reward(train, monkeypatch):
    monkeypatch.setattr(EmbeddedEngine, "stop_ids", property(lambda _: set(), lambda *_: None), raising=False)
    train("algo=t_ppo", "algo.critic.pretrain_steps=0", "train.steps=3", "run.dir=run").ok()
    assert [row["reward"] is None for row in metrics()] == [True, True, False]
    assert ["critic/loss" in row for row in metrics()] == [False, False, True]


def test_a_pretrained_critic_is_saved_and_reused(train):
    train("algo=vc_ppo", "algo.critic.pretrain_steps=2", IDLE, "run.dir=run").ok()
    assert not any(tensor.any() for name, tensor in adapter(2).items() if "lora_B" in name)
    train("algo=ppo", "algo.critic.init=run/checkpoints/step-2", "algo.critic.lr=1e-30", "run.dir=next").ok()
    first, second = (load_file(f"{run}/checkpoints/step-2/state/critic.safetensors") for run in ("run", "next"))
    assert first["value_head.weight"].any()
    torch.testing.assert_close(first, second)
    train("algo=ppo", "algo.critic.init=next").refused("holds no critic")


def test_the_warm_up_starts_after_pretraining(train):
    train("algo=vc_ppo", "algo.critic.pretrain_steps=1", "train.warmup_steps=2", "train.steps=4", "run.dir=run").ok()
    assert [row["learning_rate"] for row in metrics()] == [0, 2.5e-3, 5e-3, 5e-3]


def test_the_reference_is_the_starting_adapter_and_can_be_refreshed(train, grpo):
    train("run.dir=run", "train.lr=0.05").ok()
    shutil.copytree("run/checkpoints/step-2", "sft")
    train(
        "algo=r1", "model.adapter=sft", "algo.kl.refresh_every=2", "train.updates=1", "train.steps=3", "run.dir=r1"
    ).ok()
    first, second, third = (row["kl"] for row in metrics("r1"))
    assert first < 1e-9 and second > 1e-6 and third < 1e-9
    assert not same(adapter(2), adapter(3, "r1"))
    plan = grpo("eval", "model.adapter=sft", "data=arithmetic", "rollout.max_new_tokens=4", "--dry-run", "--json").ok()
    assert plan.json["config"]["model"]["lora"]["rank"] == 4 and plan.json["config"]["model"]["name"].endswith("qwen2")


def test_an_adapter_that_changes_its_base_is_refused(train):
    train("run.dir=run").ok()
    file = Path("run/checkpoints/step-2/adapter_config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"init_lora_weights": "pissa"}))
    train(f"model.adapter={file.parent}").refused("pissa, which changes the base")


def test_reusing_the_samplers_logprobs_gives_the_same_gradient(train):
    train("run.dir=run", "train.steps=1").ok()
    train("run.dir=reused", "train.steps=1", "algo.mismatch.reuse_logprobs=true").ok()
    assert metrics("reused")[0]["grad_norm"] == pytest.approx(metrics()[0]["grad_norm"], rel=1e-4)


def test_bfloat16_trains(train):
    train("model.dtype=bfloat16", "algo=vapo", "algo.critic.pretrain_steps=0", "run.dir=run").ok()
    assert all(0 < row[GAP] < 0.05 and row["grad_norm"] > 0 for row in metrics())


def test_parts_mix_and_users_parts_plug_in(train):
    train("algo=cispo", "algo.collector=dynamic", "run.dir=mixed", "train.steps=1").ok()
    assert metrics("mixed")[0]["groups/kept"] == 4
    own = (
        "algo.objective._target_=own.py:truncated",
        "algo.objective.cap=2",
        "algo.advantage._target_=own.py:above_median",
    )
    train(*own, "run.dir=run").ok()
    assert {row["advantage"] for row in read_jsonl("run/samples/step-1.jsonl")} == {0, 1}
    assert metrics()[0]["grad_norm"] > 0
    train(own[0], "--dry-run").refused("cap")
    train("algo.objective._target_=own.py:one_number").refused("must return a tensor of shape")


def test_a_gradient_that_is_not_finite_never_reaches_the_optimiser(train):
    train("algo.objective._target_=own.py:infinite", "run.dir=run").refused("not finite", code=1)
    assert not Path("run/checkpoints").exists()
    assert json.loads(Path("run/run.json").read_text())["status"] == "failed"


def test_a_large_sampler_gap_stops_the_run(train, monkeypatch):
    generate = EmbeddedEngine.generate

    async def drifting(self, request):
        drift, turns = 0.3 * max(self.version, 0), await generate(self, request)
        return [replace(turn, logprobs=tuple(value - drift for value in turn.logprobs)) for turn in turns]

    monkeypatch.setattr(EmbeddedEngine, "generate", drifting)
    train("train.steps=5", "run.dir=run").refused("are 0.300 from", "differ from the trainer's by 0.60", code=1)
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-2"]


def test_train_rollout_and_eval_send_the_same_ids(train, grpo, tiny, models):
    shared = "--config", tiny, f"model.name={models['llama']}", f"data.eval={tiny.with_name('task.jsonl')}"
    for command in ("train", "rollout", "eval"):
        grpo(command, *shared, f"run.dir={command}").ok()
    evaluated = {row["prompt"]: row["prompt_ids"] for row in read_jsonl("eval/samples.jsonl")}
    trained, rolled = read_jsonl("train/samples/step-1.jsonl"), read_jsonl("rollout/samples.jsonl")
    assert all(row["prompt_ids"] == evaluated[row["prompt"]] for row in trained + rolled)
    assert sorted(row["completion_ids"] for row in trained) == sorted(row["completion_ids"] for row in rolled)
    assert tokenizer(bos=True).decode(evaluated["Q0"]).startswith("<s><|im_start|>user\nQ0")


def test_no_pass_is_kept_while_the_next_one_runs(train, monkeypatch):
    """Its graph would fragment the heap, and memory would grow with the number of micro-batches."""
    outputs, kept = [], []

    def watched(function):
        def call(*arguments):
            kept.extend(output for output in outputs if output() is not None)
            result = function(*arguments)
            if torch.is_grad_enabled():
                outputs.append(weakref.ref(result[0] if isinstance(result, tuple) else result))
            return result

        return call

    for name in ("logprobs", "values"):
        monkeypatch.setattr(Model, name, watched(getattr(Model, name)))
    monkeypatch.setattr(loading, "choose_path", lambda policy, *_: policy.use_layout(SdpaLayout))
    train("algo=ppo", "train.steps=1", "train.updates=1", "train.micro_batch_tokens=60").ok()
    assert len(outputs) > 4 and not kept
