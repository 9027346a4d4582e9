"""A setting, an objective and a reward are each declared once."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import grpo_cli
from grpo_cli.config.compose import compose
from grpo_cli.config.keys import flatten, nest
from grpo_cli.config.presets import CONF
from grpo_cli.settings import Section, with_settings_of

NEW_OBJECTIVE = '''

class Truncated(Objective):
    name = "truncated"
    ceiling: Annotated[float, Gt(0)] = 2.0
    """The largest ratio."""
'''
NEW_REWARD = '''
class Contains(BuiltIn):
    name = "contains"
    needle: Annotated[str, FREE_TEXT] = "x"
    """The text to find."""

    def grade(self, response):
        return Verdict(float(self.needle in response.text))


_KINDS = Contains,'''
USING_THEM = """
from grpo_cli.cli.app import run
from grpo_cli.config.compose import compose
from grpo_cli.config.keys import SETTINGS
from grpo_cli.commands.build import build_objective

assert build_objective(compose(["algo.objective=truncated", "algo.ceiling=3"]).algo).ceiling == 3
GATE = "reward.correct=contains", "--min-accuracy=1"
assert SETTINGS["algo.ceiling"].help == "The largest ratio."
assert run(["train", "algo.ceiling=3"]) == 2
assert not run(["eval", "--completions=rows.jsonl", "reward.fn=contains", "reward.needle=a,${b", *GATE])
"""


def test_a_new_objective_or_reward_with_its_settings_is_one_class():
    source = Path(shutil.copytree(Path(grpo_cli.__file__).parent, "site/grpo_cli"))
    shutil.copytree(CONF, source / "conf", dirs_exist_ok=True)
    objectives, rewards = source / "algorithms/objectives.py", source / "graders/builtin.py"
    objectives.write_text(objectives.read_text() + NEW_OBJECTIVE)
    rewards.write_text(rewards.read_text().replace("\n_KINDS =", NEW_REWARD))
    Path("rows.jsonl").write_text('{"completion": "so a,${b"}')
    done = subprocess.run(
        [sys.executable, "-c", USING_THEM], env={"PYTHONPATH": "site"}, capture_output=True, text=True
    )
    assert done.returncode == 0 and "acts with algo.objective=truncated" in done.stderr, done.stderr


def forget(key):
    """Makes the run look as if it was stored before this setting existed."""
    file = Path("run/config.yaml")
    file.write_text(
        yaml.safe_dump(nest({k: v for k, v in flatten(yaml.safe_load(file.read_text())).items() if k != key}))
    )


def test_a_change_to_a_key_that_a_stored_run_lacks_is_noticed(train):
    train("run.dir=run", "train.steps=1").ok()
    forget("train.weight_decay")
    train("run.dir=run", "train.weight_decay=0.1").refused("train.weight_decay: 0.0 -> 0.1")
    train("run.dir=run").ok()


def test_a_run_with_its_own_parts_resumes(train):
    Path("own.py").write_text(
        "def gain(tokens, a=1): return a * tokens.ratio * tokens.advantages\ndef same(r): return r"
    )
    own = "algo.objective._target_=own.py:gain", "algo.advantage._target_=own.py:same", "run.dir=run"
    train(*own, "train.steps=1").ok()
    train(*own, "algo.objective.a=2").refused("algo.objective.a: (not set) -> 2")
    train(*own).ok()


@settings(max_examples=60)
@given(
    st.lists(st.sampled_from(["\\", "$", "{", "}", "${", "${seed}", "???", "a", " ", "'", '"', "\n"]), max_size=7).map(
        "".join
    )
)
def test_text_survives_merging(text):
    written = {"data": {"instruction": text}, "rollout": {"stop": ["x" + text]}}
    Path("a.yaml").write_text(yaml.safe_dump(written))
    config = compose(["data.system_prompt=x" + text], [Path("a.yaml")])
    assert (config.data.system_prompt, config.rollout.stop) == ("x" + text, ["x" + text])
    assert config.data.instruction == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_is_read_in_the_encoding_that_it_was_saved_in(encoding):
    Path("a.yaml").write_bytes("data:\r\n  instruction: Größe 请\r\n".encode(encoding))
    assert compose(files=[Path("a.yaml")]).data.instruction == "Größe 请"


def test_whether_a_setting_acts_follows_from_typed_values():
    assert compose(["algo.mismatch.reuse_logprobs=n", "algo.mismatch.cap=3"]).algo.mismatch.cap == 3


def test_a_part_cannot_take_over_a_setting_or_leave_it_without_a_default():
    class Base(Section):
        entropy: float = 0.0

    class First(Section):
        shift: float = 0.2

    class Heir(First):
        pass

    class Rival(Section):
        shift: float = 5.0

    class Usurper(Section):
        entropy: float = 0.5

    class Bare(Section):
        needle: str

    assert with_settings_of({"first": First, "heir": Heir}, "part")(Base)().shift == 0.2
    for part, message in (Rival, "elsewhere"), (Usurper, "elsewhere"), (Bare, "needs a default"):
        with pytest.raises(TypeError, match=message):
            with_settings_of({"first": First, "other": part}, "part")(Base)
