"""A task's settings in their two forms: as written, with only what differs from the top level, and in full."""

from typing import Any

from grpo_cli.config.keys import TASK_KEY, TASK_SETTINGS
from grpo_cli.config.trees import TEMPLATE_ARGUMENT, Settings
from grpo_cli.rewards.builtin import BUILT_IN
from grpo_cli.rewards.labels import labels_of, position_of
from grpo_cli.settings import OWN_TO_A_TASK


def own_settings(settings: Settings) -> dict[str, Settings]:
    """What is written under each task's name, by the key below `tasks.NAME`."""
    tasks: dict[str, Settings] = {}
    for key, value in settings.items():
        if found := TASK_KEY.fullmatch(key):
            tasks.setdefault(found["task"], {})[found["key"]] = value
    return tasks


def expanded(settings: Settings) -> Settings:
    """The settings with every key of every task."""
    full = dict(settings)
    for task, own in own_settings(settings).items():
        full |= {f"tasks.{task}.{key}": value for key, value in (_inherited(settings, own) | own).items()}
    return full


def compacted(settings: Settings) -> Settings:
    """The settings without what tasks would inherit anyway, so that a top-level key still reaches a stored run's."""
    compact = {key: value for key, value in settings.items() if not TASK_KEY.fullmatch(key)}
    for task, own in own_settings(settings).items():
        inherited = _inherited(settings, own)
        for key, value in own.items():
            if key == "weight" or key not in inherited or inherited[key] != value:
                compact[f"tasks.{task}.{key}"] = value
        compact |= {
            f"tasks.{task}.{key}": None for key in inherited.keys() - own.keys() if TEMPLATE_ARGUMENT.fullmatch(key)
        }
    return compact


def _inherited(settings: Settings, own: Settings) -> Settings:
    """A task's defaults: the top-level keys, but for those that speak of rewards which the task does not have."""
    functions = [str(name) for name in as_list(own.get("reward.fn", settings["reward.fn"]))]
    has_own_rewards = functions != as_list(settings["reward.fn"])
    inherited = {}
    for key, setting in TASK_SETTINGS.items():
        if not setting.takes(dict):
            is_idle = setting.declared_by in BUILT_IN.values() and not any(
                issubclass(BUILT_IN[name], setting.declared_by) for name in functions if name in BUILT_IN
            )
            keeps_default = OWN_TO_A_TASK in setting.tags or key not in settings or (has_own_rewards and is_idle)
            inherited[key] = setting.default if keeps_default else settings[key]
    if has_own_rewards and len(as_list(inherited["reward.weights"])) != len(functions):
        inherited["reward.weights"] = None
    if has_own_rewards and not _fits(inherited["reward.correct"], functions):
        inherited["reward.correct"] = "first"
    arguments = ("data.chat_template_kwargs.", *(f"reward.args.{label}." for label in labels_of(functions)))
    return inherited | {key: value for key, value in settings.items() if key.startswith(arguments)}


def _fits(correct: Any, functions: list[str]) -> bool:
    """Whether a `reward.correct` that was written for other rewards can be meant for these too."""
    if correct is None:
        built_ins = [BUILT_IN[name] for name in functions if name in BUILT_IN]
        return bool(functions) and not any(each.needs_answer or each.checks_correctness for each in built_ins)
    return not str(correct).isdigit() and position_of(str(correct), functions) is not None


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
