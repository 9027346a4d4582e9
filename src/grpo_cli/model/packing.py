"""Lays responses end to end behind one copy of their prompt, and splits a batch into micro-batches."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from grpo_cli.records import TokenIds, TokenSequence, token_array

_SHORTEST_PREFIX = 8  # a shorter one saves less than its own call of the attention costs


@dataclass(frozen=True)
class Block:
    """The prefix that all prompts share, the rest of a prompt, or `count` responses of one length that follow it."""

    length: int
    count: int = 1
    is_prompt: bool = False
    is_prefix: bool = False

    @property
    def is_response(self) -> bool:
        return not (self.is_prompt or self.is_prefix)


@dataclass(frozen=True)
class Packed:
    """The input of one packed pass."""

    ids: np.ndarray
    positions: np.ndarray
    blocks: list[Block]
    predictors: np.ndarray  # for each token to predict, in the order of the sequences, the place that predicts it


def _by_group(sequences: list[TokenSequence]) -> list[list[int]]:
    members = defaultdict(list)
    for index, sequence in enumerate(sequences):
        members[sequence.group, sequence.prompt_ids].append(index)
    return [sorted(indices, key=lambda index: len(sequences[index].ids)) for indices in members.values()]


def shared_prefix(prompts: list[TokenIds]) -> TokenIds:
    """The tokens that all prompts begin with, such as a system prompt or solved examples. Each keeps its last token."""
    first, last = min(prompts), max(prompts)  # what these two share, all between them do
    longest = min(map(len, prompts)) - 1
    length = next((place for place in range(longest) if first[place] != last[place]), longest)
    return first[:length] if len(prompts) > 1 and length >= _SHORTEST_PREFIX else ()


def _at(values: np.ndarray, places: Sequence[int]) -> np.ndarray:
    return values[places.start : places.stop : places.step] if isinstance(places, range) else values[np.asarray(places)]


def target_ids(sequences: list[TokenSequence]) -> np.ndarray:
    return np.concatenate([_at(np.asarray(each.ids), each.targets) for each in sequences], dtype=np.int64)


def pack(sequences: list[TokenSequence]) -> Packed:
    """Lays the sequences end to end, each group's behind one copy of its prompt, and all behind their shared prefix.

    A response's last token predicts nothing, so it is not run. Its first is predicted by the prompt's last.
    """
    groups = _by_group(sequences)
    prefix = shared_prefix([sequences[members[0]].prompt_ids for members in groups])
    ids, positions = token_array(prefix), [np.arange(len(prefix))]
    blocks = [Block(len(prefix), is_prefix=True)] if prefix else []
    predictors = [np.arange(0)] * len(sequences)
    for members in groups:
        prompt = sequences[members[0]].prompt_ids
        ids.extend(prompt[len(prefix) :])
        positions.append(np.arange(len(prefix), len(prompt)))
        blocks.append(Block(len(prompt) - len(prefix), is_prompt=True))
        prompt_end = len(ids) - 1
        for index in members:
            inputs = sequences[index].ids[:-1]
            places = np.arange(len(ids) - 1, len(ids) + len(inputs))
            places[0] = prompt_end
            predictors[index] = _at(places, sequences[index].targets)
            ids += inputs
            positions.append(np.arange(len(prompt), len(prompt) + len(inputs)))
        lengths = itertools.groupby(len(sequences[index].ids) - 1 for index in members)
        blocks += [Block(length, len(list(run))) for length, run in lengths if length]
    return Packed(np.array(ids, np.int64), np.concatenate(positions), blocks, np.concatenate(predictors))


def micro_batches(sequences: list[TokenSequence], limit: int, ranks: int = 1) -> list[list[int]]:
    """Indices of sequences, balanced by tokens, in a multiple of `ranks` batches of which some may be empty.

    A group is split only where it is over the limit, or where a rank would otherwise have no work. A response is never
    split: one longer than the limit runs alone.
    """
    pieces: list[tuple[int, list[int]]] = []
    groups = _by_group(sequences)
    for members in groups:
        shares = math.ceil(ranks / len(groups))
        prompt = len(sequences[members[0]].prompt_ids)
        costs = [(len(sequences[index].ids) - 1, [index]) for index in members]
        pieces += [(prompt + cost, indices) for cost, indices in _balance(costs, limit - prompt, shares) if indices]
    return [sorted(indices) for _, indices in _balance(pieces, limit, ranks)]


def _balance(items: list[tuple[int, list[int]]], limit: int, multiple: int) -> list[tuple[int, list[int]]]:
    """Puts (cost, indices) items into bins: largest first, each into the lightest, with more bins on overflow."""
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


def padded_batches(sequences: list[TokenSequence], limit: int) -> list[list[int]]:
    """Indices of sequences, in batches for a padded pass."""
    return by_length([len(sequence.prompt_ids) + len(sequence.ids) - 1 for sequence in sequences], limit)


def by_length(lengths: list[int], limit: int) -> list[list[int]]:
    """Indices of rows of similar length, in batches of at most `limit` tokens with their padding, or of one row."""
    batches: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if batches and (len(batches[-1]) + 1) * lengths[batches[-1][0]] <= limit:
            batches[-1].append(index)
        else:
            batches.append([index])
    return batches
