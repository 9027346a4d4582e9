"""The model sees what transformers' own chat template gives for a row, with all of its fields."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer, GenerationConfig

from grpo_cli.config.compose import compose
from grpo_cli.data.problems import Needs, load_problems
from grpo_cli.records import Problem
from grpo_cli.tasks.chat import Chat
from support import tiny as tiny_models
from support.processes import TESTS
from support.runs import assert_ends_at_stop_strings
from support.tiny import END_OF_TEXT, TEMPLATE, TURN_END, TURN_START, read_jsonl, variant, words, write_jsonl

INPUTS = TESTS / "data" / "inputs"
DATA = compose(["data.train=unused.csv"]).data
THINKER = TEMPLATE + "{% if enable_thinking is false %}<think></think>{% endif %}"
WITH_TOOLS = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}{{ ' ' + m.name if m.name is defined }}\n{{ m.content or '' }}"
    "{% if 'tool_calls' in m %}{% for call in m.tool_calls %}<call>{{ call.function | tojson }}</call>{% endfor %}"
    "{% endif %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)


def as_user(text):
    return f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture
def dry(train):
    return lambda *arguments: train(*arguments, "reward.completions=text", "--dry-run", "--json").ok()


def first_prompt(ran):
    return ran.json["data"]["example"]["prompt"]


PIECES = [
    "<|im_end|>",
    "<|im_start|>",
    "<|endoftext|>",
    "<|im_",
    "{{ x }}",
    "${y}",
    "\\n",
    "é😀",
    "\u2028",
    *" \n\t\"'a1",
]
TEXTS = st.lists(st.sampled_from(PIECES) | st.text(max_size=2), max_size=5).map("".join)
CALLS = st.lists(
    st.fixed_dictionaries(
        {"function": st.fixed_dictionaries({"name": TEXTS, "arguments": TEXTS.map("no JSON: {}".format)})}
    ),
    min_size=1,
    max_size=2,
)
EARLIER_TURNS = st.one_of(
    st.fixed_dictionaries({"role": st.sampled_from(["user", "assistant"]), "content": TEXTS}),
    st.fixed_dictionaries({"role": st.just("assistant"), "content": st.none() | TEXTS, "tool_calls": CALLS}),
    st.fixed_dictionaries({"role": st.just("tool"), "content": TEXTS, "name": TEXTS}),
)
ROWS = st.fixed_dictionaries(
    {
        "messages": st.tuples(st.lists(EARLIER_TURNS, max_size=3), TEXTS).map(
            lambda own: [*own[0], {"role": "user", "content": own[1]}]
        )
    },
    optional={
        "tools": st.lists(
            st.fixed_dictionaries({"name": TEXTS}, optional={"strict": st.booleans()}), min_size=1, max_size=2
        ),
        "chat_template_kwargs": st.fixed_dictionaries({"enable_thinking": st.booleans()}),
    },
)
TOOL_USER = words(WITH_TOOLS)


@settings(max_examples=120)
@given(st.lists(ROWS, min_size=1, max_size=3), st.booleans(), st.sampled_from([{}, {"enable_thinking": False}]))
def test_our_prompt_is_the_templates_own(rows, as_parquet, keywords):
    """And it has only the template's control tokens, whatever the row spells out."""
    rows = json.loads(json.dumps(rows, sort_keys=True))  # a table has one order of keys for all rows
    file = write_jsonl("rows.jsonl", rows)
    if as_parquet:
        names = ("messages", "tools", "chat_template_kwargs")
        pyarrow.parquet.write_table(
            pyarrow.table({n: [row.get(n) for row in rows] for n in names}), file := "rows.parquet"
        )
    data = replace(DATA, duplicates="keep", chat_template_kwargs=keywords)
    chat, problems = Chat(TOOL_USER, data), load_problems(str(file), "train", data, Needs(answer=False)).problems
    for row, problem in zip(rows, problems, strict=True):
        options = keywords | row.get("chat_template_kwargs", {}) | {"tools": row.get("tools")}
        expected = TOOL_USER.apply_chat_template(row["messages"], tokenize=False, add_generation_prompt=True, **options)
        ids, turns = chat.ids(problem), len(row["messages"]) + ("tools" in row)
        assert chat.text(problem) == expected == TOOL_USER.decode(ids)
        assert [token for token in ids if token >= END_OF_TEXT] == [TURN_START, TURN_END] * turns + [TURN_START]
        assert not chat.longer_than(problem, len(ids)) and chat.longer_than(problem, len(ids) - 1)


