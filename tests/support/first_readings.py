"""Inputs that the first release read otherwise than today's does. It imports this too, to begin their runs."""

import json
import shutil
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

SMALL = ["rollout.group_size=2"]
COMMANDS = {
    "columns": [*SMALL, "data=columns.jsonl", "eval.every=2"],
    "turns": [*SMALL, "data=turns.jsonl", "data.chat_template=false", "reward.fn=length", "reward.correct=null"],
    "answers": [*SMALL, "data=answers.csv", "reward.fn=math"],
    "thinking": [*SMALL, "model=qwen3-0.6b", "model.name=thinker", "model.lora.rank=1"],
    "template": [*SMALL, "model.adapter=tutor"],
    "beside": [*SMALL, "model.name=both"],
    "critic": [*SMALL, "recipe=quickstart", "algo=vapo", "train.lr=1e-5", "reward.fn=length"],
}
GOLDS = [
    "0,125",
    "1.250",
    "",
    "\\text{none}",
    "3 or 4",
    "23 (pencils)",
    "17+25",
    "n/a",
    "(A)",
    "\\text{}",
    "{}",
    "x = 2",
]


def write_inputs(base):
    rows = [{"question": f" Q{n}\n", "system": "S", "choices": ["a", "b"], "answer": n % 2} for n in range(9)]
    Path("columns.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    rows = [{"prompt": [{"role": "user", "content": f"Q{n}", "name": "N"}], "tools": [{"name": "f"}]} for n in range(9)]
    Path("turns.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path("answers.csv").write_text("question;answer\n" + "".join(f"Q{n};{gold}\n" for n, gold in enumerate(GOLDS)))
    shutil.copytree(base, "thinker")
    with Path("thinker/chat_template.jinja").open("a") as template:
        template.write("{% if enable_thinking is false %}<think></think>{% endif %}")
    torch.manual_seed(1)
    options = LoraConfig(task_type="CAUSAL_LM", r=1, target_modules=["q_proj"], init_lora_weights=False)
    get_peft_model(AutoModelForCausalLM.from_pretrained(base), options).save_pretrained("tutor")
    for part in base, "tutor":
        shutil.copytree(part, "both", dirs_exist_ok=True)
    words = AutoTokenizer.from_pretrained(base)
    words.chat_template = "[tutor] {{ messages[0].content }}"
    words.save_pretrained("tutor")
