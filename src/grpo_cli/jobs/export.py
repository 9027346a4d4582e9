"""`grpo export`: a checkpoint as an adapter or a merged model, proven by loading it again."""

import logging
import shlex
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
import yaml
from peft import AutoPeftModelForCausalLM, PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from grpo_cli.config.keys import has_tag
from grpo_cli.config.root import Config
from grpo_cli.config.schema import Data
from grpo_cli.config.trees import REWARD_ARGUMENT, nest
from grpo_cli.engines.vllm_terms import served_rank
from grpo_cli.errors import RunError, UsageError
from grpo_cli.model.facts import read_model_facts
from grpo_cli.runs import history
from grpo_cli.runs.folder import RunFolder
from grpo_cli.settings import FREE_TEXT

log = logging.getLogger(__name__)

_PROBE = "What is 12 + 7? The answer is 19."
# Of the largest logit. bfloat16 keeps about three digits of each weight.
_TOLERANCE = {"float32": 1e-3, "bfloat16": 0.1}


def export(run: RunFolder, config: Config, target: Path, merge: bool, dtype: str) -> dict[str, Any]:
    """Writes the checkpoint that `config.model.adapter` names to a new folder."""
    target = target.expanduser().absolute()
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise UsageError(f"{target} is not empty. Choose another folder for --to.")
    if dtype != "float32" and not merge:
        raise UsageError("--dtype is for a merged model. Add --merge.")
    try:
        target.mkdir(parents=True, exist_ok=True)
    except OSError as cause:
        raise UsageError(f"{target} cannot be made: {cause.strerror}. Choose another folder for --to.") from None
    checkpoint, facts = Path(str(config.model.adapter)), read_model_facts(config.model.name)
    ids = torch.tensor([facts.tokenizer.encode(_PROBE)])
    # In float32: adding a small update to a bfloat16 weight rounds much of it away.
    model = AutoModelForCausalLM.from_pretrained(config.model.name, dtype=torch.float32)
    base_logits = _logits(model, ids)
    model = PeftModel.from_pretrained(model, str(checkpoint))
    trained_logits = _logits(model, ids)

    # Inside the target, which may be a mount or a link. Its files appear only once they are proven.
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=target) as scratch:
        partial = Path(scratch)
        if merge:
            model.merge_and_unload().to(getattr(torch, dtype)).save_pretrained(partial)
        else:
            for file in checkpoint.glob("adapter_*"):
                shutil.copy(file, partial)
        del model
        facts.tokenizer.save_pretrained(partial)
        # Without the base's sampling defaults: the policy was trained under none of them.
        stops = GenerationConfig(eos_token_id=facts.stop_ids, pad_token_id=facts.tokenizer.pad_token_id)
        stops.save_pretrained(partial)
        (partial / "README.md").write_text(_model_card(run, config, checkpoint, merge), encoding="utf-8")

        loader = AutoModelForCausalLM if merge else AutoPeftModelForCausalLM
        error = float(
            (_logits(loader.from_pretrained(str(partial), dtype=torch.float32), ids) - trained_logits).abs().max()
        )
        same_tokens = AutoTokenizer.from_pretrained(partial).encode(_PROBE) == ids[0].tolist()
        if not same_tokens or not error <= _TOLERANCE[dtype] * float(trained_logits.abs().max()):
            raise RunError(
                f"Loaded again, the export differs from the policy (logits by {error:.2g}). Nothing was written."
            )
        for file in list(partial.iterdir()):
            file.rename(target / file.name)
    change = float((trained_logits - base_logits).abs().max())
    if dtype != "float32" and error > change / 2:
        log.warning("Rounding to %s moves the logits about as much as training did. Export the adapter instead.", dtype)

    serve = ["vllm", "serve", str(target)]
    if not merge:
        rank = str(served_rank(config.model.lora.rank))
        serve = ["vllm", "serve", config.model.name, "--enable-lora", "--max-lora-rank", rank]
        serve += ["--generation-config", "vllm", "--lora-modules", f"policy={target}"]
    return {
        "status": "finished",
        "path": str(target),
        "checkpoint": str(checkpoint),
        "merged": merge,
        "logit_error": error,
        "logit_change": change,
        **_prompting(config.data),
        **(
            {"tasks": {name: _prompting(task.data) for name, task in config.trained_tasks.items()}}
            if config.tasks
            else {}
        ),
        "serve": shlex.join(serve),
    }


def _prompting(data: Data) -> dict[str, str | None]:
    """What must be added to a question for the model to see it as it did in training."""
    return {"system_prompt": data.system_prompt, "instruction": data.instruction}


@torch.no_grad()
def _logits(model: Any, ids: torch.Tensor) -> torch.Tensor:
    return model.eval()(input_ids=ids).logits


def _model_card(run: RunFolder, config: Config, checkpoint: Path, merge: bool) -> str:
    step, algo = int(checkpoint.name.removeprefix("step-")), config.algo.name
    header = {"library_name": "transformers" if merge else "peft", "tags": ["reinforcement-learning", algo]}
    if not Path(config.model.name).is_absolute():  # the hub refuses a card whose base is a path
        header["base_model"] = config.model.name
    scores = "".join(
        f"| {at} | {result['accuracy']:.1%} | {result['problems']} |\n"
        for at, result in history.evaluations(run).items()
        if at in (0, step) and result["accuracy"] is not None
    )
    # A card gets published, so it leaves out this machine's folders and servers, and what may be a judge's key.
    shown = {
        key: _without_folders(key, value)
        for key, value in run.settings().items()
        if not key.startswith(("sampler.", "logger.")) and not REWARD_ARGUMENT.fullmatch(key)
    }
    table = f"| Step | Accuracy | Problems |\n|---|---|---|\n{scores}\n" if scores else ""
    return (
        f"---\n{yaml.safe_dump(header)}---\n\n# {run.path.name}\n\n"
        f"{'A model merged from' if merge else 'A LoRA adapter for'} `{shown['model.name']}`, trained for {step} steps "
        f"with `grpo train algo={algo}`. Prompt it with the `data.system_prompt` and `data.instruction` below. "
        f"The base model's licence applies.\n\n{table}"
        f"## Settings\n\n````yaml\n{yaml.safe_dump(nest(shown), sort_keys=False, allow_unicode=True)}````\n"
    )


def _without_folders(key: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_without_folders(key, item) for item in value]
    return (
        Path(value).name if isinstance(value, str) and value.startswith("/") and not has_tag(key, FREE_TEXT) else value
    )
