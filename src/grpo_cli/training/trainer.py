"""One step's learning: turns a scored batch into updates, and takes them."""

from dataclasses import dataclass

from grpo_cli.config.schema import AlgoSettings
from grpo_cli.model.memory import UpdateMemory, release_host_memory
from grpo_cli.records import Batch, Metrics
from grpo_cli.seeds import derive_seed
from grpo_cli.training import stages
from grpo_cli.training.actor import Actor
from grpo_cli.training.critic import Critic
from grpo_cli.training.examples import Example, Updates, ValueExample
from grpo_cli.training.group_baseline import GroupBaseline
from grpo_cli.training.optimiser import Optimiser
from grpo_cli.training.teacher import Teacher


@dataclass(frozen=True)
class Trainer:
    algo: AlgoSettings
    actor: Actor
    baseline: GroupBaseline | Critic | Teacher  # where the advantages come from
    updates_per_step: int
    max_new_tokens: int
    seed: int

    @property
    def optimisers(self) -> list[Optimiser]:
        return [part.optimiser for part in (self.actor, self.baseline) if isinstance(part, Actor | Critic)]

    def prepare(self, batch: Batch, step: int) -> Updates:
        """Fixes every token's advantage, weight and old log-prob. All ranks do so alike, for the whole batch."""
        algo, loss, budget = self.algo, self.actor.loss, batch.token_budget
        examples, for_critic, metrics = self._with_advantages(batch, step)
        critic_updates = stages.split_by_group(for_critic, batch, self.updates_per_step)
        probe = stages.fresh_example(batch)
        if step <= algo.pretrain_steps:
            return Updates([], critic_updates, probe, {}, {})
        if algo.whiten:
            examples = stages.whitened(examples)

        if budget:
            updates = stages.split_by_budget(
                examples, budget, self.updates_per_step, derive_seed(self.seed, "budget", step)
            )
            tokens = sum(len(each.sequence) for update in updates for each in update)
            metrics |= {"budget/tokens": budget, "budget/shortfall": budget * len(updates) - tokens}
        else:
            updates = stages.split_by_group(examples, batch, self.updates_per_step)
        updates = [stages.weighed(update, algo.reduction, algo.nll, self.max_new_tokens, budget) for update in updates]
        updates = [stages.affecting_loss(update, loss) for update in updates]
        # Update by update, so that these passes have the update's own micro-batches, and round as it does.
        first = next(filter(None, updates), None)
        updates = [stages.with_fixed_logprobs(update, loss, self.actor.batcher, update is first) for update in updates]
        advantages = {each.key: float(each.advantages.mean()) for each in examples}
        return Updates(updates, critic_updates, probe, advantages, metrics)

    def _with_advantages(self, batch: Batch, step: int) -> tuple[list[Example], list[ValueExample], Metrics]:
        """The episodes that enter the policy's loss, those that enter a critic's, and a teacher's figures."""
        examples = stages.unmasked_examples(batch, self.algo.overlong)
        if isinstance(self.baseline, Teacher):  # which needs no reward
            examples, metrics = self.baseline.assess(examples)
            return examples, [], metrics
        examples = [each for each in examples if self.algo.overlong.is_trainable(each.episode)]
        if isinstance(self.baseline, GroupBaseline):
            return self.baseline.assess(examples, batch), [], {}
        if not self.algo.kl.is_in_reward or self.baseline.is_pretraining(step):
            return *self.baseline.assess(examples, None, step), {}
        examples = stages.with_fixed_logprobs(examples, self.actor.loss, self.actor.batcher, is_first=False)
        return *self.baseline.assess(examples, self.algo.kl, step), {}

    def update(self, updates: Updates, step: int) -> Metrics:
        """Takes the policy's updates, and then the critic's."""
        release_host_memory()
        memory = UpdateMemory(self.actor.batcher.ranks.device)
        metrics = self.actor.update(updates, step)
        if isinstance(self.baseline, Critic):
            metrics |= self.baseline.update(updates.critic, step)
        return metrics | updates.metrics | memory.peak()
