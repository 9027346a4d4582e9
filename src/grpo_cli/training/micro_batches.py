"""Runs a batch that every rank holds through the model: each rank its own micro-batches."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from grpo_cli.model.forward.packing import micro_batches, padded_batches
from grpo_cli.model.policy import Policy, Role
from grpo_cli.records import Span
from grpo_cli.system import signals
from grpo_cli.system.ranks import Ranks


@dataclass(frozen=True)
class Passes:
    policy: Policy
    ranks: Ranks
    micro_batch_tokens: int
    plain_tokens: int = 1  # for the plain path, whose tokens take more memory

    def own_batches(self, spans: Sequence[Span]) -> Iterator[list[int]]:
        """Indices into `spans`. Use each batch before asking for the next."""
        if self.policy.layout:
            batches = micro_batches(spans, self.micro_batch_tokens, self.ranks.size)
        else:
            even_share = sum(len(span.prompt_ids) + len(span.ids) for span in spans) // self.ranks.size
            batches = padded_batches(spans, min(self.plain_tokens, even_share))
        for batch in batches[self.ranks.rank :: self.ranks.size]:
            signals.raise_if_signalled()
            if batch:
                yield batch
            elif self.policy.sharded:  # the other ranks need this one's shards, in both directions
                nothing = self.policy.logprobs([Span(0, [0], [0])])[0].sum() * 0
                if nothing.requires_grad:
                    nothing.backward()

    def logprobs(self, role: Role, spans: Sequence[Span]) -> list[Tensor]:
        return self._per_span(role, spans, self.policy.fixed_logprobs)

    def values(self, spans: Sequence[Span]) -> list[Tensor]:
        return self._per_span("critic", spans, self.policy.values)

    @torch.no_grad()
    def _per_span(self, role: Role, spans: Sequence[Span], function: Callable[[list[Span]], Tensor]) -> list[Tensor]:
        """A CPU tensor for each span, on every rank."""
        if not spans:
            return []
        share = {}
        with self.policy.acting_as(role):
            for batch in self.own_batches(spans):
                result = function([spans[index] for index in batch]).cpu()
                for index, part in zip(batch, result.split([len(spans[index]) for index in batch]), strict=True):
                    share[index] = part.numpy()  # a tensor's view would be pickled with its whole storage
        return [torch.from_numpy(part) for part in self.ranks.merge(share)]
