"""Expands `-m` arguments into jobs."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from grpo_cli.config.keys import is_free_text
from grpo_cli.config.levels import split_argument, split_commas
from grpo_cli.errors import UsageError
from grpo_cli.messages import first_line
from grpo_cli.redaction import concealed
from grpo_cli.seeds import derive_seed


@dataclass(frozen=True)
class Job:
    name: str  # its folder
    arguments: list[str]  # without run.dir


def expand(arguments: Sequence[str]) -> list[Job]:
    """Every combination, with the last key changing fastest, as in Hydra."""
    axes: dict[str, list[str]] = {}
    for argument in arguments:
        (key, text), written = split_argument(argument), argument.partition("=")[0]
        axes.pop(key, None)
        axes[key] = [argument] if argument[0] == "~" else [f"{written}={value}" for value in _choices(key, text)]
    axes.pop("run.dir", None)
    jobs = []
    for chosen in itertools.product(*axes.values()):
        swept = [each.lstrip("+") for each, choices in zip(chosen, axes.values(), strict=True) if len(choices) > 1]
        jobs.append(Job(_folder_name(swept), list(chosen)))
    return jobs


def _choices(key: str, text: str) -> list[str]:
    if is_free_text(key, text):
        return [text]
    if text.startswith("glob("):
        raise UsageError(f"{key}={text}: glob() is not supported. List the options, as in {key}=a,b")
    if not re.fullmatch(r"(range|choice)\(.*\)", text):
        return list(dict.fromkeys(split_commas(text))) or [text]
    try:
        return list(OverridesParser.create().parse_override(f"{key}={text}").sweep_string_iterator())
    except HydraException as error:
        raise UsageError(f"{key}={text} is no sweep: {first_line(error)}") from None


def _folder_name(swept: list[str]) -> str:
    values, pairs = ",".join(swept) or "job", (each.partition("=") for each in swept)
    shown = ",".join(key + equals + concealed(key.rpartition(".")[2], text) for key, equals, text in pairs)
    safe = re.sub(r"[^\w=,.+-]", "_", shown or "job")
    # A name that had to change gets a hash, so that two values never share a folder.
    return safe if safe == values and len(safe) <= 120 else f"{safe[-120:]}-{derive_seed(values) % 16**6:06x}"
