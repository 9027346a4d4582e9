"""The `model` reward. Its model runs in a process of its own, which alone imports `classifier.py` and so torch."""

from typing import Annotated, Any

from grpo_cli.graders.base import BuiltIn, Traits
from grpo_cli.settings import PATH_OR_HUB_ID


class RewardModel(BuiltIn):
    """The output of a sequence classifier with one label, for the prompt and the response as a chat."""

    name = "model"
    model: Annotated[str | None, PATH_OR_HUB_ID] = None
    """The reward model of `reward=model`: a hub id or a folder."""

    @property
    def traits(self) -> Traits:
        return Traits(needs_answer=False, may_compare=True)  # it is called for a whole group, with that group's time


def load_classifier(name: str, trust_remote_code: bool) -> Any:
    """The factory of the reward function."""
    from grpo_cli.graders.classifier import Classifier

    return Classifier(name, trust_remote_code)
