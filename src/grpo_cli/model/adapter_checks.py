"""Refuses an adapter that cannot be trained or does not fit its base, from shapes alone: no base weights load."""

import torch

from grpo_cli.config.schema import ModelSettings
from grpo_cli.errors import UsageError
from grpo_cli.messages import first_line
from grpo_cli.model.adapters import MERGE_INSTEAD, lora_config, read_adapter, with_adapter
from grpo_cli.model.classes import without_weights
from grpo_cli.model.facts import ModelFacts, check_needs_no_code
from grpo_cli.model.targets import renamed_for

Shapes = dict[str, tuple[int, ...]]


def adapter_shapes(settings: ModelSettings, facts: ModelFacts) -> Shapes:
    """The shape of each of the policy's matrices, by the name that PEFT saves it under."""
    config = lora_config(settings)
    try:
        with torch.device("meta"):
            model = with_adapter(without_weights(facts.config, facts.trust_remote_code), config, settings)
    except UsageError:
        raise
    except Exception as error:
        check_needs_no_code(facts.name, error)
        whose = f"model.adapter={settings.adapter}" if settings.adapter else "A LoRA adapter"
        raise UsageError(f"{whose} cannot be put on {facts.name}: {first_line(error)}") from None
    every = {name.replace(".default.", "."): tuple(each.shape) for name, each in model.named_parameters()}
    shapes = {name: shape for name, shape in every.items() if "lora_" in name}
    if settings.adapter:
        _check_fit(settings.adapter, shapes, model.get_input_embeddings().weight.shape[0])
    return shapes


def _check_fit(adapter: str, expected: Shapes, vocabulary: int) -> None:
    matrices, copies = read_adapter(adapter)
    if any("lora_embedding" in name for name in expected):
        raise UsageError(f"model.adapter={adapter} adapts the embeddings, which cannot be trained. {MERGE_INSTEAD}")
    for name, tensor in copies.items():
        if len(tensor) != vocabulary and tensor.dim() == 2:
            raise UsageError(
                f"model.adapter={adapter} was trained with added tokens: its {name.removeprefix('base_model.model.')} "
                f"has {len(tensor)} rows, and the base's {vocabulary}. {MERGE_INSTEAD}"
            )
    if fault := shape_mismatch({name: tuple(tensor.shape) for name, tensor in matrices.items()}, expected):
        raise UsageError(f"The adapter {adapter} does not fit model.name: {fault}. Name the base that it was made for.")


def shape_mismatch(found: Shapes, expected: Shapes) -> str | None:
    """The first difference between saved tensors and the parameters that should take them."""
    found = renamed_for(expected, found)
    for name in sorted(found.keys() | expected.keys()):
        if name not in found or name not in expected:
            return f"it lacks {name}" if name in expected else f"the model has no place for {name}"
        if found[name] != expected[name]:
            return f"{name} is {list(found[name])}, and should be {list(expected[name])}"
    return None
