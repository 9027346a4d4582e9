"""The optimiser updates of the policy and the critic."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from statistics import fmean
from typing import TypeVar

import torch
from torch import Tensor

from grpo_cli.algorithms import parts
from grpo_cli.algorithms.losses import TrainBatch, policy_loss, value_loss
from grpo_cli.algorithms.objectives import Tokens
from grpo_cli.config.schema import Config
from grpo_cli.errors import RunError
from grpo_cli.model.memory import UpdateMemory, release_host_memory, to_device
from grpo_cli.model.policy import Role
from grpo_cli.records import Metrics
from grpo_cli.reporting.metrics import GAP, GAP_LIMIT
from grpo_cli.training.estimate import CriticRow, Plan, Row
from grpo_cli.training.micro_batches import Passes

AnyRow = TypeVar("AnyRow", Row, CriticRow)


class _Tally:
    """Means over tokens and ranks. Sums stay on the device until the step ends, so nothing waits for it."""

    def __init__(self) -> None:
        self.sums: dict[str, list[Tensor]] = defaultdict(list)
        self.counts: dict[str, float] = defaultdict(float)

    def add(self, name: str, values: Tensor, count: float | None = None) -> None:
        self.sums[name].append(values.detach().sum().float())
        self.counts[name] += values.numel() if count is None else count

    def means(self, passes: Passes) -> Metrics:
        own = {name: (float(torch.stack(sums).sum()), self.counts[name]) for name, sums in self.sums.items()}
        totals: dict[str, list[tuple[float, float]]] = defaultdict(list)
        for share in passes.ranks.gather(own):
            for name, pair in share.items():
                totals[name].append(pair)
        return {name: sum(s for s, _ in pairs) / (sum(n for _, n in pairs) or 1) for name, pairs in totals.items()}


class Learner:
    def __init__(self, config: Config, passes: Passes) -> None:
        self.config, self.algo, self.passes, self.policy = config, config.algo, passes, passes.policy
        self.objective = parts.objective(config.algo)
        roles: list[Role] = ["policy", "critic"] if config.algo.has_critic else ["policy"]
        self.optimizers = {
            role: torch.optim.AdamW(
                self.policy.weights(role).values(), weight_decay=config.train.weight_decay, fused=True
            )
            for role in roles
        }

    def learn(self, plan: Plan, step: int) -> Metrics:
        release_host_memory()
        train, algo, tally = self.config.train, self.algo, _Tally()
        memory, rate = UpdateMemory(self.passes.ranks.device), self._warmed_up(train.lr, step - algo.pretrain_steps)
        updates, norms = [rows for rows in plan.policy if rows], []
        for number, update in enumerate(updates):
            for rows in self._micro_batches(update):
                self._backward_policy(rows, tally, is_first=number == 0)
            norms.append(self._apply("policy", rate, train.max_grad_norm))
        if not updates:
            [logprobs] = self.passes.logprobs("policy", [plan.probe.span])
            tally.add(GAP, (logprobs - plan.probe.sampler_logprobs).abs())
        critic_norms = [self._update_critic(update, step, tally) for update in plan.critic if update]
        refresh = algo.kl.refresh_every if algo.kl.beta else 0
        if refresh and step % refresh == 0:
            self.policy.load_weights("reference", self.policy.weights("policy"))

        metrics = {"loss": None, "entropy": None} | tally.means(self.passes) | plan.metrics | memory.peak()
        if metrics["loss"] is not None:
            metrics["loss"] /= len(updates)
        if critic_norms:
            metrics["critic/grad_norm"] = fmean(critic_norms)
        _check_gap(metrics.get(GAP))
        return metrics | {
            "grad_norm": fmean(norms) if norms else 0.0,
            "learning_rate": rate,
            "updates/taken": len(updates),
            "updates/skipped": len(plan.policy) - len(updates),
            "trained_tokens": sum(len(row.span) for rows in updates for row in rows),
        }

    def _update_critic(self, update: list[CriticRow], step: int, tally: _Tally) -> float:
        critic, tokens = self.algo.critic, sum(len(row.span) for row in update)
        clip = critic.clip if step > self.algo.pretrain_steps else None
        with self.policy.acting_as("critic"):
            for rows in self._micro_batches(update):
                self._backward_critic(rows, tally, clip, tokens)
        return self._apply("critic", self._warmed_up(critic.lr or self.config.train.lr, step), critic.max_grad_norm)

    def _warmed_up(self, rate: float, step: int) -> float:
        """A function of the step alone, so that a run can be resumed or extended."""
        return rate * min(max(step, 0) / max(self.config.train.warmup_steps, 1), 1.0)

    def _join_if_present(self, tensors: Iterable[Tensor | None]) -> Tensor | None:
        present = [tensor for tensor in tensors if tensor is not None]
        return self._join(present) if present else None

    def _join(self, tensors: Iterable[Tensor]) -> Tensor:
        return to_device(torch.cat(list(tensors)).float(), self.policy.device)

    def _micro_batches(self, update: list[AnyRow]) -> Iterator[list[AnyRow]]:
        """Give each to a function call of its own. A graph that outlives its pass fragments the next one's heap."""
        for batch in self.passes.own_batches([row.span for row in update]):
            yield [update[index] for index in batch]

    def _backward_policy(self, rows: list[Row], tally: _Tally, is_first: bool) -> None:
        device = self.policy.device
        logprobs, entropy = self.policy.logprobs([row.span for row in rows], bool(self.algo.entropy))
        lengths = torch.tensor([len(row.span) for row in rows])
        response = to_device(torch.repeat_interleave(lengths), device)
        sampled = self._join(row.sampler_logprobs for row in rows)
        old = self._join_if_present(row.old_logprobs for row in rows)
        if old is None and is_first:
            old = logprobs.detach()
        if old is not None:
            tally.add(GAP, (old - sampled).abs())
        if old is None or self.algo.mismatch.reuse_logprobs:
            old = sampled
        advantages = self._join(row.advantages for row in rows)
        train_batch = TrainBatch(
            Tokens(logprobs, old, advantages, response, to_device(lengths, device)),
            weights=to_device([row.weight for row in rows], device)[response],
            nll_weights=to_device([row.nll_weight for row in rows], device)[response],
            sampler_logprobs=sampled,
            reference_logprobs=self._join_if_present(row.reference_logprobs for row in rows),
            entropy=entropy,
        )
        loss, figures = policy_loss(train_batch, self.objective, self.algo)
        loss.backward()
        tally.add("loss", loss, count=0)
        for name, values in figures.items():
            tally.add(name, values)

    def _backward_critic(self, rows: list[CriticRow], tally: _Tally, clip: float | None, update_tokens: int) -> None:
        old, targets = self._join(row.old_values for row in rows), self._join(row.targets for row in rows)
        losses = value_loss(self.policy.values([row.span for row in rows]), old, targets, clip)
        (losses.sum() / update_tokens).backward()
        tally.add("critic/loss", losses)

    def _apply(self, role: Role, rate: float, max_norm: float) -> float:
        """One optimiser step on the gradient of all ranks. Returns its norm before clipping."""
        optimizer = self.optimizers[role]
        [group] = optimizer.param_groups
        self.passes.ranks.sum_gradients(group["params"])
        norm = torch.nn.utils.clip_grad_norm_(group["params"], max_norm)
        if not norm.isfinite():
            raise RunError(
                f"The {role}'s gradient is not finite, so it was not applied. "
                "Check the rewards' scale and any objective of your own, or start a run with a lower train.lr."
            )
        group["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
        return float(norm)


def _check_gap(gap: float | None) -> None:
    if gap is not None and not gap <= GAP_LIMIT:
        raise RunError(
            f"The sampler's log-probs differ from the trainer's by {gap:.2f} a token, so its samples are not the "
            "policy's. Check that a server runs the same model, turn sampler.server.overlap off, "
            "or use sampler=transformers."
        )
