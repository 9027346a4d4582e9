"""What an evaluation is of: the prompts as they are, all of them, and held out only if they are."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from grpo_cli.data.overlap import question_hashes
from grpo_cli.evaluation.statistics import student
from grpo_cli.records import Problem
from grpo_cli.reporting import comparison
from grpo_cli.runs import history
from grpo_cli.runs.folder import RunFolder
from support.tiny import read_jsonl, write_jsonl


@pytest.fixture
def evaluate(grpo, models):
    shared = f"model.name={models['qwen2']}", "rollout.max_new_tokens=6"
    return lambda rows, *options: grpo("eval", *shared, f"data.eval={write_jsonl('test.jsonl', rows)}", *options)


def questions(*texts):
    return [{"question": text, "answer": "1"} for text in texts]


def test_a_file_is_evaluated_as_it_is_unless_a_preset_is_named(evaluate):
    assert "user\nCapital?<|im_end|>" in evaluate(questions("Capital?")).ok().out
    assert "boxed" in evaluate(questions("Capital?"), "data=gsm8k", "--json").ok().json["first_prompt"]


def test_long_prompts_are_evaluated_if_they_fit_the_model_and_are_wrong_if_not(evaluate):
    Path("own.py").write_text("def always(completions):\n    return [1.0] * len(completions)")
    rows, options = (
        questions("a", "b" * 200, "c" * 900, "d" * 1100),
        ("data.max_prompt_tokens=80", "reward=own.py:always", "rollout.max_new_tokens=512"),
    )
    ran = evaluate(rows, *options, "--min-accuracy", "0.9", "run.dir=run")
    assert ran.code == 3 and "75.0%" in ran.out and "4 problems" in ran.out and "1 do not fit the model" in ran.out
    assert [row["status"] for row in read_jsonl("run/samples.jsonl")] == ["correct"] * 3 + ["too_long"]


def test_rows_that_cannot_be_graded_are_stated_and_count_against_the_gate(evaluate):
    Path("own.py").write_text("def always(completions, answer):\n    return [1.0 if each else None for each in answer]")
    rows = [*questions("a", "b"), *({"question": f"Q{n}", "answer": ""} for n in range(8))]
    ran = evaluate(rows, "reward=own.py:always", "--min-accuracy", "0.5").refused("0.2000 with the 8 rows", code=3)
    assert "8 more left out as unreadable_answer" in ran.out


def test_a_mistyped_column_is_refused_unless_it_is_the_training_datas(evaluate, grpo):
    rows = [{"question": "Q", "answer": "1", "gold_label": "2", "completion": "1"}]
    evaluate(rows, "data.answer_column=gold_lable").refused("no column gold_lable", "Did you mean gold_label")
    grpo("eval", "--completions", "test.jsonl", "data.answer_column=gold_lable").refused("no column gold_lable")
    training = write_jsonl("train.jsonl", [{"question": "T", "result": "1"}])
    evaluate(rows, f"data.train={training}", "data.answer_column=result", "--dry-run").ok()


def test_test_prompts_leave_the_training_set_for_good(train):
    Path("data").mkdir()
    write_jsonl("data/a.jsonl", questions(*(f"Q {n}" for n in range(6)), "the  TEST"))
    write_jsonl("data/b.jsonl", [{"question": [{"role": "user", "content": "The test"}], "answer": "1"}])
    options = "data.train=data/*.jsonl", "eval.every=2", "run.dir=run", "--json"
    assert train(*options, "data.eval=data/b.jsonl").ok().json["eval_after"]["held_out"]
    later = train(*options, f"data.eval={write_jsonl('new.jsonl', questions('Q 1', 'New'))}", "train.steps=4").ok()
    assert (later.json["eval_after"]["held_out"], later.json["eval_after"]["trained_on"]) == (False, 1)
    trained = {str(row["prompt"]) for file in Path("run/samples").iterdir() for row in read_jsonl(file)}
    assert trained == {f"Q {n}" for n in range(6)}


def test_a_figure_on_training_problems_is_not_called_held_out(train, grpo, tiny):
    own = tiny.with_name("task.jsonl")
    ran = train(f"data.eval={own}", "eval.every=2", "run.dir=first").ok()
    assert "held" not in ran.out + ran.err and "14 of them overlap" in ran.out
    other = write_jsonl("other.jsonl", questions(*"abcdefgh"))
    assert (
        "1 held-out problem"
        in train(f"data.train={other}", "model.adapter=first/checkpoints/step-2", "eval.every=2", "run.dir=second")
        .ok()
        .out
    )
    other.unlink()
    for model in ["second"], ["--config", tiny, "model.adapter=second/checkpoints/step-2"]:
        result = grpo("eval", *model, f"data.eval={own}", "--json").ok().json
        assert (result["held_out"], result["trained_on"]) == (False, 14)
    assert grpo("eval", "--config", tiny, f"data.eval={own}", "--json").ok().json["held_out"] is None


SUMS = [f"{name} has {n} apples and eats one. How many are left?" for n, name in enumerate(["Ann", "Bo", "Cy"])]


@pytest.mark.parametrize(
    "form",
    [
        lambda text: Problem(
            [{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}], "1", {}, "", 0
        ),
        lambda text: Problem(f"{text} Let's think step by step.", "1", {}, "", 0),
        lambda text: Problem(f"Solve this: {text.upper()}", "1", {}, "", 0),
        lambda text: Problem(f"Q: {text} ({len(text)} letters)", "1", {}, "", 0, inserted=(text,)),
    ],
)
def test_a_problem_is_known_in_another_form(form):
    trained = {each for own in question_hashes([Problem(text, "1", {}, "", 0) for text in SUMS[:2]]) for each in own}
    assert [not trained.isdisjoint(own) for own in question_hashes(list(map(form, SUMS)))] == [True, True, False]


def test_nothing_is_held_out_from_an_adapter_whose_training_is_unknown(train, grpo):
    train("train.steps=1", "run.dir=first").ok()
    grpo("export", "first", "--to", "adapter").ok()
    ran = train("model.adapter=adapter", "train.steps=1", "eval.every=1", "run.dir=second", "--json").ok()
    assert ran.json["eval_after"]["held_out"] is None is grpo("eval", "second", "--json").ok().json["held_out"]


def set_verdicts(run, step, right):
    rows = [row | {"correct": place < right} for place, row in enumerate(read_jsonl(f"{run}/eval/step-{step}.jsonl"))]
    write_jsonl(f"{run}/eval/step-{step}.jsonl", rows)
    file = Path(f"{run}/eval/step-{step}.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"accuracy": right / len(rows)}))


def test_a_run_that_has_collapsed_says_so_and_is_exported_only_by_choice(train, grpo):
    options = f"data.eval={write_jsonl('test.jsonl', questions(*map(str, range(24))))}", "eval.every=1", "run.dir=run"
    train(*options).ok()
    for name, counts in {"at step 1": (2, 10, 0), "before training": (10, 1, 0), "": (9, 10, 8)}.items():
        for step, right in enumerate(counts):
            set_verdicts("run", step, right)
        assert ("--checkpoint best" in train(*options).ok().out) == bool(name)
        if name:
            grpo("export", "run", "--to", "refused").refused(f"from 0.417 {name} to 0.000", "--checkpoint")
    grpo("export", "run", "--to", "within chance").ok()
    set_verdicts("run", 2, 0)
    grpo("export", "run", "--to", "chosen", "--checkpoint", "last").ok()


def test_pruning_reads_only_the_evaluations_of_the_checkpoints_that_are_left(train, monkeypatch):
    train("eval.every=1", "run.dir=run").ok()
    for step in range(3, 60):
        shutil.copy("run/eval/step-1.json", f"run/eval/step-{step}.json")
    asked, summary_at = [], history.summary_at
    monkeypatch.setattr(history, "summary_at", lambda folder, step: asked.append(step) or summary_at(folder, step))
    history.prune(RunFolder(Path("run")), 1)
    assert set(asked) == {1, 2} and len(os.listdir("run/checkpoints")) <= 2


def test_students_quantiles():
    assert [student(each) for each in (1, 2, 4, 30)] == pytest.approx([12.706, 4.303, 2.776, 2.042], abs=1e-3)


def simulated_seeds(draw, difficulty, seeds, spread, gain=0.0):
    """Each seed's verdicts. Problems differ widely, and a seed shifts the chance of all of them."""
    chances = difficulty + gain + draw.normal(0, spread, (seeds, 1))
    return [dict(enumerate(row)) for row in (draw.random(chances.shape) < chances).astype(float).tolist()]


