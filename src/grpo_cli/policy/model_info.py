"""What can be known of a model without its weights: tokenizer, stop ids, limits and sizes."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from grpo_cli.config.schema import Config
from grpo_cli.errors import UsageError, first_line

GIB = 1 << 30


@dataclass(frozen=True)
class ModelInfo:
    config: Any
    tokenizer: Any
    stop_ids: list[int]

    @property
    def context(self) -> int:
        return getattr(self.config.get_text_config(), "max_position_embeddings", None) or 1 << 30

    @property
    def misfit(self) -> str | None:
        """Why the packed pass would be wrong for this model, where a short probe could not show it."""
        config = self.config.get_text_config()
        layer_types = set(getattr(config, "layer_types", None) or [])
        if layer_types - {"full_attention"}:
            return f"it has {', '.join(sorted(layer_types - {'full_attention'}))} layers"
        if not layer_types and (getattr(config, "sliding_window", None) or self.context) < self.context:
            return "it has a sliding window"
        if getattr(config, "final_logit_softcapping", None) or getattr(config, "attn_logit_softcapping", None):
            return "its logits are soft-capped"
        if any(hasattr(config, name) for name in ("state_size", "mamba_d_state", "conv_kernel", "lru_width")):
            return "it has recurrent layers"
        if (getattr(config, "rope_parameters", None) or {}).get("rope_type") in ("dynamic", "longrope"):
            return "its position encoding depends on the length of the batch"
        return None


def read_model_info(name: str) -> ModelInfo:
    if Path(name).is_absolute() and not (Path(name) / "config.json").is_file():
        advice = "Name an adapter with model.adapter, and a base model with model.name."
        raise UsageError(f"{name} is no model folder: it has no config.json. {advice}")
    try:
        config, tokenizer = AutoConfig.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    except Exception as error:
        raise UsageError(
            f"The model {name} could not be loaded: {first_line(error)}\n"
            "Check model.name. For a machine without internet, run `grpo fetch` on one that has it."
        ) from None
    # Zeroed here, since eval() would also turn activation checkpointing off.
    for key, value in vars(config.get_text_config()).items():
        if ("dropout" in key or key.endswith("pdrop")) and isinstance(value, float):
            setattr(config.get_text_config(), key, 0.0)
    stops = [tokenizer.eos_token_id, getattr(config, "eos_token_id", None)]
    with contextlib.suppress(OSError):  # only its stop ids: its sampling defaults must not leak in
        stops.append(GenerationConfig.from_pretrained(name).eos_token_id)
    ids = {token for stop in stops if stop is not None for token in (stop if isinstance(stop, list) else [stop])}
    return ModelInfo(config, tokenizer, sorted(ids))


def base_dtype(config: Config, device: torch.device) -> torch.dtype:
    if config.model.dtype != "auto":
        return getattr(torch, config.model.dtype)
    return torch.bfloat16 if device.type == "cuda" and torch.cuda.is_bf16_supported(False) else torch.float32


@dataclass(frozen=True)
class Footprint:
    """Estimates, in bytes."""

    weights: int
    adapters: int  # with their gradients and optimiser state
    activations: int  # of one micro-batch
    cache_per_token: int
    micro_batch_tokens: int


def footprint(info: ModelInfo, config: Config, device: torch.device) -> Footprint:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(info.config)
    text, width = info.config.get_text_config(), base_dtype(config, device).itemsize
    layers, head = text.num_hidden_layers, model.get_output_embeddings()
    edges = sum(sum(m.weight.shape) for m in model.modules() if isinstance(m, torch.nn.Linear) and m is not head)
    # A layer keeps about as many numbers per token as its linear layers have inputs and outputs.
    per_token = edges * width
    if config.train.activation_checkpointing:
        per_token = 2 * per_token // layers + layers * text.hidden_size * width
    tokens = config.train.micro_batch_tokens or 1024
    if config.train.micro_batch_tokens is None and device.type == "cuda":
        room = torch.cuda.get_device_properties(device).total_memory // 5
        tokens = min(max(room // max(per_token, 1) // 1024, 1) * 1024, 16384)
    heads = getattr(text, "num_attention_heads", 1)
    cache_width = (getattr(text, "head_dim", None) or text.hidden_size // heads) * (
        getattr(text, "num_key_value_heads", None) or heads
    )
    return Footprint(
        weights=sum(parameter.numel() for parameter in model.parameters()) * width,
        adapters=edges * config.model.lora.rank * 16 * (2 if config.algo.has_critic else 1),
        activations=tokens * per_token,
        cache_per_token=2 * layers * cache_width * width,
        micro_batch_tokens=tokens,
    )
