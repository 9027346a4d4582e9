"""The `transformers` engine: samples from the trainer's own model, so there is nothing to send."""

import random
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from grpo_cli.engines.cache import DecodeStep, GroupCache, Prefill
from grpo_cli.engines.protocol import Decoding, Request, Results
from grpo_cli.model.kernels.linear import product
from grpo_cli.model.policy import Policy
from grpo_cli.records import Completion

PREFILL_TOKENS = 1024


@dataclass
class _Row:
    index: int  # of its request
    request: Request
    completion: Completion
    draws: random.Random  # its own, so that its neighbours in the batch change nothing
    slot: int = 0  # of its prompt in the cache


def pick_tokens(logits: Tensor, uniforms: Tensor, decoding: Decoding) -> tuple[Tensor, Tensor]:
    """Tokens and their log-probs, by inverting the distribution: one random number a row, not one a logit."""
    logits = logits.float()
    if decoding.temperature not in (0, 1):
        logits = logits / decoding.temperature
    if decoding.top_k:
        floor = logits.topk(min(decoding.top_k, logits.shape[1])).values[:, -1:]
        logits = logits.masked_fill(logits < floor, -torch.inf)
    if decoding.top_p < 1:
        ordered, order = logits.softmax(-1).sort(descending=True)
        beyond = ordered.cumsum(-1) - ordered >= decoding.top_p
        logits = logits.masked_fill(beyond.scatter(1, order, beyond), -torch.inf)
    probabilities = logits.softmax(-1)
    if decoding.temperature == 0:
        tokens = logits.argmax(-1, keepdim=True)
    else:
        cumulative = probabilities.cumsum(-1)
        # The point lies in (0, total], so that the token found always has a probability.
        tokens = torch.searchsorted(cumulative, (1 - uniforms[:, None]).float() * cumulative[:, -1:])
        tokens.clamp_(max=logits.shape[1] - 1)
    return tokens[:, 0], probabilities.gather(1, tokens)[:, 0].log()


