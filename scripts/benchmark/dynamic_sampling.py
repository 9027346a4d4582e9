"""Counts the rounds and tokens of dynamic sampling, with adaptive and with fixed-size rounds.

The collector is the real one. Its groups are simulated, so that the share of useful ones is known.
"""

import random
from statistics import fmean
from typing import Any

from grpo_cli.config.compose import compose
from grpo_cli.records import Completion, Group, Problem, Score
from grpo_cli.reporting.metrics import sampled_tokens
from grpo_cli.rollout.rules import Collector
from grpo_cli.tasks.data.splits import Stream

STEPS, RESPONSE_TOKENS = 200, 100


class SimulatedGenerator:
    def __init__(self, useful_share: float) -> None:
        self.useful_share = useful_share

    def groups(self, orders: list[Any], *_: Any) -> list[Group]:
        groups = []
        for order in orders:
            useful = random.Random(order.seed).random() < self.useful_share
            scores = [Score(float(right), right) for right in [useful] + [False] * (order.n - 1)]
            responses = [Completion([0] * RESPONSE_TOKENS, [], "stop", 0, score=score) for score in scores]
            groups.append(Group(order.group, order.problem, [], responses))
        return groups


def count(useful_share: float, adaptive: bool) -> str:
    config = compose(["algo=dapo", "algo.rounds.max=100", f"algo.rounds.adaptive={adaptive}"])
    collector = Collector(config, Stream([Problem("", "", {}, "", 1)], 0), SimulatedGenerator(useful_share))
    rollouts = [collector.collect(step) for step in range(1, STEPS + 1)]
    tokens = sum(map(sampled_tokens, rollouts)) / sum(len(rollout.kept) for rollout in rollouts)
    return f"{fmean(rollout.rounds for rollout in rollouts):.2f} | {tokens:,.0f}"


if __name__ == "__main__":
    print(
        "| Useful groups | Adaptive: rounds a step | tokens a kept group | Fixed: rounds a step | tokens a kept group |"
    )
    print("|---|---|---|---|---|")
    for share in (0.3, 0.5, 0.7, 0.9):
        print(f"| {share:.0%} | {count(share, True)} | {count(share, False)} |")
