"""A run's whole state: copied after each step, written atomically, and read without running pickled code."""

import json
import shutil
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from transformers import GenerationConfig

from grpo_cli.errors import RunError, UsageError
from grpo_cli.messages import first_line
from grpo_cli.model.adapters import Shapes, save_tensors, shape_mismatch, write_adapter
from grpo_cli.model.devices import to_host
from grpo_cli.model.facts import ModelFacts
from grpo_cli.model.model import Model, Role
from grpo_cli.model.targets import renamed_for
from grpo_cli.runs import migrate
from grpo_cli.runs.integrity import ADAPTER, CRITIC, OPTIMIZER, PROGRESS, REFERENCE, damage_to, write_checksums
from grpo_cli.system import files
from grpo_cli.training.loop import Progress
from grpo_cli.training.trainer import Trainer

# The state is in a subfolder, since some loaders take every safetensors file beside an adapter for part of it.
_FILES: dict[Role, str] = {"policy": ADAPTER, "critic": CRITIC, "reference": REFERENCE}
_UNREADABLE = (OSError, ValueError, KeyError, SafetensorError)


@dataclass(frozen=True)
class Snapshot:
    """The last whole step, so that a stop between two updates has something consistent to save."""

    progress: Progress
    weights: dict[Role, dict[str, Tensor]]
    optimizer: dict[str, Tensor]


def take_snapshot(progress: Progress, trainer: Trainer) -> Snapshot:
    """Copies the adapters and the optimisers' moments to the host."""
    model = trainer.actor.batcher.model
    weights = {role: to_host(model.weights(role)) for role in _FILES if model.has(role)}
    moments = {
        f"{optimiser.role}/{name}/{key}": value
        for optimiser in trainer.optimisers
        for name, parameter in model.weights(optimiser.role).items()
        for key, value in optimiser.adamw.state.get(parameter, {}).items()
    }
    return Snapshot(progress, weights, to_host(moments))


def save(snapshot: Snapshot, target: Path, model: Model, facts: ModelFacts | None = None) -> None:
    """Writes a checkpoint, with the tokenizer if it is not the base's. It gets its name once all of it is on disk."""
    partial = target.with_name(f".{target.name}.partial")
    try:
        write_adapter(partial, model, snapshot.weights["policy"])
        # On one line, since it may hold a million tokens of a standing pool.
        files.write_rows(partial / PROGRESS, [{"format_version": migrate.FORMAT} | vars(snapshot.progress)])
        for role, tensors in snapshot.weights.items():
            if role != "policy":
                save_tensors(tensors, partial / _FILES[role])
        save_tensors(snapshot.optimizer, partial / OPTIMIZER)
        if facts and facts.has_adapters_tokenizer:
            facts.tokenizer.save_pretrained(partial)
            GenerationConfig(eos_token_id=facts.stop_ids).save_pretrained(partial)
        write_checksums(partial)
        files.publish(partial, target)
    except OSError as error:
        shutil.rmtree(partial, ignore_errors=True)
        way_out = "Free some disk space" if files.is_out_of_space(error) else "Check the file system"
        raise RunError(
            f"{target} could not be written: {first_line(error)}\n"
            f"Earlier checkpoints are whole. {way_out}, and run the same command to resume."
        ) from None


def restore(source: Path, trainer: Trainer, may_lack: Collection[Role] = ()) -> Progress:
    """Loads a checkpoint into the adapters and the optimisers. A role that it may lack then stays as it began."""
    model = trainer.actor.batcher.model
    try:
        progress = migrate.progress(json.loads((source / PROGRESS).read_text()), source)
        for role, file in _FILES.items():
            if model.has(role) and (role not in may_lack or (source / file).exists()):
                load_adapter_of(role, source, model)
        states: dict[tuple[str, str], dict[str, Tensor]] = {}
        for key, tensor in renamed_for(model.weights("policy"), load_file(source / OPTIMIZER)).items():
            owner, name, moment = key.split("/")
            states.setdefault((owner, name), {})[moment] = tensor.clone()
    except _UNREADABLE as error:
        raise RunError(
            f"{source} is damaged: {first_line(error)}\nMove it away to resume from an earlier one."
        ) from None
    for optimiser in trainer.optimisers:
        role = optimiser.role
        own = {place: states[role, name] for place, name in enumerate(model.weights(role)) if (role, name) in states}
        optimiser.adamw.load_state_dict(optimiser.adamw.state_dict() | {"state": own})
    return Progress(progress["step"], progress["num_tokens"], progress["collector"], progress["backlog"])


def read_critic(checkpoint: str, adapter: Shapes) -> dict[str, Tensor]:
    """The critic that `algo.critic.init` names, if it has the shapes of this run's adapter."""
    file = Path(checkpoint, CRITIC)
    if not file.is_file():
        raise UsageError(
            f"algo.critic.init={checkpoint} holds no critic. Name RUN/checkpoints/step-N of a run with one."
        )
    if damage := damage_to(Path(checkpoint), CRITIC):
        raise UsageError(f"algo.critic.init: {damage}.")
    return _fitting(file, adapter, f"algo.critic.init={checkpoint}")


def check_fits(checkpoint: Path, adapter: Shapes) -> None:
    """Refuses to fork a checkpoint onto a model of another shape."""
    _fitting(checkpoint / ADAPTER, adapter, f"--from {checkpoint}")


def _fitting(file: Path, adapter: Shapes, name: str) -> dict[str, Tensor]:
    tensors = migrate.tensors(load_file(file), adapter)
    if fault := shape_mismatch({key: tuple(each.shape) for key, each in tensors.items() if "lora_" in key}, adapter):
        raise UsageError(f"{name} does not fit: {fault}.")
    return tensors


def load_adapter_of(role: Role, source: Path, model: Model) -> None:
    """Puts one of a checkpoint's adapters in place of the model's."""
    model.load_weights(role, migrate.tensors(load_file(source / _FILES[role]), model.weights(role)))
