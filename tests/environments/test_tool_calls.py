"""Reading calls out of a message, describing tools to the model, and the calculator."""

import json
import runpy
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers.utils import get_json_schema

from grpo_cli.data.settings import DataSettings
from grpo_cli.environments.calculator import Calculator, calculator
from grpo_cli.environments.protocol import schema_of
from grpo_cli.environments.tool_calls import ToolCall
from grpo_cli.environments.user_code import Instances, UserCode
from grpo_cli.tasks.chat import Chat
from support.agents import TEMPLATES, call
from support.tiny import words

JSON, XML, LLAMA = (
    Chat(words(TEMPLATES[name]), DataSettings(), [words().eos_token_id], [{}]).toolset.dialect
    for name in ("json", "thinking_xml", "bare")
)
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
    assert LLAMA.parse(f"{written}; {written}", {}) == ("", [A, A])
    assert LLAMA.parse('{"name": "Mara", "age": 42}', {"g": {}})[1] == [] and LLAMA.parse('{"name": "g"}', {"g": {}})[
        1
    ] == [B]


TYPED = """
import dataclasses, enum
class Unit(enum.Enum):
    CM = "cm"
@dataclasses.dataclass
class Spot:
    x: int
def show(n: int = 0, on: bool = True, text: str = None, ns: list[int] = (), unit: Unit = None,
         at: Spot = None, x: float = 0):
    return n, on, text, ns, unit, at, x
"""


def test_arguments_arrive_in_their_declared_types_or_the_model_is_told():
    Path("typed.py").write_text(TYPED)
    instances = Instances(UserCode(["typed.py:show"], None))
    given = {"n": "20", "on": "false", "text": 5, "ns": ["1"], "unit": "cm", "at": {"x": "2"}, "x": 10**17 + 1}
    expected = "(20, False, '5', [1], <Unit.CM: 'cm'>, Spot(x=2), 100000000000000001)"
    assert instances.call("show", given, 0).text == expected and not instances.call("show", {"text": None}, 0).failed
    refused = instances.call("show", {"n": 2.5}, 0)
    assert refused.failed and "n: Input should be a valid integer" in refused.text
    instances.loop.close()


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
