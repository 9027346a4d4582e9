"""An accuracy exists only where its meaning is known, and says what decided it."""

import json
from pathlib import Path

import pytest

from grpo_cli.graders.math.equivalence import equivalent
from grpo_cli.reporting.comparison import StoredRun
from grpo_cli.runs.folder import RunFolder
from support.grading import scores
from support.judge import serving_judge
from support.tiny import read_jsonl, write_jsonl

REWARDS = """
def tagged(completions, **_):
    return [1.0 * ("<a>" in text) for text in completions]

def right(completions, answer, **_):
    return [5.0 if f"<a>{gold}</a>" in text else -2.5 for text, gold in zip(completions, answer)]

def stars(completions, **_):
    return [1.0 if "999" in text else 5.0 for text in completions]

def small_pay(completions, **_):
    return [0.6 if text.startswith("1") else -1.0 for text in completions]

def partial_credit(completions, **_):
    return [0.3 * text.startswith("2") for text in completions]

def late_stars(completions, trainer_state, **_):
    return [1.0 + 4 * (trainer_state.global_step == 1) * text.startswith("1") for text in completions]

def constant(completions, **_):
    return [0.0] * len(completions)

def think_format_reward(completions, **_):
    return [1.0] * len(completions)

def cost(completions, answer, **_):
    return [-float(gold not in text) for text, gold in zip(completions, answer)]

def near_miss(completions, answer, **_):
    return [3.0 if text == f"<a>{gold}</a>" else float("<a>" in text) for text, gold in zip(completions, answer)]

def only_sums(completions, prompts, **_):
    return [1.0 if "+" in prompt else None for prompt in prompts]

class Game:
    def step(self, text):
        return "", 0.0, True
"""


@pytest.fixture
def graded(grpo):
    """Grades three wrong responses, and any others."""
    Path("own.py").write_text(REWARDS)

    def call(*arguments, more=()):
        rows = [{"prompt": f"{n}+{n}?", "answer": str(2 * n), "completion": "<a>999</a>"} for n in (1, 2, 3)]
        rows = [row | {"completion_ids": [1]} for row in (*rows, *more)]
        return grpo("eval", "--completions", write_jsonl("rows.jsonl", rows), *arguments, "--json")

    return call


@pytest.mark.parametrize(
    ("options", "setting"),
    [
        (["reward.fn=[own.py:tagged,own.py:right]"], "reward.correct."),
        (["reward.fn=[length,own.py:tagged,own.py:right]"], "reward.correct."),
        (["reward=own.py:stars"], "reward.correct_at"),
        (["reward=own.py:stars", "reward.correct=stars"], "reward.correct_at"),
        (["reward=think_format"], "reward.correct."),
        (["reward=own.py:think_format_reward"], "reward.correct=think_format_reward"),
        (["reward=own.py:cost"], "reward.correct_at"),
        (["reward=own.py:near_miss"], "reward.correct_at"),
        (["reward=regex", "reward.pattern=<a>"], "reward.correct."),
    ],
)
def test_there_is_no_accuracy_where_it_would_be_a_guess(options, setting, graded):
    result = graded(*options).ok().json
    assert result["accuracy"] is None and setting in result["no_accuracy"] and result["reward"] is not None
    graded(*options, "--min-accuracy", "0").refused(setting)


@pytest.mark.parametrize(
    ("options", "decider"),
    [
        (["reward.fn=[own.py:tagged,own.py:right]", "reward.correct=right", "reward.correct_at=5"], "right"),
        (["reward=own.py:stars", "reward.correct_at=4"], "stars"),
        (["reward.fn=[think_format,math]"], "math"),
        (["reward.fn=[own.py:tagged,length,math]"], "math"),
        (["reward.fn=[regex,math]", "reward.pattern=<a>"], "math"),
        (["reward.fn=[regex,math]", "reward.pattern=<a>", "reward.correct=first"], "math"),
    ],
)
def test_the_reward_that_checks_the_answer_decides_and_is_named(options, decider, graded):
    ran = graded(*options, "--min-accuracy", "0.9", more=[{"answer": "8", "completion": r"<a>8</a> \boxed{8}"}])
    assert (ran.code, ran.json["accuracy"], ran.json["decided_by"]) == (3, 0.25, decider)


def test_an_environment_and_a_function_are_two_rewards_of_the_users(graded, grpo, tiny):
    planned = grpo("train", "--config", tiny, "env=own.py:Game", "--dry-run", "--json").ok().json["reward"]
    assert "starts_with_one, env" in planned["no_accuracy"]
    planned = grpo("train", "--config", tiny, "env=calculator", "--dry-run", "--json").ok().json["reward"]
    assert planned["decided_by"] == "starts_with_one"


