"""Stacks defaults, presets, the recipe, files and the command line into one checked Config."""

import copy
import json
import logging
import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from grpo_cli.config import rules
from grpo_cli.config.corrections import values_to_keep
from grpo_cli.config.keys import FREE_TEXT, PLUGIN_KEYS, Settings, flatten, nest
from grpo_cli.config.layers import Layer, check_key, from_arguments, from_file
from grpo_cli.config.presets import CONF, DEFAULT_PRESETS, presets
from grpo_cli.config.schema import Config
from grpo_cli.errors import UsageError, first_line, nearest

log = logging.getLogger(__name__)

_SHORT_FOR = {"model": "model.name", "data": "data.train", "reward": "reward.fn"}
_MAY_BE_PATHS = ("model.name", "model.adapter", "data.train", "data.eval")
_PATHS = ("run.dir", "algo.critic.init", "sampler.server.adapter_dir")


def compose(
    arguments: Sequence[str] = (),
    files: Sequence[Path] = (),
    config_dirs: Sequence[Path] = (),
    base: Layer | None = None,
    resumed: Settings | None = None,
) -> Config:
    """`base` is a run's own settings, below everything that the user gives. `resumed` is those of a run to continue."""
    config_dirs = [folder.expanduser().resolve() for folder in config_dirs]
    for folder in config_dirs:
        if not folder.is_dir():
            raise UsageError(f"--config-dir {folder} is not a folder. It should hold GROUP/NAME.yaml presets.")
    given = [*(from_file(path.expanduser()) for path in files), from_arguments(arguments)]
    layers = [*([base] if base else []), *_recipe(given, config_dirs), *given]
    chosen = _choose_presets(layers, config_dirs)
    if any("data.train" in layer.values for layer in given) and not any("data" in layer.presets for layer in given):
        chosen.pop("data", None)
    if base and "data.train" in base.values:
        chosen.pop("data", None)

    from_presets = _hydra_compose(chosen, config_dirs) if config_dirs else _our_presets(*chosen.items())
    settings = copy.deepcopy(from_presets) | {"algo.name": chosen["algo"]}
    without_effect: Settings = {}
    for layer in layers:
        _apply(settings, layer.values)
        without_effect |= {key: layer.origin for key in layer.values if rules.is_ignored(key, settings)}
    if resumed:
        used = [*(f"{group}={name}" for group, name in chosen.items()), *(layer.origin for layer in layers)]
        settings |= values_to_keep(used, settings, {key for layer in given for key in layer.values}, resumed)
    _localise_paths(settings := _interpolate(settings))
    _follow_adapter(settings, layers)
    config = rules.validate(settings)
    for key, origin in without_effect.items():
        if reason := rules.why_ignored(key, settings):
            raise UsageError(f"{origin} sets {key}, which algo={config.algo.name} ignores. {reason}")
    return config


def resolved_settings(config: Config) -> Settings:
    """The settings that act, without run.dir."""
    settings = flatten(config.model_dump()) | {"train.updates": config.updates}
    return {key: value for key, value in settings.items() if key != "run.dir" and not rules.is_ignored(key, settings)}


def to_yaml(config: Config) -> str:
    return yaml.safe_dump(nest(resolved_settings(config)), sort_keys=False, allow_unicode=True)


def _recipe(given: list[Layer], config_dirs: Sequence[Path]) -> list[Layer]:
    names = [layer.presets["recipe"] for layer in given if "recipe" in layer.presets]
    if not names:
        return []
    recipes = presets("recipe", config_dirs)
    if names[-1] not in recipes:
        raise _no_preset("recipe", names[-1], recipes)
    layer = from_file(recipes[names[-1]])
    layer.origin = f"recipe={names[-1]}"
    return [layer]


def _no_preset(group: str, name: str, known: dict[str, Path]) -> UsageError:
    return UsageError(f"{group}={name} is no preset. {nearest(name, known)}\nThe choices are: {', '.join(known)}.")


def _choose_presets(layers: list[Layer], config_dirs: Sequence[Path]) -> dict[str, str]:
    """The highest level's choice for each group, which discards what lower levels set under that group."""
    chosen = dict(DEFAULT_PRESETS)
    for group in DEFAULT_PRESETS:
        known = presets(group, config_dirs)
        for level, layer in enumerate(layers):
            name = layer.presets.get(group)
            if name is None and group == "algo" and layer.values.get("algo.name") in known:
                name = layer.values["algo.name"]
            if name is None:
                continue
            if name in known:
                chosen[group] = name
                _discard(group, name, layers[:level])
            elif group in _SHORT_FOR and (set(name) & set("/:@") or _exists_or_has_suffix(name)):
                layer.put(_SHORT_FOR[group], layer.presets.pop(group))
            else:
                raise _no_preset(group, name, known)
    return chosen


