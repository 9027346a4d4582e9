"""The model that runs is the one that was saved, and an export behaves as it did in training."""

import json
import os
import pkgutil
import re
import shlex
import shutil
import stat
import sys
from pathlib import Path

import httpx
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from grpo_cli.runs import history
from grpo_cli.runs.folder import RunFolder
from support import processes
from support.agents import TEMPLATES
from support.tiny import (
    END_OF_TEXT,
    TURN_END,
    edit_json,
    peft_adapter,
    read_jsonl,
    tokenizer,
    variant,
    words,
    write_jsonl,
)


@pytest.fixture
def base(models):
    return Path(shutil.copytree(models["qwen2"], "base")).absolute()


def edit_tensors(folder, change):
    file = Path(folder, "model.safetensors")
    save_file(change({name: tensor.clone() for name, tensor in load_file(file).items()}), file, {"format": "pt"})


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda own: {f"base_model.model.{name}": each for name, each in own.items()}, "They have base_model.model."),
        (lambda own: {name: each for name, each in own.items() if name != "lm_head.weight"}, "lack lm_head.weight"),
        (lambda own: own | {"model.norm.weight": torch.ones(3)}, "model.norm.weight is [3]"),
        (lambda own: own | {"model.layers.2.mlp.up_proj.weight": torch.ones(3)}, "no place for model.layers.2"),
    ],
)
def test_weights_that_do_not_fit_are_refused_by_every_command(change, named, base, train, grpo, tiny):
    train(f"model.name={base}", "train.steps=1", "run.dir=run").ok()
    edit_tensors(base, change)
    for command in ["train", "--dry-run"], ["train", "--dry-run", "--card", "h100"], ["train"], ["eval"], ["rollout"]:
        grpo(*command, "--config", tiny, f"model.name={base}").refused(named)
    for file in "run/run.json", "run/.run.json.copy":
        edit_json(file, base_model={})
    grpo("export", "run", "--to", "merged", "--merge").refused(named)


def test_a_dry_run_without_weights_is_refused_unless_it_plans_for_a_card(base, train):
    (base / "model.safetensors").unlink()
    train(f"model.name={base}", "--dry-run").refused("lacks its weights")
    train(f"model.name={base}", "--dry-run", "--card", "h100").ok()


def test_an_adapter_in_verls_subfolder_is_never_passed_over(base, grpo, train):
    edit_json(peft_adapter(base, base / "lora_adapter") / "adapter_config.json", base_model_name_or_path=None)
    train(f"model={base}", "--dry-run").refused(f"model.adapter={base}/lora_adapter", "model.adapter=null")
    train("algo=distill", f"algo.teacher={base}", "--dry-run").refused(f"algo.teacher={base}/lora_adapter")
    train(f"model={base}", "model.adapter=null", "--dry-run").ok()
    assert grpo("eval", f"model.adapter={base}/lora_adapter", "--cfg", "job", "--json").json["config"]["model"][
        "name"
    ] == str(base)
    grpo("eval", f"model.adapter={shutil.move(base / 'lora_adapter', 'apart')}").refused("Name it with model.name")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        *(({"init_lora_weights": name}, "changes the base") for name in ("lora_ga", "astra", "not_invented_yet")),
        ({"layer_replication": [[0, 2], [0, 2]]}, "layer_replication"),
        ({"lora_alpha": 0}, "adapter_config.json has r=4 and lora_alpha=0"),
    ],
)
def test_only_an_adapter_that_is_known_to_be_plain_is_taken(changes, message, base, train):
    edit_json(peft_adapter(base, "adapter") / "adapter_config.json", **changes)
    train("model.adapter=adapter", "--dry-run").refused(message)


def test_a_token_without_an_embedding_is_refused_by_name(base, train):
    own = words()
    own.add_tokens([*(f"<spare{n}>" for n in range(12)), "<think>"])
    own.save_pretrained(base)
    train(f"model.name={base}", "--dry-run").ok()
    train(f"model.name={base}", "data.instruction=Use <think>.", "--dry-run").refused("<think> (id 272)")
    data = write_jsonl("data.jsonl", [{"question": text} for text in (*map(str, range(3000)), "A <think>")])
    train(f"model.name={base}", f"data.train={data}", "--dry-run").refused("row 3001", "<think>")


def logits(model):
    return model.eval()(input_ids=torch.tensor([[5, 6, 7, 8]])).logits


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_adapted_output_layer_is_untied_before_it_is_merged(dtype, base, train, grpo):
    edit_tensors(base, lambda own: {name: each for name, each in own.items() if name != "lm_head.weight"})
    edit_json(base / "config.json", tie_word_embeddings=True)
    adapter = peft_adapter(base, "adapter", target_modules=["q_proj", "lm_head"])
    train(
        f"model.name={base}", f"model.adapter={adapter}", "train.needs_update=false", "train.steps=1", "run.dir=run"
    ).ok()
    grpo("export", "run", "--to", "merged", "--merge", "--dtype", dtype).ok()
    stock, merged = (AutoModelForCausalLM.from_pretrained(each, dtype=torch.float32) for each in (base, "merged"))
    assert torch.allclose(stock.get_input_embeddings().weight, merged.get_input_embeddings().weight, rtol=2**-7)
    expected = logits(PeftModel.from_pretrained(stock, "run/checkpoints/step-1"))
    assert (logits(merged) - expected).abs().max() < (1e-4 if dtype == "float32" else 2e-2) * expected.abs().max()


