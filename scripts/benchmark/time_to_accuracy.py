"""What it takes to reach a held-out accuracy, here and in TRL with the same settings. On CUDA both sample with vLLM.

Seeds are paired: under each, every side draws the same prompts in the same order.
"""

import argparse
import itertools
import json
import math
import shlex
import shutil
import sys
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from urllib.parse import quote

from against_trl import trl_python
from curves import Curve, interval
from measuring import HERE, measure

from grpo_cli.commands.session import open_session
from grpo_cli.config.compose import compose
from grpo_cli.tasks.selection import Selector

RECIPE, TARGET = "recipe=reverse", 0.6
COSTS = {"seconds": "Seconds", "steps": "Steps", "tokens": "Sampled tokens", "passes": "Decoding passes"}


@dataclass(frozen=True)
class Plan:
    target: float
    steps: int  # that every run takes
    most_steps: int  # to which one goes on while it has not reached the target
    every: int


def run_ours(arguments: list[str], plan: Plan, folder: Path) -> Curve:
    for steps in range(plan.steps, plan.most_steps + 1, plan.every):
        if not (folder / "eval" / f"step-{steps}.json").exists():
            sizes = [f"train.steps={steps}", f"eval.every={plan.every}", "train.keep_checkpoints=1"]
            command = [sys.executable, "-m", "grpo_cli", "train", RECIPE, *arguments, *sizes, "logger.report=false"]
            measure([*command, f"run.dir={folder}"], folder)
        if max((curve := Curve.read(folder)).accuracies) >= plan.target:
            break
    return curve


def run_trl(arguments: list[str], plan: Plan, folder: Path, environment: Path) -> Curve:
    is_finished = (folder / "finished").exists()
    if not is_finished or json.loads((folder / "work.json").read_text())["target"] < plan.target:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        config = compose([RECIPE, *arguments])
        with open_session("train", config) as session:
            task = session.prepare(run=None).tasks[None]
        order = Selector([task], config.seed, {})
        problems = {"train": [order.problem(group) for group in range(plan.most_steps * config.rollout.prompts)]}
        problems["eval"] = task.eval
        work = {
            name: [{"prompt": each.prompt, "answer": each.answer} for each in own] for name, own in problems.items()
        }
        settings = {name: asdict(getattr(config, name)) for name in ("model", "rollout", "train")}
        settings["train"]["updates"] = config.updates
        (folder / "work.json").write_text(json.dumps(asdict(plan) | {"seed": config.seed, "problems": work} | settings))
        measure([str(trl_python(environment)), str(HERE / "trl_learning.py"), str(folder)], folder)
        (folder / "finished").touch()
    return Curve.read(folder)


def listed(costs: list[float | None]) -> str:
    return "; ".join("never" if each is None else f"{each:,.0f}" for each in costs)


def report(curves: dict[str, list[Curve]], target: float) -> None:
    """Each side beside the first. Ratios are geometric means over the seeds."""
    first = next(iter(curves.values()))
    print(
        f"| Cost | Side | To {target:.0%}, by seed | Times sooner [95%] | Area, % | Gain in area [95%] |\n{'|---' * 6}|"
    )
    for cost, title in COSTS.items():
        budget = min(curve.costs[cost][-1] for own in curves.values() for curve in own)
        for side, own in curves.items() if budget else ():  # a server's passes cannot be seen
            needed = [curve.to_reach(target, cost) for curve in own]
            cells = [title, side, listed(needed), ""]
            cells += [f"{100 * fmean(curve.area(cost, budget) for curve in own):.1f}", ""]
            if own is not first:
                pairs = [(base.to_reach(target, cost), each) for base, each in zip(first, needed, strict=True)]
                if all(theirs and ours for theirs, ours in pairs):
                    logs = [math.log(theirs / ours) for theirs, ours in pairs]
                    cells[3] = "{:.2f} [{:.2f}, {:.2f}]".format(*map(math.exp, interval(logs)))
                gains = [100 * (a.area(cost, budget) - b.area(cost, budget)) for a, b in zip(own, first, strict=True)]
                cells[5] = "{:+.1f} [{:+.1f}, {:+.1f}]".format(*interval(gains))
            print(f"| {' | '.join(cells)} |")
        print(f"{title}: areas are up to {budget:,.0f}.", file=sys.stderr)
    for side, own in curves.items():
        if "pace=fast" in side and own is not first:
            steps = min(curve.costs["steps"][-1] for curve in (*first, *own))
            pairs = zip(own, map(Curve.a_step_late, first), strict=True)
            gain = interval([100 * (a.area("steps", steps) - late.area("steps", steps)) for a, late in pairs])
            print("\n{}: {:+.1f} [{:+.1f}, {:+.1f}] in area over the first side a step late.".format(side, *gain))
        if any(read := [curve.to_reach(target, "teacher") for curve in own]):
            print(f"\n{side}: its teacher, whose time is in the seconds, had read {listed(read)} tokens by then.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sides", nargs="*", default=["trl", "pace=exact", "pace=fast"], help="trl, or our settings")
    parser.add_argument("--shared", default="", help="settings for every side. TRL takes sizes and rates from them")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--target", type=float, default=TARGET)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--most-steps", type=int, default=48)
    parser.add_argument("--every", type=int, default=3)
    parser.add_argument(
        "--runs", type=Path, help="keeps the runs, and reuses those that it has, with their old timings"
    )
    parser.add_argument("--trl-env", type=Path, default=Path(".venv-trl"), help="made if it is not there")
    options = parser.parse_args()
    plan = Plan(options.target, options.steps, options.most_steps, options.every)
    runs = options.runs.absolute() if options.runs else Path(tempfile.mkdtemp(prefix="time-to-accuracy-"))
    print(f"The runs go to {runs}", file=sys.stderr)
    curves: dict[str, list[Curve]] = {side: [] for side in options.sides}
    for seed, side in itertools.product(options.seeds, options.sides):
        arguments = [*shlex.split(options.shared), f"seed={seed}"]
        folder = runs / quote(f"{options.shared} {side}".strip(), safe="=") / str(seed)
        if side == "trl":
            curves[side].append(run_trl(arguments, plan, folder, options.trl_env.absolute()))
        else:
            curves[side].append(run_ours([*arguments, *shlex.split(side)], plan, folder))
    report(curves, plan.target)


if __name__ == "__main__":
    main()
