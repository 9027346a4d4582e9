"""The manual is true: its `sh` blocks run, on a tiny model. Blocks that need a GPU or Docker are marked `text`."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
import settings_reference

from grpo_cli.config.keys import SETTINGS
from grpo_cli.config.presets import GROUPS, presets
from support.processes import TESTS

PAGES = [TESTS.parent / "README.md", *sorted((TESTS.parent / "docs").glob("*.md"))]


def blocks(page, languages):
    return re.findall(rf"^```(?:{languages})\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def write_documented_files(model):
    for page in PAGES:
        for block in blocks(page, "python|yaml"):
            path = Path(block.splitlines()[0].removeprefix("# "))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(block)
        for block in blocks(page, "csv"):
            Path("problems.csv").write_text(block)
    Path("tiny/model").mkdir(parents=True)
    Path("tiny/model/smollm2-135m.yaml").write_text(f"name: {model}\nlora: {{rank: 2}}")
    sizes = "rollout: {prompts: 2, group_size: 2, max_new_tokens: 3}\ntrain: {steps: 2}\neval: {limit: 2}\n"
    Path("sizes.yaml").write_text(sizes + "logger: {report: false}")


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "sh")], ids=lambda page: page.name)
def test_documented_commands_run(page, grpo, models):
    write_documented_files(models["qwen2"])
    for line in "".join(blocks(page, "sh")).splitlines():
        program, command, *arguments = shlex.split(line.replace("step-12", "step-2").replace("steps=12", "steps=2"))
        if program == "python":
            runpy.run_path(command)
            continue
        assert program == "grpo"
        if command in ("train", "rollout", "eval", "fetch"):
            arguments += ["--config-dir", "tiny", "--config", "sizes.yaml"]
        if "-m" in arguments and "--index" not in arguments:  # in this process, to save the start-ups
            for index in range(3):
                grpo(command, *arguments, "--index", index).ok()
        else:
            grpo(command, *arguments).ok()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_keys_exist(page):
    text = page.read_text()
    for target in re.findall(r"\]\((?!https://)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    if page.name != "migrating.md":  # which has verl's keys too
        for key in re.findall(
            r"[` '](?:((?:algo|model|data|reward|sampler|sandbox|rollout|train|eval|logger)\.[a-z_.]+))[`=]", text
        ):
            assert key in SETTINGS or key.startswith(
                (
                    "reward.args.",
                    "data.chat_template_kwargs.",
                    "data.unread",
                    "algo.objective.",
                    "algo.advantage.",
                    "data.fingerprint",
                )
            ), key


def test_the_settings_page_is_current_and_every_preset_is_documented():
    assert (TESTS.parent / "docs/settings.md").read_text() == settings_reference.page()
    manual = "".join(page.read_text() for page in PAGES)
    assert [name for group in GROUPS for name in presets(group) if not re.search(f"[`=]{name}`", manual)] == []
