"""One step's learning: turns a scored batch into updates, stage by stage, and takes them."""

import random
from dataclasses import dataclass, replace
from typing import TypeVar

import torch

from grpo_cli.algorithms import reductions
from grpo_cli.algorithms.advantages import standardise
from grpo_cli.algorithms.loss import Overlong, PolicyLoss
from grpo_cli.model.devices import UpdateMemory
from grpo_cli.records import Batch, Metrics
from grpo_cli.seeds import derive_seed
from grpo_cli.training.actor import Actor
from grpo_cli.training.credit import GroupBaseline, Teacher
from grpo_cli.training.critic import Critic
from grpo_cli.training.examples import Example, Updates, ValueExample
from grpo_cli.training.micro_batches import MicroBatcher
from grpo_cli.training.optimiser import Optimiser
from grpo_cli.training.settings import AlgoSettings

AnyExample = TypeVar("AnyExample", Example, ValueExample)


@dataclass(frozen=True)
class Trainer:
    algo: AlgoSettings
    actor: Actor
    baseline: GroupBaseline | Critic | Teacher  # where the advantages come from
    updates_per_step: int
    max_new_tokens: int
    seed: int
    window: int = 0  # the tokens that an episode grows by in a step, under T-PPO
    passes: int = 1  # through the updates

    @property
    def optimisers(self) -> list[Optimiser]:
        return [part.optimiser for part in (self.actor, self.baseline) if isinstance(part, Actor | Critic)]

    def prepare(self, batch: Batch, step: int, backlog: int = 0) -> Updates:
        """Fixes every token's advantage, weight and old log-prob. All ranks do so alike, for the whole batch.

        `backlog` is what the step before has left untrained of each unfinished episode, in tokens.
        """
        algo, loss, budget = self.algo, self.actor.loss, batch.token_budget
        examples, for_critic, metrics = self._with_advantages(batch, step, backlog)
        if self.window and isinstance(self.baseline, Critic):
            backlog = 0 if self.baseline.judges_windows(for_critic, step) else backlog + self.window
            metrics |= {"critic/judged_windows": float(not backlog)}
        critic_updates = split_by_group(for_critic, batch, self.updates_per_step) * self.passes
        probe = fresh_example(batch)
        if step <= algo.pretrain_steps:
            return Updates([], critic_updates, probe, {}, metrics, backlog)
        if algo.whiten:
            examples = whitened(examples, over_tokens=not algo.compares_responses)

        if budget:
            updates = split_by_budget(examples, budget, self.updates_per_step, derive_seed(self.seed, "budget", step))
            tokens = sum(len(each.sequence) for update in updates for each in update)
            metrics |= {"budget/tokens": budget, "budget/shortfall": budget * len(updates) - tokens}
        else:
            updates = split_by_group(examples, batch, self.updates_per_step)
        updates = [weighed(update, algo.reduction, algo.nll, self.max_new_tokens, budget) for update in updates]
        updates = [affecting_loss(update, loss) for update in updates]
        # Update by update, so that these passes have the update's own micro-batches, and round as it does.
        first = next(filter(None, updates), None) if self.passes == 1 else None
        updates = [with_fixed_logprobs(update, loss, self.actor.batcher, update is first) for update in updates]
        advantages = {each.key: float(each.advantages.mean()) for each in examples}
        return Updates(updates * self.passes, critic_updates, probe, advantages, metrics, backlog)

    def _with_advantages(
        self, batch: Batch, step: int, backlog: int
    ) -> tuple[list[Example], list[ValueExample], Metrics]:
        """The episodes that enter the policy's loss, those that enter a critic's, and a teacher's figures."""
        examples = unmasked_examples(batch, self.algo.overlong, backlog)
        if isinstance(self.baseline, Teacher):  # which needs no reward
            examples, metrics = self.baseline.assess(examples)
            return examples, [], metrics
        examples = [each for each in examples if self.algo.overlong.is_trainable(each.episode)]
        if isinstance(self.baseline, GroupBaseline):
            return self.baseline.assess(examples, batch), [], {}
        if not self.algo.kl.is_in_reward or self.baseline.is_pretraining(step):
            return *self.baseline.assess(examples, None, step), {}
        examples = with_fixed_logprobs(examples, self.actor.loss, self.actor.batcher, is_first=False)
        return *self.baseline.assess(examples, self.algo.kl, step), {}

    def update(self, updates: Updates, step: int) -> Metrics:
        """Takes the policy's updates, and then the critic's."""
        memory = UpdateMemory(self.actor.batcher.ranks.device)
        metrics = self.actor.update(updates, step)
        if isinstance(self.baseline, Critic):
            metrics |= self.baseline.update(updates.critic, step)
        return metrics | updates.metrics | memory.peak()


