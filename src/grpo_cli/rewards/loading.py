"""Makes each task's scorer from its reward settings, and refuses settings that do not fit together."""

from dataclasses import dataclass, field

from grpo_cli.errors import UsageError
from grpo_cli.graders.base import Bounds, BuiltIn
from grpo_cli.graders.builtin import BUILT_IN
from grpo_cli.graders.reward_model import RewardModel, load_classifier
from grpo_cli.messages import nearest
from grpo_cli.rewards.combination import Combination
from grpo_cli.rewards.correctness import Correctness
from grpo_cli.rewards.scorer import Limits, Scorer
from grpo_cli.rewards.settings import ENV, RewardSettings, labels_of
from grpo_cli.rewards.workers import RewardWorkers, UsersReward
from grpo_cli.settings import build_part
from grpo_cli.system import in_memory
from grpo_cli.system.sandbox.running import Sandbox


def weights_by_label(settings: RewardSettings, has_turns: bool) -> dict[str, float]:
    """The weight of each reward, and last that of the environment's own in a task that `has_turns`."""
    own = dict(zip(labels_of(settings.fn), settings.weights or [1.0] * len(settings.fn), strict=True))
    if has_turns and ENV in own:
        raise UsageError(f"A reward cannot be called {ENV}, which is the label of the environment's own. Rename it.")
    return own | {ENV: 1.0} if has_turns else own


@dataclass
class ScorerBuilder:
    """Builds the scorers of a run's tasks, which share the process of a reward model."""

    sandbox: Sandbox
    last_step: int
    trust_remote_code: bool
    workers: list[RewardWorkers] = field(default_factory=list)  # all so far, none of them started
    _models: dict[RewardModel, RewardWorkers] = field(default_factory=dict)

    def build(self, settings: RewardSettings, has_turns: bool, correctness: Correctness, max_new_tokens: int) -> Scorer:
        _check_rewards(settings)
        bounds = Bounds(settings.timeout, self.sandbox)
        rewards: list[BuiltIn | UsersReward] = [
            build_part(BUILT_IN[name], settings)
            if name in BUILT_IN
            else UsersReward(
                name,
                settings.args.get(label, {}),
                settings.completions,
                in_memory.function_named(name) if in_memory.is_name(name) else None,
            )
            for name, label in zip(settings.fn, labels_of(settings.fn), strict=True)
        ]
        self.workers.append(workers := RewardWorkers(rewards, settings.workers, bounds))
        apart = {
            place: self._workers_of(each, bounds) for place, each in enumerate(rewards) if isinstance(each, RewardModel)
        }
        combination = Combination(
            weights_by_label(settings, has_turns), _needing_stop(settings, correctness), correctness
        )
        limits = Limits(settings.timeout, settings.concurrency, max_new_tokens, self.last_step)
        return Scorer(workers, combination, limits, apart)

    def _workers_of(self, reward: RewardModel, bounds: Bounds) -> RewardWorkers:
        if not reward.model:
            raise UsageError("reward=model needs reward.model: the hub id or the folder of a reward model.")
        if reward not in self._models:
            arguments = {"name": reward.model, "trust_remote_code": self.trust_remote_code}
            factory = UsersReward(f"{load_classifier.__module__}:{load_classifier.__name__}", arguments, "chat")
            self._models[reward] = RewardWorkers([factory], 1, bounds)
            self.workers.append(self._models[reward])
        return self._models[reward]


def _needing_stop(settings: RewardSettings, correctness: Correctness) -> set[str]:
    named = zip(labels_of(settings.fn), settings.fn, strict=True)
    usual = {label for label, name in named if name in BUILT_IN and BUILT_IN[name].needs_stop}
    if settings.require_stop is None:
        return usual
    deciding = correctness.order if correctness.is_chosen else correctness.checkers
    return usual.union(deciding or correctness.checkers or correctness.users) if settings.require_stop else set()


def _check_rewards(settings: RewardSettings) -> None:
    for name, label in zip(settings.fn, labels_of(settings.fn), strict=True):
        if name not in BUILT_IN and not set(name) & set(":."):
            raise UsageError(f"{name} is no built-in reward. {nearest(name, BUILT_IN)} Name your own as file.py:name.")
        if "/" in name and ":" not in name and not name.endswith(".py"):
            raise UsageError(f"{name} names no function. If it is a reward model, set reward=model reward.model={name}")
        if name in BUILT_IN and label in settings.args:
            raise UsageError(f"reward.args.{label} has no effect: a built-in reward's settings are keys under reward.")
    if settings.weights and len(settings.weights) != len(settings.fn):
        raise UsageError(f"reward.weights needs one weight for each of the {len(settings.fn)} rewards in reward.fn.")
    if ("regex" in settings.fn) != (vars(settings)["pattern"] is not None):
        raise UsageError("The regex reward and reward.pattern go together: reward=regex 'reward.pattern=^\\d+$'.")
    check_reward_arguments(settings, set(labels_of(settings.fn)))


def check_reward_arguments(settings: RewardSettings, labels: set[str]) -> None:
    for label in settings.args:
        if label not in labels:
            raise UsageError(f"reward.args.{label} names no reward in reward.fn. {nearest(label, labels)}")
