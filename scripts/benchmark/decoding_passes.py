"""Counts the decoding passes and sampled tokens at each bound on staleness, at the default sizes.

The scheduler is the real one. Its engine replays the lengths that SmolLM2-135M-Instruct gave on GSM8K.
"""

import argparse
import json
import random
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from measuring import HERE
from replay import Recorded, ReplayEngine, replayed, task_of

from grpo_cli.config.compose import compose
from grpo_cli.system.files import read_rows
from grpo_cli.tasks.selection import Selector
from grpo_cli.training.loop import sampled_tokens

LENGTHS = HERE / "gsm8k-lengths.json"
BOUNDS = 0, 1, 2  # pace=exact, pace=fast and one step more
ROWS = {"grpo": (256, 512), "dapo": (256, 1024)}  # one step's responses, and what the memory plan asks of a GPU


@dataclass(frozen=True)
class Counts:
    passes: float  # for each thousand trained tokens
    occupancy: float
    read_again: float  # tokens, for each sampled one
    staleness: float
    length_ratio: float  # of the mean length in the batches to that of all groups that were begun
    over_least: float  # sampled tokens for each kept group, over what keeping every mixed group would take


def count(groups: list[Recorded], rows: int, steps: int, *arguments: str) -> Counts:
    config, engine = compose([*arguments, f"train.steps={steps}"]), ReplayEngine(groups, rows)
    batches, waiting = [], 0
    with replayed(config, engine) as sample:
        for step in range(1, steps + 1):
            batch, position = sample(step)
            batches.append(batch)
            waiting += position.tokens_ahead
    order = Selector([task_of(groups)], config.seed, {})
    begun = [order.problem(group).row for group in range(position.state["position"])]
    sampled, kept = sum(map(sampled_tokens, batches)) + waiting, [group for batch in batches for group in batch.kept]
    trained = sum(episode.length for group in kept for episode in group.episodes)
    useful = sum(len(set(groups[row].verdicts)) > 1 for row in begun) if "algo=dapo" in arguments else len(begun)
    whole = [length for row in begun for length in groups[row].lengths]
    in_batches = [episode.length for batch in batches for group in batch.sampled for episode in group.episodes]
    return Counts(
        1000 * sum(batch.metrics["sampling/decode_passes"] or 0 for batch in batches) / trained,
        fmean(batch.metrics["sampling/occupancy"] for batch in batches if batch.metrics["sampling/occupancy"]),
        engine.read_again / sampled,
        fmean(batch.metrics["sampling/staleness/mean"] for batch in batches),
        fmean(in_batches) / fmean(whole),
        (sampled / len(kept)) / (sum(whole) / useful) - 1,
    )


def record(samples: Path) -> None:
    """Keeps the lengths of a `grpo rollout`'s samples.jsonl."""
    lengths = defaultdict(list)
    for row in read_rows(samples):
        lengths[row["group"]].append(len(row["completion_ids"]))
    LENGTHS.write_text("[\n" + ",\n".join(map(json.dumps, lengths.values())) + "\n]\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--mixed", type=float, default=0.5, help="the share of groups with right and wrong responses")
    parser.add_argument("--record", type=Path, help="a samples.jsonl whose lengths replace the stored ones")
    options = parser.parse_args()
    if options.record:
        record(options.record)
    draw = random.Random(0)
    lengths = json.loads(LENGTHS.read_text()) * 100
    groups = [Recorded(own, [draw.random() < options.mixed] + [False] * (len(own) - 1)) for own in lengths]
    columns = ["Algorithm", "Rows", "Staleness bound", "Passes per 1,000 trained tokens", "Against exact", "Occupancy"]
    columns += ["Tokens over the least", "Tokens read again", "Mean staleness", "Length in batches / begun"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for algo, widths in ROWS.items():
        for rows in widths:
            found = [count(groups, rows, options.steps, f"algo={algo}", f"rollout.staleness={n}") for n in BOUNDS]
            for bound, own in zip(BOUNDS, found, strict=True):
                print(
                    f"| `{algo}` | {rows:,} | {bound} | {own.passes:.2f} | {own.passes / found[0].passes:.2f} "
                    f"| {own.occupancy:.0%} | {own.over_least:.1%} | {own.read_again:.0%} | {own.staleness:.2f} "
                    f"| {own.length_ratio:.3f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
