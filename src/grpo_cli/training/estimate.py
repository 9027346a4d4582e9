"""From a scored rollout to updates: every token's advantage and weight, fixed before the first update."""

import random
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from grpo_cli.algorithms import advantages, parts
from grpo_cli.algorithms.reductions import fill_budgets, token_weights
from grpo_cli.config.schema import Algo, Config, Plugin
from grpo_cli.records import Completion, Group, Metrics, Rollout, Span
from grpo_cli.rollout.rules import is_trainable
from grpo_cli.seeds import derive_seed
from grpo_cli.training.micro_batches import Passes


@dataclass
class Row:
    """A response in the policy's loss. Tensors cover the span's tokens."""

    span: Span
    response: Completion
    advantages: Tensor = field(default_factory=torch.Tensor)
    weight: float = 0.0
    nll_weight: float = 0.0
    old_logprobs: Tensor | None = None  # None where the update's own pass gives them
    reference_logprobs: Tensor | None = None

    @property
    def sampler_logprobs(self) -> Tensor:
        return torch.tensor(self.response.logprobs[self.span.start : len(self.span.ids)])


@dataclass
class CriticRow:
    span: Span
    old_values: Tensor
    targets: Tensor


@dataclass
class Plan:
    """A list of rows for each update."""

    policy: list[list[Row]]
    critic: list[list[CriticRow]]
    probe: Row  # to compare the sampler with the trainer where no row is trained
    metrics: Metrics


