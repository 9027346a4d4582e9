"""`grpo export`: a checkpoint as an adapter or a merged model, proven by loading it again."""

import logging
import shlex
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import AutoTokenizer, GenerationConfig

from grpo_cli.commands.exported_text import as_trained_template, write_merged_config, write_text_side
from grpo_cli.commands.publish import model_card
from grpo_cli.config.keys import Settings
from grpo_cli.config.root import Config
from grpo_cli.data.settings import DataSettings
from grpo_cli.engines.vllm_params import MOST_STOP_STRINGS
from grpo_cli.errors import RunError, UsageError
from grpo_cli.model.adapters import (
    adapter_shapes,
    largest_rank,
    lora_config,
    read_adapter,
    served_rank,
    with_adapter,
    write_for_vllm,
)
from grpo_cli.model.facts import ModelFacts, load_as, load_base
from grpo_cli.model.families import auto_class, is_multimodal
from grpo_cli.model.quantisation import stored_bits
from grpo_cli.model.settings import ModelSettings
from grpo_cli.model.targets import renamed_for
from grpo_cli.runs.folder import RunFolder
from grpo_cli.runs.identity import check_same_base, check_was_quantised_from, facts_for
from grpo_cli.settings import with_line_breaks
from grpo_cli.system import files
from grpo_cli.system.files import ScratchFolder, abandoned

log = logging.getLogger(__name__)

_PROBE = "What is 12 + 7? The answer is 19."
_TOLERANCE = 1e-3  # of the largest logit
_PARTIAL, _MOVED = ".partial-", "moved.json"


def export(run: RunFolder, stored: Settings, config: Config, target: Path, merge: bool, dtype: str) -> dict[str, Any]:
    """Writes a checkpoint to a new folder. `config.model.adapter` is a copy of it, and `stored` the run's settings."""
    target = target.expanduser().absolute()
    if dtype != "float32" and not merge:
        raise UsageError("--dtype is for a merged model. Add --merge.")
    _clear_killed_exports(target)
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise UsageError(f"{target} is not empty. Choose another folder for --to.")
    step, info = int(Path(str(config.model.adapter)).name.removeprefix("step-")), run.info_if_readable()
    if Path(config.model.name).is_absolute() and not Path(config.model.name).exists():
        raise UsageError(f"The run's base is not at {config.model.name}. Say where it is with --base.")
    facts = facts_for(config.model, info)
    was_quantised = config.model.quantization or info.get("base_model", {}).get("bits")
    is_on_full_base = was_quantised and not stored_bits(facts.config)
    if is_on_full_base and info.get("base_model", {}).get("bits"):
        check_was_quantised_from(info["base_model"], facts, config.model)
    else:
        check_same_base(info, facts, is_named=False)
    adapter_shapes(config.model, facts)
    template = as_trained_template(facts, config, info)
    has_own_prompting = template != facts.tokenizer.chat_template or facts.has_adapters_tokenizer
    facts.tokenizer.chat_template = template
    with _proven_before_it_appears(target) as partial:
        write_text_side(partial, facts, config.stop_strings)
        error, change = _write_weights(partial, facts, config.model, merge, dtype)
        card = model_card(
            run, stored | {"model.name": config.model.name}, step, merge, auto_class(facts.config).__name__
        )
        (partial / "README.md").write_text(card, encoding="utf-8")
    if dtype != "float32" and error > change / 2:
        log.warning("Rounding to %s moves the logits about as much as training did. Export the adapter instead.", dtype)
    if is_on_full_base:
        log.info("The adapter was trained on a quantised base, and is exported on the full one. Evaluate it there too.")
    elif was_quantised:
        log.info("The base is the quantised checkpoint%s. --base names the full one.", ", unpacked" if merge else "")
    if is_multimodal(facts.config) and not merge:
        log.info("In transformers, put this adapter on the base as %s loads it.", auto_class(facts.config).__name__)
    # By itself vLLM listens on every interface with no key, and lowers float32 weights to 16 bits.
    serve = ["vllm", "serve", str(target) if merge else config.model.name, "--host", "127.0.0.1"]
    if merge:
        serve += ["--dtype", dtype]
    else:
        serve += ["--revision", facts.revision] if facts.revision else []
        serve += ["--enable-lora", "--max-lora-rank", str(served_rank(largest_rank(config.model)))]
        # Only so does it stop at the adapter's stop tokens, and leave out the base's sampling defaults.
        serve += ["--generation-config", str(target), "--lora-modules", f"policy={target}"]
        serve += ["--tokenizer", str(target)] if has_own_prompting else []
    serve += ["--trust-remote-code"] if facts.trust_remote_code else []
    if (count := len(config.stop_strings)) > MOST_STOP_STRINGS:
        serve = ["env", f"VLLM_MAX_STOP_STRINGS={count}", *serve]
    by_task = {"tasks": {name: _prompting(task.data) for name, task in config.trained_tasks.items()}}
    return {
        "status": "finished",
        "path": str(target),
        "checkpoint": str(run.checkpoint(step)),
        "merged": merge,
        "logit_error": error,
        "logit_change": change,
        **_prompting(config.data),
        "chat_template": any(task.data.chat_template for task in config.trained_tasks.values()),
        **(by_task if config.tasks else {}),
        "stop": list(config.stop_strings),
        "serve": shlex.join(serve),
    }


