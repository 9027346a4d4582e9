"""Users' own objectives, advantages and selectors, and the published methods in examples/methods."""

import random
import runpy
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from grpo_cli.commands.build import build_trainer
from grpo_cli.model.model import Model
from grpo_cli.training.micro_batches import MicroBatcher
from support import plain
from support.runs import POOL, assert_identical
from support.tiny import CPU, load, read_jsonl, two_tasks, write_jsonl

METHODS = Path(__file__).parents[2] / "examples/methods"
PASS_RATE = f"rollout.selector._target_={METHODS}/pass_rate.py:PassRate"
OWN = """
import json, torch

def everything(tokens):
    tokens.log("even", tokens.ids % 2 == 0)
    tokens.log("loss", tokens.ids)
    tokens.log("kl", tokens.ids)
    drift = (tokens.logprobs - tokens.reference_logprobs) ** 2
    return tokens.ratio * tokens.advantages * (tokens.ids % 2) + 0.3 * tokens.entropy - 0.2 * drift

def usual(tokens):
    return tokens.ratio * tokens.advantages

def crashes(tokens):
    return tokens.entropies

def constant(tokens):
    return tokens.advantages

def late_reference(tokens):
    return tokens.logprobs if len(tokens.logprobs) == 16 else tokens.logprobs - tokens.reference_logprobs

def late_entropy(tokens):
    return tokens.logprobs if len(tokens.logprobs) == 16 else tokens.logprobs + tokens.entropy

def spy(rewards, lengths, parts, columns):
    with open("seen.jsonl", "a") as file:
        parts = {label: values.tolist() for label, values in parts.items()}
        print(json.dumps([columns["question"], lengths.tolist(), parts]), file=file)
    return rewards - rewards.mean()

def no_column(rewards, columns):
    return rewards * columns["level"]

def wants_more(rewards, texts):
    return rewards

def not_finite(rewards):
    return rewards / 0

class Last:
    def __init__(self, problems, ending=""):
        self.index = max(n for n, row in enumerate(problems) if row["question"].endswith(ending))
    def choose(self, rng):
        return self.index

class Forgets(Last):
    def observe(self, index, rewards, correct): pass

class Beyond(Last):
    def choose(self, rng):
        return -1

class NumberedKeys(Forgets):
    def state_dict(self): return {1: 2}
    def load_state_dict(self, state): pass
"""


@pytest.fixture(autouse=True)
def own_parts(in_own_folder):
    Path("own.py").write_text(OWN)


def gradients_of(tiny, models, objective, term, tokens_in_a_pass):
    """Ours, and that of the mean over all tokens of `term`, on a model whose adapter has moved."""
    options = f"algo.objective._target_={objective}", "algo.reduction=token_mean", "algo.mismatch.cap=null"
    config, model = load(tiny, *options, "train.updates=1")[:2]
    with model.perturbed(0.3):
        policy, base = plain.PlainModel(models["qwen2"], model.weights("policy")), plain.PlainModel(models["qwen2"])
        rollout, terms = plain.random_rollout(1, "grpo"), []
        for group in rollout.kept:
            scored = [each for each in group.completions if each.reward is not None]
            advantages = plain._group_advantages("grpo", [each.reward for each in scored])
            for each, advantage in zip(scored, advantages, strict=True):
                logprobs, entropy = policy.logprobs(group.prompt_ids, each.ids)
                each.logprobs, reference = logprobs.tolist(), base.logprobs(group.prompt_ids, each.ids)[0].detach()
                terms += term(each.ids, (logprobs - logprobs.detach()).exp() * advantage, entropy, logprobs - reference)
        trainer = build_trainer(config, MicroBatcher(model, CPU, tokens_in_a_pass))
        ours, metrics = plain.capture_gradients(trainer, rollout, 1)
    return ours["policy"][0], plain.gradient_of(-sum(terms) / len(terms), policy.parameters()), metrics


def test_an_objective_gets_ids_the_reference_and_the_entropy_with_its_gradient(tiny, models):
    def term(ids, gain, entropy, drift):
        return [gain[t] * (token % 2) + 0.3 * entropy[t] - 0.2 * drift[t] ** 2 for t, token in enumerate(ids)]

    ours, expected, metrics = gradients_of(tiny, models, "own.py:everything", term, 16)
    plain.assert_equal_gradients(ours, expected)
    assert "kl" not in metrics


