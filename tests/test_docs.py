"""The manual is true: its `sh` blocks run, on a tiny model. Blocks that need a GPU or Docker are marked `text`."""

import math
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from statistics import fmean

import all_algorithms
import migrating_table
import pytest
import settings_reference
import worked_example

import grpo_cli
from grpo_cli.config.compose import compose
from grpo_cli.config.keys import SETTINGS, is_under
from grpo_cli.config.presets import GROUPS, presets
from support.judge import serving_judge
from support.processes import TESTS
from support.tiny import read_jsonl

ROOT = TESTS.parent
EXAMPLES = ROOT / "examples/README.md"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", EXAMPLES, *sorted(ROOT.glob("docs/*.md"))]


def name_of(page):
    return str(page.relative_to(ROOT))


def blocks(page, languages):
    return re.findall(rf"^```(?:{languages})\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def write_documented_files(model):
    """Gives the options with which any command runs on the tiny model, from any folder."""
    for page in PAGES:
        for block in blocks(page, "python|yaml"):
            path = Path(block.splitlines()[0].removeprefix("# "))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(block)
        for block in blocks(page, "csv"):
            Path("problems.csv").write_text(block)
    shutil.copytree(ROOT / "examples", "examples", ignore=shutil.ignore_patterns("runs", "exported"))
    Path("scripts").symlink_to(ROOT / "scripts")
    Path("tiny/model").mkdir(parents=True)
    Path("tiny/model/smollm2-135m.yaml").write_text(f"name: {model}\nlora: {{rank: 2}}")
    sizes = "rollout: {prompts: 2, group_size: 2, max_new_tokens: 3}\neval: {limit: 2}\n"
    sizes += "train: {steps: 2, needs_update: false}\n"
    Path("sizes.yaml").write_text(sizes + "logger: {report: false}")
    return "--config-dir", Path("tiny").absolute(), "--config", Path("sizes.yaml").absolute()


def run_block(block, grpo, on_the_tiny_model):
    shorter = re.sub(r"(step-|steps=)(12|24|36)\b", lambda found: f"{found[1]}{int(found[2]) // 12 + 1}", block)
    for line in shorter.splitlines():
        program, command, *arguments = shlex.split(line, comments=True)
        if program == "cd":
            os.chdir(command)
        elif program == "python":
            subprocess.run([sys.executable, command, *arguments], check=True)
        else:
            assert program == "grpo"
            arguments += on_the_tiny_model if command in ("train", "rollout", "eval", "fetch") else ()
            is_whole_sweep = "-m" in arguments and "--index" not in arguments
            # A sweep's jobs run in this process, to save their start-ups.
            for job in [("--index", index) for index in range(3)] if is_whole_sweep else [()]:
                grpo(command, *arguments, *job).ok()


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "sh") and page != EXAMPLES], ids=name_of)
def test_documented_commands_run(page, grpo, models):
    run_block("".join(blocks(page, "sh")), grpo, write_documented_files(models["qwen2"]))


@pytest.mark.parametrize("example", sorted(file.parent.name for file in ROOT.glob("examples/*/experiment.yaml")))
def test_an_example_trains_and_grades_every_response(example, grpo, models, monkeypatch):
    [block] = [block for block in blocks(EXAMPLES, "sh") if block.startswith(f"cd examples/{example}\n")]
    with serving_judge(lambda response: (200, f"Score: {len(response) % 10}")) as judge:
        monkeypatch.setenv("JUDGE_URL", judge.url)
        monkeypatch.setenv("JUDGE_MODEL", "judge")
        run_block(block, grpo, write_documented_files(models["qwen2"]))
    rows = [row for file in Path("runs").glob("*/samples/*.jsonl") for row in read_jsonl(file)]
    assert len(rows) == 8
    assert None not in [row["reward"] for row in rows]
    assert bool(judge.requests) == (example == "judge")


@pytest.mark.parametrize(
    ("completion", "rewards"),
    [
        (" 1999-05-04\n", [1, 1]),
        ("1999-04-05", [0, 1]),
        ("It is 1999-05-04.", [1, 0]),
        ("1999-05-04 1999-04-05", [0, 0]),
    ],
)
def test_the_examples_own_rewards_pay_for_one_right_date(completion, rewards):
    functions = runpy.run_path(str(ROOT / "examples/own-task/rewards.py"))
    given = [functions[name]([completion], answer=["1999-05-04"]) for name in ("right_date", "nothing_else")]
    assert given == [[reward] for reward in rewards]


def test_the_tool_examples_answers_are_what_its_tool_gives(play):
    tools = f"tools={ROOT / 'examples/tool/shop.py'}:stock"
    subprocess.run([sys.executable, ROOT / "examples/tool/make_data.py"], check=True)
    first = read_jsonl("questions.jsonl")[0]
    assert "A10" in first["prompt"][-1]["content"]
    [row] = play([['<tool_call>{"name": "stock", "arguments": {"code": "A10"}}</tool_call>', "42"]], tools)
    assert row["messages"][1]["content"] == str(first["answer"])


def test_the_documented_script_runs(models, monkeypatch, capsys):
    _, folder, _, sizes = write_documented_files(models["qwen2"])
    monkeypatch.setattr(grpo_cli, "train", partial(grpo_cli.train, config=sizes, config_dir=folder))
    runpy.run_path("experiment.py", run_name="__main__")
    assert [0 <= float(line) <= 1 for line in capsys.readouterr().out.splitlines()] == [True] * 3


