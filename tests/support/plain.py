"""An independent, slow version of the model's pass and of every algorithm, written from the formulas.

It reads no preset and shares no arithmetic with the product.
"""

import itertools
import math
import random
from dataclasses import dataclass, field
from statistics import pvariance

import torch
from peft import LoraConfig, get_peft_model, set_peft_model_state_dict
from transformers import AutoModelForCausalLM

from grpo_cli.records import Batch, Episode, Group, Problem, Score, Turn
from grpo_cli.seeds import derive_seed

WITH_CRITIC = ("ppo", "vc_ppo", "vapo", "t_ppo")
ALGORITHMS = (
    "grpo",
    "r1",
    "dr_grpo",
    "dapo",
    "gpg",
    "cispo",
    "c3po",
    "gspo",
    "sapo",
    "rloo",
    "reinforce_pp",
    "dppo",
    "maxrl",
    "gdpo",
    "distill",
    *WITH_CRITIC,
)

TWO_REWARDS = "reward.fn=[math,length]", "reward.weights=[1,0.5]"  # those of a made-up response, for gdpo


class PlainModel:
    """A separate stock transformers + PEFT model with one adapter, run a whole sequence at a time."""

    def __init__(self, folder, weights=None, temperature=1.0):
        self.temperature, weights = temperature, {k: v.detach().clone() for k, v in (weights or {}).items()}
        self.head = {key: weights.pop(key).requires_grad_() for key in list(weights) if key.startswith("value_head")}
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
        if weights:
            self.model = get_peft_model(self.model, LoraConfig(r=4, lora_alpha=4, target_modules="all-linear"))
            set_peft_model_state_dict(self.model, weights)
        self.model.eval()

    def _run(self, prompt, ids):
        output = self.model(torch.tensor([[*prompt, *ids]]), output_hidden_states=True)
        return output.logits[0, len(prompt) - 1 : -1], output.hidden_states[-1][0, len(prompt) - 1 : -1]

    def logprobs(self, prompt, ids):
        log_p = (self._run(prompt, ids)[0] / self.temperature).log_softmax(-1)
        return log_p[range(len(ids)), list(ids)], -(log_p.exp() * log_p).sum(-1)

    def values(self, prompt, ids):
        return self._run(prompt, ids)[1] @ self.head["value_head.weight"][0] + self.head["value_head.bias"]

    def parameters(self):
        return [p for p in self.model.parameters() if p.requires_grad] + list(self.head.values())


def gradient_of(loss, parameters):
    if not isinstance(loss, torch.Tensor):
        return torch.zeros(sum(p.numel() for p in parameters))
    parts = torch.autograd.grad(loss, parameters, retain_graph=True, materialize_grads=True)
    return torch.cat([part.flatten() for part in parts])


def assert_equal_gradients(ours, plain):
    assert (ours - plain).norm() <= 1e-5 * plain.norm(), float((ours - plain).norm() / plain.norm())


@dataclass
class Response:
    """As the formulas see it: one run of tokens, of which the policy sampled some."""

    ids: list
    reward: float | None
    correct: bool | None
    finish: str = "stop"
    logprobs: list = field(default_factory=list)  # one for each id
    observed: tuple = ()  # the places of tokens that were not sampled
    start: int = 0  # the sampled tokens of earlier windows
    parts: dict = field(default_factory=dict)

    @property
    def places(self):
        return [place for place in range(len(self.ids)) if place not in self.observed]


@dataclass
class Prompt:
    id: int
    prompt_ids: list
    completions: list


@dataclass
class Rollout:
    kept: list
    token_budget: int | None = None


def random_rollout(seed, algo, sizes=(4, 3, 3, 4), observations=False):
    """Unequal groups: the second tied, and one response unscored. For T-PPO some are carried or unfinished."""
    draw, groups = random.Random(seed), []
    for number, size in enumerate(sizes):
        responses = []
        for place in range(size):
            ids = [draw.randrange(256) for _ in range(draw.randint(1, 6))]
            reward = 0.7 if number == 1 else [1.0, 0.0, draw.choice([1.0, 0.0, 0.3]), None][place]
            response = Response(ids, reward, None if reward is None else reward >= 1)
            if algo == "gdpo":
                response.parts = {"math": reward, "length": draw.choice([None, -draw.random(), -9.0])}
            if observations:
                response.observed = tuple(t for t in range(1, len(ids) - 1) if draw.random() < 0.5)
            if algo == "t_ppo":
                response.start = draw.randrange(len(response.places))
                if place == 1:
                    response.finish, response.reward, response.correct = "paused", None, None
            responses.append(response)
        prompt = [number, *(draw.randrange(256) for _ in range(draw.randint(1, 7)))]
        groups.append(Prompt(number, prompt, responses))
    return Rollout(groups, token_budget=13 if algo == "c3po" else None)


