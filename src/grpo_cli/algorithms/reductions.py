"""A reduction is a weight per token, fixed before the batch is split. No split can then change the gradient."""

from collections import Counter
from collections.abc import Sequence


def token_weights(
    reduction: str, lengths: Sequence[int], groups: Sequence[int], max_new_tokens: int, budget: int | None
) -> list[float]:
    """The weight of each token of each response in one whole update."""
    responses, tokens = len(lengths), sum(lengths)
    group_tokens: Counter[int] = Counter()
    for group, length in zip(groups, lengths, strict=True):
        group_tokens[group] += length
    denominator = {
        "sequence_mean": lambda length, group: responses * length,
        "token_mean": lambda length, group: tokens,
        "prompt_mean": lambda length, group: len(group_tokens) * group_tokens[group],
        "sequence_sum": lambda length, group: responses,
        "constant": lambda length, group: responses * max_new_tokens,
        "budget": lambda length, group: budget,
    }[reduction]
    return [1 / denominator(length, group) for length, group in zip(lengths, groups, strict=True)]


def fill_budgets(lengths: Sequence[int], budget: int, updates: int) -> list[list[tuple[int, int]]]:
    """For each update, (response, tokens to keep) pairs that sum to the budget, while responses last."""
    queue = iter(enumerate(lengths))
    filled: list[list[tuple[int, int]]] = [[] for _ in range(updates)]
    for update in filled:
        room = budget
        while room and (item := next(queue, None)):
            index, length = item
            update.append((index, min(length, room)))
            room -= min(length, room)
    return filled
