"""What can be known of a model without its weights: its config, its tokenizer, its stop ids and its adapter's shape."""

import contextlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer, GenerationConfig
from transformers.utils import cached_file

from grpo_cli.config.schema import ModelSettings
from grpo_cli.errors import UsageError
from grpo_cli.messages import first_line
from grpo_cli.model.classes import is_multimodal
from grpo_cli.model.markers import Markers
from grpo_cli.model.quantisation import check_quantisation

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


@dataclass(frozen=True)
class ModelFacts:
    name: str  # a hub id or a folder
    config: Any
    tokenizer: Any
    stop_ids: list[int]
    folder: Path  # with its files: the hub's cache has one for each revision
    revision: str | None = None  # the hub's commit
    has_adapters_tokenizer: bool = False
    trust_remote_code: bool = False

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its response may have together."""
        return getattr(self.config.get_text_config(), "max_position_embeddings", None) or 1 << 30


def read_model_facts(
    settings: ModelSettings, revision: str | None = None, as_first_release: bool = False
) -> ModelFacts:
    """Reads the model's config, with dropout turned off, its tokenizer and the ids that end a response.

    `revision` is the one that a stored run began with. The first release took no tokenizer from an adapter.
    """
    name, trusts = settings.name, settings.trust_remote_code
    if Path(name).is_absolute() and not (Path(name) / "config.json").is_file():
        advice = "Name an adapter with model.adapter, and a base model with model.name."
        fault = "it has no config.json" if Path(name).exists() else "there is no such folder"
        raise UsageError(f"{name} is no model folder: {fault}. {advice}")
    if Path(name).is_dir() and settings.revision:
        raise UsageError(f"model.revision is for a model on the hub, and {name} is a folder. Leave it out.")
    try:
        folder = Path(cached_file(name, "config.json", revision=settings.revision or revision)).parent
        revision = None if Path(name).is_dir() else folder.name
        config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=trusts)
        tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=trusts)
        if is_multimodal(config) and not tokenizer.chat_template:
            tokenizer.chat_template = _processors_template(name, revision)
    except Exception as error:
        check_needs_no_code(name, error)
        raise UsageError(
            f"The model {name} could not be loaded: {first_line(error)}\n"
            "Check model.name. For a machine without internet, run `grpo fetch` on one that has it."
        ) from None
    check_quantisation(settings, config)
    if revision and not settings.adapter and not as_first_release and file_of(name, "adapter_config.json", revision):
        raise UsageError(f"{name} holds an adapter beside its weights. To start from it, add model.adapter={name}")
    # Zeroed here, since eval() would also turn activation checkpointing off.
    for key, value in vars(config.get_text_config()).items():
        if ("dropout" in key or key.endswith("pdrop")) and isinstance(value, float):
            setattr(config.get_text_config(), key, 0.0)
    stops = [tokenizer.eos_token_id, getattr(config, "eos_token_id", None), declared_stops(name, revision)]
    own = (
        _adapters_tokenizer(settings.adapter, tokenizer, config, trusts)
        if settings.adapter and not as_first_release
        else None
    )
    if own is not None:
        tokenizer = own
        stops += [own.eos_token_id, declared_stops(str(settings.adapter))]
    if end_of_turn := Markers.of(tokenizer).end_of_turn:  # a base model's own stop token is only the end of a text
        stops.append(tokenizer.convert_tokens_to_ids(end_of_turn))
    ids = {token for stop in stops if stop is not None for token in (stop if isinstance(stop, list) else [stop])}
    return ModelFacts(name, config, tokenizer, sorted(ids), folder, revision, own is not None, trusts)


def check_needs_no_code(name: str, error: Exception) -> None:
    """Explains an error of transformers that came from refusing to run a model's own code."""
    if "trust_remote_code=True" in str(error):
        raise UsageError(
            f"{name} comes with Python code of its own, which is not run unless you ask for it.\n"
            "If you trust its author, add model.trust_remote_code=true."
        ) from None


def file_of(source: str, name: str, revision: str | None = None) -> Path | None:
    """One of a folder's files, or of a hub repository's, if it has it."""
    try:
        found = cached_file(source, name, revision=revision)
    except OSError:
        return None
    return Path(found) if found else None


def declared_stops(source: str, revision: str | None = None) -> Any:
    """The stop ids of a generation_config.json. Its sampling defaults must not leak in."""
    with contextlib.suppress(OSError):
        return GenerationConfig.from_pretrained(source, revision=revision).eos_token_id
    return None


def _processors_template(name: str, revision: str | None) -> str | None:
    """Some multimodal checkpoints keep their chat template only with their processor."""
    file = file_of(name, "chat_template.json", revision)
    return json.loads(file.read_bytes())["chat_template"] if file else None


def _adapters_tokenizer(adapter: str, base: Any, config: Any, trust_remote_code: bool) -> Any:
    """The tokenizer that an adapter was trained with, if it saved one, or the base's with its template and stop."""
    template, described = file_of(adapter, "chat_template.jinja"), file_of(adapter, "tokenizer_config.json")
    try:
        if any(file_of(adapter, name) for name in _VOCABULARY_FILES):
            own = AutoTokenizer.from_pretrained(adapter, config=config, trust_remote_code=trust_remote_code)
            own.chat_template = own.chat_template or base.chat_template
        elif template or described:
            saved, own = json.loads(described.read_bytes()) if described else {}, base
            own.chat_template = (
                template.read_text("utf-8") if template else saved.get("chat_template", base.chat_template)
            )
            own.eos_token = saved["eos_token"] if isinstance(saved.get("eos_token"), str) else base.eos_token
        else:
            return None
    except Exception as error:
        raise UsageError(f"The tokenizer in {adapter} could not be loaded: {first_line(error)}") from None
    if len(own) > max(len(base), config.get_text_config().vocab_size):
        raise UsageError(
            f"model.adapter={adapter} has added tokens, for which its base has no embeddings.\n"
            "Merge it into its resized base with PEFT's merge_and_unload, and name the result with model.name."
        )
    return own