def as_batch(rollout):
    """The same responses in the product's records."""

    def episode(c):
        first_fresh, turns, trained = c.places[c.start], [], 0
        for (observed, old), run in itertools.groupby(range(len(c.ids)), lambda t: (t in c.observed, t < first_fresh)):
            places = list(run)
            logprobs = tuple(c.logprobs[t] if c.logprobs else -1.0 for t in places)
            turns.append(Turn(tuple(c.ids[t] for t in places), *(() if observed else (logprobs, 0))))
            trained += old
        return Episode(tuple(turns), c.finish, earlier_turns=trained, score=Score(c.reward, c.correct, parts=c.parts))

    groups = tuple(
        Group(g.id, Problem("q", "1", {}, "made up", g.id), tuple(g.prompt_ids), tuple(map(episode, g.completions)))
        for g in rollout.kept
    )
    return Batch(groups, groups, token_budget=rollout.token_budget)


def gae(rewards, values, lam, ahead=0.0):
    """As the sum of discounted deltas, not by the recursion."""
    following = [*values[1:], ahead]
    deltas = [reward + after - value for reward, after, value in zip(rewards, following, values, strict=True)]
    return [sum(lam**k * delta for k, delta in enumerate(deltas[t:])) for t in range(len(deltas))]


def _group_advantages(algo, rewards):
    mean = sum(rewards) / len(rewards)
    std = math.sqrt(sum((reward - mean) ** 2 for reward in rewards) / len(rewards))
    if len(set(rewards)) == 1:
        return [0.0] * len(rewards)
    if algo == "rloo":
        return [reward - (sum(rewards) - reward) / (len(rewards) - 1) for reward in rewards]
    if algo in ("dr_grpo", "gpg", "reinforce_pp"):
        return [reward - mean for reward in rewards]
    if algo == "maxrl":
        return [reward / mean - 1 for reward in rewards]
    return [(reward - mean) / (std + 1e-6) for reward in rewards]


def _decoupled_advantages(members, weights):
    total = [0.0] * len(members)
    for name, weight in weights.items():
        given = [c.parts[name] for c in members if c.parts[name] is not None]
        own = iter(_group_advantages("grpo", given) if given else [])
        total = [t + (0 if c.parts[name] is None else weight * next(own)) for t, c in zip(total, members, strict=True)]
    return total


def _term(algo, lp, old, sequence_ratio, advantage, dual=None):
    ratio = sequence_ratio if algo == "gspo" else (lp - old).exp()
    if algo == "gpg":
        return lp * advantage
    if algo == "cispo":
        return min(ratio.item(), 5.0) * advantage * lp
    if algo == "dppo":
        pi, mu = lp.exp(), math.exp(old)
        is_masked = (advantage > 0 and pi - mu > 0.2) or (advantage < 0 and pi - mu < -0.2)
        return 0 * lp if is_masked else advantage * pi / mu
    if algo == "sapo":
        tau = 1.0 if advantage > 0 else 1.05
        return 4 / tau / (1 + (-tau * (ratio - 1)).exp()) * advantage
    if dual and advantage < 0 and ratio > dual:
        return dual * advantage + 0 * lp
    low, high = (3e-4, 4e-4) if algo == "gspo" else (0.2, 0.28 if algo in ("dapo", "vapo", "t_ppo") else 0.2)
    if (advantage > 0 and ratio > 1 + high) or (advantage < 0 and ratio < 1 - low):
        return (1 + high if advantage > 0 else 1 - low) * advantage + 0 * lp
    return ratio * advantage


