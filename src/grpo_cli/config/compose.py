"""Composes the presets, the recipe, the user's files and groups, and the command line into one checked Config.

Hydra says which levels there are, and merges them. In between, each level discards what it makes void in those below
it, which Hydra has no way to say. Pydantic then validates the result.
"""

import copy
import glob
import itertools
import json
import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from grpo_cli.config import tasks
from grpo_cli.config.advice import check_key
from grpo_cli.config.checks import SCHEMA, check_interpolations, only_read, validate, why_unread
from grpo_cli.config.hydra_source import Configs
from grpo_cli.config.keys import (
    ARGUMENT,
    DEFAULTS,
    MISSING_VALUE,
    PLUGIN_KEYS,
    SETTINGS,
    TASK_KEY,
    TASK_SETTINGS,
    TEMPLATE_ARGUMENT,
    Settings,
    flatten,
    has_tag,
    is_free_text,
    is_under,
    may_hold_a_secret,
    names_functions,
    nest,
    setting_of,
    without_secrets,
)
from grpo_cli.config.levels import COMMAND_LINE, Level, as_yaml, from_arguments, from_file
from grpo_cli.config.presets import DEFAULT_PRESETS, GROUPS
from grpo_cli.config.root import Config
from grpo_cli.errors import UsageError
from grpo_cli.messages import first_line
from grpo_cli.model.settings import ALL_LINEAR, adapter_inside, base_named_by
from grpo_cli.redaction import learn_setting
from grpo_cli.rewards.settings import left_behind
from grpo_cli.settings import FREE_TEXT, OWN_TO_A_TASK, PATH, PATH_OR_HUB_ID, TEMPLATE

log = logging.getLogger(__name__)

_LIMIT = "rollout.max_new_tokens"
Resumed = Callable[[Settings], tuple[str | None, Path] | None]
_KEYS_OF = {"pace": "rollout.staleness"}  # of a group that has no section of its name


def compose(
    arguments: Sequence[str] = (),
    files: Sequence[Path | Level] = (),
    config_dirs: Sequence[Path] = (),
    base: Level | None = None,
    config_name: str | None = None,
    upgrade: Callable[[Level], None] = lambda level: None,
    only_evaluates: bool = False,
    resumed: Resumed = lambda settings: None,
) -> Config:
    """The config that a command line means.

    `base` is a run's own settings, below everything that the user gives. `upgrade` may rewrite a level as it is read.
    `resumed` gives the adapter that the run in `run.dir` began from and its latest checkpoint, if it has one.
    """
    config_dirs = [folder.expanduser().resolve() for folder in config_dirs]
    for folder in config_dirs:
        if not folder.is_dir():
            raise UsageError(f"--config-dir {folder} is not a folder. It should hold GROUP/NAME.yaml presets.")
    configs = Configs(config_dirs, upgrade)
    if config_name and not configs.has(config_name):
        raise UsageError(f"--config-name {config_name} is in no --config-dir. Name its folder, or use --config FILE.")
    command_line, overrides = from_arguments(arguments, config_dirs)
    base = copy.deepcopy(base)
    defaults = [
        configs.add(Level("the defaults", dict(DEFAULTS), is_preset=True)),
        *({group: name} for group, name in DEFAULT_PRESETS.items()),
        *([configs.add(base)] if base else []),
        {"recipe": None},
        *([config_name] if config_name else []),
        *(_added(file, configs) for file in files),
        configs.add(command_line),
    ]
    levels = configs.levels(defaults, overrides)
    _apply_choices(levels, configs, base)
    _drop_unwanted_data_preset(levels, base, only_evaluates)
    unread = _apply_values(levels)
    settings = _with_templates(_with_absolute_paths(_composed(configs, levels, defaults, overrides)))

    _follow_adapter(settings, levels, resumed)
    _check_top_level_of_a_mix(settings, command_line, base)
    full = tasks.expanded(settings)
    config = validate(
        {key: value for key, value in full.items() if value is not None or not TEMPLATE_ARGUMENT.fullmatch(key)}
    )
    for key, origin in unread.items():
        if reason := why_unread(key, settings):
            by = f"algo={config.algo.name}" if key.startswith("algo.") else "this run"
            raise UsageError(f"{origin} sets {key}, which {by} ignores. {reason}")
    return config


