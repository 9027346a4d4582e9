"""A decoding pass whose state is on the device, so that several can run before the host looks at any token.

Each of its two halves reads and writes fixed buffers, and nothing else. So each can be captured as a CUDA graph, and
then costs the host one call in place of hundreds.
"""

from collections.abc import Callable, Hashable
from functools import partial

import numpy as np
import torch
from torch import Tensor
from transformers import TopKLogitsWarper, TopPLogitsWarper

from grpo_cli.engines.embedded.cache import Branches, Cache, CacheSize, OnBranches
from grpo_cli.engines.embedded.merged import MergedLayers, TrainersLayers
from grpo_cli.engines.protocol import Decoding
from grpo_cli.model.devices import to_device
from grpo_cli.model.kernels.attention import Layout

MOST_PASSES = 8  # between two looks at the tokens
_BLOCK = 128  # of the vocabulary
LayoutOf = Callable[[Tensor, Tensor], Layout]  # from the rows' places in their slots, and their slots' first positions


def pick_tokens(
    logits: Tensor, uniforms: Tensor, decoding: Decoding, lines: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Samples a token for each uniform number, with its log-prob. `lines` says which line of the logits is each one's.

    It inverts the distribution, first over blocks of tokens and then within one, since a running sum over a whole
    vocabulary would take longer than the softmax.
    """
    logits, lines = logits.float(), torch.arange(len(logits), device=logits.device) if lines is None else lines
    if decoding.temperature not in (0, 1):
        logits = logits / decoding.temperature
    if decoding.top_k:
        logits = TopKLogitsWarper(decoding.top_k)(None, logits)
    if decoding.top_p < 1:  # a few rows at a time, since sorting takes seven times their memory
        logits = torch.cat([TopPLogitsWarper(decoding.top_p)(None, part) for part in logits.split(64)])
    probabilities, vocabulary = logits.softmax(-1), logits.shape[1]
    if decoding.temperature == 0:
        tokens = logits.argmax(-1)[lines]
    else:
        whole, rest = probabilities.tensor_split([vocabulary // _BLOCK * _BLOCK], dim=1)
        sums = torch.cat([whole.unflatten(1, (whole.shape[1] // _BLOCK, _BLOCK)).sum(-1), rest.sum(-1, True)], dim=1)
        blocks, shares = _invert(sums[lines], 1 - uniforms[:, None])
        candidates = blocks * _BLOCK + torch.arange(_BLOCK, device=logits.device)
        exists = candidates < vocabulary
        within = probabilities[lines[:, None], candidates.clamp_(max=vocabulary - 1)] * exists
        tokens = candidates.gather(1, _invert(within, shares)[0])[:, 0]
    return tokens, probabilities[lines, tokens].log()


def _invert(weights: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """The column in which each share of its row's sum falls, and how far into it.

    A share is in (0, 1], so that the column found always has a weight.
    """
    ends = weights.cumsum(-1, dtype=torch.float64)
    points = shares * ends[:, -1:]
    columns = torch.searchsorted(ends, points).clamp_(max=weights.shape[1] - 1)
    return columns, (1 - (ends.gather(1, columns) - points) / weights.gather(1, columns)).clamp_(1e-12, 1 - 1e-12)


class Graphs:
    """CUDA graphs in one pool of memory. Work runs as it is when it first comes, which warms its kernels up."""

    def __init__(self) -> None:
        self.stream = torch.cuda.Stream()
        self.clear()

    def clear(self) -> None:
        self.graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}
        self.pool, self.most_rows = torch.cuda.graph_pool_handle(), 0

    def run(self, name: Hashable, rows: int, work: Callable[[], None]) -> None:
        if graph := self.graphs.get((name, rows)):
            graph.replay()
            return
        work()
        if rows > self.most_rows:  # narrower graphs can reuse a wider one's memory, and not the other way round
            self.clear()
            self.most_rows = rows
        torch.cuda.empty_cache()  # which the allocator cannot do during a capture
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self.stream):
            graph.capture_begin(self.pool, capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        self.graphs[name, rows] = graph


class DecodingStep:
    """`advance` runs each row's latest token, and `draw` samples its next. Rows beyond those in use idle at place 0."""

    def __init__(self, layers: MergedLayers | TrainersLayers, cache: Cache, captures: bool) -> None:
        self.layers, self.cache, self.graphs = layers, cache, Graphs() if captures else None
        device, head = cache.device, layers.network.head
        # For each row: its latest token, that token's place in its slot, its last place, and its slot's first position.
        self.table = torch.zeros(4, 0, dtype=torch.int64, device=device)
        self.states = torch.zeros(0, head.in_features, dtype=head.weight.dtype, device=device)
        self.cursor = torch.zeros(1, dtype=torch.int64, device=device)  # the passes since `begin`

    def grow_to(self, size: CacheSize) -> None:
        if (size := CacheSize(*map(max, self.cache.size, size))) == self.cache.size:
            return
        if self.graphs:
            self.graphs.clear()
        self.cache.grow_to(size)
        more = size.rows - len(self.states)
        self.table = torch.cat([self.table, self.table.new_zeros(4, more)], dim=1)
        self.states = torch.cat([self.states, self.states.new_zeros(more, self.states.shape[1])])
        self.uniforms = torch.zeros(MOST_PASSES, size.rows, dtype=torch.float64, device=self.cache.device)
        self.drawn = torch.zeros(MOST_PASSES, size.rows, 2, device=self.cache.device)  # tokens and their log-probs

    def resize(self, size: CacheSize) -> None:
        """Takes exactly this size, while no row is in use."""
        if size != self.cache.size:
            self.cache.clear()
            self.table, self.states = self.table[:, :0], self.states[:0]
            self.grow_to(size)

    def seat(self, first: int, states: Tensor, entries: list[tuple[int, int, int]]) -> None:
        """Adds rows after their prefill, each with its next place, its last place and its slot's first position."""
        rows = slice(first, first + len(entries))
        self.states[rows], self.table[1:, rows] = states, to_device(entries, self.cache.device).T

    def keep(self, count: int, movers: list[int], gaps: list[int], length: int) -> None:
        """Leaves the first rows in use, once others of at most this length have moved into the gaps among them."""
        if gaps:
            old, new = to_device([movers, gaps], self.cache.device)
            self.cache.move_rows(old, new, length)
            self.table[:, new] = self.table[:, old]
        self.table[:, count:].zero_()

    def begin(self, uniforms: np.ndarray) -> None:
        """Takes the random numbers of the next passes, [passes, rows]."""
        self.uniforms[: len(uniforms), : uniforms.shape[1]] = to_device(uniforms, self.cache.device)
        self.cursor.zero_()

    def advance(self, rows: int, layout_of: LayoutOf, branches: Branches | None = None) -> None:
        self._run("advance", rows, partial(self._advance, rows, layout_of, branches))

    def draw(self, rows: int, decoding: Decoding, branches: Branches | None = None) -> None:
        self._run(decoding, rows, partial(self._draw, rows, decoding, branches))

    def _run(self, name: Hashable, rows: int, work: Callable[[], None]) -> None:
        return self.graphs.run(name, rows, work) if self.graphs else work()

    def _advance(self, rows: int, layout_of: LayoutOf, branches: Branches | None) -> None:
        tokens, places, last_places, starts = self.table[:, :rows]
        layout, positions = layout_of(places, starts), starts + places
        if branches:
            states = self.layers.states(
                tokens[branches.leaders], positions[branches.leaders], OnBranches(layout, branches)
            )[branches.of_row]
        else:
            states = self.layers.states(tokens, positions, layout)
        self.states[:rows] = states
        places.add_(1).clamp_max_(last_places)  # a row that has ended runs on until the host has seen that

    def _draw(self, rows: int, decoding: Decoding, branches: Branches | None) -> None:
        logits = self.layers.logits(self.states[branches.leaders] if branches else self.states[:rows])
        uniforms = self.uniforms.index_select(0, self.cursor)[0, :rows]
        tokens, logprobs = pick_tokens(logits, uniforms, decoding, branches.of_row if branches else None)
        self.table[0, :rows] = tokens
        self.drawn[:, :rows].index_copy_(0, self.cursor, torch.stack([tokens.float(), logprobs], dim=-1)[None])
        self.cursor.add_(1)

    def fetch(self, passes: int, rows: int) -> Callable[[], np.ndarray]:
        """Starts to copy what was drawn since `begin`. The function waits for that, and for no later work."""
        drawn = self.drawn[:passes, :rows].to("cpu", non_blocking=True, copy=True)
        if self.drawn.is_cpu:
            return drawn.numpy
        (copied := torch.cuda.Event()).record()

        def when_copied() -> np.ndarray:
            copied.synchronize()
            return drawn.numpy()

        return when_copied
