"""What a response causes costs it, and what a machine or a service causes does not."""

import errno
import itertools
import socket
import urllib.error
from pathlib import Path

import httpx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from grpo_cli import blame
from grpo_cli.commands.build import build_group_baseline
from grpo_cli.config.compose import compose
from grpo_cli.evaluation.evaluator import summarise
from grpo_cli.graders.base import Response
from grpo_cli.records import Episode, Group, Problem, Turn
from support.agents import call, observations
from support.grading import grader_for, scores
from support.judge import serving_judge
from support.tiny import read_jsonl, write_jsonl

OWN = """
import collections, os, time
from pathlib import Path

calls = collections.Counter()

def scripted(completions, **_):
    '''A response is `VALUE FAULT ID`. A fault with a number is a service's, for so many calls.'''
    found = []
    for text in completions:
        value, fault, _ = text.split()
        calls[text] += 1
        if fault == "raise":
            raise ValueError("cannot parse")
        if fault == "down" or (fault[:4] == "down" and calls[text] <= int(fault[4:])):
            raise ConnectionError("the service is down")
        if fault[:4] == "busy" and calls[text] <= int(fault[4:]):
            raise RuntimeError("try again")
        found.append({"nan": float("nan"), "none": None, "word": "high"}.get(fault, float(value)))
    return found

def brevity(completions, **_):
    return [float(text.split()[2][-1]) / 10 - 0.5 for text in completions]

def raises(completions, **_):
    if any(text.startswith(" ") for text in completions):
        raise ValueError("cannot parse")
    return [1.0] * len(completions)

def outage(completions, trainer_state, **_):
    if Path("outage").exists() and trainer_state.global_step >= 3:
        raise ConnectionError("the service is down")
    return [float(text.startswith("1")) for text in completions]

def down_in_evaluations(completions, **_):
    if Path("outage").exists() and len(completions) == 1:
        raise ConnectionError("the service is down")
    return [float(text.startswith("1")) for text in completions]

class Reply(Exception):
    def __init__(self, status):
        self.status_code = status

def judged(completions, **_):
    '''It asks a service only about a response with tags.'''
    if any("down" in text and "<a>" in text or "<a>" in text and Path("outage").exists() for text in completions):
        Path("outage").touch()
        raise Reply(int(Path("status").read_text()))
    return [float("<a>" in text) for text in completions]

def signed(completions, **_):
    if any(text.startswith("3") for text in completions):
        raise ValueError("cannot parse")
    return [1.0 if text.startswith("1") else -1.0 for text in completions]

def fetch(status: int):
    raise Reply(status)

class Strict:
    def step(self, text):
        return "", 1.0 if text == "1" else -1.0, True

class Lenient:
    def step(self, text):
        return "", {"1": 1.0, "": 0.0}.get(text, -1.0), True

class Costly:
    def step(self, text):
        return "Again.", -1.0, text == "1"

class Lost:
    over = False
    def step(self, text):
        self.over = True
        return "", 0.0, True
    def get_reward(self):
        return -3.0 * self.over

class Survival:
    def step(self, text):
        return "Go on.", 1.0, text == "fall"

class Touchy:
    def step(self, text):
        if text == "flake" and not Path("flaked").exists():
            Path("flaked").touch()
            raise RuntimeError("by chance")
        if text == "outage":
            Path("broken").touch()
        if text == "boom" or Path("broken").exists():
            raise RuntimeError("no such move")
        self.moves = getattr(self, "moves", 0) + 1
        return "Go on.", self.moves / 10, text == "end"

class Broken:
    def step(self, text):
        raise NameError("a typo")

def search(query: str):
    with open("tries", "a") as file:
        print(query, file=file)
    if query == "down" or Path("tries").read_text().count(query) < 2:
        raise ConnectionResetError("the service is down")
    return "found"
"""
NUMBERS = itertools.count()


@pytest.fixture(autouse=True)
def own_code(in_own_folder, monkeypatch):
    Path("own.py").write_text(OWN)
    monkeypatch.setattr(blame, "_PAUSES", (0.001, 0.001, 0.001))


@pytest.fixture(scope="module")
def graders(tmp_path_factory):
    (file := tmp_path_factory.mktemp("rewards") / "own.py").write_text(OWN)
    one = compose([f"reward={file}:scripted", "reward.workers=1"])
    two = compose([f"reward.fn=[{file}:scripted,{file}:brevity]", "reward.weights=[1,-2]", "reward.workers=1"])
    with grader_for(one) as alone, grader_for(two) as both:
        for grader in alone, both:
            scored(grader, [(1, "sound")])
        yield alone, both