def _exists_or_has_suffix(name: str) -> bool:
    return os.path.exists(name) or Path(name).suffix[1:].isalpha()


def _discard(group: str, name: str, lower: list[Layer]) -> None:
    for layer in lower:
        if keys := [key for key in layer.values if key.startswith(f"{group}.")]:
            log.info("%s=%s discards %s from %s.", group, name, ", ".join(keys), layer.origin)
            layer.values = {key: value for key, value in layer.values.items() if key not in keys}


@cache
def _our_presets(*chosen: tuple[str, str]) -> Settings:
    """A sweep checks all of its jobs first, and most of them share their presets."""
    return _hydra_compose(dict(chosen), [])


def _hydra_compose(chosen: dict[str, str], config_dirs: Sequence[Path]) -> Settings:
    # The root is stored, not a file: Hydra would search a root file's folder before the user's.
    root = {
        "defaults": ["_self_", *({group: name} for group, name in chosen.items())],
        "hydra": {"searchpath": [f"file://{folder}" for folder in (*reversed(config_dirs), CONF)]},
    }
    ConfigStore.instance().store("grpo_root", root)
    try:
        with hydra.initialize(config_path=None, version_base="1.3"):
            tree = OmegaConf.to_container(hydra.compose("grpo_root"), resolve=False)
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
        raise UsageError(f"A preset could not be composed: {error}") from None
    assert isinstance(tree, dict)
    settings, from_presets = flatten(yaml.safe_load((CONF / "defaults.yaml").read_text())), flatten(tree)
    for key in from_presets:
        check_key(key, "a preset")
    _apply(settings, from_presets)
    return settings


def _apply(settings: Settings, values: Settings) -> None:
    for part in PLUGIN_KEYS:
        if part in values or f"{part}._target_" in values:  # a new part takes none of the old one's keys
            for key in [key for key in settings if key == part or key.startswith(f"{part}.")]:
                del settings[key]
    if "reward.fn" in values and values["reward.fn"] != settings["reward.fn"]:
        settings |= {"reward.weights": None, "reward.correct": "first"}
    settings |= values
    for part in PLUGIN_KEYS:
        if part in settings and (stray := [key for key in settings if key.startswith(f"{part}.")]):
            raise UsageError(f"{stray[0]} is a setting for your own function. Name one with {part}._target_ alone.")


def _interpolate(settings: Settings) -> Settings:
    """Resolves ${other.key} and ${oc.env:NAME}, except in free text."""
    structured = {key: value for key, value in settings.items() if key not in FREE_TEXT}
    if "${" not in str(structured):
        return settings
    try:
        tree = OmegaConf.to_container(OmegaConf.create(nest(structured)), resolve=True)
    except OmegaConfBaseException as error:
        raise UsageError(f"{error.full_key} has a ${{...}} that cannot be resolved: {first_line(error)}") from None
    assert isinstance(tree, dict)
    return settings | flatten(tree)


def _localise_paths(settings: Settings) -> None:
    """Absolute paths, so that a run's config.yaml works from any folder."""

    def absolute(path: str) -> str:
        return os.path.abspath(os.path.expanduser(path))

    def target(value: Any) -> Any:
        location, colon, name = str(value).rpartition(":")
        return absolute(location) + colon + name if location.endswith(".py") else value

    for key, value in settings.items():
        if key == "reward.fn" or key.endswith("._target_"):
            settings[key] = [target(item) for item in value] if isinstance(value, list) else target(value)
        elif value and key in _PATHS + _MAY_BE_PATHS:
            path = absolute(str(value))
            if key in _PATHS or os.path.exists(path) or str(value).startswith(("~", "./", "../")):
                settings[key] = path


def _follow_adapter(settings: Settings, layers: list[Layer]) -> None:
    """An adapter brings its rank and alpha and, unless one is named, its base."""
    adapter = settings["model.adapter"]
    if not adapter:
        return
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
    for key, value in own.items():
        if str(layers[-1].values.get(key, value)) != str(value):
            raise UsageError(f"The adapter {adapter} has {key}={value}, which cannot change. Leave {key} out.")
    named = any("model" in layer.presets or "model.name" in layer.values for layer in layers)
    if not named and stored.get("base_model_name_or_path"):
        own["model.name"] = stored["base_model_name_or_path"]
    settings |= own
