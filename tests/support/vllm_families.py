"""In a process of its own, since vLLM changes torch's global state: vllm_families.py CONFIG MODELS_FOLDER FAMILY..."""

import sys
from pathlib import Path

import torch
from vllm.v1.worker.cpu_worker import CPUWorker

from grpo_cli.cli.app import run
from grpo_cli.engines.vllm_local import VllmEngine
from grpo_cli.model.self_check import measure, probe_sequences
from grpo_cli.records import GAP
from support import plain
from support.families import by_parity, family_model
from support.tiny import Models, read_jsonl, tokenizer

config, models, *names = sys.argv[1:]
start, checked = VllmEngine.__init__, []


def start_and_check_the_base(engine, settings, facts, plan, policy, ranks):
    sequences = probe_sequences(tokenizer())
    before = measure(policy, sequences)
    start(engine, settings, facts, plan, policy, ranks)
    [storages] = engine.llm.apply_model(
        lambda model: {each.untyped_storage().data_ptr() for each in model.parameters()}
    )
    frozen = [each for name, each in policy.base.named_parameters() if "lora_" not in name and each.dim() > 1]
    assert {each.untyped_storage().data_ptr() in storages for each in frozen} == {plan.shares_base}
    after = measure(policy, sequences)
    torch.testing.assert_close(after[0], before[0])
    plain.assert_equal_gradients(after[1], before[1])
    checked.append(plan.shares_base)


VllmEngine.__init__ = start_and_check_the_base
CPUWorker.discard = lambda worker, tags: None  # only a GPU frees its cache
for name in names:
    family, _, shared = name.partition("+")
    settings = [f"model.name={family_model(Models(Path(models)), family)}", by_parity(), f"run.dir={name}"]
    settings += ["sampler=vllm", "sampler.vllm.max_num_seqs=32", "sampler.vllm.kv_cache_gib=0.02"]
    settings += ["sampler.vllm.share_base=true", "sampler.vllm.sleep=true"] if shared else []
    assert run(["train", "--config", config, *settings, "rollout.prompts=2", "train.steps=3", "train.lr=0.02"]) == 0
    assert checked.pop() == bool(shared)
    assert all(row[GAP] < 1e-4 and row["grad_norm"] > 0 for row in read_jsonl(f"{name}/metrics.jsonl")), name
    print("trained", name)
