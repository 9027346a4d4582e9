"""Users' rewards as people write them: their conventions, their failures, their processes and how many run at once."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from benchmark.judge import Judge, write_rewards

from grpo_cli.config.compose import compose
from grpo_cli.errors import RunError
from support.grading import grader_for, score_with, scores
from support.processes import TESTS, is_gone, wait_until
from support.tiny import IDLE, read_jsonl, write_jsonl

REWARDS = """
import asyncio, atexit, decimal, fractions, multiprocessing, os, signal, subprocess, time
from concurrent.futures import ProcessPoolExecutor

def one(text):
    return float(text.startswith("1"))

def note(text):
    with open("calls", "a") as file:
        file.write(text + "\\n")

def breaks_on_groups(completions, **_):
    sorted(completions, key=lambda text: {"len": len(text)})
    return [1.0] * len(completions)

def vote(completions, **_):
    note(str(len(completions)))
    assert "poison" not in completions
    return [float(completions.count(text) == max(map(completions.count, completions))) for text in completions]

def vote_with_outage(completions, trainer_state, **_):
    if trainer_state.global_step == 1 and len(completions) > 1:
        raise ConnectionError("flaky")
    return list(map(one, completions))

def vote_with_hiccup(completions, trainer_state, failed=[], **_):
    if trainer_state.global_step == 1 and not failed:
        failed.append(1)
        raise ConnectionError("flaky")
    return list(map(one, completions))

def slow_for_each(completions, **_):
    for text in completions:
        note(text)
        time.sleep(0.5)
    return [1.0] * len(completions)

async def judge(solution_str, **_):
    note(solution_str)
    await asyncio.sleep(3600 if solution_str == "wait" else 0.1)
    while solution_str == "spin":
        pass
    return 1.0

async def one_at_a_time(solution_str, lock=asyncio.Lock(), **_):
    async with lock:
        await asyncio.sleep(0.1)
    return 1.0

def runs_the_response(solution_str, **_):
    import importlib, sys
    with open("solution.py", "w") as file:
        file.write(f"value = {solution_str}")
    importlib.invalidate_caches()
    name = "attempt_" + solution_str
    spec = importlib.util.spec_from_file_location(name, os.path.abspath("solution.py"))
    sys.modules[name] = importlib.util.module_from_spec(spec)
    return float(len(solution_str))

async def blocking(solution_str, **_):
    time.sleep(0.3)
    return 1.0

async def in_main_thread(completions):
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    return [1.0] * len(completions)

def own_loop(completions):
    return asyncio.run(in_main_thread(completions))

def hidden_async(completions):
    return in_main_thread(completions)

def terminate(completions):
    for wait in (0, 0.1):
        process = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
        process.start(), time.sleep(wait), process.terminate(), process.join()
    return list(map(one, completions))

def pool_fork(completions):
    with multiprocessing.get_context("fork").Pool(2) as pool:
        return pool.map(one, completions)

def pool_spawn(completions):
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return list(pool.map(one, completions))

def buffered(completions, files=[]):
    files.append(open("audit.log", "a"))
    files[-1].write("graded")
    atexit.register(note, "exit handler")
    return [1.0] * len(completions)

def child(completions):
    note(f"{os.getpid()} {subprocess.Popen(['sleep', '600']).pid}")
    while completions == ["spin"]:
        pass
    return [1.0] * len(completions)

def for_math(completions, task):
    return [1.0 if each == "math" else None for each in task]

def for_code(completions, task):
    return [1.0 if each == "code" else None for each in task]

def goes_down(completions, trainer_state, **_):
    return [None if trainer_state.global_step else 1.0] * len(completions)

def never(completions):
    return [0.0] * len(completions)

def starts_with_one(completions):
    return list(map(one, completions))

def as_chat(completions, prompts, **_):
    return [float(c[0]["content"] == "4" and p[0]["content"] == "Q") for c, p in zip(completions, prompts)]

def as_text(completions):
    return [float(text.strip() == "4") for text in completions]

