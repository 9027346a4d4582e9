"""Microseconds of the host's CPU for each sampled token, here and through `LLM.generate` as in TRL.

At a small model's size a GPU waits for this. vLLM's real asynchronous scheduler runs, with the model stubbed out: each
row replays the length of a real response to GSM8K. `embedded` is from graphed_pass.py, and `step` from host_step.py.
It needs no GPU, but the environment of `scripts/test.sh`.
"""

import argparse
import contextlib
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from measuring import GROUP_SIZE, HERE, LIMIT, PROMPT_TOKENS, recorded_lengths

from grpo_cli.commands.build import build_model
from grpo_cli.commands.planning import Demand, plan_for
from grpo_cli.config.compose import compose
from grpo_cli.doctor.random_model import TINY, write_model
from grpo_cli.engines.protocol import Decoding, Repetition, Request, generate_all, stop_strings
from grpo_cli.engines.vllm_local import VllmEngine
from grpo_cli.engines.vllm_params import sampling_fields
from grpo_cli.model.facts import ModelFacts, read_model_facts
from grpo_cli.system.ranks import Ranks

Rows = list[tuple[list[int], list[float]]]  # each row's tokens and log-probs


class ScriptedModel:
    """Stands in for vLLM's worker. A row's seed is its place among the scripts, and its log-probs are all -1."""

    def __init__(self, engine: VllmEngine, scripts: list[list[int]]) -> None:
        self.scripts, self.requests = scripts, engine.core.engine_core.scheduler.requests
        self.rows: dict[str, Iterator[int]] = {}
        self.scheduled: list[str] = []
        worker = engine.engine.model_executor.driver_worker
        worker.execute_model, worker.sample_tokens = self.execute_model, self.sample_tokens

    def execute_model(self, scheduled: Any) -> Any:
        from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT

        for row in scheduled.scheduled_new_reqs:
            self.rows[row.req_id] = iter(self.scripts[row.sampling_params.seed])
        self.scheduled = list(scheduled.num_scheduled_tokens)
        return None if self.scheduled else EMPTY_MODEL_RUNNER_OUTPUT

    def sample_tokens(self, _: Any) -> Any:
        from vllm.v1.outputs import LogprobsLists, ModelRunnerOutput

        names = self.scheduled
        tokens = [[] if self.requests[name].is_prefill_chunk else [next(self.rows[name], 0)] for name in names]
        ids = np.array([each[0] if each else 0 for each in tokens])[:, None]
        logprobs = LogprobsLists(ids, np.full(ids.shape, -1, np.float32), np.ones(len(names), int))
        return ModelRunnerOutput(names, dict(zip(names, itertools.count())), tokens, logprobs)


def start_engine(folder: Path, rows: int) -> tuple[VllmEngine, ModelFacts]:
    os.environ.update(VLLM_TARGET_DEVICE="cpu", TORCHDYNAMO_DISABLE="1", GLOO_SOCKET_IFNAME="lo")
    sys.path.append(str(HERE.parents[1] / "tests"))
    from support import vllm_v2

    vllm_v2.install()
    write_model(folder, TINY, (ranks := Ranks(torch.device("cpu"))).device)
    config = compose([f"model.name={folder}", "sampler=vllm", f"sampler.vllm.max_num_seqs={rows}"])
    facts = read_model_facts(config.model)
    plan = plan_for("train", config, facts, Demand(PROMPT_TOKENS, PROMPT_TOKENS), card=None)
    engine = VllmEngine(config.sampler.vllm, facts, plan, build_model(config, facts, ranks), ranks)
    engine.update_weights(0)
    return engine, facts


def through_ours(engine: VllmEngine, requests: list[Request]) -> Rows:
    return [(list(turn.ids), list(turn.logprobs or ())) for turns in generate_all(engine, requests) for turn in turns]


