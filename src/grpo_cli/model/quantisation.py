"""Bases whose linear layers are held in 4 or 8 bits by bitsandbytes (QLoRA; Dettmers et al., 2023).

Each product first unpacks its weight, so this saves memory and costs time.
"""

import importlib.util
from typing import Any

import torch
from transformers import BitsAndBytesConfig

from grpo_cli.errors import UsageError
from grpo_cli.model.settings import ModelSettings
from grpo_cli.system.packages import how_to_install

_UNPACKED_ON_LOADING = ("fp8", "mxfp4")  # transformers turns these into plain weights where it lacks their kernels


def _method(config: Any) -> str | None:
    stored = getattr(config, "quantization_config", None)
    return stored.get("quant_method", "bitsandbytes") if stored else None


def stored_bits(config: Any) -> int | None:
    """The bits of each weight in a checkpoint that bitsandbytes has quantised."""
    if _method(config) != "bitsandbytes":
        return None
    return 8 if config.quantization_config.get("load_in_8bit") else 4


def quantised_bits(settings: ModelSettings, config: Any) -> int | None:
    """The bits in which the trainer will hold the linear layers' weights, or None if it is in `model.dtype`."""
    return stored_bits(config) or (4 if settings.quantization else None)


def check_quantisation(settings: ModelSettings, config: Any) -> None:
    """Refuses a quantised base that could not be loaded or trained."""
    method, instead = _method(config), "Name the model that it was made from with model.name"
    if method not in (None, "bitsandbytes", *_UNPACKED_ON_LOADING):
        raise UsageError(
            f"{settings.name} is quantised with {method}, and of such bases only bitsandbytes' can be trained.\n"
            f"{instead}, and add model.quantization=nf4. An adapter that was trained on one fits the other."
        )
    if settings.quantization and method and stored_bits(config) != 4:
        raise UsageError(f"{settings.name} is already quantised otherwise. {instead}, or set model.quantization=null.")
    if quantised_bits(settings, config) and not importlib.util.find_spec("bitsandbytes"):
        raise UsageError(f"A quantised base needs bitsandbytes. {how_to_install('nf4')}")


def loading_options(settings: ModelSettings, config: Any, dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    """Keywords for `from_pretrained`. bitsandbytes quantises each weight as it reaches the device."""
    if not quantised_bits(settings, config):
        return {}
    options: dict[str, Any] = {"device_map": {"": device}}
    if not stored_bits(config):
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
        )
    return options


def compute_alike(model: Any, dtype: torch.dtype) -> None:
    """Makes every 4-bit layer compute in one type, in training and in sampling alike.

    A checkpoint brings a type of its own. And on some processors bitsandbytes repacks a weight for good the first
    time that it samples, into a form that computes in bfloat16 and has no backward pass.
    """
    for layer in model.modules():
        if type(layer).__name__ == "Linear4bit":
            layer.compute_dtype, layer.compute_type_is_set, layer.support_avx512bf16_for_cpu = dtype, True, False


def is_quantised(model: Any) -> bool:
    """Whether bitsandbytes holds this loaded model's weights."""
    return any(getattr(model, f"is_loaded_in_{bits}bit", False) for bits in (4, 8))


def first_rows(layer: Any, rows: int) -> torch.Tensor:
    """The beginning of a linear layer's weight, as plain numbers."""
    if layer.weight.is_floating_point() and not hasattr(layer.weight, "quant_state"):
        return layer.weight[:rows].float()
    from peft.utils.integrations import dequantize_module_weight

    return dequantize_module_weight(layer)[:rows].float()