def unmasked_examples(batch: Batch, overlong: Overlong, backlog: int) -> list[Example]:
    """An example for each episode of the kept groups that is not masked, and whose environment has held."""
    return [
        Example.of(group, place, batch.version, backlog)
        for group in batch.kept
        for place, episode in enumerate(group.episodes)
        if episode.fresh_turns and not (overlong.masks(episode) or episode.has_failed)
    ]


def fresh_example(batch: Batch) -> Example | None:
    """Any example with tokens that the present policy sampled, whether or not it enters the loss."""
    groups = [*batch.sampled, *filter(None, [batch.probe])]
    examples = (
        Example.of(group, place, batch.version)
        for group in groups
        for place, episode in enumerate(group.episodes)
        if episode.fresh_turns
    )
    return next((each for each in examples if each.has_fresh_targets), None)


def whitened(examples: list[Example], over_tokens: bool) -> list[Example]:
    """Standardises the advantages over the batch: over its tokens, or over its episodes if each has only one.

    Over tokens, long wrong answers would lower the mean, and so give every tied group a positive advantage.
    """
    if not examples:
        return []
    own = [each.advantages if over_tokens else each.advantages[:1] for each in examples]
    parts = standardise(torch.cat(own)).split([len(each) for each in own])
    return [
        replace(each, advantages=part.expand(len(each.sequence))) for each, part in zip(examples, parts, strict=True)
    ]


def split_by_group(examples: list[AnyExample], batch: Batch, updates: int) -> list[list[AnyExample]]:
    """Gives each update an equal share of the kept groups, in order."""
    update_of = {group.id: place * updates // len(batch.kept) for place, group in enumerate(batch.kept)}
    return [[each for each in examples if update_of[each.sequence.group] == number] for number in range(updates)]


def split_by_budget(examples: list[Example], budget: int, updates: int, seed: int) -> list[list[Example]]:
    """Gives each update exactly `budget` tokens of the shuffled examples, while they last."""
    shuffled = random.Random(seed).sample(examples, len(examples))
    filled = reductions.fill_budgets([len(each.sequence) for each in shuffled], budget, updates)
    return [[shuffled[index].cut_to(tokens) for index, tokens in update] for update in filled]


def weighed(
    update: list[Example], reduction: reductions.Reduction, nll: float, max_new_tokens: int, budget: int | None
) -> list[Example]:
    """Gives the tokens of one whole update their weights in the loss."""
    lengths, groups = [len(each.sequence) for each in update], [each.sequence.group for each in update]
    weights = reductions.token_weights(reduction, lengths, groups, max_new_tokens, budget)
    nll_weights = reductions.nll_weights(nll, lengths, [bool(each.episode.score.correct) for each in update])
    return [
        replace(each, weight=weight, nll_weight=nll_weight)
        for each, weight, nll_weight in zip(update, weights, nll_weights, strict=True)
    ]


def affecting_loss(update: list[Example], loss: PolicyLoss) -> list[Example]:
    """Leaves out the examples that have no gradient. They were weighed first, so they still count in denominators."""
    if not loss.vanishes_without_advantage:
        return update
    return [each for each in update if each.nll_weight or each.advantages.any()]


def with_fixed_logprobs(
    examples: list[Example], loss: PolicyLoss, batcher: MicroBatcher, is_first: bool
) -> list[Example]:
    """Adds the log-probs that stay fixed during a step: the old policy's, and the reference's if the loss reads them.

    The old ones are the sampler's where those are reused. Otherwise they take a pass, except for the examples of the
    step's first update, if it is taken once: its own pass runs on the old policy.
    """
    if not examples:
        return []
    sequences = [each.sequence for each in examples]
    if loss.mismatch.reuse_logprobs:
        examples = [replace(each, old_logprobs=each.sampler_logprobs) for each in examples]
    elif not is_first and examples[0].old_logprobs is None:
        old = batcher.logprobs("policy", sequences)
        examples = [replace(each, old_logprobs=logprobs) for each, logprobs in zip(examples, old, strict=True)]
    if loss.needs_reference and examples[0].reference_logprobs is None:
        reference = batcher.logprobs("reference", sequences)
        examples = [replace(each, reference_logprobs=own) for each, own in zip(examples, reference, strict=True)]
    return examples
