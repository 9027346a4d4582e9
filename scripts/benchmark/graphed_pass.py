"""What a decoding pass of the embedded engine costs the host on a GPU. It needs none: one is pretended."""

import argparse
import copy
import itertools
import json
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from measuring import GROUP_SIZE, HERE, LIMIT, PROMPT_TOKENS, recorded_lengths
from transformers import AutoConfig, AutoModelForCausalLM

from grpo_cli.commands.build import build_model
from grpo_cli.config.compose import compose
from grpo_cli.doctor.random_model import FULL, TINY, write_model
from grpo_cli.engines.embedded.cache import Cache
from grpo_cli.engines.embedded.decoders import PackedDecoder
from grpo_cli.engines.embedded.engine import EmbeddedEngine
from grpo_cli.engines.embedded.step import DecodingStep
from grpo_cli.engines.protocol import Decoding, Request, generate_all
from grpo_cli.model import loading
from grpo_cli.model.facts import ModelFacts, read_model_facts
from grpo_cli.model.kernels.attention import VarlenLayout
from grpo_cli.system.ranks import Ranks, choose_device

STOP = 0


def requests_for(rows: int, max_tokens: int) -> list[Request]:
    draw = random.Random(0)
    return [
        Request(tuple(draw.choices(range(256), k=PROMPT_TOKENS)), GROUP_SIZE, seed, max_tokens, Decoding(1.0))
        for seed in range(0, rows, GROUP_SIZE)
    ]


class ScriptedStep(DecodingStep):
    """Runs no layer and no graph, as vLLM's model runner is left out on the other side. Rows end at given lengths."""

    decoder: PackedDecoder

    def __init__(self, network: Any, lengths: list[int]) -> None:
        width = network.head.in_features
        layers: Any = SimpleNamespace(
            network=network, states=lambda ids, *_: torch.zeros(1, width).expand(len(ids), -1)
        )
        super().__init__(layers, Cache(network.device, network.dtype), captures=False)
        self.lengths, self.scripting_seconds = itertools.cycle(lengths), 0.0

    def _run(self, *_: Any) -> None:
        pass

    def fetch(self, passes: int, rows: int) -> Callable[[], np.ndarray]:
        began = time.process_time()
        for row in self.decoder.rows:  # they are admitted in order
            if not row.passes:
                row.sample.length = next(self.lengths)
        left = np.array([row.sample.length - row.passes for row in self.decoder.rows])
        self.drawn[:passes, :rows, 0] = torch.from_numpy(np.where(np.arange(1, passes + 1)[:, None] == left, STOP, 300))
        self.scripting_seconds += time.process_time() - began
        return super().fetch(passes, rows)


def host_cost(lengths: list[int], repeats: int) -> float:
    """Microseconds of CPU for each sampled token."""
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder), TINY, (ranks := Ranks(torch.device("cpu"))).device)
        config = compose([f"model.name={folder}"])
        model = build_model(config, read_model_facts(config.model), ranks)
    engine, step = EmbeddedEngine(model, [STOP], len(lengths), merges=False), ScriptedStep(model.network, lengths)
    engine.has_slots, costs = True, []
    engine._decoder = step.decoder = PackedDecoder(step, len(lengths), {STOP}, PROMPT_TOKENS + LIMIT)
    step.decoder.runs_ahead = True
    for _ in range(1 + repeats):
        requests, step.scripting_seconds, began = requests_for(len(lengths), LIMIT), 0.0, time.process_time()
        groups = generate_all(engine, requests)
        costs.append(1e6 * (time.process_time() - began - step.scripting_seconds) / sum(lengths))
        if [len(turn.ids) for turns in groups for turn in turns] != lengths:
            sys.exit("The embedded engine did not give the scripted lengths.")
    return round(statistics.median(costs[1:]), 2)


def counts_on_the_card(rows: int) -> dict[str, float]:
    """At Qwen2.5-0.5B's size, without values. Views are no operations, since they start no kernel."""
    sys.path.append(str(HERE.parents[1] / "tests"))
    from support.pretend_cuda import counts, install

    install(has_values=False)
    ranks, shape = Ranks(choose_device()), AutoConfig.for_model("qwen2", **asdict(FULL))

    def without_weights(facts: ModelFacts, config: Any, dtype: torch.dtype) -> Any:
        with ranks.device:
            return AutoModelForCausalLM.from_config(config, dtype=dtype)

    loading.load_base, loading.choose_path = without_weights, lambda policy, *_: policy.use_layout(VarlenLayout)
    EmbeddedEngine._prove = lambda _: None  # which needs values
    model = build_model(compose(), ModelFacts("random", copy.deepcopy(shape), None, [], Path()), ranks)
    engine = EmbeddedEngine(model, [], rows, PROMPT_TOKENS + LIMIT)
    generate_all(engine, requests_for(rows, 32))  # which captures the graphs
    engine.take_usage()
    counts.waits.clear()
    generate_all(engine, requests_for(rows, 32))
    waits, decoder = counts.waits.total() / engine.take_usage().passes, engine._decoder
    counts.operations.clear()
    with torch.inference_mode():
        decoder.step._advance(rows, decoder._layout(0), None)
    return {"pass_operations": counts.operations.total(), "waits_per_pass": round(waits, 3)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", type=int, default=48)
    parser.add_argument("--longest", type=int, default=LIMIT)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    lengths = recorded_lengths(options.groups, options.longest)
    print(json.dumps({"embedded": host_cost(lengths, options.repeats)} | counts_on_the_card(len(lengths))))
