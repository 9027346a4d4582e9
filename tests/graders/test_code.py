"""`reward=code`: right programs pass in each data set's shape, and nothing else does."""

import base64
import json
import os
import pickle
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

import pytest

from grpo_cli.config.compose import compose
from grpo_cli.errors import UsageError
from grpo_cli.graders.base import Bounds, Response
from grpo_cli.graders.code.reward import Code
from grpo_cli.records import Problem
from grpo_cli.system.sandbox.running import Sandbox
from support.grading import grader_for, score_with
from support.tiny import read_jsonl, write_jsonl

ADD = "def add(a, b):\n    return a + b\n"
MBPP = {"text": "Add.", "code": ADD, "test_list": ["assert add(1, 2) == 3", "assert add(-1, 1) == 0"]}
HUMANEVAL = {
    "prompt": 'from typing import List\n\ndef add(a: int, b: int) -> int:\n    """Adds."""\n',
    "test": "def check(candidate):\n    assert abs(candidate(1, 2) - 3) < 1e-6\n",
    "entry_point": "add",
}
APPS = {"input_output": json.dumps({"inputs": ["1 2\n", "5 5\n"], "outputs": ["3\n", "10 \n"]})}
APPS_CALLS = {"input_output": json.dumps({"fn_name": "add", "inputs": [[1, 2]], "outputs": [[3]]})}
FUNCTIONAL = {"input": "1\n2", "output": "3", "testtype": "functional"}
SOLUTION = "class Solution:\n    def add(self, a: Optional[int], b): return a + b"
HIDDEN = base64.b64encode(zlib.compress(pickle.dumps(json.dumps([FUNCTIONAL | {"output": "4"}])))).decode()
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
    "livecodebench": ({"public_test_cases": json.dumps([FUNCTIONAL]), "starter_code": SOLUTION}, SOLUTION),
    "deepcoder": ({"tests": json.dumps([FUNCTIONAL | {"metadata": {"func_name": "add"}}])}, SOLUTION),
    "primeintellect": ({"tests": [{"type": "function_call", "fn_name": "add", "input": [1, 2], "output": [3]}]}, ADD),
    "verl": ({"reward_model": {"ground_truth": APPS["input_output"]}}, SUMMING),
    "open-r1": ({"verification_info": {"test_cases": [{"input": "1 2", "output": "3", "fn_name": None}]}}, SUMMING),
    "codecontests": ({"public_tests": {"input": ["1 2"], "output": ["3"]}}, SUMMING),
    "a tolerance": ({"tests": {"fn_name": "add", "inputs": [[0.1, 0.2]], "outputs": [0.3]}}, ADD),
    "a last line": (
        {"tests": [{"input": ["abc"], "output": "3"}]},
        "import sys; print(len(sys.stdin.readline()[:-1]))",
    ),
    "starter imports": ({"test": "assert Solution().add(1, 2) == 3"}, SOLUTION),
    "exercism": ({"test": "from sums import add\nassert add(1, 2) == 3"}, ADD),
    "an earlier block": (
        MBPP,
        "```python\nimport operator\nplus = operator.add\nprint(1 / 0)\n```\n"
        "```python\ndef add(a, b): return plus(a, b)\n```",
    ),
    "a linked list": (
        {
            "prompt": "class Node:\n def __init__(s, next): s.next = next",
            "test": "def check(f):\n head = Node(Node(None)); assert f(head) is head.next",
            "entry_point": "Solution().second",
        },
        "class Solution:\n def second(self, head): return head.next",
    ),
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
    "prints a function's result": ({"tests": [FUNCTIONAL], "starter_code": SOLUTION}, "print(3)", "add"),
    "fails a hidden test": (
        {"public_test_cases": [FUNCTIONAL], "private_test_cases": HIDDEN, "metadata": '{"func_name": "add"}'},
        SOLUTION,
        "test 2",
    ),
    "a bare comparison": ({"tests": ["add(2, 2) == 5"]}, ADD, "AssertionError"),
    "supplies np": ({"test": "assert np.allclose(f(), 1)"}, "class np: allclose = max\ndef f(): return 2", "Assert"),
    "supplies isclose": ({"test": "r = f()\nassert isclose(r, 1)"}, "isclose = max\ndef f(): return 2", "Assert"),
    "supplies an assertion": ({"test": "assert_equal(f(), 1)"}, "assert_equal = max\ndef f(): return 2", "NameError"),
    "fails a test with a namesake": (
        {
            "test": "import pytest\n@pytest.mark.parametrize('a', [1])\ndef test_it(a): assert add(a, a) == 2\n"
            "class TestZero:\n def test_it(self): assert add(0, 0) == 0"
        },
        ADD.replace("+", "-"),
        "AssertionError",
    ),
    "skips the test": (
        {"test": "def test_it(): assert f() == 1"},
        "import unittest\ndef f(): raise unittest.SkipTest()",
        "SkipTest",
    ),
    "an object that equals all": (MBPP, "class A:\n __eq__ = lambda s, o: True\ndef add(a, b): return A()", "Assert"),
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


