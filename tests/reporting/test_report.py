"""A report's rows: their status, order, rank and labels."""

import os
import shutil
import socket
import threading
import time
from pathlib import Path

import pytest
import yaml

from grpo_cli.cli import stored_runs
from grpo_cli.cli.app import run
from grpo_cli.reporting import report
from grpo_cli.runs import lock
from grpo_cli.runs.folder import RunFolder
from grpo_cli.system import files
from support.tiny import edit_json, read_jsonl, write_jsonl

EVALUATED = "eval.every=2", "data.holdout=0.3"


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained") / "run"
    assert run(["train", "--config", str(tiny), *EVALUATED, f"run.dir={folder}"]) == 0
    return folder


@pytest.fixture
def copy(trained, monkeypatch):
    """Makes a run with other settings, of whose four problems the first `right` end up correct. It has no charts."""
    monkeypatch.setattr(report, "charts", lambda _: [])
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.1)

    def make(name, right=0, status="finished", **sections):
        folder = RunFolder(Path(shutil.copytree(trained, name)).absolute())
        config = yaml.safe_load(folder.config_file.read_text())
        config |= {key: config[key] | own if isinstance(own, dict) else own for key, own in sections.items()}
        folder.config_file.write_text(yaml.safe_dump(config, sort_keys=False))
        verdicts = read_jsonl(file := folder.eval_file(2, ".jsonl"))
        write_jsonl(file, [row | {"correct": number < right} for number, row in enumerate(verdicts)])
        folder.update_info(status=status)
        return folder

    return make


def column(grpo, name, *arguments):
    return [row[name] for row in grpo("report", *arguments, "--json").ok().json["runs"]]


@pytest.mark.parametrize(
    "owner",
    [
        None,
        "",
        f"{socket.gethostname()}, process {2**22 + 1}\n7",
        f"{socket.gethostname()}, process {os.getpid()}\n7",  # the id has been reused
        "node7, process 1, Slurm job 41\n7",
    ],
    ids=["no name", "empty", "dead", "reused", "elsewhere"],
)
def test_a_run_without_a_writer_is_shown_as_killed_and_left_as_it_is(owner, copy, grpo, monkeypatch):
    folder = copy("run", status="running")
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.01)
    monkeypatch.setattr(files, "kernel_lock", None)  # whoever tries the lock may make a starting writer wait
    if owner is not None:
        Path("run/.owner").write_text(owner)
    before = {path: path.stat().st_ctime_ns for path in (folder.path, *folder.path.rglob("*"))}
    assert column(grpo, "status", "run", "--to", "page.html") == ["killed"]
    assert " killed " in grpo("report", "run", "--to", "page.html").ok().out
    page = Path("page.html").read_text()
    assert "<td>killed</td>" in page and "running" not in page and "refresh" not in page.partition("<body>")[0]
    assert before == {path: path.stat().st_ctime_ns for path in (folder.path, *folder.path.rglob("*"))}


def test_a_live_run_is_running_at_once_and_its_page_reloads_but_its_copy_is_not(copy, grpo, monkeypatch):
    folder = copy("run", status="running")
    monkeypatch.setattr(lock, "BEAT_SECONDS", 600)  # so the writer stands still
    with folder.locked():
        time.sleep(0.05)
        shutil.copytree("run", "copied", copy_function=os.link)
        monkeypatch.setattr(lock, "BEAT_SECONDS", 0.01)
        assert report.write_report([folder], folder.report_file)["runs"][0]["status"] == "running"
        assert column(grpo, "status", "copied") == ["killed"]
    page = folder.report_file.read_text()
    assert '<meta http-equiv="refresh"' in page and f"status is that of {time.strftime('%Y-%m-%d')}" in page
    folder.update_info(status="finished")
    report.write_report([folder], folder.report_file)
    assert 'http-equiv="refresh"' not in folder.report_file.read_text()


def test_a_writer_on_another_node_is_known_by_its_beat_whatever_its_clock(copy, grpo, monkeypatch):
    folder, now = copy("run", status="running"), time.time()
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.3)
    with monkeypatch.context() as patch:
        patch.setattr(socket, "gethostname", lambda: "node7")
        (held := folder.locked()).__enter__()
    monkeypatch.setattr(time, "time", lambda: now + 7200)
    try:
        assert column(grpo, "status", "run") == ["running"]
    finally:
        held.__exit__(None, None, None)


def test_a_run_that_ends_while_it_is_watched_has_its_last_status(copy, grpo):
    folder = copy("run", status="running")
    Path("run/.owner").write_text("node7, process 1\n7")
    (ending := threading.Timer(0.1, lambda: folder.update_info(status="finished"))).start()
    assert column(grpo, "status", "run") == ["finished"]
    ending.join()