@pytest.mark.parametrize("tokens_in_a_pass", [16, 1024])
def test_the_example_of_high_entropy_tokens_equals_its_formula(tiny, models, tokens_in_a_pass):
    def term(ids, gain, entropy, drift):
        threshold = np.percentile(entropy.detach().numpy(), 80)
        return [gain[t] * (entropy[t].item() >= threshold) / 0.2 for t in range(len(ids))]

    target = f"{METHODS}/high_entropy.py:high_entropy"
    ours, expected, metrics = gradients_of(tiny, models, target, term, tokens_in_a_pass)
    plain.assert_equal_gradients(ours, expected)
    assert 0.2 <= metrics["objective/kept_tokens"] < 0.5


def test_what_an_objective_logs_is_a_metric_and_replaces_none_of_ours(train):
    train("algo.objective._target_=own.py:everything", "run.dir=run", "train.micro_batch_tokens=32").ok()
    ids = [token for row in read_jsonl("run/samples/step-1.jsonl") for token in row["completion_ids"]]
    row = read_jsonl("run/metrics.jsonl")[0]
    assert row["even"] == pytest.approx(np.mean(np.array(ids) % 2 == 0))
    assert row["objective/loss"] == pytest.approx(np.mean(ids)) != row["loss"] and "kl" not in row


def test_nothing_is_computed_that_no_part_asks_for(train, monkeypatch):
    roles, wishes, acting_as, logprobs = set(), set(), Model.acting_as, Model.logprobs
    monkeypatch.setattr(Model, "acting_as", lambda self, role: roles.add(role) or acting_as(self, role))
    monkeypatch.setattr(Model, "logprobs", lambda self, *given: wishes.add(given[1:]) or logprobs(self, *given))
    monkeypatch.setattr("grpo_cli.model.loading.choose_path", lambda *_: None)  # whose check asks for all
    train(f"algo.objective._target_={METHODS}/high_entropy.py:high_entropy", "train.steps=1").ok()
    assert roles == {"policy"} and (True,) not in wishes
    train("algo.objective._target_=own.py:everything", "train.steps=1").ok()
    assert roles == {"policy", "reference"} and (True,) in wishes


@pytest.mark.parametrize(("name", "phrase"), [("late_reference", "at every call"), ("late_entropy", "torch.where")])
def test_what_an_objective_asks_for_only_later_is_refused_and_not_lost(train, name, phrase):
    ran = train(f"algo.objective._target_=own.py:{name}")
    assert ran.code and phrase in ran.err and "Traceback (most" not in ran.err


@pytest.mark.parametrize("per_reward", ["false", "true"])
def test_an_advantage_gets_what_it_names(train, tiny, per_reward):
    options = "algo.advantage._target_=own.py:spy", f"algo.per_reward={per_reward}", "train.steps=1", "run.dir=run"
    train(*two_tasks(tiny), "~data.train", *options).ok()
    rows, seen = read_jsonl("run/samples/step-1.jsonl"), read_jsonl("seen.jsonl")
    for group in range(4):
        own = [row for row in rows if row["group"] == group]
        parts = {label: [row["rewards"][label] for row in own] for label in own[0]["rewards"]}
        assert [own[0]["prompt"], [len(row["completion_ids"]) for row in own], parts] in seen


def test_a_resume_refuses_other_columns_where_an_advantage_gets_them(train):
    def with_level(level, steps):
        data = write_jsonl("levels.jsonl", [{"question": f"Q{n}", "level": level} for n in range(4)])
        return train(
            "algo.advantage._target_=own.py:no_column", f"data.train={data}", f"train.steps={steps}", "run.dir=run"
        )

    with_level(1, 1).ok()
    with_level(-1, 2).refused("its columns differ")
    with_level(1, 2).ok()


