import csv
import io
import json
import sys
from dataclasses import replace
from pathlib import Path

import datasets
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from grpo_cli.config.compose import compose
from grpo_cli.data.cells import RowReader
from grpo_cli.data.problems import Needs, fingerprint, hold_out, load_problems, subset
from grpo_cli.errors import UsageError
from grpo_cli.records import Problem
from grpo_cli.tasks.chat import Chat
from support.tiny import BOS, tokenizer, write_jsonl

DATA = compose(["data.train=unused.csv"]).data
PAIRS = [("Café: 1, 2; or 3?", "047"), ('Two\nlines, "quoted"', "None"), ("Large", "9007199254740993"), ("Nil", "0")]
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]
CHAT = [{"role": "user", "content": "Q"}]


def load(source, needs_answer=True, **changes):
    return load_problems(str(source), "train", replace(DATA, **changes), Needs(needs_answer))


def pairs(source, **changes):
    return [(problem.prompt, problem.answer) for problem in load(source, **changes).problems]


def table(delimiter=",", header=("question", "answer"), newline="\n"):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *PAIRS])
    return text.getvalue().replace("\n", newline)


def saved(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
FORMS = {
    "clean.csv": table(),
    "tabs.tsv": table("\t"),
    "semicolons.csv": table(";"),
    "sep_line.csv": "sep=;\n" + table(";"),
    "bom.csv": table().encode("utf-8-sig"),
    "utf16.txt": table("\t").encode("utf-16"),
    "utf16_bare.csv": table().encode("utf-16-le"),
    "windows.csv": table(newline="\r\n").encode("cp1252"),
    "headers.csv": table(header=(" Question ", "ANSWER")),
    "blank_rows.csv": "\n" + table() + ",\n\n",
    "comma_in_header.csv": table(";")
    .replace("answer", "answer;Weight, kg", 1)
    .replace("047", "047;1")
    .replace("None", "None;1")
    .replace("993", "993;1")
    .replace("Nil;0", "Nil;0;1"),
    "indented.jsonl": "".join(json.dumps(row, indent=2) + "\n" for row in ROWS),
    "title.csv": "My questions, 2026\n\n" + table(),
    "title_is_a_name.csv": "Problem,\n" + table(),
    "clean.jsonl": LINES,
    "spaced.jsonl": ("\ufeff" + LINES.replace("\n", "\r\n\r\n")),
    "utf16.jsonl": LINES.encode("utf-16"),
    "lines.json": LINES,
    "list.json": json.dumps(ROWS, indent=2),
    "list.jsonl": json.dumps(ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "pandas.json": json.dumps({key: {str(n): row[key] for n, row in enumerate(ROWS)} for key in ROWS[0]}),
    "pandas_split.json": json.dumps({"columns": list(ROWS[0]), "index": [0, 1, 2, 3], "data": PAIRS}),
    "columns.json": json.dumps({key: [row[key] for row in ROWS] for key in ROWS[0]}),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_problems(name):
    assert pairs(saved(name, FORMS[name])) == PAIRS


@settings(max_examples=150)
@given(
    st.lists(
        st.sampled_from(["é", "½ × 3", "5€", "π ≤ √2", "请", "😀", "\x08", "\\frac{1}{2}", "sum of"]),
        min_size=1,
        max_size=9,
    ),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]),
)
def test_odd_symbols_never_change_the_encoding_that_is_found(words, encoding):
    question = "Q " + " ".join(words).encode(encoding, "ignore").decode(encoding) + " ?"
    assert pairs(saved("f.csv", f"question,answer\n{question},1\n".encode(encoding))) == [(question, "1")]


@pytest.mark.parametrize(
    "question, encoding",
    [
        ("Сколько будет два плюс два, если считать правильно?", "cp1251"),
        ("小明有三个苹果，又买了两个，他现在一共有几个苹果？", "gbk"),
        ("りんごが三つあります。二つ買うと、全部でいくつになりますか。", "cp932"),
        ("Find $a~{b}$ if $a~{=}~2$.", "ascii"),
    ],
)
def test_other_scripts_are_read_in_the_encodings_that_windows_saves(question, encoding):
    assert pairs(saved("f.csv", f'question,answer\n"{question}",1\n'.encode(encoding))) == [(question, "1")]


@pytest.mark.parametrize(
    "text, columns, expected",
    [
        ("question;answer;Notes, misc\nHalf?;a;1,5\nMore?;b;2,5\n", {}, [("Half?", "a"), ("More?", "b")]),
        ("question\tanswer\tsource, year\nQ\t1\tx\n", {}, [("Q", "1")]),
        ('question,target\n"Say\nquestion, answer\nok",1\n', {}, [("Say\nquestion, answer\nok", "1")]),
        (
            'question,sol\n"A prompt, question, answer",1\n',
            {"answer_column": "sol"},
            [("A prompt, question, answer", "1")],
        ),
        ('Q\nfirst\n"a, b"\n', {"prompt_column": "Q", "needs_answer": False}, [("first", None), ("a, b", None)]),
    ],
)
def test_a_delimiter_or_a_known_name_inside_a_cell_does_not_move_the_header(text, columns, expected):
    assert pairs(saved("f.csv", text), **columns) == expected


def test_a_file_of_one_json_line_is_one_row():
    assert pairs(saved("one.jsonl", json.dumps(ROWS[0] | {"tags": [{"a": 1}]}))) == PAIRS[:1]


def test_parquet_and_saved_folders_share_the_fingerprint():
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), "rows.parquet")
    data = datasets.Dataset.from_list(ROWS)
    datasets.DatasetDict(train=data, test=data.select([0])).save_to_disk("saved")
    sources = "rows.parquet", "saved", saved("clean.csv", table())
    assert len({fingerprint(load(source).problems) for source in sources}) == 1
    assert pairs("saved@test") == PAIRS[:1]


