"""`grpo fetch`: downloads the model and the data, for nodes that have no internet."""

from pathlib import Path
from typing import Any

from huggingface_hub import constants, list_repo_files, snapshot_download

from grpo_cli.config.root import Config
from grpo_cli.data.sources import parts_of, read_rows, source_name
from grpo_cli.errors import UsageError
from grpo_cli.messages import first_line


def _download(name: str | None, revision: str | None) -> list[str]:
    """The name, if it is that of a model on the hub, which is then in the cache."""
    if not name or Path(name).exists():
        return []
    try:
        # Only the top folder: repositories often carry the same weights again in other formats.
        wanted = [file for file in list_repo_files(name, revision=revision) if "/" not in file]
        if any(file.endswith(".safetensors") for file in wanted):
            wanted = [file for file in wanted if not file.endswith((".bin", ".h5", ".msgpack", ".gguf", ".pth"))]
        snapshot_download(name, revision=revision, allow_patterns=wanted)
    except Exception as error:
        raise UsageError(f"{name} could not be downloaded: {first_line(error)}") from None
    return [name]


def fetch(config: Config) -> dict[str, Any]:
    fetched = []
    for name, revision in (config.model.name, config.model.revision), (config.model.adapter, None):
        fetched += _download(name, revision)
    if (teacher := config.algo.teacher) and not config.algo.teacher_is_served:
        from grpo_cli.model.adapters import base_of  # which needs torch

        fetched += _download(teacher, None)
        if base := base_of(teacher):
            fetched += _download(base["name"], base["revision"])
    for name in dict.fromkeys(vars(task.reward)["model"] for task in config.mix.values()):
        fetched += _download(name, None)
    for data in (task.data for task in config.mix.values()):
        for source, split in (data.train, "train"), (data.eval, "test"):
            if source:
                for part in parts_of(source, split):
                    next(read_rows(part, split, data.encoding), None)
                fetched.append(source_name(source))
    return {"status": "finished", "fetched": fetched, "cache": constants.HF_HOME}
