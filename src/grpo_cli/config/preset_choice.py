"""Works out which presets the levels of a config choose, and has Hydra compose them."""

import logging
import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from grpo_cli.config.keys import TASK_SETTINGS
from grpo_cli.config.layers import TASK_GROUP, Layer, check_key, from_file
from grpo_cli.config.presets import CONF, DEFAULT_PRESETS, presets
from grpo_cli.config.trees import ARGUMENT, Settings, flatten
from grpo_cli.errors import UsageError
from grpo_cli.messages import nearest

log = logging.getLogger(__name__)

_SHORT_FOR = {"model": "name", "data": "train", "reward": "fn"}  # the key that GROUP=VALUE sets, if VALUE is no preset
_KEYS_OF = {"pace": "rollout.staleness"}  # of a group that has no section of its name


def recipe_layers(given: list[Layer], config_dirs: Sequence[Path]) -> list[Layer]:
    """The level of the last recipe that was named, if one was."""
    names = [layer.presets["recipe"] for layer in given if "recipe" in layer.presets]
    if not names:
        return []
    recipes = presets("recipe", config_dirs)
    if names[-1] not in recipes:
        raise _no_preset("recipe", names[-1], recipes)
    layer = from_file(recipes[names[-1]])
    layer.origin = f"recipe={names[-1]}"
    return [layer]


def choose_presets(layers: list[Layer], config_dirs: Sequence[Path]) -> dict[str, str]:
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
            else:
                _put_shorthand(layer, group, group, known)
    return chosen


def write_out_task_presets(layers: list[Layer], config_dirs: Sequence[Path]) -> None:
    """Replaces each `tasks.NAME.data=PRESET` and `tasks.NAME.reward=PRESET` with the keys that the preset sets."""
    for level, layer in enumerate(layers):
        for key, name in list(layer.presets.items()):
            if not (found := TASK_GROUP.fullmatch(key)):
                continue
            group, known = found["group"], presets(found["group"], config_dirs)
            if name not in known:
                _put_shorthand(layer, key, group, known)
                continue
            _discard(key, name, layers[:level])
            for own, value in preset_values({group: name}, config_dirs).items():
                if own in TASK_SETTINGS or ARGUMENT.fullmatch(own):
                    layer.values.setdefault(key.removesuffix(group) + own, value)
                else:
                    log.warning(
                        "%s=%s does not set %s, which all tasks share. Its preset has %s.", key, name, own, value
                    )


def _put_shorthand(layer: Layer, key: str, group: str, known: dict[str, Path]) -> None:
    """Reads a choice that is no preset as a hub id, a path or file.py:name."""
    name = layer.presets.pop(key)
    looks_like_a_source = set(name) & set("/:@*") or os.path.exists(name) or Path(name).suffix[1:].isalpha()
    if group not in _SHORT_FOR or not looks_like_a_source:
        raise _no_preset(key, name, known)
    layer.put(f"{key}.{_SHORT_FOR[group]}", name)


def _no_preset(group: str, name: str, known: dict[str, Path]) -> UsageError:
    return UsageError(f"{group}={name} is no preset. {nearest(name, known)}\nThe choices are: {', '.join(known)}.")


def _discard(group: str, name: str, lower: list[Layer]) -> None:
    for layer in lower:
        if keys := [key for key in layer.values if key.startswith(_KEYS_OF.get(group, f"{group}."))]:
            log.info("%s=%s discards %s from %s.", group, name, ", ".join(keys), layer.origin)
            layer.values = {key: value for key, value in layer.values.items() if key not in keys}


def preset_values(chosen: dict[str, str], config_dirs: Sequence[Path]) -> Settings:
    """The keys that these presets set."""
    return _hydra_compose(chosen, config_dirs) if config_dirs else dict(_our_presets(*chosen.items()))


@cache
def _our_presets(*chosen: tuple[str, str]) -> Settings:
    """Cached, since a sweep checks all of its jobs first, and most of them share their presets."""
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
    values = flatten(tree)
    for key in values:
        check_key(key, "a preset")
    return values