VERL = {
    "data_source": "anything",
    "prompt": CHAT,
    "reward_model": {"style": "rule", "ground_truth": "-7"},
    "extra_info": {"index": "a-uuid", "answer": "A worked solution. #### 1"},
}
SHAPES = {
    "gsm8k": ({"question": "Q", "answer": "So <<2*3=6>>6.\n#### 1,200"}, ("Q", "1200")),
    "math": (
        {"problem": "{Q} ${x}", "solution": r"\boxed{1} or rather $\boxed{\frac{1}{2}}$."},
        ("{Q} ${x}", r"\frac{1}{2}"),
    ),
    "math_bare_box": ({"problem": "Q", "solution": r"So $\boxed 9$."}, ("Q", "9")),
    "math_two_boxes": ({"problem": "Q", "solution": r"$x=\boxed{2}$ or $x=\boxed{3}$"}, ("Q", "2, 3")),
    "verl_through_pandas": ({key: str(value) for key, value in VERL.items()}, (CHAT, "-7")),
    "test_cases": ({"prompt": "Q", "ground_truth": '["#### 1"]'}, ("Q", '["#### 1"]')),
    "math_500": ({"problem": "Q", "solution": r"\boxed{1}", "answer": r"\pi", "level": 2}, ("Q", r"\pi")),
    "aime": ({"Problem": "Q", "Answer": 27.0}, ("Q", "27.0")),
    "verl_and_dapo": (VERL, (CHAT, "-7")),
    "verl_as_text": ({key: json.dumps(value) for key, value in VERL.items()}, (CHAT, "-7")),
    "trl_plain": ({"prompt": "Q", "solution": 0}, ("Q", "0")),
    "trl_chat": ({"prompt": CHAT, "ground_truth": "5"}, (CHAT, "5")),
    "openrlhf": ({"context_messages": CHAT, "label": "5", "datasource": "x"}, (CHAT, "5")),
    "swift": ({"query": "Q", "response": "5"}, ("Q", "5")),
    "alpaca": ({"instruction": "Add.", "input": "2, 3", "output": "5"}, ("Add.\n\n2, 3", "5")),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_loads_unedited(shape):
    row, expected = SHAPES[shape]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), "row.parquet")
    assert pairs(write_jsonl("row.jsonl", [row])) == pairs("row.parquet") == [expected]


