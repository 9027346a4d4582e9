"""The algorithms' arithmetic, against worked values and against the plain transcription."""

import contextlib
import math
import random
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from grpo_cli.algorithms import advantages
from grpo_cli.algorithms.gae import generalised_advantages as gae
from grpo_cli.algorithms.kl import Kl
from grpo_cli.algorithms.objectives import Tokens
from grpo_cli.algorithms.reductions import fill_budgets, token_weights
from grpo_cli.commands.build import (
    build_group_advantage,
    build_group_baseline,
    build_model,
    build_objective,
    build_trainer,
)
from grpo_cli.config.compose import compose
from grpo_cli.errors import RunError
from grpo_cli.model.facts import read_model_facts
from grpo_cli.training.credit import Teacher
from grpo_cli.training.micro_batches import MicroBatcher
from grpo_cli.training.settings import GROUP_ADVANTAGES
from support import plain
from support.tiny import CPU

OLD = [
    [0.30, 0.25, 0.40, 0.35, 0.45, 0.60, 0.80],
    [0.15, 0.40, 0.50, 0.45, 0.30, 0.40, 0.35, 0.25, 0.20, 0.60, 0.70, 0.80],
    [0.20, 0.30, 0.25, 0.70],
    [0.10, 0.25, 0.15, 0.40, 0.35, 0.10, 0.60, 0.20, 0.15, 0.45, 0.25, 0.75],
]
NEW = [
    [0.35, 0.28, 0.45, 0.32, 0.50, 0.65, 0.85],
    [0.12, 0.35, 0.55, 0.48, 0.25, 0.45, 0.40, 0.20, 0.15, 0.65, 0.75, 0.85],
    [0.25, 0.35, 0.30, 0.75],
    [0.08, 0.30, 0.18, 0.45, 0.40, 0.08, 0.65, 0.18, 0.12, 0.50, 0.20, 0.80],
]
COLUMNS = ("", "algo.std=sample", "algo.advantage=centred")
WORKED = {
    "algo=grpo": (0.030512381, 0.026424497, 0.013212248),
    "algo=dapo algo.clip.high=0.2": (-0.200518592, -0.173654195, -0.086827098),
    "algo=dapo": (-0.199693806, -0.172939909, -0.086469955),
    "algo=r1": (-1.754537684, -1.519474206, -0.759737103),
    "algo.reduction=constant": (-0.146211474, -0.126622851, -0.063311425),
    "algo=dr_grpo": (None, None, -0.063311425),
    "algo=gpg": (None, None, 0.199745177),
    "algo=cispo": (0.411545078,),
    "algo=cispo algo.clip.high=0.2": (0.412688474,),
    "algo=c3po": (0.591582412,),
}


def double(values):
    return torch.tensor(values, dtype=torch.float64)


@cache
def configured(arguments):
    return compose(arguments.split())


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [(f"{row} {c}", v) for row, values in WORKED.items() for c, v in zip(COLUMNS, values, strict=False) if v],
)
def test_worked_example(arguments, expected, monkeypatch):
    monkeypatch.setattr(advantages, "EPSILON", 0.0)
    algo, lengths = configured(arguments).algo, [len(row) for row in OLD]
    if algo.collector == "budget":
        lengths = [kept for _, kept in fill_budgets(lengths, 20, 1)[0]]
    new, old = (double([p for row, n in zip(t, lengths, strict=False) for p in row[:n]]).log() for t in (NEW, OLD))
    response = torch.repeat_interleave(torch.tensor(lengths))
    advantage = build_group_advantage(algo)(double([1, 1, 1, 0]))[response]
    weights = double(token_weights(algo.reduction, lengths, [0] * len(lengths), 12, 20))[response]
    gain = build_objective(algo)(Tokens(new, old, advantage, response, torch.tensor(lengths)))
    assert float((weights * gain).sum()) == pytest.approx(expected, abs=1e-9)