IN_TRANSFORMERS_4 = """
import json, sys, torch, transformers
assert transformers.__version__.startswith("4.")
model = transformers.AutoModelForCausalLM.from_pretrained("merged")
words = transformers.AutoTokenizer.from_pretrained("merged")
ids = words.apply_chat_template([{"role": "user", "content": "Hi"}], add_generation_prompt=True)
print(json.dumps([ids, model(torch.tensor([[5, 6, 7, 8]])).logits.tolist(), model.generation_config.eos_token_id]))
"""


def test_a_merge_is_read_alike_by_transformers_4(base, train, grpo):
    config = json.loads((base / "config.json").read_text())
    del config["rope_parameters"]
    (base / "config.json").write_text(json.dumps(config | {"rope_theta": 1000000}))
    edit_json(base / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    train(f"model.name={base}", "run.dir=run").ok()
    grpo("export", "run", "--to", "merged", "--merge").ok()
    older = os.environ | {"PYTHONPATH": str(Path(sys.prefix, "transformers-4"))}
    ids, found, stops = json.loads(processes.run([sys.executable, "-c", IN_TRANSFORMERS_4], env=older).stdout)
    trained = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), "run/checkpoints/step-2")
    assert torch.allclose(torch.tensor(found), logits(trained), atol=1e-4) and TURN_END in stops
    assert tokenizer().decode(ids) == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"


def test_the_printed_command_and_the_cards_code_stop_where_training_did(base, train, grpo):
    raw = variant(base, "raw", words(eos="<|endoftext|>"), eos_token_id=END_OF_TEXT)
    train(f"model.name={raw}", "run.dir=run").ok()
    command, port = (
        shlex.split(grpo("export", "run", "--to", "out", "--json").ok().json["serve"]),
        processes.free_port(),
    )
    small = f"--port={port}", "--enforce-eager", "--max-model-len=128", f"--kv-cache-memory-bytes={1 << 27}"
    command = [Path(sys.executable).with_name("vllm"), *command[1:], *small, "--gpu-memory-utilization=0.1"]
    with processes.started(command, "log", stdout=Path("stdout").open("w")) as server:
        code = re.search(r"```python\n(.*?)```", Path("out/README.md").read_text(), re.DOTALL)[1]
        exec(code.replace("FOLDER", "out").replace('"raw"', repr(str(raw))), names := {})
        torch.manual_seed(0)
        made = names["model"].generate(**names["inputs"], do_sample=True, num_return_sequences=32, max_new_tokens=16)
        replies = [
            [each for each in row if each != END_OF_TEXT]
            for row in made[:, names["inputs"]["input_ids"].shape[1] :].tolist()
        ]
        processes.wait_until(lambda: processes.listens(port), server)
        body = {
            "model": "policy",
            "messages": names["chat"],
            "n": 32,
            "max_tokens": 16,
            "seed": 0,
            "return_token_ids": True,
        }
        served = httpx.post(f"http://127.0.0.1:{port}/v1/chat/completions", json=body, timeout=200).json()["choices"]
    for own in replies, [each["token_ids"] for each in served]:
        assert any(ids[-1:] == [TURN_END] for ids in own) and not any(TURN_END in ids[:-1] for ids in own)


CALL = {"type": "function", "function": {"name": "calculator", "arguments": {"expression": "1<2"}}}
EXAMPLE = [
    {"role": "user", "content": "1<2?"},
    {"role": "assistant", "content": "So:", "tool_calls": [CALL, CALL]},
    *({"role": "tool", "name": "calculator", "content": each} for each in "ab"),
    {"role": "assistant", "content": "Yes"},
]
NO_SYSTEM = "{% for m in messages if m.role != 'system' %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}>"


