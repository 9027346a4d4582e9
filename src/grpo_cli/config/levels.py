"""Reads one level of settings, a file or the command line, into the form that Hydra composes.

Ours are a little freer than Hydra's own. A file may pick a preset as `algo: dapo`, and have dotted keys. A value on the
command line arrives as typed, where Hydra's grammar would refuse or alter paths and prompts. So the command line is a
level like any file, and only its choices of groups are Hydra's overrides.
"""

import contextlib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from grpo_cli.config.advice import check_key
from grpo_cli.config.keys import ARGUMENT, PLUGIN_KEYS, SETTINGS, Settings, flatten, is_free_text, is_under, setting_of
from grpo_cli.config.presets import CONF, GROUPS, group_of, presets
from grpo_cli.errors import UsageError
from grpo_cli.messages import nearest
from grpo_cli.settings import as_list

COMMAND_LINE, GLOBAL = "the command line", "_global_"
_SHORT_FOR = {"model": "name", "data": "train", "reward": "fn"}  # the key that GROUP=VALUE sets, if VALUE is no preset
_PACKAGE_HEADER = re.compile(r"(?:\s*#.*\n)*?\s*#\s*@package +(\S+)")
MOST_VALUES, MOST_NESTING = 10_000, 32
_NUMBER = r"-?\d+(?:\.\d*)?(?:[eE][-+]?\d+)?"


@dataclass
class Level:
    """What one file, or the command line, says."""

    origin: str
    values: Settings = field(default_factory=dict)  # below its package, until Hydra has said which that is
    package: str | None = GLOBAL  # Hydra's word for the section that it fills; None leaves that to Hydra
    includes: list[Any] = field(default_factory=list)  # the entries of its `defaults`, but for those in `choices`
    choices: dict[str, str | None] = field(default_factory=dict)  # of presets, by group or by a task's group
    places: dict[str, int] = field(default_factory=dict)  # how many includes come before a choice in its `defaults`
    deletions: list[str] = field(default_factory=list)  # as ~key
    at_most: Settings = field(default_factory=dict)  # bounds on what the presets set, whichever are chosen
    group: str | None = None  # of ours, if it is one's option
    is_preset: bool = False  # which lies below all that the user gives

    def find_choices(self, config_dirs: Sequence[Path]) -> None:
        """Takes each GROUP=NAME out of the values. A hub id, a path or file.py:name is short for one of the keys."""
        written, self.values = self.values, {}
        for key, value in written.items():
            if not (group := group_of(key)):
                self.values[key] = value
            elif value is None and key in self.deletions:
                self.choices[key] = None
            elif not isinstance(value, str) and not (group == "data" and isinstance(value, list)):
                raise UsageError(f"{self.origin}: {key} takes a preset's name or a mapping of keys, not {value!r}.")
            elif isinstance(value, str) and value in presets(group, config_dirs):
                self.choices[key] = value
            elif group in _SHORT_FOR and (isinstance(value, list) or _looks_like_a_source(value)):
                self.values[f"{key}.{_SHORT_FOR[group]}"] = value
            else:
                known = presets(group, config_dirs)
                raise UsageError(
                    f"{key}={value} is no preset. {nearest(str(value), known)}\n"
                    f"The choices are: {', '.join(known)}. --config-dir adds your own."
                )
        if str(name := self.values.get("algo.name")) in presets("algo", config_dirs):
            self.choices.setdefault("algo", name)


def _looks_like_a_source(name: str) -> bool:
    return bool(set(name) & set("/:@*")) or os.path.exists(name) or Path(name).suffix[1:].isalpha()


