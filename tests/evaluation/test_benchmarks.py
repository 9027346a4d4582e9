"""`eval --checkpoint all`, and tasks that are evaluated each in its own way."""

import shutil
from pathlib import Path

import pytest

from grpo_cli.commands import session
from grpo_cli.runs import history
from grpo_cli.runs.folder import RunFolder
from support.tiny import read_jsonl, write_jsonl


@pytest.fixture
def benchmarks():
    files = {
        name: write_jsonl(f"{name}.jsonl", [{"question": f"{name} {n}", "answer": "1"} for n in range(4)])
        for name in ("aime", "math")
    }
    own = "tasks.aime.eval.samples=5", "tasks.aime.eval.top_p=0.9", "tasks.math.eval.max_new_tokens=3"
    return *(f"tasks.{name}.data.eval={file}" for name, file in files.items()), *own, "tasks.math.eval.limit=3"


def test_every_checkpoint_scores_as_it_does_alone_and_the_model_loads_once(train, grpo, benchmarks, monkeypatch):
    train("run.dir=run", "train.steps=3", "train.save_every=1", "train.lr=0.05").ok()
    loads, build_model = [], session.build_model
    monkeypatch.setattr(session, "build_model", lambda *given: loads.append(1) or build_model(*given))
    result = grpo("eval", "run", "--checkpoint=all", *benchmarks, "run.dir=curve", "--json").ok().json
    assert [each["step"] for each in result["checkpoints"]] == [1, 2, 3] and len(loads) == 1
    assert Path(result["report"]).is_file()
    for summary in result["checkpoints"]:
        step = summary.pop("step")
        alone = grpo("eval", "run", f"--checkpoint={step}", *benchmarks, "run.dir=alone", "--json").ok().json
        assert summary.items() <= alone.items()
        ids = [
            [row["logprobs"] for row in read_jsonl(file)]
            for file in ("alone/samples.jsonl", f"curve/eval/step-{step}.jsonl")
        ]
        assert ids[0] == ids[1]
    ways = {
        name: (own["problems"], own["samples"], *own["sampling"].values()) for name, own in summary["tasks"].items()
    }
    assert ways == {"aime": (4, 5, 1.0, 0.9, 0, 6), "math": (3, 1, 0.0, 1.0, 0, 3)}
    assert summary["reward"] == pytest.approx(summary["accuracy"]) and summary["tasks"]["aime"]["reward"]
    only_math = grpo("eval", "run", benchmarks[1], *benchmarks[-2:], "--json").ok().json
    assert only_math["tasks"]["math"] == summary["tasks"]["math"]

    shutil.rmtree("run/checkpoints/step-1")
    Path("run/checkpoints/step-2/adapter_model.safetensors").write_text("")
    ran = grpo("eval", "run", "--checkpoint=all", *benchmarks, "run.dir=curve").ok()
    assert "Step 2 is left out" in ran.err and RunFolder(Path("curve")).steps_in("eval", ".json") == [3]
    grpo("rollout", "run", "--checkpoint=all").refused("is for `grpo eval`")


def test_in_training_such_evaluations_are_whole_and_compare_only_with_their_like(train, tiny, benchmarks):
    own = f"tasks.own.data={tiny.with_name('task.jsonl')}", "~data.train", "tasks.aime.weight=0", "tasks.math.weight=0"
    options, run = (*own, *benchmarks, "eval.every=2", "run.dir=run"), RunFolder(Path("run"))
    assert "incomplete" not in train(*options).ok().err
    assert len(history.verdicts_at(run, 2)) == 4 * 5 + 3 + 1 and list(history.evaluations(run)) == [0, 2]
    train(*options, "tasks.aime.eval.samples=2", "train.steps=3").ok()
    assert [list(history.evaluations(run, task)) for task in (None, "aime", "math")] == [[3], [3], [0, 2, 3]]
