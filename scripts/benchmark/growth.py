"""How time and memory grow: with ten times the prompts, and with a vocabulary of 152,000."""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

from measuring import Work, run_ours, write_questions
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer


def with_prompts(source: str, scratch: Path) -> None:
    """The same questions ten times over, so that the work is ten times as large."""
    work = Work(max_new_tokens=48, steps=2)  # with fewer, the smaller run would not fill its micro-batches
    questions, runs = write_questions(source, work.prompts, scratch / "questions.jsonl"), []
    for factor in (1, 10):
        more = replace(work, prompts=factor * work.prompts)
        runs.append(run_ours(more, questions, scratch / f"prompts-{factor}", "sampler.max_rows=32"))
        print(f"{more.prompts} prompts: {runs[-1].steps[-1]['step_time']:.1f} s a step, {runs[-1].peak_gib:.2f} GiB")
    time = runs[1].steps[-1]["step_time"] / runs[0].steps[-1]["step_time"]
    print(f"Ten times the prompts: {time:.1f}x the time, {runs[1].peak_gib / runs[0].peak_gib:.2f}x the memory.\n")


def with_vocabulary(source: str, scratch: Path) -> None:
    """A small random model under Qwen's output layer, so that whole logits would dwarf all else."""
    sizes = {"hidden_size": 128, "intermediate_size": 2048, "num_hidden_layers": 4, "num_attention_heads": 4}
    config = AutoConfig.for_model("qwen2", vocab_size=152_000, num_key_value_heads=2, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(scratch / "model")
    AutoTokenizer.from_pretrained(Work.model).save_pretrained(scratch / "model")
    questions = write_questions(source, 4, scratch / "questions.jsonl")
    print(
        "| Response tokens | train.micro_batch_tokens | Peak memory, GiB | Their logits alone, GiB |\n|---|---|---|---|"
    )
    for prompts, limit in (4, 1024), (16, 1024), (16, 8192):
        work = Work(str(scratch / "model"), prompts, max_new_tokens=64)
        run = run_ours(
            work, questions, scratch / f"{prompts}-{limit}", f"train.micro_batch_tokens={limit}", "sampler.max_rows=32"
        )
        tokens = run.steps[0]["tokens"]
        print(f"| {tokens:,} | {limit:,} | {run.peak_gib:.2f} | {tokens * config.vocab_size * 4 / 2**30:.2f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="openai/gsm8k:main@train", help="GSM8K's training questions")
    with tempfile.TemporaryDirectory() as temporary:
        with_prompts(parser.parse_args().data, Path(temporary))
        with_vocabulary(parser.parse_args().data, Path(temporary))
