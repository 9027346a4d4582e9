"""Runs the model one token further for a batch of rows, on the packed path or on the model's own plain one."""

from collections import deque
from typing import Any

import torch
from torch import Tensor

from grpo_cli.engines.embedded.cache import CacheSize, DecodeStep, GroupCache, Prefill
from grpo_cli.engines.embedded.rows import Row
from grpo_cli.model.forward.packed import hidden_states
from grpo_cli.model.kernels.linear import product
from grpo_cli.model.policy import Policy

PREFILL_TOKENS = 1024
Waiting = deque[list[Row]]


class PackedDecoder:
    """Continuous batching: finished rows leave the batch, and waiting groups take their places."""

    def __init__(self, policy: Policy, max_rows: int) -> None:
        self.policy, self.max_rows = policy, max_rows
        self.rows: list[Row] = []
        self.cache = GroupCache(policy.device)

    def next_logits(self, waiting: Waiting) -> Tensor:
        """Admits the waiting groups that fit, and gives each row's logits for its next token, [rows, vocabulary]."""
        states = [self._advance()] if self.rows else []
        if waiting and len(self.rows) + len(waiting[0]) <= self.max_rows:
            self.cache.grow_to(self._size_for(waiting))
        size = self.cache.size
        free_slots = sorted(set(range(size.prompts)) - {row.slot for row in self.rows})
        while admitted := _admit(waiting, free_slots, size.rows - len(self.rows)):
            states.append(self._prefill(admitted))
            self.rows += [row for group in admitted for row in group]
        head = self.policy.head
        return product(torch.cat(states).to(self.policy.dtype), head.weight, head.bias)

    def keep(self, stays: list[bool]) -> None:
        """Removes the other rows, by moving the last that stay into their places."""
        staying = [place for place, is_kept in enumerate(stays) if is_kept]
        gaps = [place for place in range(len(staying)) if not stays[place]]
        movers = staying[len(staying) - len(gaps) :]
        if gaps:
            self.cache.move_rows(movers, gaps, max(len(self.rows[place].sample.ids) for place in movers))
        source = dict(zip(gaps, movers, strict=True))
        self.rows = [self.rows[source.get(place, place)] for place in range(len(staying))]

    def _size_for(self, waiting: Waiting) -> CacheSize:
        """Room for all that is known, up to the limit on rows. Few prompts outlive half of their rows for long."""
        rows = min(self.max_rows, len(self.rows) + sum(map(len, waiting)))
        prompts = len({row.slot for row in self.rows}) + len(waiting)
        return CacheSize(
            prompts=min(prompts, rows, 2 * rows // min(map(len, waiting))),
            prompt_length=max(len(group[0].request.prompt_ids) for group in waiting),
            rows=rows,
            response_length=max(group[0].request.max_tokens for group in waiting),
        )

    def _prefill(self, groups: list[list[Row]]) -> Tensor:
        """Runs each group's prompt once, and gives its last state to each of the group's rows."""
        prompts = [group[0].request.prompt_ids for group in groups]
        layout = Prefill(self.cache, [group[0].slot for group in groups], [len(prompt) for prompt in prompts])
        ids, positions = [t for prompt in prompts for t in prompt], [i for p in prompts for i in range(len(p))]
        states = hidden_states(self.policy.network, ids, positions, layout).split(layout.sizes)
        return torch.cat([state[-1:].expand(len(group), -1) for state, group in zip(states, groups, strict=True)])

    def _advance(self) -> Tensor:
        """Runs each row's latest token."""
        rows = self.rows
        lengths, places = [len(row.request.prompt_ids) for row in rows], [len(row.sample.ids) - 1 for row in rows]
        positions = [length + place for length, place in zip(lengths, places, strict=True)]
        layout = DecodeStep(self.cache, [row.slot for row in rows], lengths, places)
        return hidden_states(self.policy.network, [row.sample.ids[-1] for row in rows], positions, layout)


def _admit(waiting: Waiting, free_slots: list[int], room: int) -> list[list[Row]]:
    """Takes the waiting groups that fit the free rows and one pass over their prompts, and gives each a slot."""
    admitted, tokens = [], 0
    while waiting and free_slots and len(waiting[0]) <= room and tokens < PREFILL_TOKENS:
        group, slot = waiting.popleft(), free_slots.pop(0)
        for row in group:
            row.slot = slot
        admitted.append(group)
        room, tokens = room - len(group), tokens + len(group[0].request.prompt_ids)
    return admitted


class PlainDecoder:
    """One group at a time with the model's own cache, for models that the packed path does not fit."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.rows: list[Row] = []
        self._cache: Any = None
        self._cache_rows: list[int] = []  # each row's place in the cache

    def next_logits(self, waiting: Waiting) -> Tensor:
        """Starts the next group if none is running, and gives each row's logits for its next token."""
        device = self.policy.device
        if not self.rows:  # the prompt runs once, and its cache is then repeated
            self.rows, self._cache = waiting.popleft(), None
            ids, cache_rows = [list(self.rows[0].request.prompt_ids)], [0] * len(self.rows)
        elif self._cache is None:  # a model that keeps none
            ids, cache_rows = [[*row.request.prompt_ids, *row.sample.ids] for row in self.rows], self._cache_rows
        else:
            self._cache.reorder_cache(torch.tensor(self._cache_rows, dtype=torch.long, device=device))
            ids, cache_rows = [row.sample.ids[-1:] for row in self.rows], list(range(len(self.rows)))
        with self.policy.network.autocast():
            output = self.policy.base(torch.tensor(ids, device=device), past_key_values=self._cache, use_cache=True)
        self._cache, self._cache_rows = getattr(output, "past_key_values", None), cache_rows
        return output.logits[:, -1].expand(len(self.rows), -1)

    def keep(self, stays: list[bool]) -> None:
        """Removes the other rows."""
        self.rows = [row for row, is_kept in zip(self.rows, stays, strict=True) if is_kept]
        self._cache_rows = [place for place, is_kept in zip(self._cache_rows, stays, strict=True) if is_kept]