def old_verl(solution_str, ground_truth):
    return float(solution_str.split("<assistant>")[1] == ground_truth)

def compute_score(data_sources, solution_strs, ground_truths, extra_infos=None):
    return [{"score": float(a == b), "n": len(solution_strs)} for a, b in zip(solution_strs, ground_truths)]

def get_penalty(limit, scale=1):
    def penalty(completion_ids, **_):
        return [-scale * len(ids) / limit for ids in completion_ids]
    return penalty

class Constant:
    def __init__(self, value):
        self.value = value
    async def __call__(self, completions):
        return [self.value] * len(completions)

def echo(completions, log_extra, given=None):
    log_extra("given", [repr(given)] * len(completions))
    return [1.0] * len(completions)

def numbers(completions):
    values = [decimal.Decimal("0.5"), fractions.Fraction(1, 4), 1e300, 10**400, decimal.Decimal("NaN")]
    return [values["abcde".index(text)] for text in completions]
"""


@pytest.fixture(autouse=True)
def rewards(in_own_folder):
    Path("own.py").write_text(REWARDS)


def calls():
    return Path("calls").read_text().split()


def rewards_of(*arguments, **problem):
    return [score.reward for score in scores(*arguments, **problem)]


def test_the_trial_call_has_a_whole_group(train):
    assert "Loading" not in train("reward.fn=own.py:breaks_on_groups").refused("in a group of 8", "TypeError").err


def test_a_response_that_breaks_a_comparing_reward_earns_the_lowest_and_the_others_are_compared():
    found = scores(["a", "poison", "a", "b"], "reward=own.py:vote")
    assert [score.reward for score in found] == [1, 0, 1, 0] and calls() == ["4", *["1"] * 8, "3"]
    assert all("AssertionError" in score.retried for score in found)


def test_a_reward_that_fails_only_on_groups_gives_no_scores_from_single_calls(train):
    train("reward.fn=own.py:vote_with_outage", "run.dir=run").refused("ConnectionError", code=1)
    assert len(read_jsonl("run/metrics.jsonl")) == 1


def test_a_call_that_is_repeated_is_shown_and_counted(train):
    assert "8 responses were graded again" in train("reward.fn=own.py:vote_with_hiccup", "run.dir=run").ok().err
    assert [(row["grading/retried"], row["grading/failed"]) for row in read_jsonl("run/metrics.jsonl")] == [
        (0, 0),
        (8, 0),
    ]


def test_the_time_limit_is_for_each_response():
    assert rewards_of(list("abcdef"), "reward=own.py:slow_for_each", "reward.timeout=2") == [1] * 6
    assert calls() == list("abcdef")


@pytest.mark.parametrize(
    ("form", "concurrency", "in_flight"), [("trl", None, 256), ("verl", None, 128), ("verl", 5, 5), ("trl", 3, 24)]
)
def test_an_async_judge_has_many_calls_in_flight(form, concurrency, in_flight, train):
    """The judge answers nobody until the expected number of requests waits. TRL's form makes 8 in each call."""
    with Judge(seconds=0.05) as judge:
        options = [f"reward.fn={write_rewards(Path())}:{form}_judge", f"reward.args.{form}_judge.port={judge.port}"]
        options += [f"reward.concurrency={concurrency}", "rollout.prompts=6"] if concurrency else ["rollout.prompts=32"]
        judge.hold_until(in_flight, after=8)  # the trial's
        train(*options, "reward.timeout=60", "train.steps=1", "run.dir=run").ok()
    [row] = read_jsonl("run/metrics.jsonl")
    assert judge.most_in_flight == in_flight and judge.requests == 8 + 8 * row["groups/sampled"]
    assert row["time/grade"] > 0 and row["grading/retried"] == 0


def test_an_async_call_that_hangs_is_cancelled_alone():
    found = scores(["a", "wait", "b"], "reward=own.py:judge", "reward.timeout=1", "reward.workers=1")
    assert [score.status for score in found] == ["correct", "timed_out", "correct"]
    assert not (found[0].retried or found[2].retried) and calls().count("wait") == 2