class Tabular:
    """A policy whose log-probs and values are its own parameters, so that any ratio can be set."""

    device, sharded, layout = torch.device("cpu"), False, True
    value_head = torch.nn.Linear(1, 1)  # one that has trained
    # On both sides of 0.8, 1.2, 1.28 and 5, and for GSPO of 1 - 3e-4 and 1 + 4e-4.
    RATIOS = ((0.5, 0.79, 0.81, 1.0, 1.19, 1.21, 1.27, 1.29, 4.9, 5.1), (0.9996,), (0.9998,), (1.0003,), (1.0005,))

    def __init__(self, rollout, seed, foresight=False):
        draw, self.tables, self.edges, self.role = random.Random(seed), {}, {}, "policy"
        for group in rollout.kept:
            for c in group.completions:
                ratios = draw.choices(self.RATIOS, [5, 1, 1, 1, 1])[0]

                def column(make, c=c):
                    return torch.tensor([make() for _ in c.ids])

                old, old_values = column(lambda: -draw.uniform(0.1, 1)), column(draw.random)
                self.tables[group.id, tuple(c.ids)] = table = {
                    "old": old,
                    "lp": (old + column(lambda r=ratios: math.log(draw.choice(r)))).requires_grad_(),
                    "entropy": column(draw.random).requires_grad_(),
                    "reference": old + column(lambda: draw.uniform(-1, 1)),
                    "old_values": old_values,
                    "values": (old_values + column(lambda: draw.uniform(-0.5, 0.5))).requires_grad_(),
                }
                if c.finish == "paused":  # the value after its last token stands at one more place
                    edge = torch.tensor([draw.random()])
                    self.edges[group.id, tuple(c.ids)] = {"old_values": torch.cat([old_values, edge])}
                elif foresight:
                    table["old_values"] = old_values / 10 + (c.reward or 0)
                table["teacher"] = old - table["entropy"].detach() * 2 + 0.5
                centre = (table["lp"].detach() + old) / 2
                c.logprobs = (centre + column(lambda: draw.choice([0.0, 0.1, -0.1, -0.8]))).tolist()

    @torch.no_grad()
    def fixed_logprobs(self, spans):
        return self.logprobs(spans)[0]

    def weights(self, role):
        names = ("values",) if role == "critic" else ("lp", "entropy")
        return {f"{key}/{name}": table[name] for key, table in self.tables.items() for name in names}

    forward = SimpleNamespace(states=lambda sequences: torch.ones(1, 1))  # which set only the value head's rate

    @contextlib.contextmanager
    def acting_as(self, role):
        self.role = role
        yield
        self.role = "policy"

    def _read(self, name, spans):
        def table(span):  # C3PO cuts a response's tail
            if name == "old_values" and (edge := self.edges.get((span.group, tuple(span.ids[:-1])))):
                return edge
            matches = [k for k in self.tables if k[0] == span.group and k[1][: len(span.ids)] == tuple(span.ids)]
            return self.tables[min(matches, key=lambda key: len(key[1]))]

        return torch.cat([table(span)[name][list(span.targets)] for span in spans])

    def logprobs(self, spans, entropy_gradient=False):
        name = "lp" if torch.is_grad_enabled() else "reference" if self.role == "reference" else "old"
        return self._read(name, spans), self._read("entropy", spans)

    def values(self, spans):
        return self._read("values" if torch.is_grad_enabled() else "old_values", spans)


VARIANTS = [
    *((algo, {}) for algo in plain.ALGORITHMS),
    ("t_ppo", {"trusted_at": None}),
    *((algo, {"reduction": "prompt_mean"}) for algo in ("dapo", "gpg", "cispo", "vapo")),
    *((algo, {"dual": 3}) for algo in ("dapo", "ppo")),
]
KEYS = {
    "trusted_at": "algo.critic.trusted_at=null",
    "reduction": "algo.reduction=prompt_mean",
    "dual": "algo.clip.dual=3",
}


@pytest.mark.parametrize(("algo", "changes"), VARIANTS, ids=str)
@pytest.mark.parametrize("observations", [False, True])
@settings(max_examples=20)
@given(seed=st.integers(0, 2**32))
def test_value_and_gradient_equal_the_transcription(algo, changes, observations, seed, monkeypatch):
    monkeypatch.setattr("grpo_cli.training.actor.GAP_LIMIT", math.inf)  # these log-probs are far apart on purpose
    updates, step, own = 1 if algo == "gpg" else 2, 51, " ".join([*plain.TWO_REWARDS, *map(KEYS.get, changes)])
    config = configured(f"algo={algo} train.updates={updates} rollout.max_new_tokens=6 {own}")
    rollout = plain.random_rollout(seed, algo, observations=observations)
    policy = Tabular(rollout, seed, foresight=algo == "t_ppo" and seed % 2)
    teacher = Teacher(lambda sequences: [policy._read("teacher", [each]) for each in sequences])
    trainer = build_trainer(config, MicroBatcher(policy, CPU, 16), teacher)
    ours, metrics = plain.capture_gradients(trainer, rollout, step)

    def tables(prompt, ids):
        return policy.tables.get((prompt[0], tuple(ids))) or policy.edges[prompt[0], tuple(ids[:-1])]

    expected = plain.losses(algo, rollout, tables, updates, 6, step, **changes)
    if algo == "t_ppo" and not changes:
        assert metrics["critic/judged_windows"] == seed % 2
    assert metrics["loss"] == pytest.approx(sum(loss.item() for loss in expected[0]) / updates, rel=1e-5, abs=1e-6)
    for role, role_losses in zip(("policy", "critic"), expected, strict=True):
        for gradient, loss in zip(ours[role], role_losses, strict=True):
            plain.assert_equal_gradients(gradient, plain.gradient_of(loss, list(policy.weights(role).values())))


