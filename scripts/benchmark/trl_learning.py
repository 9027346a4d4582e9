"""TRL's side of time_to_accuracy.py. It runs in TRL's own environment: trl_learning.py FOLDER_WITH_WORK_JSON."""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback, set_seed
from trl import GRPOConfig, GRPOTrainer
from trl_common import SETTINGS, now

folder = Path(sys.argv[1])
work = json.loads((folder / "work.json").read_text())
model, rollout, train = work["model"], work["rollout"], work["train"]
UPDATES = train["updates"]
row: dict[str, float] = {"num_tokens": 0}


def is_right(completion: str, answer: str) -> bool:
    return completion.partition("\n")[0].split() == answer.split()


def reward(completions: list[str], completion_ids: list[list[int]], answer: list[str], **_: Any) -> list[float]:
    row["num_tokens"] += sum(map(len, completion_ids))
    row["sampling/decode_passes"] = max(map(len, completion_ids))
    return [float(is_right(*pair)) for pair in zip(completions, answer, strict=True)]


@torch.no_grad()
def evaluate(step: int) -> float:
    problems, tokenizer = work["problems"]["eval"], trainer.processing_class
    inputs = tokenizer([each["prompt"] for each in problems], padding=True, padding_side="left", return_tensors="pt")
    ids = trainer.model.generate(
        **inputs.to(trainer.model.device), do_sample=False, max_new_tokens=rollout["max_new_tokens"]
    )
    texts = tokenizer.batch_decode(ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    accuracy = sum(is_right(text, each["answer"]) for text, each in zip(texts, problems, strict=True)) / len(problems)
    (folder / "eval").mkdir(exist_ok=True)
    (folder / "eval" / f"step-{step}.json").write_text(json.dumps({"accuracy": accuracy}))
    return accuracy


class Steps(TrainerCallback):
    """TRL counts optimiser updates as steps. Ours are one sampling with all of its updates."""

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.best, self.start = evaluate(0), now()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        step, updates_into_next = divmod(state.global_step, UPDATES)
        if updates_into_next:
            return
        with (folder / "metrics.jsonl").open("a") as file:
            print(json.dumps(row | {"step": step, "step_time": now() - self.start}), file=file)
        if step % work["every"] == 0:
            self.best = max(self.best, evaluate(step))
            control.should_training_stop |= step >= work["steps"] and self.best >= work["target"]
        self.start = now()


settings = GRPOConfig(
    output_dir=str(folder),
    seed=work["seed"],
    max_steps=work["most_steps"] * UPDATES,
    shuffle_dataset=False,
    num_generations=rollout["group_size"],
    per_device_train_batch_size=rollout["prompts"] * rollout["group_size"] // UPDATES,
    gradient_accumulation_steps=1,
    steps_per_generation=UPDATES,
    max_completion_length=rollout["max_new_tokens"],
    temperature=rollout["temperature"],
    beta=0.0,
    loss_type="grpo",
    learning_rate=train["lr"],
    lr_scheduler_type="constant_with_warmup",
    warmup_steps=train["warmup_steps"] * UPDATES,
    max_grad_norm=train["max_grad_norm"],
    **SETTINGS,
)
set_seed(work["seed"])
lora = model["lora"]
trainer = GRPOTrainer(
    model=model["name"],
    reward_funcs=reward,
    args=settings,
    train_dataset=Dataset.from_list(work["problems"]["train"]),
    peft_config=LoraConfig(
        task_type="CAUSAL_LM", r=lora["rank"], lora_alpha=lora["alpha"], target_modules="all-linear"
    ),
    callbacks=[Steps()],
)
trainer.train()
