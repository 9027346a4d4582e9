"""A base model's files: what they tell without its weights, their hashes, and how to load just those weights."""

import contextlib
import hashlib
import json
import logging
import re
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError
from safetensors import SafetensorError, safe_open
from transformers import AutoConfig, AutoTokenizer, GenerationConfig
from transformers.utils import cached_file

from grpo_cli.errors import UsageError
from grpo_cli.messages import first_line, warn_once
from grpo_cli.model.families import auto_class, is_multimodal, plain_attention
from grpo_cli.model.quantisation import check_quantisation
from grpo_cli.model.replies import ASKED, QUESTION, ReplyForm
from grpo_cli.model.settings import ModelSettings
from grpo_cli.model.tokens import Markers
from grpo_cli.system.files import file_hash

log = logging.getLogger(__name__)
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_PROBE = " The café's  12345 Pears,\n\tｆ(x) = 3.5"  # shows a change in how text is normalised or split
_SAYS_NOTHING_OF_THE_MODEL = ("transformers_version", "_name_or_path", "use_cache")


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
    has_given_template: bool = False  # by data.chat_template, in place of its own

    @property
    def embeddings(self) -> int:
        """How many token ids it can read."""
        return self.config.get_text_config().vocab_size

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its response may have together."""
        return getattr(self.config.get_text_config(), "max_position_embeddings", None) or 1 << 30


def read_model_facts(settings: ModelSettings, revision: str | None = None, template: str | None = None) -> ModelFacts:
    """Reads the model's config, with dropout turned off, its tokenizer and the ids that end a response.

    `revision` is the one that a stored run began with. With a `template` the tokenizer is the adapter's own, and is
    saved with it.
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
    # Zeroed here, since eval() would also turn activation checkpointing off.
    for key, value in vars(config.get_text_config()).items():
        if ("dropout" in key or key.endswith("pdrop")) and isinstance(value, float):
            setattr(config.get_text_config(), key, 0.0)
    stops = [tokenizer.eos_token_id, getattr(config, "eos_token_id", None), declared_stops(name, revision)]
    own = _adapters_tokenizer(settings.adapter, tokenizer, config, trusts) if settings.adapter else None
    if own is not None:
        tokenizer = own
        stops += [own.eos_token_id, declared_stops(str(settings.adapter))]
    declared = {token for stop in stops if stop is not None for token in (stop if isinstance(stop, list) else [stop])}
    if template:
        _use_template(tokenizer, template)
    is_own, ends = own is not None or bool(template), stop_ids(tokenizer, declared)
    return ModelFacts(name, config, tokenizer, ends, folder, revision, is_own, trusts, bool(template))


def _use_template(tokenizer: Any, template: str) -> None:
    tokenizer.chat_template = template
    try:
        is_shown = QUESTION in tokenizer.apply_chat_template([ASKED], tokenize=False, add_generation_prompt=True)
    except TemplateSyntaxError as error:
        raise UsageError(f"data.chat_template is not valid Jinja, at its line {error.lineno}: {error}") from None
    except Exception:
        return  # it may need a system turn or a keyword, which the prompts themselves will show
    ending = ReplyForm.of(tokenizer).ending.strip()
    if ending and not any(token in ending for token in tokenizer.get_added_vocab()):
        said = f"data.chat_template ends a reply with {ending!r}, which is no token of the model."
        warn_once(log, f"{said} To stop there, set rollout.stop.")
    if not is_shown:
        raise UsageError("data.chat_template does not show the user's message. It must write each of `messages`.")


def stop_ids(tokenizer: Any, declared: set[int]) -> list[int]:
    """The declared ones and the template's end of a turn, since a base model's own is only the end of a text.

    A token that also ends a reply's reasoning, as gpt-oss's <|end|> does, gives way to the one after its answer.
    """
    form, ids = ReplyForm.of(tokenizer), tokenizer.get_added_vocab()
    end = Markers.of(tokenizer).end_of_turn
    if last := [mark for mark in re.findall(form.mark, form.ending) if mark in ids and mark not in form.marks]:
        declared = declared - {ids.get(mark) for mark in form.marks}
        end = last[-1] if end in form.marks or form.header_end else end
    return sorted(declared | {ids[end]} if end and end not in form.marks else declared)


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


def check_tensors(facts: ModelFacts) -> None:
    """Refuses what `load_base` would of the tensors' names and shapes, if they are here. They stay on the disk."""
    if weight_files(facts.folder) and not getattr(facts.config, "quantization_config", None):
        load_base(facts, device_map="meta", dtype="auto")


def weights_hash(source: str) -> str | None:
    """Of a model's weight files, if they are here."""
    config = file_of(source, "config.json")
    return _hash_of_weights_in(config.parent) if config else None


def _hash_of_weights_in(folder: Path) -> str | None:
    with ThreadPoolExecutor(8) as threads:
        weights = list(threads.map(_content_hash, weight_files(folder)))
    return _short_hash(weights) if weights else None


def identity(facts: ModelFacts) -> dict[str, str | None]:
    """A hash of each part of the model that shapes a run. That of the weights is None until they are downloaded."""
    config = json.loads((facts.folder / "config.json").read_bytes())
    tokenizer, stops = facts.tokenizer, declared_stops(facts.name, facts.revision)
    return {
        "weights": _hash_of_weights_in(facts.folder),
        "config": _short_hash({key: value for key, value in config.items() if key not in _SAYS_NOTHING_OF_THE_MODEL}),
        "tokenizer": _short_hash([tokenizer.get_vocab(), tokenizer.encode(_PROBE), tokenizer.eos_token, stops]),
        "chat_template": None if facts.has_given_template else _short_hash(tokenizer.chat_template),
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
    options |= {"trust_remote_code": facts.trust_remote_code, "ignore_mismatched_sizes": True}
    model, found = auto_class(facts.config).from_pretrained(source, output_loading_info=True, **options)
    if fault := next(_misfits(found, facts.config.get_text_config()), None):
        raise UsageError(
            f"The weights of {facts.name} do not fit its config.json: {fault}\nSave the model again with "
            "save_pretrained, after merge_and_unload if it has an adapter."
        )
    return model


def _misfits(found: dict[str, Any], config: Any) -> Iterator[str]:
    """transformers would go on with random tensors in place of these, or without some that were trained."""
    unused = sorted(found["unexpected_keys"])
    for name in sorted(found["missing_keys"]):
        alike = next((other for other in unused if other.endswith(name.removeprefix("model."))), None)
        yield f"they lack {name}, which would be random." + (f" They have {alike}." if alike else "")
    for name, saved, wanted in sorted(found["mismatched_keys"]):
        yield f"{name} is {list(saved)}, and should be {list(wanted)}."
    has_further_layers = getattr(config, "num_nextn_predict_layers", 0)  # which only speed up decoding
    for name in unused:
        if "lora_" in name or (re.match(r"model\.layers\.\d+\..*\.(?:weight|bias)$", name) and not has_further_layers):
            yield f"it has no place for {name}."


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
