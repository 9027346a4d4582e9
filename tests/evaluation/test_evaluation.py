from pathlib import Path

import numpy as np
import pytest

from grpo_cli.evaluation.statistics import majority_vote, paired_difference, pass_at_k, share
from grpo_cli.records import prompt_text
from support.tiny import IDLE, read_jsonl, write_jsonl

TRIALS = 1500


def coverage(intervals, truth):
    return np.mean([interval["low"] <= truth <= interval["high"] for interval in intervals])


@pytest.mark.parametrize(("problems", "samples"), [(20, 1), (200, 1), (30, 8), (200, 8)])
@pytest.mark.parametrize(("a", "b"), [(0.5, 0.5), (0.2, 3), (8, 1)])
def test_accuracy_intervals_cover_the_truth(problems, samples, a, b):
    """Problems' pass rates come from a beta distribution, so the responses to one problem are correlated."""
    draw = np.random.default_rng(0)
    correct = draw.binomial(samples, draw.beta(a, b, (TRIALS, problems)))
    intervals = [share((row / samples).tolist()) for row in correct]
    assert coverage(intervals, a / (a + b)) >= 0.93
    if problems == 200:  # and they are not wider than they need be
        assert np.mean([i["high"] - i["low"] for i in intervals]) < 1.5 * 2 * 1.96 * (correct / samples).mean(1).std()


@pytest.mark.parametrize("k", [1, 4, 8])
def test_pass_at_k_is_unbiased_and_covered(k):
    draw, a, b = np.random.default_rng(0), 0.5, 2
    truth = 1 - np.prod([(b + i) / (a + b + i) for i in range(k)])
    by_count = np.array([pass_at_k(8, count, k) for count in range(9)])
    estimates = by_count[draw.binomial(8, draw.beta(a, b, (TRIALS, 100)))]
    assert estimates.mean() == pytest.approx(truth, abs=0.004)
    assert 0.93 <= coverage([share(row.tolist()) for row in estimates], truth) <= 0.985


@pytest.mark.parametrize("problems", [30, 200])
def test_paired_intervals_cover_the_true_difference(problems):
    draw = np.random.default_rng(0)
    rates = draw.beta(0.5, 0.5, (TRIALS, problems))
    first, second = draw.binomial(1, 0.8 * rates), draw.binomial(1, rates)
    intervals = [paired_difference(a.tolist(), b.tolist()) for a, b in zip(first, second, strict=True)]
    assert 0.93 <= coverage(intervals, 0.1) <= 0.98


def test_majority_vote():
    assert majority_vote(["1", "1", "2", None, None, None], [True, True, False, False, False, False]) == 1
    assert majority_vote(["1", "2"], [True, False]) == 0.5
    assert majority_vote([None], [False]) == 0


def test_saved_completions_are_graded_with_no_model(grpo):
    texts = {"a": ["\\boxed{0.5}", "It is 1/2.", "\\boxed{3}", "Who knows."], "b": ["\\boxed{3}"] * 4}
    rows = [{"prompt": p, "completion": t, "answer": "0.5", "source": p} for p, group in texts.items() for t in group]
    file = write_jsonl("saved.jsonl", rows)
    result = grpo("eval", "--completions", file, "--json").ok().json
    figures = [result[name] for name in ("accuracy", "strict_accuracy", "pass@2", "pass@4", "majority")]
    assert figures == pytest.approx([0.25, 0.125, 5 / 12, 0.5, 0.5])
    assert (
        result["verdicts"] == {"correct": 2, "wrong": 5, "no_answer": 1} and result["by_source"]["a"]["accuracy"] == 0.5
    )
    shown = grpo("eval", "--completions", file, "--min-accuracy", "0.25").ok().out
    assert all(name in shown for name in ("strict accuracy", "lenient accuracy", "pass@4", "majority", "25.0% ["))
    assert (
        grpo("eval", "--completions", file, "--min-accuracy", "0.3", "--json").refused(code=3).json["accuracy"] == 0.25
    )
    grpo("eval", "--completions", write_jsonl("bad.jsonl", [{"answer": "1"}])).refused("row 1 has no completion")


