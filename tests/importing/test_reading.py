"""The forms that recipes come in. None is ever run, and its text stays text."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from grpo_cli.errors import UsageError

SCRIPT = """#!/usr/bin/env bash
set -euo pipefail
root=${ROOT:-"${HOME}/work"}  # where it all lives
name='sums, take 2'
limit=$((256 * 3))
batch=24; mini=$(( (batch + 1) / 4 ))
DATA=(
    "data.train_files=[$root/a.parquet,$root/b.parquet]"  # both
    data.max_response_length=$limit
)
DATA+=(data.train_batch_size=${batch})
ray job submit --no-wait --runtime-env="${PWD}/env.yaml" \\
    -- python3 -m verl.trainer.main_ppo \\
    "${DATA[@]}" \\
    algorithm.adv_estimator=grpo \\
    actor_rollout_ref.model.path=org/base \\
    actor_rollout_ref.rollout.n=3 \\
    ++actor_rollout_ref.actor.ppo_mini_batch_size="$mini" \\
    trainer.logger='["console","wandb"]' \\
    trainer.experiment_name="'$name'" "$@" 2>&1 | tee log
"""
OPEN_R1 = """model_name_or_path: org/base
torch_dtype: bfloat16
dataset_name: org/sums
dataset_prompt_column: problem
system_prompt: "Think.\\nIt costs ${price}."
chat_template: "{% for m in messages %}${{ m['content'] }}\\n{% endfor %}"
learning_rate: 2e-6
lr_scheduler_type: cosine_with_min_lr
lr_scheduler_kwargs: {min_lr_rate: 0.25}
warmup_ratio: 0.1
num_generations: "4"
model_revision: main
eval_strategy: no
reward_funcs: [accuracy, tag_count, format]
reward_weights: [1.0, 0.5, 0.2]
"""
CELLS = [
    "%%capture\nif True:\n    !pip install unsloth \\\n      trl",
    """from unsloth import FastLanguageModel as Fast
context, rank = 2048, 8
model, tokenizer = Fast.from_pretrained(model_name="org/base", max_seq_length=context)
model = Fast.get_peft_model(model, r=rank, lora_alpha=rank * 2, use_gradient_checkpointing="unsloth")""",
    "def solves(completions, **_):\n    return [1.0]\nrows = make_rows()\nlongest = measure(rows)",
    """%time x = 1
from trl import GRPOConfig, GRPOTrainer
args = GRPOConfig(per_device_train_batch_size=1, num_generations=6, max_steps=50,
                  max_completion_length=context - longest)
