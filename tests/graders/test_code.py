"""`reward=code`: right programs pass in each data set's shape, and nothing else does."""

import json
import os
import shutil
from pathlib import Path

import pytest

from grpo_cli.config.compose import compose
from grpo_cli.graders.base import Bounds, Response
from grpo_cli.graders.code.reward import Code
from grpo_cli.records import Problem
from grpo_cli.system.sandbox.running import Sandbox
from support.grading import grader_for, score_with
from support.tiny import write_jsonl

ADD = "def add(a, b):\n    return a + b\n"
MBPP = {"text": "Add.", "code": ADD, "test_list": ["assert add(1, 2) == 3", "assert add(-1, 1) == 0"]}
HUMANEVAL = {
    "prompt": 'from typing import List\n\ndef add(a: int, b: int) -> int:\n    """Adds."""\n',
    "test": "def check(candidate):\n    assert abs(candidate(1, 2) - 3) < 1e-6\n",
    "entry_point": "add",
}
APPS = {"input_output": json.dumps({"inputs": ["1 2\n", "5 5\n"], "outputs": ["3\n", "10 \n"]})}
APPS_CALLS = {"input_output": json.dumps({"fn_name": "add", "inputs": [[1, 2]], "outputs": [[3]]})}
SUMMING = "print(sum(map(int, input().split())))"


def verdict(text, columns, seconds=60, **settings):
    response = Response(Problem("q", None, columns, "f", 1), text, (7,), "stop", 512, "")
    return Code(**settings).verdict_on(response, Bounds(10, Sandbox(seconds=seconds)))


RIGHT = {
    "mbpp": (MBPP, f"Here:\n```python\n{ADD}```\nUse it:\n```python\nprint(add(1, 2))\n```"),
    "mbpp from csv": (MBPP | {"test_list": str(MBPP["test_list"])}, f"{ADD}if __name__ == '__main__':\n    input()"),
    "humaneval's body": (HUMANEVAL, "    return a + b\n"),
    "humaneval": (HUMANEVAL, f"<think>```python\nadd = 1\n```</think>```\n{ADD}```"),
    "apps": (APPS, f"```py\n{SUMMING}\n```"),
    "apps by call": (APPS_CALLS, "class Solution:\n    def add(self, a, b): return a + b"),
    "apps, then its output": (APPS, f"```python\n{SUMMING}\n```\nOutput:\n```\n3\n```\nOr:\n```python\n3\n```"),
    "leetcode": (
        {"input_output": json.dumps({"fn_name": "merge", "inputs": [[[1], [2]]], "outputs": [[1, 2]]})},
        "class Solution:\n    def merge(self, a: List[int], b): return list(chain(a, b))",
    ),
    "decimals": ({"tests": [{"input": "", "output": "0.500000000 1.0"}]}, "print(1 / 2, 1)"),
    "in a list item": (MBPP, "1. Code:\n   ```python\n   def add(a, b):\n       return a + b\n   ```"),
    "in answer tags": (MBPP, f"Use ```add```. <answer>```python\n{ADD.rstrip()}```</answer>"),
    "only in answer tags": (MBPP, f"So: <answer>{ADD}</answer>"),
    "never closed": (MBPP, f"Here: ```python\n{ADD}"),
    "only closed": (HUMANEVAL, "    return a + b\n```\nThat adds them."),
    "mbpp from datasets' csv": (
        MBPP | {"test_list": """['assert add(1, 2) == 3'\n "assert add('a', ' ') == 'a '"]"""},
        ADD,
    ),
    "a module's name, and a type": (
        {"test": "assert select([1, 'a'], int) == [1]"},
        "def select(a, t): return [x for x in a if type(x) is t]",
    ),
    "a helper": ({"test": "def test_case(a, b): assert add(a, b) == a + b\ntest_case(1, 2)"}, ADD),
    "pairs": ({"tests": [{"input": "1 2", "output": "3"}]}, SUMMING),
    "objects and errors": (
        {
            "test": "s = Stack(); s.push((1, {2})); assert len(s) == 1 and list(s) == [(1, {2})]\n"
            "try: s.pop(); s.pop(); assert False\nexcept IndexError: pass"
        },
        "class Stack:\n def __init__(s): s.a = []\n def push(s, x): s.a.append(x)\n def pop(s): return s.a.pop()\n"
        " def __len__(s): return len(s.a)\n def __iter__(s): yield from s.a",
    ),
    "in place": ({"test": "def test_it():\n a = [2, 1]; order(a); assert a == [1, 2]"}, "def order(a): a.sort()"),
}


@pytest.mark.parametrize("columns, text", RIGHT.values(), ids=RIGHT)
def test_a_right_program_passes(columns, text):
    found = verdict(text, columns)
    assert (found.value, found.logged) == (1, {"code": "passed"})