@settings(max_examples=100)
@given(TEXTS.filter(lambda text: text.strip() and not text.startswith("<|im_start|>")))
def test_a_question_in_json_is_shown_as_it_is(text):
    problem = load_problems(str(write_jsonl("a.jsonl", [{"question": text}])), "train", DATA, Needs(False)).problems[0]
    assert Chat(TOOL_USER, DATA).text(problem) == as_user(text)


def test_a_prompt_that_was_templated_beforehand_stays_as_it_is(dry, grpo, tiny):
    ran = dry(f"data={INPUTS / 'templated.jsonl'}", "data.instruction=Be brief.", "data.ignore=data.instruction")
    assert first_prompt(ran) == as_user("What is 2 + 9?") and "data.instruction" not in ran.err
    Path("a.csv").write_text(f'prompt,answer\n"{as_user("Q")}",1\n')
    grpo("rollout", "--config", tiny, "data=a.csv", "run.dir=run").ok()
    assert read_jsonl("run/samples.jsonl")[0]["prompt_ids"] == words().encode(as_user("Q"))


@pytest.mark.parametrize(
    "options", [[], ["data.prompt_template=<|im_start|>user\\n{question}<|im_end|>\\n<|im_start|>assistant\\n"]]
)
def test_a_control_token_in_a_question_is_text(options, grpo, tiny):
    grpo("rollout", "--config", tiny, f"data={INPUTS / 'special_tokens.jsonl'}", *options, "run.dir=run").ok()
    questions = [row["question"] for row in read_jsonl(INPUTS / "special_tokens.jsonl")]
    for row in read_jsonl("run/samples.jsonl"):
        assert words().decode(row["prompt_ids"]) == as_user(questions[row["row"] - 1])
        assert [token for token in row["prompt_ids"] if token >= END_OF_TEXT] == [TURN_START, TURN_END, TURN_START]


def test_a_question_about_the_opening_marker_is_no_templated_prompt():
    for text in "<|im_start|> is which token?", "<s> is which tag?":
        assert Chat(tiny_models.tokenizer(bos=True), DATA).text(Problem(text, "1", {}, "f", 1)) == "<s>" + as_user(text)


def test_a_story_is_named_until_a_template_shows_it(dry, train):
    story = f"data={INPUTS / 'story.jsonl'}"
    [advice] = re.findall("'(data.prompt_template=.*?)'", train(story, "--dry-run").refused().err)
    assert advice == "data.prompt_template={body}\\n\\n{question}"
    assert dry(story, "data.ignore=body").json["data"]["unread"] == ["body"]
    assert re.search("Not read +body", train(story, "data.ignore=body", "--dry-run").ok().out)
    ran = dry(f"data={INPUTS / 'story.jsonl'}", advice + " So $x \\neq 1$ in \\boxed{}, {{a}}.")
    question = "A shelf holds 2 jars and 5 tins.\n\nHow many things are on the shelf? So $x \\neq 1$ in \\boxed{}, {a}."
    assert first_prompt(ran) == as_user(question) and ran.json["data"]["unread"] == [] and "not shown" not in ran.err
    train(f"data={INPUTS / 'story.jsonl'}", "data.prompt_template={bodi}").refused("Did you mean body?")
    train(f"data={INPUTS / 'story.jsonl'}", "data.prompt_template={{ body }}").refused("names no column")
    train(f"data={INPUTS / 'story.jsonl'}", "data.prompt_template={body} Use \\boxed{answer}.").refused("double them")
    train(story, "data.prompt_template={answer}", "--dry-run").refused("shows the model its answer")


def test_a_cell_is_never_read_as_a_template(dry):
    file = write_jsonl("a.jsonl", [{"a": "{b} ${c} \\n", "b": 1.50, "meta": {"c": ["x", "y"]}}])
    assert first_prompt(dry(f"data={file}", "data.prompt_template={a}|{B}|{meta.c}")) == as_user(
        "{b} ${c} \\n|1.5|x\ny"
    )


