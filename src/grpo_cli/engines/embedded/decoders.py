"""The responses that the embedded engine is decoding, and how each gets its next token."""

import random
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import TopKLogitsWarper, TopPLogitsWarper

from grpo_cli.engines.embedded.cache import Branches, CacheSize, DecodeStep, GroupCache, Prefill
from grpo_cli.engines.embedded.merged import MergedModel, TrainersModel
from grpo_cli.engines.protocol import Decoding, Request
from grpo_cli.engines.stepped import Sample
from grpo_cli.model.devices import to_device
from grpo_cli.model.kernels.attention import Layout
from grpo_cli.model.packing import Block, shared_prefix
from grpo_cli.records import TokenIds

PREFILL_TOKENS = 1024


@dataclass(eq=False)
class Row:
    """A sample's place in the batch."""

    request: Request
    sample: Sample
    draws: random.Random  # its own, so that its neighbours in the batch change nothing
    slot: int = 0  # of its prompt in the cache
    branch: int = 0  # its place among the distinct rows of the latest pass

    @property
    def length(self) -> int:
        """The number of its tokens after the prompt."""
        return len(self.request.context) + len(self.sample.ids)

    @property
    def all_ids(self) -> list[int]:
        return [*self.request.prompt_ids, *self.request.context, *self.sample.ids]


def extend_rows(rows: list[Row], logits: Tensor, stop_ids: Collection[int]) -> None:
    """Adds a token to each row, from its line of the logits. Reading the tokens is a pass's one wait for the device."""
    for decoding in dict.fromkeys(row.request.decoding for row in rows):
        places = [place for place, row in enumerate(rows) if row.request.decoding == decoding]
        uniforms = torch.tensor([rows[place].draws.random() for place in places], dtype=torch.float64)
        own = logits if len(places) == len(rows) else logits[to_device(places, logits.device)]
        picked = pick_tokens(own, to_device(uniforms, logits.device), decoding)
        for place, token, logprob in zip(
            places, *torch.stack([each.double() for each in picked]).tolist(), strict=True
        ):
            rows[place].sample.append(int(token), logprob, rows[place].request, stop_ids)


def pick_tokens(logits: Tensor, uniforms: Tensor, decoding: Decoding) -> tuple[Tensor, Tensor]:
    """Samples a token for each row, with its log-prob. It inverts the distribution, with one random number a row."""
    logits = logits.float()
    if decoding.temperature not in (0, 1):
        logits = logits / decoding.temperature
    if decoding.top_k:
        logits = TopKLogitsWarper(decoding.top_k)(None, logits)
    if decoding.top_p < 1:
        logits = TopPLogitsWarper(decoding.top_p)(None, logits)
    probabilities = logits.softmax(-1)
    if decoding.temperature == 0:
        tokens = logits.argmax(-1, keepdim=True)
    else:
        cumulative = probabilities.cumsum(-1)
        # The point lies in (0, total], so that the token found always has a probability.
        tokens = torch.searchsorted(cumulative, (1 - uniforms[:, None]).float() * cumulative[:, -1:])
        tokens.clamp_(max=logits.shape[1] - 1)
    return tokens[:, 0], probabilities.gather(1, tokens)[:, 0].log()


Waiting = deque[list[Row]]


