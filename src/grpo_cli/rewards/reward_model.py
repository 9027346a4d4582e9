"""The `model` reward's settings. The model is in `evaluation/reward_model.py`, and runs in a process of its own."""

from typing import Annotated

from grpo_cli.errors import UsageError
from grpo_cli.rewards.base import BuiltIn
from grpo_cli.rewards.calls import Traits, UsersReward
from grpo_cli.settings import PATH_OR_HUB_ID


class RewardModel(BuiltIn):
    """The output of a sequence classifier with one label, for the prompt and the response as a chat."""

    name = "model"
    is_a_grade = True
    model: Annotated[str | None, PATH_OR_HUB_ID] = None
    """The reward model of `reward=model`: a hub id or a folder."""

    @property
    def traits(self) -> Traits:
        return Traits(needs_answer=False, may_compare=True)  # it is called for a whole group, with that group's time

    def as_function(self, trust_remote_code: bool) -> UsersReward:
        if not self.model:
            raise UsageError("reward=model needs reward.model: the hub id or the folder of a reward model.")
        arguments = {"name": self.model, "trust_remote_code": trust_remote_code}
        return UsersReward("grpo_cli.evaluation.reward_model:Classifier", arguments, "chat")
