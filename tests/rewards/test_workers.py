"""Users' rewards, in worker processes."""

from pathlib import Path

import pytest

from support.grading import scores
from support.tiny import IDLE, read_jsonl, write_jsonl

REWARDS = """
import asyncio, os
import numpy

def trl_style(prompts, completions, completion_ids, solution, level, trainer_state, log_metric, log_extra, **kwargs):
    print("noise on stdout")
    assert prompts[0][0]["role"] == "user" and completion_ids[0] == [7] and trainer_state.global_step == 2
    log_metric("level", level[0])
    log_extra("seen", [c[0]["content"] for c in completions])
    return numpy.array([c[0]["content"] == s for c, s in zip(completions, solution)], dtype=float)

async def slow_judge(completions):
    await asyncio.sleep(0)
    return [None if text == "skip" else 0.5 for text in completions]

def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": float(solution_str == ground_truth), "source": data_source, "index": extra_info["index"]}

def fragile(completions, **_):
    for text in completions:
        while text == "hang":
            pass
        if text == "crash":
            os._exit(3)
    return [float(text) for text in completions]

def late_failure(completions, trainer_state, **_):
    return [1 / (trainer_state.global_step - 1) for _ in completions]

def wrong_signature(text, gold):
    return 1.0

def one_score(completions, **_):
    return 1.0
"""


@pytest.fixture(autouse=True)
def rewards(in_own_folder):
    Path("r.py").write_text(REWARDS)


def test_a_trl_reward_works_unchanged():
    right, wrong = scores(
        ["4", "5"], "reward=r.py:trl_style", prompt=[{"role": "user", "content": "Q"}], columns={"level": 3}
    )
    assert (right.reward, right.status, wrong.reward, wrong.status) == (1, "correct", 0, "wrong")
    assert wrong.logged == {"level": 3, "seen": "5"}


def test_a_verl_reward_works_unchanged():
    [score] = scores(["4"], "reward=r:compute_score", columns={"data_source": "mine", "extra_info": {"index": 9}})
    assert score.correct and score.logged == {"source": "mine", "index": 9}


def test_rewards_combine_by_weight_and_correctness_stays_apart():
    combined = "reward.fn=[r.py:slow_judge,exact]", "reward.weights=[4,1]", "reward.correct=exact"
    right, wrong, skipped = scores(["4", "5", "skip"], *combined)
    assert [(s.reward, s.correct) for s in (right, wrong, skipped)] == [(3, True), (2, False), (0, False)]
    assert skipped.parts == {"slow_judge": 0, "exact": 0}
    unjudged = scores(["4", "skip"], "reward=r.py:slow_judge", "reward.correct=null")
    assert [(s.reward, s.correct, s.status) for s in unjudged] == [(0.5, None, "scored"), (0, None, "scored")]


def test_a_hang_a_crash_or_a_nan_costs_only_its_own_response():
    found = scores(["1", "hang", "crash", "nan", "word", "hang", "0"], "reward=r.py:fragile", "reward.timeout=0.5")
    assert [s.status for s in found] == ["correct", "timed_out", "failed", "failed", "failed", "timed_out", "wrong"]
    assert [s.reward for s in found] == [1, 0, 0, 0, 0, 0, 0]


def test_a_tower_of_powers_is_killed_and_the_next_answer_graded():
    found = scores(
        ["\\boxed{9^{9^{9^{9}}}}", "\\boxed{\\sqrt{16}}", "No idea."], "reward.timeout=2", "reward.workers=1"
    )
    assert [score.status for score in found] == ["wrong", "correct", "no_answer"]
    assert found[0].reward == 0 and "reward.timeout" in found[0].stalled


def test_a_cut_off_response_can_be_denied_its_reward():
    assert not scores(["4"], "reward=exact", "reward.require_stop=true", finish="length")[0].correct


def test_a_high_failure_rate_stops_the_run_with_the_traceback_and_the_row(train):
    ran = train("reward.fn=r.py:late_failure", "run.dir=run", "--json")
    ran.refused("task.jsonl, row", 'r.py", line', "ZeroDivisionError", code=1)
    assert ran.json["status"] == "failed" and Path("run/checkpoints/step-1").exists()


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ("r.py:wrong_signature", "asks for text, gold"),
        ("r.py:one_score", "a score for each completion"),
        ("r.py:fragil", "Did you mean fragile"),
        ("gone.py:f", "no file"),
        ("r.py", "file.py:name"),
        ("mth", "Did you mean math"),
        ("regex", "reward.pattern"),
    ],
)
def test_a_wrong_reward_is_refused_before_any_weights_load(reward, message, train):
    assert "Loading" not in train(f"reward.fn={reward}").refused(message).err


def test_a_reward_without_answers_needs_no_answer_column(train):
    source = write_jsonl("prompts.jsonl", [{"prompt": "a", "id": 1}, {"prompt": "b", "id": 2}])
    train(f"data.train={source}", "run.dir=run").ok()
    assert {row["columns"]["id"] for row in read_jsonl("run/samples/step-1.jsonl")} == {1, 2}
    train(f"data.train={source}", "reward.fn=exact").refused("no answer column")


def test_a_constant_reward_draws_a_warning(train):
    assert "slow_judge has been constant" in train("reward.fn=r.py:slow_judge", "train.steps=5", IDLE).ok().err
