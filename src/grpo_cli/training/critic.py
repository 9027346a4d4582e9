"""The critic: gives each token an advantage from its estimates of the return, and learns to make better ones."""

from dataclasses import dataclass, replace
from statistics import fmean

import torch

from grpo_cli.algorithms.gae import Gae, explained_variance, token_rewards, value_loss
from grpo_cli.algorithms.kl import Kl
from grpo_cli.records import Metrics, TokenSequence
from grpo_cli.training.examples import Example, ValueExample
from grpo_cli.training.micro_batches import MicroBatcher, Tally
from grpo_cli.training.optimiser import Optimiser

VALUE_STEP = 0.03  # how far one update of the value head should be able to move a value


@torch.no_grad()
def value_head_rate(batcher: MicroBatcher) -> float:
    """A rate at which the value head, which starts at 0, reaches the mean reward within a few dozen updates.

    Adam moves each weight by about its rate, and so a value by the rate times the L1 norm of the hidden state. That
    norm differs a hundredfold between models, so it is measured. It is rounded, so that any machine finds the same.
    """
    with batcher.model.acting_as("critic"):
        states = batcher.model.forward.states([TokenSequence.of(0, [100], range(101, 133))])
    norm = batcher.ranks.gather(float(states.float().abs().sum(-1).median()))[0]
    return float(f"{VALUE_STEP / norm:.0e}")


@dataclass(frozen=True)
class Critic:
    """A second adapter with a value head, which predicts an episode's return from the tokens so far."""

    batcher: MicroBatcher
    gae: Gae
    optimiser: Optimiser
    clip: float | None
    pretrain_steps: int

    def is_pretraining(self, step: int) -> bool:
        return step <= self.pretrain_steps

    def assess(self, examples: list[Example], kl: Kl | None, step: int) -> tuple[list[Example], list[ValueExample]]:
        """The examples with their advantages, and the critic's own examples: the finished episodes, whole.

        With `kl`, its penalty is taken from the rewards, for which the examples must have their fixed log-probs.
        """
        pretraining = self.is_pretraining(step)
        examples = [each for each in examples if each.episode.finished or not pretraining]
        wholes = [_with_all_sampled_tokens(each) for each in examples]
        assessed, own = [], []
        for example, whole, values in zip(examples, wholes, self.batcher.values(wholes), strict=True):
            values, episode, penalties = values.double(), example.episode, None
            if kl and example.old_logprobs is not None and example.reference_logprobs is not None:
                penalties = kl.reward_penalties(example.old_logprobs, example.reference_logprobs)
            rewards = token_rewards(episode.reward or 0.0, values, penalties)
            # GAE runs from the end, so the advantages of the fresh tokens owe nothing to those before them.
            advantages = self.gae.advantages(rewards, values, episode.finished)[-len(example.sequence) :]
            assessed.append(replace(example, advantages=advantages))
            if episode.finished:
                targets = self.gae.value_targets(rewards, values, pretraining)
                own.append(ValueExample(whole, values, targets, self.gae.returns(rewards)))
        return assessed, own

    def update(self, updates: list[list[ValueExample]], step: int) -> Metrics:
        """Takes one optimiser step for each of the updates that has any example."""
        if not (taken := [update for update in updates if update]):
            return {}
        tally, norms, clip = Tally(), [], None if self.is_pretraining(step) else self.clip
        for update in taken:
            tokens = sum(len(each.sequence) for each in update)
            with self.batcher.model.acting_as("critic"):
                for places in self.batcher.own_batches([each.sequence for each in update]):
                    self._backward([update[place] for place in places], tally, clip, tokens)
            norms.append(self.optimiser.apply(self.optimiser.rate_at(step)))
        examples = [each for update in taken for each in update]
        values, returns = (
            torch.cat([each.old_values for each in examples]),
            torch.cat([each.returns for each in examples]),
        )
        figures = {"critic/grad_norm": fmean(norms), "critic/explained_variance": explained_variance(values, returns)}
        return tally.means(self.batcher.ranks) | figures

    def _backward(self, examples: list[ValueExample], tally: Tally, clip: float | None, update_tokens: int) -> None:
        old_values = self.batcher.joined([each.old_values for each in examples])
        targets = self.batcher.joined([each.value_targets for each in examples])
        losses = value_loss(self.batcher.model.values([each.sequence for each in examples]), old_values, targets, clip)
        (losses.sum() / update_tokens).backward()
        tally.add("critic/loss", losses)


def _with_all_sampled_tokens(example: Example) -> TokenSequence:
    """The example's sequence, with the windows of earlier steps as targets too."""
    return replace(example.sequence, targets=example.episode.sampled_places())