def test_an_async_call_that_blocks_its_worker_costs_one_score():
    found = scores(["spin", "a", "b"], "reward=own.py:judge", "reward.timeout=1", "reward.workers=1")
    assert [score.status for score in found] == ["timed_out", "correct", "correct"] and found[2].retried


@pytest.mark.parametrize(("name", "count"), [("blocking", 10), ("one_at_a_time", 20)])
def test_async_calls_that_only_queue_are_not_cut_short(name, count):
    assert rewards_of(["a"] * count, f"reward=own.py:{name}", "reward.timeout=1", "reward.workers=1") == [1] * count


def test_a_file_that_the_reward_writes_and_runs_is_not_taken_for_edited_code():
    assert rewards_of(["1", "22", "333"], "reward=own.py:runs_the_response", "reward.workers=1") == [1, 2, 3]


@pytest.mark.parametrize("folder", ["code", "exp.v2"])
def test_a_package_whose_name_cannot_be_imported_still_has_relative_imports(folder):
    Path(folder).mkdir()
    Path(folder, "helper.py").write_text("VALUE = 0.5")
    Path(folder, "mine.py").write_text("from .helper import VALUE\ndef reward(completions): return [VALUE]")
    assert rewards_of(["a"], f"reward={folder}/mine.py:reward") == [0.5]


@pytest.mark.parametrize("name", ["in_main_thread", "own_loop", "hidden_async", "terminate", "pool_fork", "pool_spawn"])
def test_a_reward_runs_as_in_plain_python(name):
    assert rewards_of(["1"], f"reward=own.py:{name}", "reward.timeout=30") == [1]


def test_a_worker_ends_cleanly_and_leaves_no_process():
    scores(["1"], "reward.fn=[own.py:buffered,own.py:child]")
    assert Path("audit.log").read_text() == "graded" and calls()[-2:] == ["exit", "handler"]
    wait_until(lambda: not psutil.pid_exists(int(calls()[1])) or is_gone(psutil.Process(int(calls()[1]))), seconds=10)


def test_no_process_outlives_a_killed_trainer():
    script = "from support.grading import scores; scores(['spin'], 'reward=own.py:child', 'reward.timeout=600')"
    with subprocess.Popen([sys.executable, "-c", f"import sys; sys.path.append({str(TESTS)!r}); {script}"]) as trainer:
        wait_until(lambda: Path("calls").exists() and calls(), trainer)
        left = [psutil.Process(int(pid)) for pid in calls()]
        trainer.send_signal(signal.SIGKILL)
    wait_until(lambda: all(map(is_gone, left)), seconds=10)


CRASHING = """
import os
{}
def reward(completions):
    {}
    return [helper.VALUE if text != "crash" else os._exit(1) for text in completions]
"""


@pytest.mark.parametrize("edited", ["main.py", "helper.py"])
@pytest.mark.parametrize("imports", [("import helper", ""), ("", "import helper")])
def test_a_new_worker_never_runs_edited_code(edited, imports):
    Path("main.py").write_text(CRASHING.format(*imports))
    Path("helper.py").write_text("VALUE = 1")
    with grader_for(compose(["reward=main.py:reward", "reward.workers=1"])) as grader:
        assert [score_with(grader, [text]).result()[0].reward for text in ("a", "crash", "a")] == [1, 0, 1]
        Path(edited).write_text(Path(edited).read_text() + "\nVALUE = 222")
        assert score_with(grader, ["a"]).result()[0].reward == 1
        with pytest.raises(RunError, match=f"{edited} has changed"):
            score_with(grader, ["crash"]).result()