def planned(arguments, rollout, step=1):
    trainer = build_trainer(configured(arguments), MicroBatcher(Tabular(rollout, 0), CPU, 64))
    return trainer.prepare(plain.as_batch(rollout), step)


@pytest.mark.parametrize("size", range(2, 17))
@pytest.mark.parametrize("name", GROUP_ADVANTAGES)
def test_equal_rewards_give_exactly_zero(name, size):
    assert not GROUP_ADVANTAGES[name]()(torch.full((size,), 0.7)).any()


def test_maxrl_by_hand():
    relative = GROUP_ADVANTAGES["relative"]()
    assert relative(double([1, 0, 0, 0])).tolist() == [3, -1, -1, -1]
    assert relative(double([0, 0])).tolist() == [0, 0]
    with pytest.raises(RunError, match=r"reward -0\.5"):
        relative(double([1, -0.5]))


def test_gdpo_tells_apart_what_a_sum_of_rewards_ties_and_weighs_a_penalty_as_a_reward():
    rollout = plain.random_rollout(0, "gdpo", sizes=(2,))
    for response, parts in zip(rollout.kept[0].completions, [(1, 0), (0, 2)], strict=True):
        response.reward, response.parts = 1.0, dict(zip(("math", "length"), parts, strict=True))
    [group] = plain.as_batch(rollout).kept
    options = f"algo=gdpo {' '.join(plain.TWO_REWARDS)}"
    advantages = build_group_baseline(configured(options)).advantages([group])
    assert list(advantages.values()) == pytest.approx([0.5, -0.5], 1e-4)
    group = replace(group, episodes=(replace(group.episodes[0], penalty=-0.01), group.episodes[1]))
    advantages = build_group_baseline(configured(f"{options} algo.overlong.factor=0.25")).advantages([group])
    assert list(advantages.values()) == pytest.approx([0.25, -0.25], 1e-3)


def test_gae_by_hand():
    rewards, values = double([0, 0, 1]), double([0.5, 0.2, 0.8])
    # deltas: -0.3, 0.6, 0.2
    assert gae(rewards, values, 1.0, 0.95).tolist() == pytest.approx([-0.3 + 0.95 * 0.79, 0.79, 0.2])
    assert (gae(rewards, values, 1.0, 1.0) + values).tolist() == pytest.approx([1, 1, 1])
    # gamma 0.9, deltas: -0.32, 0.52, 0.2
    assert gae(rewards, values, 0.9, 0.5).tolist() == pytest.approx([-0.32 + 0.45 * 0.61, 0.61, 0.2])


def test_a_window_edge_is_no_ending():
    rewards, values = double([0, 0]), double([0.5, 0.8])
    # deltas: 0.3, -0.2
    assert gae(rewards, values, 1.0, 0.95, ahead=0.6).tolist() == pytest.approx([0.3 - 0.95 * 0.2, -0.2])


@pytest.mark.parametrize("backlog", [0, 2, 4])
def test_windows_that_a_poor_critic_has_left_waiting_train_when_their_response_ends(backlog):
    rollout = plain.random_rollout(0, "t_ppo", sizes=(3,))
    for number, response in enumerate(rollout.kept[0].completions):
        response.ids, response.start = [number] * 6, 4
    trainer = build_trainer(
        configured("algo=t_ppo train.updates=1 rollout.max_new_tokens=6"), MicroBatcher(Tabular(rollout, 0), CPU, 64)
    )
    updates = trainer.prepare(plain.as_batch(rollout), 51, backlog)
    assert [(each.key[1], tuple(each.sequence.targets)) for each in updates.policy[0]] == [
        (n, (*range(4 - backlog, 6),)) for n in (0, 2)
    ]
    assert updates.backlog == backlog + 2


