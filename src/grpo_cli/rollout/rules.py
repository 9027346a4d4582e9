"""How a step's responses are gathered. Every rank runs the same collector on the same scored groups."""

import itertools
import logging
import math
from dataclasses import asdict, dataclass, field
from typing import Any

from grpo_cli.algorithms.advantages import overlong_penalty
from grpo_cli.config.schema import Algo, Config
from grpo_cli.engines.protocol import Decoding
from grpo_cli.evaluation.summary import outcome_shares
from grpo_cli.records import Completion, Group, Rollout
from grpo_cli.rollout.turn_loop import Generator, Order
from grpo_cli.seeds import derive_seed
from grpo_cli.tasks.data.splits import Stream

log = logging.getLogger(__name__)

MAX_ROUND = 4  # times rollout.prompts


def is_trainable(response: Completion, algo: Algo) -> bool:
    """Others count in no denominator."""
    masked = algo.overlong.mask and response.finish == "length"
    return not response.finished or (response.reward is not None and not masked)


@dataclass
class CollectorState:
    """All that a collector carries between steps, in a form that JSON can hold."""

    position: int = 0  # in the stream of problems; also the next group's id
    useful_share: float | None = None
    token_budget: int | None = None
    carried: list[dict[str, Any]] = field(default_factory=list)  # unfinished sequences: group, ids, logprobs
    queued: int = 0  # samples of the latest problem that still wait for a slot


