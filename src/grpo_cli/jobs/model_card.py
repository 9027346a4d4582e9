"""The README.md of an export: what the model is, how to prompt it, and how it was trained."""

from pathlib import Path
from typing import Any

import yaml

from grpo_cli.config.keys import has_tag
from grpo_cli.config.trees import REWARD_ARGUMENT, Settings, nest
from grpo_cli.environments.terms import is_mcp_server
from grpo_cli.messages import counted
from grpo_cli.runs import history
from grpo_cli.runs.folder import RunFolder
from grpo_cli.settings import FREE_TEXT


def model_card(run: RunFolder, settings: Settings, step: int, merge: bool, auto_class: str) -> str:
    """`settings` are the run's, as far as they are known. `auto_class` is what transformers loads the base with."""
    algo, base = settings.get("algo.name"), settings["model.name"]
    header = {
        "library_name": "transformers" if merge else "peft",
        "tags": ["reinforcement-learning", *filter(None, [algo])],
    }
    if not Path(base).is_absolute():  # the hub refuses a card whose base is a path
        header["base_model"] = base
    scores = "".join(
        f"| {at} | {result['accuracy']:.1%} | {result['problems']} |\n"
        for at, result in history.evaluations(run).items()
        if at in (0, step) and result["accuracy"] is not None
    )
    # A card gets published, so it leaves out this machine's folders and servers, and what may be a judge's key.
    shown = {
        key: _without_folders(key, value)
        for key, value in settings.items()
        if not key.startswith(("sampler.", "logger.")) and not REWARD_ARGUMENT.fullmatch(key)
    }
    table = f"| Step | Accuracy | Problems |\n|---|---|---|\n{scores}\n" if scores else ""
    if settings.get("model.quantization"):
        table += "It was trained on the base in 4 bits, so its accuracy on the full base may differ.\n\n"
    keys = [f"`data.{key}`" for key in ("system_prompt", "prompt_template", "instruction") if _is_set(key, settings)]
    prompting = f"Prompt it with the {' and '.join(keys)} below. " if keys else ""
    if any(value for key, value in settings.items() if key.rpartition(".")[2] in ("tools", "env")):
        prompting += "It was trained on episodes, with the `tools` or the `env` below, and expects their answers. "
    command = f"grpo train algo={algo}" if algo else "grpo train"
    stop = ""
    if settings.get("rollout.stop"):
        stop = "It ends at the strings of `rollout.stop`, for which transformers' `generate` needs `tokenizer=`. "
    return (
        f"---\n{yaml.safe_dump(header)}---\n\n# {run.path.name}\n\n"
        f"{'A model merged from' if merge else 'A LoRA adapter for'} `{shown['model.name']}`, trained for "
        f"{counted(step, 'step')} with `{command}`. Load {'it' if merge else 'the base'} with `{auto_class}`. "
        f"{prompting}{stop}The base model's licence applies.\n\n{table}"
        f"## Settings\n\n````yaml\n{yaml.safe_dump(nest(shown), sort_keys=False, allow_unicode=True)}````\n"
    )


def _is_set(name: str, settings: Settings) -> bool:
    return any(value for key, value in settings.items() if f".{key}".endswith(f".data.{name}"))


def _without_folders(key: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_without_folders(key, item) for item in value]
    if isinstance(value, str) and not has_tag(key, FREE_TEXT) and is_mcp_server(value):
        return "(a server)"
    is_path = isinstance(value, str) and value.startswith("/") and not has_tag(key, FREE_TEXT)
    return Path(value).name if is_path else value