def estimate(rollout: Rollout, step: int, config: Config, passes: Passes) -> Plan:
    algo, pretraining = config.algo, step <= config.algo.pretrain_steps
    rows = [_row(group, c) for group in rollout.kept for c in group.completions if is_trainable(c, algo)]
    first = rollout.sampled[0]
    plan = Plan([], [], _row(first, first.completions[0]), {})
    update_of = {group.id: place * config.updates // len(rollout.kept) for place, group in enumerate(rollout.kept)}

    if algo.has_critic:
        critic_rows = _from_critic(rows, algo, pretraining, passes)
        plan.critic = [[r for r in critic_rows if update_of[r.span.group] == n] for n in range(config.updates)]
        if critic_rows:
            values = torch.cat([row.old_values for row in critic_rows])
            targets = torch.cat([row.targets for row in critic_rows])
            plan.metrics["critic/explained_variance"] = advantages.explained_variance(values, targets)
        if pretraining:
            return plan
    else:
        by_response = {id(response): value for response, value in group_advantages(rollout.kept, algo)}
        for row in rows:
            row.advantages = torch.full((len(row.span),), by_response[id(row.response)], dtype=torch.float64)
    if algo.whiten and rows:
        for row, white in zip(rows, advantages.whitened([row.advantages for row in rows]), strict=True):
            row.advantages = white
    for row in rows:
        row.response.advantage = float(row.advantages.mean())

    if rollout.token_budget:
        updates = _split_by_budget(rows, rollout.token_budget, config.updates, derive_seed(config.seed, "budget", step))
        shortfall = rollout.token_budget * config.updates - sum(len(row.span) for rows in updates for row in rows)
        plan.metrics |= {"budget/tokens": rollout.token_budget, "budget/shortfall": shortfall}
    else:
        updates = [[row for row in rows if update_of[row.span.group] == n] for n in range(config.updates)]
    for update in updates:
        _weigh(update, config, rollout.token_budget)
    # Only now, so that the responses that are skipped still count in the denominators.
    plan.policy = [[row for row in update if affects_loss(row, algo)] for update in updates]

    # Update by update, so that these passes have the update's own micro-batches and round as it does.
    for number, update in enumerate(filter(None, plan.policy)):
        if number and not algo.mismatch.reuse_logprobs:  # the first update's own pass is the old policy's
            _add_old_logprobs(update, passes)
        if algo.kl.beta:
            _add_reference_logprobs(update, passes)
    return plan


def group_advantages(groups: list[Group], algo: Algo) -> list[tuple[Completion, float]]:
    """Each scored response with its advantage within its group; none where a critic gives the advantages."""
    function = parts.group_advantage(algo)
    pairs: list[tuple[Completion, float]] = []
    useful = sum(len(group.scored) for group in groups if not group.tied)
    alpha = sum(len(group.scored) for group in groups) / max(useful, 1) if algo.rescale else 1.0
    for group in groups:
        if function and group.scored:
            rewards = torch.tensor([response.reward for response in group.scored], dtype=torch.float64)
            pairs += zip(group.scored, (function(rewards) * alpha).tolist(), strict=True)
    return pairs


def affects_loss(row: Row, algo: Algo) -> bool:
    """A user's objective may have terms that an advantage of 0 does not switch off."""
    always = algo.entropy or (algo.kl.beta and algo.kl.placement == "loss") or isinstance(algo.objective, Plugin)
    return bool(always or row.nll_weight or row.advantages.any())


def _row(group: Group, response: Completion) -> Row:
    return Row(Span(group.id, group.prompt_ids, response.ids, response.start), response)


def _from_critic(rows: list[Row], algo: Algo, pretraining: bool, passes: Passes) -> list[CriticRow]:
    """Sets the rows' advantages, and returns the critic's own rows: all tokens of the finished responses."""
    settings, kl_in_reward = algo.gae, algo.kl.beta and algo.kl.placement == "reward" and not pretraining
    if kl_in_reward:
        _add_reference_logprobs(rows, passes)
        if not algo.mismatch.reuse_logprobs:
            _add_old_logprobs(rows, passes)
    rows = [row for row in rows if row.response.finished or not pretraining]
    whole_spans, critic_rows = [replace(row.span, start=0) for row in rows], []
    for row, whole, values in zip(rows, whole_spans, passes.values(whole_spans), strict=True):
        values, start, finished = values.double(), row.span.start, row.response.finished
        rewards = torch.zeros_like(values)
        rewards[-1] = row.response.reward or 0.0
        if kl_in_reward and row.reference_logprobs is not None:
            old = row.sampler_logprobs if row.old_logprobs is None else row.old_logprobs
            rewards -= algo.kl.beta * (old - row.reference_logprobs)
        lam = advantages.policy_lambda(len(whole), settings)
        row.advantages = advantages.gae(rewards[start:], values[start:], settings.gamma, lam, finished)
        if finished:
            critic_lam = 1.0 if pretraining else lam if settings.critic_lam is None else settings.critic_lam
            targets = advantages.gae(rewards, values, settings.gamma, critic_lam) + values
            critic_rows.append(CriticRow(whole, values, targets))
    return critic_rows


def _split_by_budget(rows: list[Row], budget: int, updates: int, seed: int) -> list[list[Row]]:
    shuffled = random.Random(seed).sample(rows, len(rows))

    def cut(row: Row, tokens: int) -> Row:
        tensors: dict[str, Any] = {name: v[:tokens] for name, v in vars(row).items() if isinstance(v, Tensor)}
        return replace(row, span=replace(row.span, ids=row.span.ids[:tokens]), **tensors)

    filled = fill_budgets([len(row.span) for row in shuffled], budget, updates)
    return [[cut(shuffled[index], tokens) for index, tokens in update] for update in filled]


def _weigh(rows: list[Row], config: Config, budget: int | None) -> None:
    lengths, groups = [len(row.span) for row in rows], [row.span.group for row in rows]
    weights = token_weights(config.algo.reduction, lengths, groups, config.rollout.max_new_tokens, budget)
    correct_tokens = sum(len(row.span) for row in rows if row.response.score.correct)
    for row, weight in zip(rows, weights, strict=True):
        row.weight = weight
        row.nll_weight = config.algo.nll / correct_tokens if row.response.score.correct else 0.0


def _add_old_logprobs(rows: list[Row], passes: Passes) -> None:
    rows = [row for row in rows if row.old_logprobs is None]
    for row, logprobs in zip(rows, passes.logprobs("policy", [row.span for row in rows]), strict=True):
        row.old_logprobs = logprobs


def _add_reference_logprobs(rows: list[Row], passes: Passes) -> None:
    rows = [row for row in rows if row.reference_logprobs is None]
    for row, logprobs in zip(rows, passes.logprobs("reference", [row.span for row in rows]), strict=True):
        row.reference_logprobs = logprobs
