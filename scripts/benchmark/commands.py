"""The time and peak memory of each feature, through the command that users call, on a small input and a large one.

The models are tiny and random, so that what is measured is grpo's own work. Nothing is downloaded.
"""

import argparse
import json
import random
import re
import shlex
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from measuring import HERE, Cost, cost_of

from grpo_cli.system import files
from grpo_cli.system.packages import installed_version


@dataclass(frozen=True)
class Size:
    rows: int  # of a data file
    responses: int  # for a reward that reads text. Others get a hundredth as many
    prompts: int  # of 8 responses each, in a step
    steps: int  # in a report


SIZES = {"small": Size(100, 100, 4, 100), "large": Size(1_000_000, 100_000, 256, 10_000)}
TOOL = '''
def multiply(a: int, b: int) -> int:
    """Multiplies two numbers."""
    return a * b
'''
REWARD = """
def even(completion_ids, **_):
    return [float(ids[0] % 2) for ids in completion_ids]

def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return float(solution_str.endswith(ground_truth))
"""
# A text reward's settings, and the end of a response that is right if its number is 4.
TEXT_REWARDS = {
    "math": ("reward=math", "So it is \\boxed{{\\frac{{{0}}}{{1}}}}."),
    "exact": ("reward=exact", "\\boxed{{{0}}}"),
    "regex": ("reward=regex 'reward.pattern=Total: (\\d+)'", "Total: {0}"),
    "think_format": ("reward=think_format", "</think><answer>{0}</answer>"),
    "a function": ("reward=reward.py:compute_score", "{0}"),
}


class Judge(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self) -> None:
        score = len(self.rfile.read(int(self.headers["Content-Length"]))) % 10
        choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": f"Score: {score}"}}
        body = json.dumps({"choices": [choice]})
        head = f"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
        self.wfile.write(f"{head}\r\n\r\n{body}".encode())

    def log_message(self, *_: Any) -> None:
        pass


