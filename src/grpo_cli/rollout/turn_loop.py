"""Samples and scores groups. Each rank does its share, and every rank gets them all."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from grpo_cli.engines.protocol import Decoding, Request, Sampler
from grpo_cli.records import Completion, Group, Problem
from grpo_cli.rewards.grader import Grader
from grpo_cli.system import signals
from grpo_cli.system.ranks import Ranks
from grpo_cli.tasks.chat import Prompter


@dataclass(frozen=True)
class Order:
    """Responses to sample for one problem, or the next window of one that was begun."""

    group: int
    problem: Problem
    n: int
    seed: int
    begun: Completion | None = None


@dataclass
class Generator:
    sampler: Sampler
    grader: Grader
    prompter: Prompter
    ranks: Ranks
    on_progress: Callable[[int, int], None] = lambda done, total: None

    def groups(
        self, orders: Sequence[Order], decoding: Decoding, limit: int, window: int | None = None, step: int = 0
    ) -> list[Group]:
        """A group for each order, in order. Grading starts as each one ends, while others are still sampled."""
        groups = [Group(order.group, order.problem, self.prompter.ids(order.problem), []) for order in orders]
        mine = range(self.ranks.rank, len(orders), self.ranks.size)
        requests = []
        for index in mine:
            order = orders[index]
            before = order.begun.ids if order.begun else []
            tokens = min(window or limit, limit - len(before))
            requests.append(Request(groups[index].prompt_ids + before, order.n, order.seed, tokens))

        grading, share = [], {}
        for place, completions in self.sampler.generate(requests, decoding):
            signals.raise_if_signalled()
            index = mine[place]
            share[index] = [self._continued(orders[index].begun, new, limit) for new in completions]
            finished = [completion for completion in share[index] if completion.finished]
            grading.append(self.grader.submit(orders[index].problem, finished, step))
            self.on_progress(len(share), len(mine))
        for future in grading:
            future.result()

        for group, completions in zip(groups, self.ranks.merge(share), strict=True):
            group.completions = completions
        self.grader.check_failures(groups)
        return groups

    def _continued(self, begun: Completion | None, new: Completion, limit: int) -> Completion:
        if begun:
            new.start, new.ids, new.logprobs = len(begun.ids), begun.ids + new.ids, begun.logprobs + new.logprobs
        if new.finish == "length" and len(new.ids) < limit:
            new.finish = "window"
        else:
            new.text = self.prompter.decode(new)
        return new