def test_json_numbers_stay_as_written():
    source = saved(
        "a.jsonl", '{"question": "\\frac{1}{2} \\times 3", "answer": 1.50}\n{"question": "Q", "answer": "x"}\n'
    )
    assert [answer for _, answer in pairs(source)] == ["1.50", "x"]


def test_columns_can_be_named_and_an_answer_can_be_absent():
    source = write_jsonl("a.jsonl", [{"Frage": "Q", "meta": {"gold": "4"}}])
    assert pairs(source, prompt_column="frage", answer_column="meta.gold") == [("Q", "4")]
    assert pairs(source, prompt_column="Frage", needs_answer=False) == [("Q", None)]


def test_an_answer_can_stay_raw_and_a_float32_stays_short():
    source = write_jsonl("a.jsonl", [{"question": "Q", "answer": "3+4\n#### 7"}, {"question": "R", "answer": 7}])
    assert pairs(source, raw_answer=True) == [("Q", "3+4\n#### 7"), ("R", 7)]
    pyarrow.parquet.write_table(
        pyarrow.table({"question": ["Q"], "answer": pyarrow.array([0.1], "float32")}), "a.parquet"
    )
    assert pairs("a.parquet") == [("Q", "0.1")]


def test_a_final_assistant_turn_is_never_guessed():
    reply = {"role": "assistant", "content": "4"}
    source = write_jsonl("a.jsonl", [{"messages": [*CHAT, reply], "solution": "5"}])
    with pytest.raises(UsageError, match=r"data\.last_assistant"):
        load(source)
    found = [pairs(source, last_assistant=choice)[0] for choice in ("prefill", "answer", "drop")]
    assert found == [([*CHAT, reply], "5"), (CHAT, "4"), (CHAT, "5")]


BROKEN = {
    "german.csv": ("id,Frage,Lösung\n1,a,b\n", "data.prompt_column=Frage data.answer_column=Lösung"),
    "two.csv": ("question,prompt,answer\na,b,c\n", "several columns that could be the prompt"),
    "golds.csv": ("question,label,answer\na,b,c\n", "several columns that could be the answer"),
    "headless.csv": ("What is 1+1?,2\nWhat is 2+2?,4\n", "not a header"),
    "twice.csv": ("question,answer,Answer\na,b,c\n", "two columns called answer"),
    "ragged.csv": ("question,answer\na,1\nb,c,2\n", "row 3 has 3 cells"),
    "quote.csv": ('question,answer\na,1\n"b,2\nc,3\n', "row 3 is not valid CSV"),
    "empty.csv": ("", "no rows"),
    "mixed.csv": ("question,answer\né,1\n".encode() + b"\xe9,2\n", "row 3 is not UTF-8"),
    "mostly_windows.csv": ("question,answer\n2×3,6\n".encode() + "Café é à,2\n".encode("cp1252"), "row 3 is not UTF-8"),
    "lines.txt": (LINES, "Rename it to .jsonl"),
    "book.csv": (b"PK\x03\x04", "spreadsheet"),
    "cut.jsonl": ('{"question": "a", "answer": 1}\n{"question": "b', "line 2 is not valid JSON"),
    "escape.jsonl": ('{"question": "\\sqrt{2}", "answer": 1}', "doubled"),
    "list.jsonl": ("[1, 2]", "row 1 is no object"),
    "half.jsonl": ('{"question": "\\ud800", "answer": 1}', "half of a Unicode"),
    "turns.jsonl": ('{"prompt": [{"from": "human"}], "answer": 1}', "role"),
    "deep.jsonl": ('{"question": "a", "answer": 1, "x": ' + "[" * 40 + "]" * 40 + "}", "nested"),
    "abyss.json": ("[" * 200_000, "nested"),
    "long.csv": ("question,answer\n" + "a" * 2_000_000 + ",1\n", "row 2 has more than"),
    "fake.parquet": ("question,answer", "not a whole Parquet"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_names_itself_and_the_cause(name):
    content, message = BROKEN[name]
    with pytest.raises(UsageError, match=f"(?s){name}.*{message}"):
        load(saved(name, content))


@pytest.mark.parametrize("text", ["My quiz,,\nitem,kind,result\n1+1,a,2\n", "sep=;\nitem;kind;result\n1+1;a;2\n"])
def test_unknown_columns_under_a_title_are_listed(text):
    with pytest.raises(UsageError, match="Its columns are: item, kind, result"):
        load(saved("f.csv", text))


def test_a_missing_file_names_its_neighbour():
    saved("problems.csv", table())
    with pytest.raises(UsageError, match=r"Did you mean problems\.csv"):
        load("problem.csv")


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["question", "answer", "prompt", "role", "content", "reward_model", ""]), inner
        )
    ),
    max_leaves=12,
)
FRAGMENTS = st.lists(
    st.sampled_from([*'{}[]",;:\t\n\r\\\0 1é', "question", "answer", '"question"', "\ufeff"]), max_size=40
)


