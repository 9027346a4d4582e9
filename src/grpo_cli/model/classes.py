"""The transformers class that a checkpoint is loaded as."""

import copy
from typing import Any

import torch
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText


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
