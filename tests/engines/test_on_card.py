"""The CUDA branches, on the pretended card of support/pretend_cuda.py, with vLLM's V2 runner and Triton LoRA kernels.

A function whose name begins with `_` runs in a process that has the card.
"""

import asyncio
import copy
import json
import pkgutil
import signal
from pathlib import Path

import memory_table
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification

from grpo_cli.commands import build
from grpo_cli.commands.build import build_trainer
from grpo_cli.doctor.checks import FULL
from grpo_cli.doctor.device import check_cuda
from grpo_cli.doctor.fixture import Fixture
from grpo_cli.engines.embedded.engine import EmbeddedEngine
from grpo_cli.engines.protocol import Decoding, Request
from grpo_cli.graders.classifier import Classifier
from grpo_cli.model import loading
from grpo_cli.model.devices import to_host
from grpo_cli.model.facts import ModelFacts
from grpo_cli.model.kernels.attention import VarlenLayout
from grpo_cli.records import GAP
from grpo_cli.runs import checkpoints
from grpo_cli.system.ranks import Ranks, choose_device
from grpo_cli.training.loop import Progress
from grpo_cli.training.micro_batches import MicroBatcher
from support import on_card
from support.on_card import command
from support.plain import PlainModel, Prompt, Response, Rollout, as_batch, capture_gradients, random_rollout
from support.pretend_cuda import counts
from support.runs import assert_identical, assert_pool_was_sound
from support.tiny import CPU, VOCABULARY, load, read_jsonl, tokenizer

# Triton's interpreter takes most of a second for a pass.
SMALL = (
    "rollout.prompts=2",
    "rollout.group_size=4",
    "train.updates=1",
    "train.lr=0.05",
    "train.save_every=1",
    "train.keep_checkpoints=9",
)
FLASH = "_varlen_attn_backward"
BFLOAT16_NOISE = 0.02  # of the tiny model's log-probs, on average


def assert_sampled_by_its_adapters(run, model):
    """Each token has the log-prob that stock PEFT gives it in float32, under the adapter that its row names."""
    saved = {int(path.name[5:]): path / "adapter_model.safetensors" for path in Path(run).glob("checkpoints/step-*")}
    stock = {0: PlainModel(model)} | {step: PlainModel(model, load_file(file)) for step, file in saved.items()}
    gaps, effects = [], []
    for row in (row for file in Path(run, "samples").iterdir() for row in read_jsonl(file)):
        if "adapter_versions" not in row:
            own, base = (
                stock[n].logprobs(row["prompt_ids"], row["completion_ids"])[0] for n in (row["adapter_version"], 0)
            )
            gaps.append(own - torch.tensor(row["logprobs"]))
            effects += [own - base] * (row["adapter_version"] > 0)
    assert torch.cat(gaps).abs().mean() < BFLOAT16_NOISE < torch.cat(effects).abs().mean() / 2
    assert all((row[GAP] or 0) < BFLOAT16_NOISE for row in read_jsonl(f"{run}/metrics.jsonl"))


def _main_job(tiny, sampler):
    train = "train", "--config", tiny, "algo=dapo", sampler, *SMALL, "rollout.max_new_tokens=4", "train.steps=3"
    resume = [*train, "run.dir=run"]
    save = checkpoints.save

    def stop_after_saving(*arguments):
        checkpoints.save = save
        save(*arguments)
        signal.raise_signal(signal.SIGUSR1)

    whole = command(*train, "run.dir=whole") if "transformers" in sampler else None
    checkpoints.save = stop_after_saving
    return command(*resume), whole, resume


def _resume_evaluate_and_export(resume, sampler):
    ran = command(*resume), command("eval", "run", sampler, "run.dir=evaluated")
    exports = command("export", "run", "--to", "adapter"), command("export", "run", "--to", "merged", "--merge")
    return *ran, exports, on_card.asked_of_vllm


@pytest.mark.parametrize("sampler", ["sampler=auto", "sampler=transformers"])
def test_the_main_job_trains_is_stopped_resumes_and_is_evaluated_and_exported(sampler, tiny, models):
    stopped, whole, resume = on_card.call(_main_job, tiny, sampler)
    assert stopped.code == 75 and len(read_jsonl("run/metrics.jsonl")) == 1
    resumed, evaluated, exports, asked_of_vllm = on_card.call(_resume_evaluate_and_export, resume, sampler)
    assert resumed.code == evaluated.code == 0 and evaluated.peak > 0
    # More than the start-up check takes, so the updates ran on FlashAttention too.
    assert resumed.operations[FLASH] > evaluated.operations[FLASH]
    assert [row["updates/taken"] for row in read_jsonl("run/metrics.jsonl")] == [1, 1, 1]
    assert all(row["memory/update_gib"] > 0 for row in read_jsonl("run/metrics.jsonl"))
    assert_sampled_by_its_adapters("run", models["qwen2"])
    if whole:
        assert_identical("whole", "run", 3)
    assert asked_of_vllm.get("dtype") == (None if whole else "bfloat16")
    assert json.loads(Path("evaluated/summary.json").read_text())["problems"] > 0

    assert [(each.code, each.peak, each.operations) for each in exports] == [(0, 0, {})] * 2  # the GPU is left alone
    trained = PlainModel(models["qwen2"], load_file("run/checkpoints/step-3/adapter_model.safetensors"))
    for exported in PlainModel("merged"), PlainModel(models["qwen2"], load_file("adapter/adapter_model.safetensors")):
        assert torch.allclose(*(each.logprobs([1, 2], [3, 4, 5])[0] for each in (exported, trained)), atol=1e-4)


