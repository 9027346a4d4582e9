"""What can be known of a model without its weights: tokenizer, stop ids and limits."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from grpo_cli.config.schema import Config
from grpo_cli.errors import UsageError, first_line


@dataclass(frozen=True)
class ModelInfo:
    config: Any
    tokenizer: Any
    stop_ids: list[int]

    @property
    def context(self) -> int:
        return getattr(self.config.get_text_config(), "max_position_embeddings", None) or 1 << 30

    @property
    def depends_on_batch_length(self) -> bool:
        """Whether the position encoding changes with the longest row of a batch, so that even padding is wrong."""
        rope = getattr(self.config.get_text_config(), "rope_parameters", None) or {}
        return rope.get("rope_type") in ("dynamic", "longrope")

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
        if self.depends_on_batch_length:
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


def base_dtype(config: Config, has_bfloat16: bool) -> torch.dtype:
    """`has_bfloat16` says whether the device is a GPU that computes in it."""
    if config.model.dtype != "auto":
        return getattr(torch, config.model.dtype)
    return torch.bfloat16 if has_bfloat16 else torch.float32
