"""Lays responses end to end behind one copy of their prompt, and splits a batch into micro-batches."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from grpo_cli.records import Span


@dataclass(frozen=True)
class Block:
    """A prompt, or `count` responses of one length that follow it."""

    length: int
    count: int = 1
    is_prompt: bool = False


@dataclass(frozen=True)
class Packed:
    ids: list[int]
    positions: list[int]
    blocks: list[Block]
    predictors: list[int]  # for each token to predict, in the order of the spans, the place that predicts it


def _by_group(spans: Sequence[Span]) -> list[list[int]]:
    members = defaultdict(list)
    for index, span in enumerate(spans):
        members[span.group].append(index)
    return [sorted(indices, key=lambda index: len(spans[index].ids)) for indices in members.values()]


def pack(spans: Sequence[Span]) -> Packed:
    """A response's last token predicts nothing, so it is not run. Its first is predicted by the prompt's last."""
    ids: list[int] = []
    positions: list[int] = []
    blocks = []
    predictors: list[list[int]] = [[] for _ in spans]
    for members in _by_group(spans):
        prompt = spans[members[0]].prompt_ids
        ids += prompt
        positions += range(len(prompt))
        blocks.append(Block(len(prompt), is_prompt=True))
        prompt_end = len(ids) - 1
        for index in members:
            inputs = spans[index].ids[:-1]
            predictors[index] = [prompt_end, *range(len(ids), len(ids) + len(inputs))][spans[index].start :]
            ids += inputs
            positions += range(len(prompt), len(prompt) + len(inputs))
        lengths = itertools.groupby(len(spans[index].ids) - 1 for index in members)
        blocks += [Block(length, len(list(run))) for length, run in lengths if length]
    return Packed(ids, positions, blocks, [place for places in predictors for place in places])


def micro_batches(spans: Sequence[Span], limit: int, ranks: int = 1) -> list[list[int]]:
    """Indices of spans, balanced by tokens, in a multiple of `ranks` batches of which some may be empty.

    A group is split only where it is over the limit, or where a rank would otherwise have no work. A response is never
    split: one longer than the limit runs alone.
    """
    pieces: list[tuple[int, list[int]]] = []
    groups = _by_group(spans)
    for members in groups:
        shares = math.ceil(ranks / len(groups))
        prompt = len(spans[members[0]].prompt_ids)
        costs = [(len(spans[index].ids) - 1, [index]) for index in members]
        pieces += [(prompt + cost, indices) for cost, indices in _balance(costs, limit - prompt, shares) if indices]
    return [sorted(indices) for _, indices in _balance(pieces, limit, ranks)]


def _balance(items: list[tuple[int, list[int]]], limit: int, multiple: int) -> list[tuple[int, list[int]]]:
    """Largest first, each into the lightest bin, with more bins whenever that one would overflow."""
    limit = max(limit, 1)
    count = math.ceil(sum(min(cost, limit) for cost, _ in items) / (limit * multiple)) * multiple
    bins: list[tuple[int, list[int]]] = [(0, [])] * count
    for cost, indices in sorted(items, key=lambda item: -item[0]):
        lightest = min(range(len(bins)), key=lambda place: bins[place][0], default=None)
        if lightest is None or (bins[lightest][1] and cost and bins[lightest][0] + cost > limit):
            lightest = len(bins)
            bins += [(0, [])] * multiple
        bins[lightest] = (bins[lightest][0] + cost, bins[lightest][1] + indices)
    return bins


def padded_batches(spans: Sequence[Span], limit: int) -> list[list[int]]:
    """Indices of spans of similar length, in batches of at most `limit` tokens with their padding."""
    batches: list[list[int]] = []
    lengths = [len(span.prompt_ids) + len(span.ids) - 1 for span in spans]
    for index in sorted(range(len(spans)), key=lambda index: -lengths[index]):
        if batches and (len(batches[-1]) + 1) * lengths[batches[-1][0]] <= limit:
            batches[-1].append(index)
        else:
            batches.append([index])
    return batches