def test_every_command_names_the_reward_that_decides(train, grpo, tiny):
    outputs = [train("--dry-run").ok().out, grpo("rollout", "--config", tiny).ok().out]
    outputs += [train("eval.every=2", "run.dir=run").ok().out, grpo("eval", "run").ok().out]
    outputs += [grpo("report", "run").ok().out, Path("run/report.html").read_text()]
    assert all("reward starts_with_one" in output for output in outputs)


def test_a_scale_that_shows_late_voids_the_runs_accuracies_for_good(graded, train, grpo):
    options = "reward=own.py:late_stars", "eval.every=1", "run.dir=run"
    ran = train(*options, "--json").ok()
    assert json.loads(Path("run/eval/step-0.json").read_text())["accuracy"] == 1 and "reward.correct_at" in ran.err
    assert ran.json["eval_before"]["accuracy"] is None is ran.json["eval_after"]["accuracy"]
    assert train(*options, "train.steps=3", "--json").ok().json["eval_after"]["accuracy"] is None
    assert [row["accuracy"] for row in read_jsonl("run/metrics.jsonl")] == [1, None, None]
    assert grpo("report", "run", "--json").ok().json["runs"][0]["before"] is None
    grpo("eval", "run", "--min-accuracy", "0.9").refused("reward.correct_at")
    assert grpo("eval", "run", "reward.correct_at=5", "--json").ok().json["accuracy"] == 0
    train(*options, "train.steps=4", "reward.correct_at=5").ok()
    assert [row["accuracy"] for row in StoredRun.read(RunFolder(Path("run"))).metrics] == [None, None, None, 0]


def test_evaluations_with_different_thresholds_do_not_compare(graded):
    low, high = (graded("reward=own.py:constant", f"reward.correct_at={at}").ok().json for at in (0, 1))
    assert (low["accuracy"], high["accuracy"]) == (1, 0) and low["grading"] != high["grading"]


@pytest.mark.parametrize(
    "options",
    [
        "reward=own.py:small_pay",
        "reward.fn=[exact,own.py:partial_credit]",
        "reward=own.py:partial_credit",
        "reward=own.py:partial_credit pace=fast",
    ],
)
def test_dapo_learns_from_any_reward_that_varies(options, graded, train):
    data = write_jsonl(
        "data.jsonl", [{"question": f"Q{n}", "answer": "1" if "small" in options else "never"} for n in range(9)]
    )
    train("algo=dapo", f"data.train={data}", "algo.rounds.max=1", *options.split(), "run.dir=run").ok()
    assert all(row["updates/taken"] and not row["accuracy"] for row in read_jsonl("run/metrics.jsonl"))


@pytest.mark.parametrize("algo", ["grpo", "dapo"])
def test_a_run_without_an_update_is_no_success(algo, graded, train):
    options = f"algo={algo}", "reward=own.py:constant", "train.steps=1", "run.dir=run"
    for _ in range(2):
        train(*options).refused("has not updated the policy", code=1)
    assert json.loads(Path("run/run.json").read_text())["status"] == "failed"
    train(*options, "train.needs_update=false").ok()


def test_a_run_that_would_end_within_its_critics_steps_is_refused(train):
    assert "Loading" not in train("algo=vapo").refused("algo.critic.pretrain_steps=50", "train.needs_update").err


def test_vapo_does_not_imitate_responses_that_may_be_wrong(graded, train):
    options = "algo=vapo", "algo.critic.pretrain_steps=0"
    train(*options, "reward.fn=[own.py:tagged,own.py:right]").refused("algo.nll", "reward.correct")
    train(*options, "reward.correct=null").refused("algo.nll", "reward.correct")
    train(*options, "reward=own.py:stars").refused("algo.nll", "reward.correct_at")


@pytest.mark.parametrize(("reward", "text"), [("math", r"\boxed{4}"), ("exact", "4"), ("choice", "B")])
def test_a_response_that_was_cut_off_is_not_paid(reward, text):
    options, problem = (f"reward.fn=[length,{reward}]", "reward.weights=[0,1]"), {"prompt": "Q\nA) 3\nB) 4"}
    [whole], [cut] = (scores([text], *options, finish=finish, **problem) for finish in ("stop", "length"))
    assert (whole.reward, whole.correct, cut.reward, cut.correct) == (1, True, 0, False)
    assert scores([text], *options, "reward.require_stop=false", finish="length", **problem)[0].reward == 1


