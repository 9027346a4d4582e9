"""The critic: gives each token an advantage from its estimates of the return, and learns to make better ones."""

from dataclasses import dataclass, replace
from statistics import fmean

import torch
from torch import Tensor

from grpo_cli.algorithms.gae import Gae, explained_variance, token_rewards, value_loss
from grpo_cli.algorithms.kl import Kl
from grpo_cli.records import Metrics, TokenSequence, token_array
from grpo_cli.training.examples import EpisodeKey, Example, ValueExample
from grpo_cli.training.micro_batches import MicroBatcher, Tally
from grpo_cli.training.optimiser import Optimiser

VALUE_STEP = 0.03  # how far one update of the value head should be able to move a value


@torch.no_grad()
def value_head_rate(batcher: MicroBatcher) -> float:
    """A rate at which the value head, whose weights start at 0, can follow the rewards within a few dozen updates.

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
    trusted_at: float | None  # the explained variance from which it may judge unfinished episodes

    def is_pretraining(self, step: int) -> bool:
        return step <= self.pretrain_steps

    def assess(self, examples: list[Example], kl: Kl | None, step: int) -> tuple[list[Example], list[ValueExample]]:
        """The examples that it can judge, with their advantages, and its own examples: the finished episodes, whole.

        With `kl`, its penalty is taken from the rewards, for which the examples must have their fixed log-probs.
        """
        finished = [each for each in examples if each.episode.finished]
        self._start_at_mean_reward(finished)
        wholes = [replace(each.sequence, targets=each.episode.sampled_places) for each in finished]
        advantages, own = {}, []
        for example, whole, values in zip(finished, wholes, self.batcher.values(wholes), strict=True):
            values, penalties = values.double(), None
            if kl and example.old_logprobs is not None and example.reference_logprobs is not None:
                penalties = kl.reward_penalties(example.old_logprobs, example.reference_logprobs)
            rewards = token_rewards(example.episode.reward or 0.0, values, penalties)
            advantages[example.key] = self.gae.advantages(rewards, values)
            targets = self.gae.value_targets(rewards, values, self.is_pretraining(step))
            own.append(ValueExample(whole, values, targets, self.gae.returns(rewards)))
        if (paused := [each for each in examples if not each.episode.finished]) and self.judges_windows(own, step):
            advantages |= self._window_advantages(paused)
        # GAE runs from the end, so the advantages of the targets owe nothing to the tokens before them.
        judged = (each for each in examples if each.key in advantages)
        return [replace(each, advantages=advantages[each.key][-len(each.sequence) :]) for each in judged], own

    def judges_windows(self, finished: list[ValueExample], step: int) -> bool:
        """Whether unfinished episodes train in this step: only if it has predicted those that have just finished.

        Their advantages come from the critic alone, and whitening scales even pure noise up to full size.
        """
        if self.is_pretraining(step):
            return False
        return self.trusted_at is None or (_explained(finished) or 0.0) >= self.trusted_at

    def _window_advantages(self, paused: list[Example]) -> dict[EpisodeKey, Tensor]:
        """One more target, whose token does not matter, gives the value after a window's edge."""
        sequences = [
            replace(each.sequence, ids=token_array(ids, [0]), targets=(*each.episode.sampled_places, len(ids)))
            for each in paused
            for ids in [each.episode.ids]
        ]
        return {
            each.key: self.gae.advantages(torch.zeros(len(values) - 1), values[:-1].double(), float(values[-1]))
            for each, values in zip(paused, self.batcher.values(sequences), strict=True)
        }

    @torch.no_grad()
    def _start_at_mean_reward(self, finished: list[Example]) -> None:
        """Makes an untrained head predict the mean reward.

        From values of 0, GAE credits only a response's last tokens, and whitening then pushes all its others down.
        """
        head = self.batcher.model.value_head
        assert head is not None
        if finished and not (head.weight.any() or head.bias.any()):
            head.bias.fill_(fmean(each.episode.reward or 0.0 for each in finished))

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
        figures = {"critic/grad_norm": fmean(norms), "critic/explained_variance": _explained(examples)}
        return tally.means(self.batcher.ranks) | figures

    def _backward(self, examples: list[ValueExample], tally: Tally, clip: float | None, update_tokens: int) -> None:
        old_values = self.batcher.joined([each.old_values for each in examples])
        targets = self.batcher.joined([each.value_targets for each in examples])
        losses = value_loss(self.batcher.model.values([each.sequence for each in examples]), old_values, targets, clip)
        (losses.sum() / update_tokens).backward()
        tally.add("critic/loss", losses)


def _explained(examples: list[ValueExample]) -> float | None:
    """The share of the returns' variance that the critic explained before it trained on them."""
    if not examples:
        return None
    values, returns = torch.cat([each.old_values for each in examples]), torch.cat([each.returns for each in examples])
    return explained_variance(values, returns)