def through_llm_generate(engine: VllmEngine, requests: list[Request]) -> Rows:
    """One prompt for each row and no adapter, as TRL asks. Unlike TRL it leaves out the text, which would cost more."""
    from vllm import SamplingParams

    rows = [replace(request, seed=request.seed + place) for request in requests for place in range(request.n)]
    prompts = [{"prompt_token_ids": list(row.prompt_ids)} for row in rows]
    params = [SamplingParams(**sampling_fields(row, engine.stop_ids), detokenize=False) for row in rows]
    outputs = [result.outputs[0] for result in engine.llm.generate(prompts, params, use_tqdm=False)]
    return [
        (list(each.token_ids), [step[token].logprob for token, step in zip(each.token_ids, each.logprobs, strict=True)])
        for each in outputs
    ]


def measure(engine: VllmEngine, facts: ModelFacts, lengths: list[int], repeats: int) -> dict[str, Any]:
    draw, letters = random.Random(0), facts.tokenizer.encode("the quick brown fox jumps over a lazy dog, 0123456789.\n")
    scripts = [draw.choices(letters, k=LIMIT) for _ in lengths]
    scripts = [ids[: n - 1] + facts.stop_ids[:1] if n < LIMIT else ids for ids, n in zip(scripts, lengths, strict=True)]
    ScriptedModel(engine, scripts)
    endings = {"stop": stop_strings(("</answer>", "Question:"), facts.tokenizer.decode), "repetition": Repetition(4)}
    ways: dict[str, tuple[Callable[[list[Request]], Rows], dict[str, Any]]] = {
        "ours": (partial(through_ours, engine), {}),
        "ours_pausable": (partial(through_ours, engine), {"pausable": True}),
        "ours_with_stops_and_loops": (partial(through_ours, engine), endings),
        "llm_generate": (partial(through_llm_generate, engine), {}),
    }
    costs: dict[str, list[float]] = {name: [] for name in ways}
    for _, (name, (sample, options)) in itertools.product(range(1 + repeats), ways.items()):
        requests = [  # new prompts each time, which no cache holds
            Request(tuple(draw.choices(letters, k=PROMPT_TOKENS)), GROUP_SIZE, seed, LIMIT, Decoding(1.0), **options)
            for seed in range(0, len(lengths), GROUP_SIZE)
        ]
        start = time.process_time()
        rows = sample(requests)
        costs[name].append(1e6 * (time.process_time() - start) / sum(lengths))
        if rows != [(ids, [-1.0] * len(ids)) for ids in scripts]:
            sys.exit(f"{name} did not give the scripted tokens.")
    medians = {name: round(statistics.median(each[1:]), 2) for name, each in costs.items()}  # the first warms up
    return medians | {"rows": len(lengths), "tokens": sum(lengths)}


def figures_of(script: str, *arguments: str) -> dict[str, Any]:
    """From a process of its own, since it replaces parts of torch or of grpo."""
    ran = subprocess.run([sys.executable, HERE / script, *arguments], capture_output=True, text=True, check=False)
    return json.loads(ran.stdout.splitlines()[-1]) if ran.returncode == 0 else sys.exit(ran.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", type=int, default=48, help=f"of {GROUP_SIZE} rows, all in flight at once")
    parser.add_argument("--longest", type=int, default=LIMIT, help="cuts the responses to this many tokens")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--step-size", default="32x8x360", help="prompts x responses x tokens of the whole step")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    lengths = recorded_lengths(options.groups, options.longest)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        engine, facts = start_engine(Path(folder), len(lengths))
        with contextlib.closing(engine):
            result = measure(engine, facts, lengths, options.repeats)
    result |= figures_of("graphed_pass.py", *(f"--{n}={getattr(options, n)}" for n in ("groups", "longest", "repeats")))
    step = figures_of("host_step.py", f"--size={options.step_size}", f"--steps={options.repeats}")
    if options.json:
        print(json.dumps(result | step))
        return
    print(f"{result.pop('rows')} rows, {result.pop('tokens'):,} tokens")
    print(f"An embedded pass has {result.pop('pass_operations')} operations and {result.pop('waits_per_pass')} waits")
    for name, cost in (result | {"step": step["step"]}).items():
        print(f"{name:<26}{cost:6.2f} microseconds a token, {cost / result['llm_generate']:.3f} of llm_generate")


if __name__ == "__main__":
    main()
