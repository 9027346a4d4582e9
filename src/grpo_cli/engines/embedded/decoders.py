"""The host's side of decoding: which responses are in the batch, and where each one ends."""

import itertools
import random
from collections import deque
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from functools import partial

import numpy as np

from grpo_cli.engines.embedded.cache import Branches, CacheSize, FlashDecoding, GroupDecoding, Prefill, Stored
from grpo_cli.engines.embedded.step import MOST_PASSES, DecodingStep, LayoutOf
from grpo_cli.engines.protocol import Request
from grpo_cli.engines.stepped import Sample
from grpo_cli.memory.plan import PASS_TOKENS
from grpo_cli.model.devices import to_device
from grpo_cli.model.kernels.attention import SdpaLayout, VarlenLayout
from grpo_cli.model.packing import Block, shared_prefix

PREFILL_TOKENS = 1024
_BUCKET = 64  # a pass with fixed shapes runs a multiple of so many rows, or half as many


@dataclass(eq=False, slots=True)
class Row:
    """A sample's place in the batch."""

    request: Request
    sample: Sample
    draws: random.Random  # its own, so that its neighbours in the batch change nothing
    passes: int = 0  # that it has been in, whether or not their tokens have come
    slot: int = 0  # of its prompt, where prompts are shared
    branch: int = 0  # names the rows that are equal to it

    @property
    def all_ids(self) -> list[int]:
        return [*self.request.prompt_ids, *self.request.context, *self.sample.ids]

    @property
    def longest(self) -> int:
        return len(self.request.prompt_ids) + len(self.request.context) + self.request.max_tokens


Waiting = deque[list[Row]]  # each entry shares a prompt, and fits the batch


def rows_of(request: Request, samples: list[Sample]) -> list[Row]:
    return [Row(request, sample, random.Random(request.seed + n)) for n, sample in enumerate(samples)]


def next_uniforms(rows: list[Row], passes: int) -> np.ndarray:
    """[passes, rows]: the leading 32 bits of what each row's `draws.random()` would give, without a call for each."""
    words = np.frombuffer(b"".join([row.draws.randbytes(8 * passes) for row in rows]), "<u4")
    return np.ascontiguousarray(words[::2].reshape(len(rows), passes).T) / 2**32


