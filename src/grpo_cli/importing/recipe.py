"""`grpo import FILE`: picks the reader for a file and the conversion for its trainer."""

import codecs
import re
from pathlib import Path
from typing import Any

from grpo_cli.config.advice import their_setting, verl_name
from grpo_cli.config.keys import flatten, nest
from grpo_cli.config.levels import load_yaml
from grpo_cli.errors import UsageError
from grpo_cli.importing.command_line import from_shell
from grpo_cli.importing.output import as_commented_yaml, one_line, printed_settings
from grpo_cli.importing.python import from_notebook, from_script
from grpo_cli.importing.source import Source, shown
from grpo_cli.importing.trl import from_trl
from grpo_cli.importing.verl import from_verl

_MOST_BYTES = 32 << 20  # a notebook holds its outputs
_NAMES = {"verl": "verl", "trl": "TRL"}
_OF_RL = "num_generations", "max_completion_length", "reward_funcs", "reward_model_name_or_path", "use_vllm"


def import_recipe(file: Path) -> dict[str, Any]:
    """Another trainer's recipe as our settings, with all that is lost on the way. The file is read, and never run."""
    file = file.expanduser()
    try:
        source = _source(file)
        imported = (from_verl if source.trainer == "verl" else from_trl)(source)
    except (RecursionError, MemoryError):  # the second is how Python's parser gives up
        raise UsageError(f"{file} is nested too deeply to be read. Save its settings in a file of their own.") from None
    trainer = "Unsloth and TRL" if "unsloth" in source.layers else _NAMES[source.trainer]
    title = f"Imported from {file.name}, with the defaults of {trainer} wherever ours differ."
    lists = "to_give", "no_equivalent", "differs", "without_effect", "machinery"
    return {
        "status": "ok",
        "source": source.trainer,
        "config": nest(printed_settings(imported)),
        **{name: [one_line(each) for each in getattr(imported, name)] for name in lists},
        "yaml": as_commented_yaml(imported, title),
    }


def _source(file: Path) -> Source:
    text = _text(file)
    readers = {".yaml": _from_yaml, ".yml": _from_yaml, ".py": from_script, ".ipynb": from_notebook}
    by_content = from_script if re.match(r"#!.*python", text) else from_shell
    if not (source := readers.get(file.suffix.lower(), by_content)(text, str(file))):
        raise UsageError(
            f"{file} holds no recipe of verl or TRL. Give a shell script that runs verl's trainer or `trl grpo`, "
            "a .yaml file of TRL's settings, or a .py or .ipynb file that builds a GRPOConfig or an RLOOConfig.\n"
            "If it only starts another script, import that one."
        )
    if source.trainer == "trl" and (config := source.values.pop("config", None)):
        _add_config(source, config, file)
    return source


def _text(file: Path) -> str:
    try:
        if file.stat().st_size > _MOST_BYTES:
            raise UsageError(
                f"{file} has over {_MOST_BYTES >> 20} MiB, which no recipe has. Clear a notebook's outputs."
            )
        raw = file.read_bytes()
        text = raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except OSError as error:
        raise UsageError(f"{file} cannot be read: {error.strerror}. Name a verl script or a TRL recipe.") from None
    except UnicodeDecodeError as error:
        line = raw[: error.start].count(b"\n") + 1
        raise UsageError(f"{file}, line {line} is not UTF-8 text. Save the file as UTF-8.") from None
    if "\0" in text:
        raise UsageError(f"{file} is not UTF-8 text. Save it as UTF-8.")
    return re.sub(r"\r+\n?", "\n", text)


def _from_yaml(text: str, origin: str, is_trls: bool = False) -> Source | None:
    try:
        tree = load_yaml(text, origin)
    except UsageError as error:  # without the lines that it quotes, which may hold a token
        raise UsageError(re.sub(r":\n {4}.*\n +\^", "", str(error))) from None
    if not isinstance(tree, dict):
        return None
    values = {str(name): value for name, value in tree.items()}
    if "actor_rollout_ref" in values:
        remarks = ["The files in its `defaults` were not read."] if values.pop("defaults", None) else []
        return Source("verl", {verl_name(key): value for key, value in flatten(values).items()}, remarks=remarks)
    is_recipe = is_trls or values.keys() & set(_OF_RL) or ("model_name_or_path" in values and "beta" in values)
    if not (is_recipe and any(map(their_setting, values))):
        return None
    is_rloo = values.keys() & {"normalize_advantages", "reward_clip_range"} or "rloo" in Path(origin).name.lower()
    remarks = ["It is read as a recipe for RLOO."] if is_rloo and not is_trls else []
    return Source("trl", values, ["model_config", *(["rloo"] if remarks else [])], remarks=remarks)


def _add_config(source: Source, config: Any, script: Path) -> None:
    """Puts the YAML file that a TRL command names below its flags. It is looked for here, and beside the script."""
    paths = (Path(config), script.parent / config) if isinstance(config, str) else ()
    path = next((each for each in paths if each.suffix in (".yaml", ".yml") and each.is_file()), None)
    if not (path and (below := _from_yaml(_text(path), str(path), is_trls=True))):
        raise UsageError(
            f"{script} takes its settings from --config {shown('', config)}, which is no recipe that can be found "
            "from here. Import that file, or run grpo import in the folder that the script is started from."
        )
    source.values = below.values | source.values
