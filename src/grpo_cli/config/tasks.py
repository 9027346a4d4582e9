"""A task's settings in their two forms: as written, with only what differs from the top level, and in full."""

from grpo_cli.config.keys import DEFAULTS, TASK_KEY, TASK_SETTINGS, TEMPLATE_ARGUMENT, Settings
from grpo_cli.rewards.settings import labels_of, not_inherited
from grpo_cli.settings import OWN_TO_A_TASK, as_list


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
    """A task's defaults: the top-level keys, but for its sources, and those that speak of rewards which it lacks."""
    top_level = DEFAULTS | settings
    functions = [str(name) for name in as_list(own.get("reward.fn", top_level["reward.fn"]))]
    others = not_inherited(top_level, functions) if functions != as_list(top_level["reward.fn"]) else []
    inherited = {}
    for key, setting in TASK_SETTINGS.items():
        if not setting.takes(dict):
            keeps_default = OWN_TO_A_TASK in setting.tags or key.removeprefix("reward.") in others
            inherited[key] = setting.default if keeps_default else top_level.get(key, setting.default)
    arguments = ("data.chat_template_kwargs.", *(f"reward.args.{label}." for label in labels_of(functions)))
    return inherited | {key: value for key, value in settings.items() if key.startswith(arguments)}
