"""Runs a trainer in its own process, and reads its steps and its peak memory."""

import contextlib
import itertools
import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from grpo_cli.data.sources import read_rows

HERE = Path(__file__).parent
GROUP_SIZE, PROMPT_TOKENS, LIMIT = 8, 105, 512  # of the default step on GSM8K


@dataclass(frozen=True)
class Work:
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    prompts: int = 4
    group_size: int = 8
    max_new_tokens: int = 96
    rank: int = 16
    lr: float = 1e-5
    steps: int = 1
    targets: str | list[str] = "all-linear"  # of TRL's adapter


@dataclass(frozen=True)
class Measurement:
    steps: list[dict[str, Any]]
    peak_gib: float


def recorded_lengths(groups: int, longest: int = LIMIT) -> list[int]:
    """Those of SmolLM2-135M-Instruct's responses to GSM8K, group after group."""
    recorded = itertools.cycle(json.loads((HERE / "gsm8k-lengths.json").read_text()))
    return [min(length, longest) for group in itertools.islice(recorded, groups) for length in group]


def write_questions(source: str, count: int, target: Path, as_chat: bool = True) -> Path:
    """Exactly one step's prompts, so that every step of either trainer sees the same ones."""
    with target.open("w") as file:
        for n, row in itertools.islice(read_rows(source, "train"), count):
            prompt = [{"role": "user", "content": row["question"]}] if as_chat else row["question"]
            print(json.dumps({"prompt": prompt, "tie": n % 2 == 0}), file=file)
    return target


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float  # with the children that it has waited for
    peak_mib: float  # the process's own peak resident size, plus the most seen for its children, with shared pages once


def cost_of(command: list[str], log: Path, folder: Path | None = None) -> Cost:
    """Runs the command in the folder, and ends the benchmark if it fails."""
    with log.open("w") as file:
        environment, began, children = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"}, time.perf_counter(), 0
        process = subprocess.Popen(command, stdout=file, stderr=file, env=environment, cwd=folder)
        for tick in itertools.count():
            if (ended := os.wait4(process.pid, os.WNOHANG))[0]:
                break
            with contextlib.suppress(psutil.Error):
                if tick % 50 == 25:
                    family = psutil.Process(process.pid).children(recursive=True)
                    # Between fork and exec a child shows its parent's command and memory.
                    children = max(children, sum(c.memory_full_info().pss for c in family if c.cmdline() != command))
            time.sleep(0.02)
    if ended[1]:
        sys.exit(f"{' '.join(command)} failed:\n{log.read_text()[-3000:]}")
    used = ended[2]
    return Cost(time.perf_counter() - began, used.ru_utime + used.ru_stime, used.ru_maxrss / 2**10 + children / 2**20)


def measure(command: list[str], folder: Path) -> Measurement:
    folder.mkdir(parents=True, exist_ok=True)
    cost = cost_of(command, folder / "log")
    steps = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    for step, previous in zip(steps, [{"num_tokens": 0}, *steps], strict=False):
        step["tokens"] = step["num_tokens"] - previous["num_tokens"]
        step["update"] = step["step_time"] - step.get("time/sample", 0) - step.get("time/grade", 0)
    return Measurement(steps, cost.peak_mib / 2**10)


def run_ours(work: Work, data: Path, folder: Path, *overrides: str) -> Measurement:
    settings = {
        "model.name": work.model,
        "model.lora.rank": work.rank,
        "model.lora.alpha": work.rank,
        "data.train": data,
        "reward.fn": f"{HERE / 'parity.py'}:parity",
        "rollout.prompts": work.prompts,
        "rollout.group_size": work.group_size,
        "rollout.max_new_tokens": work.max_new_tokens,
        "train.steps": work.steps,
        "train.updates": 1,
        "train.lr": work.lr,
        "eval.every": 0,
        "logger.report": "false",
        "run.dir": folder,
    }
    arguments = [f"{key}={value}" for key, value in settings.items()]
    run = measure([sys.executable, "-m", "grpo_cli", "train", *arguments, *overrides], folder)
    # step_time leaves out recording a step. The time between two steps' files leaves out nothing.
    written = [(folder / "samples" / f"step-{step['step']}.jsonl").stat().st_mtime for step in run.steps]
    for step, (start, end) in zip(run.steps[1:], itertools.pairwise(written), strict=True):
        step["step_time"] = end - start
    return run