def test_a_run_does_not_resume_after_a_change_to_a_file_that_its_reward_imports(train):
    Path("main.py").write_text(CRASHING.format("import helper", ""))
    Path("helper.py").write_text("VALUE = 1")
    train("reward.fn=main.py:reward", "run.dir=run", "train.steps=1", IDLE).ok()
    assert [Path(each["file"]).name for each in json.loads(Path("run/run.json").read_text())["imported_code"]] == [
        "helper.py"
    ]
    Path("helper.py").write_text("VALUE = 222")
    train("reward.fn=main.py:reward", "run.dir=run").refused("helper.py: the file has changed")


def test_the_first_reward_that_applies_decides_if_asked_to():
    both = "reward.fn=[own.py:for_math,own.py:for_code]"
    found = [
        scores(["a"], both, "reward.correct=first", columns={"task": task})[0] for task in ("math", "code", "other")
    ]
    assert [(score.correct, score.decided_by) for score in found] == [
        (True, "for_math"),
        (True, "for_code"),
        (None, None),
    ]
    assert scores(["a"], both, "reward.correct=0", columns={"task": "code"})[0].correct is None


@pytest.mark.parametrize("algo", ["dapo", "grpo"])
def test_a_format_reward_that_decides_correctness_draws_a_warning(algo, train):
    options = f"algo={algo}", "reward.fn=[own.py:never,own.py:starts_with_one]", "train.steps=1"
    assert "set reward.correct=starts_with_one" in train(*options, "reward.correct=never").ok().err
    assert "reward.correct" not in train(*options, "reward.correct=starts_with_one").ok().err


def test_responses_come_in_the_form_that_is_asked_for():
    chat = [{"role": "user", "content": "Q"}]
    assert "reward.completions=chat" in scores(["4"], "reward=own.py:as_chat")[0].error
    assert "reward.completions=text" in scores(["4"], "reward=own.py:as_text", prompt=chat)[0].error
    assert rewards_of(["4", "5"], "reward=own.py:as_chat", "reward.completions=chat") == [1, 0]
    assert rewards_of(["4", "5"], "reward=own.py:as_text", "reward.completions=text", prompt=chat) == [1, 0]
    assert rewards_of(["4", "5"], "reward.fn=[own.py:old_verl,exact]", "reward.completions=with_prompt") == [2, 0]


def test_with_prompt_gives_the_prompt_as_the_model_saw_it(train):
    Path("seen.py").write_text("def compute_score(solution_str, **_): return {'score': 0, 'seen': solution_str}")
    train(
        "reward.fn=seen.py:compute_score", "reward.completions=with_prompt", "train.steps=1", IDLE, "run.dir=run"
    ).ok()
    for row in read_jsonl("run/samples/step-1.jsonl"):
        assert (
            row["logged"]["seen"]
            == f"<|im_start|>user\n{row['prompt']}<|im_end|>\n<|im_start|>assistant\n{row['completion']}"
        )


def test_verls_batch_form_gets_the_group():
    found = scores(["4", "5"], "reward=own.py:compute_score")
    assert [(score.reward, score.logged) for score in found] == [(1, {"n": 2}), (0, {"n": 2})]


def test_arguments_go_to_a_factory_a_class_or_the_function():
    twice = "reward.fn=[own.py:get_penalty,own.py:get_penalty,own.py:Constant]", "reward.args.Constant.value=3"
    arguments = (
        "reward.args.get_penalty_0.limit=4",
        "reward.args.get_penalty_1.limit=2",
        "reward.args.get_penalty_1.scale=1e1",
    )
    assert scores(["a"], *twice, *arguments)[0].parts == {"get_penalty_0": -0.25, "get_penalty_1": -5, "Constant": 3}


