"""`grpo_cli.train`, `evaluate` and `rollout`, as a script or a notebook calls them."""

import asyncio
import logging
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import nbformat
import numpy as np
import pytest
import torch
from nbclient import NotebookClient

import grpo_cli
from support.processes import TESTS
from support.runs import assert_identical
from support.tiny import read_jsonl

ROWS = [{"question": f"Q{n}" + "?" * (n % 3), "answer": "1"} for n in range(14)]  # those of the tiny task
WANTED = "1"


def starts_with_one(completions, **_):
    return [float(text.startswith(WANTED)) for text in completions]


@pytest.fixture
def run(tiny):
    return lambda name, *overrides, **given: grpo_cli.train(f"run.dir={name}", *overrides, config=tiny, **given)


def test_each_function_returns_what_its_command_prints(grpo, train, run, tiny):
    steps = []
    ours = run("ours", "eval.every=2", on_step=steps.append)
    theirs = train("run.dir=theirs", "eval.every=2", "--json").ok().json
    assert ours | {"run_dir": "", "checkpoint": ""} == theirs | {"run_dir": "", "checkpoint": ""}
    assert steps == read_jsonl("ours/metrics.jsonl") and len(steps) == 2
    for function, command in (grpo_cli.evaluate, "eval"), (grpo_cli.rollout, "rollout"):
        printed = grpo(command, "ours", "--checkpoint=2", f"run.dir={command}", "--json").ok().json
        assert function(Path("ours"), f"run.dir={command}", checkpoint=2) == printed
    assert run("dry", dry_run=True) == train("run.dir=dry", "--dry-run", "--json").json


def test_a_function_and_rows_in_memory_train_as_their_files_do_and_the_run_opens_later(grpo, run, tiny, monkeypatch):
    run("files", "train.steps=3")
    for steps in 2, 3:
        run("memory", f"train.steps={steps}", reward=starts_with_one, data=iter(ROWS))
    assert_identical("files", "memory", 3)
    monkeypatch.setattr(sys.modules[__name__], "WANTED", "2")
    with pytest.raises(grpo_cli.UsageError, match=r"reward\.fn: "):
        run("memory", "train.steps=4", reward=starts_with_one, data=ROWS)

    for held in "_rows", "_functions":  # as in a new process
        monkeypatch.setattr(f"grpo_cli.system.in_memory.{held}", {})
    grpo("eval", "memory").refused("reward=file.py:starts_with_one")
    own_file = f"reward={tiny.with_name('rewards.py')}:starts_with_one"
    grpo("train", "--from=memory", own_file, "train.steps=4", "run.dir=fork").ok()
    shutil.rmtree("memory")
    monkeypatch.setattr("grpo_cli.system.in_memory._rows", {})
    grpo("eval", "fork").ok()


class Prefix:
    def __init__(self, text):
        self.text = text

    def __call__(self, completions, **columns):
        return [
            float(each.startswith(self.text)) + level for each, level in zip(completions, columns["level"], strict=True)
        ]


def test_closures_lambdas_objects_and_frames(tiny):
    import pandas

    secret, frame = "sk-in-a-closure", pandas.DataFrame(ROWS).assign(level=np.arange(14), note=np.nan)

    async def closure(completions, factor, **_):
        return [factor * len(secret)] * len(completions)

    rewards = [Prefix("1"), lambda completions, **_: [len(text) for text in completions], partial(closure, factor=2)]
    grpo_cli.rollout("run.dir=run", config=[tiny, {"rollout": {"prompts": 2}}], reward=rewards, data=frame)
    rows = read_jsonl("run/samples.jsonl")
    for row in rows:
        expected = row["completion"].startswith("1") + row["row"] - 1, len(row["completion"]), 30
        assert row["rewards"] == dict(zip(("Prefix", "reward", "closure"), expected, strict=True))
    assert len(rows) == 16
    assert not any(secret.encode() in file.read_bytes() for file in Path("run").rglob("*") if file.is_file())


def test_a_functions_name_is_the_same_in_each_process_and_follows_all_that_it_uses():
    script = """
import re, sys
from functools import partial
from grpo_cli.system.in_memory import add_function
WORDS, PATTERN = {"a", "b", "c", "d"}, re.compile("{0}")
class Scale:
    by = {1}
    def of(self, value): return self.by * value
def helper(text): return Scale().of(text in WORDS) + {2}
def reward(completions): return [helper(each) for each in completions if PATTERN.match(each)]
print(add_function(reward))
"""

    def name(seed, *values):
        text = script
        for place, value in enumerate(values):
            text = text.replace(f"{{{place}}}", value)
        return subprocess.check_output([sys.executable, "-c", text], env=os.environ | {"PYTHONHASHSEED": seed})

    assert name("1", "x", "2", "3") == name("2", "x", "2", "3")
    assert len({name("1", *values) for values in ("x23", "y23", "x43", "x24")}) == 4