def from_file(path: Path, is_preset: bool = False) -> Level:
    """A preset's `defaults` are Hydra's as they stand. Any other file's may pick our presets without `override`."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None
    if not isinstance(tree := load_yaml(content, str(path)) or {}, dict):
        raise UsageError(f"{path} must be a mapping of settings, such as 'algo: dapo'.")
    header = _PACKAGE_HEADER.match(content.decode(yaml.reader.Reader(content).encoding).lstrip("\ufeff"))
    level = Level(str(path), package=header[1] if header else None, is_preset=is_preset)
    level.at_most = flatten(bounds) if isinstance(bounds := tree.pop("at_most", {}), dict) else {"at_most": bounds}
    for key, bound in level.at_most.items():
        if key not in SETTINGS or not isinstance(bound, int | float):
            raise UsageError(f"{path}: at_most maps settings to numbers, and {key}: {bound} is no such pair.")
    for entry in as_list(tree.pop("defaults", None) or []):
        for name, option in entry.items() if isinstance(entry, dict) else [(entry, None)]:
            group = str(name).removeprefix("override ").lstrip("/")
            if re.match(r"hydra\b", group):
                check_key(group, str(path))
            if isinstance(entry, dict) and group_of(group) and not is_preset:
                level.values[group] = option
                level.deletions += [group] if option is None else []
                level.places[group] = len(level.includes)
            else:
                level.includes.append({name: option} if isinstance(entry, dict) else entry)
    level.values |= flatten(tree)
    return level


def from_arguments(arguments: Sequence[str], config_dirs: Sequence[Path]) -> tuple[Level, list[str]]:
    """The level that the command line makes, and its overrides of the user's own groups. The last of a key wins."""
    level, of_groups = Level(COMMAND_LINE), {}
    for argument in arguments:
        key, text = split_argument(argument)
        if not (group_of(key) or setting_of(key)) and any(
            (root / key.partition("@")[0]).is_dir() for root in (CONF, *config_dirs)
        ):
            of_groups[key] = argument.replace("++", "+", 1)
        elif argument.startswith("~"):
            if text and not group_of(key):
                raise UsageError(f"{argument}: a key is removed whatever its value. Write ~{key}")
            level.values = {other: value for other, value in level.values.items() if not is_under(other, key)}
            level.values |= {key: None} if key in GROUPS else {}
            level.deletions.append(key)
        else:
            for each, value in flatten({key: _parse_value(key, text)}).items():
                level.values.pop(each, None)
                level.values[each] = value
    # Hydra would append a group after this level, whose values must win over it.
    appended = (split_argument(each) for each in of_groups.values() if each[0] == "+")
    level.includes = [{f"/{key}": _typed_list(text) or _unquote(text)} for key, text in appended]
    return level, [each for each in of_groups.values() if each[0] != "+"]


def split_argument(argument: str) -> tuple[str, str]:
    """The key, without Hydra's + or ~ before it, and the text of its value."""
    key, equals, text = argument.partition("=")
    if not equals and not re.fullmatch(r"~[\w.@-][\w./@-]*", argument):
        advice = "Quote a value with spaces: 'data.instruction=Be brief.'"
        if argument.endswith((".yaml", ".yml")):
            advice = f"For a file of settings, write --config {argument}"
        elif os.path.isfile(stored := os.path.join(argument, "config.yaml")):
            advice = f"To resume that run, write: grpo train --config {stored} run.dir={argument}"
        raise UsageError(f"{argument!r} is not KEY=VALUE. {advice}")
    return key.lstrip("+~"), text


def split_commas(text: str) -> list[str]:
    """Splits at the commas that are outside brackets, braces and quotes."""
    parts = re.findall(r"""(?:\[[^\]]*\]|\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\}|"[^"]*"|'[^']*'|[^,])+""", text)
    return [part.strip() for part in parts]


def _unquote(text: str) -> str:
    """Hydra users quote twice, out of habit."""
    quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" and text[0] not in text[1:-1]
    return text[1:-1] if quoted else text


def _typed_list(text: str) -> list[str] | None:
    """The members of a list that is typed in brackets; None for any other text."""
    is_list = text.startswith("[") and text.endswith("]")
    return [_unquote(part) for part in split_commas(text[1:-1])] if is_list else None


