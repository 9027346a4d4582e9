"""Data that has one reading loads as that: its containers, its options, its decimals and its rows without answers."""

import bz2
import gzip
import json
import lzma
from dataclasses import replace
from pathlib import Path

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from grpo_cli.config.compose import compose
from grpo_cli.data.problems import Needs, load_problems
from grpo_cli.errors import UsageError
from support.processes import TESTS
from support.tiny import read_jsonl, write_jsonl

INPUTS = TESTS / "data" / "inputs"
DATA = compose(["data.train=unused.csv"]).data
ROWS = [{"question": f"Add {n}.", "answer": str(n)} for n in range(6)]
PAIRS = [tuple(row.values()) for row in ROWS]


def pairs(source, split="train", letters=None, **changes):
    loaded = load_problems(str(source), split, replace(DATA, **changes), Needs(letters=letters))
    return [(problem.prompt, problem.answer) for problem in loaded.problems]


def workbook(name, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(name)
    return name


def test_shards_globs_lists_compressed_files_and_workbooks_give_the_same_problems(train):
    Path("set/data").mkdir(parents=True)
    Path("set/README.md").write_text("A data set.")
    for name, rows in ("train-00000-of-00002", ROWS[:3]), ("train-00001-of-00002", ROWS[3:]), ("test-00000", ROWS[:1]):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), f"set/data/{name}.parquet")
    lines = write_jsonl("clean.jsonl", ROWS).read_bytes()
    for suffix, library in ("gz", gzip), ("bz2", bz2), ("xz", lzma):
        Path(f"rows.jsonl.{suffix}").write_bytes(library.compress(lines))
    write_jsonl("first.jsonl", ROWS[:2])
    Path("rest.csv.gz").write_bytes(
        gzip.compress("".join(f"{q},{a}\n" for q, a in [("problem", "gold"), *PAIRS[1:]]).encode())
    )
    workbook("book.xlsx", Sums=[["My sums"], [], ["Question", "Answer"], *([f" {q} ", float(a)] for q, a in PAIRS)])
    Path("list.yaml").write_text("data:\n  train: [first.jsonl, rest.csv.gz]\n")
    sources = ["clean.jsonl", "set", "set/data", "set/data/train-*.parquet", "[first.jsonl,rest.csv.gz]", "book.xlsx"]
    sources += ["rows.jsonl.gz", "rows.jsonl.bz2", "rows.jsonl.xz", "book.xlsx@Sums"]
    commands = [[f"data={source}"] for source in sources] + [["--config", "list.yaml"]]
    found = [train(*command, "--dry-run", "--json").ok().json["data"] for command in commands]
    assert {(data["problems"], data["fingerprint"]) for data in found} == {(6, found[0]["fingerprint"])}
    assert pairs("set", "test") == pairs("set@test") == PAIRS[:1]
    assert "row 2 of rest.csv.gz" in train("data.train=[first.jsonl,rest.csv.gz]", "run.dir=run").ok().err
    train("data.train=[first.jsonl,rest.csv.gz]", "run.dir=run", "train.steps=3").ok()


def test_a_source_with_several_readings_or_none_names_the_cause():
    Path("pointer.parquet").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    Path("cut.jsonl.gz").write_bytes(gzip.compress(write_jsonl("a.jsonl", ROWS).read_bytes())[:-12])
    workbook("two.xlsx", Easy=[["question", "answer"], ["Q", 1]], Hard=[["question", "answer"], ["R", 2]])
    for folder, names in ("twice", ["a.jsonl", "a.csv"]), ("splits", ["dev.jsonl", "test.jsonl"]), ("empty", []):
        Path(folder).mkdir()
        for name in names:
            write_jsonl(f"{folder}/{name}", ROWS)
    twins = [{"problem": f"Q{n}", "question": f"Q{min(n, 120)}", "answer": 1} for n in range(130)]
    causes = {
        "pointer.parquet": "Git LFS pointer",
        "cut.jsonl.gz": "not a whole compressed file",
        "two.xlsx": "two.xlsx@Easy",
        "twice": "files of several kinds",
        "splits": "no split train",
        "empty": "holds no data files",
        "none-*.jsonl": "There is no file",
        "a.jsonl,b.jsonl": "Write a list in brackets",
        write_jsonl("twins.jsonl", twins): "from row 122 on, has several columns that could be the prompt",
    }
    for source, cause in causes.items():
        with pytest.raises(UsageError, match=cause):
            pairs(source)


