"""How fast data loads and the `math` reward grades."""

import argparse
import json
import resource
import tempfile
import time
from pathlib import Path

from grpo_cli.commands.scorers import start_scorers
from grpo_cli.config.compose import compose
from grpo_cli.data.problems import Needs, load_problems
from grpo_cli.graders.base import Response
from grpo_cli.system.concurrency import Background

ROWS, GROUP = 1_000_000, 8


def grade_references(sources: list[str]) -> None:
    """Each reference solution against its own answer, through one worker, in calls of a group's size."""
    config = compose(["reward.workers=1"])
    problems = [p for source in sources for p in load_problems(source, "train", config.data, Needs()).problems]
    responses = [Response(problem, problem.columns["answer"]) for problem in problems]
    with Background() as background:
        scorer = start_scorers(config, background)[None]
        start = time.perf_counter()
        calls = [responses[first : first + GROUP] for first in range(0, len(responses), GROUP)]
        scoring = [background.submit(scorer.score_responses(call)) for call in calls]
        correct = sum(bool(score.correct) for scores in scoring for score in scores.result())
        rate = len(responses) / (time.perf_counter() - start)
    print(f"{correct:,} of {len(responses):,} correct, {rate:,.0f} a second")


def load_a_million_rows() -> None:
    with tempfile.TemporaryDirectory() as temporary:
        path = Path(temporary, "rows.jsonl")
        with path.open("w") as file:
            for n in range(ROWS):
                question = f"A shop has {n} apples and sells {n % 97} of them. How many apples are left in the shop?"
                print(json.dumps({"question": question, "answer": str(n - n % 97)}), file=file)
        start = time.perf_counter()
        loaded = len(load_problems(str(path), "train", compose().data, Needs()).problems)
        seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
        print(f"{loaded:,} rows, {path.stat().st_size / 2**20:.0f} MiB: {seconds:.1f} s, {peak:.0f} MiB of memory")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", nargs="*", default=["openai/gsm8k:main@train", "openai/gsm8k:main@test"])
    grade_references(parser.parse_args().gsm8k)
    load_a_million_rows()
