"""Which layers are adapted, a model with code of its own, and images in the data."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from grpo_cli.commands.build import build_model
from grpo_cli.config.compose import compose
from grpo_cli.model.facts import read_model_facts
from grpo_cli.model.targets import layers_of
from grpo_cli.records import GAP, TokenSequence
from support.families import by_parity, family_model, stock_logprobs
from support.tiny import CPU, edit_json, peft_adapter, read_jsonl, write_jsonl

OWN_CODE = """
from transformers import Qwen2Config, Qwen2ForCausalLM

class OwnConfig(Qwen2Config):
    model_type = "own"

class OwnModel(Qwen2ForCausalLM):
    config_class = OwnConfig

    def forward(self, input_ids, attention_mask=None, past_key_values=None, use_cache=None, inputs_embeds=None,
                labels=None, output_attentions=None, output_hidden_states=None, return_dict=None):
        return super().forward(input_ids, attention_mask, past_key_values=past_key_values, use_cache=use_cache)
"""


def adapted(run):
    return set(layers_of(load_file(next(Path(run).glob("checkpoints/*/adapter_model.safetensors")))))


@pytest.mark.parametrize(
    ("targets", "expected"),
    [
        ("[q_proj,mlp.down_proj]", {f"{n}.{name}" for n in (0, 1) for name in ("self_attn.q_proj", "mlp.down_proj")}),
        (r".*\.1\.mlp\.(up|gate)_proj", {"1.mlp.up_proj", "1.mlp.gate_proj"}),
    ],
)
def test_only_the_named_layers_are_adapted_also_for_the_reference_and_the_critic(targets, expected, train):
    ran = train(f"model.lora.targets={targets}", "algo=ppo", "train.lr=0.02", "run.dir=run").ok()
    assert adapted("run") == {f"model.layers.{name}" for name in expected} and "k_proj" not in ran.err
    assert all(row[GAP] < 1e-4 for row in read_jsonl("run/metrics.jsonl"))
    train("algo=ppo", "train.lr=0.02", "run.dir=run", "train.steps=3").refused("model.lora.targets")


def test_a_short_name_reaches_neither_experts_nor_a_vision_tower(train, grpo, models):
    for name, target, expected in (
        ("qwen3_moe", "down_proj", {"model.layers.0.mlp.down_proj"}),
        ("gemma3", "q_proj", {f"model.language_model.layers.{n}.self_attn.q_proj" for n in (0, 1)}),
    ):
        options = f"model.name={family_model(models, name)}", f"model.lora.targets={target}", "train.steps=1"
        train(*options, by_parity(), f"run.dir={name}").ok()
        grpo("export", name, "--to", f"{name}-adapter").ok()
        assert adapted(name) == expected


def test_a_target_that_cannot_be_adapted_is_refused_with_those_that_can(train, models):
    mixture = f"model.name={family_model(models, 'qwen3_moe')}"
    train("model.lora.targets=[q_prj]", "--dry-run").refused("names no layer", "Did you mean q_proj")
    train("model.lora.targets=[lm_head]", "--dry-run").refused("stay frozen", "down_proj")
    train("model.lora.targets=(", "--dry-run").refused("no regular expression")
    train("model.lora.targets=*_proj", "--dry-run").refused(".*_proj")
    train("model.lora.targets=all_linear", "--dry-run").refused("Did you mean all-linear")
    train(mixture, "model.lora.targets=experts", "--dry-run").refused("stay frozen")
    own = f"model.adapter={peft_adapter(models['qwen2'], 'adapter')}"
    train(own, "model.lora.targets=q_proj", "--dry-run").refused("brings its own layers")


def test_an_adapter_from_a_multimodal_models_text_class_loads_on_its_own_class(models):
    folder = family_model(models, "qwen3_5")
    torch.manual_seed(0)
    settings = LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    text_class = get_peft_model(AutoModelForCausalLM.from_pretrained(folder), settings).eval()
    text_class.save_pretrained("adapter")
    assert not any("language_model" in name for name in load_file("adapter/adapter_model.safetensors"))
    config, each = compose([f"model.name={folder}", "model.adapter=adapter"]), TokenSequence.of(0, (1, 2, 3), (4, 5, 6))
    found = build_model(config, read_model_facts(config.model), CPU).fixed_logprobs([each])
    torch.testing.assert_close(found, stock_logprobs(text_class, each.prompt_ids, each.ids)[0], atol=5e-5, rtol=1e-5)


def test_a_model_whose_tokens_see_later_ones_is_refused(train, models):
    both_ways = family_model(models, "gemma3_text", use_bidirectional_attention=True)
    train(f"model.name={both_ways}").refused("depend on later tokens")


def test_a_models_own_code_runs_only_when_it_is_trusted(train, grpo, models, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = Path(shutil.copytree(models["qwen2"], tmp_path / "own"))
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\n{OWN_CODE}")
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    edit_json(folder / "config.json", model_type="own", architectures=["OwnModel"], auto_map=classes)
    train(f"model.name={folder}", "run.dir=run").refused("model.trust_remote_code=true")
    assert not Path("ran").exists()
    train(f"model.name={folder}", "model.trust_remote_code=true", "run.dir=run").ok()
    exported = grpo("export", "run", "--to", "merged", "--merge", "--json").ok().json
    assert exported["serve"].endswith("--trust-remote-code") and Path("merged/own.py").exists()
    assert json.loads(Path("merged/config.json").read_text())["architectures"] == ["OwnModel"]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is it?"}]}]},
        {"prompt": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}]},
        {"prompt": "What is it?", "image": "cats/1.jpg"},
        {"prompt": "<image>What is it?", "image_url": "https://example.org/1"},
        {"prompt": "<image>What is it?", "images": [{"bytes": None, "path": "1.png"}]},
    ],
)
def test_images_in_the_data_are_refused(row, train):
    data = write_jsonl("data.jsonl", [row | {"answer": "1"}] * 2)
    train(f"data.train={data}", "--dry-run").refused("image", "Only text is trained on")


def test_a_column_that_only_has_an_images_name_is_text(train):
    data = write_jsonl(
        "data.jsonl", [{"prompt": f"Q{n}", "answer": "1", "figure": "42", "image": None} for n in (1, 2)]
    )
    assert train(f"data.train={data}", "--dry-run", "--json").ok().json["data"]["train"] == 2


def test_a_setting_that_is_typed_as_a_flag_or_as_none_is_answered(train):
    train("--learning_rate", "1e-5").refused("use train.lr")
    train("--trust-remote-code").refused("model.trust_remote_code")
    train("--seed=1").refused("seed=VALUE")
    train("--dryrun").refused("--dry-run")
    train("reward.correct=none", "--dry-run").refused("write null")
