"""In a process of its own, since vLLM changes torch's global state: vllm_swaps.py CONFIG."""

import sys
from pathlib import Path

import pytest
import torch

from grpo_cli.engines.protocol import Decoding, Request, generate_all
from grpo_cli.engines.vllm_local import VllmEngine
from grpo_cli.errors import RunError
from grpo_cli.jobs.memory import Demand, plan_for
from grpo_cli.model.facts import read_model_facts
from support.pausing import assert_pauses_and_continues
from support.plain import PlainModel
from support.tiny import CPU, NO_TEXT, STOPS, load

config, policy = load(Path(sys.argv[1]), "sampler=vllm", "sampler.vllm.sleep=true", "sampler.vllm.max_num_seqs=32")
info = read_model_facts(config.model)
sampler = VllmEngine(config.sampler.vllm, info, plan_for("train", config, info, Demand(10, 10), None), policy, CPU)
block = sampler.engine.vllm_config.cache_config.block_size
prompt = [n % 250 for n in range(2 * block + 20)] + [NO_TEXT]
base_weights = {name: p.clone() for name, p in policy.base.named_parameters() if "lora_" not in name}
earlier = PlainModel(config.model.name, temperature=0.6)

for version in range(3):
    for weight in policy.weights("policy").values():
        weight.data.normal_(0, 0.15, generator=torch.Generator().manual_seed(version))
    sampler.load(version)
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
sampler.stop_ids, sampler.sleeps = [], False
assert_pauses_and_continues(sampler, policy, config.model.name)
assert not sampler.engine.has_unfinished_requests()

for version in range(100):
    sampler.load(version)
assert len(sampler.engine.list_loras()) == len(list(sampler.scratch.files.iterdir())) == 1
assert min(sampler.engine.list_loras()) > sampler.engine.vllm_config.lora_config.max_loras + 103
assert all(torch.equal(p, base_weights[name]) for name, p in policy.base.named_parameters() if name in base_weights)
sampler.engine.step = lambda: 1 / 0
with pytest.raises(RunError, match="vLLM failed while sampling"):
    generate_all(sampler, [Request(tuple(prompt), 1, 0, 2, Decoding(1.0))])
sampler.close()
print("matched")