def resolved_settings(config: Config) -> Settings:
    """The settings that are read, without run.dir and secrets: what a run stores as its config.yaml."""
    settings = tasks.compacted(flatten(SCHEMA.dump_python(config))) | {"train.updates": config.updates}
    del settings["run.dir"]
    return without_secrets(only_read(settings))


def to_yaml(config: Config) -> str:
    return as_yaml(nest(resolved_settings(config)))


def _added(file: Path | Level, configs: Configs) -> str:
    if isinstance(file, Level):
        return configs.add(copy.deepcopy(file))
    return configs.add(from_file(file.expanduser()), file.expanduser().parent)


def _merged(levels: Sequence[Level]) -> Settings:
    return {key: value for level in levels for key, value in level.values.items()}


def _discard(section: str, level: Level) -> list[str]:
    """Takes a key, or all keys of a section, out of a level, and returns them."""
    keys = [key for key in level.values if is_under(key, section)]
    for key in keys:
        del level.values[key]
    return keys


def _apply_choices(levels: list[Level], configs: Configs, base: Level | None) -> None:
    """Naming a preset discards what lower levels set in its group, and `~key` all that they set under the key."""
    given = [level for level in levels if not level.is_preset and level is not base]
    has_limit = _LIMIT in _merged(given)
    for place, level in enumerate(levels):
        for key in level.deletions:
            discarded = [each for lower in levels[1:place] for each in _discard(key, lower)]
            if not discarded and not any(is_under(other, key) for other in SETTINGS):
                check_key(key, level.origin)
        for key, name in level.choices.items():
            for lower in levels[:place]:
                is_anothers = not lower.is_preset and lower.origin != level.origin
                if is_anothers and (keys := _discard(_KEYS_OF.get(key, key), lower)):
                    log.info("%s=%s discards %s from %s.", key, name, ", ".join(keys), lower.origin)
            if name and key not in GROUPS:
                level.values = _preset_of_a_task(key, name, configs, has_limit) | level.values
        for key, bound in level.at_most.items():
            for preset in levels:
                if preset.is_preset and isinstance(preset.values.get(key), int | float):
                    preset.values[key] = min(preset.values[key], bound)
    levels[0].values["algo.name"] = configs.chosen["algo"] or DEFAULT_PRESETS["algo"]


def _preset_of_a_task(key: str, name: str, configs: Configs, has_limit: bool) -> Settings:
    """The keys that `tasks.NAME.data=PRESET` or `tasks.NAME.reward=PRESET` stands for. A given length limit wins."""
    task, _, group = key.rpartition(".")
    values = {}
    for own, value in _merged(Configs(configs.config_dirs, configs.upgrade).levels([{group: name}], [])).items():
        if own in TASK_SETTINGS or ARGUMENT.fullmatch(own):
            values[f"{task}.{own}"] = value
        elif own != _LIMIT:
            log.warning("%s=%s does not set %s, which all tasks share. Its preset has %s.", key, name, own, value)
        elif not has_limit:
            values[f"{task}.max_new_tokens"] = value
    return values


def _drop_unwanted_data_preset(levels: list[Level], base: Level | None, only_evaluates: bool) -> None:
    """Data of the user's own must not get another set's instruction or test."""
    given = [level for level in levels if not level.is_preset and level.group != "recipe"]
    has_own = any("data.train" in level.values for level in given) or any(map(TASK_KEY.fullmatch, _merged(levels)))
    if only_evaluates and not any("data" in level.choices for level in levels):
        has_own |= "data.eval" in _merged(given)
    if (base and "data.train" in base.values) or (has_own and not any("data" in level.choices for level in given)):
        for level in levels:
            if level.group == "data" and not any(map(TASK_KEY.fullmatch, level.values)):
                level.values.clear()


def _apply_values(levels: list[Level]) -> dict[str, str]:
    """A new part or list of rewards takes none of the old one's keys.

    Returns the keys that nothing read even at the level that set them, each with that level. A file may spell out a
    default, since it may be a copy of all settings.
    """
    unread = {}
    for place, level in enumerate(levels[1:], 1):
        below, values = _merged(levels[:place]), level.values
        void = [part for part in PLUGIN_KEYS if part in values or f"{part}._target_" in values]
        # Hydra would merge two mappings, and let a lower value show through a missing one.
        void += [key for key, value in values.items() if ARGUMENT.fullmatch(key) or value == MISSING_VALUE]
        for key, functions in values.items():
            if key.endswith("reward.fn") and functions != below.get(key, functions):
                void += [key.removesuffix("fn") + name for name in left_behind(below[key], functions)]
        for section, lower in itertools.product(void, levels[1:place]):
            discarded = {key: lower.values[key] for key in lower.values if key.endswith("reward.weights")}
            for key in discarded.keys() & set(_discard(section, lower)):
                if discarded[key] and not lower.is_preset and key not in values:
                    log.warning("Another list of rewards discards %s=%s of %s.", key, discarded[key], lower.origin)
        if not level.is_preset:
            read = only_read(_merged(levels[: place + 1]))
            for key in values.keys() - read.keys():
                setting = setting_of(key)
                if level.origin == COMMAND_LINE or not setting or setting.convert(values[key]) != setting.default:
                    unread[key] = level.origin
    return dict(sorted(unread.items()))