GRPOTrainer(model=model, reward_funcs=[solves], args=args, train_dataset=rows).train()""",
    'model, tokenizer = Fast.from_pretrained("my/result", load_in_4bit=False)',
]


def notebook(cells):
    return json.dumps({"cells": [{"cell_type": "code", "source": each.splitlines(True)} for each in cells]})


@pytest.mark.parametrize(
    "saved",
    [SCRIPT.encode(), SCRIPT.replace("\n", "\r\n").encode("utf-8-sig"), SCRIPT.encode("utf-16")],
    ids=["plain", "windows", "utf-16"],
)
def test_a_script_is_expanded_as_bash_would(saved, imported, monkeypatch):
    monkeypatch.setenv("ROOT", "/not/theirs")
    expected = {"data.train": ["~/work/a.parquet", "~/work/b.parquet"], "logger.wandb.name": "sums, take 2"}
    expected |= {"rollout.max_new_tokens": 768, "rollout.prompts": 24, "train.updates": 4, "rollout.group_size": 3}
    assert imported(saved).has(expected).composed().updates == 4


@pytest.mark.parametrize(
    ("before", "size"),
    [
        ("n=2; if [ $n -gt 1 ] && [[ -z $UNSET ]]; then n=5; else n=6; fi", 5),
        ('kind=b; if [ "$kind" = a ]; then n=5; elif [ "$kind" != c ]; then n=6; else n=7; fi', 6),
        ("kind=big; case $kind in small) n=2;; b*|huge) n=9;; *) n=3;; esac", 9),
        ("pick() { n=$(($1 + 1)); }; pick 6", 7),
        ("n=2; for k in 1 2 3; do n=$((n + k)); done", 8),
        (': "${n:=4}"; export n', 4),
        ("path=a/b/12.txt; file=${path##*/}; n=${file%.txt}", 12),
        ("all=(3 5 7); n=$((${#all[@]} + ${all[1]}))", 8),
        ("n=$((-7 / 2 + 9))", 6),
        ("n=4; if [ ! -d data ]; then n=5; exit 1; fi", 4),
        ("n=4; if command -v npu-smi; then n=5; fi", "???"),
        ("n=4; [ -f big ] && n=5", "???"),
        ("n=$(touch ran; echo 4)", "???"),
        ("n=`touch ran`", "???"),
        ("n=$OURS", "???"),
        ("n=$n$n", "???"),
        ("n=$((9 ** 9 ** 9))", "???"),
        ("n=11; " + "n=$n$n; " * 60, "???"),
    ],
)
def test_only_the_scripts_own_text_decides_a_value(before, size, verl, monkeypatch):
    monkeypatch.setenv("OURS", "4")
    verl("A.rollout.n=$n", before).has({"rollout.group_size": size, "model.name": "org/base"})
    assert not Path("ran").exists()


def test_an_override_that_only_one_branch_adds_is_not_known(verl):
    before = "more=(data.train_batch_size=512); if probe; then more+=(A.actor.optim.lr=1e-5); fi"
    verl('"${more[@]}"', before.replace("A.", "actor_rollout_ref.")).has({"rollout.prompts": 512, "train.lr": "???"})


def test_verls_own_interpolation_is_filled_in_or_left_open(verl):
    ours = verl("data.max_prompt_length=99 'data.max_response_length=${data.max_prompt_length}'")
    ours.has({"rollout.max_new_tokens": 99})
    verl("'A.model.path=${oc.env:HOME}'").has({"model.name": "???"})


def test_lines_that_a_comment_cuts_off_are_named(verl):
    ours = verl("\\\n  # a remark \\\n  data.train_batch_size=512").has({"rollout.prompts": 1024})
    ours.says("differs", "Line 4", "data.train_batch_size")


def test_a_launchers_gpus_count_and_a_config_lies_below_the_flags(imported):
    Path("base.yaml").write_text(OPEN_R1)
    line = "LOG=1 accelerate launch --num_processes 3 src/grpo.py --config base.yaml --learning_rate=5e-6"
    imported(line).has({"rollout.prompts": 6, "train.lr": 5e-6, "model.name": "org/base"})


def test_a_yaml_recipe_keeps_its_text_and_its_weights(imported):
    ours = imported(OPEN_R1, "recipe.yaml").says("to_give", "tag_count")
    config, theirs = ours.composed(), yaml.safe_load(OPEN_R1)
    assert (config.data.system_prompt, config.data.chat_template) == (theirs["system_prompt"], theirs["chat_template"])
    ours.has({"reward.fn": ["math", "rewards.py:tag_count", "think_format"], "reward.weights": [1, 0.5, 0.2]})
    assert (config.model.revision, config.rollout.prompts) == (None, 2)
    assert (config.train.min_lr, config.train.warmup_ratio, config.eval.every) == (5e-7, 0.1, 0)
    assert yaml.safe_load(ours.result["yaml"]) == ours.result["config"]


def test_a_notebook_gets_unsloths_defaults_and_its_batch(imported):
    ours = imported(notebook(CELLS), "a.ipynb").says("to_give", "solves", "rows.to_json").says("no_equivalent", "8bit")
    ours.has({"model.name": "org/base", "model.quantization": "nf4", "model.lora.rank": 8, "model.lora.alpha": 16})
    ours.has({"rollout.prompts": 2, "rollout.max_new_tokens": 2048, "reward.fn": ["rewards.py:solves"]})
    ours.has({"train.lr": 5e-5, "train.warmup_ratio": 0.1, "train.weight_decay": 0.001, "seed": 3407})
    ours.has({"algo.kl.beta": 0.001, "algo.kl.estimator": "k3"}).composed()


def test_a_python_script_is_followed_through_its_constants_and_flags(imported):
    script = """
import argparse, trl
from datasets import load_dataset
from peft import LoraConfig
from mine.scores import brevity
open("ran", "w")
SIZE = "0.5B"
def flags():
    parser = argparse.ArgumentParser()
    parser.add_argument("--top-rate", default=3e-6)
    return parser.parse_args()