def _a_critic_on_a_standing_pool(tiny, sampler):
    options = "algo=vapo", "algo.critic.pretrain_steps=0", "pace=fast", sampler, *SMALL
    # Fewer rows than two steps have, so that some responses are still running at a pause.
    engine = (
        ["sampler.vllm.sleep=true", "sampler.vllm.max_num_seqs=12"] if "vllm" in sampler else ["sampler.max_rows=12"]
    )
    # The embedded engine pauses only between runs of eight passes.
    options += f"rollout.max_new_tokens={8 if 'vllm' in sampler else 24}", *engine, "run.dir=run"
    return [command("train", "--config", tiny, *options, f"train.steps={steps}").code for steps in (2, 4)]


@pytest.mark.parametrize("sampler", ["sampler=vllm", "sampler=transformers"])
def test_a_critic_trains_on_a_standing_pool_and_resumes(sampler, tiny, models):
    """The main job's test has vLLM's LoRA kernels, which are slow in Triton's interpreter."""
    assert on_card.call(_a_critic_on_a_standing_pool, tiny, sampler, lora_kernels=False) == [0, 0]
    assert_pool_was_sound("run", 4, staleness=1, gap=BFLOAT16_NOISE)
    assert_sampled_by_its_adapters("run", models["qwen2"])
    assert all(row["critic/grad_norm"] > 0 for row in read_jsonl("run/metrics.jsonl"))


def gradients(tiny, ranks, algo, *options):
    config, policy = load(tiny, f"algo={algo}", "algo.kl.beta=0.1", "train.updates=1", *options, ranks=ranks)
    trainer = build_trainer(config, MicroBatcher(policy, ranks, 24))
    rollout, stock = random_rollout(0, algo), PlainModel(config.model.name, to_host(policy.weights("policy")))
    for prompt in rollout.kept:
        for response in prompt.completions:
            response.logprobs = stock.logprobs(prompt.prompt_ids, response.ids)[0].tolist()
    by_role, _ = capture_gradients(trainer, rollout, step=1)
    return torch.cat([each.cpu() for own in by_role.values() for each in own])


def _gradients(tiny, cases):
    return [gradients(tiny, Ranks(choose_device()), *case) for case in cases]


@pytest.mark.parametrize(("card", "tolerance"), [("t4", 1e-5), ("h100", 0.06)])
def test_the_gradient_is_the_cpus_which_test_fast_path_proves(card, tolerance, tiny):
    cases = [("dapo",), ("ppo", "train.activation_checkpointing=true")]
    for case, on_the_card in zip(cases, on_card.call(_gradients, tiny, cases, card=card), strict=True):
        plain = gradients(tiny, CPU, *case)
        assert (on_the_card - plain).norm() <= tolerance * plain.norm() > 0


def _waits_by_micro_batch_size(tiny, options):
    arguments = "train", "--config", tiny, "sampler=transformers", "train.steps=1", *options.split()
    return [command(*arguments, f"train.micro_batch_tokens={tokens}") for tokens in (4096, 32)]


@pytest.mark.parametrize(
    "options",
    ["algo=dapo", "algo=ppo algo.kl.beta=0.1 algo.entropy=0.01", "algo=gspo train.activation_checkpointing=true"],
)
def test_no_micro_batch_waits_for_the_device(options, tiny):
    few, many = on_card.call(_waits_by_micro_batch_size, tiny, options)
    assert few.code == many.code == 0
    assert many.operations[FLASH] > few.operations[FLASH] + 4
    assert many.waits == few.waits