def _composed(configs: Configs, levels: list[Level], defaults: list[Any], overrides: list[str]) -> Settings:
    """Hydra takes long over each key, so of the defaults it gets only those that an interpolation may name."""
    below, given = levels[0].values, _merged(levels[1:])
    is_needed = "${" in str(given)
    levels[0].values = {key: value for key, value in below.items() if is_needed and key not in given}
    check_interpolations(given)
    settings = below | configs.composed(defaults, overrides)
    for key, value in settings.items():
        if may_hold_a_secret(key, value):
            learn_setting(key.rpartition(".")[2], given.get(key), value)
    for key, value in given.items():
        if value == MISSING_VALUE and not has_tag(key, FREE_TEXT):
            raise UsageError(f"{key} is {MISSING_VALUE}, so it must be given. Add {key}=VALUE.")
    for part in PLUGIN_KEYS:
        if stray := [key for key in settings if key.startswith(f"{part}.")]:
            if f"{part}._target_" not in settings:
                raise UsageError(f"{stray[0]} is a setting for your own function. Name one with {part}._target_ alone.")
            del settings[part]
    return settings


def _with_absolute_paths(settings: Settings) -> Settings:
    """Makes every path absolute, so that a run's config.yaml works from any folder."""

    def absolute(path: str) -> str:
        return os.path.abspath(os.path.expanduser(path))

    def target(value: Any) -> Any:
        location, colon, name = str(value).rpartition(":")
        return absolute(location) + colon + name if location.endswith(".py") else value

    def path_or_hub_id(value: Any) -> Any:
        text = str(value)
        exists = any(os.path.exists(absolute(path)) for path in (text, text.rpartition("@")[0]) if path)
        return (
            absolute(text)
            if exists or glob.glob(text, recursive=True) or text.startswith(("~", "./", "../"))
            else value
        )

    def localised(key: str, value: Any) -> Any:
        if names_functions(key):
            return [target(item) for item in value] if isinstance(value, list) else target(value)
        if value and has_tag(key, PATH_OR_HUB_ID):
            return [path_or_hub_id(str(each)) for each in value] if isinstance(value, list) else path_or_hub_id(value)
        return absolute(str(value)) if value and has_tag(key, PATH) else value

    return {key: localised(key, value) for key, value in settings.items()}


def _with_templates(settings: Settings) -> Settings:
    """Puts a chat template's text in place of its file's name, so that a run and its export outlive that file."""

    def text(key: str, value: Any) -> Any:
        if key.endswith("data.chat_template_kwargs.chat_template"):
            raise UsageError(f"{key} is no keyword of a template. Write {key.rpartition('_kwargs')[0]}=FILE.jinja.")
        setting = setting_of(key)
        if not setting or TEMPLATE not in setting.tags or is_free_text(key, value):
            return value
        if not isinstance(value := setting.convert(value), str):
            return value
        try:
            content = Path(value).expanduser().read_text("utf-8-sig")
        except OSError as error:
            raise UsageError(f"{key}={value} cannot be read: {error.strerror}. It is true, false or a file.") from None
        except UnicodeError:
            raise UsageError(f"{key}={value} is not UTF-8 text. Save it as UTF-8.") from None
        if not is_free_text(key, content) or Path(value).suffix in (".json", ".yaml", ".yml"):
            raise UsageError(f"{key}={value} is no Jinja template. Save the template alone, as FILE.jinja.")
        return content

    return {key: text(key, value) for key, value in settings.items()}


