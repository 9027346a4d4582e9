"""A base in 4 bits, through the real bitsandbytes, against a plain model with the same unpacked weights."""

import importlib.util
import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from grpo_cli.memory.footprint import Footprint, Shape
from grpo_cli.model.adapters import write_adapter
from grpo_cli.model.devices import to_host
from grpo_cli.records import GAP, TokenSequence
from support import plain
from support.families import stock, stock_logprobs
from support.runs import assert_identical
from support.tiny import load, read_jsonl, tokenizer, variant

NF4 = "model.quantization=nf4"
SEQUENCES = [TokenSequence.of(0, range(30, 40), range(50, 50 + length)) for length in (9, 1, 5)]


def in_four_bits(folder):
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=settings, device_map="cpu")


def logprobs_of(model, each=SEQUENCES[0]):
    return stock_logprobs(model, each.prompt_ids, each.ids)[0]


@pytest.fixture
def quantised(models):
    """A checkpoint that is stored in 4 bits."""
    in_four_bits(models["qwen2"]).save_pretrained("quantised")
    tokenizer().save_pretrained("quantised")
    return Path("quantised").absolute()


def test_logprobs_and_gradients_are_those_of_the_unpacked_weights_in_a_seventh_of_their_bytes(tiny, models):
    _, policy = load(tiny, NF4)
    write_adapter(Path("adapter"), policy, to_host(policy.weights("policy")))
    unpacked = in_four_bits(models["qwen2"]).dequantize(torch.float32)
    model = PeftModel.from_pretrained(unpacked, "adapter", is_trainable=True).eval()
    expected = torch.cat([logprobs_of(model, each) for each in SEQUENCES])
    found, _ = policy.logprobs(SEQUENCES)
    found.sum().backward()
    assert policy.layout
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-5)
    assert (found[:9] - logprobs_of(stock(models["qwen2"], "adapter"))).abs().max() > 0.01
    gradient = plain.gradient_of(expected.sum(), [each for each in model.parameters() if each.requires_grad])
    plain.assert_equal_gradients(torch.cat([w.grad.flatten() for w in policy.weights("policy").values()]), gradient)
    held = sum(each.nbytes for name, each in policy.base.named_parameters() if "lora_" not in name)
    assert Footprint(Shape.of(policy.base.config), torch.float32, 4, bits=4).weights == pytest.approx(held, rel=0.02)


def test_a_run_learns_resumes_exactly_and_merges_into_the_full_base(train, grpo, models):
    options = NF4, "algo.kl.beta=0.01", "train.lr=0.02"
    train(*options, "train.steps=5", "run.dir=whole").ok()
    for steps in 3, 5:
        train(*options, f"train.steps={steps}", "run.dir=run").ok()
    assert_identical("whole", "run", 5)
    metrics = read_jsonl("run/metrics.jsonl")
    assert metrics[-1]["accuracy"] > metrics[0]["accuracy"] + 0.3 and all(row[GAP] < 1e-4 for row in metrics)
    train("algo.kl.beta=0.01", "train.lr=0.02", "train.steps=6", "run.dir=run").refused("model.quantization")
    assert "exported on the full one" in grpo("export", "run", "--to", "merged", "--merge").ok().err
    assert "on the base in 4 bits" in Path("merged/README.md").read_text()
    expected = logprobs_of(stock(models["qwen2"], "run/checkpoints/step-5"))
    torch.testing.assert_close(logprobs_of(stock(Path("merged"))), expected, atol=5e-5, rtol=1e-5)


def test_a_quantised_checkpoint_trains_and_merges_into_itself_unpacked_or_into_its_full_base(
    train, grpo, models, quantised
):
    train(f"model.name={quantised}", NF4, "train.lr=0.02", "run.dir=run").ok()
    tuned = stock(models["qwen2"])
    tuned.get_input_embeddings().weight.data[5] += 0.01
    tuned.save_pretrained(shutil.copytree(models["qwen2"], "tuned"))
    grpo("export", "run", "--to", "wrong", "--merge", "--base", "tuned").refused("embeddings differ")
    assert all(row[GAP] < 1e-4 for row in read_jsonl("run/metrics.jsonl"))
    assert "--base names the full one" in grpo("export", "run", "--to", "unpacked", "--merge").ok().err
    grpo("export", "run", "--to", "full", "--merge", "--base", models["qwen2"]).ok()
    bases = {"unpacked": in_four_bits(models["qwen2"]).dequantize(torch.float32), "full": stock(models["qwen2"])}
    for name, base in bases.items():
        expected = logprobs_of(PeftModel.from_pretrained(base, "run/checkpoints/step-2").eval())
        torch.testing.assert_close(logprobs_of(stock(Path(name))), expected, atol=5e-5, rtol=1e-5)
        assert "quantization_config" not in Path(name, "config.json").read_text()


def test_a_checkpoint_in_eight_bits_trains_and_merges(train, grpo, models):
    settings = BitsAndBytesConfig(load_in_8bit=True)
    eight = AutoModelForCausalLM.from_pretrained(models["qwen2"], quantization_config=settings, device_map="cpu")
    eight.save_pretrained("eight")
    tokenizer().save_pretrained("eight")
    train("model.name=eight", "train.lr=0.02", "run.dir=run").ok()
    grpo("export", "run", "--to", "full", "--merge", "--base", models["qwen2"]).ok()
    expected = logprobs_of(stock(models["qwen2"], "run/checkpoints/step-2"))
    torch.testing.assert_close(logprobs_of(stock(Path("full"))), expected, atol=5e-5, rtol=1e-5)
    assert (expected - logprobs_of(stock(models["qwen2"]))).abs().max() > 0.01


def test_what_cannot_work_with_a_quantised_base_is_refused_in_a_dry_run(train, models, monkeypatch):
    assert train(NF4, "--dry-run", "--card", "t4", "--json").ok().json["sampler"] == "transformers"
    train(NF4, "sampler=vllm", "--dry-run").refused("sampler=transformers")
    gptq = variant(models["qwen2"], "gptq", quantization_config={"quant_method": "gptq", "bits": 4})
    train(f"model.name={gptq}", "--dry-run").refused("quantised with gptq", "model.quantization=nf4")
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *rest: name != "bitsandbytes" and find(name, *rest))
    train(NF4, "--dry-run").refused(".[nf4]")
