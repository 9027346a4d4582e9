"""examples/grpo_from_scratch.py runs, and gives the product's gradient."""

import itertools
import runpy
from types import SimpleNamespace

import torch

from grpo_cli.training.optimiser import Optimiser
from support.plain import assert_equal_gradients
from support.processes import TESTS
from support.tiny import read_jsonl

SCRIPT = str(TESTS.parent / "examples/grpo_from_scratch.py")


def test_it_gives_the_gradient_of_each_update_with_the_clip_at_work(train, models, monkeypatch):
    updates, apply = [], Optimiser.apply

    def noting(optimiser, rate):
        weights = [each.detach().clone() for each in optimiser.parameters]
        updates.append((weights, torch.cat([each.grad.flatten() for each in optimiser.parameters])))
        return apply(optimiser, rate)

    monkeypatch.setattr(Optimiser, "apply", noting)
    train("train.updates=2", "train.lr=0.02", "rollout.prompts=6", "algo.mismatch.cap=null", "run.dir=run").ok()
    assert read_jsonl("run/metrics.jsonl")[1]["clip_ratio/region_mean"] > 0 and len(updates) == 4

    example = SimpleNamespace(**runpy.run_path(SCRIPT))
    policy, groups = example.load_policy(str(models["qwen2"]), rank=4), []
    for _, rows in itertools.groupby(read_jsonl("run/samples/step-2.jsonl"), lambda row: row["group"]):
        prompts, responses, rewards = zip(
            *((r["prompt_ids"], r["completion_ids"], r["reward"]) for r in rows), strict=True
        )
        groups.append(example.Group(prompts[0], list(responses), list(rewards)))
    adapter, found = [weight for weight in policy.parameters() if weight.requires_grad], []

    def take_weights(update):
        for ours, theirs in zip(adapter, update[0], strict=True):
            ours.data.copy_(theirs)

    def step():
        """Notes the gradient, and moves to where the product's own step led."""
        found.append(torch.cat([weight.grad.flatten() for weight in adapter]))
        take_weights(updates[3])

    take_weights(updates[2])
    example.learn(policy, SimpleNamespace(zero_grad=policy.zero_grad, step=step), groups)
    for ours, (_, theirs) in zip(found, updates[2:], strict=True):
        assert_equal_gradients(ours, theirs / max(theirs.norm() + 1e-6, 1))


def test_it_runs(models, capsys):
    runpy.run_path(SCRIPT)["main"](str(models["qwen2"]), "2")
    assert capsys.readouterr().out.splitlines()[-1].startswith("step 2: ")
