"""Each family's reasoning, calls and ends of turns, on small templates that lay a reply out as the real ones do."""

from dataclasses import dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from grpo_cli.data.settings import DataSettings
from grpo_cli.environments.tool_calls import ToolCall
from grpo_cli.errors import UsageError
from grpo_cli.graders.base import Response
from grpo_cli.graders.builtin import Math
from grpo_cli.model.facts import stop_ids
from grpo_cli.model.replies import as_decoded
from grpo_cli.records import Problem
from grpo_cli.runs import migrate
from grpo_cli.tasks.chat import Chat
from grpo_cli.tasks.dialogue import Dialogue
from support.agents import follow, observations
from support.tiny import read_jsonl, variant, words, write_jsonl

PROBLEM = Problem("Q", "42", {}, "f", 1)
TYPES = {"a": {"type": "integer"}, "s": {"type": "string"}}
ADD = {"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": TYPES}}}
EACH = "{% for k, v in c.function.arguments.items() %}"
VALUE = "{{ v if v is string else v | tojson }}"
NAME, ARGUMENTS = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"


@dataclass(frozen=True)
class Family:
    call: str  # its template for one
    written: str  # add(a=1, s="x y"), as the model writes it
    special: tuple = ()
    stops: tuple = ()
    thought: str = "<think>{{ m.reasoning_content }}</think>"
    answer: str = "{{ m.content }}"
    end: str = "<|im_end|>"
    result: str = "<|im_start|>tool\n{{ m.content }}<|im_end|>"
    opening: str = "<|im_start|>assistant\n"

    def tokenizer(self):
        template = (
            "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}"
            f"{{% if m.role == 'tool' %}}{self.result}{{% elif m.role == 'assistant' %}}{self.opening}"
            f"{{% if m.reasoning_content %}}{self.thought}{{% endif %}}"
            f"{{% for c in m.tool_calls or [] %}}{self.call}{{% else %}}{self.answer}{{% endfor %}}{self.end}"
            "{% else %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endif %}{% endfor %}"
            f"{{% if add_generation_prompt %}}{self.opening}{{% endif %}}"
        )
        return words(template, [*self.special, *self.stops])

    def chat(self, tools=(ADD,), **settings):
        own = self.tokenizer()
        declared = {own.eos_token_id, *own.convert_tokens_to_ids(list(self.stops))}
        return Chat(own, DataSettings(**settings), stop_ids(own, declared), tools)