@pytest.mark.parametrize(
    ("typed", "given"),
    [("3", 3), ("true", True), ("[1, a]", [1, "a"]), ("{a.b: 1}", {"a.b": 1}), ("'3'", "3"), ("007", "007")]
    + [(text, text) for text in ("Grade: be fair, # not harsh", "no", "{question}", "[Q] is right? [yes]")],
)
def test_an_argument_keeps_its_type_or_its_text(typed, given):
    assert compose(["reward=own.py:echo", f"reward.args.echo.given={typed}"]).reward.args == {"echo": {"given": given}}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("reward.fn=own.py:get_penalty", "reward.args.LABEL.limit"),
        ("reward.fn=own.py:echo reward.args.eco.given=1", "Did you mean echo"),
        ("reward.fn=own.py:echo reward.args.echo.gven=1", "no parameter gven"),
        ("reward.fn=own.py:vote reward.args.vote.completions=1", "cannot set completions"),
        ("reward.fn=own.py:echo reward.args.given=1", "reward.args.LABEL.NAME"),
        ("reward.fn=math reward.args.math.format=strict", "built-in"),
    ],
)
def test_a_wrong_argument_is_refused(arguments, message, train):
    train(*arguments.split(), "--dry-run").refused(message)


@pytest.mark.parametrize("init", [True, False])
def test_a_reward_in_a_package_may_use_relative_imports(init):
    Path("my-code/scoring/deep").mkdir(parents=True)
    Path("my-code/scoring/util.py").write_text("VALUE = 3")
    Path("my-code/scoring/deep/main.py").write_text("from ..util import VALUE\ndef reward(completions): return [VALUE]")
    for folder in ("my-code/scoring", "my-code/scoring/deep") if init else ():
        Path(folder, "__init__.py").touch()
    assert rewards_of(["a"], "reward=my-code/scoring/deep/main.py:reward") == [3]


def test_a_file_shadows_nothing_and_runs_no_package_that_it_does_not_need():
    Path("heavy").mkdir()
    Path("heavy/__init__.py").write_text("import a_whole_trainer")
    Path("heavy/math.py").write_text("import math\ndef reward(completions): return [math.sqrt(4)]")
    assert rewards_of(["a"], "reward=heavy/math.py:reward") == [2]


def test_any_kind_of_number_counts_and_one_that_would_overflow_does_not():
    found = scores(list("abcde"), "reward=own.py:numbers")
    assert [score.reward for score in found] == [0.5, 0.25, 0, 0, 0]
    assert all("too large" in score.error for score in found[2:4])


def test_saved_samples_of_one_problem_are_graded_as_a_group(grpo):
    rows = [{"prompt": prompt, "completion": text} for prompt, text in ("pa", "qx", "pa", "qx", "pb", "qx")]
    grpo("eval", "--completions", write_jsonl("saved.jsonl", rows), "reward=own.py:vote", "run.dir=run").ok()
    assert [row["reward"] for row in read_jsonl("run/samples.jsonl")] == [1, 1, 1, 1, 0, 1] and calls() == ["3", "3"]


def test_a_reward_that_falls_silent_or_misses_its_argument_draws_a_warning(train):
    rewards = "reward.fn=[own.py:goes_down,own.py:starts_with_one]"
    said = train(rewards, "reward.args.goes_down.trainer_stat=1", "train.steps=6").ok().err
    assert "goes_down has given only None for 5 steps" in said and "Did you mean trainer_state?" in said


OTHER_TRAINERS = """
def verifiers(completion, answer, info, **kwargs):
    return float(completion[-1]["content"] == answer) * info["weight"]

def reward_func(queries, prompts, labels):
    right = [float(query.removeprefix(prompt) == label) for query, prompt, label in zip(queries, prompts, labels)]
    return {"rewards": right, "scores": right, "extra_logs": {"length": list(map(len, queries))}}
"""


def test_verifiers_and_openrlhfs_rewards_are_called_as_they_expect():
    Path("others.py").write_text(OTHER_TRAINERS)
    Path("plain.py").write_text("def contains(completion, answer):\n    return 4.0 * (answer in completion)")
    functions = "reward.fn=[others.py:verifiers,others.py:reward_func,plain.py:contains]"
    right, wordy = scores(["4", "It is 4"], functions, columns={"info": '{"weight": 2}'})
    assert (right.reward, wordy.reward, right.logged) == (7, 4, {"length": len("<user>Q<assistant>4")})