def test_each_source_of_one_problems_responses_has_its_own_accuracy(grpo):
    answers = {"large": "1112", "small": "1222"}
    rows = [
        {"prompt": f"Q{n}", "completion": own[n], "answer": "1", "source": source}
        for n in range(4)
        for source, own in answers.items()
    ]
    result = grpo("eval", "--completions", write_jsonl("saved.jsonl", rows), "--json").ok().json
    assert (result["problems"], result["samples"], result["accuracy"]) == (4, 2, 0.5)
    assert {name: own["accuracy"] for name, own in result["by_source"].items()} == {"large": 0.75, "small": 0.25}


def test_text_without_token_ids_is_refused_by_the_rewards_that_count_them(grpo):
    Path("own.py").write_text(
        "def lists(completions, completion_ids, **_):\n    return [1.0] * len(completions)\n"
        "def counts(completion_ids, **_):\n    return [float(len(ids)) for ids in completion_ids]\n"
        "def asks(completions, **rest):\n    return [float(len(ids)) for ids in rest['completion_ids']]\n"
        "class Counter:\n    def __call__(self, completion_ids, **_):\n        return counts(completion_ids)\n"
    )
    text = "eval", "--completions", write_jsonl("text.jsonl", [{"completion": "It is 1.", "answer": "1"}])
    for reward in "length", "own.py:counts", "own.py:asks", "own.py:Counter":
        grpo(*text, f"reward={reward}").refused("row 1 has no completion_ids")
    grpo(*text, "reward=own.py:lists").ok()
    with_ids = write_jsonl("ids.jsonl", [{"completion": "It is 1.", "completion_ids": [5, 6, 7]}])
    assert grpo("eval", "--completions", with_ids, "reward=own.py:counts", "--json").ok().json["reward"] == 3


def test_eval_of_a_run_repeats_its_own_evaluation_and_changes_nothing(train, grpo):
    trained = train("run.dir=run", "eval.every=2", "eval.samples=4", "data.holdout=0.3", "--json").ok().json
    before = {path: path.stat().st_mtime_ns for path in Path("run").rglob("*")}
    again = grpo("eval", "run", "--json").ok().json
    assert {name: again[name] for name in trained["eval_after"]} == trained["eval_after"]
    assert before == {path: path.stat().st_mtime_ns for path in Path("run").rglob("*")}
    samples = Path(again["run_dir"], "samples.jsonl")
    rows = [row["row"] for row in read_jsonl(samples)]
    assert len(rows) == 16 and rows == sorted(rows)
    regraded = grpo("eval", "run", "--completions", samples, "--json").ok().json
    assert (regraded["accuracy"], regraded["pass@4"]) == (again["accuracy"], again["pass@4"])
    greedy = grpo("eval", "run", "eval.samples=3", "eval.top_k=1", "eval.limit=2", "--json").ok().json
    assert greedy["problems"] == 2 and greedy["accuracy"] == pytest.approx(greedy["pass@3"])


def test_eval_of_a_run_that_held_nothing_out_says_so(train, grpo):
    train("run.dir=run").ok()
    assert "overlap with the training set" in grpo("eval", "run").ok().err


def test_eval_of_a_run_on_other_problems(train, grpo):
    train("run.dir=run", "eval.every=2", "data.holdout=0.5").ok()
    assert "overlap" not in grpo("eval", "run", "--dry-run").ok().err
    assert grpo("eval", "run", "data.holdout=0.9", "--dry-run", "--json").ok().json["data"]["overlap"] == 6
    mine = write_jsonl("mine.jsonl", [{"question": f"New {n}", "answer": "1"} for n in range(5)])
    grpo("eval", "run", f"data={mine}").refused(f"data.eval={mine}")
    assert grpo("eval", "run", f"data.eval={mine}", "--json").ok().json["problems"] == 5
    grpo("eval", "run", "eval.samples=2", "eval.temperature=0").refused("Greedy")


