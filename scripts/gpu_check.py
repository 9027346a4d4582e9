"""Checks the CUDA path on Qwen2.5-0.5B's shape with random weights. It needs no download and no vLLM.

It compares the bfloat16 fast path with the plain one, times an update against a plain padded one, and runs a short
training. `--tiny` runs the same logic at a size for a CPU.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import torch
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from grpo_cli.config.compose import compose
from grpo_cli.jobs.train import train
from grpo_cli.policy import self_check
from grpo_cli.policy.attention import SdpaLayout, VarlenLayout
from grpo_cli.policy.loading import load_policy
from grpo_cli.policy.model_info import read_model_info
from grpo_cli.policy.policy import Policy
from grpo_cli.ranks import join_ranks
from grpo_cli.records import Span
from grpo_cli.tracking.files import read_rows
from grpo_cli.training.passes import Passes


@dataclass(frozen=True)
class Size:
    vocab_size: int = 151_936
    hidden_size: int = 896
    intermediate_size: int = 4864
    num_hidden_layers: int = 24
    num_attention_heads: int = 14


TINY = Size(300, 64, 96, 2, 4)
REWARD = """
def low_ids(completion_ids, **_):
    return [sum(token < {half} for token in ids) / len(ids) for ids in completion_ids]
"""


def write_model(folder: Path, size: Size) -> None:
    """With a byte tokenizer, and an output layer in which one direction favours the lower half of the ids."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen2", **vars(size), num_key_value_heads=2))
    model.lm_head.weight.data[: size.vocab_size // 2] += torch.randn(size.hidden_size) * 0.5 / size.hidden_size**0.5
    model.to(torch.bfloat16).save_pretrained(folder)
    core = Tokenizer(BPE({symbol: n for n, symbol in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|endoftext|>").save_pretrained(folder)


def ragged_groups(vocabulary: int, groups: int, longest: int) -> list[Span]:
    draw = random.Random(0)

    def tokens(low: int, high: int) -> list[int]:
        return draw.choices(range(vocabulary), k=draw.randint(low, high))

    prompts = [tokens(longest // 8, longest // 3) for _ in range(groups)]
    return [
        Span(group, prompt, tokens(longest // 4, longest)) for group, prompt in enumerate(prompts) for _ in range(8)
    ]


def padded_update(policy: Policy, spans: list[Span]) -> None:
    """As a stock trainer does it: micro-batches of eight padded rows, with all of their logits."""
    for start in range(0, len(spans), 8):
        rows = [torch.tensor(span.prompt_ids + span.ids) for span in spans[start : start + 8]]
        padded = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1).to(policy.device)
        ids, mask = padded.clamp(min=0), padded >= 0
        with policy.autocast():
            logits = policy.model(input_ids=ids, attention_mask=mask, use_cache=False).logits[:, :-1]
        logprobs = logits.float().log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]
        (logprobs * mask[:, 1:])[:, len(spans[start].prompt_ids) - 1 :].sum().backward()


def packed_update(passes: Passes, spans: list[Span]) -> None:
    for batch in passes.own_batches(spans):
        passes.policy.logprobs([spans[index] for index in batch])[0].sum().backward()


def speed(update: Callable[[], None], tokens: int, cuda: bool) -> dict[str, float | None]:
    update()  # warms up
    if cuda:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    update()
    if cuda:
        torch.cuda.synchronize()
    rate = round(tokens / (time.perf_counter() - start))
    return {
        "tokens_per_second": rate,
        "peak_gib": round(torch.cuda.max_memory_allocated() / 2**30, 2) if cuda else None,
    }


def check_paths(settings: list[str], size: Size, longest: int) -> dict[str, dict]:
    config = compose(settings)
    with join_ranks() as ranks:
        policy, cuda = load_policy(config, read_model_info(config.model.name), ranks), ranks.device.type == "cuda"
        probe, work = ragged_groups(size.vocab_size, 2, longest // 4), ragged_groups(size.vocab_size, 8, longest)
        tokens, passes = sum(map(len, work)), Passes(policy, ranks, 16 * longest)
        policy.use_layout(None)
        plain = self_check.measure(policy, probe)
        results: dict[str, dict] = {"padded": speed(lambda: padded_update(policy, work), tokens, cuda)}
        for layout in [SdpaLayout] + [VarlenLayout] * cuda:
            policy.model.zero_grad()
            policy.use_layout(layout)
            try:
                found = self_check.difference(self_check.measure(policy, probe), plain)
                result = vars(found) | speed(lambda: packed_update(passes, work), tokens, cuda)
                kernel = self_check.kernel_error(layout, ranks.device, policy.dtype)
                ok = found.within(self_check.TOLERANCE[policy.dtype]) and kernel <= self_check.KERNEL_TOLERANCE
                results[layout.__name__] = result | {"kernel_error": kernel, "ok": ok}
            except RuntimeError as error:
                results[layout.__name__] = {"error": str(error), "ok": False}
    return results


def check_learning(settings: list[str], size: Size, scratch: Path, lr: float) -> dict[str, float]:
    (scratch / "reward.py").write_text(REWARD.format(half=size.vocab_size // 2))
    task = ["data=arithmetic", f"reward={scratch / 'reward.py'}:low_ids", "reward.correct=null", "sampler=transformers"]
    sizes = [
        "rollout.prompts=4",
        "rollout.max_new_tokens=8",
        "train.steps=15",
        f"train.lr={lr}",
        "train.warmup_steps=0",
    ]
    train(compose([*settings, *task, *sizes, "eval.every=0", "logger.report=false", f"run.dir={scratch / 'run'}"]))
    rewards = [row["reward"] for row in read_rows(scratch / "run" / "metrics.jsonl")]
    early, late = fmean(rewards[:2]), fmean(rewards[-3:])
    return {"reward_early": early, "reward_late": late, "ok": late - early > (1 - early) / 3}


def check(tiny: bool) -> dict[str, dict]:
    size = TINY if tiny else Size()
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        write_model(scratch / "model", size)
        settings = [f"model.name={scratch / 'model'}", "model.dtype=bfloat16"]
        paths = check_paths(settings, size, longest=32 if tiny else 384)
        return paths | {"learning": check_learning(settings, size, scratch, lr=3e-3 if tiny else 1e-4)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    at_tiny_size = parser.parse_args().tiny
    if not at_tiny_size and not torch.cuda.is_available():
        sys.exit("There is no CUDA device. Add --tiny to try the logic on a CPU.")
    report = check(at_tiny_size)
    print(
        json.dumps({"device": torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"} | report, indent=2)
    )
    sys.exit(0 if all(part.get("ok", True) for part in report.values()) else 1)
