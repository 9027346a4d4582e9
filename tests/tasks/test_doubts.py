"""Data that could be read in two ways is refused until a setting decides, and limits hold before memory is taken."""

import datetime
import gzip
import tracemalloc
from pathlib import Path

import openpyxl
import pytest

from grpo_cli.config.compose import compose
from grpo_cli.data.sources import read_rows
from grpo_cli.errors import UsageError
from support.tiny import read_jsonl, two_tasks, write_jsonl


@pytest.fixture
def planned(train):
    return lambda file, *options: train(f"data.train={file}", *options, "--dry-run", "--json")


@pytest.mark.parametrize("answer", [2, "2"])
def test_a_number_that_may_be_an_option_or_its_place_needs_a_setting(answer, planned):
    file = write_jsonl("rows.jsonl", [{"question": "1+1?", "choices": ["4", "3", "1", "2"], "answer": answer}])
    planned(file, "reward=choice").refused("data.option_answers")
    for meaning, key in ("text", "2"), ("from_0", "C"), ("from_1", "B"):
        assert (
            planned(file, "reward=choice", f"data.option_answers={meaning}").ok().json["data"]["example"]["answer"]
            == key
        )


def test_places_that_may_count_from_0_or_1_need_it_too_except_under_mmlus_names(planned):
    planned(write_jsonl("a.jsonl", [{"question": "?", "options": [*"xyz"], "answer": 1}]), "reward=choice").refused(
        "from_1"
    )
    mmlu = write_jsonl("b.jsonl", [{"question": "?", "choices": [*"xyz"], "answer": 1}])
    assert planned(mmlu, "reward=choice").ok().json["data"]["example"]["answer"] == "B"


def workbook(rows, **cells):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for place, value in cells.items():
        book.active[place] = value
    book.save("book.xlsx")
    return "book.xlsx"


def test_a_date_in_a_column_that_is_read_needs_a_setting(planned):
    day = datetime.datetime(2026, 1, 2)
    planned(workbook([["question", "answer", "added"], ["Half?", "1/2", day]])).ok()
    planned(workbook([["question", "answer"], ["Half?", day]])).refused("Row 2 holds a date", "data.dates=true")
    assert planned("book.xlsx", "data.dates=true").ok().json["data"]["example"]["answer"] == "2026-01-02"


def test_a_doubtful_comma_among_semicolons_needs_a_setting(planned):
    Path("rows.csv").write_text("question;answer\nHalf of 7?;3,5\n")
    planned("rows.csv").refused("data.decimal_comma=true")
    assert planned("rows.csv", "data.decimal_comma=true").ok().json["data"]["example"]["answer"] == "3.5"


@pytest.mark.parametrize(
    ("row", "options", "name"),
    [
        ({"question": "How many?", "image_path": "a.png"}, [], "image_path"),
        ({"question": "Who?", "video_url": "https://example.org/1"}, [], "video_url"),
        (
            {"question": "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"},
            ["data.instruction=Be brief."],
            "data.instruction",
        ),
        (
            {"prompt": [{"role": "system", "content": "Go."}]},
            ["data.instruction=Be brief.", "reward.completions=text"],
            "data.instruction",
        ),
        ({"question": "Weather?", "tools": [{"name": "weather"}]}, [], "tools"),
    ],
)
def test_what_the_model_would_not_be_shown_is_refused(row, options, name, planned):
    file = write_jsonl("rows.jsonl", [row])
    planned(file, *options).refused(f"data.ignore={name}")
    planned(file, *options, f"data.ignore={name}").ok()


def test_a_run_is_not_evaluated_blind_on_pictures(train, grpo):
    train("run.dir=run").ok()
    for column in "image", "image_path":
        grpo("eval", "run", f"data.eval={write_jsonl('rows.jsonl', [{'question': '?', column: 'a.png'}])}").refused(
            column
        )


def test_every_column_that_a_reward_reads_is_in_the_fingerprint(train):
    Path("own.py").write_text(
        "def reward(completions, **row):\n    return [float(row['tests'][0] in each) for each in completions]"
    )
    options = "data.train=rows.jsonl", "reward=own.py:reward", "run.dir=run"
    for steps, tests, note, is_same in (1, "1", "a", True), (2, "1", "b", True), (3, "2", "b", False):
        write_jsonl("rows.jsonl", [{"question": f"Q{n}", "tests": tests, "note": note} for n in range(4)])
        ran = train(*options, f"train.steps={steps}")
        ran.ok() if is_same else ran.refused("its problems differ")


def test_a_task_keeps_its_presets_length_limit_unless_one_is_given():
    mix = ["tasks.hard.data=math", "tasks.easy.data=arithmetic"]
    assert [compose(mix).length_limit(name) for name in ("hard", "easy")] == [2048, 512]
    assert compose([*mix, "rollout.max_new_tokens=99"]).length_limit("hard") == 99


def test_each_task_is_sampled_and_evaluated_to_its_own_limit(train, tiny):
    train(*two_tasks(tiny), "tasks.twos.max_new_tokens=2", "eval.every=2", "eval.samples=8", "run.dir=run").ok()
    for file in "run/samples/step-1.jsonl", "run/eval/step-0.jsonl":
        cut = {(row["task"], len(row["completion_ids"])) for row in read_jsonl(file) if row["finish"] == "length"}
        assert cut == {("ones", 6), ("twos", 2)}


def test_a_window_is_refused_by_the_limit_that_its_task_has(grpo):
    options = "algo=t_ppo", "tasks.sums.data=arithmetic", "tasks.sums.max_new_tokens=8", "algo.window=8"
    grpo("train", *options).refused("Set algo.window below 8.")


def test_data_beside_tasks_is_refused(train):
    train("tasks.sums.data=arithmetic", "--dry-run").refused("data.train=", "would not be read beside tasks")


def nested(form):
    """Nine levels, each of which uses the one below ten times."""
    levels = (f"      a{n}: &a{n} {form(n - 1)}" for n in range(1, 10))
    return "\n".join(["reward:", "  args:", "    own:", "      a0: &a0 [x]", *levels])


@pytest.mark.parametrize(
    "text",
    [
        nested(lambda below: f"[{', '.join([f'*a{below}'] * 10)}]"),
        nested(lambda below: f"{{<<: [{', '.join([f'*a{below}'] * 10)}]}}"),
        nested(lambda below: f"${{reward.args.own.a{below}}}" * 10),
        nested(lambda below: f"${{.a{below}}}" * 10),
        "train: &loop {steps: *loop}",
    ],
    ids=["aliases", "merges", "interpolations", "relative", "loop"],
)
def test_a_config_that_multiplies_itself_is_refused_with_the_limit(text, grpo):
    Path("bomb.yaml").write_text(text)
    grpo("train", "--config", "bomb.yaml").refused("limit")


def peak_of_refusal(source, match):
    tracemalloc.start()
    try:
        with pytest.raises(UsageError, match=match):
            list(read_rows(source, "train"))
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "start"), [("a.jsonl", '{"question": "'), ("a.json", '[{"question": "'), ("a.csv", "question\n")]
)
def test_a_huge_row_is_refused_before_it_is_unpacked(name, start):
    with gzip.open(f"{name}.gz", "wb", compresslevel=1) as file:
        file.writelines([start.encode(), *[b"x" * 2**20] * 150])
    assert peak_of_refusal(f"{name}.gz", "the limit for a row") < 60 * 2**20


def test_a_stray_cell_far_to_the_right_takes_no_memory():
    assert (
        peak_of_refusal(workbook([["question", "answer"]] * 500, XFD400="x"), "row 400 has a cell beyond") < 5 * 2**20
    )