def scored(grader, cases):
    problem, tag = Problem("Q", "4", {}, "f", 1), next(NUMBERS)
    responses = [Response(problem, f"{value} {fault} {tag}-{place}") for place, (value, fault) in enumerate(cases)]
    found = grader.background.run(grader.scorers[None].score_responses(responses))
    return Group(0, problem, (), tuple(Episode((Turn((1,), (0.0,), 0),), "stop", score=score) for score in found))


@settings(max_examples=30)
@given(
    values=st.lists(st.sampled_from([-2, -0.5, 0, 0.3, 1]), min_size=1, max_size=4),
    fault=st.sampled_from(["raise", "nan", "none", "word"]),
    algo=st.sampled_from(["grpo", "dr_grpo", "rloo", "gdpo"]),
    has_two=st.booleans(),
)
def test_no_failure_that_a_response_causes_raises_its_advantage(values, fault, algo, has_two, graders):
    """Above what it has by answering as wrongly as any response of its group, or for nothing."""
    options = [f"algo={algo}", "reward.fn=[a.py:scripted,a.py:brevity]", "reward.weights=[1,-2]"]
    baseline, others = build_group_baseline(compose(options)), [(value, "sound") for value in values]
    failing, wrong = (scored(graders[has_two], [*others, last]) for last in ((1, fault), (min(0, *values), "sound")))
    ours, theirs = (baseline.advantages([group])[0, len(values)] for group in (failing, wrong))
    assert ours <= theirs + 1e-5 and not failing.episodes[-1].score.correct
    assert fault == "none" or failing.episodes[-1].reward <= min(0, *(each.reward for each in failing.episodes[:-1]))


@settings(max_examples=30)
@given(
    st.lists(
        st.tuples(
            st.sampled_from([0, 1]), st.sampled_from(["sound", "sound", "down1", "down3", "down", "busy1", "busy3"])
        ),
        min_size=1,
        max_size=6,
    )
)
def test_no_failure_of_a_service_changes_a_reported_accuracy(graders, cases):
    summary = summarise([scored(graders[0], [case]) for case in cases], graders[0].scorers)
    is_down = any(fault == "down" for _, fault in cases)
    assert summary["accuracy"] == (None if is_down else pytest.approx(sum(value for value, _ in cases) / len(cases)))


def status_error(status):
    return httpx.HTTPStatusError("", request=None, response=httpx.Response(status))


def wrapped(cause):
    error = RuntimeError("the judge failed")
    error.__cause__ = cause
    return error


def test_errors_that_show_an_outage():
    outages = [status_error(503), status_error(429), httpx.ConnectTimeout(""), httpx.ReadTimeout(""), socket.gaierror()]
    outages += [OSError(errno.ENOSPC, ""), wrapped(BrokenPipeError()), urllib.error.HTTPError("", 401, "", {}, None)]
    others = [status_error(400), status_error(500), TimeoutError(), ValueError(), torch.OutOfMemoryError()]
    others += [status_error(404), *(type(name, (Exception,), {})() for name in ("NetworkXError", "SeatUnavailable"))]
    assert all(map(blame.is_outage, outages)) and not any(map(blame.is_outage, others))


def test_a_response_that_makes_the_reward_raise_is_discouraged(train):
    train("reward=own.py:raises", "reward.max_failure_rate=0.5", "train.steps=1", "run.dir=run").ok()
    failed = [row for row in read_jsonl("run/samples/step-1.jsonl") if row["error"]]
    assert failed and all((row["reward"], row["correct"]) == (0, False) and row["advantage"] < 0 for row in failed)
    assert read_jsonl("run/metrics.jsonl")[0]["reward"] == 1 - len(failed) / 32


def test_a_judges_content_filter_costs_the_response():
    with serving_judge(lambda said: (400, "filtered") if said == "rude" else (200, "Score: 5")) as judge:
        assert [each.reward for each in scores(["rude", "kind"], "reward=judge", *judge.options)] == [0, 0.5]


def saved(faults):
    return write_jsonl(
        "rows.jsonl", [{"prompt": f"Q{n}", "completion": f"1 {fault} {n}"} for n, fault in enumerate(faults)]
    )


@pytest.mark.parametrize("fault", ["raise", "none"])
def test_in_an_evaluation_it_counts_as_wrong_and_earns_nothing(fault, grpo):
    result = grpo("eval", "--completions", saved([fault, *["sound"] * 4]), "reward=own.py:scripted", "--json").ok().json
    assert (result["accuracy"], result["reward"]) == (0.8, 0.8)


def test_an_outage_leaves_no_accuracy_and_fails_the_gate(grpo):
    command = "eval", "--completions", saved(["down", *["sound"] * 4]), "reward=own.py:scripted", "--json"
    assert grpo(*command).ok().json["accuracy"] is None
    grpo(*command, "--min-accuracy", "0.5").refused("1 of 5 responses could not be graded", code=1)


