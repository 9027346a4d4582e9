"""Runs sequences that every rank holds through the model, with each rank taking its own micro-batches."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from grpo_cli.model.devices import to_device
from grpo_cli.model.model import Model, Role
from grpo_cli.model.packing import micro_batches, padded_batches
from grpo_cli.records import Metrics, TokenSequence
from grpo_cli.system import signals
from grpo_cli.system.ranks import Ranks


@dataclass(frozen=True)
class MicroBatcher:
    model: Model
    ranks: Ranks
    micro_batch_tokens: int
    plain_tokens: int = 1  # the limit on the plain path, whose tokens take more memory

    def own_batches(self, sequences: list[TokenSequence]) -> Iterator[list[int]]:
        """This rank's micro-batches, as places in `sequences`. Run each before asking for the next."""
        if self.model.layout:
            batches = micro_batches(sequences, self.micro_batch_tokens, self.ranks.size)
        else:
            even_share = sum(len(each.prompt_ids) + len(each.ids) for each in sequences) // self.ranks.size
            batches = padded_batches(sequences, min(self.plain_tokens, even_share))
        for batch in batches[self.ranks.rank :: self.ranks.size]:
            signals.raise_if_signalled()
            if batch:
                yield batch
            elif self.model.sharded:  # the other ranks need this one's shards, in both directions
                nothing = self.model.logprobs([TokenSequence.of(0, [0], [0])])[0].sum() * 0
                if nothing.requires_grad:
                    nothing.backward()

    def joined(self, tensors: list[Tensor]) -> Tensor:
        """The tensors of a micro-batch's sequences end to end, on the device."""
        return to_device(torch.cat(tensors).float(), self.model.device)

    def logprobs(self, role: Role, sequences: list[TokenSequence]) -> list[Tensor]:
        """A role's log-probs at each sequence's targets, without a gradient."""
        return self._for_each(role, sequences, self.model.fixed_logprobs)

    def values(self, sequences: list[TokenSequence]) -> list[Tensor]:
        """The critic's values at each sequence's targets, without a gradient."""
        return self._for_each("critic", sequences, self.model.values)

    @torch.no_grad()
    def _for_each(
        self, role: Role, sequences: list[TokenSequence], function: Callable[[list[TokenSequence]], Tensor]
    ) -> list[Tensor]:
        """A CPU tensor for each sequence, on every rank."""
        if not sequences:
            return []
        places, results = [], [torch.empty(0, device=self.model.device)]
        with self.model.acting_as(role):
            for batch in self.own_batches(sequences):
                places += batch
                results.append(function([sequences[index] for index in batch]))
        parts = torch.cat(results).cpu().split([len(sequences[index]) for index in places])  # one wait for the device
        # As arrays, since a tensor's view would be pickled with its whole storage.
        share = {index: part.numpy() for index, part in zip(places, parts, strict=True)}
        return [torch.from_numpy(part) for part in self.ranks.merge(share)]


class Tally:
    """Sums stay on the device until the step ends, so that no micro-batch waits for it."""

    def __init__(self) -> None:
        self.sums: dict[str, list[Tensor]] = defaultdict(list)
        self.counts: dict[str, float] = defaultdict(float)

    def add(self, name: str, values: Tensor, count: float | None = None) -> None:
        """Adds values that are one for each token, unless `count` says otherwise. A count of 0 gives their sum."""
        self.sums[name].append(values.detach().sum().float())
        self.counts[name] += values.numel() if count is None else count

    def means(self, ranks: Ranks) -> Metrics:
        own = {name: (float(torch.stack(sums).sum()), self.counts[name]) for name, sums in self.sums.items()}
        totals: dict[str, list[tuple[float, float]]] = defaultdict(list)
        for share in ranks.gather(own):
            for name, pair in share.items():
                totals[name].append(pair)
        return {name: sum(s for s, _ in pairs) / (sum(n for _, n in pairs) or 1) for name, pairs in totals.items()}
