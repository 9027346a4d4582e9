"""The learning rate's schedule, epochs, and stopping early."""

from pathlib import Path

import pytest
import torch
import transformers

from grpo_cli.training.optimiser import Schedule
from support.runs import assert_identical
from support.tiny import read_jsonl, two_tasks


def rates(run):
    return [row["learning_rate"] for row in read_jsonl(f"{run}/metrics.jsonl")]


@pytest.mark.parametrize("shape", ["linear", "cosine"])
@pytest.mark.parametrize("warmup", [0, 3])
def test_a_decay_is_that_of_transformers(shape, warmup):
    optimiser = torch.optim.SGD([torch.zeros(1)], lr=1)
    [theirs] = transformers.get_scheduler(shape, optimiser, warmup, 10).lr_lambdas
    ours = [Schedule(shape, warmup, 10).share_at(step) for step in range(1, 11)]
    assert ours[warmup:] == pytest.approx([theirs(step) for step in range(warmup, 10)])
    assert ours[:warmup] == pytest.approx([1 / 3, 2 / 3, 1][:warmup])  # theirs spends its first step at 0


def test_a_decay_spans_the_run_and_extending_it_says_what_changes(train):
    options = "train.schedule=linear", "train.lr=0.004", "run.dir=run"
    assert "planned for" not in train(*options, "train.steps=2").ok().err
    assert "planned for 2 steps, and now spans 4" in train(*options, "train.steps=4").ok().err
    assert rates("run") == pytest.approx([0.004, 0.002, 0.002, 0.001])


def test_the_policys_decay_begins_after_the_critics_pretraining(train):
    options = "algo=vc_ppo", "algo.critic.pretrain_steps=2", "train.schedule=linear", "train.lr=0.004"
    train(*options, "train.steps=4", "run.dir=run").ok()
    assert rates("run") == pytest.approx([0, 0, 0.004, 0.002])


def test_epochs_are_the_steps_that_visit_each_problem_so_often(train):
    assert train("train.epochs=0.5", "run.dir=run", "--json").ok().json["steps"] == 2
    assert "Raise train.epochs" in train("train.epochs=0.5", "run.dir=run").ok().err
    assert train("train.epochs=1", "run.dir=run", "--json").ok().json["steps"] == 4  # 14 problems, 4 a step
    train("train.steps=4", "run.dir=steps").ok()
    assert_identical("run", "steps", 4)
    assert len({tuple(row["prompt_ids"]) for file in Path("run/samples").iterdir() for row in read_jsonl(file)}) == 14


def test_an_epoch_of_a_mix_visits_every_problem_whatever_the_weights(train, tiny):
    equals = [argument for argument in two_tasks(tiny) if argument != "tasks.ones.weight=3"]
    ran = train(*equals, "train.epochs=1", "rollout.group_size=2", "run.dir=run").ok()
    prompts = {tuple(row["prompt_ids"]) for file in Path("run/samples").iterdir() for row in read_jsonl(file)}
    assert len(prompts) == 14 + 5 and len(rates("run")) == 7 and "ones 1, twos 2.8" in ran.err


def test_patience_stops_a_run_where_an_unbroken_one_stops(train):
    options = "train.lr=1e-9", "eval.every=2", "rollout.prompts=2"  # so that nothing is gained
    train(*options, "train.steps=3", "run.dir=run").ok()  # which closes with an evaluation out of turn
    for run in "run", "whole", "whole":
        ran = train(*options, "eval.patience=2", "train.steps=9", f"run.dir={run}", "--json").ok()
        assert (ran.json["steps"], ran.json["stopped_early"]) == (4, True) and "not even the best" in ran.err
    assert read_jsonl("run/samples/step-4.jsonl") == read_jsonl("whole/samples/step-4.jsonl")
    assert train(*options, "eval.patience=3", "train.steps=9", "run.dir=run", "--json").ok().json["steps"] == 6
    train("eval.patience=2").refused("eval.every")


def test_a_gain_renews_the_patience(train):
    train(
        "train.lr=0.02", "eval.every=1", "eval.patience=3", "eval.temperature=1", "train.steps=20", "run.dir=run"
    ).ok()
    steps = len(rates("run"))
    accuracies = [read_jsonl(f"run/eval/step-{step}.jsonl") for step in range(steps + 1)]
    accuracies = [sum(row["correct"] for row in rows) for rows in accuracies]
    assert 0 < accuracies.index(max(accuracies)) == steps - 3


def test_a_better_reward_at_the_same_accuracy_is_a_gain(train):
    Path("later.py").write_text(
        "import time\ndef later(completions):\n    return [time.monotonic()] * len(completions)\n"
    )
    rewards = "reward.fn=[exact,later.py:later]", "reward.correct=exact"
    ran = train(*rewards, "train.lr=1e-9", "eval.every=1", "eval.patience=2", "train.steps=3", "--json").ok()
    assert ran.json["steps"] == 3 and not ran.json.get("stopped_early")


@pytest.mark.parametrize("length", ["train.steps=4", "train.epochs=1"])
def test_a_decay_or_a_patience_that_the_run_is_too_short_for_is_said(train, length):
    def said(*options):
        return train(length, *options, "--dry-run").ok().err

    assert "train.schedule=cosine cannot act" in said("train.schedule=cosine", "train.warmup_steps=3")
    assert "eval.patience cannot act" in said("eval.every=2", "eval.patience=2")
    assert "cannot act: the run" not in said(
        "train.schedule=cosine", "train.warmup_steps=2", "eval.every=1", "eval.patience=3"
    )