@pytest.mark.parametrize("order", [1, -1])
def test_too_many_failures_fail_an_evaluation_wherever_they_lie(order, grpo):
    file = saved((["raise"] * 120 + ["sound"] * 260)[::order])
    grpo("eval", "--completions", file, "reward=own.py:scripted").refused("120 of the last 380", code=1)


def test_an_evaluation_in_an_outage_is_never_the_best_and_is_made_again_on_a_resume(train, grpo):
    options = "reward=own.py:down_in_evaluations", "eval.every=2", "run.dir=run", "--json"
    Path("outage").touch()
    assert train(*options).ok().json["eval_after"]["accuracy"] is None
    grpo("export", "run", "--checkpoint", "best", "--to", "best").refused("no best checkpoint")
    Path("outage").unlink()
    assert "eval at step 2: accuracy" in train(*options, "train.steps=3").ok().err


def test_failures_in_a_checkpoints_pool_are_graded_again(train):
    options = "pace=fast", "reward=own.py:outage", "train.steps=8", "run.dir=run"
    Path("outage").touch()
    train(*options).refused("the service is down", code=1)
    [progress] = read_jsonl(max(Path("run/checkpoints").iterdir()) / "state/progress.json")
    assert "the service is down" in str(progress["collector"]["pool"])
    Path("outage").unlink()
    train(*options).ok()
    assert not any(row["grading/failed"] for row in read_jsonl("run/metrics.jsonl")[progress["step"] :])


@pytest.mark.parametrize("game", ["Strict", "Lenient", "Costly", "Lost"])
def test_running_out_of_tokens_pays_no_better_than_a_wrong_answer(game, train):
    options = "reward.fn=[]", "rollout.max_turns=3", "train.steps=1", "train.needs_update=false", "run.dir=run"
    train(f"env=own.py:{game}", *options).ok()
    compared = 0
    for _, rows in itertools.groupby(read_jsonl("run/samples/step-1.jsonl"), lambda row: row["group"]):
        rows = list(rows)
        for row in (row for row in rows if row["finish"] == "length"):
            compared += 1
            assert row["reward"] <= min(each["reward"] for each in rows)
    assert compared > 3


def test_an_episode_that_lasts_by_playing_well_keeps_what_it_has_earned(play):
    rows = play([["a", "b", "c" * 400], ["a", "fall"]], "env=own.py:Survival", "reward.fn=[]")
    assert [(row["reward"], row["finish"]) for row in rows] == [(2, "length"), (2, "stop")]


def test_a_move_that_breaks_the_environment_costs_it_and_a_hiccup_does_not(play):
    options = "env=own.py:Touchy", "reward.fn=[]", "rollout.env_concurrency=1"
    rows = play([["a", "flake", "end"], ["a", "boom"], ["a", "outage"]], *options)
    assert [row["reward"] for row in rows] == [pytest.approx(0.6), 0, None]


def test_a_tools_outage_is_tried_again_and_never_shown_to_the_model(play):
    rows = play([[call("search", query=query), "42"] for query in ("once", "down")], "tools=own.py:search")
    assert observations(rows[0]) == ["found"] and (rows[1]["reward"], observations(rows[1])) == (None, [])


def test_an_environment_that_takes_no_message_is_refused(train):
    train("env=own.py:Broken", "--dry-run").refused("a typo", "reward.max_failure_rate")


@pytest.mark.parametrize("texts", [["plain", "<a>down"], ["<a>", "plain", "plain", "plain", "<a>down"]])
@pytest.mark.parametrize("status", [403, 500])
def test_a_text_that_never_reaches_the_service_does_not_show_that_it_works(texts, status):
    Path("status").write_text(str(status))
    with grader_for(compose(["reward=own.py:judged"])) as grader:
        for text in texts:
            [last] = grader.background.run(
                grader.scorers[None].score_responses([Response(Problem("Q", "4", {}, "f", 1), text)])
            )
    assert last.is_ungraded


def test_a_response_that_is_scored_alone_earns_the_lowest_of_its_batch(train):
    options = "algo=t_ppo", "algo.critic.pretrain_steps=0", "algo.window=5", "reward.max_failure_rate=1"
    train(*options, "reward=own.py:signed", "run.dir=run").ok()
    assert {row["reward"] for row in read_jsonl("run/samples/step-2.jsonl") if row["error"]} == {-1}


def test_a_page_that_the_model_has_made_up_is_its_own_error(play):
    rows = play([[call("fetch", status=status), "42"] for status in (404, 503)], "tools=own.py:fetch")
    assert [(row["reward"] is None, len(observations(row))) for row in rows] == [(False, 1), (True, 0)]