def test_no_documented_trick_earns_the_built_in_reward(grpo):
    [script] = blocks(ROOT / "docs/troubleshooting.md", "python")
    exec(script, {})
    result = grpo("eval", "--completions", "tricks.jsonl", "--json").ok().json
    assert (result["accuracy"], sum(result["verdicts"].values())) == (0, 5)


def test_the_defaults_beside_the_worked_example_are_the_products():
    page, config = (ROOT / "docs/grpo.md").read_text(), compose()
    defaults = {"rollout.prompts": config.rollout.prompts, "rollout.group_size": config.rollout.group_size}
    defaults |= {"train.updates": config.updates, "train.steps": config.train.steps}
    for key, value in (defaults | {"algo.clip.high": config.algo.clip.high}).items():
        assert f"`{key}` | {value} " in page


def test_the_worked_example_has_the_products_numbers_and_they_are_those_worked_by_hand():
    page = (ROOT / "docs/grpo.md").read_text()
    assert [table.__name__ for table in worked_example.TABLES if table() not in page] == []
    better, worse = 0.25 / math.sqrt(0.1875), -0.75 / math.sqrt(0.1875)
    means = [
        fmean(min(new / old * a, min(max(new / old, 0.8), 1.2) * a) for old, new in zip(olds, news, strict=True))
        for a, olds, news in zip([better] * 3 + [worse], worked_example.OLD, worked_example.NEW, strict=True)
    ]
    assert worked_example.objective() == pytest.approx(fmean(means), rel=1e-5)
    assert fmean(means) == pytest.approx(0.030512381)
    assert "| Lyon | 0.75 | -0.70 | -0.75 | -0.75 |" in page  # 0.05 - 0.75, and then -0.05 at 0.95 or at 1


def anchor_of(heading):
    """As GitHub makes it."""
    return re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    return set(map(anchor_of, re.findall(r"^#+ (.+)", prose, re.MULTILINE)))


def links(page):
    return re.findall(r"\]\(([^)]+)\)", page.read_text())


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for link in links(page):
        if link.startswith("https://"):  # which the tests never reach, so only its form is checked
            assert re.fullmatch(r"https://(arxiv\.org/abs/\d{4}\.\d{5}|github\.com/[\w-]+/[\w-]+)", link)
            continue
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_every_page_is_linked_from_the_readme_and_every_page_that_the_source_names_exists():
    assert set(PAGES[1:]) <= {ROOT / link.partition("#")[0] for link in links(ROOT / "README.md")}
    source = "".join(file.read_text() for file in ROOT.glob("src/**/*.py"))
    named = re.findall(r"docs/([\w-]+)\.md", source) + re.findall(r"manual\(.([\w-]+).\)", source)
    assert len(named) > 8 and {ROOT / f"docs/{name}.md" for name in named} <= set(PAGES)


def test_every_file_that_the_architecture_names_exists():
    named = re.findall(r"`([\w/-]+(?:\.py|/))`", (ROOT / "docs/architecture.md").read_text())
    assert [name for name in named if not ((ROOT / name).exists() or (ROOT / "src/grpo_cli" / name).exists())] == []


@pytest.mark.parametrize("algo", presets("algo"))
def test_an_algorithm_has_a_section_with_its_presets_paper_and_every_seed_in_the_evidence(algo):
    page = (ROOT / "docs/algorithms.md").read_text()
    assert f"[`{algo}`](#" in page, "The table in docs/algorithms.md needs a row that links to its section."
    [anchor] = re.findall(rf"\[`{algo}`\]\(#([\w-]+)\)", page)
    [section] = [each for each in re.split(r"\n##+ ", page) if anchor_of(each.partition("\n")[0]) == anchor]
    [paper] = re.findall(r"(?<=arXiv:)[\d.]+\d|645, 633", presets("algo")[algo].read_text())
    assert paper in section
    assert re.search(rf"^grpo train .*algo={algo}\b", section, re.MULTILINE)
    assert "**Departure" in section
    reported = re.findall(rf"^\| `{algo}` \| (\d) \|", (ROOT / "docs/evidence.md").read_text(), re.MULTILINE)
    assert reported == [str(run.seed) for run in all_algorithms.preset_runs(Path())[algo]]


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_documented_keys_exist(page):
    text = page.read_text()
    if page.name not in ("migrating.md", "CHANGELOG.md"):  # which have verl's keys, and those that are gone
        for key in re.findall(
            r"[` '](?:((?:algo|model|data|reward|sampler|sandbox|rollout|train|eval|logger)\.[a-z_.]+))[`=]", text
        ):
            assert any(is_under(setting, key) for setting in SETTINGS) or key.startswith(
                (
                    "reward.args.",
                    "data.chat_template_kwargs.",
                    "data.unread",
                    "algo.objective.",
                    "algo.advantage.",
                    "rollout.selector.",
                    "data.fingerprint",
                )
            ), key


def test_the_settings_page_is_current_and_every_preset_is_documented():
    assert (ROOT / "docs/settings.md").read_text() == settings_reference.page()
    assert migrating_table.table() in (ROOT / "docs/migrating.md").read_text()
    manual = "".join(page.read_text() for page in PAGES)
    assert [name for group in GROUPS for name in presets(group) if not re.search(f"[`=]{name}`", manual)] == []
