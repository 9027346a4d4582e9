"""Refuses a key that is no setting, and says which was meant: a misspelt one of ours, or ours for TRL's or verl's."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from grpo_cli.config.keys import ARGUMENT, PLUGIN_KEYS, SETTINGS, TASK_KEY, TASK_SETTINGS, setting_of
from grpo_cli.config.presets import GROUPS, group_of
from grpo_cli.errors import UsageError
from grpo_cli.messages import manual, nearest

_ADVICE = {
    "train.temperature": "Use rollout.temperature for training, and eval.temperature for evaluations.",
    "rollout.top_p": "Top-p would bias the gradient, so it is for evaluation only: eval.top_p.",
    "rollout.top_k": "Top-k would bias the gradient, so it is for evaluation only: eval.top_k.",
}


_IMPORT = "`grpo import FILE` converts a whole verl script or TRL recipe, with their defaults."
_MOST_LISTED = 100


@dataclass(frozen=True)
class TheirSetting:
    """A name in other_trainers.yaml, which explains `how`. Two more values of it stand for its lists."""

    name: str
    how: str
    ours: str | None = None
    default: Any = None


def check_key(key: str, origin: str) -> None:
    check_keys([(key, origin)])


def check_keys(keys: Iterable[tuple[str, str]]) -> None:
    """Refuses all keys that are no setting at once, each given with its origin, so that one edit mends them."""
    wrong = [(key, origin) for key, origin in dict.fromkeys(keys) if not _is_ours(key, origin)]
    if not wrong:
        return
    answers = {key: _ADVICE.get(key) or _suggestion(key) for key, _ in wrong[:_MOST_LISTED]}
    lines = [f"{origin}: there is no setting {key}. {answers[key]}" for key, origin in wrong[:_MOST_LISTED]]
    if len(wrong) > _MOST_LISTED:
        lines.append(f"There are {len(wrong) - _MOST_LISTED:,} more.")
    if any(answer == _ours_for(key) for key, answer in answers.items()):
        lines.append(f"{_IMPORT} See {manual('migrating')}")
    raise UsageError("\n".join(lines))


def _is_ours(key: str, origin: str) -> bool:
    of_task = TASK_KEY.fullmatch(key)
    if of_task and not re.fullmatch(r"[\w-]+", of_task["task"]):
        raise UsageError(f"{origin}: {of_task['task']!r} cannot name a task. Use letters, digits, - and _.")
    if re.match(r"hydra\b", key):
        raise UsageError(
            f"{origin}: hydra.* has no effect here. Use run.dir, -m and --index: see {manual('configuration')}"
        )
    is_users_own = ARGUMENT.fullmatch(key) or key.startswith(tuple(f"{part}." for part in PLUGIN_KEYS))
    return bool(setting_of(key) or group_of(key) or is_users_own)


def setting_for_flag(flag: str) -> str | None:
    """What to write in place of a flag that is one of our settings, or another trainer's."""
    key = flag.lstrip("-").replace("-", "_")
    if setting_of(key) or group_of(key):
        return f"Write it without dashes, as {key}=VALUE."
    answer = _ours_for(key)
    if not answer and (namesakes := [other for other in SETTINGS if other.endswith(f".{key}")]):
        return f"Write it as a setting: {' or '.join(f'{other}=VALUE' for other in namesakes)}."
    return answer and f"{answer} Settings are written KEY=VALUE. {_IMPORT}"