def main():
    shared = dict(num_generations=2 ** 2)
    shared["beta"] = 0.1
    config = trl.GRPOConfig("out", learning_rate=flags().top_rate, temperature=guess(), seed=9 ** 9 ** 9, **shared)
    config.max_steps = 30
    data = load_dataset("org/sums", "hard", split="train")
    trl.GRPOTrainer(f"org/base-{SIZE}", brevity, config, data, peft_config=LoraConfig(lora_dropout=0.1))
"""
    ours = imported(script, "train.py").says("no_equivalent", "lora_dropout=0.1")
    ours.has({"model.name": "org/base-0.5B", "data.train": "org/sums:hard@train", "reward.fn": ["mine.scores:brevity"]})
    ours.has({"train.lr": 3e-6, "train.steps": 30, "rollout.group_size": 4, "algo.kl.beta": 0.1, "run.dir": "out"})
    ours.has({"model.lora.rank": 8, "model.lora.alpha": 8, "rollout.temperature": "???", "seed": "???"})
    assert not Path("ran").exists()


def test_their_text_cannot_become_a_setting_or_an_interpolation(imported):
    more = {"odd\nseed: 7": "a\nseed: 8\u2028seed: 9", "output_dir": "${oc.env:HOME}/x", "model_revision": "1e5"}
    ours = imported(json.dumps(yaml.safe_load(OPEN_R1) | more), "a\nseed: 6.yaml")
    config = ours.composed()
    assert (config.seed, config.model.revision) == (42, "1e5")
    assert config.run.dir.endswith("/${oc.env:HOME}/x")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.yaml", OPEN_R1 + "hub_token: SECRET\njudge_api_key: SECRET\noutput_dir: s3://me:SECRET@host/x"),
        ("a.sh", "API_KEY=SECRET\ntrl grpo --beta 0 --run_name x-$API_KEY --report_to wandb --other $API_KEY"),
        ("a.py", "GRPOConfig(learning_rate=ask(token='SECRET'))"),
    ],
)
def test_secrets_are_not_printed(name, text, imported):
    assert "opensesame77" not in json.dumps(imported(text.replace("SECRET", "opensesame77"), name).result)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.sh", "echo python3 -m verl.trainer.main_ppo", "holds no recipe"),
        ("a.sh", 'x=1\ntrl grpo --beta "0.1\n', "line 2 cannot be read as bash"),
        ("a.sh", "# a\xa0remark\ntrl grpo --beta\xa00.1", "line 2 has a no-break space"),
        ("a.sh", "f() { f; f; }; f", "repeats too often"),
        ("a.sh", "trl grpo --config gone.yaml", "--config gone.yaml"),
        ("a.sh", b"#\n# caf\xe9\n", "line 2 is not UTF-8"),
        ("a.yaml", "algo: dapo", "holds no recipe"),
        ("a.yaml", "hub_token: [opensesame77", r"not valid YAML(?![\s\S]*opensesame)"),
        ("a.py", "x = 1\nGRPOConfig(", "line 2 is not valid Python"),
        ("a.py", "GRPOTrainer(args=parse())", "takes its settings from elsewhere"),
        ("a.ipynb", notebook(["x = 1", "GRPOConfig(,)"]), "cell 2, line 1"),
        ("a.ipynb", '{"cells": [', "no whole notebook"),
    ],
)
def test_a_file_that_cannot_be_imported_is_refused_with_the_cause(name, content, message, imported):
    with pytest.raises(UsageError, match=message):
        imported(content, name)


def test_the_command_prints_a_config_that_passes_a_dry_run(grpo, tiny):
    Path("run.sh").write_text(SCRIPT)
    Path("ours.yaml").write_text(grpo("import", "run.sh").ok().out)
    local = yaml.safe_load(tiny.read_text())
    own = f"model.name={local['model']['name']}", f"data.train={local['data']['train']}", "rollout.max_new_tokens=8"
    grpo("train", "--config", "ours.yaml", *own, "rollout.prompts=4", "--dry-run").ok()
    assert grpo("import", "run.sh", "--json").ok().json["source"] == "verl"
    grpo("import", "gone.sh").refused("gone.sh cannot be read")


def test_an_import_loads_no_torch():
    code = "import sys, grpo_cli.importing.recipe; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
