"""Conversations, labels and numbers that data sets write in their own ways."""

import json
from pathlib import Path

import datasets
import pytest

from grpo_cli.data.problems import Needs, load_problems
from grpo_cli.data.settings import DataSettings
from support.tiny import write_jsonl

CALL = {"name": "f", "arguments": {"town": "Oslo"}}
AS_TEXT = {"name": "f", "arguments": '{"town": "Oslo"}'}
ASKED, LAST = {"role": "user", "content": "Cold?"}, {"role": "user", "content": "Twice?"}


def loaded(rows, split="train", letters=None, **settings):
    file = rows if isinstance(rows, str) else str(write_jsonl("rows.jsonl", rows))
    return load_problems(file, split, DataSettings(**settings), Needs(letters=letters))


@pytest.mark.parametrize(
    "calling, role",
    [
        ({"from": "function_call", "value": json.dumps(CALL)}, "observation"),
        ({"from": "function_call", "value": json.dumps([AS_TEXT])}, "observation"),
        ({"role": "tool_call", "content": json.dumps(CALL)}, "tool_response"),
        ({"role": "assistant", "tool_calls": [{"type": "function", "function": AS_TEXT}]}, "tool"),
        ({"role": "assistant", "content": [{"type": "tool_call", "value": json.dumps(CALL)}]}, "tool"),
        ({"role": "assistant", "function_call": AS_TEXT}, "function"),
    ],
)
def test_every_form_of_a_call_is_the_assistants_with_an_object_of_arguments(calling, role):
    [problem] = loaded([{"messages": [ASKED, calling, {"from": role, "value": "3"}, LAST], "answer": 6}]).problems
    assert [turn["role"] for turn in problem.prompt] == ["user", "assistant", "tool", "user"]
    assert problem.prompt[1]["tool_calls"] == [{"type": "function", "function": CALL}]
    assert not problem.prompt[1]["content"]


def test_a_history_holds_the_earlier_turns():
    rows = [{"query": "Twice?", "response": 6, "history": own} for own in ([], [["Cold?", "3"]])]
    first, second = loaded(rows).problems
    assert (first.prompt, second.prompt) == ("Twice?", [ASKED, {"role": "assistant", "content": "3"}, LAST])


def test_a_class_label_is_its_name():
    features = datasets.Features(
        {"question": datasets.Value("string"), "label": datasets.ClassLabel(names=["no", "yes"])}
    )
    rows = datasets.Dataset.from_dict({"question": [*"abc"], "label": [1, 0, -1]}, features)
    rows.to_parquet("rows.parquet")
    rows.save_to_disk("saved")
    for source in "rows.parquet", "saved":
        assert [each.answer for each in loaded(source).problems] == ["yes", "no", None]
    assert loaded("saved", raw_answer=True).problems[0].answer == 1


def test_a_total_is_no_problem_and_a_column_of_nulls_no_answer():
    Path("rows.csv").write_text("question,answer\nWhat is the total?,3\nTotal,3\n")
    assert [each.row for each in loaded("rows.csv").problems] == [2]
    assert loaded([{"question": "?", "answer": None, "label": "7"}]).problems[0].answer == "7"


def test_a_total_under_saved_responses_is_not_graded(grpo):
    Path("rows.csv").write_text("question,answer,completion\nWhat is the total?,3,3\nTotal,3,\n")
    assert grpo("eval", "--completions", "rows.csv", "--json").ok().json["accuracy"] == 1


def test_both_splits_count_their_options_alike():
    train, test = (
        str(write_jsonl(name, [{"question": "?", "choices": [*"xyz"], "answer": answer}]))
        for name, answer in (("train.jsonl", 3), ("test.jsonl", 1))
    )
    assert loaded(test, "test", letters=True, train=train, eval=test).problems[0].answer == "A"


def test_a_comma_is_a_list_only_beside_other_mathematics():
    rows = [{"question": "Roots?", "answer": "2,5"}]
    assert "data.decimal_comma" in loaded(rows).doubts[0]
    assert not loaded([*rows, {"question": "Half?", "answer": "0.5"}]).doubts


def test_lost_backslashes_are_restored_on_request():
    rows = [{"question": "2 \times 3?", "answer": "\frac{1}{2}"}]
    assert "data.lost_backslashes" in loaded(rows).doubts[0]
    [problem] = loaded(rows, lost_backslashes="restore").problems
    assert (problem.prompt, problem.answer) == (r"2 \times 3?", r"\frac{1}{2}")


@pytest.mark.parametrize(
    "row, given, setting",
    [
        ({"question": "Who?", "context": "Ann came."}, (), "data.ignore=[context]"),
        ({"question": "Add.", "starter_code": "def add():"}, (), "data.ignore=[starter_code]"),
        ({"question": "Who?"}, ("data.prompt_template={question} {answer}",), "data.shows_answer=true"),
    ],
)
def test_a_prompt_that_shows_too_little_or_too_much_needs_a_setting(row, given, setting, train):
    options = f"data.train={write_jsonl('rows.jsonl', [row | {'answer': 7}])}", *given, "--dry-run"
    train(*options).refused(setting)
    train(setting, *options).ok()


def test_an_object_is_tried_as_json(train):
    Path("own.py").write_text(
        "import json\ndef same(completions, answer):\n"
        "    return [float(json.loads(text) == own) for text, own in zip(completions, answer)]"
    )
    data = write_jsonl("rows.jsonl", [{"question": "?", "answer": {"ok": True}}])
    assert train(f"data.train={data}", "reward.fn=own.py:same", "--dry-run", "--json").ok().json["reward"]["correct"]
