"""Forks and the evaluations of many checkpoints, in a report."""

import shutil
from pathlib import Path

import pytest
from matplotlib.axes import Axes

from grpo_cli.cli.app import run
from grpo_cli.reporting import charts, report
from grpo_cli.reporting.experiments import experiments_of
from grpo_cli.reporting.stored_run import read_runs
from grpo_cli.runs.folder import RunFolder
from support.tiny import read_jsonl, write_jsonl

PARENTS = {"seed=0": ["seed=0"], "seed=1": ["seed=1"], "other": ["seed=2", "train.lr=0.01"]}


@pytest.fixture(scope="module")
def family(tiny, tmp_path_factory):
    """Two seeds and another experiment, each with a fork to the same settings, and a fork with a new length limit."""
    root = tmp_path_factory.mktemp("family")
    for name, own in PARENTS.items():
        options = "eval.every=1", "data.holdout=0.3", *own, f"run.dir={root}/runs/{name}"
        assert run(["train", "--config", str(tiny), *options]) == 0
    forks = {f"forks/{name}": (name, "train.lr=0.02") for name in PARENTS}
    for name, (parent, *changes) in (forks | {"longer": ("seed=0", "rollout.max_new_tokens=8", "algo=rloo")}).items():
        start = f"{root}/runs/{parent}/checkpoints/step-2"
        assert run(["train", "--from", start, *changes, "train.steps=3", f"run.dir={root}/{name}"]) == 0
    return root


@pytest.fixture
def rows(grpo, monkeypatch):
    monkeypatch.setattr(report, "charts", lambda _: [])
    return lambda *folders: grpo("report", *folders, "--to", "page.html", "--json").ok().json["runs"]


@pytest.fixture
def lines(monkeypatch):
    """What is plotted, as (x, y, marker)."""
    drawn, plot = [], Axes.plot

    def recorded(axes, x, y, **style):
        drawn.append((list(x), list(y), style["marker"]))
        return plot(axes, x, y, **style)

    monkeypatch.setattr(Axes, "plot", recorded)
    return drawn


def test_forks_pool_only_with_forks_of_their_parents_other_seeds(family, rows):
    found = rows(family / "runs", family / "forks")
    assert [(row["label"], row["seeds"]) for row in found] == [
        ("train.lr=0.005", 2),
        ("train.lr=0.01", 1),
        ("fork of seed=0 and 1 more at step 2: train.lr=0.02", 2),
        ("fork of other at step 2: train.lr=0.02", 1),
    ]
    (family / "runs").rename(family / "gone")
    try:
        assert [row["label"] for row in rows(family / "forks")] == [row["label"] for row in found[2:]]
    finally:
        (family / "gone").rename(family / "runs")


def test_a_forks_figures_go_on_from_its_parents(family, rows, grpo):
    parent, fork, longer = rows(family / "runs/seed=0", family / "forks/seed=0", family / "longer")
    [own] = read_jsonl(family / "forks/seed=0/metrics.jsonl")
    assert (fork["steps"], fork["num_tokens"], fork["before_step"]) == (3, own["num_tokens"], 0)
    assert fork["seconds"] == pytest.approx(parent["seconds"] + own["step_time"]) and fork["before"] == parent["before"]
    assert (longer["before_step"], longer["rank"]) == (2, None) and longer["gain"] and fork["rank"]
    assert longer["label"].startswith("fork of seed=0 at step 2: algo=rloo,") and "algo." not in longer["label"]
    assert "tokens=8" in longer["label"]
    ran = grpo("report", family / "longer", "--to", "page.html").ok()
    assert "since step 2" in ran.out and "leaves out what was learnt" in ran.out and not ran.err


def test_a_forks_own_summary_names_the_step_that_it_counts_from(family, grpo):
    said = grpo("train", "--config", family / "longer/config.yaml", f"run.dir={family}/longer").ok().out
    assert "at step 2" in said.splitlines()[1] and "  before (" in said and "2 of them before the fork" in said


def test_a_fork_has_no_result_until_it_is_evaluated_itself(family, rows):
    shutil.copytree(family / "forks/seed=0", "fork", ignore=shutil.ignore_patterns("step-3*", "metrics.jsonl"))
    [fork] = rows("fork")
    assert (fork["steps"], fork["after"], fork["gain"]) == (2, None, None)


@pytest.mark.parametrize("axis", ["step", "sampled tokens", "minutes"])
def test_a_forks_curve_begins_at_a_ring_on_its_parents(axis, family, lines):
    experiments = experiments_of(read_runs([RunFolder(family / "runs/seed=0"), RunFolder(family / "longer")]))
    charts._chart(experiments, "reward", axis)
    (x, y, _), fork, ring = lines
    assert ring == (pytest.approx(x[-1:]), y[-1:], "o") and fork[0][0] == ring[0][0] < fork[0][1]


def test_each_benchmark_has_a_column_and_a_curve(family, grpo, rows, lines, monkeypatch):
    files = {name: write_jsonl(f"{name}.jsonl", [{"question": f"{name}?", "answer": "1"}]) for name in ("hard", "easy")}
    tasks = *(f"tasks.{name}.data.eval={file}" for name, file in files.items()), "tasks.hard.eval.samples=4"
    said = grpo("eval", family / "runs/seed=0", "--checkpoint", "all", *tasks, "run.dir=tests/a").ok().out
    header, *steps = (line.split() for line in said.splitlines()[1:4])
    assert {"hard", "easy"} <= set(header) and [line[0] for line in steps] == ["1", "2"]
    assert "hard: 1 held-out problem, 4 responses each" in said and "easy: 1 held-out problem, 1 response each" in said
    result = grpo("eval", family / "runs/other", "--checkpoint", "all", *tasks, "run.dir=tests/b", "--json").ok().json
    hard = [each["tasks"]["hard"]["accuracy"] for each in result["checkpoints"]]

    monkeypatch.setattr(report, "charts", charts.charts)
    monkeypatch.setattr(charts, "CURVES", [("Evaluation accuracy", "eval/accuracy", "step")])
    shown = grpo("report", "tests", "--json").ok().json
    assert [(row["label"], row["steps"]) for row in shown["tasks"]["hard"]] == [
        ("eval of seed=0", 2),
        ("eval of other", 2),
    ]
    assert shown["tasks"]["hard"][1]["after"]["value"] == hard[-1] and lines[-1][:2] == ([1, 2], hard)
    assert "Evaluation accuracy" in Path("tests/report.html").read_text().partition("<h2>Task hard")[2]
    assert [row["label"] for row in rows(family / "runs/other", "tests/b")] == ["algo=grpo", "eval of other"]