class Bench:
    """Each case is a command line, whose inputs are made only if it is run."""

    def __init__(self, folder: Path, size: Size) -> None:
        self.folder, self.size, self.draw = folder, size, random.Random(0)
        self.words = re.findall(r"[a-z]+", (HERE.parents[1] / "README.md").read_text())
        (folder / "tool.py").write_text(TOOL)
        (folder / "reward.py").write_text(REWARD)

    def cases(self) -> Iterator[tuple[str, Callable[[], str]]]:
        size, few = self.size, max(self.size.responses // 100, 16)
        yield "--help", lambda: "--help"
        yield f"train --dry-run, {size.rows:,} rows", lambda: f"train {self.on_data} --dry-run"
        yield f"train, one step, {size.rows:,} rows", lambda: f"train {self.on_data} {self.step} rollout.prompts=4"
        yield f"rollout, {8 * size.prompts:,} responses", lambda: f"rollout {self.on_sums} reward=math"
        yield (
            f"eval, {8 * size.prompts:,} problems",
            lambda: f"eval {self.on_sums} data.eval=sums.jsonl",
        )
        yield (
            f"tools, {8 * size.prompts:,} episodes",
            lambda: f"rollout {self.on_sums} model.name=caller tools=tool.py:multiply",
        )
        yield "a resume, and one step", lambda: self.training(self.copy_of_a_run(), steps=3)
        yield "export", lambda: f"export {self.run} --to exported"
        yield "export --merge", lambda: f"export {self.run} --to merged --merge"
        yield f"report, {size.steps:,} steps", lambda: f"report {self.long_run()}"
        own = f"eval --completions, a step's {8 * size.prompts:,} samples"
        yield own, lambda: f"eval --completions {self.run}/samples/step-1.jsonl reward=math"
        for name, (settings, ending) in TEXT_REWARDS.items():
            yield self.grading(
                name, settings, size.responses, lambda n, ending=ending: self.answering(ending.format(3 + n % 2))
            )
        counted = {"completion_ids": list(range(300))}
        yield self.grading("length", "reward=length", size.responses, lambda n: self.answering(str(n)) | counted)
        options = {"choices": ["red", "green", "blue", "grey"], "answer": "B"}
        yield self.grading(
            "choice", "reward=choice", size.responses, lambda n: self.answering(f"Answer: {'AB'[n % 2]}") | options
        )
        program = "```python\ndef add(a, b):\n    return a + b + {}\n```"
        tests = {"test_list": ["assert add(1, 2) == 3", "assert add(-1, 1) == 0"]}
        yield self.grading("code", "reward=code", few, lambda n: self.answering(program.format(n % 2)) | tests)
        yield self.grading("judge", f"reward=judge {self.judge}", few, lambda n: self.answering(str(n)))
        yield self.grading("model", "reward=model reward.model=classifier", few, lambda n: self.answering(str(n)))
        if installed_version("reasoning-gym"):
            gym = "data=reasoning_gym:chain_sum reward=reasoning_gym"
            yield f"reasoning_gym, {8 * size.prompts:,} responses", lambda: f"rollout {self.sampling} {gym}"

    def grading(self, name: str, settings: str, count: int, row: Callable[[int], Any]) -> tuple[str, Callable[[], str]]:
        def command() -> str:
            rows = (row(n) | {"prompt": f"Problem {n // 4}: what is 2 + 2?"} for n in range(count))
            return f"eval --completions {self.write('responses.jsonl', rows)} {settings}"

        return f"{name}, {count:,} responses", command

    def prose(self, words: int) -> str:
        return " ".join(self.draw.choices(self.words, k=words))

    def answering(self, ending: str) -> dict[str, Any]:
        text = f"{'<think>' * ('</think>' in ending)}{self.prose(250)}.\n{ending}"
        return {"completion": text, "answer": "4"}

    def write(self, name: str, rows: Iterable[Any]) -> str:
        files.write_rows(self.folder / name, rows)
        return name

    def sums(self, name: str, count: int) -> str:
        rows = ({"question": f"{self.prose(20)}. What is {n} + 1?", "answer": str(n + 1)} for n in range(count))
        return self.write(name, rows)

    @cached_property
    def on_data(self) -> str:
        return f"{self.sampling} data.train={self.sums('data.jsonl', self.size.rows)}"

    @cached_property
    def on_sums(self) -> str:
        return f"{self.sampling} data.train={self.sums('sums.jsonl', 8 * self.size.prompts)} eval.every=0"

    @property
    def sampling(self) -> str:
        return f"model.name=model sampler=transformers rollout.max_new_tokens=64 rollout.prompts={self.size.prompts}"

    step = "reward=reward.py:even reward.correct=null train.steps=1 eval.every=0"

    @cached_property
    def run(self) -> str:
        self.cost(self.training("trained", steps=2))
        return "trained"

    def training(self, run: str, steps: int) -> str:
        return f"train {self.on_sums} {self.step} train.steps={steps} run.dir={run}"

    def copy_of_a_run(self, name: str = "resumed") -> str:
        shutil.copytree(self.folder / self.run, self.folder / name)
        return name

    def long_run(self) -> str:
        """A run's first step, many times over with noise."""
        run, steps = self.copy_of_a_run("long"), self.size.steps
        first = files.read_rows(self.folder / run / "metrics.jsonl")[0]
        noisy = ({k: v * self.draw.uniform(0.5, 1) for k, v in first.items() if type(v) is float} for _ in range(steps))
        self.write(
            f"{run}/metrics.jsonl", (first | row | {"step": n, "num_tokens": n} for n, row in enumerate(noisy, 1))
        )
        shutil.copy(self.folder / run / "samples/step-2.jsonl", self.folder / run / f"samples/step-{steps}.jsonl")
        return run

    @cached_property
    def judge(self) -> str:
        ThreadingHTTPServer.request_queue_size = 1024
        server = ThreadingHTTPServer(("127.0.0.1", 0), Judge)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        return f"reward.judge_url=http://127.0.0.1:{server.server_port}/v1 reward.judge_model=m reward.rubric=Right."

    def cost(self, arguments: str) -> Cost:
        return cost_of([sys.executable, "-m", "grpo_cli", *shlex.split(arguments)], self.folder / "log", self.folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--only", default="", help="a regular expression for the cases' names")
    parser.add_argument("--keep", type=Path, help="a new folder in which the inputs and results stay")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if not options.json:
        print("| Case | Seconds | CPU seconds | Peak MiB |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as temporary:
        for size in options.sizes:
            (folder := (options.keep or Path(temporary)).absolute() / size).mkdir(parents=True)
            cost_of([sys.executable, str(HERE / "tiny_models.py")], folder / "log", folder)
            bench = Bench(folder, SIZES[size])
            for name, command in bench.cases():
                if re.search(options.only, name):
                    cost = bench.cost(command())
                    row = f"| {name} | {cost.seconds:.1f} | {cost.cpu_seconds:.1f} | {cost.peak_mib:,.0f} |"
                    print(json.dumps({"case": name, "size": size} | asdict(cost)) if options.json else row, flush=True)


if __name__ == "__main__":
    main()
