from dataclasses import dataclass
from pathlib import Path

import pytest

from grpo_cli.config.compose import compose
from grpo_cli.config.keys import flatten
from grpo_cli.importing.recipe import import_recipe
from grpo_cli.redaction import learn_environment


@dataclass
class Import:
    result: dict

    @property
    def settings(self):
        return flatten(self.result["config"])

    def has(self, expected):
        assert {key: self.settings.get(key, "absent") for key in expected} == expected
        return self

    def says(self, heading, *phrases):
        for phrase in phrases:
            assert phrase in "\n".join(self.result[heading])
        return self

    def composed(self, *arguments):
        Path("ours.yaml").write_text(self.result["yaml"])
        return compose(arguments, [Path("ours.yaml")])


@pytest.fixture
def imported():
    def run(text, name="run.sh"):
        Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
        learn_environment()  # as a command does, which forgets the last file's secrets
        return Import(import_recipe(Path(name)))

    yield run
    learn_environment()


@pytest.fixture
def verl(imported):
    """Imports a GRPO command with further overrides, in which A. stands for actor_rollout_ref."""

    def run(overrides="", before=""):
        basics = "algorithm.adv_estimator=grpo A.rollout.n=4 A.model.path=org/base data.train_files=sums.parquet"
        command = f"python3 -m verl.trainer.main_ppo {basics} {overrides}".replace("A.", "actor_rollout_ref.")
        return imported(f"{before}\n{command}\n")

    return run


@pytest.fixture
def trl(imported):
    basics = "--model_name_or_path org/base --dataset_name org/sums --reward_funcs accuracy_reward"
    return lambda flags="", program="trl grpo": imported(f"{program} {basics} {flags}\n")
