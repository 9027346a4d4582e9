"""The text side of an export: its tokenizer, its chat template and its config.

They are the base's own files with the least change, so that whatever could read the base reads them alike. Saved anew,
they would be in the forms of this transformers, which earlier ones misread in silence.
"""

import json
import shutil
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from grpo_cli.config.root import Config
from grpo_cli.model.facts import ModelFacts, file_of
from grpo_cli.model.tokens import Markers
from grpo_cli.runs.resuming import data_records
from grpo_cli.tasks.reading import Reader
from grpo_cli.tasks.toolset import Toolset, template_prelude

_TOKENIZERS_CONFIG = "tokenizer_config.json"
_TOKENIZERS_FILES = _TOKENIZERS_CONFIG, "tokenizer.json", "special_tokens_map.json", "added_tokens.json"
_PROCESSORS_FILES = "processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"
# What `Chat` does with data.chat_template=false, and for a model without a template.
_AS_IT_IS = "{{ messages | map(attribute='content') | join('\\n\\n') }}"
_WITH_ROLES = (
    "{% for turn in messages %}{{ turn.role | capitalize }}: "
    "{{ turn.content }}{{ '' if loop.last else '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '\\n\\nAssistant:' }}{% endif %}"
)


def as_trained_template(facts: ModelFacts, config: Config, info: dict[str, Any]) -> Any:
    """The chat template that renders messages as training did, in all that the trained tasks have in common."""
    tasks, tokenizer = config.trained_tasks.values(), facts.tokenizer
    uses_template = any(task.data.chat_template for task in tasks)
    template = config.chat_template or tokenizer.chat_template
    first, *others = [task.data.chat_template_kwargs for task in tasks]
    defaults = {name: value for name, value in first.items() if all(own.get(name) == value for own in others)}
    schemas = [record.get("tools") for record in data_records(info).values()]
    defaults = ({"tools": schemas[0]} if schemas[0] and schemas.count(schemas[0]) == len(schemas) else {}) | defaults
    # The template engine drops a line break that follows a tag.
    prelude = "".join(
        f"{{%- set {name} = {value!r} if {name} is not defined or {name} is none else {name} %}}\n"
        for name, value in defaults.items()
        if name.isidentifier()
    )
    if any(task.tools for task in tasks):
        reader = Reader(tokenizer, Markers.of(tokenizer), facts.stop_ids, uses_template)
        toolset = Toolset.of(reader, [{}], all(task.data.describe_tools for task in tasks if task.tools))
        prelude += "" if toolset.is_native else template_prelude(toolset.has_system_turn)
    if not (uses_template and template):
        adds_bos = tokenizer.encode("?")[0] == tokenizer.bos_token_id
        template = "{{ bos_token }}" * adds_bos + (_WITH_ROLES if uses_template else _AS_IT_IS)
    return (
        {name: prelude + text for name, text in template.items()} if isinstance(template, dict) else prelude + template
    )


def write_text_side(folder: Path, facts: ModelFacts, stop_strings: tuple[str, ...]) -> None:
    """The tokenizer, and what ends a response. The base's sampling defaults stay out: the policy trained under none."""
    tokenizer = facts.tokenizer
    tokenizer.save_pretrained(folder)
    saved = _read(folder / _TOKENIZERS_CONFIG)
    if described := file_of(facts.name, _TOKENIZERS_CONFIG, facts.revision):
        own = _read(described)
        if facts.has_adapters_tokenizer:
            own.pop("added_tokens_decoder", None)  # tokenizer.json has them
            own |= {name: saved[name] for name in ("bos_token", "eos_token", "pad_token") if name in saved}
        else:
            _copy(facts, folder, *_TOKENIZERS_FILES, *tokenizer.vocab_files_names.values())
        if own.pop("chat_template", None) and isinstance(tokenizer.chat_template, str):
            own["chat_template"] = tokenizer.chat_template
        _write(folder / _TOKENIZERS_CONFIG, own)
    stops = {"eos_token_id": facts.stop_ids, "stop_strings": list(stop_strings) or None}
    GenerationConfig(**stops, pad_token_id=tokenizer.pad_token_id).save_pretrained(folder)


def write_merged_config(folder: Path, facts: ModelFacts, dtype: str, is_untied: bool) -> None:
    """The base's config.json, in place of the one that was saved with the merged weights."""
    config = _read(facts.folder / "config.json")
    config.pop("quantization_config", None)
    for section in config, *(each for each in config.values() if isinstance(each, dict)):
        section |= {name: dtype for name in ("dtype", "torch_dtype") if name in section}
    config |= {"dtype": dtype, "torch_dtype": dtype}
    for section in (config, config.get("text_config", {})) if is_untied else ():
        section["tie_word_embeddings"] = False
    _write(folder / "config.json", config)
    _copy(facts, folder, *_PROCESSORS_FILES)


def _copy(facts: ModelFacts, folder: Path, *names: str) -> None:
    for file in filter(None, (file_of(facts.name, name, facts.revision) for name in names)):
        shutil.copyfile(file, folder / file.name)


def _read(file: Path) -> dict[str, Any]:
    return json.loads(file.read_bytes())


def _write(file: Path, content: dict[str, Any]) -> None:
    file.write_text(json.dumps(content, indent=2) + "\n")
