"""Knows a run's base model, data and code by their content, so that it never goes on with others."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from grpo_cli.data.settings import DataSettings
from grpo_cli.data.sources import source_hash
from grpo_cli.errors import UsageError
from grpo_cli.messages import first_line
from grpo_cli.model.facts import ModelFacts, file_of, identity, load_base, read_model_facts
from grpo_cli.model.quantisation import stored_bits
from grpo_cli.model.settings import ModelSettings
from grpo_cli.runs.folder import RunFolder
from grpo_cli.runs.integrity import ADAPTER, ADAPTER_CONFIG, CHECKSUMS, damage_to
from grpo_cli.runs.resuming import changed_base
from grpo_cli.system.files import file_hash
from grpo_cli.system.plugins import source_file
from grpo_cli.tasks.loading import LoadedTask

log = logging.getLogger(__name__)


def facts_for(settings: ModelSettings, run: dict[str, Any], template: str | None = None) -> ModelFacts:
    """The model's facts, at the hub's revision that a run began with if it is that run's model."""
    stored = run.get("base_model", {})
    return read_model_facts(settings, stored.get("revision") if stored.get("name") == settings.name else None, template)


def base_record(facts: ModelFacts) -> dict[str, Any]:
    """What run.json keeps of the base."""
    record = {"name": facts.name, "revision": facts.revision, **identity(facts)}
    return record | {"bits": bits} if (bits := stored_bits(facts.config)) else record


def data_record(task: LoadedTask, settings: DataSettings) -> dict[str, Any]:
    """What run.json keeps of a task's training data."""
    return {
        "data_fingerprint": task.fingerprint,
        "data_hash": source_hash(settings.train or [], "train"),
        "held_out": task.held_out is not None,
        "held_out_rows": task.held_out or {},
        "held_out_questions": " ".join(sorted({each for own in task.held_out_questions for each in own})),
        "in_the_test": sorted(task.in_the_test),
        "tools": [*task.multi_turn.environment.schemas.values()] if task.multi_turn else [],
    }


def code_record(targets: Iterable[str], tasks: Iterable[LoadedTask]) -> dict[str, Any]:
    """Hashes of the files with the user's rewards, advantage, objective and tools, and of those that they import."""
    named, imported = [file for file in map(source_file, targets) if file], dict[str, str]()
    for task in tasks:
        imported |= task.scorer.source_files
        imported |= task.multi_turn.environment.description.source_files if task.multi_turn else {}
    others = sorted(imported.keys() - map(str, named))
    return {
        "code": [{"file": str(file), "sha256": file_hash(file)} for file in named],
        "imported_code": [{"file": file, "sha256": imported[file]} for file in others],
    }


def check_origin(adapter: str | None, facts: ModelFacts) -> None:
    """Checks what a new run starts from. An adapter that is some run's checkpoint is checked as that run's."""
    if facts.revision and not adapter and file_of(facts.name, ADAPTER_CONFIG, facts.revision):
        raise UsageError(
            f"{facts.name} holds an adapter beside its weights. To start from it, add model.adapter={facts.name}"
        )
    if adapter and Path(adapter, CHECKSUMS).is_file():
        if damage := damage_to(Path(adapter), ADAPTER):
            raise UsageError(f"model.adapter: {damage}.")
        if damage_to(Path(adapter), ADAPTER_CONFIG):  # PEFT's users do edit it, as to scale an adapter down
            log.warning("%s/%s was changed after it was saved. It is read as it is now.", adapter, ADAPTER_CONFIG)
        if run := RunFolder.of_checkpoint(adapter):
            info = run.info_if_readable()
            check_same_base(info, facts, is_named=info.get("base_model", {}).get("name") != facts.name)


def check_same_base(run: dict[str, Any], facts: ModelFacts, is_named: bool) -> None:
    """Refuses to put a run's checkpoint on another base, unless the user has named that base in place of its own."""
    if "base_model" not in run or not (changes := list(changed_base(run["base_model"], base_record(facts)))):
        return
    message = "The run was trained on another base:\n  " + "\n  ".join(changes)
    if not is_named:
        raise UsageError(f"{message}\nRestore it, or name a copy with model.name (in `grpo export`, with --base).")
    log.warning("%s", message)


def check_was_quantised_from(stored: dict[str, Any], full: ModelFacts, settings: ModelSettings) -> None:
    """Refuses a full base that a run's quantised checkpoint was not made from.

    No hash shows that. But the embeddings are not quantised, and they tell even a model from its own fine-tuning.
    """
    for change in changed_base(
        stored | {"weights": None, "config": None, "revision": None}, base_record(full), "--base"
    ):
        log.warning("%s from the run's. The export has the full base's.", change)
    try:
        quantised = read_model_facts(replace(settings, name=stored["name"], revision=stored["revision"], adapter=None))
        trained_on = load_base(quantised, device_map="cpu").get_input_embeddings().weight.float()
    except UsageError as error:
        log.warning("Nothing shows that %s is the full base of this run. %s", full.name, first_line(error))
        return
    named = load_base(full).get_input_embeddings().weight.float()
    # Within bfloat16's rounding, since either may have been held in it.
    if named.shape != trained_on.shape or not torch.allclose(named, trained_on, rtol=2**-7, atol=1e-6):
        raise UsageError(
            f"{stored['name']} was not quantised from {full.name}: their embeddings differ.\n"
            "Name the model that it was made from with --base, or leave --base out to export on the quantised one."
        )
