"""Knows a run's base model by its content, so that its adapters are never put on other weights."""

import logging
from pathlib import Path
from typing import Any

from grpo_cli.config.schema import Model
from grpo_cli.errors import UsageError
from grpo_cli.model.base_files import identity
from grpo_cli.model.facts import ModelFacts, read_model_facts
from grpo_cli.model.quantisation import stored_bits
from grpo_cli.runs.checksums import ADAPTER, ADAPTER_CONFIG, CHECKSUMS, damage_to
from grpo_cli.runs.folder import RunFolder
from grpo_cli.runs.resuming import changed_base

log = logging.getLogger(__name__)


def facts_for(settings: Model, run: dict[str, Any], as_first_release: bool) -> ModelFacts:
    """The model's facts, at the hub's revision that a run began with if it is that run's model."""
    stored = run.get("base_model", {})
    return read_model_facts(
        settings, stored.get("revision") if stored.get("name") == settings.name else None, as_first_release
    )


def base_record(facts: ModelFacts) -> dict[str, Any]:
    """What run.json keeps of the base."""
    record = {"name": facts.name, "revision": facts.revision, **identity(facts)}
    return record | {"bits": bits} if (bits := stored_bits(facts.config)) else record


def check_origin(adapter: str | None, facts: ModelFacts) -> None:
    """Gives an adapter that is some run's checkpoint the checks that it would get as that run's."""
    if adapter and Path(adapter, CHECKSUMS).is_file():
        if damage := damage_to(Path(adapter), ADAPTER):
            raise UsageError(f"model.adapter: {damage}.")
        if damage_to(Path(adapter), ADAPTER_CONFIG):  # PEFT's users do edit it, as to scale an adapter down
            log.warning("%s/%s was changed after it was saved. It is read as it is now.", adapter, ADAPTER_CONFIG)
        if (run := RunFolder(Path(adapter).parent.parent)).info_file.is_file():
            check_same_base(run.info_if_readable(), facts, is_named=True)


def check_same_base(run: dict[str, Any], facts: ModelFacts, is_named: bool) -> None:
    """Refuses to put a run's checkpoint on another base, unless the user has named that base."""
    if "base_model" not in run or not (changes := list(changed_base(run["base_model"], base_record(facts)))):
        return
    message = "The run was trained on another base:\n  " + "\n  ".join(changes)
    if not is_named:
        raise UsageError(f"{message}\nRestore it, or name it with model.name (in `grpo export`, with --base).")
    log.warning("%s", message)
