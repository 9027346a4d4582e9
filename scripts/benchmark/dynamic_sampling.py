"""Counts the rounds and tokens of dynamic sampling, with adaptive and with fixed-size rounds.

The batch rule is the real one. Its groups are simulated, so that the share of useful ones is known.
"""

import random
from statistics import fmean

from grpo_cli.commands.build import build_rule
from grpo_cli.config.compose import compose
from grpo_cli.records import Batch, Episode, Group, Problem, Score, Turn
from grpo_cli.rollout.rules import BatchRule
from grpo_cli.tasks.selection import Selector
from grpo_cli.tasks.task import Task
from grpo_cli.training.loop import sampled_tokens

STEPS, RESPONSE_TOKENS = 200, 100


def simulated_batch(rule: BatchRule, step: int, useful_share: float) -> Batch:
    groups: list[Group] = []
    turns = (Turn((0,) * RESPONSE_TOKENS, (), 0),)
    while assignments := rule.wanted(step, groups):
        for each in assignments:
            verdicts = [random.Random(each.seed).random() < useful_share] + [False] * (each.episodes - 1)
            episodes = tuple(Episode(turns, "stop", score=Score(float(right), right)) for right in verdicts)
            groups.append(Group(each.group, each.problem, (), episodes))
    return rule.take(step, groups)


def count(useful_share: float, adaptive: bool) -> str:
    config = compose(["algo=dapo", "algo.rounds.max=100", f"algo.rounds.adaptive={adaptive}"])
    rule = build_rule(config, Selector([Task(None, 1, None, None, [Problem("", "", {}, "", 1)], [])], 0, {}), {})
    rollouts = [simulated_batch(rule, step, useful_share) for step in range(1, STEPS + 1)]
    tokens = sum(map(sampled_tokens, rollouts)) / sum(len(rollout.kept) for rollout in rollouts)
    return f"{fmean(rollout.rounds for rollout in rollouts):.2f} | {tokens:,.0f}"


if __name__ == "__main__":
    print(
        "| Useful groups | Adaptive: rounds a step | tokens a kept group | Fixed: rounds a step | tokens a kept group |"
    )
    print("|---|---|---|---|---|")
    for share in (0.3, 0.5, 0.7, 0.9):
        print(f"| {share:.0%} | {count(share, True)} | {count(share, False)} |")
