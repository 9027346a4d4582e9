"""No secret in the settings or the environment reaches a file or an output."""

import os
import sys
from pathlib import Path

import pytest
import yaml
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from support import processes
from support.agents import call, observations
from support.judge import serving_judge

OWN = """
import os

def keyed(completions, log_extra, **given):
    '''As careless with its arguments as a reward can be.'''
    shown = str({name: given.get(name) for name in ("api_key", "url", "headers", "login", "anthropic_key")})
    shown += repr(os.environ.get("SOME_TOKEN"))
    print(shown)
    log_extra("shown", [shown] * len(completions))
    assert not completions[0].startswith("."), shown
    return [float(text.startswith("1")) for text in completions]

def leak():
    return os.environ["SOME_TOKEN"]
"""
PLACES = [
    "reward.args.keyed.api_key=${oc.env:VALUE}",
    "reward.args.keyed.api_key=SECRET",
    "reward.args.keyed.login=${oc.env:SOME_TOKEN}",
    "reward.args.keyed.url=http://me:SECRET@127.0.0.1:9/v1",
    "reward.args.keyed.url=http://me:${oc.env:VALUE}@127.0.0.1:9/v1",
    "reward.args.keyed.url=http://127.0.0.1:9/v1?api_key=SECRET&v=1",
    'reward.args.keyed.headers={Authorization:"Bearer SECRET"}',
]


@pytest.fixture(autouse=True)
def own_code(in_own_folder):
    Path("own.py").write_text(OWN)


def assert_nowhere(secret, folder, *outputs):
    assert not any(secret in each.out + each.err for each in outputs)
    assert not [file for file in Path(folder).rglob("*") if file.is_file() and secret.encode() in file.read_bytes()]


@pytest.mark.parametrize("place", PLACES)
@settings(max_examples=2, phases=[Phase.generate])
@given(secret=st.from_regex(r"sk[A-Za-z0-9_-]{8,30}", fullmatch=True), ending=st.sampled_from(["", "\r"]))
def test_no_secret_appears_in_any_file_or_output_of_a_run(
    place, secret, ending, train, grpo, monkeypatch, tmp_path_factory
):
    monkeypatch.setenv("SOME_TOKEN" if "SOME_TOKEN" in place else "VALUE", secret + ending * ("://" not in place))
    folder = tmp_path_factory.mktemp("secrets")
    options = (
        "reward=own.py:keyed",
        place.replace("SECRET", secret),
        "reward.max_failure_rate=1",
        f"run.dir={folder}/run",
    )
    outputs = [train(*options, "--cfg", "job").ok(), train(*options, "--dry-run", "--json").ok()]
    outputs += [train(*options, "train.steps=1").ok(), train(*options, "--json").ok()]
    assert "Resuming from step 1" in outputs[-1].err and "***" in outputs[-1].err
    assert_nowhere(secret, folder, *outputs)


def test_wandb_the_report_and_an_export_have_none_and_need_none(tiny, grpo, monkeypatch, wandb_home):
    monkeypatch.setenv("VALUE", "sk-from-outside")
    options = "reward=own.py:keyed", PLACES[0], PLACES[3].replace("SECRET", "typed-word"), "reward.max_failure_rate=1"
    processes.run(
        [*processes.GRPO, "train", "--config", tiny, *options, "logger=wandb", "logger.report=true", "run.dir=out/run"]
    )
    stored = yaml.safe_load(Path("out/run/config.yaml").read_text())["reward"]["args"]["keyed"]
    assert stored == {"api_key": "${oc.env:VALUE}", "url": "http://***@127.0.0.1:9/v1"}
    grpo("eval", "out/run").refused("reward.args.keyed.url held a secret")
    grpo("eval", "out/run", options[2], "run.dir=out/eval").ok()
    monkeypatch.delenv("VALUE")
    grpo("export", "out/run", "--to", "out/export").ok()
    assert list(Path("out/run/wandb").rglob("*.wandb"))
    for secret in "sk-from-outside", "typed-word":
        assert_nowhere(secret, "out")


@pytest.mark.parametrize("key", ["sk-first-half\r", "sk-first-half\rsecond-half"])
def test_a_servers_password_and_key_stay_out_of_its_errors(key, train, dead_url, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", key)
    url = dead_url.replace("://", "://me:pass-word@")
    ran = train(
        "sampler=vllm_server", f"sampler.server.urls={url}", "sampler.server.retries=0", "run.dir=run", "--json"
    )
    assert ran.code
    for secret in "pass-word", "first-half", "second-half":
        assert_nowhere(secret, ".", ran)


@pytest.mark.parametrize("status", [200, 401])
def test_a_judge_that_echoes_its_key_does_not_spread_it(status, train, monkeypatch):
    monkeypatch.setenv("MINE", "sk-of-the-judge")
    with serving_judge(
        lambda said: (status, "x" * 490 + "sk-of-the-judge" * 40 + f"\nScore: {len(said) % 9}")
    ) as judge:
        ran = train(
            "reward=judge", *judge.options, "reward.judge_key_env=MINE", "train.steps=1", "run.dir=run", "--json"
        )
    assert ran.code == (0 if status == 200 else 2)
    assert_nowhere("sk-of", ".", ran)


def test_the_model_is_not_told_a_secret(play, monkeypatch):
    monkeypatch.setenv("SOME_TOKEN", "hf_abcdefgh")
    assert observations(play([[call("leak"), "42"]], "tools=own.py:leak")[0]) == ["***"]


def test_an_mcp_server_gets_only_the_variables_that_are_named(play, monkeypatch):
    Path("server.py").write_text(
        "import os\nfrom mcp.server import MCPServer\nserver = MCPServer('x')\n"
        "@server.tool()\ndef names() -> str:\n    return ' '.join(os.environ)\nserver.run()"
    )
    monkeypatch.setattr(os, "environ", os.environ | {"WANTED": "1", "HF_TOKEN": "hf_abcdefgh"})
    [row] = play([[call("names"), "42"]], f"tools=mcp:{sys.executable} server.py", "rollout.mcp_variables=WANTED")
    assert {"PATH", "WANTED"} <= set(names := observations(row)[0].split()) and "HF_TOKEN" not in names


def test_a_key_is_known_by_its_look_and_a_variable_by_any_usual_name(train, monkeypatch):
    typed, variables = "9f8e7d6c5b4a39281706", {"PGPASSWORD": "open-sesame", "OPENAI_API_KEY_2": "second-key"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    options = f"reward.args.keyed.anthropic_key={typed}", f"reward.args.keyed.login={'+'.join(variables.values())}"
    ran = train("reward=own.py:keyed", *options, "reward.max_failure_rate=1", "logger.report=true", "run.dir=run").ok()
    for secret in typed, *variables.values():
        assert_nowhere(secret, "run", ran)


def test_a_setting_that_looks_like_a_password_never_reaches_a_reward_with_a_mask(train, grpo, monkeypatch):
    monkeypatch.setenv("POSTGRES_PASSWORD", "postgres")
    options = "reward.args.keyed.url=postgresql://localhost/shop", "reward.args.keyed.login=http://postgres:5432"
    train("reward=own.py:keyed", *options, "reward.max_failure_rate=1", "train.steps=1", "run.dir=run").ok()
    assert "postgresql://localhost/shop" in Path("run/config.yaml").read_text()
    grpo("eval", "run").refused("reward.args.keyed.login held a secret")
