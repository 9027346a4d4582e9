"""A run starts from the adapter that was named, with all that was saved beside it, or says why it cannot."""

import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from grpo_cli.commands.build import build_model
from grpo_cli.config.compose import compose
from grpo_cli.model.facts import read_model_facts
from support.tiny import BOS, CPU, IDLE, edit_json, peft_adapter, read_jsonl, variant, words

OWN = "{% for m in messages %}[{{ m.role }}] {{ m.content }}\n{% endfor %}{{ '[tutor] ' if add_generation_prompt }}"


def assert_sampled_with(adapter, base, samples):
    """The first step's log-probs are those of PEFT's own model."""
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), str(adapter)).eval()
    for row in read_jsonl(samples)[:4]:
        logits = model(torch.tensor([row["prompt_ids"] + row["completion_ids"]])).logits[
            0, len(row["prompt_ids"]) - 1 : -1
        ]
        expected = logits.log_softmax(-1).gather(1, torch.tensor(row["completion_ids"])[:, None])[:, 0]
        assert row["logprobs"] == pytest.approx(expected.tolist(), abs=1e-3)


@pytest.mark.parametrize("with_vocabulary", [True, False])
def test_the_adapters_own_template_and_stop_token_are_used_to_the_end(with_vocabulary, train, grpo, models):
    adapter = peft_adapter(models["qwen2"], "sft")
    words(OWN, eos="<s>").save_pretrained(adapter)
    if not with_vocabulary:
        (adapter / "tokenizer.json").unlink()
    train(f"model.adapter={adapter}", "run.dir=run").ok()
    shutil.rmtree(adapter)
    grpo("eval", "run", "run.dir=evaluated").ok()
    for row in read_jsonl("run/samples/step-1.jsonl") + read_jsonl("evaluated/samples.jsonl"):
        assert words().decode(row["prompt_ids"]) == f"[user] {row['prompt']}\n[tutor] "
    for target, *merge in ["adapter"], ["merged", "--merge"]:
        grpo("export", "run", "--to", target, *merge).ok()
        exported = AutoTokenizer.from_pretrained(target)
        assert (exported.chat_template, exported.eos_token) == (OWN, "<s>")
        assert BOS in GenerationConfig.from_pretrained(target).eos_token_id


def test_a_folder_with_a_model_and_an_adapter_starts_from_both(train, grpo, models):
    alone, both = peft_adapter(models["qwen2"], "alone"), Path("both")
    for part in models["qwen2"], alone:
        shutil.copytree(part, both, dirs_exist_ok=True)
    train(f"model.name={both}", "run.dir=run").ok()
    assert_sampled_with(alone, models["qwen2"], "run/samples/step-1.jsonl")
    assert "Resuming" in train(f"model.name={both}", "run.dir=run", "train.steps=3").ok().err
    grpo("export", "run", "--to", "merged", "--merge").ok()
    grpo("export", "run", "--to", "adapter").ok()
    ids = torch.tensor([[1, 2, 3]])
    trained = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(models["qwen2"]), "run/checkpoints/step-3")
    for target in "merged", "adapter":
        logits = AutoModelForCausalLM.from_pretrained(target)(ids).logits
        torch.testing.assert_close(logits, trained.eval()(ids).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj", "lm_head"]},
        {"rank_pattern": {"down_proj": 16}, "alpha_pattern": {"q_proj": 2}},
        {"use_rslora": True, "layers_to_transform": [1]},
    ],
)
def test_an_unusual_lora_adapter_trains_resumes_and_exports(options, train, grpo, models):
    adapter = peft_adapter(models["qwen2"], "own", **options)
    command = f"model.adapter={adapter}", "algo=ppo", "algo.kl.beta=0.1", IDLE, "run.dir=run"
    train(*command, "train.steps=1").ok()
    train(*command).ok()
    assert_sampled_with(adapter, models["qwen2"], "run/samples/step-1.jsonl")
    grpo("export", "run", "--to", "merged", "--merge").ok()
    serve = grpo("export", "run", "--to", "adapter", "--json").ok().json["serve"]
    assert f"--max-lora-rank {16 if 'rank_pattern' in options else 8}" in serve
    if "rank_pattern" in options:
        server = "sampler=vllm_server", "sampler.server.retries=0"
        assert all(
            len(t) == 16 for name, t in load_file("adapter/adapter_model.safetensors").items() if "lora_A" in name
        )
        train(f"model.adapter={adapter}", *server, "sampler.server.urls=localhost:1", "--dry-run").refused("no address")


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"use_dora": True}, "use_dora"),
        ({"vocabulary": 300}, "added tokens"),
        ({"target_modules": ["q_proj", "embed_tokens"]}, "adapts the embeddings"),
    ],
)
def test_an_adapter_that_cannot_train_is_refused_by_the_dry_run(options, reason, train, models):
    adapter = peft_adapter(models["qwen2"], "own", **options)
    for dry in [], ["--dry-run"]:
        assert "Loading /" not in train(f"model.adapter={adapter}", *dry).refused(reason, "merge_and_unload").err


def test_an_adapter_of_another_base_or_a_cut_one_is_refused_by_the_dry_run(train, models):
    adapter = peft_adapter(models["qwen3"], "own")
    train(f"model.adapter={adapter}", "--dry-run").refused("does not fit model.name", "and should be")
    (adapter / "adapter_model.safetensors").write_bytes(b"\0" * 20)
    train(f"model.adapter={adapter}", "--dry-run").refused("adapter_model.safetensors cannot be read")


def test_an_adapter_that_changes_its_bases_weights_is_refused(train, models):
    adapter = peft_adapter(models["qwen2"], "own", target_modules=["lm_head"])
    tensors = load_file(file := adapter / "adapter_model.safetensors")
    save_file({name: tensor * 2 for name, tensor in tensors.items()}, file)
    train(f"model.adapter={adapter}").refused("changes base_model.model.lm_head.base_layer.weight")


def test_an_adapter_of_a_gptq_base_trains_on_the_full_one(grpo, train, models, tiny):
    quantised = {"quant_method": "gptq", "bits": 4}
    adapter, base = (
        peft_adapter(models["qwen2"], "own"),
        variant(models["qwen2"], "4bit", quantization_config=quantised),
    )
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(base))
    for dry in [], ["--dry-run"]:
        ran = grpo("train", f"model.adapter={adapter}", f"data={tiny.with_name('task.jsonl')}", *dry)
        ran.refused("quantised with gptq", "model.name")
    train(f"model.adapter={adapter}").ok()


def test_the_critic_starts_from_the_adapter(tiny, models):
    adapter = peft_adapter(models["qwen2"], "own")
    config = compose(["algo=ppo", f"model.adapter={adapter}"], [tiny])
    critic = build_model(config, read_model_facts(config.model), CPU).weights("critic")
    saved = load_file(adapter / "adapter_model.safetensors")
    assert saved and all(torch.equal(critic[name], tensor) for name, tensor in saved.items())