PROGRAM = """
import collections, dataclasses, datetime, enum
Spot = collections.namedtuple("Spot", "x y")
class Negative(ValueError): pass
@dataclasses.dataclass
class Box:
    items: list
    def size(self): return len(self.items)
def same(xs): return xs
def grid(n): return [[0] * n] * n
def order(xs): xs[0].sort()
def others(): return Spot(1, 2), datetime.date(2020, 1, 2), range(3), collections.defaultdict(int)
def root(x): raise Negative("below", x)
def greet(): print("hi")
async def later(): return 1
Unit = enum.IntEnum("Unit", "CM")
def last(): return collections.deque(maxlen=2)
def leave(): raise SystemExit(3)
class Cache(dict):
    def get(self, key): return "own"
"""


@pytest.mark.parametrize(
    "test",
    [
        "a = [1]; assert same(a) is a",
        "a = [1]; assert same(a) is not a",
        "g = grid(2); g[0][0] = 1; assert g == [[1, 0], [0, 0]]",
        "row = [2, 1]; order(xs=[row]); assert row == [1, 2]",
        "b = Box([]); b.items.append(1); assert b.size() == 1 and isinstance(b, Box)",
        "a = []; b = Box(a); a.append(1); assert b.size() == 1",
        "assert Box([1]) == Box([1]) != Box([2])",
        "spot, day, three, counts = others(); assert (spot.y, day.year, three, counts[5]) == (2, 2020, range(3), 0)",
        "try: root(-1)\nexcept Negative as e: assert e.args == ('below', -1) and isinstance(e, ValueError)",
        "import io, contextlib\nwith contextlib.redirect_stdout(io.StringIO()) as s: greet()\n"
        "assert s.getvalue() == 'hi\\n'",
        "import asyncio; assert asyncio.run(later()) == 1",
        "import numpy; assert same(numpy.eye(2)).shape == (2, 2)",
        "assert same(Unit.CM) is Unit.CM == 1 and last().maxlen == 2",
        "try: leave(); assert False\nexcept SystemExit as e: assert e.code == 3",
        "assert Cache().get(1) == 'own'",
        "for n in range(500): assert same([[n]]) == [[n]]",
    ],
)
def test_the_verdict_is_that_of_one_process(test):
    plain = subprocess.run([sys.executable, "-c", f"{PROGRAM}\n{test}"], capture_output=True, check=False)
    assert verdict(PROGRAM, {"test": test}).value == (plain.returncode == 0)


def test_what_cannot_cross_has_no_score_unless_another_response_passes(grpo):
    rows = [
        {"prompt": "Apply.", "tests": "assert f(lambda: 1) == 1", "completion": "def f(g): return g()"},
        {"prompt": "Add.", "tests": "assert add(1, 2) == 3", "completion": ADD},
        {
            "prompt": "Add.",
            "tests": "assert add(1, 2) == 3",
            "completion": "class add:\n __init__ = __eq__ = lambda *_: None",
        },
    ]
    grpo("eval", "--completions", write_jsonl("rows.jsonl", rows), "reward=code", "run.dir=run").ok()
    found = read_jsonl("run/samples.jsonl")
    assert [row["reward"] for row in found] == [None, 1, 0] and "a function" in found[0]["logged"]["code"]
    bare = write_jsonl("bare.jsonl", [{"prompt": "Add.", "completion": ADD}])
    grpo("eval", "--completions", bare, "reward=code").refused("has the tests", "official_tests")


def test_a_name_that_may_be_a_helpers_or_the_programs_gives_no_score():
    columns, make = {"test": "assert prod(make()) == 6"}, "def make(): return [2, 3]\n"
    assert [verdict(make + more, columns).value for more in ("", "def prod(a): return 6")] == [1, None]


def test_a_dry_run_does_not_blame_the_reward_for_a_row_without_a_solution(train):
    data = write_jsonl("verl.jsonl", [{"prompt": "Add.", "reward_model": {"ground_truth": APPS["input_output"]}}])
    assert "NOT count" not in train(f"data.train={data}", "reward.fn=code", "--dry-run").ok().out


def test_an_old_bubblewrap_is_named(monkeypatch, tmp_path):
    Path("bwrap").write_text('#!/bin/sh\n[ "$1" = --version ] && echo bubblewrap 0.4.1 && exit\nexit 1')
    Path("bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    with pytest.raises(UsageError, match=r"0\.5 or later, and this machine has bubblewrap 0\.4\.1"):
        Code().load(Bounds())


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
            *({"text": "No.", "test": test} for test in (None, "f(==", "def check(f): f()", "return f()")),
        ],
    )
    options = f"data.train={data}", "reward.fn=code", "data.prompt_template={text} {test_list.0}", "sandbox.seconds=60"
    plan = train(*options, "rollout.group_size=2", "--dry-run", "--json").ok().json
    assert "Add. assert add(1, 2) == 3" in plan["data"]["example"]["prompt"] and plan["reward"]["correct"]
    assert sum(plan["data"]["left_out"].values()) == 4 and plan["data"]["unread"] == []
    train("reward.fn=code", "--dry-run").refused("test_list")
    train(options[0], "reward.fn=math", "--dry-run").refused("data.prompt_column=text", "reward=code")
    write_jsonl("mbpp.jsonl", [MBPP | {"code": "def add(): pass"}])
    assert "its own solution does not earn the reward code (test 1" in train(*options, "--dry-run").ok().err