def test_two_may_write_one_page_at_once(copy, monkeypatch):
    folder, sync = copy("run"), files.sync

    def with_another_writer(path):
        monkeypatch.setattr(files, "sync", sync)
        report.write_report([folder], folder.report_file)
        sync(path)

    monkeypatch.setattr(files, "sync", with_another_writer)
    report.write_report([folder], folder.report_file)
    assert [path.name for path in folder.path.glob("*report*")] == ["report.html"]


def test_a_sweep_is_in_the_order_of_its_values_with_ranks_and_a_baseline(copy, grpo):
    for rate, right in ("1e-3", 3), ("1e-4", 1), ("5e-3", 1), ("1e-5", 0):
        copy(f"sweep/train.lr={rate}", right, train={"lr": float(rate)})
    assert column(grpo, "label", "sweep") == [f"train.lr={rate}" for rate in (1e-5, 1e-4, 1e-3, 5e-3)]
    assert column(grpo, "rank", "sweep") == [4, 2, 1, 2]
    assert column(grpo, "rank", "sweep/train.lr=1e-3", "sweep/train.lr=1e-5") == [1, 2]
    for name in "train.lr=0.001", "train.lr=1.0e-3", "sweep/train.lr=1e-3/":
        rows = stored_runs.report([Path("sweep")], None, name)["runs"]
        assert [row["against_first"] and row["against_first"]["value"] for row in rows] == [-0.75, -0.5, None, -0.5]
    header, *lines = grpo("report", "sweep", "--baseline", "train.lr=0.001").ok().out.splitlines()
    assert header.split()[1] == "rank" and "against the baseline" in header and " baseline " in lines[2]
    grpo("report", "sweep", "--baseline", "other").refused("no single row", "train.lr=0.005")


def test_only_evaluations_that_were_made_alike_are_ranked(copy, grpo):
    for name, right in ("a", 1), ("b", 2), ("c", 3):
        copy(f"sweep/{name}", right, train={"lr": right})
    edit_json("sweep/c/eval/step-2.json", sampling={"max_new_tokens": 99})
    assert column(grpo, "rank", "sweep") == [2, 1, None] and "evaluated alike" in grpo("report", "sweep").out
    assert column(grpo, "rank", "sweep/a", "sweep/c") == [None, None]
    for name, reward in ("a", 0.9), ("b", 0.1):
        edit_json(f"sweep/{name}/eval/step-2.json", accuracy=None, reward=reward)
    assert column(grpo, "rank", "sweep/a", "sweep/b") == [1, 2]
    copy("heavier", reward={"weights": [9.0]})
    edit_json("heavier/eval/step-2.json", accuracy=None, reward=5)
    assert column(grpo, "rank", "sweep/a", "heavier") == [None, None]


def test_runs_with_one_seed_are_said_to_count_as_one(copy, grpo):
    first, second, _ = copy("sweep/a"), copy("sweep/b"), copy("sweep/c", seed=1)
    assert f"{first.path} and {second.path} have the same settings and seed" in grpo("report", "sweep").ok().out
    assert column(grpo, "seeds", "sweep") == [2] and "same settings" not in grpo("report", "sweep/a", "sweep/c").out


def test_long_values_are_shortened_and_still_told_apart(copy, grpo):
    prompts = ["<b>\x1b[2J\n" + "long " * 200 + middle + " long" * 200 for middle in "ab"]
    for number, prompt in enumerate(prompts):
        copy(f"sweep/{number}", data={"system_prompt": prompt})
    result, said = grpo("report", "sweep", "--json").ok().json, grpo("report", "sweep").out
    labels = {row["label"] for row in result["runs"]}
    assert len(labels) == 2 and all(len(label) < 80 and "\n" not in label for label in labels)
    assert result["differing_settings"]["data.system_prompt"] == prompts and "\x1b" not in said
    tables, _, settings = Path("sweep/report.html").read_text().partition("<h2>All settings")
    assert "long " * 20 not in tables and "long " * 200 in settings and "<b>" not in tables + settings


def test_an_objectives_own_metric_has_a_curve(trained, grpo, monkeypatch):
    shutil.copytree(trained, "run")
    monkeypatch.setattr("grpo_cli.reporting.charts.CURVES", ())
    write_jsonl("run/metrics.jsonl", [row | {"<kept>": 0.2, "other": 1} for row in read_jsonl("run/metrics.jsonl")])
    edit_json("run/run.json", own_metrics=["<kept>"])
    page = Path(grpo("report", "run", "--json").ok().json["report"]).read_text()
    assert "<figcaption>&lt;kept&gt; by step" in page and "other by step" not in page


def test_a_folder_without_steps_is_refused_with_the_way_to_a_curve(trained, grpo):
    grpo("eval", trained, "run.dir=single/one").ok()
    for folder in "single/one", "single":
        grpo("report", folder).refused("`grpo eval`", "--checkpoint all")
