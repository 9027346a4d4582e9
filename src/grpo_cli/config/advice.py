"""Refuses a key that is no setting, and says which was meant: a misspelt one of ours, or ours for TRL's or verl's."""

import re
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


def check_key(key: str, origin: str) -> None:
    of_task = TASK_KEY.fullmatch(key)
    if of_task and not re.fullmatch(r"[\w-]+", of_task["task"]):
        raise UsageError(f"{origin}: {of_task['task']!r} cannot name a task. Use letters, digits, - and _.")
    is_users_own = ARGUMENT.fullmatch(key) or key.startswith(tuple(f"{part}." for part in PLUGIN_KEYS))
    if setting_of(key) or group_of(key) or is_users_own:
        return
    if re.match(r"hydra\b", key):
        raise UsageError(
            f"{origin}: hydra.* has no effect here. Use run.dir, -m and --index: see {manual('configuration')}"
        )
    raise UsageError(f"{origin}: there is no setting {key}. {_ADVICE.get(key) or _suggestion(key)}")


def setting_for_flag(flag: str) -> str | None:
    """What to write in place of a flag that is one of our settings, or another trainer's."""
    key = flag.lstrip("-").replace("-", "_")
    if setting_of(key) or group_of(key):
        return f"Write it without dashes, as {key}=VALUE."
    answer = _ours_for(key)
    if not answer and (namesakes := [other for other in SETTINGS if other.endswith(f".{key}")]):
        return f"Write it as a setting: {' or '.join(f'{other}=VALUE' for other in namesakes)}."
    return answer and f"{answer} Settings are written KEY=VALUE."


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
        f"A task has a weight, data.*, reward.*, tools and env, and shares the rest. {suggestion}"
        if of_task
        else suggestion
    )


@cache
def other_trainers() -> dict[str, Any]:
    return yaml.load(Path(__file__).with_name("other_trainers.yaml").read_bytes(), yaml.CSafeLoader)


def _is_verls(key: str) -> bool:
    return key.partition(".")[0] in other_trainers()["verl_sections"]


def _ours_for(key: str) -> str | None:
    """What to say of a key that is another trainer's, or None if it is not. The longest name in it decides."""
    answers = dict.fromkeys(other_trainers()["unsupported"])
    answers |= {name: entry["ours"] for entry in other_trainers()["equivalents"] for name in entry["theirs"]}
    parts = key.split(".")
    ends = [".".join(parts[start:]) for start in range(len(parts))]
    sections = [".".join(parts[start:end]) for end in range(len(parts) - 1, 0, -1) for start in range(end)]
    name = next((name for name in (*ends, *sections) if name in answers), None)
    if name and answers[name]:
        return f"That is a setting of TRL or verl. Here, use {answers[name]}."
    if name or _is_verls(key):
        return f"That setting of TRL or verl is not supported. For what is, see {manual('migrating')}"
    return None