class PackedDecoder:
    """Continuous batching: finished rows leave the batch, and waiting groups take their places.

    A GPU is given its next passes before the tokens of the last are read, so that it never waits for the host. A CPU
    gains nothing by that, so it runs one pass at a time, which lets it run equal rows once.
    """

    def __init__(self, step: DecodingStep, max_rows: int, stop_ids: Set[int], slot_length: int | None) -> None:
        """With a `slot_length`, each row has a slot of at least that for FlashAttention. Else prompts are shared."""
        self.step, self.max_rows, self.stop_ids, self.slot_length = step, max_rows, stop_ids, slot_length
        self.device, self.rows = step.cache.device, list[Row]()
        self.runs_ahead, self._names = self.device.type != "cpu", itertools.count()
        self._unread: deque[tuple[list[Row], Callable[[], np.ndarray]]] = deque()

    @property
    def is_busy(self) -> bool:
        return bool(self.rows or self._unread)

    def run(self, waiting: Waiting) -> list[int]:
        """Admits the waiting groups that fit, and runs some passes. It gives how many tokens each sample has gained."""
        if self.rows or waiting:
            self._launch(waiting)
            if self.runs_ahead and len(self._unread) == 1 and self.rows:
                self._launch(waiting)
        rows, fetched = self._unread.popleft()
        tokens, logprobs = fetched().T
        gains = [
            row.sample.extend(own, own_logprobs, row.request, self.stop_ids)
            for row, own, own_logprobs in zip(rows, tokens.astype(int).tolist(), logprobs.tolist(), strict=True)
        ]
        self.keep(lambda row: not row.sample.finished)
        return gains

    def keep(self, stays: Callable[[Row], bool]) -> None:
        """Removes the other rows, by moving the last that stay into their places."""
        kept = list(map(stays, self.rows))
        if (count := sum(kept)) < len(kept):
            gaps = [place for place in range(count) if not kept[place]]
            movers = [place for place in range(count, len(kept)) if kept[place]]
            self.step.keep(count, movers, gaps, max((self._filled(self.rows[place]) for place in movers), default=0))
            for gap, mover in zip(gaps, movers, strict=True):
                self.rows[gap] = self.rows[mover]
            del self.rows[count:]
        self._unread = deque(each for each in self._unread if not all(row.sample.is_closed for row in each[0]))

    def _filled(self, row: Row) -> int:
        """The places in its slot up to that of its latest token."""
        request = row.request
        return len(request.prompt_ids) * (self.slot_length is not None) + len(request.context) + row.passes

    def _launch(self, waiting: Waiting) -> None:
        step, rows = self.step, self.rows
        if rows:
            if not self.runs_ahead:
                names: dict[tuple[int, int], int] = {}
                for row in rows:
                    row.branch = names.setdefault((row.branch, row.sample.ids[-1]), next(self._names))
            step.advance(self._width(), self._layout(0), self._branches())
        if waiting and len(rows) + len(waiting[0]) <= self.max_rows:
            if self.slot_length is None:
                step.grow_to(self._size_for(waiting))
            elif not rows:
                step.resize(self._slots_for(waiting, self.slot_length))
            while admitted := self._admit(waiting):
                self._prefill(admitted)
        passes = min(MOST_PASSES, max(row.request.max_tokens - row.passes for row in rows)) if self.runs_ahead else 1
        step.begin(next_uniforms(rows, passes))
        for done in range(passes):
            if done:
                step.advance(self._width(), self._layout(done))
            step.draw(self._width(), rows[0].request.decoding, self._branches())
        self._unread.append((list(rows), step.fetch(passes, len(rows))))
        for row in rows:
            row.passes += passes
        self.keep(lambda row: row.passes < row.request.max_tokens)

    def _width(self) -> int:
        """The rows that a pass runs."""
        if self.slot_length is None:
            return len(self.rows)
        bucket = _BUCKET if len(self.rows) > _BUCKET // 2 else _BUCKET // 2
        return min(-(-len(self.rows) // bucket) * bucket, self.step.cache.size.rows)

    def _branches(self) -> Branches | None:
        return None if self.runs_ahead else Branches.among([row.branch for row in self.rows], self.device)

    def _layout(self, passes_ahead: int) -> LayoutOf:
        cache, rows = self.step.cache, self.rows
        if self.slot_length is not None:
            return lambda places, _: FlashDecoding(cache, places)
        longest = min(max(map(self._filled, rows)) + passes_ahead, cache.size.row_length)
        widths = max(len(row.request.prompt_ids) for row in rows), longest
        return partial(GroupDecoding, cache, slots=[row.slot for row in rows], widths=widths)

    def _slots_for(self, waiting: Waiting, usual: int) -> CacheSize:
        """The planned slots, or fewer and longer ones in the same memory. A resumed run so has the same shapes."""
        factor = max(-(-group[0].longest // usual) for group in waiting)
        return CacheSize(rows=max(self.max_rows // factor, *map(len, waiting)), row_length=factor * usual)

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
            row_length=max(len(each.context) + each.max_tokens for each in requests),
        )

    def _admit(self, waiting: Waiting) -> dict[int, list[list[Row]]]:
        """Takes the waiting groups that fit the free rows and one prefill, by slot. Equal prompts share a slot.

        All rows of the batch are drawn from one kind of distribution.
        """
        if not waiting:
            return {}
        size, shares = self.step.cache.size, self.slot_length is None
        slots = {row.request.prompt_ids: row.slot for row in self.rows} if shares else {}
        free_slots = sorted(set(range(size.prompts if shares else size.rows)) - set(slots.values()), reverse=True)
        admitted: dict[int, list[list[Row]]] = {}
        room, tokens = size.rows - len(self.rows), PREFILL_TOKENS if shares else PASS_TOKENS
        decoding = (self.rows or waiting[0])[0].request.decoding
        while waiting and len(waiting[0]) <= room and tokens > 0 and waiting[0][0].request.decoding == decoding:
            request = waiting[0][0].request
            if not shares and waiting[0][0].longest > size.row_length:  # it waits for an empty batch, and longer slots
                break
            if request.prompt_ids not in slots:
                if not free_slots:
                    break
                slots[request.prompt_ids] = free_slots.pop()
            group, slot = waiting.popleft(), slots[request.prompt_ids]
            branch = next(self._names)
            for row in group:
                row.slot, row.branch = slot, branch
            tokens -= len(request.context) if slot in admitted else len(request.prompt_ids) + len(request.context)
            room -= len(group)
            admitted.setdefault(slot, []).append(group)
        return admitted

    def _prefill(self, admitted: dict[int, list[list[Row]]]) -> None:
        """Adds the rows to the batch. Each prompt and each context runs once."""
        prompts, shares = [groups[0][0].request.prompt_ids for groups in admitted.values()], self.slot_length is None
        ids: list[int] = []
        positions: list[int] = []
        blocks: list[Block] = []

        def add(tokens: Sequence[int], before: np.ndarray, **kind: bool) -> np.ndarray:
            """The places of the tokens in the prefill, behind those of the tokens that they follow."""
            if tokens:
                ids.extend(tokens)
                positions.extend(range(len(before), len(before) + len(tokens)))
                blocks.append(Block(len(tokens), **kind))
            return np.concatenate([before, np.arange(len(ids) - len(tokens), len(ids))])

        prefix, first = add(shared_prefix(prompts), np.arange(0), is_prefix=True), len(self.rows)
        for_prompts, for_rows, last_places, entries, ends = [], [], [], [], dict[int, list[slice]]()
        for prompt, (slot, groups) in zip(prompts, admitted.items(), strict=True):
            in_prompt, start = add(prompt[len(prefix) :], prefix, is_prompt=True), len(prompt) * shares
            for_prompts += [Stored(in_prompt, range(slot, slot + 1))] * shares
            for group in groups:
                request, rows = group[0].request, range(len(self.rows), len(self.rows) + len(group))
                whole = add(request.context, in_prompt)
                for_rows += [Stored(whole[start:], rows)] * (len(whole) > start)
                ends.setdefault(whole[-1], []).append(slice(rows.start, rows.stop))
                last_places += [int(whole[-1])] * len(group)
                entries += [(place := len(whole) - start, place + request.max_tokens - 1, start)] * len(group)
                self.rows += group
        attention = (SdpaLayout if shares else VarlenLayout)(blocks, self.device)
        layout = Prefill(self.step.cache, attention, for_prompts, for_rows, ends)
        states = self.step.layers.states(to_device(ids, self.device), to_device(positions, self.device), layout)
        self.step.seat(first, states[to_device(last_places, self.device)], entries)
