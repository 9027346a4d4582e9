"""In a process of its own, since vLLM changes torch's global state: vllm_swaps.py CONFIG v1|v2."""

import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from grpo_cli.commands.planning import Demand, plan_for
from grpo_cli.engines.protocol import Decoding, Repetition, Request, StopStrings, generate_all
from grpo_cli.engines.vllm_local import VllmEngine
from grpo_cli.errors import RunError
from grpo_cli.model.facts import read_model_facts
from support import vllm_v2
from support.pausing import assert_pauses_and_continues
from support.plain import PlainModel
from support.runs import is_loop
from support.tiny import CPU, NO_TEXT, STOPS, load, tokenizer

if sys.argv[2] == "v2":
    vllm_v2.install()
sizes = "sampler.vllm.max_num_seqs=32", "sampler.vllm.kv_cache_gib=0.02"
config, policy = load(Path(sys.argv[1]), "sampler=vllm", "sampler.vllm.sleep=true", *sizes)
info = read_model_facts(config.model)
sampler = VllmEngine(config.sampler.vllm, info, plan_for("train", config, info, Demand(10, 10), None), policy, CPU)
assert sampler.engine.vllm_config.use_v2_model_runner == (sys.argv[2] == "v2")
assert sampler.engine.vllm_config.scheduler_config.enable_chunked_prefill == (sys.argv[2] == "v2")
block = sampler.engine.vllm_config.cache_config.block_size
prompt = [n % 250 for n in range(2 * block + 20)] + [NO_TEXT]
base_weights = {name: p.clone() for name, p in policy.base.named_parameters() if "lora_" not in name}
earlier = PlainModel(config.model.name, temperature=0.6)

for version in range(3):
    for weight in policy.weights("policy").values():
        weight.data.normal_(0, 0.15, generator=torch.Generator().manual_seed(version))
    sampler.update_weights(version)
    shutil.rmtree(sampler.scratch.path)  # as when a node's temporary files are cleared
    sampler.rest()
    [group] = generate_all(sampler, [Request(tuple(prompt), 32, version, 8, Decoding(0.6))])
    stock, moved = PlainModel(config.model.name, policy.weights("policy"), 0.6), 0.0
    for c in group[:6]:
        assert list(c.logprobs) == pytest.approx(stock.logprobs(prompt, c.ids)[0].tolist(), abs=2e-4)
        moved = max(moved, (earlier.logprobs(prompt, c.ids)[0] - torch.tensor(c.logprobs)).abs().max().item())
    assert moved > 0.1 and {c.version for c in group} == {version}
    assert len({tuple(c.ids) for c in group}) > 4
    assert all((c.finish == "stop") == (c.ids[-1] in STOPS) and not set(c.ids[:-1]) & set(STOPS) for c in group)
    earlier = stock

usage = sampler.take_usage()
assert 3 <= usage.passes <= 3 * 10 and usage.most_rows == 32

# More prompts than one pass can read.
prompts = [tuple((n * place) % 250 for place in range(1, 900)) for n in range(1, 7)]
for long, [c] in zip(
    prompts, generate_all(sampler, [Request(p, 1, 0, 2, Decoding(0.6)) for p in prompts]), strict=True
):
    assert list(c.logprobs) == pytest.approx(stock.logprobs(long, c.ids)[0].tolist(), abs=1e-3)

sampler.stop_ids, sampler.sleeps = [], False
assert_pauses_and_continues(sampler, policy, config.model.name)
assert not sampler.core.engine_core.scheduler.has_unfinished_requests()

# The engine itself ends a row at a stop string or a loop, and the core then samples no more for it.
text, free = tokenizer().decode, Request(tuple(prompt), 4, 0, 24, Decoding(0.03))
for weight in policy.weights("policy").values():
    weight.data.mul_(0.3)
sampler.update_weights(3)
[whole] = generate_all(sampler, [free])
string = text(whole[0].ids[3:5])
for ending, is_over, finish in (
    ({"stop": StopStrings((string,), text)}, lambda ids: string in text(ids), "stop"),
    ({"repetition": Repetition(2)}, is_loop, "length"),
):
    [ended] = generate_all(sampler, [replace(free, **ending)])
    expected = [next((c.ids[:n] for n in range(len(c.ids)) if is_over(c.ids[:n])), c.ids) for c in whole]
    assert [c.ids for c in ended] == expected != [c.ids for c in whole], (ending, ended, whole)
    assert {c.finish for c in ended if len(c.ids) < 24} == {finish}
    assert not sampler.core.engine_core.scheduler.has_unfinished_requests()

folders = []
for version in range(100):
    sampler.update_weights(version)
    folders.append(sampler.scratch.path)
assert len(sampler.engine.list_loras()) == sum(folder.exists() for folder in folders) == 1
assert min(sampler.engine.list_loras()) > sampler.engine.vllm_config.lora_config.max_loras + 103
assert all(torch.equal(p, base_weights[name]) for name, p in policy.base.named_parameters() if name in base_weights)
sampler.core.get_output = lambda: 1 / 0
with pytest.raises(RunError, match="vLLM failed while sampling"):
    generate_all(sampler, [Request(tuple(prompt), 1, 0, 2, Decoding(1.0))])
sampler.close()
print("matched")
