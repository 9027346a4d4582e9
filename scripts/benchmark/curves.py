"""A run's accuracy against what it has cost, and intervals over seeds."""

import itertools
import json
import math
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev

from grpo_cli.evaluation.statistics import student
from grpo_cli.system.files import read_rows


@dataclass(frozen=True)
class Curve:
    """A run's evaluations, with what training had cost by each. Start-up, checkpoints and evaluations are left out."""

    accuracies: list[float]
    costs: dict[str, list[float]]

    @classmethod
    def read(cls, folder: Path) -> "Curve":
        rows = read_rows(folder / "metrics.jsonl")
        found = {int(file.stem[5:]): json.loads(file.read_text())["accuracy"] for file in folder.glob("eval/*.json")}
        totals = {
            "steps": list(range(len(rows) + 1)),
            "seconds": [0, *itertools.accumulate(row["step_time"] for row in rows)],
            "tokens": [0, *(row["num_tokens"] for row in rows)],
            "passes": [0, *itertools.accumulate(row["sampling/decode_passes"] or 0 for row in rows)],
        }
        totals["teacher"] = [0, *itertools.accumulate(row.get("teacher/tokens", 0) for row in rows)]
        steps = sorted(found)
        return cls(
            [found[step] for step in steps], {name: [own[step] for step in steps] for name, own in totals.items()}
        )

    def a_step_late(self) -> "Curve":
        """By steps, if the first had been spent in waiting: what a staleness of 1 costs in any case."""
        return Curve(
            [self.accuracies[0], *self.accuracies], {"steps": [0, *(step + 1 for step in self.costs["steps"])]}
        )

    def to_reach(self, target: float, cost: str) -> float | None:
        """Where the line through the evaluations first meets the target."""
        for (start, before), (end, after) in itertools.pairwise(zip(self.costs[cost], self.accuracies, strict=True)):
            if after >= target > before:
                return start + (end - start) * (target - before) / (after - before)
        return None

    def area(self, cost: str, budget: float) -> float:
        """The mean height of that line up to a budget."""
        assert self.costs[cost][-1] >= budget, "the run ends before the budget"
        total = 0.0
        for (start, before), (end, after) in itertools.pairwise(zip(self.costs[cost], self.accuracies, strict=True)):
            if (width := min(end, budget) - start) > 0:
                total += width * (before + (after - before) * width / (end - start) / 2)
        return total / budget


def interval(values: list[float]) -> tuple[float, float, float]:
    """The mean over seeds, and Student's 95% interval."""
    mean, seeds = fmean(values), len(values)
    if seeds < 2:
        return mean, math.nan, math.nan
    margin = student(seeds - 1) * stdev(values) / math.sqrt(seeds)
    return mean, mean - margin, mean + margin
