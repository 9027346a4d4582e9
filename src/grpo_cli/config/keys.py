"""Settings by dotted key: which keys there are, which are treated specially, and to and from the nested form."""

from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from grpo_cli.config.schema import Config, Section


def _leaves(section: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            yield from _leaves(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name, field


Settings = dict[str, Any]  # by dotted key
FIELDS = dict(_leaves(Config))
PLUGIN_KEYS = ("algo.advantage", "algo.objective")
# Keys and prefixes that change a result by rounding at most.
HOUSEKEEPING = (
    *("logger.", "sampler.max_rows", "sampler.vllm.", "sampler.server.urls", "sampler.server.adapter_dir"),
    *("train.micro_batch_tokens", "train.activation_checkpointing", "train.fsdp", "model.fast_path"),
    *(
        "train.save_every",
        "train.keep_checkpoints",
        "reward.workers",
        "reward.max_failure_rate",
        "algo.default_updates",
    ),
)
# Never interpolated, and never split at commas.
FREE_TEXT = ("data.system_prompt", "data.instruction", "reward.pattern")


def flatten(tree: dict[Any, Any], prefix: str = "") -> Settings:
    flat: Settings = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def nest(flat: Settings) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        *sections, name = key.split(".")
        node = tree
        for section in sections:
            node = node.setdefault(section, {})
        node[name] = value
    return tree