def test_the_example_of_a_length_weighted_baseline_equals_its_formula(train):
    target = f"{METHODS}/length_weighted.py:length_weighted"
    train(f"algo.advantage._target_={target}", "train.steps=1", "run.dir=run").ok()
    rows = read_jsonl("run/samples/step-1.jsonl")
    for row in rows:
        pairs = [(len(each["completion_ids"]), each["reward"]) for each in rows if each["group"] == row["group"]]
        baseline = sum(length * reward for length, reward in pairs) / sum(length for length, _ in pairs)
        assert row["advantage"] == pytest.approx(row["reward"] - baseline)
    assert len({round(row["advantage"] * 8, 6) % 1 for row in rows}) > 1  # which a plain mean of 8 would not give


def test_the_example_of_pass_rates_draws_by_its_formula(train):
    train(PASS_RATE, "train.steps=6", "run.dir=run").ok()
    results = {n: [] for n in range(14)}
    for step in range(1, 7):
        weights = [max(1 - (np.mean(own) if own else 0), 0.02) for own in results.values()]
        for row in read_jsonl(f"run/samples/step-{step}.jsonl"):
            point = random.Random(plain.derive_seed(0, "choose", row["group"])).random() * sum(weights)
            assert row["row"] - 1 == int(np.searchsorted(np.cumsum(weights), point))
            results[row["row"] - 1].append(row["correct"])
    assert min(weights) < 0.7

    selector, rng = runpy.run_path(METHODS / "pass_rate.py")["PassRate"]([{}] * 3), random.Random(0)
    selector.observe(0, [], [True, True, True, False])
    selector.observe(1, [], [True])
    drawn = Counter(selector.choose(rng) for _ in range(20_000))
    assert [drawn[n] / drawn[2] for n in (0, 1)] == pytest.approx([0.25, 0.02], abs=0.01)


@pytest.mark.parametrize("options", [("algo=dapo", *POOL), ("algo=t_ppo", "algo.critic.pretrain_steps=0")], ids=str)
def test_a_run_with_a_selector_resumes_bit_for_bit(train, options):
    train(PASS_RATE, *options, "train.steps=4", "run.dir=whole").ok()
    for steps in 2, 4:
        train(PASS_RATE, *options, f"train.steps={steps}", "run.dir=resumed").ok()
    assert_identical("whole", "resumed", 4)


def test_each_task_has_a_selector_of_its_own_with_its_settings(grpo, tiny):
    selector = "rollout.selector._target_=own.py:Last", "rollout.selector.ending='3'"
    grpo("rollout", "--config", tiny, *two_tasks(tiny), "~data.train", *selector, "run.dir=run").ok()
    assert {row["prompt"] for row in read_jsonl("run/samples.jsonl")} == {"Q3", "Two 3"}


@pytest.mark.parametrize(
    ("part", "phrase"),
    [
        ("algo.objective._target_=own.py:crashes", "entropies"),
        ("algo.objective._target_=own.py:constant", "gives no gradient"),
        ("algo.advantage._target_=own.py:no_column", "KeyError: 'level'"),
        ("algo.advantage._target_=own.py:wants_more", "may name lengths, parts, columns"),
        ("algo.advantage._target_=own.py:not_finite", "must be finite"),
        ("rollout.selector._target_=own.py:Forgets", "has no method state_dict"),
        ("rollout.selector._target_=own.py:Beyond", "from 0 to 13, not -1"),
        ("rollout.selector._target_=own.py:NumberedKeys", "JSON gives back unchanged"),
    ],
)
def test_the_dry_run_calls_each_part(train, part, phrase):
    train(part, "--dry-run").refused(phrase)


def test_a_report_names_the_parts(train, grpo):
    parts = {
        "a": f"advantage._target_={METHODS}/length_weighted.py:length_weighted",
        "b": "objective._target_=own.py:usual",
    }
    for name, part in parts.items():
        train(f"algo.{part}", "train.steps=1", f"run.dir={name}").ok()
    labels = [row["label"] for row in grpo("report", *parts, "--json").ok().json["runs"]]
    assert labels == [
        "algo.advantage=length_weighted,algo.objective=clipped",
        "algo.advantage=standardised,algo.objective=usual",
    ]


def test_each_example_is_under_40_lines():
    assert [len(file.read_text().splitlines()) < 40 for file in METHODS.glob("*.py")] == [True] * 3