def losses(
    algo,
    rollout,
    tables,
    updates,
    limit,
    step,
    beta=None,
    trusted_at=0.5,
    reduction=None,
    dual=None,
    is_first_pass=True,
):
    """The policy's and the critic's loss for each update.

    `tables(prompt, ids)` gives a response's lp, entropy, old, reference, teacher, values and old_values.
    """
    beta = {"r1": 0.001, "c3po": 0.001}.get(algo, 0.0) if beta is None else beta
    rows = []
    for place, group in enumerate(rollout.kept):
        members = [c for c in group.completions if c.reward is not None or c.finish == "paused" or algo == "distill"]
        shared = [] if algo in (*WITH_CRITIC, "distill") else _group_advantages(algo, [c.reward for c in members])
        shared = _decoupled_advantages(members, {"math": 1, "length": 0.5}) if algo == "gdpo" else shared
        for position, c in enumerate(members):
            row, length = {name: v[c.places] for name, v in tables(group.prompt_ids, c.ids).items()}, len(c.places)
            row |= {
                "c": c,
                "group": place,
                "update": place * updates // len(rollout.kept),
                "mu": [c.logprobs[t] for t in c.places],
            }
            row["tokens"], row["tied"] = list(range(c.start, length)), not any(shared)
            if algo in WITH_CRITIC:
                finished, values = c.finish != "paused", row["old_values"].tolist()
                rewards = [0.0] * (length - 1) + [c.reward if finished else 0.0]
                if algo != "t_ppo":
                    rewards = [r - beta * float(row["old"][t] - row["reference"][t]) for t, r in enumerate(rewards)]
                lam = max(0.95, 1 - 1 / (0.05 * length)) if algo == "vapo" else 0.95
                ahead = 0.0 if finished else float(tables(group.prompt_ids, [*c.ids, 7])["old_values"][-1])
                row["A"] = [None] * c.start + gae(rewards[c.start :], values[c.start :], lam, ahead)
                returns = [sum(rewards[t:]) for t in range(len(rewards))]
                row["targets"] = [a + v for a, v in zip(row["A"], values, strict=True)] if algo == "ppo" else returns
            elif algo == "distill":
                row["A"] = [float(teacher) - mu for teacher, mu in zip(row["teacher"], row["mu"], strict=True)]
            else:
                row["A"] = [shared[position]] * length
            rows.append(row)

    if algo == "t_ppo" and trusted_at is not None:
        ended = [row for row in rows if row["c"].finish != "paused"]
        pairs = [
            (target, float(value))
            for row in ended
            for target, value in zip(row["targets"], row["old_values"], strict=True)
        ]
        explained = 1 - pvariance([target - value for target, value in pairs]) / pvariance(
            [target for target, _ in pairs]
        )
        rows = rows if explained >= trusted_at else ended
    everything = [row["A"][t] for row in rows for t in (row["tokens"] if algo in WITH_CRITIC else [0])]
    mean = sum(everything) / len(everything)
    std = math.sqrt(sum((a - mean) ** 2 for a in everything) / len(everything))
    for row in rows:
        for t in row["tokens"]:
            if algo in (*WITH_CRITIC, "reinforce_pp", "gdpo"):
                row["A"][t] = (row["A"][t] - mean) / (std + 1e-6)
            if algo == "gpg":
                row["A"][t] *= len(rows) / (len(rows) - sum(other["tied"] for other in rows))

    batches = [[row for row in rows if row["update"] == number] for number in range(updates)]
    if algo == "c3po":
        queue, batches = random.Random(derive_seed(0, "budget", step)).sample(rows, len(rows)), []
        for _ in range(updates):
            batches.append([])
            while queue and (room := rollout.token_budget - sum(len(row["tokens"]) for row in batches[-1])):
                batches[-1].append(queue.pop(0))
                del batches[-1][-1]["tokens"][room:]
    policy = [
        _policy_loss(algo, batch, n == 0 and is_first_pass, limit, rollout.token_budget, beta, reduction, dual)
        for n, batch in enumerate(batches)
    ]
    return policy, [_value_loss(algo, batch) for batch in batches if algo in WITH_CRITIC]


def _policy_loss(algo, batch, on_policy, limit, budget, beta, reduction, dual):
    loss, all_tokens = 0, sum(len(row["tokens"]) for row in batch)
    correct_tokens = sum(len(row["tokens"]) for row in batch if row["c"].correct)
    for row in batch:
        lp, length = row["lp"], len(row["tokens"])
        old = lp.detach() if on_policy and not (beta and algo in WITH_CRITIC[:3]) else row["old"]
        old = torch.tensor(row["mu"], dtype=torch.float64) if algo == "dppo" else old
        sequence_ratio = (sum(lp[t] - old[t] for t in row["tokens"]) / length).exp()
        denominator = {"c3po": budget, "dr_grpo": len(batch) * limit, "r1": len(batch), "rloo": len(batch)}.get(algo)
        is_mean_of_means = algo in ("grpo", "gspo", "sapo", "dppo", "maxrl")
        denominator = len(batch) * length if is_mean_of_means else denominator or all_tokens
        if reduction == "prompt_mean":  # as the papers write it: the mean over prompts of each group's mean over tokens
            own = sum(len(other["tokens"]) for other in batch if other["group"] == row["group"])
            denominator = own * len({other["group"] for other in batch})
        for t in row["tokens"]:
            gain = min(math.exp(old[t] - row["mu"][t]), 2.0) * _term(
                algo, lp[t], old[t], sequence_ratio, row["A"][t], dual
            )
            if beta and algo not in WITH_CRITIC[:3]:
                d = lp[t] - row["reference"][t]
                gain = gain - beta * ((-d).exp() + d - 1)
            if algo == "c3po":
                gain = gain + 5e-4 * row["entropy"][t]
            loss = loss - gain / denominator
            if algo == "vapo" and row["c"].correct:
                loss = loss - 0.1 * lp[t] / correct_tokens
    return loss


def _value_loss(algo, batch):
    errors = []
    for row in (row for row in batch if row["c"].finish != "paused"):
        for value, old, target in zip(row["values"], row["old_values"], row["targets"], strict=True):
            bounded = value if algo == "t_ppo" or abs(value - old) <= 0.2 else old + 0.2 * (value - old).sign().detach()
            errors.append(0.5 * max((value - target) ** 2, (bounded - target) ** 2))
    return sum(errors) / len(errors) if errors else 0


def capture_gradients(trainer, rollout, step):
    """Each update's gradient, by role, with the weights left as they are."""
    captured = {"policy": [], "critic": []}
    for optimiser in trainer.optimisers:

        def capture(rate, optimiser=optimiser):
            optimiser.ranks.sum_gradients(optimiser.parameters)
            captured[optimiser.role].append(torch.cat([p.grad.flatten() for p in optimiser.parameters]))
            optimiser.adamw.zero_grad()
            return 0.0

        optimiser.apply = capture
    return captured, trainer.update(trainer.prepare(as_batch(rollout), step), step)
