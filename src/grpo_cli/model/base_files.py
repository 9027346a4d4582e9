"""The files of a base model: which hold its weights, what they contain, and how to load them and nothing else."""

import hashlib
import json
import re
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from grpo_cli.errors import UsageError
from grpo_cli.messages import first_line
from grpo_cli.model.classes import auto_class
from grpo_cli.model.facts import ModelFacts, declared_stops
from grpo_cli.model.families import plain_attention
from grpo_cli.system.files import file_hash

_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_PROBE = " The café's  12345 Pears,\n\tｆ(x) = 3.5"  # shows a change in how text is normalised or split
_SAYS_NOTHING_OF_THE_MODEL = ("transformers_version", "_name_or_path", "use_cache")


def weight_files(folder: Path) -> list[Path]:
    """The files that transformers would load, or none unless all of them are here."""
    for name in _WEIGHTS:
        if (folder / name).is_file():
            return [folder / name]
        try:
            shards = set(json.loads((folder / f"{name}.index.json").read_bytes())["weight_map"].values())
        except (OSError, ValueError, KeyError):
            continue
        return [folder / shard for shard in sorted(shards)] if all((folder / s).is_file() for s in shards) else []
    return []


def fault_in_weights(facts: ModelFacts) -> str | None:
    """What shows, without loading them, that a folder's weights are missing or damaged."""
    files = weight_files(facts.folder)
    if not files and facts.revision is None:
        return f"{facts.name} lacks its weights, or one of their shards."
    for file in (file for file in files if file.suffix == ".safetensors"):
        try:
            with safe_open(file, "numpy"):
                pass
        except (SafetensorError, OSError) as error:
            return f"{file} is cut off, or is only a Git LFS pointer ({first_line(error)}). Copy or pull it again."
    return None


def identity(facts: ModelFacts) -> dict[str, str | None]:
    """A hash of each part of the model that shapes a run. That of the weights is None until they are downloaded."""
    config = json.loads((facts.folder / "config.json").read_bytes())
    tokenizer, stops = facts.tokenizer, declared_stops(facts.name, facts.revision)
    with ThreadPoolExecutor(8) as threads:
        weights = list(threads.map(_content_hash, weight_files(facts.folder)))
    return {
        "weights": _short_hash(weights) if weights else None,
        "config": _short_hash({key: value for key, value in config.items() if key not in _SAYS_NOTHING_OF_THE_MODEL}),
        "tokenizer": _short_hash([tokenizer.get_vocab(), tokenizer.encode(_PROBE), tokenizer.eos_token, stops]),
        "chat_template": _short_hash(tokenizer.chat_template),
    }


def _content_hash(file: Path) -> str:
    """The hub's cache names a large file by its SHA-256, which saves reading it."""
    target = file.resolve()
    is_named_so = target.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", target.name)
    return target.name if is_named_so else file_hash(file)


def _short_hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


@contextmanager
def bare_base(facts: ModelFacts) -> Iterator[str]:
    """What to load the base from. transformers and vLLM would take an adapter in its folder for a part of it."""
    if not (facts.folder / "adapter_config.json").exists() or not weight_files(facts.folder):
        yield facts.name
        return
    with tempfile.TemporaryDirectory(prefix="grpo-base-") as links:
        for file in facts.folder.iterdir():
            if not file.name.startswith("adapter_"):
                Path(links, file.name).symlink_to(file)
        yield links


def load_as(facts: ModelFacts, source: str | Path, **options: Any) -> Any:
    """The weights at `source`, in the class and with the attention of the model that the facts describe."""
    if attention := plain_attention(facts.config):
        options["attn_implementation"] = attention
    return auto_class(facts.config).from_pretrained(source, trust_remote_code=facts.trust_remote_code, **options)


def load_base(facts: ModelFacts, **options: Any) -> Any:
    """The base model with its weights, and with no adapter."""
    try:
        with bare_base(facts) as source:
            model = load_as(facts, source, revision=facts.revision, **options)
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        fault = fault_in_weights(facts) or first_line(error)
        raise UsageError(f"The weights of {facts.name} could not be loaded: {fault}") from None
    if getattr(model, "peft_config", None):  # a hub repository's, which only its download has shown
        return load_base(facts, **options)
    model.name_or_path = model.config.name_or_path = facts.name
    return model
