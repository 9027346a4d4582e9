"""Refuses to continue a run under settings that would make it a different one."""

import hashlib
from typing import Any

from grpo_cli.config.compose import resolved_settings
from grpo_cli.config.keys import HOUSEKEEPING, Settings
from grpo_cli.config.schema import Config
from grpo_cli.errors import UsageError
from grpo_cli.system.plugins import source_file
from grpo_cli.rewards.builtin import BUILT_IN
from grpo_cli.runs.folder import RunFolder

# Length, memory, evaluation, sampler and logger settings; and where the data lies, since its content is compared.
MAY_CHANGE = (
    *HOUSEKEEPING,
    *("eval.", "sampler.", "train.steps", "algo.name", "reward.timeout"),
    *("data.train", "data.eval", "data.encoding", "data.prompt_column", "data.answer_column", "data.max_prompt_tokens"),
)


def code_hashes(config: Config) -> list[dict[str, str]]:
    """Of the files that hold the user's rewards, advantage and objective."""
    plugins = [value for key, value in resolved_settings(config).items() if key.endswith("._target_")]
    found = [source_file(target) for target in [*config.reward.fn, *plugins] if target not in BUILT_IN]
    return [{"file": str(path), "sha256": hashlib.sha256(path.read_bytes()).hexdigest()} for path in found if path]


def check_same_run(folder: RunFolder, config: Config, facts: dict[str, Any]) -> None:
    before, now, info = folder.settings(), resolved_settings(config), folder.info()
    differences = [
        f"{key}: {before[key]} -> {now.get(key)}"
        for key in before  # a key that the stored run lacks is newer than it, or follows from one that differs
        if not key.startswith(MAY_CHANGE) and _comparable(before, key) != _comparable(now, key)
    ]
    differences += [
        f"{key}: (not set) -> {now[key]}"
        for key in now
        if key not in before and key.count(".") > 1 and f"{key.rpartition('.')[0]}._target_" in now
    ]
    if info["data_fingerprint"] != facts["data_fingerprint"]:
        differences.append(
            f"data.train: its problems differ ({info['data_fingerprint']} -> {facts['data_fingerprint']})"
        )
    for old, new in zip(info["code"], facts["code"], strict=False):
        if old["sha256"] != new["sha256"]:
            differences.append(f"{new['file']}: the file has changed")
    if differences:
        raise UsageError(
            f"{folder.path} holds a run with other settings:\n  " + "\n  ".join(dict.fromkeys(differences)) + "\n"
            f"Restore them to resume (--config {folder.config_file} has them), or choose another run.dir."
        )


def _comparable(settings: Settings, key: str) -> Any:
    """A user's file may move: its function's name and its content are what count."""
    value = settings.get(key)
    if key == "reward.fn" or key.endswith("._target_"):
        return [str(target).rpartition("/")[2] for target in (value if isinstance(value, list) else [value])]
    return value
