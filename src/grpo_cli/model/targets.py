"""Which layers of a model get an adapter, and what they are called."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from torch import nn
from transformers.pytorch_utils import Conv1D

from grpo_cli.errors import UsageError
from grpo_cli.messages import nearest
from grpo_cli.model.families import Trait, is_multimodal, traits_of
from grpo_cli.model.settings import ALL_LINEAR

T = TypeVar("T")
PEFT_PREFIX = "base_model.model."
# A small change to a router sends tokens to other experts, which moves the policy by a jump that no clip bounds.
_ROUTERS = {"gate", "router", "shared_expert_gate"}
# Their fused kernel reads the weights of `dt_proj` and `out_proj` itself, and would pass over an adapter.
_MAMBA_TYPES = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")
_OTHER_CLASSES_DECODER = re.compile(rf"{re.escape(PEFT_PREFIX)}(language_model\.)?model\.(?=layers\.)")


def linear_layers(model: Any) -> dict[str, Any]:
    """The language model's linear layers by their names, without the output layer."""
    head, within = model.get_output_embeddings(), model.get_decoder() if is_multimodal(model.config) else model
    own = {module for module in within.modules() if isinstance(module, nn.Linear | Conv1D) and module is not head}
    return {name: module for name, module in model.named_modules() if module in own}


def needs_full_names(model: Any) -> bool:
    """Whether PEFT would take `all-linear` or a short name to mean layers too that stay frozen here."""
    return is_multimodal(model.config) or bool(_left_alone(model.config))


def _left_alone(config: Any) -> set[str]:
    """The names of the language model's linear layers that get no adapter by default."""
    routers = _ROUTERS if Trait.EXPERTS in traits_of(config) else set()
    return routers | ({"dt_proj", "out_proj"} if config.model_type in _MAMBA_TYPES else set())


def chosen_layers(model: Any, targets: str | list[str]) -> list[str]:
    """The layers that `model.lora.targets` names: as in PEFT, by the ends of their names or by a regular expression."""
    layers = list(linear_layers(model))
    if targets == ALL_LINEAR:
        left_alone = _left_alone(model.config)
        return [name for name in layers if left_alone.isdisjoint(name.split("."))]
    chosen: set[str] = set()
    for target in [targets] if isinstance(targets, str) else targets:
        found = {name for name in layers if f".{name}".endswith(f".{target}")}
        if not found and isinstance(targets, str):
            found = _matching(target, layers)
        if not found:
            raise UsageError(f"model.lora.targets: {target} {_why_not_found(target, model, layers)}")
        chosen |= found
    return [name for name in layers if name in chosen]


def _matching(pattern: str, layers: list[str]) -> set[str]:
    try:
        return set(filter(re.compile(pattern).fullmatch, layers))
    except re.error as error:
        hint = f" For any characters, write .*: {pattern.replace('*', '.*')}" if pattern.startswith("*") else ""
        raise UsageError(f"model.lora.targets={pattern} is no regular expression: {error}.{hint}") from None


def _why_not_found(target: str, model: Any, layers: list[str]) -> str:
    kinds = list(dict.fromkeys(map(_kind, layers)))
    if "," in target:
        return f"is no layer. Write a list in brackets, as 'model.lora.targets=[{target}]'."
    choice = f"The layers that can be adapted are {', '.join(kinds)}."
    if any(f".{target}." in f".{name}." for name, _ in model.named_parameters(remove_duplicate=False)):
        frozen = "experts, a router that is no linear layer, embeddings, the output layer and a vision tower"
        return f"is not adapted: {frozen} stay frozen. {choice}"
    return f"names no layer. {choice} {nearest(target, [*kinds, ALL_LINEAR])}"


def _kind(layer: str) -> str:
    return layer.rpartition(".")[2]


def layers_of(matrices: Iterable[str]) -> list[str]:
    """The layers that an adapter's matrices, named as PEFT saves them, belong to."""
    names = (name.removeprefix(PEFT_PREFIX).partition(".lora_")[0] for name in matrices if ".lora_" in name)
    return list(dict.fromkeys(names))


def describe(matrices: Iterable[str], config: Any) -> str:
    """What an adapter is on, and what a user might expect it to be on that it is not, in a sentence or two."""
    layers = layers_of(matrices)
    kinds = ", ".join(f"{kind} ({count})" for kind, count in Counter(map(_kind, layers)).items())
    parts, frozen = {part for name in layers for part in name.split(".")}, []
    if Trait.EXPERTS in traits_of(config):
        frozen += [name for name, own in (("the router", _ROUTERS), ("the experts", {"experts"})) if not own & parts]
    if is_multimodal(config):
        frozen.append("all but the language model")
    return f"The adapter is on {kinds}." + (f" Frozen: {', '.join(frozen)}." if frozen else "")


def renamed_for(own: Iterable[str], tensors: Mapping[str, T]) -> dict[str, T]:
    """An adapter's tensors under the names of a multimodal checkpoint's own class. `own` has some such names.

    One that was trained on the text class, or under transformers 4, has the same layers under other names.
    """
    inside = next((name for name in own if "language_model." in name and ".layers." in name), None)
    if inside is None:
        return dict(tensors)
    decoder = PEFT_PREFIX + inside.removeprefix(PEFT_PREFIX).partition("layers.")[0]
    return {_OTHER_CLASSES_DECODER.sub(decoder, name): tensor for name, tensor in tensors.items()}
