"""Trains every algorithm on the quickstart task, prints the table and draws reward against sampled tokens.

Each run is its preset with only sizes and learning rates scaled. Finished runs are reused.
"""

import argparse
import subprocess
import sys
from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from grpo_cli.config.presets import presets
from grpo_cli.reporting.comparison import compare
from grpo_cli.reporting.pools import StoredRun, pool_runs
from grpo_cli.runs.folder import RunFolder

SEED = 0
SIZES = {"train.steps": 12, "eval.every": 1000}
PRETRAINED = {"train.steps": 16, "algo.critic.pretrain_steps": 4}
SCALED = {
    "ppo": {"train.steps": 20},
    "vc_ppo": PRETRAINED,
    "vapo": PRETRAINED,
    "t_ppo": {"train.steps": 24, "algo.critic.pretrain_steps": 6, "algo.window": 8},
}


def train(algo: str, folder: Path) -> StoredRun:
    sizes = [f"{key}={value}" for key, value in (SIZES | SCALED.get(algo, {})).items()]
    if algo == "distill":  # from what GRPO has learnt
        sizes.append(f"algo.teacher={train('grpo', folder.with_name('grpo')).folder.checkpoint(SIZES['train.steps'])}")
    arguments = ["recipe=quickstart", f"algo={algo}", f"seed={SEED}", *sizes, f"run.dir={folder}"]
    subprocess.run([sys.executable, "-m", "grpo_cli", "train", *arguments], stdout=sys.stderr, check=True)
    return StoredRun.read(RunFolder(folder))


def table_row(algo: str, run: StoredRun) -> str:
    [result] = compare(pool_runs([run]))
    gain, notes = {name: 100 * value for name, value in result["gain"].items()}, []
    if explained := [value for row in run.metrics if (value := row.get("critic/explained_variance")) is not None]:
        notes.append(f"explained variance {fmean(explained[:3]):.2f} to {fmean(explained[-5:]):.2f}")
    if carried := fmean(row["completions/carried"] for row in run.metrics):
        notes.append(f"{carried:.0f} sequences carried per step")
    accuracies = [f"{100 * result[when]['value']:.1f}" for when in ("before", "after")]
    cells = [f"`{algo}`", result["steps"], f"{result['num_tokens']:,}", *accuracies]
    cells += [f"{gain['value']:+.1f} [{gain['low']:+.0f}, {gain['high']:+.0f}]", "; ".join(notes)]
    return f"| {' | '.join(map(str, cells))} |"


def draw(runs: dict[str, StoredRun], target: Path) -> None:
    figure = Figure(figsize=(11, 7.4), layout="constrained")
    for axes, (algo, run) in zip(figure.subplots(4, 5, sharey=True).flat, runs.items(), strict=False):
        rows = [row for row in run.metrics if row["reward"] is not None]
        axes.plot([row["num_tokens"] for row in rows], [row["reward"] for row in rows], linewidth=1.4)
        axes.set_title(algo, fontsize=10)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.2)
    figure.supxlabel("sampled tokens", fontsize=10)
    figure.supylabel("reward", fontsize=10)
    figure.savefig(target, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algorithms", nargs="*", default=list(presets("algo")))
    parser.add_argument("--runs", type=Path, default=Path("runs/all-algorithms"))
    parser.add_argument("--picture", type=Path, default=Path("docs/images/algorithms.png"))
    options = parser.parse_args()
    runs = {algo: train(algo, options.runs / algo) for algo in options.algorithms}
    print("| Algorithm | Steps | Sampled tokens | Before, % | After, % | Gain [95%] | |\n|---|---|---|---|---|---|---|")
    print("\n".join(table_row(algo, run) for algo, run in runs.items()))
    draw(runs, options.picture)


if __name__ == "__main__":
    main()