def test_sharegpt_turns_and_twin_columns_load():
    assert pairs(INPUTS / "from-value.jsonl")[0] == ([{"role": "user", "content": "Take 1 from 2."}], "1")
    assert pairs(INPUTS / "twin-columns.jsonl")[0] == ("Halve 8.", "4")
    row = {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "4"}]}
    assert pairs(write_jsonl("a.jsonl", [row]), last_assistant="answer") == [([{"role": "user", "content": "Q"}], "4")]


SHOWN = "Q\n\nA) red\nB) green\nC) blue"
COLOURS = ["red", "green", "blue"]


@pytest.mark.parametrize(
    ("cells", "answers"),
    [
        ({"choices": COLOURS}, [0, 1, 2]),
        ({"choices": COLOURS}, ["1", "2", "3"]),
        ({"options": json.dumps(COLOURS)}, "ABC"),
        ({"options": str(COLOURS)}, "ABC"),
        ({"options": ["(A)red", "(B)green", "(C)blue"]}, "ABC"),
        ({"options": dict(zip("abc", COLOURS, strict=True))}, "abc"),
        ({"choices": {"label": ["1", "2", "3"], "text": COLOURS}}, "123"),
        ({"choices": [{"label": label, "text": text} for label, text in zip("ABC", COLOURS, strict=True)]}, "ABC"),
        (dict(zip("ABCD", [*COLOURS, ""], strict=True)), "ABC"),
    ],
)
def test_options_are_shown_with_letters(cells, answers):
    file = write_jsonl("a.jsonl", [{"question": "Q", **cells, "answer": answer} for answer in answers])
    assert pairs(file) == [(SHOWN, letter) for letter in "ABC"]


@pytest.mark.parametrize("named", [{}, {"prompt_column": "question.stem"}])
def test_options_beside_a_nested_question_are_shown(named):
    choices = [{"label": label, "text": text} for label, text in zip("ABC", COLOURS, strict=True)]
    file = write_jsonl("a.jsonl", [{"question": {"stem": "Q", "choices": choices}, "answerKey": "B"}])
    assert pairs(file, **named) == [(SHOWN, "B")]


def test_options_that_a_question_lists_itself_are_not_repeated_and_a_value_is_no_index(train):
    file = write_jsonl("a.jsonl", [{"question": "Q (A) red (B) green (C) blue", "choices": COLOURS, "answer": 0}])
    assert pairs(file) == [("Q (A) red (B) green (C) blue", "0")] and pairs(file, letters=True)[0][1] == "A"
    values = write_jsonl("b.jsonl", [{"question": "1+1?", "options": ["2", "1", "0"], "answer": "2"}])
    assert pairs(values) == [("1+1?\n\nA) 2\nB) 1\nC) 0", "2")]
    assert pairs(write_jsonl("c.jsonl", [{"question": "Q", "a": 1, "b": 2, "answer": 3}])) == [("Q", "3")]
    for source, response in (values, "A"), (INPUTS / "options.jsonl", "B"):
        plan = (
            train(
                f"data={source}",
                "reward=choice",
                *["data.option_answers=text"] * (source == values),
                "--dry-run",
                "--json",
            )
            .ok()
            .json
        )
        assert (plan["reward"]["response"], plan["reward"]["reward"], plan["data"]["unread"]) == (response, 1, [])
    assert "square of 2?\n\nA) 5\nB) 4\nC) 3<|im_end|>" in plan["data"]["example"]["prompt"]


