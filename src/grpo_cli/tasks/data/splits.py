"""The held-out split and the evaluation subset, each fixed by a seed."""

import hashlib
import heapq
from collections.abc import Callable

from grpo_cli.errors import UsageError
from grpo_cli.records import Problem
from grpo_cli.seeds import derive_seed
from grpo_cli.tasks.data.problems import prompt_key

MAX_HELD_OUT = 1000


def _lottery(seed: int) -> Callable[[str], bytes]:
    """Gives each prompt a random ticket by its content, so that adding or reordering rows moves few problems."""
    return lambda key: hashlib.blake2b(f"{seed}{key}".encode(), digest_size=8).digest()


def hold_out(problems: list[Problem], share: float, seed: int) -> tuple[list[Problem], list[Problem]]:
    """Training and held-out problems. Rows with one prompt stay on one side."""
    keys = [prompt_key(problem) for problem in problems]
    prompts = set(keys)
    if len(prompts) < 2:
        raise UsageError(f"{problems[0].file} has one prompt, so none can be held out. Set data.eval, or eval.every=0.")
    count = min(max(round(share * len(prompts)), 1), MAX_HELD_OUT, len(prompts) - 1)
    held = set(heapq.nsmallest(count, prompts, key=_lottery(seed)))
    sides: tuple[list[Problem], list[Problem]] = [], []
    for problem, key in zip(problems, keys, strict=True):
        sides[key in held].append(problem)
    return sides


def subset(problems: list[Problem], limit: int | None, seed: int) -> list[Problem]:
    """At most `limit` problems, in their own order."""
    if limit is None or limit >= len(problems):
        return problems
    draw = _lottery(derive_seed(seed, "subset"))
    chosen = heapq.nsmallest(limit, range(len(problems)), key=lambda index: draw(prompt_key(problems[index])))
    return [problems[index] for index in sorted(chosen)]