HARMONY = Family(
    f" to=functions.{NAME}<|channel|>commentary json<|message|>{ARGUMENTS}",
    '<|channel|>commentary to=functions.add <|constrain|>json<|message|>{"a": 1, "s": "x y"}',
    ("<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|constrain|>"),
    ("<|return|>", "<|call|>"),
    "<|channel|>analysis<|message|>{{ m.reasoning_content }}<|end|><|start|>assistant",
    "<|channel|>final<|message|>{{ m.content }}",
    "{{ '<|call|>' if m.tool_calls else '<|return|>' if loop.last else '<|end|>' }}",
    "<|start|>functions.{{ m.name }}<|message|>{{ m.content }}<|end|>",
    "<|start|>assistant",
)
FAMILIES = {
    "gpt-oss": HARMONY,
    "mistral": Family(
        f"[TOOL_CALLS]{NAME}[CALL_ID]{{{{ c.id }}}}[ARGS]{ARGUMENTS}",
        '[TOOL_CALLS]add[CALL_ID]Ab3dEf6hi[ARGS]{"a": 1, "s": "x y"}',
        ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "[THINK]", "[/THINK]"),
        thought="",
        result="[TOOL_RESULTS]{{ m.tool_call_id }} {{ m.content }}[/TOOL_RESULTS]",
    ),
    "glm": Family(
        f"<tool_call>{NAME}{EACH}<arg_key>{{{{ k }}}}</arg_key><arg_value>{VALUE}</arg_value>{{% endfor %}}"
        "</tool_call>",
        "<tool_call>add\n<arg_key>a</arg_key>\n<arg_value>1</arg_value><arg_key>s</arg_key><arg_value>x y</arg_value>\n"
        "</tool_call>",
    ),
    "gemma 4": Family(
        f"<|tool_call>call:{NAME}{{{{ '{{' }}}}{EACH}{{{{ k }}}}:"
        """{{ '<|"|>' ~ v ~ '<|"|>' if v is string else v | tojson }}{{ '' if loop.last else ',' }}{% endfor %}}"""
        "<tool_call|>",
        '<|tool_call>call:add{a:1,s:<|"|>x y<|"|>}<tool_call|>',
        ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'),
        thought="",
    ),
    "lfm": Family(
        f"<|call_start|>[{NAME}({EACH}{{{{ k }}}}={{{{ v | tojson }}}}{{{{ '' if loop.last else ', ' }}}}"
        "{% endfor %})]<|call_end|>",
        "<|call_start|>[add(a=1, s='x y')]<|call_end|>",
        ("<|call_start|>", "<|call_end|>"),
    ),
    "unheard of": Family(
        f"<|do|>{NAME}<|with|>{ARGUMENTS}<|done|>",
        '<|do|>add<|with|>{"s": "x y", "a": 1}<|done|>',
        ("<|do|>", "<|with|>", "<|done|>", "<|muse|>", "<|say|>"),
        thought="<|muse|>{{ m.reasoning_content }}<|say|>",
    ),
}
THOUGHTS = {
    "gpt-oss": ("<|channel|>analysis<|message|>{}<|end|><|start|>assistant", "<|channel|>final<|message|>"),
    "mistral": ("[THINK]{}[/THINK]", ""),
    "glm": ("<think>{}</think>", ""),
    "gemma 4": ("<|channel>thought\n{}<channel|>", ""),
    "lfm": ("<think>{}</think>", ""),
    "unheard of": ("<|muse|>{}<|say|>", ""),
}
CHATS = {name: family.chat() for name, family in FAMILIES.items()}


def sampled(chat, text):
    ids = chat.tokenizer.encode(text)
    assert not chat.reader.stop_ids & set(ids)
    return ids


def calls_in(chat, text):
    return chat.toolset.dialect.parse(chat.reader.written(sampled(chat, text)), {"add": ADD})[1]


@pytest.mark.parametrize("name", FAMILIES)
def test_only_the_answer_is_paid_and_no_call_runs_from_the_reasoning(name):
    chat, (thought, before_answer), call = CHATS[name], THOUGHTS[name], FAMILIES[name].written
    chat.reader.check()

    def reward(text):
        return Math().grade(Response(PROBLEM, chat.reader.decode(sampled(chat, text)))).value

    assert reward(thought.format("Say 7.") + before_answer + r"\boxed{42}") == reward(before_answer + "42") == 1
    assert reward(thought.format(r"\boxed{42}") + before_answer + "I cannot tell.") == 0
    assert reward(thought.partition("{}")[0] + r"\boxed{42}") == 0
    assert (
        calls_in(chat, call) == calls_in(chat, thought.format("Hm.") + call) == [ToolCall("add", {"a": 1, "s": "x y"})]
    )
    assert calls_in(chat, thought.format(call) + before_answer + "No.") == []
    assert len(calls_in(chat, call + call)) == 2 and calls_in(chat, call.partition("x y")[0])[0].fault


@settings(max_examples=60)
@given(st.sampled_from(list(FAMILIES)), st.data())
def test_no_broken_call_raises(name, data):
    chat, call = CHATS[name], FAMILIES[name].written
    start, end = (data.draw(st.integers(0, len(call))) for _ in range(2))
    text = call[:start] + data.draw(st.sampled_from(["", "{", ")", '"', "\0", "[" * 2000, "1e999"])) + call[end:]
    assert all(each.fault or isinstance(each.arguments, dict) for each in calls_in(chat, text))