def _planned_and_counted(preset, card, options):
    """A step's update, and the embedded engine's widest passes, at full size and without values."""
    config, shape = memory_table.settings(preset, *options), memory_table.model_config(preset)
    plan, ranks = memory_table.plan(preset, card, *options), Ranks(choose_device())

    def without_weights(facts, config, dtype):
        with ranks.device:
            return AutoModelForCausalLM.from_config(config, dtype=dtype)

    loading.load_base, loading.choose_path = without_weights, lambda policy, *_: policy.use_layout(VarlenLayout)
    policy = build.build_model(config, ModelFacts(preset, copy.deepcopy(shape), None, [], Path()), ranks)
    trainer = build_trainer(config, MicroBatcher(policy, ranks, plan.micro_batch_tokens))
    # Each of two updates has one micro-batch, as full as can be. The second also holds the optimiser's moments.
    length = 512 if plan.micro_batch_tokens > 2048 else 256
    responses = [Response([1] * length, n % 2, True) for n in range(plan.micro_batch_tokens // length)]
    batch = as_batch(Rollout([Prompt(n, [n] * (len(responses) - 1), responses) for n in range(2)]))
    counts.peak = 0
    trainer.update(trainer.prepare(batch, 1), 1)
    checkpoints.take_snapshot(Progress(), trainer)
    resident = plan.footprint.weights + plan.footprint.adapters
    update = resident + plan.activations, counts.peak

    plan = memory_table.plan(preset, card, *options, "sampler=transformers")
    EmbeddedEngine._prove = lambda _: None  # which needs values
    engine = EmbeddedEngine.as_planned(policy, [], plan)
    counts.peak = 0

    async def until_the_responses_are_nearly_whole():
        # Each place in the cache has room for the longest prompt.
        prompts = [(n, *[1] * (1 if n else plan.workload.longest_prompt - 1)) for n in range(plan.rows // 8)]
        sampling = asyncio.gather(*(engine.generate(Request(each, 8, 0, 512, Decoding(1.0), True)) for each in prompts))
        while not engine.usage.passes:
            await engine.loop.idle()
        for place, row in enumerate(engine._decoder.rows):
            row.passes += (skipped := 510 - row.passes - place % 2 * 9)
            row.sample.ids.extend([place] * skipped)
        await sampling

    engine.loop.run(until_the_responses_are_nearly_whole())
    return update, (resident + plan.sampler, counts.peak)


@pytest.mark.parametrize(
    ("preset", "card", "options"),
    [
        ("qwen-0.5b", "h100", ""),
        ("qwen-0.5b", "rtx4090", "algo=vapo algo.critic.pretrain_steps=0 algo.critic.lr=1e-4"),
        ("qwen3-1.7b", "h100", ""),
        ("qwen3-1.7b", "rtx4090", "train.activation_checkpointing=true"),
        ("qwen-7b", "h100", ""),
        ("qwen-7b", "rtx4090", ""),
    ],
)
def test_the_memory_plan_is_above_the_counted_peak_at_full_size(preset, card, options):
    options = ["train.updates=2", *options.split()]
    for planned, counted in on_card.call(_planned_and_counted, preset, card, options, card=card, has_values=False):
        assert 0.7 * planned < counted <= planned


def _reward_models_scores(folders, chats):
    results = []
    for folder in folders:
        classifier, passes = Classifier(folder, trust_remote_code=False), []
        classifier.model.register_forward_hook(lambda *_, passes=passes: passes.append(1))
        counts.waits.clear()
        results.append((classifier([chat[:1] for chat in chats], [chat[1:] for chat in chats]), len(passes)))
        assert counts.waits.total() <= 3  # transformers looks at the mask
    return results


def test_a_reward_model_scores_a_group_in_one_pass_as_it_would_each_chat_alone(models):
    torch.manual_seed(0)
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    encoder = AutoConfig.for_model("bert", **sizes, intermediate_size=32, num_labels=1, initializer_range=0.5)
    stock = {"encoder": AutoModelForSequenceClassification.from_config(encoder)}
    for name, pad in {"no_padding": None, "padding_ends_a_chat": tokenizer().encode("\n")[0]}.items():
        stock[name] = AutoModelForSequenceClassification.from_pretrained(
            models["qwen2"], num_labels=1, pad_token_id=pad
        )
    for name, model in stock.items():
        model.save_pretrained(name)
        tokenizer().save_pretrained(name)
    chats = [[{"role": "user", "content": "Q"}, {"role": "assistant", "content": "ab " * n}] for n in (3, 0, 9, 1, 3)]
    found = on_card.call(_reward_models_scores, list(stock), chats, card="t4")
    for model, (scores, passes) in zip(stock.values(), found, strict=True):
        alone = [tokenizer().apply_chat_template(chat, return_tensors="pt", return_dict=False) for chat in chats]
        assert scores == pytest.approx([model.eval()(ids).logits.item() for ids in alone], abs=1e-4) and passes == 1


def _doctors_findings():
    bench = Fixture(Path.cwd(), tiny=True)
    bench.limits = 1e12, 1e11  # measuring them would take a CPU hours
    names = "attention_sdpa", "attention_varlen", "update", "update_memory", "sampling", "learning"
    return [check_cuda(), *(pkgutil.resolve_name(part.function)(bench) for part in FULL if part.name in names)]


def test_the_doctors_checks_of_the_trainer_pass():
    findings = on_card.call(_doctors_findings)
    assert [finding.status for finding in findings] == ["ok"] * 7, findings


def _refusals():
    on_the_card, on_the_host = torch.ones(3, device="cuda"), torch.ones(3)
    for mistake in (
        lambda: on_the_card + on_the_host,
        lambda: on_the_card.numpy(),
        lambda: torch.randn(3, device="cuda", generator=torch.Generator()),
    ):
        with pytest.raises((RuntimeError, TypeError), match="cuda"):
            mistake()
    before = counts.allocated
    torch.utils.swap_tensors(on_the_card, torch.ones(0, device="cuda"))
    return before - counts.allocated


def test_the_pretended_card_refuses_what_a_real_one_does():
    assert on_card.call(_refusals) == 12