def _parse_value(key: str, text: str) -> Any:
    """Text stays as typed, for the schema to convert."""
    if text == "null":
        return None
    setting, group = setting_of(key), group_of(key)
    if re.fullmatch(r"\{(.*:.*)?\}", text, re.DOTALL) and (not setting or key in PLUGIN_KEYS):
        with contextlib.suppress(HydraException):
            return OverridesParser.create().parse_override(f"key={text}").value()
        with contextlib.suppress(UsageError):  # JSON has its keys in quotes, which Hydra refuses
            return load_yaml(text, key)
    is_a_plugins = not setting and key.startswith(PLUGIN_KEYS)  # which has no schema to convert it
    takes_list = setting.takes(list) if setting else group == "data"
    if takes_list and (listed := _typed_list(text)) is not None:
        return listed
    if ARGUMENT.fullmatch(key):
        return _parse_argument(key, text)
    if "," in text and text == _unquote(text) and not is_free_text(key, text) and len(split_commas(text)) != 1:
        takes_text = setting is not None and setting.takes(str) and not setting.takes(bool)
        if setting and takes_list and not takes_text:
            raise UsageError(f"Write a list in brackets, as '{key}=[{text}]', or add -m to sweep.")
        if (
            (setting or group or is_a_plugins)
            and not takes_text
            and not text.startswith("[")
            and not os.path.exists(text)
        ):
            raise _several_values(key, text)
    return load_yaml(text, key) if is_a_plugins else _unquote(text)


def _parse_argument(key: str, text: str) -> Any:
    """A number, a truth value or a list where it is written as one, and else text as it was typed."""
    if re.fullmatch(rf"{_NUMBER}(,{_NUMBER})+", text):
        raise _several_values(key, text)
    if re.fullmatch(rf"{_NUMBER}|(?i:true|false)|\[.*\]", text, re.DOTALL):
        with contextlib.suppress(UsageError):  # prose may begin and end with brackets
            return load_yaml(text, key)
    return _unquote(text)


def _several_values(key: str, text: str) -> UsageError:
    return UsageError(f"{key}={text} has several values. Add -m to sweep over them.")


class _Loader(yaml.SafeLoader):
    """Reads 1e-5 as a number and 010 as text, and refuses a repeated key, of which YAML would keep the last."""

    def construct_document(self, node: yaml.Node) -> Any:
        """Aliases are counted as often as they are used, which takes no time if it stops at the limit."""
        level, count = [node], 0
        for _ in range(MOST_NESTING):
            nested = [each for each in level if isinstance(each, yaml.CollectionNode)]
            if not nested:
                return super().construct_document(node)
            if (count := count + sum(len(each.value) for each in nested)) > MOST_VALUES:
                break
            level = [item[1] if isinstance(item, tuple) else item for each in nested for item in each.value]
            if any(
                isinstance(item, tuple) and not isinstance(item[0], yaml.ScalarNode)
                for each in nested
                for item in each.value
            ):
                raise yaml.MarkedYAMLError(problem="a key must be plain text", problem_mark=node.start_mark)
        raise UsageError(
            f"has over {MOST_VALUES:,} values or {MOST_NESTING} levels once its aliases are written out, which is the "
            "limit for a config. An alias may not refer to itself."
        )

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)

    def construct_plain_integer(self, node: yaml.ScalarNode) -> int | str:
        return int(node.value) if re.fullmatch(r"-?(0|[1-9]\d*)", node.value) else node.value


class _Dumper(yaml.SafeDumper):
    """Puts a text such as 1e5 in quotes, which would otherwise be read back as a number."""


for _side in _Loader, _Dumper:
    _side.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$"), "-+0123456789")
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_plain_integer)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)


def as_yaml(tree: dict[str, Any], allow_unicode: bool = True) -> str:
    """Settings as a file that `from_file` reads back."""
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=allow_unicode)


def load_yaml(source: str | bytes, origin: str) -> Any:
    """From bytes, YAML reads UTF-8 and UTF-16, with or without UTF-8's byte-order mark."""
    try:
        return yaml.load(source, _Loader)
    except UsageError as error:
        raise UsageError(f"{origin} {error}") from None
    except yaml.reader.ReaderError as error:
        raise UsageError(f"{origin} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from None
    except (yaml.YAMLError, RecursionError) as error:
        detail = re.sub(r'in "<\w+ string>", ', "", str(error))
        raise UsageError(f"{origin} is not valid YAML: {detail}") from None