def test_a_reward_has_its_helper_modules_as_they_are_in_memory(run, monkeypatch):
    Path("scoring_helper.py").write_text("BONUS = 1.0\ndef score(text):\n    return BONUS + text.count('1')")
    Path("late_helper.py").write_text("NOTHING = 0")
    monkeypatch.syspath_prepend(Path.cwd())
    cells = {"__name__": "__main__"}
    source = "import scoring_helper as helper\ndef reward(completions):\n    from late_helper import NOTHING\n"
    exec(source + "    return [helper.score(text.strip()) + NOTHING for text in completions]", cells)
    cells["helper"].BONUS = 5.0
    run("run", "train.steps=1", reward=cells["reward"])
    assert min(row["reward"] for row in read_jsonl("run/samples/step-1.jsonl")) == 5
    cells["strip"] = "a variable that the reward does not read"
    run("run", reward=cells["reward"])
    for change in "helper.BONUS = 6.0", "helper.BONUS = 5.0; open('late_helper.py', 'w').write('NOTHING = 10')":
        exec(change, cells)
        with pytest.raises(grpo_cli.UsageError, match="other settings"):
            run("run", "train.steps=3", reward=cells["reward"])


def test_two_runs_in_one_process_do_not_disturb_each_other(run, tiny):
    def objective(file, factor):
        Path(file).write_text(
            f"calls = []\ndef own(t):\n    calls.append(1)\n    return t.ratio * t.advantages * ({factor})\n"
        )
        return f"algo.objective._target_={file}:own"

    counting, other = "1 + len(calls) % 7", ("seed=1", "algo=ppo", "rollout.temperature=0.7")
    run("alone", objective("own.py", counting))
    before = (
        torch.get_rng_state(),
        signal.getsignal(signal.SIGTERM),
        list(sys.path),
        logging.getLogger("grpo_cli").handlers,
    )
    run("edited", objective("own.py", "-1"))
    assert read_jsonl("edited/metrics.jsonl")[0]["loss"] != read_jsonl("alone/metrics.jsonl")[0]["loss"]
    run("other", *other)
    run("after", objective("own.py", counting), on_step=lambda row: run(f"inner-{row['step']}", *other))
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda own: run(*own), [("thread", objective("own.py", counting)), ("other-thread", *other)]))
    for first, second in ("alone", "after"), ("alone", "thread"), ("other", "inner-2"), ("other", "other-thread"):
        assert_identical(first, second, 2)
    assert torch.equal(before[0], torch.get_rng_state())
    assert before[1:] == (signal.getsignal(signal.SIGTERM), sys.path, logging.getLogger("grpo_cli").handlers)


def test_a_stop_or_an_error_in_on_step_saves_the_run_and_the_program_goes_on(run):
    async def cell(**given):  # a notebook has a running loop
        return run("run", "train.steps=3", **given)

    with pytest.raises(KeyboardInterrupt):
        run("run", "train.steps=3", on_step=lambda row: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(ZeroDivisionError):
        asyncio.run(cell(on_step=lambda row: 1 / 0))
    assert asyncio.run(cell())["new_steps"] == 1
    run("whole", "train.steps=3")
    assert_identical("whole", "run", 3)


@pytest.mark.parametrize(
    ("given", "phrase"),
    [
        ({"data": ["Q"]}, "row 1 is no dict"),
        ({"data": []}, "has no rows"),
        ({"data": [{"question": object()}]}, "of the type object"),
        ({"reward": partial(starts_with_one, lock=(each for each in ()))}, "file.py:name"),
    ],
)
def test_what_cannot_be_taken_is_refused(run, given, phrase):
    with pytest.raises(grpo_cli.UsageError, match=phrase):
        run("run", **given)


def test_a_live_runs_page_reloads_until_the_run_has_ended(run, monkeypatch):
    pages, page = [], Path("run/report.html")
    monkeypatch.setattr("grpo_cli.commands.train._REPORT_SECONDS", 0)
    run("run", "logger.report=true", "train.steps=1", on_step=lambda row: pages.append(page.read_text()))
    assert "refresh" in pages[0] and 'http-equiv="refresh"' not in page.read_text()
    page.write_text(pages[0])  # as if a signal had stopped the last one
    run("run", "logger.report=true", "train.steps=1")
    assert 'http-equiv="refresh"' not in page.read_text()


def test_the_notebook_trains_plots_and_evaluates(models):
    text = (TESTS.parent / "examples/notebook.ipynb").read_text()
    notebook = nbformat.reads(text.replace('smollm2-135m\\", 12', f'{models["qwen2"]}\\", 3'), 4)
    notebook.cells[3].source += '\nsettings["train"]["needs_update"] = False'  # a random model adds nothing up
    client = NotebookClient(notebook, timeout=300)
    client.km = client.create_kernel_manager()
    client.km.transport = "ipc"
    client.execute(cleanup_kc=True)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("Held-out accuracy: " in each.get("text", "") for each in outputs)
    assert any("image/png" in each.get("data", ()) for each in outputs)
    assert [each["step"] for each in read_jsonl("runs/notebook/metrics.jsonl")] == [1, 2, 3]
    assert len(list(Path("runs").glob("eval-*/eval/step-?.json"))) == 3
