"""Averages the figures of a step's updates over tokens and ranks."""

from collections import defaultdict

import torch
from torch import Tensor

from grpo_cli.records import Metrics
from grpo_cli.system.ranks import Ranks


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
