"""Gives Hydra our levels as a config source. Hydra resolves their defaults lists, merges them and interpolates."""

import builtins
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.types import RunMode
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from grpo_cli.config.advice import check_keys
from grpo_cli.config.keys import Settings, flatten, is_free_text, nest
from grpo_cli.config.levels import GLOBAL, Level, from_file
from grpo_cli.config.presets import CONF, DEFAULT_PRESETS, GROUPS
from grpo_cli.errors import UsageError
from grpo_cli.messages import first_line

_ROOT, _SELF = "grpo_root", "_self_"
# Hydra's own groups are for its launchers and its logs, and would take a third of the time.
_WITHOUT_HYDRAS_OWN = [
    {f"override hydra/{group}": None}
    for group in ("output", "launcher", "sweeper", "help", "hydra_help", "hydra_logging", "job_logging", "env")
]


class Configs:
    """All that Hydra may ask for by name: presets, the user's groups and files, and the levels that were added."""

    def __init__(self, config_dirs: Sequence[Path], upgrade: Callable[[Level], None]) -> None:
        self.config_dirs, self.upgrade = config_dirs, upgrade
        self._levels: dict[str, Level] = {}
        self._folders: dict[str, Path] = {}  # of the added files, whose includes lie beside them
        self._packages: dict[str, str] = {}
        self.chosen: dict[str, str | None] = {}  # each group's option, once `levels` has run

    def add(self, level: Level, folder: Path | None = None) -> str:
        """Gives a level a name, for a defaults list."""
        name = f"_{len(self._levels)}_/_level_"
        if folder:
            self._folders[posixpath.dirname(name)] = folder
        level.package = level.package or GLOBAL
        self._keep(name, level)
        return name

    def levels(self, defaults: list[Any], overrides: list[str]) -> list[Level]:
        """The levels that a defaults list comes to, from the lowest up, with their values under their whole keys."""
        with self._hydra(defaults):
            found = GlobalHydra.instance().config_loader().compute_defaults_list(_ROOT, overrides, RunMode.RUN)
        self.chosen = found.overrides.known_choices
        names = {
            str(each.config_path): each.package or "" for each in found.defaults if each.config_path in self._levels
        }
        placed = []
        for name, package in names.items():
            if name not in self._packages:
                level, self._packages[name] = self._levels[name], package and f"{package}."
                level.values = flatten(nest(level.values), self._packages[name]) if package else level.values
                placed.append(level)
        check_keys((key, level.origin) for level in placed for key in level.values)
        return [self._levels[name] for name in names]

    def composed(self, defaults: list[Any], overrides: list[str]) -> Settings:
        """The values of those levels, as they are now, merged and with `${...}` resolved."""
        with self._hydra(defaults):
            tree: Any = OmegaConf.to_container(hydra.compose(_ROOT, overrides), resolve=True)
        return flatten(tree)

    def find(self, name: str, suffix: str = "") -> Path | None:
        """The file or group of this name: beside the file that includes it, or in the latest folder that has it."""
        first, _, rest = name.partition("/")
        roots, inside = [*reversed(self.config_dirs), CONF], name
        if first in self._folders:
            roots, inside = [self._folders[first], *roots], rest
        paths = (root / (inside if inside.endswith((".yaml", ".yml")) else inside + suffix) for root in roots)
        return next((path for path in paths if (path.is_file() if suffix else path.is_dir())), None)

    def has(self, name: str) -> bool:
        return name in self._levels or self.find(name, ".yaml") is not None

    def node(self, name: str) -> tuple[dict[str, Any], str | None]:
        """A level as the content of one of Hydra's files, and its package."""
        if name not in self._levels:
            self._keep(name, self._read(name))
        level, prefix = self._levels[name], self._packages.get(name)
        choices = [{f"override /{group}": option} for group, option in level.choices.items() if group in GROUPS]
        includes = sorted(level.includes, key=lambda entry: isinstance(entry, dict) and "override " in str(*entry))
        values = (
            {}
            if prefix is None
            else {key.removeprefix(prefix): _escaped(key, value) for key, value in level.values.items()}
        )
        return {"defaults": [*includes, *choices], **nest(values)}, level.package

    def _read(self, name: str) -> Level:
        group, path = name.partition("/")[0], self.find(name, ".yaml")
        assert path
        level = from_file(path, is_preset=group in DEFAULT_PRESETS)
        level.group = group if group in GROUPS else None
        if group == "recipe":
            level.origin, level.package = f"recipe={path.stem}", level.package or GLOBAL
        is_in_a_group = posixpath.dirname(name).strip("_0123456789./")
        level.package = level.package or (None if is_in_a_group else GLOBAL)
        return level

    def _keep(self, name: str, level: Level) -> None:
        if level.package == GLOBAL and not level.is_preset:
            level.find_choices(self.config_dirs)
            self.upgrade(level)
        if name.partition("/")[0] in self._folders:
            level.includes = [self._from_the_top(entry) for entry in level.includes]
        self._levels[name] = level
        if any(entry != _SELF for entry in level.includes):
            self._put_choices_in_their_places(level)

    def _put_choices_in_their_places(self, level: Level) -> None:
        """Makes each an include of its own. Hydra would let a file's choice beat that of an include after it."""
        of_self = level.includes.index(_SELF) if _SELF in level.includes else None
        places = {group: level.places.get(group, of_self) for group in level.choices if group in GROUPS}
        for place, group in sorted(((at, group) for group, at in places.items() if at is not None), reverse=True):
            choice = Level(level.origin, choices={group: level.choices.pop(group)}, group=level.group)
            level.includes.insert(place, f"/{self.add(choice)}")

    def _from_the_top(self, entry: Any) -> Any:
        """A --config file's entry for a group in a --config-dir, under the name by which an override knows it."""
        if not isinstance(entry, dict):
            return entry
        [(written, option)] = entry.items()
        *keywords, group = str(written).split(" ")
        return (
            {" ".join([*keywords, f"/{group}"]): option}
            if self.find(group.partition("@")[0]) and group[0] != "/"
            else entry
        )

    @contextmanager
    def _hydra(self, defaults: list[Any]) -> Iterator[None]:
        _Source.configs = self
        Plugins.instance().register(_Source)
        ConfigStore.instance().store(
            _ROOT, {"defaults": [_SELF, *defaults, *_WITHOUT_HYDRAS_OWN], "hydra": {"searchpath": ["grpo://"]}}
        )
        try:
            with hydra.initialize(config_path=None, version_base="1.3"):
                yield
        except RecursionError:
            raise UsageError("The config files include each other in a circle. Check their `defaults`.") from None
        except (HydraException, OmegaConfBaseException, ValueError) as error:
            if isinstance(cause := error.__cause__ or error, OmegaConfBaseException) and cause.full_key:
                raise UsageError(f"The value of {cause.full_key} cannot be resolved: {first_line(cause)}") from None
            message = str(error).partition("\nConfig search path")[0].strip()
            for name, level in self._levels.items():
                message = message.replace(name, level.origin) if name.endswith("/_level_") else message
            for name, folder in self._folders.items():
                message = message.replace(f"{name}/", f"{folder}/")
            raise UsageError(message) from None


def without_interpolation(text: str) -> str:
    """Text in which OmegaConf finds no interpolation: it reads `\\${` as `${`, and halves backslashes before."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def _escaped(key: str, value: Any) -> Any:
    """Free text stays as it is written."""
    if isinstance(value, list):
        return [_escaped(key, item) for item in value]
    would_resolve = isinstance(value, str) and "${" in value and is_free_text(key, value)
    return without_interpolation(value) if would_resolve else value


class _Source(ConfigSource):
    configs: ClassVar[Configs]  # Hydra makes its sources itself, from their addresses

    @staticmethod
    def scheme() -> str:
        return "grpo"

    def available(self) -> bool:
        return True

    def is_config(self, config_path: str) -> bool:
        return self.configs.has(config_path)

    def is_group(self, config_path: str) -> bool:
        return self.configs.find(config_path) is not None

    def load_config(self, config_path: str) -> ConfigResult:
        content, package = self.configs.node(config_path)
        return ConfigResult(self.provider, self.full_path(), OmegaConf.create(content), {"package": package})

    def list(self, config_path: str, results_filter: Any) -> builtins.list[str]:
        return [path.stem for path in (self.configs.find(config_path) or CONF).glob("*.yaml")]
