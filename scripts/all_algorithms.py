"""Makes the runs of docs/evidence.md, prints its tables and draws its pictures. Finished runs are reused.

Each run is `recipe=reverse` on one thread. The presets share the recipe's sizes and learning rate.
"""

import argparse
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from benchmark.curves import Curve, interval
from markdown_tables import markdown_table
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, PercentFormatter

from grpo_cli.config.presets import presets
from grpo_cli.system.files import read_rows

SEEDS = 0, 1, 2
WITH_ALL_SEEDS = "grpo", "dr_grpo", "dapo", "cispo", "ppo", "vapo", "t_ppo"  # the others have the first
TARGET, BUDGET = 0.6, 11_520  # an accuracy to reach, and the tokens that the recipe's 30 steps of GRPO sample
# T-PPO samples a third of a response in each step, so three times the steps give it the same tokens.
T_PPO = "train.steps=90", "eval.every=18"
# The policy stands still, so that the critic has a fixed return to learn.
CRITIC_ALONE = (
    "algo=vc_ppo",
    "train.steps=60",
    "algo.critic.pretrain_steps=60",
    "rollout.prompts=32",
    "rollout.group_size=2",
    "train.updates=4",
    "eval.every=60",
    "train.needs_update=false",
)


@dataclass(frozen=True)
class Run:
    root: Path
    name: str
    seed: int
    settings: tuple[str, ...]

    @property
    def folder(self) -> Path:
        return self.root / self.name / str(self.seed)

    @property
    def curve(self) -> Curve:
        return Curve.read(self.folder)

    def metric(self, name: str) -> list[float | None]:
        return [row.get(name) for row in read_rows(self.folder / "metrics.jsonl")]

    def train(self) -> None:
        housekeeping = "train.keep_checkpoints=1", "logger.report=false", f"run.dir={self.folder}"
        command = [sys.executable, "-m", "grpo_cli", "train", "recipe=reverse", *self.settings, f"seed={self.seed}"]
        subprocess.run(
            [*command, *housekeeping], stdout=sys.stderr, check=True, env=os.environ | {"OMP_NUM_THREADS": "1"}
        )


def preset_runs(root: Path) -> dict[str, list[Run]]:
    own = {"t_ppo": T_PPO, "distill": (f"algo.teacher={root / 'grpo/0/checkpoints/step-30'}",)}
    return {
        algo: [
            Run(root, algo, seed, (f"algo={algo}", *own.get(algo, ())))
            for seed in (SEEDS if algo in WITH_ALL_SEEDS else SEEDS[:1])
        ]
        for algo in dict.fromkeys([*WITH_ALL_SEEDS, *presets("algo")])
    }


def follow_ups(root: Path, critic: Run) -> tuple[Run, dict[str, Run]]:
    """The trained critic on unseen prompts, and three runs that ask when T-PPO's windows can be trusted."""
    trained = f"algo.critic.init={critic.folder / 'checkpoints/step-60'}"
    held_out = f"data.train={critic.folder / 'eval/step-0.jsonl'}", "data.chat_template=false"
    columns = "data.prompt_column=prompt", "data.answer_column=answer"
    sizes = "rollout.prompts=100", "rollout.group_size=4", "train.steps=1", "eval.every=0", "train.needs_update=false"
    with_critic = "algo=t_ppo", trained, "algo.critic.pretrain_steps=0", *T_PPO, "algo.critic.trusted_at=null"
    return Run(root, "critic-unseen", 0, ("algo=vc_ppo", trained, *held_out, *columns, *sizes)), {
        "Every window trains at once (`algo.critic.trusted_at=null`)": Run(
            root, "t_ppo-always", 0, ("algo=t_ppo", *T_PPO, "algo.critic.trusted_at=null")
        ),
        "The same, starting from the trained critic": Run(root, "t_ppo-with-critic", 0, with_critic),
        "Responses end at their first line, and windows have 4 tokens": Run(
            root, "t_ppo-varied", 0, ("algo=t_ppo", "algo.window=4", r"rollout.stop=\n")
        ),
    }


def to_target(curve: Curve, cost: str, form: str = ",.0f") -> str:
    return "never" if (needed := curve.to_reach(TARGET, cost)) is None else f"{needed:{form}}"


def preset_table(runs: dict[str, list[Run]]) -> str:
    rows: list[list[object]] = []
    for run in (run for own in runs.values() for run in own):
        curve = run.curve
        accuracies = curve.area("tokens", BUDGET), max(curve.accuracies), curve.accuracies[-1]
        tokens = f"{curve.costs['tokens'][-1]:,}"
        rows.append(
            [f"`{run.name}`", run.seed, to_target(curve, "tokens"), *(f"{each:.0%}" for each in accuracies), tokens]
        )
    return markdown_table(
        ["Algorithm", "Seed", "Tokens to 60%", "Mean accuracy", "Best", "Last", "Tokens in all"], rows
    )