@pytest.mark.parametrize("algo", ["gdpo", "reinforce_pp"])
def test_long_wrong_answers_give_an_all_wrong_group_no_advantage(algo):
    def response(number, reward):
        return plain.Response([number] * (2 if reward else 8), reward, bool(reward), parts={"math": reward})

    groups = [
        plain.Prompt(n, [n], [response(*each) for each in enumerate(own)]) for n, own in enumerate([(1, 0), (0, 0)])
    ]
    assert planned(f"algo={algo} train.updates=1", plain.Rollout(groups)).advantages == pytest.approx(
        {(0, 0): 2**0.5, (0, 1): -(2**0.5), (1, 0): 0, (1, 1): 0}, 1e-4
    )


@pytest.mark.parametrize(("length", "expected"), [(10, 0.95), (400, 0.95), (2000, 0.99)])
def test_vapo_lambda(length, expected):
    assert configured("algo=vapo").algo.gae.policy_lambda(length) == pytest.approx(expected)


def test_a_long_vapo_response_uses_its_own_lambda():
    rollout = plain.random_rollout(0, "vapo", sizes=(1,))
    rollout.kept[0].completions[0].ids = [1] * 2000
    values = Tabular(rollout, 0).tables[0, (1,) * 2000]["old_values"].tolist()
    [row] = planned("algo=vapo algo.whiten=false train.updates=1", rollout, step=51).policy[0]
    assert row.advantages.tolist() == pytest.approx(plain.gae([0] * 1999 + [1], values, 0.99), abs=1e-9)


def test_pretraining_fits_returns_and_leaves_the_policy():
    plan = planned("algo=ppo algo.critic.pretrain_steps=1 train.updates=1", plain.random_rollout(0, "ppo", sizes=(2,)))
    assert plan.policy == []
    for row, reward in zip(plan.critic[0], (1.0, 0.0), strict=True):
        assert row.value_targets.tolist() == pytest.approx([reward] * len(row.sequence))


@pytest.mark.parametrize(("length", "expected"), [(1, 0), (80, 0), (90, -0.25), (100, -0.5)])
def test_overlong_penalty(length, expected):
    assert configured("algo=dapo").algo.overlong.penalty(length, 100) == pytest.approx(expected)


def test_prompt_mean_weighs_groups_alike():
    assert token_weights("prompt_mean", [1, 3, 2], [0, 0, 1], 9, None) == [1 / 8, 1 / 8, 1 / 4]


def test_kl_estimators():
    assert float(Kl(estimator="k2").divergence(double(-1.0), double(-1.5))) == pytest.approx(0.125)
    assert float(Kl(estimator="k3").divergence(double(-1.0), double(-1.5))) == pytest.approx(math.exp(-0.5) - 0.5)


def test_masked_responses_leave_the_denominator_and_tied_ones_stay():
    rollout = plain.random_rollout(0, "dapo", sizes=(3, 3))
    mixed, tied = (group.completions for group in rollout.kept)
    mixed[2].finish = "length"
    [rows] = planned("algo=dapo algo.overlong.mask=true train.updates=1", rollout).policy
    assert [list(row.episode.ids) for row in rows] == [c.ids for c in mixed[:2]]
    assert {row.weight for row in rows} == {1 / sum(len(c.ids) for c in mixed[:2] + tied)}


@pytest.mark.parametrize("algo", ["grpo", "gpg", "reinforce_pp"])
def test_a_batch_of_tied_groups_has_nothing_to_train(algo):
    tied = plain.random_rollout(0, algo).kept[1:2]
    assert planned(f"algo={algo} train.updates=1", plain.Rollout(tied)).policy == [[]]


@given(st.lists(st.integers(1, 9), max_size=30), st.integers(1, 20), st.integers(1, 4))
def test_budgets_are_exact_while_responses_last(lengths, budget, updates):
    filled = fill_budgets(lengths, budget, updates)
    used = [index for update in filled for index, _ in update]
    assert used == list(range(len(used)))
    for update in filled:
        assert sum(kept for _, kept in update) == budget or len(used) == len(lengths)
        assert all(kept == lengths[index] for index, kept in update[:-1])


def test_an_untrained_critic_pushes_no_token_of_a_long_correct_response_down(tiny):
    """From values of 0 it would be 78% of them."""
    config = compose(["algo=ppo", "train.updates=1"], [tiny])
    model = build_model(config, read_model_facts(config.model), CPU)
    group = plain.Prompt(0, [1], [plain.Response([n] * 300, float(n), bool(n)) for n in (1, 0)])
    updates = build_trainer(config, MicroBatcher(model, CPU, 1024)).prepare(plain.as_batch(plain.Rollout([group])), 1)
    right, wrong = (each.advantages for each in updates.policy[0])
    assert right.min() > 0 > wrong.max()