@settings(max_examples=400, deadline=5000)
@given(
    st.binary(max_size=80)
    | FRAGMENTS.map("".join)
    | FRAGMENTS.map(lambda parts: "question,answer\n" + "".join(parts))
    | st.lists(JSON_VALUES, max_size=3).map(lambda rows: "\n".join(map(json.dumps, rows)))
    | st.tuples(JSON_VALUES, JSON_VALUES).map(lambda cells: json.dumps({"prompt": cells[0], "answer": cells[1]})),
    st.sampled_from(["f.csv", "f.json", "f.jsonl", "f.parquet", "f"]),
)
def test_any_file_gives_problems_or_a_clear_error(content, name):
    try:
        problems = load(Path(saved(name, content)).absolute()).problems
    except UsageError as error:
        assert name in str(error)
    else:
        assert all(problem.prompt for problem in problems) and fingerprint(problems)


def test_nothing_is_left_out_silently(grpo, models):
    rows = [{"question": f"Q{n}", "answer": n} for n in range(10)]
    worked = "First we add the two numbers and then we take away the rest of them"
    rows += [
        rows[0],
        {"question": "", "answer": 1},
        *({"question": f"A{a}", "answer": a} for a in (None, "", "NaN", worked)),
    ]
    source = write_jsonl("a.jsonl", [*rows, {"question": "long " * 20, "answer": 1}])
    arguments = f"model={models['qwen2']}", f"data={source}", "data.max_prompt_tokens=110", "rollout.max_new_tokens=9"
    ran = grpo("train", *arguments, f"data.eval={write_jsonl('b.jsonl', rows[:3])}", "--dry-run", "--json").ok()
    data = ran.json["data"]
    assert data["left_out"] == {
        "duplicate": 1,
        "empty_prompt": 1,
        "unreadable_answer": 4,
        "overlong_prompt": 1,
        "in_the_test": 3,
    }
    assert (data["problems"], data["train"], data["overlap"], data["example"]["answer"]) == (10, 7, 0, "0")
    assert "row 13, 14, 15, 16" in ran.err and "row 17" in ran.err and not Path("runs").exists()
    shown = grpo("train", *arguments, "--dry-run").ok().out
    assert all(part in shown for part in ("<|im_start|>user\nQ0", "prompt: question", "32 prompts x 8", "Memory"))