def test_a_column_that_a_reward_reads_is_not_named(dry):
    Path("own.py").write_text("def r(completions, tests, **kw):\n    return [float(len(kw['level']))] * len(tests)\n")
    file = write_jsonl("a.jsonl", [{"question": "Q", "tests": "t", "level": 1, "id": 7}])
    assert dry(f"data={file}", "reward=own.py:r").json["data"]["unread"] == ["id"]


def test_a_system_column_is_the_system_turn(dry):
    ran = dry(f"data={INPUTS / 'system.jsonl'}", "data.system_prompt=Unused.")
    assert first_prompt(ran) == "<|im_start|>system\nReply in base two.<|im_end|>\n" + as_user("What is 2 + 1?")


def test_tools_and_calls_reach_the_template_or_are_named(dry, models):
    model = variant(models["qwen2"], "model", words(WITH_TOOLS))
    for name, unread in ("tools.jsonl", {"tools", "enable_thinking"}), ("tool_history.jsonl", {"tool_calls"}):
        row = read_jsonl(INPUTS / name)[0]
        options = row.get("chat_template_kwargs", {}) | {"tools": row.get("tools")}
        expected = TOOL_USER.apply_chat_template(row["prompt"], tokenize=False, add_generation_prompt=True, **options)
        assert (
            first_prompt(dry(f"data={INPUTS / name}", f"model.name={model}")) == expected and "get_weather" in expected
        )
        ran = dry(f"data={INPUTS / name}", "data.ignore=[tools,tool_calls]")
        assert set(ran.json["data"]["unread"]) >= unread


def test_tools_that_only_a_late_row_has_are_read():
    rows = [{"question": f"Q{n}"} for n in range(150)] + [{"question": "Q", "tools": [{"name": "f"}], "system": "S"}]
    last = load_problems(str(write_jsonl("a.jsonl", rows)), "train", DATA, Needs(False)).problems[-1]
    assert (last.template_arguments, last.system) == ({"tools": [{"name": "f"}]}, "S")


def test_a_template_that_never_opens_the_reply_is_refused(train, models):
    bare = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    needs_none = (
        "{% for m in messages %}{{ '[INST] ' + m.content + ' [/INST]' if m.role == 'user' else m.content }}{% endfor %}"
    )
    for name, template, is_refused in ("a", bare, True), ("b", needs_none, False), ("c", TEMPLATE, False):
        ran = train(f"model.name={variant(models['qwen2'], name, words(template))}", "--dry-run")
        assert ("ends on the user's turn" in ran.err) == bool(ran.code) == is_refused


def test_turns_are_continued_as_they_are_without_the_template(dry):
    file = write_jsonl(
        "a.jsonl", [{"prompt": [{"role": "system", "content": "S"}, {"role": "user", "content": "Once "}]}]
    )
    assert first_prompt(dry(f"data={file}", "data.chat_template=false")) == "S\n\nOnce "


def test_template_keywords_reach_training_evaluation_and_the_export(train, grpo, dry, models):
    model = f"model.name={variant(models['qwen2'], 'thinker', words(THINKER))}"
    assert first_prompt(dry("model=qwen3-0.6b", model)) == as_user("Q0") + "<think></think>"
    assert first_prompt(dry("model=qwen3-0.6b", model, "data.chat_template_kwargs.enable_thinking=null")) == as_user(
        "Q0"
    )
    assert "not shown data.chat_template_kwargs.thinking" in dry(model, "data.chat_template_kwargs.thinking=false").err
    options = (
        "data.chat_template_kwargs.enable_thinking=false",
        "data.prompt_template=Say {question}",
        "rollout.stop=[12,3 ]",
    )
    train(model, *options, "run.dir=run").ok()
    grpo("eval", "run", "run.dir=evaluated").ok()
    for row in read_jsonl("run/samples/step-1.jsonl") + read_jsonl("evaluated/samples.jsonl"):
        assert words().decode(row["prompt_ids"]) == as_user(f"Say {row['columns']['question']}") + "<think></think>"
    for target, *merge in ["adapter"], ["merged", "--merge"]:
        result = grpo("export", "run", "--to", target, *merge, "--json").ok().json
        exported, turns = AutoTokenizer.from_pretrained(target), [{"role": "user", "content": "Q"}]
        for keywords, ending in ({}, "<think></think>"), ({"enable_thinking": True}, ""):
            assert (
                exported.apply_chat_template(turns, tokenize=False, add_generation_prompt=True, **keywords)
                == as_user("Q") + ending
            )
        assert GenerationConfig.from_pretrained(target).stop_strings == result["stop"] == ["12", "3"]
        assert result["prompt_template"] == "Say {question}" and ("--tokenizer" in result["serve"]) != bool(merge)
    train(model, *options[1:], "run.dir=run").refused("data.chat_template_kwargs.enable_thinking: False -> (not set)")


