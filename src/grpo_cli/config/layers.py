"""Reads one level of settings: a recipe, a `--config` file or the command line."""

import codecs
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

import yaml

from grpo_cli.config.keys import FIELDS, FREE_TEXT, PLUGIN_KEYS, Settings, flatten
from grpo_cli.config.presets import GROUPS
from grpo_cli.errors import UsageError, nearest

LIST_KEYS = ("reward.fn", "reward.weights", "sampler.server.urls")
_ADVICE = {
    "rollout.top_p": "Top-p would bias the gradient, so it is for evaluation only: eval.top_p.",
    "rollout.top_k": "Top-k would bias the gradient, so it is for evaluation only: eval.top_k.",
}
# Names from TRL and verl that spelling alone would not lead from.
_SYNONYMS = {
    "learning_rate": "train.lr",
    "num_generations": "rollout.group_size",
    "n": "rollout.group_size",
    "max_completion_length": "rollout.max_new_tokens",
    "max_steps": "train.steps",
    "output_dir": "run.dir",
    "epsilon": "algo.clip.low",
    "epsilon_high": "algo.clip.high",
}


@dataclass
class Layer:
    origin: str
    presets: dict[str, str] = field(default_factory=dict)
    values: Settings = field(default_factory=dict)

    def put(self, key: str, value: Any) -> None:
        if key in GROUPS and not isinstance(value, str):
            raise UsageError(f"{self.origin}: {key} takes a preset's name or a mapping of keys, not {value!r}.")
        if key not in GROUPS:
            check_key(key, self.origin)
        target = self.presets if key in GROUPS else self.values
        if target.setdefault(key, value) != value:
            raise UsageError(f"{self.origin} sets {key} twice, to {target[key]} and to {value}. Keep one.")


def check_key(key: str, origin: str) -> None:
    if key in FIELDS or key.startswith(tuple(f"{part}." for part in PLUGIN_KEYS)):
        return
    if key.split("/")[0].split(".")[0] == "hydra":
        raise UsageError(
            f"{origin}: hydra.* has no effect here. Use run.dir, -m and --index: see docs/configuration.md."
        )
    name = key.rpartition(".")[2]
    related = [known for known in FIELDS if known.endswith(f".{name}") or known.startswith(f"{key}.")]
    candidates = [_SYNONYMS[name]] if name in _SYNONYMS else related or [*FIELDS, *GROUPS]
    raise UsageError(f"{origin}: there is no setting {key}. {_ADVICE.get(key) or nearest(key, candidates)}")


def split_argument(argument: str) -> tuple[str, str]:
    key, equals, text = argument.partition("=")
    if not equals:
        raise UsageError(f"{argument!r} is not KEY=VALUE. Quote a value with spaces: 'data.instruction=Be brief.'")
    return key.lstrip("+"), text


def split_commas(text: str) -> list[str]:
    """Splits at the commas that are outside brackets and quotes."""
    parts = re.findall(r"""(?:\[[^\]]*\]|"[^"]*"|'[^']*'|[^,])+""", text)
    return [part.strip() for part in parts]


def _unquote(text: str) -> str:
    """Hydra users quote twice, out of habit."""
    quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" and text[0] not in text[1:-1]
    return text[1:-1] if quoted else text


def _parse_value(key: str, text: str) -> Any:
    """Text stays as typed, for the schema to convert. Hydra's grammar would refuse or alter paths and prompts."""
    if text == "null":
        return None
    if key in LIST_KEYS and text.startswith("[") and text.endswith("]"):
        return [_unquote(part) for part in split_commas(text[1:-1])]
    if "," in text and text == _unquote(text) and key not in FREE_TEXT:
        if key in LIST_KEYS:
            raise UsageError(f"Write a list in brackets, as '{key}=[{text}]', or add -m to sweep.")
        takes_text = key in FIELDS and str in (FIELDS[key].annotation, *get_args(FIELDS[key].annotation))
        if not takes_text and not text.startswith("[") and not Path(text).exists():
            raise UsageError(f"{key}={text} has several values. Add -m to sweep over them.")
    if key in FIELDS or key in GROUPS:
        return _unquote(text)
    return _load_yaml(text, key)  # a plug-in's own setting has no schema to convert it


def from_arguments(arguments: Sequence[str]) -> Layer:
    layer = Layer("the command line")
    for key, text in map(split_argument, arguments):
        if key not in GROUPS:
            check_key(key, layer.origin)
        layer.put(key, _parse_value(key, text))
    return layer


class _Loader(yaml.SafeLoader):
    """Reads 1e-5 as a number and 010 as text, and refuses a repeated key, of which YAML would keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)

    def construct_plain_integer(self, node: yaml.ScalarNode) -> int | str:
        return int(node.value) if re.fullmatch(r"-?(0|[1-9]\d*)", node.value) else node.value


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$"), "-+0123456789")
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_plain_integer)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)


def _load_yaml(text: str, origin: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, RecursionError) as error:
        detail = str(error).replace('in "<unicode string>", ', "")
        raise UsageError(f"{origin} is not valid YAML: {detail}") from None


def from_file(path: Path) -> Layer:
    try:
        raw = path.read_bytes()
        text = raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    tree = _load_yaml(text, str(path)) or {}
    if not isinstance(tree, dict):
        raise UsageError(f"{path} must be a mapping of settings, such as 'algo: dapo'.")
    layer = Layer(str(path))
    defaults = tree.pop("defaults", None) or []
    for entry in defaults if isinstance(defaults, list) else [defaults]:
        if entry == "_self_":
            continue
        if not isinstance(entry, dict):
            raise UsageError(f"{path}: write each entry of defaults as GROUP: NAME, not {entry!r}.")
        for group, name in entry.items():
            layer.put(str(group).removeprefix("override ").lstrip("/"), name)
    for key, value in flatten(tree).items():
        layer.put(key, value)
    return layer