class PackedDecoder:
    """Continuous batching: finished rows leave the batch, and waiting groups take their places.

    The rows of a group that have sampled the same tokens so far are one branch, which goes through the products once.
    """

    def __init__(self, model: MergedModel | TrainersModel, device: torch.device, max_rows: int) -> None:
        self.model, self.max_rows = model, max_rows
        self.rows: list[Row] = []
        self.cache = GroupCache(device)

    def next_logits(self, waiting: Waiting) -> Tensor:
        """Admits the waiting groups that fit, and gives each row's logits for its next token, [rows, vocabulary]."""
        states = [self._advance()] if self.rows else []
        if waiting and len(self.rows) + len(waiting[0]) <= self.max_rows:
            self.cache.grow_to(self._size_for(waiting))
            while admitted := self._admit(waiting):
                states.append(self._prefill(admitted, first_branch=sum(map(len, states))))
        logits = self.model.logits(torch.cat(states))
        if len(logits) == len(self.rows):
            return logits
        return logits[to_device([row.branch for row in self.rows], logits.device)]

    def keep(self, stays: list[bool]) -> None:
        """Removes the other rows, by moving the last that stay into their places."""
        staying = [place for place, is_kept in enumerate(stays) if is_kept]
        gaps = [place for place in range(len(staying)) if not stays[place]]
        movers = staying[len(staying) - len(gaps) :]
        if gaps:
            self.cache.move_rows(movers, gaps, max(self.rows[place].length for place in movers))
        source = dict(zip(gaps, movers, strict=True))
        self.rows = [self.rows[source.get(place, place)] for place in range(len(staying))]

    def _size_for(self, waiting: Waiting) -> CacheSize:
        """Room for all that is known, up to the limit on rows.

        In one wave of groups, few prompts outlive half of their rows for long. In a standing pool many do.
        """
        requests = [group[0].request for group in waiting]
        rows = min(self.max_rows, len(self.rows) + sum(map(len, waiting)))
        prompts = min(len({row.slot for row in self.rows}) + len({each.prompt_ids for each in requests}), rows)
        if not requests[0].is_part_of_a_group:
            prompts = min(prompts, 2 * rows // min(map(len, waiting)))
        return CacheSize(
            prompts=prompts,
            prompt_length=max(len(each.prompt_ids) for each in requests),
            rows=rows,
            response_length=max(len(each.context) + each.max_tokens for each in requests),
        )

    def _admit(self, waiting: Waiting) -> dict[int, list[list[Row]]]:
        """Takes the waiting groups that fit the free rows and one prefill, by slot. Equal prompts share a slot."""
        slots = {row.request.prompt_ids: row.slot for row in self.rows}
        free_slots = sorted(set(range(self.cache.size.prompts)) - set(slots.values()))
        admitted: dict[int, list[list[Row]]] = {}
        room, tokens = self.cache.size.rows - len(self.rows), 0
        while waiting and len(waiting[0]) <= room and tokens < PREFILL_TOKENS:
            request = waiting[0][0].request
            if request.prompt_ids not in slots:
                if not free_slots:
                    break
                slots[request.prompt_ids] = free_slots.pop(0)
            group, slot = waiting.popleft(), slots[request.prompt_ids]
            for row in group:
                row.slot = slot
            tokens += len(request.context) if slot in admitted else len(request.prompt_ids) + len(request.context)
            room -= len(group)
            admitted.setdefault(slot, []).append(group)
        return admitted

    def _prefill(self, admitted: dict[int, list[list[Row]]], first_branch: int) -> Tensor:
        """Adds the rows to the batch, and gives each group's last state. Each prompt and context runs once."""
        prompts = [groups[0][0].request.prompt_ids for groups in admitted.values()]
        prefix = shared_prefix(prompts)
        ids, positions = list(prefix), list(range(len(prefix)))
        blocks = [Block(len(prefix), is_prefix=True)] if prefix else []
        homes: list[int | slice] = []
        last_places: list[int] = []
        ends: dict[int, list[slice]] = {}

        def add(tokens: TokenIds, start: int, home: int | slice) -> int:
            ids.extend(tokens)
            positions.extend(range(start, start + len(tokens)))
            blocks.append(Block(len(tokens), is_prompt=isinstance(home, int)))
            homes.append(home)
            return len(ids) - 1

        for prompt, (slot, groups) in zip(prompts, admitted.items(), strict=True):
            prompt_end = add(prompt[len(prefix) :], len(prefix), slot)
            for group in groups:
                context, rows = group[0].request.context, slice(len(self.rows), len(self.rows) + len(group))
                for row in group:
                    row.branch = first_branch + len(last_places)
                last_places.append(add(context, len(prompt), rows) if context else prompt_end)
                ends.setdefault(last_places[-1], []).append(rows)
                self.rows += group
        states = self.model.states(ids, positions, Prefill(self.cache, blocks, homes, ends))
        return states[to_device(last_places, states.device)]

    def _advance(self) -> Tensor:
        """Runs each branch's latest token."""
        rows, leaders = self.rows, dict[tuple[int, int], Row]()
        for row in rows:
            leader = leaders.setdefault((row.branch, row.sample.ids[-1]), row)
            row.branch = len(leaders) - 1 if leader is row else leader.branch
        lengths, places = [len(row.request.prompt_ids) for row in rows], [row.length - 1 for row in rows]
        layout: Layout = DecodeStep(self.cache, [row.slot for row in rows], lengths, places)
        if len(leaders) < len(rows):
            layout = Branches(layout, [row.branch for row in rows], self.cache.device)
        positions = [len(row.request.prompt_ids) + row.length - 1 for row in leaders.values()]
        return self.model.states([token for _, token in leaders], positions, layout)
