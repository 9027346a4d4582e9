"""The whole config. Only the commands read it, and hand each part the sections or the values that it needs."""

from collections.abc import Callable
from dataclasses import field
from typing import Annotated, Any

from grpo_cli.data.settings import DataSettings
from grpo_cli.engines.settings import SamplerSettings
from grpo_cli.environments.protocol import PYTHON_TOOL
from grpo_cli.errors import UsageError
from grpo_cli.evaluation.settings import EvalSettings
from grpo_cli.graders.builtin import BUILT_IN
from grpo_cli.graders.reward_model import RewardModel
from grpo_cli.model.settings import ModelSettings
from grpo_cli.records import TaskName
from grpo_cli.reporting.settings import LoggerSettings
from grpo_cli.rewards.settings import RewardSettings
from grpo_cli.rollout.settings import RolloutSettings
from grpo_cli.settings import (
    FUNCTION,
    HOUSEKEEPING,
    MAY_CHANGE,
    PATH,
    ReadWhen,
    Section,
    as_list,
    with_line_breaks,
)
from grpo_cli.system.plugin_settings import Plugin
from grpo_cli.system.sandbox.running import Sandbox
from grpo_cli.tasks.settings import TaskSettings, Tools
from grpo_cli.training.settings import AlgoSettings, TrainSettings

# In tokens: the template's words around one; its length as far as memory is planned for it; and all of an episode's.
_AROUND_AN_OBSERVATION, _USUAL_OBSERVATION, _MOST_OBSERVED = 64, 256, 32_768


def _runs_programs(value: Callable[[str], Any]) -> bool:
    rewards = (BUILT_IN.get(str(name)) for name in as_list(value("reward.fn")))
    return any(each and each.uses_sandbox for each in rewards) or PYTHON_TOOL in as_list(value("tools"))


class RunSettings(Section):
    dir: Annotated[str | None, PATH] = None
    """The folder that the run writes to. Null makes a new one under `runs/`, named after the job under Slurm."""


class Config(Section):
    seed: int = 0
    """The seed from which the order of the prompts, the sampling and the adapter's first weights all derive."""
    run: RunSettings
    algo: AlgoSettings
    model: ModelSettings
    data: DataSettings
    reward: RewardSettings
    tools: Annotated[Tools, FUNCTION] = None
    """The tools that the model may call, one or a list: a function or a class as `file.py:name`, `calculator`,
    `python`, or an MCP server as its URL or as `mcp:COMMAND`."""
    env: Annotated[str | None, FUNCTION] = None
    """An environment that answers each of the model's messages: a class with `reset` and `step` as `file.py:name`,
    `calculator`, or the URL of an OpenEnv server."""
    sandbox: Annotated[Sandbox, ReadWhen("reward=code, reward=reasoning_gym or tools=python", _runs_programs)]
    tasks: dict[str, TaskSettings] = field(default_factory=dict)
    """A mix of tasks, each with `tasks.NAME.weight`, `.data.*`, `.reward.*`, `.eval.*`, `.tools` and `.env`. The
    top-level keys are their defaults."""
    sampler: Annotated[SamplerSettings, MAY_CHANGE]
    rollout: RolloutSettings
    train: TrainSettings
    eval: Annotated[EvalSettings, MAY_CHANGE]
    logger: Annotated[LoggerSettings, HOUSEKEEPING]

    @property
    def mix(self) -> dict[TaskName, TaskSettings]:
        """The run's tasks in the order of their names, or the one unnamed task that the top-level keys describe."""
        if not self.tasks:
            return {
                None: TaskSettings(data=self.data, reward=self.reward, tools=self.tools, env=self.env, eval=self.eval)
            }
        return {name: self.tasks[name] for name in sorted(self.tasks)}

    @property
    def trained_tasks(self) -> dict[TaskName, TaskSettings]:
        return {name: task for name, task in self.mix.items() if task.weight > 0}

    @property
    def reward_models(self) -> set[str]:
        return {vars(task.reward)["model"] for task in self.mix.values() if RewardModel.name in task.reward.fn}

    @property
    def updates(self) -> int:
        """The optimiser updates in a step."""
        return self.train.updates or min(self.algo.default_updates, self.rollout.prompts)

    @property
    def has_pool(self) -> bool:
        """Whether batches come from a standing pool. T-PPO's windows keep an engine full by themselves."""
        return self.rollout.staleness > 0 and self.algo.collector != "windowed"

    @property
    def has_reference_adapter(self) -> bool:
        """Whether the KL's reference needs an adapter of its own. Otherwise it is the base with the adapter off."""
        may_be_read = self.algo.kl.beta or isinstance(self.algo.objective, Plugin)
        return bool(may_be_read and (self.model.adapter or (self.algo.kl.beta and self.algo.kl.refresh_every)))

    @property
    def chat_template(self) -> str | None:
        """The one that is given in place of the model's. A model has one, so all tasks that use any must share it."""
        first, *others = {task.data.chat_template for task in self.mix.values()} - {False} or {True}
        if others:
            raise UsageError("The tasks have different chat templates. Set one data.chat_template, at the top level.")
        return first if isinstance(first, str) else None

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return tuple(map(with_line_breaks, self.rollout.stop or ()))

    def eval_temperature(self, task: TaskName) -> float:
        """Of a task, or with None of the top level."""
        own = self.tasks[task].eval if task else self.eval
        default = self.rollout.temperature if (own.samples or 1) > 1 else 0.0
        return default if own.temperature is None else own.temperature

    def eval_length_limit(self, task: TaskName) -> int:
        return self.mix[task].eval.max_new_tokens or self.length_limit(task)

    def length_limit(self, task: TaskName) -> int:
        """Of a task's responses in training."""
        return self.mix[task].max_new_tokens or self.rollout.max_new_tokens

    @property
    def max_new_tokens(self) -> int:
        """The highest of the trained tasks' length limits."""
        return max(map(self.length_limit, self.trained_tasks), default=self.rollout.max_new_tokens)

    @property
    def eval_max_new_tokens(self) -> int:
        return max(map(self.eval_length_limit, self.mix))

    @property
    def longest_response(self) -> int:
        """The larger of training's and evaluation's length limits."""
        return max(self.max_new_tokens, self.eval_max_new_tokens)

    @property
    def usual_observed_tokens(self) -> int:
        """What memory is planned for: an episode's observations, with the template's words around them."""
        if not any(task.has_turns for task in self.mix.values()):
            return 0
        each = self.rollout.max_observation_tokens or _USUAL_OBSERVATION
        return (self.rollout.max_turns - 1) * (each + _AROUND_AN_OBSERVATION)

    @property
    def observed_tokens(self) -> int:
        """The most that they may take, if the model's context has room."""
        usual = self.usual_observed_tokens
        return max(usual, _MOST_OBSERVED) if usual and not self.rollout.max_observation_tokens else usual
