"""What can be known of a model without its weights: tokenizer, stop ids and limits."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from grpo_cli.errors import UsageError
from grpo_cli.messages import first_line


@dataclass(frozen=True)
class ModelFacts:
    name: str  # a hub id or a folder
    config: Any
    tokenizer: Any
    stop_ids: list[int]

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its response may have together."""
        return getattr(self.config.get_text_config(), "max_position_embeddings", None) or 1 << 30


def read_model_facts(name: str) -> ModelFacts:
    """Reads the model's config, with dropout turned off, its tokenizer and the ids that end a response."""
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
    return ModelFacts(name, config, tokenizer, sorted(ids))