def test_splits_are_seeded_and_keep_a_prompt_on_one_side():
    problems = [Problem(f"Q{n // 2}", str(n), {}, "f", n) for n in range(100)]
    train, held = hold_out(problems, 0.2, 0)
    assert len(held) == 20 and not {p.prompt for p in train} & {p.prompt for p in held}
    assert hold_out(problems[::-1], 0.2, 0)[1] == held[::-1] != hold_out(problems, 0.2, 1)[1]
    assert subset(problems, 10, 0) == subset(problems, 10, 0) != subset(problems, 10, 1)


def render(prompt, words=None, **changes):
    prompter, problem = (
        Chat(words or tokenizer(), replace(DATA, **changes)),
        Problem(prompt, "1", {}, "f", 1),
    )
    return prompter.text(problem), prompter.ids(problem)


def test_prompts_have_exactly_one_bos():
    chat, bare = tokenizer(bos=True), tokenizer(bos=True, template=False)
    for _, ids in render("Q", chat), render(CHAT, chat), render("Q", chat, chat_template=False), render("Q", bare):
        assert ids[0] == BOS and ids.count(BOS) == 1


def test_rendering():
    full = "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nQ\n\n{I}<|im_end|>\n<|im_start|>assistant\n"
    assert render("Q", system_prompt="S", instruction="{I}")[0] == render(full)[0] == full
    assert render([*CHAT, {"role": "assistant", "content": "So"}])[0].endswith("assistant\nSo")
    assert render("Once upon ", chat_template=False)[0] == "Once upon "
    assert render("Q", tokenizer(template=False))[0] == "User: Q\n\nAssistant:"


CELLS = st.sampled_from(["", "a", "1:a", "ab", None])
TURNS = st.lists(st.fixed_dictionaries({"role": st.just("user"), "content": CELLS.map(str)}), max_size=2)


@given(st.lists(st.tuples(TURNS, CELLS, st.integers(0, 1)), min_size=1, max_size=12), st.sampled_from(["drop", "keep"]))
def test_repeats_in_a_table_are_left_out_as_in_any_other_file(shapes, duplicates):
    rows = [
        {"prompt": turns, "reward_model": {"ground_truth": answer}, "extra_info": {"index": index}}
        for turns, answer, index in [(CHAT, "1", 0), *shapes] * (220 // len(shapes))
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "rows.parquet")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("grpo_cli.data.arrow._BATCH_ROWS", 7)
        table, lines = (load(file, duplicates=duplicates) for file in ("rows.parquet", write_jsonl("rows.jsonl", rows)))
    assert [(p.row, p.columns) for p in table.problems] == [(p.row, p.columns) for p in lines.problems]
    assert (table.left_out, table._examples) == (lines.left_out, lines._examples)


def test_a_table_that_repeats_itself_is_parsed_about_once(monkeypatch):
    rows = [
        {"prompt": [{"role": "user", "content": f"Q{n % 500}"}], "reward_model": {"ground_truth": "1"}, "id": str(n)}
        for n in range(20_000)
    ]
    datasets.Dataset.from_list(rows).save_to_disk("saved")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "rows.parquet")
    parse = RowReader.problem
    for source in "saved", "rows.parquet":
        parsed = []
        monkeypatch.setattr(RowReader, "problem", lambda *given, seen=parsed: seen.append(1) or parse(*given))
        loaded = load(source)
        assert (len(loaded.problems), loaded.left_out["duplicate"]) == (500, 19_500) and len(parsed) < 2000


@pytest.mark.parametrize(("package", "source"), [("datasets", "openai/gsm8k"), ("pyarrow", "rows.parquet")])
def test_a_missing_package_is_named(package, source, train, monkeypatch):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), "rows.parquet")
    monkeypatch.setitem(sys.modules, package, None)
    train(f"data.train={source}").refused(f"the package {package}", "pip install")
