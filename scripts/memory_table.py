"""Prints the table in docs/gpu.md of which model preset fits on which card. It is computed, and needs no download."""

import logging
from pathlib import Path
from typing import Any

from markdown_tables import markdown_table
from transformers import AutoConfig

from grpo_cli.commands.planning import Demand, plan_for
from grpo_cli.config.compose import compose
from grpo_cli.config.root import Config
from grpo_cli.errors import UsageError
from grpo_cli.memory.cards import named_card
from grpo_cli.memory.plan import MemoryPlan
from grpo_cli.model.facts import ModelFacts

CARDS = {"t4": "16 GB (T4)", "rtx4090": "24 GB (RTX 4090)", "a100-40": "40 GB (A100)", "h100": "80 GB (H100)"}
GSM8K = Demand(mean_prompt=105, longest_prompt=256, eval_problems=1319)
_FIELDS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
# Each preset's architecture, those sizes, its vocabulary, and whatever else its config.json sets. Qwen3.5's
# vision tower, of 0.1 to 0.3 billion parameters, is left out.
SHAPES: dict[str, tuple[str, tuple[int, ...], int, dict[str, Any]]] = {
    "smollm2-135m": ("llama", (576, 1536, 30, 9, 3), 49152, {}),
    "smollm2-360m": ("llama", (960, 2560, 32, 15, 5), 49152, {}),
    "qwen-0.5b": ("qwen2", (896, 4864, 24, 14, 2), 151936, {}),
    "qwen3-0.6b": ("qwen3", (1024, 3072, 28, 16, 8), 151936, {"head_dim": 128}),
    "qwen3.5-0.8b": ("qwen3_5_text", (1024, 3584, 24, 8, 2), 248320, {"linear_num_value_heads": 16}),
    "gemma3-1b": ("gemma3_text", (1152, 6912, 26, 4, 1), 262144, {"sliding_window": 512}),
    "lfm2-1.2b": ("lfm2", (2048, 12288, 16, 32, 8), 65536, {"full_attn_idxs": [2, 5, 8, 10, 12, 14]}),
    "qwen-1.5b": ("qwen2", (1536, 8960, 28, 12, 2), 151936, {}),
    "qwen3-1.7b": ("qwen3", (2048, 6144, 28, 16, 8), 151936, {"head_dim": 128}),
    "qwen3.5-2b": ("qwen3_5_text", (2048, 6144, 24, 8, 2), 248320, {"linear_num_value_heads": 16}),
    "smollm3-3b": ("smollm3", (2048, 11008, 36, 16, 4), 128256, {}),
    "qwen-3b": ("qwen2", (2048, 11008, 36, 16, 2), 151936, {}),
    "qwen3-4b": ("qwen3", (2560, 9728, 36, 32, 8), 151936, {"head_dim": 128}),
    "qwen-7b": ("qwen2", (3584, 18944, 28, 28, 4), 152064, {"tie_word_embeddings": False}),
}


def model_config(preset: str) -> Any:
    kind, sizes, vocabulary, rest = SHAPES[preset]
    usual = {"vocab_size": vocabulary, "tie_word_embeddings": True, "max_position_embeddings": 8192}
    return AutoConfig.for_model(kind, **dict(zip(_FIELDS, sizes, strict=True)) | usual | rest)


def settings(preset: str, *overrides: str) -> Config:
    algo = [] if any(each.startswith("algo=") for each in overrides) else ["algo=dapo"]
    return compose([*algo, f"model={preset}", *overrides])


def plan(preset: str, card: str, *overrides: str, demand: Demand = GSM8K) -> MemoryPlan:
    config = settings(preset, *overrides)
    return plan_for(
        "train", config, ModelFacts(preset, model_config(preset), None, [], Path()), demand, named_card(card)
    )


def how_it_fits(found: MemoryPlan) -> str:
    if found.engine == "transformers":
        return "without vLLM"
    return "shares" if found.shares_base else "sleeps" if found.sleeps else "fits"


def verdict(preset: str, card: str) -> str:
    for overrides, remark in ((), ""), (("train.activation_checkpointing=true",), ", with checkpointing"):
        try:
            found = plan(preset, card, *overrides)
        except UsageError:
            break
        if found.fits:
            return f"{how_it_fits(found)}, {found.rows} rows{remark}"
    return "no"


def table() -> str:
    rows = [[f"`{preset}`", *(verdict(preset, card) for card in CARDS)] for preset in SHAPES]
    return markdown_table(["`model=`", *CARDS.values()], rows)


if __name__ == "__main__":
    logging.disable()
    print(table(), end="")
