"""What is particular to a family of models: the class that it loads as, and what it needs of the packed pass.

The table holds what the short check at start-up could not show.
"""

import copy
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import torch
from torch import nn
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText

RECURRENT_LAYER_TYPES = ("linear_attention", "conv")
_ATTENTION_LAYER_TYPES = ("full_attention", "sliding_attention")


class Trait(StrEnum):
    """What a model may have beyond dense layers in which every token attends to all earlier ones."""

    WINDOW = "a sliding window"  # kernels/attention.py
    SOFTCAP = "soft-capped logits"  # kernels/attention.py and kernels/head.py
    SINKS = "attention sinks"  # kernels/attention.py
    EXPERTS = "experts"  # they treat each token alone, so they need only the right layers adapted: targets.py
    RECURRENCE = "recurrent layers"  # kernels/recurrent.py


@dataclass(frozen=True)
class Family:
    traits: frozenset[Trait]
    recurrent_layer: str | None = None  # its name in a decoder layer


def _family(*traits: Trait, recurrent_layer: str | None = None) -> Family:
    return Family(frozenset([*traits, Trait.RECURRENCE] if recurrent_layer else traits), recurrent_layer)


# By the `model_type` of the language model. Each is tested against its own plain pass. A model that is not here takes
# the packed path if it has none of the traits but experts, and passes the check at start-up.
FAMILIES = {
    "qwen2": _family(Trait.WINDOW),
    "qwen3": _family(Trait.WINDOW),
    "phi3": _family(Trait.WINDOW),
    "mistral": _family(Trait.WINDOW),
    "ministral": _family(Trait.WINDOW),
    "olmo3": _family(Trait.WINDOW),
    "gemma2": _family(Trait.WINDOW, Trait.SOFTCAP),
    "gemma3_text": _family(Trait.WINDOW, Trait.SOFTCAP),
    "mixtral": _family(Trait.WINDOW, Trait.EXPERTS),
    "qwen3_moe": _family(Trait.WINDOW, Trait.EXPERTS),
    "gpt_oss": _family(Trait.WINDOW, Trait.SINKS, Trait.EXPERTS),
    "qwen3_5_text": _family(recurrent_layer="linear_attn"),
    "qwen3_5_moe_text": _family(Trait.EXPERTS, recurrent_layer="linear_attn"),
    "qwen3_next": _family(Trait.EXPERTS, recurrent_layer="linear_attn"),
    "lfm2": _family(recurrent_layer="conv"),
    "lfm2_moe": _family(Trait.EXPERTS, recurrent_layer="conv"),
}
_UNLISTED = _family(Trait.EXPERTS)


def _any_of(config: Any, *names: str) -> bool:
    return any(getattr(config, name, None) for name in names)


def layer_types(config: Any) -> list[str]:
    return list(getattr(config.get_text_config(), "layer_types", None) or [])


def traits_of(config: Any) -> set[Trait]:
    """The traits that a transformers config shows."""
    text, kinds = config.get_text_config(), set(layer_types(config))
    window, context = getattr(text, "sliding_window", None), getattr(text, "max_position_embeddings", None)
    shown = {
        Trait.WINDOW: "sliding_attention" in kinds if kinds else window and window < (context or 1 << 30),
        Trait.SOFTCAP: _any_of(text, "final_logit_softcapping", "attn_logit_softcapping"),
        Trait.EXPERTS: _any_of(text, "num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"),
        Trait.RECURRENCE: kinds.intersection(RECURRENT_LAYER_TYPES)
        or _any_of(text, "state_size", "mamba_d_state", "conv_kernel", "lru_width"),
    }
    return {trait for trait, is_shown in shown.items() if is_shown}


def position_switch(config: Any) -> int | None:
    """The length beyond which a batch's longest row changes the position encoding of all rows, if there is one."""
    text = config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return rope.get("original_max_position_embeddings") or text.max_position_embeddings
    return text.max_position_embeddings if rope.get("rope_type") == "dynamic" else None


def why_not_packed(config: Any) -> str | None:
    """Why the packed pass would be wrong for this model, or None if nothing is known against it."""
    text = config.get_text_config()
    if unknown := set(layer_types(config)).difference(_ATTENTION_LAYER_TYPES, RECURRENT_LAYER_TYPES):
        return f"it has {', '.join(sorted(unknown))} layers"
    if unproven := traits_of(config) - FAMILIES.get(text.model_type, _UNLISTED).traits:
        return f"it has {' and '.join(sorted(unproven))}, which the packed path does not know for {text.model_type}"
    if _any_of(text, "kv_lora_rank"):
        return "it has latent attention"
    if position_switch(config):
        return "its position encoding depends on the length of the batch"
    return None


def has_flash_attention(config: Any) -> bool:
    """Whether FlashAttention can score every layer. It knows neither a cap nor sinks, nor heads wider than 256."""
    text = config.get_text_config()
    has_sinks = Trait.SINKS in FAMILIES.get(text.model_type, _UNLISTED).traits
    return not (has_sinks or _any_of(text, "attn_logit_softcapping") or (getattr(text, "head_dim", 0) or 0) > 256)


def plain_attention(config: Any) -> str | None:
    """The attention for the model's own pass, where transformers' default would leave out the cap on its scores."""
    return "eager" if _any_of(config.get_text_config(), "attn_logit_softcapping") else None


def recurrent_layers(decoder: Any, config: Any) -> list[nn.Module]:
    name = FAMILIES.get(config.get_text_config().model_type, _UNLISTED).recurrent_layer
    return [getattr(layer, name) for layer in decoder.layers if hasattr(layer, name)] if name else []


def is_multimodal(config: Any) -> bool:
    """Whether the language model is only a part of the checkpoint, beside a vision tower or the like."""
    return config.get_text_config() is not config


def auto_class(config: Any) -> Any:
    """The checkpoint's own class, so that an adapter has its names, and a merge keeps all of its parts."""
    has_tower = is_multimodal(config) and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return AutoModelForImageTextToText if has_tower else AutoModelForCausalLM


def without_weights(config: Any, trust_remote_code: bool = False) -> Any:
    """The model's modules and shapes, which take no memory."""
    with torch.device("meta"):
        return auto_class(config).from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code)
