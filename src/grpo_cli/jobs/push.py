"""`grpo export --push`: uploads an export to the Hugging Face hub."""

import shlex
from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import HfApi, get_token
from huggingface_hub.utils import validate_repo_id

from grpo_cli.errors import RunError, UsageError
from grpo_cli.messages import first_line

_COMMIT = "Upload an export of grpo"
# An earlier export's weights would be loaded in place of the new ones, or together with them.
_WEIGHTS = ["adapter_config.json", "adapter_model.*", "config.json", "model*.safetensors*"]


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