def _suggestion(key: str) -> str:
    if "reward.args" in key:
        return "Write reward.args.LABEL.NAME=VALUE, where LABEL is the name of the reward's function."
    if "chat_template_kwargs" in key or key.endswith("enable_thinking"):
        return "Write data.chat_template_kwargs.NAME=VALUE, as in data.chat_template_kwargs.enable_thinking=false."
    if "." in (below := key.partition(".")[2]) and below in SETTINGS and not _is_verls(key):
        return f"If it is {below} in a file of a group, begin that file with the line `# @package _global_`."
    if of_task := TASK_KEY.fullmatch(key):
        known = {f"tasks.{of_task['task']}.{own}": setting for own, setting in TASK_SETTINGS.items()}
    elif key.partition(".")[0] == "tasks":
        return "Give each task a name and its data, as in tasks.sums.data.train=sums.csv."
    else:
        known = SETTINGS
    name = key.rpartition(".")[2]
    related = [other for other in known if other.endswith(f".{name}") or other.startswith(f"{key}.")]
    is_ours_misplaced = related and "." in key and not _is_verls(key)
    if not is_ours_misplaced and (answer := _ours_for(key)):
        return answer
    suggestion = nearest(key, related, cutoff=0) or nearest(key, [*known, *GROUPS])
    if not suggestion:
        group = "" if "." in key else f"A group of your own needs --config-dir DIR, with DIR/{key}/NAME.yaml. "
        suggestion = f"{group}The settings are listed in {manual('settings')}"
    return (
        f"A task has a weight, data.*, reward.*, eval.*, tools and env, and shares the rest. {suggestion}"
        if of_task
        else suggestion
    )


@cache
def other_trainers() -> dict[str, Any]:
    return yaml.load(Path(__file__).with_name("other_trainers.yaml").read_bytes(), yaml.CSafeLoader)


@cache
def their_settings(trainer: str) -> dict[str, TheirSetting]:
    """The settings of `trl` or `verl` that the table names one by one."""
    table = other_trainers()
    named = [
        TheirSetting(name, entry["how"], entry["ours"], default)
        for entry in table["equivalents"]
        for name, default in entry.get(trainer, {}).items()
    ]
    named += [TheirSetting(name, "unsupported", None, idle) for name, idle in table["unsupported"][trainer].items()]
    return {setting.name: setting for setting in named}


def their_setting(key: str, trainer: str = "trl") -> TheirSetting | None:
    """What the table says of a key, or of the nearest section around it."""
    named = their_settings(trainer)
    if found := next((named[name] for name in _sections(key) if name in named), None):
        return found
    patterns = other_trainers()["machinery"][trainer]
    is_machinery = any(fnmatchcase(name, pattern) for name in _sections(key) for pattern in patterns)
    return TheirSetting(key, "machinery") if is_machinery else None


def verl_name(key: str) -> str:
    """The table's name for one of verl's keys. Its releases have kept the rewards' keys in several places."""
    name = re.sub(r"^(actor_rollout_ref|reward)\.|^reward_model\.(?=reward_kwargs|overlong_buffer)", "", key)
    return name.replace("reward_kwargs.overlong_buffer_cfg", "overlong_buffer")


def _sections(key: str) -> Iterator[str]:
    """The key, and then the sections around it from the innermost."""
    while key:
        yield key
        key = key.rpartition(".")[0]


def _is_verls(key: str) -> bool:
    return key.partition(".")[0] in other_trainers()["verl_sections"]


def _ours_for(key: str) -> str | None:
    """What to say of a key that is another trainer's, or None if it is not.

    People also put TRL's names into our sections, and type just the end of one of verl's keys.
    """
    last = key.rpartition(".")[2]
    found = None if _is_verls(key) else their_settings("trl").get(last)
    if not found and not any(ours.endswith(f".{key}") for ours in SETTINGS):
        found = next((each for name, each in their_settings("verl").items() if name.endswith(f".{key}")), None)
    found = found or their_setting(verl_name(key), "verl") or (None if _is_verls(key) else their_setting(key))
    if found and found.ours:
        return f"That is a setting of TRL or verl. Here, use {found.ours}."
    if found and found.how == "machinery" and not nearest(key, SETTINGS, cutoff=0.85):
        return "That setting of TRL or verl is not supported, and does not change what is learnt. Leave it out."
    if (found and found.how == "unsupported") or _is_verls(key):
        return "That setting of TRL or verl is not supported."
    return None