def test_a_preamble_is_no_answer_and_another_programs_text_is_read_alike():
    text = "<|channel|>commentary<|message|>41?<|end|><|start|>assistant<|channel|>final<|message|>42"
    assert CHATS["gpt-oss"].reader.decode(sampled(CHATS["gpt-oss"], text)) == "<think>41?</think>42"
    assert as_decoded(text.replace("commentary", "analysis") + "<|return|>") == "<think>41?</think>42"


def test_a_result_repeats_the_models_own_id_and_a_turn_has_one_end():
    chat = CHATS["mistral"]
    [call] = calls_in(chat, FAMILIES["mistral"].written)
    assert calls_in(chat, FAMILIES["mistral"].written.replace("[CALL_ID]Ab3dEf6hi", "")) == [call]
    result = [{"role": "tool", "name": "add", "content": "3", "tool_call_id": call.id}]
    expected = "[TOOL_RESULTS]Ab3dEf6hi 3[/TOOL_RESULTS]<|im_start|>assistant\n"
    for last, added in ("<|im_end|>", ""), ("x", "<|im_end|>"):
        separator = Dialogue(chat, None).separator(PROBLEM, result, chat.tokenizer.encode(last)[0])
        assert chat.tokenizer.decode(separator) == added + expected


def test_a_family_that_would_be_misread_is_refused():
    nested = Family(f"<call {NAME}>{EACH}<{{{{ k }}}}>{VALUE}</{{{{ k }}}}>{{% endfor %}}</call>", "")
    with pytest.raises(UsageError, match=r"(?s)cannot read: .*<grpo_a>.*data\.describe_tools=true"):
        nested.chat()
    assert "<tool_call>" in nested.chat(describe_tools=True).text(PROBLEM)
    with pytest.raises(UsageError, match="cannot be told from its reasoning"):
        Family("", "", thought="{{ m.reasoning_content }} ").chat(()).reader.check()


def test_gpt_oss_plays_to_its_final_channel(grpo, tiny, models, monkeypatch):
    own = HARMONY.tokenizer()
    stops = own.convert_tokens_to_ids([*HARMONY.stops, "<|end|>"])  # as an export of the previous release has them
    folder, thought = variant(models["qwen2"], "harmony", own, eos_token_id=stops), THOUGHTS["gpt-oss"][0]
    call = '<|channel|>commentary to=functions.calculator<|message|>{"expression": "6*7"}<|call|>'
    script = [thought.format("Use it.") + call, thought.format("41?") + "<|channel|>final<|message|>42<|return|>"]
    follow([[own.encode(text) for text in script]], folder, monkeypatch)
    data = write_jsonl("cases.jsonl", [{"question": "case 0", "answer": "42"}])
    options = f"model.name={folder}", f"data.eval={data}", "reward.fn=exact", "rollout.max_new_tokens=300"
    grpo("eval", "--config", tiny, *options, "tools=calculator", "run.dir=run").ok()
    [row] = read_jsonl("run/samples.jsonl")
    assert (row["reward"], row["completion"], observations(row)) == (1, "<think>41?</think>42", ["42"])
    assert row["messages"][0]["content"] == "<think>Use it.</think>"
    between = "<|start|>functions.calculator<|message|>42<|end|><|start|>assistant"
    assert own.decode(row["completion_ids"]) == script[0] + between + script[1]
    assert stops[-1] not in stop_ids(own, set(stops))


def test_a_stored_run_keeps_the_description_of_tools_that_it_trained_with():
    hermes = Family("<tool_call>\n{{ c.function | tojson }}\n</tool_call>", "")
    for family, is_described in (FAMILIES["glm"], True), (hermes, None):
        family.tokenizer().save_pretrained("model")
        stored = {"model.name": "model", "tools": ["calculator"]}
        migrated = migrate.run_settings(stored, {"format_version": 1, "reading": 2}, None)
        assert migrated.get("data.describe_tools") == is_described