@pytest.mark.parametrize(
    ("template", "options", "earlier"),
    [
        (None, ["tools=calculator"], EXAMPLE),
        (None, ["tools=calculator"], [{"role": "system", "content": "Be brief."}]),
        (NO_SYSTEM + "{{ '!' if add_generation_prompt }}", ["tools=calculator"], []),
        (TEMPLATES["json"], ["tools=calculator"], EXAMPLE),
        (None, ["data.chat_template=false"], EXAMPLE[:1]),
        ("bos", ["data.chat_template=false"], []),
        ("none", [], [{"role": "system", "content": "Be brief."}]),
    ],
)
def test_the_exported_template_gives_the_ids_that_training_saw(template, options, earlier, base, train, grpo, models):
    own = {"bos": tokenizer(bos=True), "none": tokenizer(template=False)}.get(template) or words(template)
    model = variant(models["llama"], "own", own)
    data = write_jsonl("data.jsonl", [{"prompt": [*earlier, {"role": "user", "content": "Q?"}], "answer": "1"}])
    sizes = "train.steps=1", "train.needs_update=false", "rollout.prompts=1", "reward.completions=text"
    train(f"model.name={model}", f"data.train={data}", *options, *sizes, "run.dir=run").ok()
    ran, row = grpo("export", "run", "--to", "out").ok(), read_jsonl("run/samples/step-1.jsonl")[0]
    ids = AutoTokenizer.from_pretrained("out").apply_chat_template(row["prompt"], add_generation_prompt=True)
    assert ids["input_ids"] == row["prompt_ids"] and "--tokenizer" in ran.out
    assert ("data.chat_template=false" in ran.out) == ("data.chat_template=false" in options)


def test_weights_are_as_readable_as_the_files_beside_them(train, grpo):
    before = os.umask(0o027)
    try:
        train("algo=ppo", "run.dir=out/run").ok()
        for name, options in ("adapter", []), ("merged", ["--merge"]):
            grpo("export", "out/run", "--to", f"out/{name}", *options).ok()
    finally:
        os.umask(before)
    assert [stat.S_IMODE(file.stat().st_mode) for file in Path("out").rglob("*.safetensors")] == [0o640] * 5


def test_a_checkpoint_that_another_run_began_from_is_kept_and_that_run_needs_only_itself(train):
    train("train.keep_checkpoints=1", "run.dir=first").ok()
    second = "model.adapter=first/checkpoints/step-2", "algo.kl.beta=0.1"
    for run, steps in ("second", 1), ("whole", 3):
        train(*second, f"train.steps={steps}", f"run.dir={run}").ok()
    train("train.keep_checkpoints=1", "train.steps=4", "train.save_every=1", "run.dir=first").ok()
    assert sorted(os.listdir("first/checkpoints")) == ["step-2", "step-4"]
    shutil.rmtree("first")
    train(*second, "run.dir=second").ok()
    train("--config", "second/config.yaml", "train.steps=3", "run.dir=second").ok()
    ours, theirs = (
        Path(run, "checkpoints/step-3/adapter_model.safetensors").read_bytes() for run in ("second", "whole")
    )
    assert ours == theirs and "first/checkpoints" in Path("second/config.yaml").read_text()


def test_a_checkpoint_is_refused_on_a_base_that_has_changed(base, train):
    train(f"model.name={base}", "run.dir=run").ok()
    edit_tensors(base, lambda own: own | {"model.norm.weight": own["model.norm.weight"] * 2})
    train(f"model.name={base}", "model.adapter=run/checkpoints/step-2", "--dry-run").refused("the weights of")


def test_a_run_does_not_resume_under_other_weights_of_its_reward_model(train, models):
    AutoModelForSequenceClassification.from_pretrained(models["qwen2"], num_labels=1).save_pretrained("scorer")
    tokenizer().save_pretrained("scorer")
    options = "reward=model", "reward.model=scorer", "reward.timeout=120", "run.dir=run"
    train(*options, "train.steps=1").ok()
    edit_tensors("scorer", lambda own: own | {"score.weight": -own["score.weight"]})
    train(*options).refused("reward.model: the weights")


@pytest.mark.parametrize(
    ("hook", "step"),
    [("grpo_cli.runs.history.check_checkpoint", 2), ("shutil.copyfile", 2), ("grpo_cli.cli.stored_runs.compose", 1)],
    ids=["before it is checked", "while it is copied", "afterwards"],
)
def test_an_export_is_of_one_whole_checkpoint_though_training_prunes_it(hook, step, train, grpo, monkeypatch):
    train("run.dir=run", "train.save_every=1").ok()
    shutil.copytree("run/checkpoints", "kept")
    Path("run/checkpoints/step-2").rename("unsaved")
    monkeypatch.setattr("tempfile.tempdir", os.path.abspath("temporary"))
    os.mkdir("temporary")
    hooked = pkgutil.resolve_name(hook)

    def as_training_goes_on(*arguments, **options):
        monkeypatch.setattr(hook, hooked)
        Path("unsaved").rename("run/checkpoints/step-2")
        history.prune(RunFolder(Path("run")), 1)
        return hooked(*arguments, **options)

    monkeypatch.setattr(hook, as_training_goes_on)
    result = grpo("export", "run", "--to", "out", "--json").ok().json
    assert result["checkpoint"] == os.path.abspath(f"run/checkpoints/step-{step}")
    written, saved = (load_file(f"{folder}/adapter_model.safetensors") for folder in ("out", f"kept/step-{step}"))
    assert all(torch.equal(written[name], saved[name]) for name in saved)
    assert os.listdir("run/checkpoints") == ["step-2"] and not list(Path("run").rglob("in-use"))
    assert not list(Path("temporary").glob("grpo-export-*"))
