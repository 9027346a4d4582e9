"""Publishes an export: its model card, and `--push` to the Hugging Face hub."""

import json
import os
import shlex
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import HfApi, get_token
from huggingface_hub.utils import validate_repo_id

from grpo_cli.config.keys import REWARD_ARGUMENT, Settings, is_free_text, nest
from grpo_cli.environments.protocol import is_mcp_server
from grpo_cli.errors import RunError, UsageError
from grpo_cli.messages import counted, first_line
from grpo_cli.reporting.console import basis_of
from grpo_cli.runs import history
from grpo_cli.runs.folder import RunFolder

_COMMIT = "Upload an export of grpo"
# An earlier export's weights would be loaded in place of the new ones, or together with them.
_WEIGHTS = ["adapter_config.json", "adapter_model.*", "config.json", "model*.safetensors*"]
_OTHER_WEIGHTS = ["*.safetensors", "*.bin", "*.gguf", "*.onnx", "*.pt", "*.pth"]
_USAGE = """## Use

`FOLDER` is where these files are. Their generation config ends a response where training did.

```python
{peft}from transformers import {auto_class}, AutoTokenizer, GenerationConfig

{loading}tokenizer, stops = AutoTokenizer.from_pretrained("FOLDER"), GenerationConfig.from_pretrained("FOLDER")
model.generation_config = stops
chat = [{{"role": "user", "content": "What is 12 + 7?"}}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
output = model.generate(**inputs, tokenizer=tokenizer, max_new_tokens=64)
```

"""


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
        f"| {at} | {result['accuracy']:.1%} | {'; '.join(basis_of(result))} |\n"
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
    if any(value is False for key, value in settings.items() if key.endswith("data.chat_template")):
        prompting += "With `data.chat_template: false` it continues plain text. "
    loading = f'model = {auto_class}.from_pretrained("{"FOLDER" if merge else shown["model.name"]}")\n'
    loading += "" if merge else 'model = PeftModel.from_pretrained(model, "FOLDER")\n'
    usage = _USAGE.format(peft="" if merge else "from peft import PeftModel\n", auto_class=auto_class, loading=loading)
    command = f"grpo train algo={algo}" if algo else "grpo train"
    stop = ""
    if settings.get("rollout.stop"):
        stop = "It ends at the strings of `rollout.stop`, for which transformers' `generate` needs `tokenizer=`. "
    return (
        f"---\n{yaml.safe_dump(header)}---\n\n# {run.path.name}\n\n"
        f"{'A model merged from' if merge else 'A LoRA adapter for'} `{shown['model.name']}`, trained for "
        f"{counted(step, 'step')} with `{command}`. Load {'it' if merge else 'the base'} with `{auto_class}`. "
        f"{prompting}{stop}The base model's licence applies.\n\n{table}{usage}"
        f"## Settings\n\n````yaml\n{yaml.safe_dump(nest(shown), sort_keys=False, allow_unicode=True)}````\n"
    )


def _is_set(name: str, settings: Settings) -> bool:
    return any(value for key, value in settings.items() if f".{key}".endswith(f".data.{name}"))


def _without_folders(key: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_without_folders(key, item) for item in value]
    if isinstance(value, str) and not is_free_text(key, value) and is_mcp_server(value):
        return "(a server)"
    is_path = isinstance(value, str) and value.startswith("/") and not is_free_text(key, value)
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
    if not ((folder / "README.md").is_file() and any(folder.glob("*.safetensors"))):
        raise UsageError(f"{folder} is no export. Write one with `grpo export RUN --to DIR`.")
    hub, again = HfApi(), ["grpo", "push", str(folder), repository, *["--public"] * public]
    try:
        address = hub.create_repo(repository, private=not public, exist_ok=True)
        if not (obstacle := _obstacle(hub, address.repo_id, public)):
            with _without_local_paths(folder) as clean:
                hub.upload_folder(
                    repo_id=address.repo_id, folder_path=clean, commit_message=_COMMIT, delete_patterns=_WEIGHTS
                )
    except Exception as error:
        raise RunError(
            f"The export is in {folder}, but it could not be pushed: {first_line(error)}\n"
            f"To try again: {shlex.join(again)}"
        ) from None
    if obstacle:
        raise UsageError(f"The export is in {folder}, but was not pushed, since {repository} {obstacle}")
    return str(address)


@contextmanager
def _without_local_paths(folder: Path) -> Iterator[Path]:
    """The export's files, where their configs have only the name of a base that lies in a folder."""
    with tempfile.TemporaryDirectory(prefix="grpo-push-") as links:
        for file in folder.iterdir():
            if file.name.endswith("config.json"):
                content = json.loads(file.read_bytes())
                content |= {
                    key: _without_folders(key, content[key]) for key in content if key.endswith(("_path", "_file"))
                }
                Path(links, file.name).write_text(json.dumps(content, indent=2))
            elif file.is_dir():
                shutil.copytree(file, Path(links, file.name), copy_function=os.symlink)
            else:
                Path(links, file.name).symlink_to(file)
        yield Path(links)


def _obstacle(hub: HfApi, repository: str, public: bool) -> str | None:
    """What a push would publish or delete that the user has not asked for, with the way out."""
    if not public and not hub.repo_info(repository).private:
        return "is public. Add --public, or name another repository."
    patterns = *_WEIGHTS, *_OTHER_WEIGHTS
    weights = [name for name in hub.list_repo_files(repository) if any(fnmatch(name, each) for each in patterns)]
    if weights and hub.list_repo_commits(repository)[0].title != _COMMIT:
        # Someone has committed since, which is no obstacle if they have left the weights alone.
        tree = (each for each in hub.list_repo_tree(repository, recursive=True, expand=True) if each.path in weights)
        if any(not each.last_commit or each.last_commit.title != _COMMIT for each in tree):
            return "holds a model that grpo did not push, and which the push would replace. Name another repository."
    return None
