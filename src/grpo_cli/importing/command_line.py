"""Finds the training command in a shell script, and reads its arguments: verl's overrides, or TRL's flags."""

import contextlib
import json
import math
import re
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from grpo_cli.config.advice import their_setting, verl_name
from grpo_cli.config.keys import flatten
from grpo_cli.config.levels import split_commas
from grpo_cli.importing.shell import Command, commands_of
from grpo_cli.importing.shell_words import as_written, is_known
from grpo_cli.importing.source import Source, Unknown, shown
from grpo_cli.settings import as_list

_OVERRIDE = re.compile(r"(\+{0,2}|~)([A-Za-z_][\w.@/-]*)=(.*)", re.DOTALL)
_VERLS_OWN = re.compile(r"verl\.trainer\.main_ppo|(recipe\.)?dapo\.main_dapo")
_VERLS_CONFIGS = re.compile(r"(ppo|dapo)(_megatron)?_trainer(\.yaml)?")
_GPU_FLAGS = "num_processes", "nproc_per_node", "num_gpus"
_PRINTERS = "echo", "printf", "cat"


def from_shell(script: str, origin: str) -> Source | None:
    """The first command that trains, if there is one."""
    commands = [each for each in commands_of(script, origin) if each.words[0] not in _PRINTERS]
    strays = [each for each in commands if _OVERRIDE.fullmatch(each.words[0])]
    launches = [each for each in commands if each not in strays and (_is_verl(each) or _trl_program(each) is not None)]
    if not launches:
        return None
    first = launches[0]
    source = _verl(first.words) if _is_verl(first) else _trl(first.words, _trl_program(first) or 0)
    if len(launches) > 1:
        lines = ", ".join(dict.fromkeys(str(each.line) for each in launches))
        source.remarks.append(f"The file has {len(launches)} training commands (line {lines}). This is the first.")
    for stray in strays:
        keys = ", ".join(found[2] for found in map(_OVERRIDE.fullmatch, stray.words) if found)
        source.remarks.append(
            f"Line {stray.line} is no part of the command, since the line before does not end in a backslash. "
            f"So these are left out, as bash would leave them: {keys}."
        )
    for each in commands:
        if each.words[0] in ("source", ".") and each.words[1:] and not re.search("activate|conda", each.words[1]):
            source.remarks.append(f"Line {each.line} sources {as_written(each.words[1])}, which was not read.")
    return source


def _is_verl(command: Command) -> bool:
    keys = [found[2] for found in map(_OVERRIDE.fullmatch, command.words) if found]
    is_another_job = any(re.search(r"main_(generation|eval)|sft_trainer", word) for word in command.words)
    trains = any(key.startswith(("actor_rollout_ref.", "algorithm.")) for key in keys)
    return not is_another_job and (trains or any(map(_VERLS_OWN.fullmatch, command.words)))


def _verl(words: list[str]) -> Source:
    source = Source("verl")
    start = next(
        (at + 1 for at, word in enumerate(words[:-1]) if word == "-m"),
        next((at for at, word in enumerate(words) if word.endswith(".py")), 0),
    )
    if not _VERLS_OWN.fullmatch(words[start]):
        source.remarks.append(
            f"It runs {as_written(words[start])}, whose own code and defaults were not read. "
            "The defaults here are those of verl.trainer.main_ppo."
        )
    arguments = iter(words[start + 1 :])
    for word in arguments:
        if found := _OVERRIDE.fullmatch(word):
            source.added += [verl_name(found[2])] if found[1] == "+" else []
            for key, value in flatten({verl_name(found[2]): _hydra_value(found[3])}).items():
                source.values[key] = None if found[1] == "~" else value
        elif re.match(r"--config[-_]|-c[npd]$", word):
            flag, _, name = word.partition("=")
            name = name or next(arguments, "")
            if flag.endswith(("name", "cn")) and not _VERLS_CONFIGS.fullmatch(name):
                source.remarks.append(f"It starts from the config {as_written(name)}, whose settings were not read.")
        else:
            source.remarks.append(f"The argument {shown('', as_written(word))} was not read.")
    return source


def _hydra_value(text: str) -> Any:
    if not is_known(text):
        return Unknown(as_written(text))
    with contextlib.suppress(HydraException):
        override = OverridesParser.create().parse_override(f"key={text}") if _is_plain(text) else None
        if override and not override.is_sweep_override():
            return override.value()
    if re.fullmatch(r"\[[^][]*\]", text):  # which Hydra refuses for the ~ that stands for $HOME
        return [_hydra_value(each) for each in split_commas(text[1:-1])]
    return text


def _is_plain(text: str) -> bool:
    """Hydra's grammar has functions, which are not for us to call, and takes long over deep brackets."""
    return not re.match(r"\s*\w+\s*\(", text) and not re.search(r"[\[{]{8}", text)


def _trl_program(command: Command) -> int | None:
    """The place of the word after which TRL's flags begin: `grpo` or `rloo` after `trl`, or a script."""
    words = command.words
    for at, word in enumerate(words):
        if word in ("grpo", "rloo") and words[at - 1].endswith("trl"):
            return at
        if word.endswith(".py") or words[at - 1] == "-m":
            flags = _flags(words[at + 1 :]).keys()
            is_named = re.search("grpo|rloo|gspo", word) and any(map(their_setting, flags - {"config"}))
            has_config = re.search("grpo|rloo", word) and "config" in flags
            if is_named or has_config or flags & {"num_generations", "max_completion_length", "reward_funcs"}:
                return at
    return None


def _trl(words: list[str], program: int) -> Source:
    source = Source("trl", _flags(words[program + 1 :]), layers=["model_config"])
    source.layers += ["rloo"] if "rloo" in words[program] else []
    launcher = _flags(words[:program]) | {name: source.values.pop(name) for name in _GPU_FLAGS if name in source.values}
    if name := next((name for name in _GPU_FLAGS if name in launcher), None):
        # A launcher's last flag has the words after it among its values.
        counts = [as_list(launcher.get(each, 1))[0] for each in (name, "nnodes")]
        source.gpus = math.prod(counts) if all(type(each) is int and 0 < each < 10**6 for each in counts) else None
    if words[program] not in ("grpo", "rloo"):
        source.remarks.append(
            f"It runs {as_written(words[program])}, which was not read. That may build the prompts and the rewards."
        )
    return source


def _flags(words: list[str]) -> dict[str, Any]:
    """As transformers' parser reads them: `--name` alone is true, and several values are a list."""
    given: dict[str, list[str]] = {}
    values: list[str] = []
    for word in words:
        if found := re.fullmatch(r"--([\w-]+)(?:=(.*))?", word, re.DOTALL):
            values = given[found[1].replace("-", "_")] = [] if found[2] is None else [found[2]]
        else:
            values.append(word)
    flags: dict[str, Any] = {}
    for name, texts in given.items():
        if not texts:
            flags[name.removeprefix("no_")] = not name.startswith("no_")
        else:
            flags[name] = [_flag_value(text.rstrip(",")) for text in texts] if texts[1:] else _flag_value(texts[0])
    return flags


def _flag_value(text: str) -> Any:
    if not is_known(text):
        return Unknown(as_written(text))
    for read in int, float, json.loads:
        with contextlib.suppress(ValueError):
            return read(text)
    return {"true": True, "false": False, "None": None}.get(text if text == "None" else text.lower(), text)
