"""Reading calls out of a message, describing tools to the model, and the calculator."""

import json
import runpy
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers.utils import get_json_schema

from grpo_cli.environments.calculator import Calculator, calculator
from grpo_cli.environments.protocol import schema_of
from grpo_cli.environments.tool_calls import DIALECTS, ToolCall
from grpo_cli.environments.user_code import UserCode
from support.agents import call

JSON, XML, LLAMA = DIALECTS
A, B = ToolCall("f", {"x": 1}), ToolCall("g", {})


@pytest.mark.parametrize(
    "text, rest, calls",
    [
        (f"Before {call('f', x=1)} between {call('g')} after", "Before  between  after", [A, B]),
        (f"<think>{call('g')}</think>{call('f', x=1)}", f"<think>{call('g')}</think>", [A]),
        (f"{call('g')}</think>{call('f', x=1)}", f"{call('g')}</think>", [A]),
        (f"<think>never closed {call('g')}", f"<think>never closed {call('g')}", []),
        ('<tool_call>{"name": "g"}</tool_call>', "", [B]),
    ],
)
def test_calls_are_found_in_order_and_never_in_reasoning(text, rest, calls):
    assert JSON.parse(text, {}) == (rest, calls)


@given(st.lists(st.sampled_from(["</tool_call>", "<tool_call>", "<think>", "</think>", '"', "\n", "}", "a"])))
def test_an_argument_may_hold_any_tag(parts):
    assert JSON.parse(call("f", x="".join(parts)), {}) == ("", [ToolCall("f", {"x": "".join(parts)})])


@pytest.mark.parametrize(
    "body",
    ['{"name": "f"', '{"name": "f"}', "[1]</tool_call>", "{}</tool_call>", '{"name": "f", "arguments": 3}', "[" * 9999],
    ids=lambda body: body[:30],
)
def test_a_call_that_cannot_be_read_is_kept_with_its_fault(body):
    rest, [found] = JSON.parse(f"<tool_call>{body}", {})
    assert rest == f"<tool_call>{body}" and "cannot be read" in found.fault


def test_xml_arguments_take_their_declared_types():
    declared = {"n": {"type": "integer"}, "s": {"type": "string"}, "b": {"type": "boolean"}, "t": {"type": "string"}}
    values = {"n": "3", "s": "3", "b": "True", "t": "a</parameter> </tool_call>\nb"}
    written = "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in values.items())
    schemas = {"f": {"function": {"parameters": {"properties": declared}}}}
    found = XML.parse(f"<tool_call>\n<function=f>\n{written}</function>\n</tool_call>", schemas)
    assert found == ("", [ToolCall("f", values | {"n": 3, "b": True})])
    assert XML.parse("<tool_call><function=f>", schemas)[1][0].fault


def test_llamas_call_is_the_whole_message():
    written = json.dumps({"name": "f", "parameters": {"x": 1}})
    assert LLAMA.parse(f"<|python_tag|>{written}", {}) == ("", [A])
    assert LLAMA.parse(f"I could write {written}", {})[1] == LLAMA.parse(f"<think>{written}", {})[1] == []
    assert LLAMA.parse(written[:-1], {})[1][0].fault


TOOLS = '''
from __future__ import annotations
from typing import Literal

async def search(query: str, kinds: list[Literal["a", "b"]], limit: int | None = None) -> str:
    """Looks it up.

    Args:
        query: What to find.
        kinds: Where.
        limit: How many.

    Returns:
        The pages.
    """

def terse(n: int):
    """Doubles it."""
'''


def test_a_schema_is_the_one_that_transformers_makes_and_a_short_docstring_will_do():
    Path("own.py").write_text(TOOLS)
    search, terse = map(schema_of, UserCode(["own.py:search", "own.py:terse"], None).declarations)
    namespace = runpy.run_path("own.py")
    assert search == get_json_schema(namespace["search"])
    parameters = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    assert terse["function"] == {"name": "terse", "description": "Doubles it.", "parameters": parameters}


@given(st.integers(-(10**12), 10**12), st.sampled_from(["+", "-", "*", "//", "%"]), st.integers(1, 10**12))
def test_the_calculator_is_exact(a, operator, b):
    assert calculator(f" {a} {operator} {b}") == str(eval(f"{a} {operator} {b}"))


@pytest.mark.parametrize(
    "expression, result",
    [
        ("0.1 + 0.2", "0.3"),
        ("2^10 / 3", "341.333333333"),
        ("1/0", "error: division by zero"),
        ("9**9**9", "error: the result is too large"),
        ("print(1)", "error: only numbers"),
        ("2 +", "error: invalid syntax"),
        ("(-1) ** 0.5", "error: "),
    ],
)
def test_the_calculator_answers_whatever_it_is_asked(expression, result):
    observation, reward, done = Calculator().step(f"So <calc>{expression}</calc>")
    assert observation.startswith(f"<result>{result}") and (reward, done) == (0, False)
    assert Calculator().step(expression)[2]