def test_a_task_has_its_own_template_keywords_over_the_shared_ones():
    shared = "data.chat_template_kwargs.a=1", "data.chat_template_kwargs.b=x, y"
    config = compose(
        [
            *shared,
            "tasks.one.data.train=a.csv",
            "tasks.two.data.train=b.csv",
            "tasks.two.data.chat_template_kwargs.a=null",
        ]
    )
    assert [task.data.chat_template_kwargs for task in config.mix.values()] == [{"a": 1, "b": "x, y"}, {"b": "x, y"}]


def test_tags_that_are_special_tokens_stay_in_the_text(grpo, tiny, models):
    tags = ["<think>", "</think>", "<answer>", "</answer>"]
    own = words(special=tags)
    model = variant(models["qwen2"], "model", own, likes=[*tags, "<|im_start|>"])
    grpo("rollout", "--config", tiny, f"model.name={model}", "data.instruction=Use <think>.", "run.dir=run").ok()
    rows = read_jsonl("run/samples.jsonl")
    for row in rows:
        assert row["completion"] == own.decode([t for t in row["completion_ids"] if t < 256 or 260 <= t < len(own)])
        assert own.convert_tokens_to_ids("<think>") in row["prompt_ids"]
    assert all(any(tag in row["completion"] for row in rows) for tag in tags)
    assert any(TURN_START in row["completion_ids"] for row in rows)


def test_sampling_stops_at_the_templates_end_of_turn(grpo, tiny, models):
    model = variant(models["qwen2"], "model", words(eos="<|endoftext|>"), eos_token_id=END_OF_TEXT)
    grpo("rollout", "--config", tiny, f"model.name={model}", "run.dir=run").ok()
    ended = [row for row in read_jsonl("run/samples.jsonl") if TURN_END in row["completion_ids"]]
    assert ended and all(row["finish"] == "stop" and TURN_END not in row["completion_ids"][:-1] for row in ended)


@pytest.mark.parametrize("algo", [["algo=grpo"], ["algo=t_ppo", "algo.window=1", "algo.critic.pretrain_steps=0"]])
def test_a_stop_string_may_span_tokens_and_windows(algo, train):
    options = 'rollout.stop=[12,"3 ",2.1]', "rollout.max_new_tokens=12", "train.steps=8", "train.lr=1e-9"
    train(*algo, *options, "eval.every=8", "eval.samples=32", "run.dir=run").ok()
    for folder in "samples", "eval":
        rows = [row for file in Path("run", folder).glob("*.jsonl") for row in read_jsonl(file)]
        assert_ends_at_stop_strings(rows, ["12", "3 ", "2.1"])


def test_a_stop_string_only_cuts_what_would_have_been_sampled(grpo, tiny):
    for name, options in ("whole", []), ("cut", ["rollout.stop=12"]):
        grpo("rollout", "--config", tiny, "rollout.max_new_tokens=20", *options, f"run.dir={name}").ok()
    for whole, cut in zip(read_jsonl("whole/samples.jsonl"), read_jsonl("cut/samples.jsonl"), strict=True):
        assert cut["completion"] == "".join(whole["completion"].partition("12")[:2])
    assert (
        json.loads(Path("cut/summary.json").read_text())["mean_length"]
        < json.loads(Path("whole/summary.json").read_text())["mean_length"]
    )
