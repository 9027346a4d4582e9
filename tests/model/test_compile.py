"""`model.compile`. The graphs are really traced, but run without generated kernels, which take minutes to build."""

import json
import os
import sys
from pathlib import Path

from support import processes
from support.tiny import load

SCRIPT = """
import functools, json, sys, torch
from dataclasses import asdict
from pathlib import Path
from grpo_cli.doctor.fixture import Fixture
from grpo_cli.doctor.trainer import check_compile
from support import plain
from support.tiny import load
from test_fast_path import sequences_of

torch.compile = functools.partial(torch.compile, backend="aot_eager")
config, policy = load(Path(sys.argv[1]), "model.compile=true", "rollout.temperature=0.7")
stock = plain.PlainModel(config.model.name, policy.weights("policy"), 0.7)
graphs = []
for seed in 1, 2:
    sequences = sequences_of(plain.random_rollout(seed, "grpo"))
    ours = torch.autograd.grad(policy.logprobs(sequences)[0].sum(), list(policy.weights("policy").values()))
    ours = torch.cat([part.flatten() for part in ours])
    loss = sum(stock.logprobs(each.prompt_ids, each.ids)[0].sum() for each in sequences)
    plain.assert_equal_gradients(ours, plain.gradient_of(loss, stock.parameters()))
    graphs.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
finding = check_compile(Fixture(Path.cwd(), True, 1))
print(json.dumps({"compiles": policy.compiles, "graphs": graphs, "doctor": asdict(finding)}))
"""


def test_the_compiled_pass_gives_the_plain_gradient_for_any_shape_and_the_doctor_times_it(tiny):
    environment = {name: value for name, value in os.environ.items() if name != "TORCHDYNAMO_DISABLE"}
    environment["PYTHONPATH"] = f"{processes.TESTS}:{Path(__file__).parent}"
    found = json.loads(processes.run([sys.executable, "-c", SCRIPT, tiny], env=environment).stdout)
    assert found["compiles"] and found["graphs"][0] == found["graphs"][1] >= 5
    assert found["doctor"]["status"] == "ok" and found["doctor"]["figures"]["gain"] > 0


def test_a_compiled_pass_that_is_wrong_is_not_trained_on(tiny, monkeypatch, caplog):
    monkeypatch.setattr(
        "grpo_cli.model.kernels.linear.compiled", lambda function: lambda *tensors: 0 * function(*tensors)
    )
    assert not load(tiny, "model.compile=true")[1].compiles
    assert "model.compile failed its check" in caplog.text