@contextmanager
def _proven_before_it_appears(target: Path) -> Iterator[Path]:
    """A folder whose files move into the target if the block succeeds. It is inside it, since that may be a mount."""
    try:
        target.mkdir(parents=True, exist_ok=True)
        scratch = ScratchFolder(target, _PARTIAL)
    except OSError as cause:
        raise UsageError(f"{target} cannot be made: {cause.strerror}. Choose another folder for --to.") from None
    try:
        yield scratch.files
        written = sorted(scratch.files.iterdir())
        files.write_json(scratch.path / _MOVED, {"files": [file.name for file in written]})
        for file in written:
            file.rename(target / file.name)
    finally:
        scratch.remove()


def _clear_killed_exports(target: Path) -> None:
    """Removes what an export that was killed has left, with the files that it had begun to move."""
    for leftover in abandoned(target, _PARTIAL):
        listing = files.parsed((leftover / _MOVED).read_bytes(), ["files"]) if (leftover / _MOVED).exists() else None
        for name in listing["files"] if listing else ():
            if not (leftover / "files" / name).exists():
                (target / Path(name).name).unlink(missing_ok=True)
        shutil.rmtree(leftover)


def _write_weights(
    folder: Path, facts: ModelFacts, settings: ModelSettings, merge: bool, dtype: str
) -> tuple[float, float]:
    """Returns how far the logits of what was written are from the policy's, and how far training has moved them."""
    ids = torch.tensor([facts.tokenizer.encode(_PROBE)])
    model = _full_base(facts)
    base_logits = _logits(model, ids)
    model = with_adapter(model, lora_config(settings), settings)
    matrices = renamed_for(dict(model.named_parameters()), read_adapter(str(settings.adapter))[0])
    model.load_state_dict(
        {name.replace(".weight", ".default.weight"): each for name, each in matrices.items()}, strict=False
    )
    trained_logits = _logits(model, ids)
    expected = trained_logits
    if merge:
        is_untied = _untie_if_adapted(model)
        merged = model.merge_and_unload()
        _check_equal(_logits(merged, ids), trained_logits, "Merged")  # before rounding, which would hide a fault
        for parameter in merged.parameters():
            parameter.data = parameter.data.to(getattr(torch, dtype)).float()
        expected = _logits(merged, ids)
        merged.generation_config = GenerationConfig.from_pretrained(folder)
        merged.to(getattr(torch, dtype)).save_pretrained(folder)
        del model, merged
        write_merged_config(folder, facts, dtype, is_untied)
        for file in folder.glob("*.safetensors"):
            shutil.copymode(folder / "config.json", file)
        again = load_as(facts, folder, dtype=torch.float32)
    else:
        described = model.peft_config["default"]
        described.base_model_name_or_path, described.revision = facts.name, facts.revision
        write_for_vllm(folder, model, matrices)
        del model
        again = PeftModel.from_pretrained(_full_base(facts), str(folder), torch_device="cpu")
    _check_equal(logits := _logits(again, ids), expected, "Loaded again")
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=facts.trust_remote_code)
    if (tokenizer.encode(_PROBE), tokenizer.chat_template) != (ids[0].tolist(), facts.tokenizer.chat_template):
        raise RunError("Loaded again, the export's tokenizer differs from the policy's. Nothing was written.")
    return float((logits - trained_logits).abs().max()), float((trained_logits - base_logits).abs().max())


def _check_equal(logits: torch.Tensor, expected: torch.Tensor, when: str) -> None:
    if not (error := float((logits - expected).abs().max())) <= _TOLERANCE * float(expected.abs().max()):
        raise RunError(f"{when}, the export differs from the policy (logits by {error:.2g}). Nothing was written.")


def _untie_if_adapted(model: Any) -> bool:
    """Gives an adapted output layer weights of its own, or merging would change the embeddings too."""
    head = getattr(model.get_output_embeddings(), "base_layer", None)
    if head is None or head.weight is not model.get_input_embeddings().weight:
        return False
    head.weight = torch.nn.Parameter(head.weight.detach().clone())
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return True


def _full_base(facts: ModelFacts) -> Any:
    """In float32: adding a small update to a bfloat16 weight rounds much of it away, and to a quantised one all."""
    if not stored_bits(facts.config):
        return load_base(facts, dtype=torch.float32)
    unpacked = load_base(facts, dtype=torch.float32, device_map="cpu").dequantize(torch.float32)
    unpacked._weight_conversions = None  # or saving it would try to undo how the quantised files were read
    return unpacked


def _prompting(data: DataSettings) -> dict[str, Any]:
    """What must be done with a question for the model to see it as it did in training."""
    return {
        "system_prompt": data.system_prompt,
        "instruction": data.instruction,
        "prompt_template": data.prompt_template and with_line_breaks(data.prompt_template),
        "chat_template": data.chat_template,
        "chat_template_kwargs": data.chat_template_kwargs,
    }


@torch.no_grad()
def _logits(model: Any, ids: torch.Tensor) -> torch.Tensor:
    return model.eval()(input_ids=ids).logits
