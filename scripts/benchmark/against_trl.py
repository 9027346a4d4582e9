"""Runs this trainer and TRL in turn on the same work. On CUDA both sample with vLLM, if it is installed."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from measuring import HERE, Measurement, Work, measure, run_ours, write_questions
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from trl_common import CUDA, VLLM

from grpo_cli.model.kernels.linear import product
from grpo_cli.system.packages import installed_version

TRL = "trl==1.21.0"


def trl_python(environment: Path) -> Path:
    """This Python if it has that TRL, or else one with it from PyPI, and the same torch and transformers as ours."""
    if f"trl=={installed_version('trl')}" == TRL:
        return Path(sys.executable)
    python = environment / "bin" / "python"
    if not (environment / "bin" / "trl").exists():
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
        packages = [TRL, "peft", f"torch=={torch.__version__.split('+')[0]}", *["vllm"] * VLLM]
        subprocess.run(
            [python, "-m", "pip", "install", "-q", "-c", HERE.parents[1] / "constraints.txt", *packages], check=True
        )
    return python


def product_rate() -> float:
    """FLOP/s of a large matrix product, by the faster of torch's default kernel and ours."""
    size = 8192 if CUDA else 2048
    matrix = torch.randn(size, size, device="cuda" if CUDA else "cpu", dtype=torch.bfloat16 if CUDA else torch.float32)
    times = []
    for multiply in [torch.nn.functional.linear, product] * 8:
        start = time.perf_counter()
        multiply(matrix, matrix)[0, 0].item()
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)


def step_flops(work: Work, run: Path, step: int) -> float:
    """The base's products that a step needs: sampling, a forward pass, and a backward pass with frozen weights."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(work.model))
    head = model.get_output_embeddings().weight.numel()
    layers = sum(m.weight.numel() for m in model.get_decoder().modules() if isinstance(m, torch.nn.Linear))
    rows = [json.loads(line) for line in (run / "samples" / f"step-{step}.jsonl").read_text().splitlines()]

    def one_pass(rows: list[dict[str, Any]]) -> int:
        prompts = sum({row["group"]: len(row["prompt_ids"]) for row in rows}.values())
        responses = sum(len(row["completion_ids"]) for row in rows)
        return 2 * ((prompts + responses) * layers + responses * head)

    return one_pass(rows) + 2 * one_pass([row for row in rows if row["advantage"]])


def compare(name: str, ours: list[Any], trl: list[Any], figure: Callable[[Any], float], invert: bool = False) -> None:
    a, b = [figure(step) for step in ours], [figure(step) for step in trl]
    ratios = [x / y if invert else y / x for x, y in zip(a, b, strict=True)]
    spread = f" ({min(ratios):.2f} to {max(ratios):.2f})" * (len(ratios) > 1)
    middle = statistics.median
    print(f"| {name} | {middle(a):.2f} | {middle(b):.2f} | {middle(ratios):.2f}{spread} |")


def report(ours: Measurement, trl: Measurement) -> None:
    mixed, tied = (ours.steps[1::2], trl.steps[1::2]), (ours.steps[2::2], trl.steps[2::2])  # the first warms up
    device = torch.cuda.get_device_name() if CUDA else "A CPU"
    print(
        f"{device}, with torch {torch.__version__} and {TRL}. {'Both sample with' if VLLM else 'Neither uses'} vLLM.\n"
    )
    print("| | grpo | TRL | ratio (range) |\n|---|---|---|---|")
    compare("Step, s", *mixed, lambda step: step["step_time"])
    compare("Sampling, s", *mixed, lambda step: step["time/sample"])
    compare("Update, s", *mixed, lambda step: step["update"])
    compare("Update with half of the groups tied, s", *tied, lambda step: step["update"])
    compare("Sampled tokens per second of step", *mixed, lambda step: step["tokens"] / step["step_time"], invert=True)
    compare("Peak host memory, GiB", [ours], [trl], lambda run: run.peak_gib, invert=True)
    if CUDA:
        compare("Update's GPU memory above weights and engine, GiB", *mixed, lambda s: s["memory/update_gib"], True)


def report_critic(ppo: Measurement, ours: Measurement) -> None:
    print(f"\nPPO's peak host memory: {ppo.peak_gib:.2f} GiB, {ppo.peak_gib / ours.peak_gib:.2f} of GRPO's.")
    if CUDA:
        print(f"PPO's update takes {ppo.steps[-1]['memory/update_gib']:.2f} GiB of GPU memory.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="openai/gsm8k:main@train", help="GSM8K's training questions")
    parser.add_argument("--trl-env", type=Path, default=Path(".venv-trl"), help="made if it is not there")
    parser.add_argument("--repeats", type=int, default=3)
    for name in ("model", "prompts", "max_new_tokens"):
        parser.add_argument(f"--{name.replace('_', '-')}", type=type(getattr(Work, name)), default=getattr(Work, name))
    options = parser.parse_args()
    work = Work(options.model, options.prompts, max_new_tokens=options.max_new_tokens, steps=1 + 2 * options.repeats)
    python = trl_python(options.trl_env.absolute())
    as_chat = bool(AutoTokenizer.from_pretrained(work.model).chat_template)
    sampler = [] if VLLM else ["sampler=transformers"]
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        data = write_questions(options.data, work.prompts, scratch / "questions.jsonl", as_chat)
        ours = run_ours(work, data, scratch / "ours", *sampler)
        command = [python, HERE / "trl_side.py", json.dumps(asdict(work)), data, scratch / "trl"]
        trl = measure([str(part) for part in command], scratch / "trl")
        report(ours, trl)
        report_critic(run_ours(replace(work, steps=3), data, scratch / "ppo", "algo=ppo", *sampler), ours)
        rates = [step_flops(work, scratch / "ours", step["step"]) / step["step_time"] for step in ours.steps[1::2]]
    rate, peak = statistics.median(rates), product_rate()
    print(f"A step runs at {rate / 1e9:.0f} GFLOP/s, {rate / peak:.0%} of a large product's {peak / 1e9:.0f}.")


if __name__ == "__main__":
    main()