def _check_top_level_of_a_mix(settings: Settings, command_line: Level, base: Level | None) -> None:
    """In a mix a top-level key is only a default. A shared file may hold an idle one, unless it names data."""
    if not (names := list(tasks.own_settings(settings))):
        return
    full = tasks.expanded(settings)
    for key in [*command_line.values, *(["reward.fn"] if "reward" in command_line.choices else [])]:
        is_taken = any(full.get(f"tasks.{name}.{key}") == settings.get(key) for name in names)
        is_idle = has_tag(key, OWN_TO_A_TASK) or not is_taken
        if key in TASK_SETTINGS and is_idle and settings.get(key) is not None:
            raise UsageError(
                f"{key} would not be read beside tasks: no task takes it from the top level. "
                f"Set tasks.{min(names)}.{key}=..."
            )
    for key, value in settings.items():
        if value is not None and key in SETTINGS and has_tag(key, OWN_TO_A_TASK):
            is_a_tasks = any(full.get(f"tasks.{name}.{key}") == value for name in names)
            if not (is_a_tasks or (base and key in base.values)):  # a run may be evaluated on tasks in place of its own
                raise UsageError(
                    f"{key}={value} would not be read beside tasks. Move it into one, as tasks.NAME.{key}."
                )
            settings[key] = None


def _follow_adapter(settings: Settings, levels: list[Level], resumed: Resumed) -> None:
    """Takes the rank and alpha from the adapter that is named, and its base too unless one is named.

    A folder that holds a model and an adapter means the two together, as it does to transformers, unless the level
    that names it, or a later one, says `model.adapter=null`.
    """
    given, folder = [level for level in levels if not level.is_preset], Path(str(settings["model.name"]))
    latest = next((level for level in reversed(given) if {"model.name", "model.adapter"} & level.values.keys()), None)
    holds_both = all((folder / name).is_file() for name in ("config.json", "adapter_config.json"))
    is_decided = settings["model.adapter"] or (latest and "model.adapter" in latest.values)
    if holds_both and not is_decided:
        settings["model.adapter"] = settings["model.name"]
    elif not is_decided and (inside := adapter_inside(str(folder))) and not resumed(settings):
        raise UsageError(
            f"{folder} holds an adapter too. To use both, add model.adapter={inside}\n"
            "If it is merged into the weights already, or is not wanted, add model.adapter=null."
        )
    adapter = settings["model.adapter"]
    if not adapter:
        return
    if not os.path.exists(adapter) and (run := resumed(settings)) and run[0] == os.path.abspath(adapter):
        settings["model.adapter"], adapter = run[0], str(run[1])
    if not os.path.exists(adapter) and Path(adapter).parent.is_dir() and len(Path(adapter).parts) > 2:  # so no hub id
        beside = ", ".join(sorted(each.name for each in Path(adapter).parent.iterdir() if each.is_dir())[:10])
        raise UsageError(f"model.adapter={adapter}: there is no such folder. Beside it are: {beside or 'none'}.")
    try:
        path = Path(adapter) / "adapter_config.json"
        if not path.is_absolute():
            from huggingface_hub import hf_hub_download

            path = Path(hf_hub_download(adapter, path.name))
        stored = json.loads(path.read_text())
        own = {"model.lora.rank": stored["r"], "model.lora.alpha": stored["lora_alpha"]}
    except Exception as error:
        raise UsageError(
            f"model.adapter={adapter} is no PEFT LoRA adapter: {first_line(error)}\n"
            "Name a folder with an adapter_config.json, such as RUN/checkpoints/step-N."
        ) from None
    if not all(isinstance(value, int | float) and value > 0 for value in own.values()):
        raise UsageError(
            f"{path} has r={stored['r']} and lora_alpha={stored['lora_alpha']}, with which the adapter would "
            "do nothing. Enter the values that it was trained with in that file."
        )
    for key, value in own.items():
        if str(levels[-1].values.get(key, value)) != str(value):
            raise UsageError(f"The adapter {adapter} has {key}={value}, which cannot change. Leave {key} out.")
    if levels[-1].values.get("model.lora.targets", ALL_LINEAR) != ALL_LINEAR:
        raise UsageError(f"The adapter {adapter} brings its own layers. Leave model.lora.targets out.")
    named = any("model" in level.choices or "model.name" in level.values for level in given)
    if not named:
        if not (base := base_named_by(path, stored)):
            raise UsageError(f"{path} does not say which base the adapter is for. Name it with model.name.")
        own["model.name"] = base
        if not settings["model.revision"] and not os.path.isdir(own["model.name"]):
            own["model.revision"] = stored.get("revision")
    settings |= own
