"""Updates the policy."""

from dataclasses import dataclass
from statistics import fmean

import numpy as np
from torch import Tensor

from grpo_cli.algorithms.loss import LossInputs, PolicyLoss
from grpo_cli.algorithms.objectives import Tokens
from grpo_cli.errors import RunError
from grpo_cli.model.devices import to_device
from grpo_cli.records import GAP, Metrics
from grpo_cli.training.examples import Example, Updates
from grpo_cli.training.micro_batches import MicroBatcher, Tally
from grpo_cli.training.optimiser import Optimiser

GAP_LIMIT = 0.5  # between the sampler's log-probs and the trainer's. The noise of bfloat16 is about 0.03


@dataclass(frozen=True)
class Actor:
    """The learning side of the policy: its loss, its gradient and its optimiser."""

    batcher: MicroBatcher
    loss: PolicyLoss
    optimiser: Optimiser

    def update(self, updates: Updates, step: int) -> Metrics:
        """Takes one optimiser step for each of the updates that has any example."""
        tally, rate, model = Tally(), self.optimiser.rate_at(step), self.batcher.model
        taken, norms = [update for update in updates.policy if update], []
        # With the sampler's log-probs as the old ones, only the first update's pass runs on the policy that sampled.
        compared = taken[:1] if self.loss.mismatch.reuse_logprobs else taken
        if (probe := updates.probe) and not any(each.has_fresh_targets for update in compared for each in update):
            [logprobs] = self.batcher.logprobs("policy", [probe.sequence])
            _add_gap(tally, [probe], logprobs - probe.sampler_logprobs)
        for number, update in enumerate(taken):
            for places in self.batcher.own_batches([each.sequence for each in update]):
                self._backward([update[place] for place in places], tally, is_first=number == 0)
            norms.append(self.optimiser.apply(rate))
        if self.loss.kl.refreshes_after(step):
            model.load_weights("reference", model.weights("policy"))

        metrics = {"loss": None, "entropy": None, GAP: None} | tally.means(self.batcher.ranks)
        if metrics["loss"] is not None:
            metrics["loss"] /= len(taken)
        _check_gap(metrics.get(GAP))
        return metrics | {
            "grad_norm": fmean(norms) if norms else 0.0,
            "learning_rate": rate,
            "updates/taken": len(taken),
            "updates/skipped": len(updates.policy) - len(taken),
            "trained_tokens": sum(len(each.sequence) for update in taken for each in update),
        }

    def _backward(self, examples: list[Example], tally: Tally, is_first: bool) -> None:
        """Adds one micro-batch's gradient. Its graph ends with this call, or it would fragment the next one's heap."""
        model, joined, sequences = self.batcher.model, self.batcher.joined, [each.sequence for each in examples]
        logprobs, entropy = model.logprobs(sequences, self.loss.needs_entropy_gradient)
        lengths = [len(each.sequence) for each in examples]
        response = to_device(np.repeat(np.arange(len(lengths)), lengths), model.device)
        sampled = joined([each.sampler_logprobs for each in examples])
        fixed_old = [each.old_logprobs for each in examples if each.old_logprobs is not None]
        reference = [each.reference_logprobs for each in examples if each.reference_logprobs is not None]
        old = joined(fixed_old) if fixed_old else logprobs.detach()
        advantages = joined([each.advantages for each in examples])
        tokens = Tokens(
            logprobs,
            old,
            advantages,
            response,
            to_device(lengths, model.device),
            ids=model.target_ids(sequences) if "ids" in self.loss.objective.reads else None,
            entropy=entropy,
            reference_logprobs=joined(reference) if reference else None,
        )
        inputs = LossInputs(
            tokens,
            weights=to_device([each.weight for each in examples], model.device)[response],
            nll_weights=to_device([each.nll_weight for each in examples], model.device)[response],
            sampler_logprobs=sampled,
        )
        loss, figures = self.loss(inputs)
        loss.backward()

        tally.add("loss", loss, count=0)
        for name, values in figures.items():
            tally.add(name, values)
        if not self.loss.mismatch.reuse_logprobs:
            _add_gap(tally, examples, old - sampled)
        elif is_first:
            _add_gap(tally, examples, logprobs.detach() - sampled)


def _add_gap(tally: Tally, examples: list[Example], differences: Tensor) -> None:
    """Only fresh tokens count. A stale one's log-prob has moved since the policy has learnt, which is no fault."""
    fresh = [max(len(each.sequence) - each.stale_targets, 0) for each in examples]
    runs = [count for each, own in zip(examples, fresh, strict=True) for count in (len(each.sequence) - own, own)]
    is_fresh = np.repeat([False, True] * len(examples), runs)
    if sum(fresh):
        tally.add(GAP, differences.abs() * to_device(is_fresh, differences.device), sum(fresh))


def _check_gap(gap: float | None) -> None:
    if gap is not None and not gap <= GAP_LIMIT:
        raise RunError(
            f"The sampler's log-probs differ from the trainer's by {gap:.2f} a token, so its samples are not the "
            "policy's. Check that a server runs the same model, or use sampler=transformers."
        )