class Collector:
    def __init__(self, config: Config, stream: Stream, generator: Generator, saved: dict[str, Any] | None = None):
        self.config, self.algo, self.stream, self.generator = config, config.algo, stream, generator
        self.prompts, self.group_size = config.rollout.prompts, config.rollout.group_size
        self.state = CollectorState(**(saved or {}))

    def collect(self, step: int) -> Rollout:
        collectors = (self.plain, self.dynamic, self.refill, self.budget, self.windowed)
        return {collector.__name__: collector for collector in collectors}[self.algo.collector](step)

    def saved_state(self) -> dict[str, Any]:
        return asdict(self.state)

    def plain(self, step: int) -> Rollout:
        groups = self._sample_new(step, self.prompts)
        return Rollout(groups, groups)

    def dynamic(self, step: int) -> Rollout:
        """Only groups with both right and wrong responses, and more rounds until there are enough."""
        rollout = Rollout([], [], rounds=0)
        while len(rollout.kept) < self.prompts and rollout.rounds < self.algo.rounds.max:
            groups = self._sample_new(step, self._round_size(self.prompts - len(rollout.kept)))
            useful = [group for group in groups if group.outcome == "mixed"]
            share, previous = len(useful) / len(groups), self.state.useful_share
            # A small round says little, so it moves the estimate little.
            trust = len(groups) / (len(groups) + 2 * self.prompts)
            self.state.useful_share = share if previous is None else previous + trust * (share - previous)
            rollout = Rollout(rollout.sampled + groups, (rollout.kept + useful)[: self.prompts], rollout.rounds + 1)
        if len(rollout.kept) < self.prompts:
            _explain_shortfall(step, f"{len(rollout.kept)} of {self.prompts} groups are mixed", rollout)
        return rollout

    def _round_size(self, missing: int) -> int:
        """Enough to expect the missing groups and one standard deviation more."""
        share = self.state.useful_share
        if not self.algo.rounds.adaptive or share is None:
            return self.prompts
        wanted = (missing + math.sqrt(missing * (1 - share))) / max(share, 1e-3)
        return min(math.ceil(wanted), MAX_ROUND * self.prompts)

    def refill(self, step: int) -> Rollout:
        """While too few groups are useful, useful new ones replace tied ones."""
        rollout = self.plain(step)
        while sum(not group.tied for group in rollout.kept) < self.algo.rounds.min_useful * self.prompts:
            if rollout.rounds == self.algo.rounds.max:
                _explain_shortfall(step, "fewer groups are useful than algo.rounds.min_useful asks", rollout)
                break
            groups = self._sample_new(step, self.prompts)
            useful = (group for group in groups if not group.tied)
            kept = [next(useful, group) if group.tied else group for group in rollout.kept]
            rollout = Rollout(rollout.sampled + groups, kept, rollout.rounds + 1)
        return rollout

    def budget(self, step: int) -> Rollout:
        """Enough tokens to fill every update's budget."""

        def tokens() -> int:
            return sum(len(c.ids) for group in groups for c in group.completions if is_trainable(c, self.algo))

        groups, rounds, updates = self._sample_new(step, self.prompts), 1, self.config.updates
        if self.state.token_budget is None:
            sampled = sum(len(response.ids) for group in groups for response in group.completions)
            self.state.token_budget = self.algo.budget.tokens or max(int(self.algo.budget.share * sampled / updates), 1)
        needed = self.state.token_budget * updates
        while tokens() < needed and rounds < self.algo.rounds.max:
            groups, rounds = groups + self._sample_new(step, self.prompts), rounds + 1
        if tokens() < needed:
            advice = "Raise algo.rounds.max or rollout.prompts."
            log.warning("Step %d has %d of the %d tokens that its budgets need. %s", step, tokens(), needed, advice)
        return Rollout(groups, groups, rounds, self.state.token_budget)

    def windowed(self, step: int) -> Rollout:
        """One window for each slot. Unfinished sequences carry over, and new samples take the freed slots."""
        state, orders = self.state, list[Order]()
        for carried in state.carried:
            begun = Completion(carried["ids"], carried["logprobs"], "window", 0)
            orders.append(self._order(step, carried["group"], 1, len(orders), begun))
        free = self.prompts * self.group_size - len(orders)
        while free:
            if not state.queued:
                state.position, state.queued = state.position + 1, self.group_size
            count = min(free, state.queued)
            orders.append(self._order(step, state.position - 1, count, len(orders)))
            free, state.queued = free - count, state.queued - count
        window = self.algo.window or math.ceil(self.config.rollout.max_new_tokens / 3)
        groups = []
        for _, run in itertools.groupby(self._sample(step, orders, window), key=lambda group: group.id):
            group, *rest = run
            group.completions += [response for other in rest for response in other.completions]
            groups.append(group)
        state.carried = [
            {"group": group.id, "ids": response.ids, "logprobs": response.logprobs}
            for group in groups
            for response in group.completions
            if not response.finished
        ]
        return Rollout(groups, groups)

    def _order(self, step: int, group: int, n: int, slot: int = 0, begun: Completion | None = None) -> Order:
        # A group's id is its place in the stream, so it differs between rounds and between epochs.
        return Order(group, self.stream[group], n, derive_seed(self.config.seed, step, group, slot), begun)

    def _sample_new(self, step: int, count: int) -> list[Group]:
        first, self.state.position = self.state.position, self.state.position + count
        return self._sample(step, [self._order(step, group, self.group_size) for group in range(first, first + count)])

    def _sample(self, step: int, orders: list[Order], window: int | None = None) -> list[Group]:
        limit = self.config.rollout.max_new_tokens
        groups = self.generator.groups(orders, Decoding(self.config.rollout.temperature), limit, window, step)
        for response in (response for group in groups for response in group.scored):
            response.penalty = overlong_penalty(len(response.ids), limit, self.algo.overlong) or 0.0
        return groups


def _explain_shortfall(step: int, shortfall: str, rollout: Rollout) -> None:
    shares = outcome_shares(rollout.sampled)
    log.warning(
        f"Step {step}: {shortfall} after {rollout.rounds} rounds (algo.rounds.max), so it trains on what there is. "
        f"Groups: {shares['all_wrong']:.0%} all wrong, {shares['all_right']:.0%} all right. "
        f"Responses: {shares['cut_off']:.0%} cut off."
    )