def seed_table(runs: dict[str, list[Run]]) -> str:
    """Under one seed all algorithms draw the same prompts, so differences are taken seed by seed."""
    means = {algo: [100 * run.curve.area("tokens", BUDGET) for run in runs[algo]] for algo in WITH_ALL_SEEDS}
    rows: list[list[object]] = []
    for algo, own in means.items():
        gains = interval([ours - grpos for ours, grpos in zip(own, means["grpo"], strict=True)])
        rows.append([f"`{algo}`", f"{fmean(own):.1f}%", *("" if algo == "grpo" else f"{each:+.1f}" for each in gains)])
    return markdown_table(["Algorithm", "Mean accuracy", "Points above `grpo`", "95% interval, from", "To"], rows)


def critic_table(run: Run, unseen: Run) -> str:
    explained, [on_unseen] = (each.metric("critic/explained_variance") for each in (run, unseen))
    tens = {start: [each for each in explained[start : start + 10] if each is not None] for start in range(0, 60, 10)}
    return markdown_table(
        ["Steps", *(f"{start + 1} to {start + 10}" for start in tens), "Then, on unseen prompts"],
        [["Explained variance", *(f"{fmean(own):.2f}" for own in tens.values()), f"{on_unseen:.2f}"]],
    )


def t_ppo_table(runs: dict[str, Run]) -> str:
    rows = [[name, *(f"{each:.0%}" for each in run.curve.accuracies)] for name, run in runs.items()]
    return markdown_table(
        ["T-PPO's accuracy", "At the start", "After 1/5 of the run", "2/5", "3/5", "4/5", "At the end"], rows
    )


def ablation_table(sides: dict[str, list[Run]]) -> str:
    rows: list[list[object]] = []
    for side, run in ((side, run) for side, own in sides.items() for run in own):
        curve, useful = run.curve, fmean(map(min, run.metric("groups/mixed"), run.metric("groups/kept")))
        costs = to_target(curve, "steps", ".1f"), to_target(curve, "tokens")
        rows.append([side, run.seed, f"{useful:.1f}", *costs, f"{curve.area('steps', 30):.0%}"])
    header = [
        "Dynamic sampling",
        "Seed",
        "Mixed groups in a batch",
        "Steps to 60%",
        "Tokens to 60%",
        "Mean accuracy over 30 steps",
    ]
    return markdown_table(header, rows)


def tidy(axes: Axes) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.2)


def draw_presets(runs: dict[str, list[Run]], target: Path) -> None:
    figure = Figure(figsize=(11, 7.6), layout="constrained")
    panels = list(figure.subplots(4, 5, sharey=True).flat)
    for axes, (algo, own) in zip(panels, runs.items(), strict=False):
        for colour, shown in ("0.8", runs["grpo"]), ("tab:blue", own):
            for run in shown:
                axes.plot(run.curve.costs["tokens"], run.curve.accuracies, ".-", color=colour, linewidth=1.3)
        axes.set_title(algo, fontsize=10)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        tidy(axes)
    for axes in panels[len(runs) :]:
        axes.remove()
    figure.supxlabel("sampled tokens", fontsize=10)
    figure.supylabel("held-out accuracy", fontsize=10)
    figure.savefig(target, dpi=100)


def draw_critic(run: Run, target: Path) -> None:
    figure = Figure(figsize=(6.5, 2.8), layout="constrained")
    axes = figure.subplots()
    axes.plot(run.metric("step"), run.metric("critic/explained_variance"), ".-", linewidth=1.3)
    axes.set(xlabel="step", ylabel="explained variance")
    tidy(axes)
    figure.savefig(target, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=Path, default=Path("runs/evidence"))
    parser.add_argument("--pictures", type=Path, default=Path("docs/images"))
    parser.add_argument("--jobs", type=int, default=2, help="runs at once")
    options = parser.parse_args()
    root = options.runs.absolute()
    runs, critic = preset_runs(root), Run(root, "critic", 0, CRITIC_ALONE)
    plain = [Run(root, "dapo-plain", seed, ("algo=dapo", "algo.collector=plain")) for seed in SEEDS]
    unseen, t_ppos = follow_ups(root, critic)
    first = [runs["grpo"][0], critic]  # others start from their checkpoints
    others = [run for own in (*runs.values(), plain, [unseen], t_ppos.values()) for run in own if run not in first]
    with ThreadPoolExecutor(options.jobs) as workers:
        for stage in first, others:
            list(workers.map(Run.train, stage))
    tables = [
        preset_table(runs),
        seed_table(runs),
        t_ppo_table({"As above": runs["t_ppo"][0]} | t_ppos),
        critic_table(critic, unseen),
        ablation_table({"On": runs["dapo"], "Off": plain}),
    ]
    print(*tables, sep="\n", end="")
    draw_presets(runs, options.pictures / "algorithms.png")
    draw_critic(critic, options.pictures / "critic.png")


if __name__ == "__main__":
    main()