def test_options_of_an_unknown_shape_are_named_and_a_users_reward_gets_the_index(train):
    for cell in [["a", 1], ["b", 2]], {"timeout": 5, "hidden_test": "x == 3"}:
        ran = train(f"data={write_jsonl('a.jsonl', [{'question': 'Q', 'options': cell}])}", "--dry-run", "--json").ok()
        assert ran.json["data"]["unread"] == ["options"] and "not shown the column options" in ran.err
    Path("own.py").write_text("def r(completions, answer, **_):\n    return [int(index) for index in answer]\n")
    file = write_jsonl("b.jsonl", [{"question": "Q", "choices": COLOURS, "answer": 2}])
    assert train(f"data={file}", "reward=own.py:r", "--dry-run", "--json").ok().json["reward"]["reward"] == 2


def test_answers_that_math_would_miss_and_the_whole_template_are_advised_on(train):
    file = write_jsonl("a.jsonl", [{"article": "T", "question": "Q", "options": COLOURS, "answer": "B"}])
    for template in [], ["data.prompt_template={article}\\n\\n{question}"]:
        said = train(f"data={file}", "reward=math", *template, "--dry-run").refused().err
        assert "={article}\\n\\n{question}\\n\\n{options}'" in said and "Use reward=choice" in said
    file = write_jsonl("b.jsonl", [{"question": "Q", "answer": "It is 1."}])
    assert "is a sentence" in train(f"data={file}", "reward=math", "--dry-run").ok().err


def test_a_decimal_comma_is_read_where_the_file_proves_it_and_else_named(caplog):
    assert [answer for _, answer in pairs(INPUTS / "decimal_comma.csv")] == ["0.125", "3.142", "1250"]
    assert "row 2: 0,125 has a decimal comma" in caplog.text
    assert pairs(INPUTS / "decimal_comma.csv", decimal_comma=False)[0][1] == "0,125"
    Path("b.jsonl").write_text('{"question": "Q", "answer": "0,125"}')
    assert pairs("b.jsonl")[0][1] == "0,125"  # with a doubt, which refuses the run
    assert pairs("b.jsonl", decimal_comma=True)[0][1] == "0.125"


ROUTERS = """
def by_kind(completions, answer, tests, **_):
    return [float(text == gold) if gold else float(bool(own)) for text, gold, own in zip(completions, answer, tests)]

def tidy(completions, **_):
    return [1.0] * len(completions)
"""


@pytest.mark.parametrize(
    ("rewards", "kept"),
    [("own.py:by_kind", 12), (f"[math,{INPUTS}/mix.py:code_reward]", 12), ("math", 6), ("[math,own.py:tidy]", 6)],
)
def test_rows_without_an_answer_stay_if_their_reward_needs_none(rewards, kept, grpo, tiny):
    Path("own.py").write_text(ROUTERS)
    options = f"data={INPUTS / 'mix_noanswer.jsonl'}", f"reward.fn={rewards}", "rollout.prompts=12", "run.dir=run"
    grpo("rollout", "--config", tiny, *options).ok()
    rows = read_jsonl("run/samples.jsonl")
    assert len({row["row"] for row in rows}) == kept
    assert all(row["reward"] == 1 and row["correct"] for row in rows if row["answer"] is None)


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"prompt": [{"role": "user", "content": "Q"}], "reward_model": {"ground_truth": "7"}}, []),
        ({"Problem": "Q", "solution": "So \\boxed{7}."}, []),
        ({"meta": {"gold": 7}}, ["data.answer_column=meta.gold"]),
        (
            {"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "7"}]},
            ["data.last_assistant=answer"],
        ),
    ],
)
def test_saved_completions_have_the_columns_of_training(row, options, grpo):
    file = write_jsonl("a.jsonl", [row | {"completion": text} for text in ("\\boxed{7}", "\\boxed{8}")])
    grpo("eval", "--completions", file, *options, "run.dir=run").ok()
    assert [(row["answer"], row["correct"]) for row in read_jsonl("run/samples.jsonl")] == [("7", True), ("7", False)]
