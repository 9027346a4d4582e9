"""Times an update of a windowed model and of a mixture, here and in TRL, on the same work.

The models are random, with the layers of Gemma 3 and of Qwen3-MoE at a size that a CPU trains in seconds. A random
model hardly ever stops, so responses have the full length on both sides, and none is padded.
"""

import argparse
import json
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from against_trl import compare, trl_python
from measuring import HERE, Work, measure, run_ours, write_questions
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from grpo_cli.model.families import without_weights
from grpo_cli.model.targets import chosen_layers

LAYERS = {"hidden_size": 640, "num_hidden_layers": 6, "num_attention_heads": 4, "num_key_value_heads": 1}
MODELS: dict[str, dict[str, Any]] = {
    "gemma3_text": {"intermediate_size": 2048, "head_dim": 256, "sliding_window": 64},
    "qwen3_moe": {"moe_intermediate_size": 256, "head_dim": 128, "num_experts": 32, "num_experts_per_tok": 4},
}


def write_model(kind: str, folder: Path) -> str:
    """With SmolLM2's tokenizer and template."""
    words = AutoTokenizer.from_pretrained(Work.model)
    tokens = {"vocab_size": len(words), "eos_token_id": words.eos_token_id, "pad_token_id": words.pad_token_id}
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **LAYERS | MODELS[kind] | tokens)).save_pretrained(
        folder
    )
    words.save_pretrained(folder)
    return str(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help="these, or real models by their names")
    parser.add_argument("--data", default="openai/gsm8k:main@train", help="GSM8K's training questions")
    parser.add_argument("--trl-env", type=Path, default=Path(".venv-trl"), help="made if it is not there")
    parser.add_argument("--repeats", type=int, default=2)
    options = parser.parse_args()
    python = trl_python(options.trl_env.absolute())
    print("| | grpo | TRL | ratio (range) |\n|---|---|---|---|")
    for name in options.models:
        with tempfile.TemporaryDirectory() as temporary:
            scratch = Path(temporary)
            model = write_model(name, scratch / "model") if name in MODELS else name
            # PEFT's all-linear would give TRL the experts to train too, so both sides are told our layers.
            layers = chosen_layers(without_weights(AutoConfig.from_pretrained(model)), "all-linear")
            work = Work(model, steps=2 * options.repeats, targets=layers)
            data = write_questions(options.data, work.prompts, scratch / "questions.jsonl")
            ours = run_ours(work, data, scratch / "ours")
            command = [python, HERE / "trl_side.py", json.dumps(asdict(work)), data, scratch / "trl"]
            trl = measure([str(part) for part in command], scratch / "trl")
        steps = ours.steps[1::2], trl.steps[1::2]  # the first warms up, and in every other half of the groups are tied
        compare(f"{name}: update, s", *steps, lambda step: step["update"])
        compare(f"{name}: sampling, s", *steps, lambda step: step["time/sample"])
        compare(f"{name}: peak host memory, GiB", [ours], [trl], lambda run: run.peak_gib, invert=True)


if __name__ == "__main__":
    main()
