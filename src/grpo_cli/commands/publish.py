"""Publishes an export: its model card, and `--push` to the Hugging Face hub."""

import shlex
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import HfApi, get_token
from huggingface_hub.utils import validate_repo_id

from grpo_cli.config.keys import REWARD_ARGUMENT, Settings, has_tag, nest
from grpo_cli.environments.protocol import is_mcp_server
from grpo_cli.errors import RunError, UsageError
from grpo_cli.messages import counted, first_line
from grpo_cli.runs import history
from grpo_cli.runs.folder import RunFolder
from grpo_cli.settings import FREE_TEXT

_COMMIT = "Upload an export of grpo"
# An earlier export's weights would be loaded in place of the new ones, or together with them.
_WEIGHTS = ["adapter_config.json", "adapter_model.*", "config.json", "model*.safetensors*"]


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


def check_can_push(repository: str) -> None:
    """Refuses what is known to fail, before the export is made."""
    try:
        validate_repo_id(repository)
    except ValueError:
        raise UsageError(f"--push {repository} is no repository on the hub. Write OWNER/NAME.") from None
    if not get_token():
        raise UsageError("--push needs a token that may write. Run `hf auth login`, or set HF_TOKEN.")


def push(folder: Path, repository: str, public: bool) -> str:
    """Uploads the folder in one commit, and returns the repository's address. A new one is private unless asked."""
    hub, again = HfApi(), ["hf", "upload", repository, str(folder), *([] if public else ["--private"])]
    try:
        address = hub.create_repo(repository, private=not public, exist_ok=True)
        if not (obstacle := _obstacle(hub, address.repo_id, public)):
            again += [f"--delete={pattern}" for pattern in _WEIGHTS]
            hub.upload_folder(
                repo_id=address.repo_id, folder_path=folder, commit_message=_COMMIT, delete_patterns=_WEIGHTS
            )
    except Exception as error:
        raise RunError(
            f"The export is in {folder}, but it could not be pushed: {first_line(error)}\n"
            f"To try again: {shlex.join(again)}"
        ) from None
    if obstacle:
        raise UsageError(f"The export is in {folder}, but was not pushed, since {repository} {obstacle}")
    return str(address)


def _obstacle(hub: HfApi, repository: str, public: bool) -> str | None:
    """What a push would publish or delete that the user has not asked for, with the way out."""
    if not public and not hub.repo_info(repository).private:
        return "is public. Add --public, or name another repository."
    has_weights = any(fnmatch(name, pattern) for name in hub.list_repo_files(repository) for pattern in _WEIGHTS)
    if has_weights and all(commit.title != _COMMIT for commit in hub.list_repo_commits(repository)):
        return "holds a model that grpo did not push, and which the push would replace. Name another repository."
    return None