def test_rollout_shows_groups_and_shares(grpo, tiny):
    hostile = "[bold]x\x1b[2J"
    data = write_jsonl("data.jsonl", [{"question": f"{hostile}{n}", "answer": "1"} for n in range(4)])
    shown = grpo("rollout", "--config", tiny, f"data.train={data}").ok().out
    assert all(part in shown for part in ("advantage", "Pass rate per prompt", "all wrong", "cut off", "[bold]x\\x1b"))
    assert "\x1b" not in shown
    result = grpo("rollout", "--config", tiny, "--json").ok().json
    assert len(result["pass_rates"]) == 4 and result["shares"]["mixed"] == np.mean(
        [0 < r < 1 for r in result["pass_rates"]]
    )


def test_a_file_of_which_no_row_can_be_graded_is_no_result(grpo):
    Path("broken.py").write_text("def reward(completions, **_):\n    return [1 / len(text) for text in completions]")
    empty, whole = ({"completion": text, "answer": "1"} for text in ("", "1"))
    command = "eval", "reward=broken.py:reward", "--json", "--completions"
    ran = grpo(*command, write_jsonl("none.jsonl", [empty] * 2))
    assert ran.code == 1 and "every response" in ran.json["error"] and "ZeroDivisionError" in ran.json["error"]
    assert grpo(*command, write_jsonl("some.jsonl", [empty, whole])).ok().json["accuracy"] == 0.5


@pytest.mark.parametrize(("pattern", "is_advised"), [("", False), ("never written", True)])
def test_rollout_advises_a_higher_limit_only_where_being_cut_off_does_harm(pattern, is_advised, grpo, tiny):
    data = write_jsonl("data.jsonl", [{"question": f"Question {n}"} for n in range(4)])
    options = (
        f"data.train={data}",
        "reward=regex",
        f"reward.pattern={pattern}",
        "reward.correct=regex",
        "rollout.max_new_tokens=1",
    )
    shown = grpo("rollout", "--config", tiny, *options).ok().out
    assert ("Raise rollout.max_new_tokens" in shown) == is_advised
    assert "answer:" not in shown


@pytest.mark.parametrize(
    ("calls", "shown"),
    [
        ([{"type": "function", "function": {"name": "add", "arguments": {"a": "1"}}}], "add(a='1')"),
        ([{"function": {"name": "add", "arguments": '{"a": 1}'}}], 'add({"a": 1})'),
        ([{"name": "now"}], "now()"),
        (["add 1"], "add 1"),
        ("add 1", "add 1"),
    ],
)
def test_a_prompts_own_calls_are_shown_however_the_data_writes_them(calls, shown):
    assert prompt_text([{"role": "assistant", "content": None, "tool_calls": calls}]) == f"assistant: {shown}"


def test_a_reward_that_rejects_every_answer_shows_in_the_dry_run_and_in_the_best_checkpoint(train, grpo):
    Path("never.py").write_text("def reward(completions, **_):\n    return [0.0] * len(completions)")
    data = write_jsonl("data.jsonl", [{"question": f"Question {n}", "answer": "1"} for n in range(8)])
    options = f"data.train={data}", "train.steps=1", "eval.every=1", "run.dir=run"
    assert "NOT count as correct" not in train(*options, "reward=math", "--dry-run").ok().out
    assert "NOT count as correct" in train(*options, "reward=never.py:reward", "--dry-run").ok().out
    train(*options, "reward=never.py:reward", IDLE).ok()
    for checkpoint in "best", "last":
        said = grpo("eval", "run", "--checkpoint", checkpoint, "--dry-run").ok().err
        assert ("not even the best" in said) == (checkpoint == "best")