class EmbeddedSampler:
    def __init__(self, policy: Policy, stop_ids: list[int], max_rows: int) -> None:
        self.policy, self.stop_ids, self.max_rows = policy, set(stop_ids), max_rows
        self.version = 0

    def publish(self, version: int) -> None:
        self.version = version

    def rest(self) -> None:
        """The cache lives only as long as one call."""

    def close(self, failed: bool = False) -> None:
        """The model is the policy's."""

    @torch.inference_mode()
    def generate(self, requests: Sequence[Request], decoding: Decoding) -> Results:
        groups = [
            [
                _Row(index, request, Completion([], [], "window", self.version), random.Random(request.seed + sample))
                for sample in range(request.n)
            ]
            for index, request in enumerate(requests)
        ]
        parts = [rows[start : start + self.max_rows] for rows in groups for start in range(0, len(rows), self.max_rows)]
        running = [request.n for request in requests]
        decode = self._decode_packed if self.policy.layout else self._decode_plain
        self.policy.model.eval()  # while it trains with checkpointing, a model keeps no cache
        try:
            for row in decode(parts, decoding) if parts else ():
                running[row.index] -= 1
                if not running[row.index]:
                    yield row.index, [member.completion for member in groups[row.index]]
        finally:
            self.policy.model.train()

    def _extend(self, rows: list[_Row], logits: Tensor, decoding: Decoding) -> list[_Row]:
        """Adds a token to each row, and returns the rows that it finished."""
        uniforms = torch.tensor([row.draws.random() for row in rows], dtype=torch.float64, device=logits.device)
        tokens, logprobs = pick_tokens(logits, uniforms, decoding)
        for row, token, logprob in zip(rows, tokens.tolist(), logprobs.tolist(), strict=True):
            row.completion.ids.append(token)
            row.completion.logprobs.append(logprob)
            if token in self.stop_ids:
                row.completion.finish = "stop"
            elif len(row.completion.ids) == row.request.max_tokens:
                row.completion.finish = "length"
        return [row for row in rows if row.completion.finished]

    def _decode_packed(self, parts: list[list[_Row]], decoding: Decoding) -> Iterator[_Row]:
        """Finished rows leave the batch, and waiting groups take their places."""
        policy, waiting = self.policy, deque(parts)
        requests = [part[0].request for part in parts]
        capacity = min(self.max_rows, sum(map(len, parts)))
        slots = min(len(parts), capacity, 2 * capacity // min(map(len, parts)))
        longest_prompt, longest = max(len(r.prompt_ids) for r in requests), max(r.max_tokens for r in requests)
        cache = GroupCache(slots, longest_prompt, capacity, longest, policy.device)
        rows: list[_Row] = []
        while rows or waiting:
            states = [self._step(cache, rows)] if rows else []
            free = sorted(set(range(slots)) - {row.slot for row in rows})
            while waiting and free and len(rows) + len(waiting[0]) <= capacity:
                admitted = _admit(waiting, free, capacity - len(rows))
                states.append(self._prefill(cache, admitted))
                rows += [row for part in admitted for row in part]
            logits = product(torch.cat(states).to(policy.dtype), policy.head.weight, policy.head.bias)
            if finished := self._extend(rows, logits, decoding):
                rows = _close_gaps(cache, rows)
                yield from finished

    def _prefill(self, cache: GroupCache, parts: list[list[_Row]]) -> Tensor:
        prompts = [part[0].request.prompt_ids for part in parts]
        layout = Prefill(cache, [part[0].slot for part in parts], [len(prompt) for prompt in prompts])
        ids, positions = [t for prompt in prompts for t in prompt], [i for p in prompts for i in range(len(p))]
        states = self.policy.hidden_states(ids, positions, layout).split(layout.sizes)
        return torch.cat([state[-1:].expand(len(part), -1) for state, part in zip(states, parts, strict=True)])

    def _step(self, cache: GroupCache, rows: list[_Row]) -> Tensor:
        lengths, places = [len(r.request.prompt_ids) for r in rows], [len(r.completion.ids) - 1 for r in rows]
        positions = [length + place for length, place in zip(lengths, places, strict=True)]
        layout = DecodeStep(cache, [row.slot for row in rows], lengths, places)
        return self.policy.hidden_states([row.completion.ids[-1] for row in rows], positions, layout)

    def _decode_plain(self, parts: list[list[_Row]], decoding: Decoding) -> Iterator[_Row]:
        """A group at a time with the model's own cache, for models that the fast path does not fit."""
        device = self.policy.device
        for rows in parts:
            ids, cache = [rows[0].request.prompt_ids], None
            keep = [0] * len(rows)  # the prompt runs once, and its cache is then repeated
            while rows:
                with self.policy.autocast():
                    output = self.policy.base(torch.tensor(ids, device=device), past_key_values=cache, use_cache=True)
                logits = output.logits[:, -1].expand(len(rows), -1)
                yield from self._extend(rows, logits, decoding)
                live = [place for place, row in enumerate(rows) if not row.completion.finished]
                keep, rows = [keep[p] if cache is None else p for p in live], [rows[p] for p in live]
                cache = getattr(output, "past_key_values", None)
                if cache is None:
                    ids = [row.request.prompt_ids + row.completion.ids for row in rows]
                else:
                    cache.reorder_cache(torch.tensor(keep, dtype=torch.long, device=device))
                    ids = [row.completion.ids[-1:] for row in rows]


def _admit(waiting: deque[list[_Row]], free_slots: list[int], room: int) -> list[list[_Row]]:
    """The waiting groups that fit the free rows and one pass over their prompts."""
    admitted, tokens = [], 0
    while waiting and free_slots and len(waiting[0]) <= room and tokens < PREFILL_TOKENS:
        part, slot = waiting.popleft(), free_slots.pop(0)
        for row in part:
            row.slot = slot
        admitted.append(part)
        room, tokens = room - len(part), tokens + len(part[0].request.prompt_ids)
    return admitted


def _close_gaps(cache: GroupCache, rows: list[_Row]) -> list[_Row]:
    """Moves the last live rows into the places of finished ones."""
    live = [place for place, row in enumerate(rows) if not row.completion.finished]
    gaps = [place for place in range(len(live)) if rows[place].completion.finished]
    movers = live[len(live) - len(gaps) :]
    if gaps:
        cache.move_rows(movers, gaps, max(len(rows[place].completion.ids) for place in movers))
    source = dict(zip(gaps, movers, strict=True))
    return [rows[source.get(place, place)] for place in range(len(live))]
