"""Finds a run's model, data and rewards again after they were moved together with it."""

import glob
import logging
import os
from typing import Any

from grpo_cli.config.keys import has_tag, names_functions
from grpo_cli.config.layers import Layer, from_file
from grpo_cli.config.trees import Settings
from grpo_cli.messages import warn_once
from grpo_cli.runs.folder import RunFolder
from grpo_cli.settings import PATH, PATH_OR_HUB_ID

log = logging.getLogger(__name__)


def stored_layer(folder: RunFolder) -> Layer:
    """A run's config.yaml as a level of settings."""
    layer = from_file(folder.readable_config())
    layer.values = _with_moved_paths(layer.values, folder, folder.info_if_readable())
    return layer


def _with_moved_paths(settings: Settings, folder: RunFolder, info: dict[str, Any]) -> Settings:
    """The stored settings, where each path that is gone is replaced by the one that lies as it did from the run."""
    origin = info.get("folder")
    if not origin or origin == str(folder.path):
        return settings

    def found(value: Any, separator: str) -> Any:
        if isinstance(value, list):
            return [found(each, separator) for each in value]
        if not isinstance(value, str) or not os.path.isabs(value) or _exists(value, separator):
            return value
        moved = os.path.normpath(folder.path / os.path.relpath(value, origin))
        if not _exists(moved, separator):
            return value
        warn_once(log, f"{value} has moved with the run, to {moved}", logging.INFO)
        return moved

    paths = {key: "@" for key in settings if has_tag(key, PATH) or has_tag(key, PATH_OR_HUB_ID)}
    separators = paths | {key: ":" for key in settings if names_functions(key)}
    return settings | {key: found(settings[key], separator) for key, separator in separators.items()}


def _exists(path: str, separator: str) -> bool:
    """A split or a function's name may follow the separator."""
    return (
        os.path.exists(path) or os.path.exists(path.rpartition(separator)[0]) or bool(glob.glob(path, recursive=True))
    )
