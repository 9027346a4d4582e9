"""One evaluation, the same for `grpo eval` and before, during and after training."""

from dataclasses import asdict
from typing import Any

from grpo_cli.config.schema import Config
from grpo_cli.engines.protocol import Decoding
from grpo_cli.evaluation.summary import summarise
from grpo_cli.records import Group, Problem
from grpo_cli.rollout.turn_loop import Generator, Order
from grpo_cli.seeds import derive_seed


def evaluate(generator: Generator, problems: list[Problem], config: Config) -> tuple[dict[str, Any], list[Group]]:
    """Its seeds are its own and do not depend on the step, so it draws nothing from training's randomness."""
    settings = config.eval
    decoding = Decoding(config.eval_temperature, settings.top_p, settings.top_k)
    orders = [
        Order(index, problem, settings.samples, derive_seed(config.seed, "eval", index))
        for index, problem in enumerate(problems)
    ]
    groups = generator.groups(orders, decoding, config.eval_max_new_tokens)
    sampling = asdict(decoding) | {"max_new_tokens": config.eval_max_new_tokens}
    return summarise(groups, config) | {"sampling": sampling}, groups