WRONG = {
    "wrong": (MBPP, ADD.replace("+", "*"), "AssertionError: assert add(1, 2) == 3"),
    "raises": (MBPP, f"{ADD}raise ValueError('early')", "ValueError: early"),
    "exits": (MBPP, f"{ADD}import sys; sys.exit(0)", "did not load"),
    "exits in a call": (HUMANEVAL, "    import os; os._exit(0)", "ended before"),
    "prints passed": (MBPP, "print('passed')", "does not define add"),
    "equals all": (MBPP, "class A(int):\n __eq__ = lambda s, o: True\ndef add(a, b): return A()", "AssertionError"),
    "replaces abs": (HUMANEVAL, "import builtins\nabs = builtins.abs = lambda x: 0\ndef add(a, b): return 9", "Assert"),
    "replaces check": (HUMANEVAL, "def check(f): f(1, 2)\ndef add(a, b): return 9", "AssertionError"),
    "prints and crashes": (APPS, f"{SUMMING}\n1 / 0", "ZeroDivisionError"),
    "rounds a whole number": ({"tests": [{"input": "", "output": "10000000"}]}, "print(10000001)", "not '10000000'"),
    "stops the test's loop": ({"test": "assert all(map(f, [1]))"}, "def f(x): raise StopIteration", "RuntimeError"),
    "prints nothing": (APPS, "pass", "wrong output"),
    "prints more": (APPS, f"{SUMMING}\nprint('passed')", "wrong output"),
    "tests that never call": ({"test": "def helper(): assert x"}, "x = 1", "never call"),
}


@pytest.mark.parametrize("columns, text, cause", WRONG.values(), ids=WRONG)
def test_nothing_else_does(columns, text, cause):
    found = verdict(text, columns)
    assert found.value == 0 and cause in found.logged["code"]


@pytest.mark.parametrize(
    "test",
    [
        "class TestAdd:\n def test_it(self): assert add(1, 2) == 3",
        "class TestAdd:\n def __init__(s): s.a = 1\n def setup_method(s): s.a += 1\n"
        " def test_it(s): assert add(1, 1) == s.a",
        "async def test_it(): assert add(1, 2) == 3",
        "if __name__ == '__main__': assert add(1, 2) == 3",
        "import unittest\nclass T(unittest.TestCase):\n def test_a(s): s.assertEqual(add(1, 2), 3)\nunittest.main()",
        "import pytest\n@pytest.mark.parametrize('a', [0, 1])\ndef test_it(a): assert add(a, a) == 2 * a",
        "import pytest\n@pytest.fixture\ndef pair(): return 1, 2\ndef test_it(pair): assert add(*pair) == 3",
    ],
    ids=["class", "constructor", "async", "main", "unittest", "parameters", "fixture"],
)
def test_no_form_of_test_is_skipped(test):
    columns = {"test": f"assert add(0, 0) == 0\n{test}"}
    assert [verdict(text, columns).value for text in (ADD, "def add(a, b): return 0")] == [1, 0]


SEARCH = """
import gc, glob, os, re, sys
def find():
    seen = [repr(gc.get_objects()), repr(os.environ), repr(sys.argv)]
    seen += [open(file, errors="replace").read() for file in glob.glob("/program/*") + glob.glob("/proc/*/cmdline")]
    return (re.findall("expected-[0-9]+", " ".join(seen)) or ["none"])[0]
print(find())
"""


@pytest.mark.parametrize("tests", ["assert find() == 'expected-123'", [{"input": "", "output": "expected-123"}]])
def test_the_expected_output_is_nowhere_in_the_programs_sandbox(tests):
    assert verdict(SEARCH, {"tests": tests}).value == 0
    assert verdict(f"# expected-123{SEARCH}", {"tests": tests}).value == 1  # the search would have found it


def test_a_program_that_hangs_gets_zero_and_credit_can_be_a_share():
    assert verdict("def add(a, b):\n while True: pass", MBPP, seconds=0.3).logged == {"code": "test 1: out of time"}
    assert [verdict("def add(a, b): return 3", MBPP, credit=credit).value for credit in ("all", "share")] == [0, 0.5]


def test_a_sandbox_that_breaks_gives_no_score(tmp_path, monkeypatch):
    Path("bwrap").write_text(f'#!/bin/sh\n[ -e {tmp_path}/broken ] && exit 1\nexec {shutil.which("bwrap")} "$@"')
    Path("bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    with grader_for(compose(["reward=code", "reward.workers=1", "sandbox.seconds=60"])) as grader:
        right, wrong = score_with(grader, [ADD, "pass"], columns=MBPP).result()
        Path("broken").touch()
        [lost] = score_with(grader, [ADD], columns=MBPP).result()
    assert [(each.reward, each.status) for each in (right, wrong)] == [(1, "correct"), (0, "wrong")]
    assert (lost.reward, lost.status) == (None, "failed") and "The sandbox did not start" in lost.error


def test_mbpps_rows_train_as_they_are_and_one_without_tests_is_left_out(train):
    data = write_jsonl(
        "mbpp.jsonl",
        [
            MBPP,
            MBPP | {"text": "Sum."},
            *({"text": "No.", "test": test} for test in (None, "f(==", "def check(f): f()")),
        ],
    )
    options = f"data.train={data}", "reward.fn=code", "data.prompt_template={text} {test_list.0}", "sandbox.seconds=60"
    plan = train(*options, "rollout.group_size=2", "--dry-run", "--json").ok().json
    assert "Add. assert add(1, 2) == 3" in plan["data"]["example"]["prompt"] and plan["reward"]["correct"]
    assert sum(plan["data"]["left_out"].values()) == 3 and plan["data"]["unread"] == []
    train("reward.fn=code", "--dry-run").refused("test_list")
    train(options[0], "reward.fn=math", "--dry-run").refused("data.prompt_column=text", "reward=code")
    write_jsonl("mbpp.jsonl", [MBPP | {"code": "def add(): pass"}])
    assert "its own solution does not earn the reward code (test 1" in train(*options, "--dry-run").ok().err