@pytest.mark.parametrize(("seeds", "spread", "problems"), [(3, 0.02, 1319), (5, 0.04, 200)])
def test_a_95_percent_interval_covers_95_percent(seeds, spread, problems):
    draw, tries, covered = np.random.default_rng(0), 250, np.zeros(3)
    for _ in range(tries):
        difficulty = draw.uniform(0.15, 0.75, problems)
        start = simulated_seeds(draw, difficulty, 1, 0.0) * seeds
        first, second = (simulated_seeds(draw, difficulty, seeds, spread, 0.05) for _ in range(2))
        estimates = (
            comparison.difference(first, second),
            comparison.difference(start, first, same_runs=True),
            comparison._accuracy(first),
        )
        covered += [each["low"] <= truth <= each["high"] for each, truth in zip(estimates, (0, 0.05, 0.5), strict=True)]
    assert all(covered / tries >= 0.92) and covered[0] / tries <= 0.985


def test_with_one_seed_a_difference_is_of_checkpoints(train, grpo):
    for algo, seed in ("grpo", 0), ("grpo", 1), ("rloo", 0), ("rloo", 1):
        train(f"algo={algo}", f"seed={seed}", "eval.every=2", "data.holdout=0.3", f"run.dir=runs/{algo}{seed}").ok()
    assert "checkpoint" not in grpo("report", "runs").ok().out
    shutil.copytree("runs/rloo0", "copy")
    assert "for these checkpoints" in grpo("report", "runs/grpo0", "runs/grpo1", "runs/rloo0", "copy").ok().out
