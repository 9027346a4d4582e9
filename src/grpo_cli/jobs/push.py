"""`grpo export --push`: uploads an export to the Hugging Face hub."""

import shlex
from pathlib import Path

from huggingface_hub import HfApi, get_token
from huggingface_hub.utils import validate_repo_id

from grpo_cli.errors import RunError, UsageError
from grpo_cli.messages import first_line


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
    hub = HfApi()
    try:
        address = hub.create_repo(repository, private=not public, exist_ok=True)
        hub.upload_folder(
            repo_id=address.repo_id,
            folder_path=folder,
            commit_message="Upload an export of grpo",
            # An earlier export's weights would be loaded in place of these, or together with them.
            delete_patterns=["adapter_config.json", "adapter_model.*", "config.json", "model*.safetensors*"],
        )
    except Exception as error:
        again = shlex.join(["hf", "upload", repository, str(folder), *([] if public else ["--private"])])
        raise RunError(
            f"The export is in {folder}, but it could not be pushed: {first_line(error)}\nTo try again: {again}"
        ) from None
    return str(address)