def test_a_list_of_different_answers_needs_a_setting(grpo, train):
    rows = [{"question": "Roots?", "answer": [2, 3], "completion": rf"\boxed{{{each}}}"} for each in ("2", "3, 2")]
    file = write_jsonl("roots.jsonl", rows)
    grpo("eval", "--completions", file).refused("reward.answers=any", "reward.answers=all")
    train(f"data.train={file}", "reward=math", "--dry-run").refused("reward.answers")
    for meaning, verdicts in ("any", [True, False]), ("all", [False, True]):
        grpo("eval", "--completions", file, f"reward.answers={meaning}", f"run.dir={meaning}").ok()
        assert [row["correct"] for row in read_jsonl(f"{meaning}/samples.jsonl")] == verdicts
    assert (
        train(f"data.train={file}", "reward=math", "reward.answers=all", "--dry-run", "--json")
        .ok()
        .json["reward"]["correct"]
    )
    alike = write_jsonl("half.jsonl", [{"answer": ["1/2", "0.5"], "completion": "0.5"}])
    assert grpo("eval", "--completions", alike, "--json").ok().json["accuracy"] == 1


@pytest.mark.parametrize(
    ("row", "way_out"),
    [
        ({"question": "Sky?", "options": ["red", "blue"], "answer": "B"}, "reward=choice"),
        ({"question": "Sky?\nA) red\nB) blue", "answer": "B"}, "reward=choice"),
        ({"question": "Sort b a", "answer": "a b", "reasoning_gym": "{}"}, "reward=reasoning_gym"),
    ],
)
def test_math_is_refused_on_rows_that_have_a_reward_of_their_own(row, way_out, train, grpo):
    file = write_jsonl("rows.jsonl", [row | {"completion": "B) blue"}])
    train(f"data.train={file}", "reward=math", "--dry-run").refused(way_out)
    grpo("eval", "--completions", file).refused(way_out)


def test_a_function_without_the_answer_does_not_decide_beside_a_judge(graded):
    with serving_judge(lambda said: (200, "Score: 1")) as judge:
        assert graded("reward.fn=[judge,own.py:tagged]", *judge.options).ok().json["accuracy"] is None


def test_rows_that_the_deciding_reward_does_not_apply_to_are_not_wrong(graded):
    result = graded("reward.fn=[own.py:only_sums,length]", more=[{"prompt": "A poem", "completion": "Roses"}]).ok().json
    assert (result["accuracy"], result["judged_problems"], result["problems"]) == (1, 3, 4)


def test_a_users_reward_that_finds_nothing_right_gets_advice(graded):
    assert "reward.completions=with_prompt" in graded("reward=own.py:constant").ok().err


def test_saved_problems_are_told_apart_by_all_of_their_question(grpo):
    rows = [
        {"Body": body, "Question": "How many?", "Answer": 1, "Completion": said} for body, said in ("a1", "b2", "c2")
    ]
    assert grpo("eval", "--completions", write_jsonl("rows.jsonl", rows), "--json").ok().json["problems"] == 3


def test_an_answer_that_nothing_could_match_is_no_wrong_response(grpo, train):
    right, worked = ({"answer": answer, "completion": "18"} for answer in ("18", "She sells 9 eggs. " * 80 + "A: 18"))
    result = grpo("eval", "--completions", write_jsonl("few.jsonl", [right, right, worked]), "--json").ok().json
    assert (result["accuracy"], result["left_out"]) == (1, {"unreadable_answer": 1})
    most = write_jsonl("most.jsonl", [row | {"question": f"Q{n}"} for n, row in enumerate([right, *[worked] * 30])])
    grpo("eval", "--completions", most).refused("cannot match 30 of 31", "data.answer_column")
    train(f"data.train={most}", "reward=math", "--dry-run").refused("cannot match 30")


def test_an_empty_column_is_not_the_answer(grpo):
    file = write_jsonl("rows.jsonl", [{"answer": None, "label": "4", "completion": "4"}])
    assert grpo("eval", "--completions", file, "--json").ok().json["accuracy"] == 1


@pytest.mark.parametrize("answer", ["350 (g)", "350 (m)", "350 (power drills)", "350 (third graders)"])
def test_a_references_unit_in_brackets_is_not_asked_for(answer):
    assert [equivalent(each, answer, "") for each in ("350", "35")] == [True, False]
