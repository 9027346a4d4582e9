"""The checks of the trainer: its attention kernels, the update's speed and memory, and a short training."""

import os
import time
from statistics import fmean
from typing import Any

import torch

from grpo_cli.commands.train import train
from grpo_cli.config.compose import compose
from grpo_cli.doctor.checks import REPORT_IT, Finding, judged
from grpo_cli.doctor.device import Work, best_seconds, largest_operations, peak_bytes
from grpo_cli.doctor.fixture import Fixture
from grpo_cli.memory.footprint import GIB
from grpo_cli.model import self_check
from grpo_cli.model.kernels.attention import SdpaLayout, VarlenLayout
from grpo_cli.model.model import Model
from grpo_cli.records import GAP, TokenSequence
from grpo_cli.system.files import read_rows

_WORTH_COMPILING = 1.05
_REWARD = """
def low_ids(completion_ids, **_):
    return [sum(token < {half} for token in ids) / len(ids) for ids in completion_ids]
"""


def check_sdpa(fixture: Fixture) -> Finding:
    return _check_layout(fixture, SdpaLayout)


def check_varlen(fixture: Fixture) -> Finding:
    if fixture.card is None or not fixture.card.has_bfloat16:
        return Finding("skipped", "The variable-length kernel needs a GPU with bfloat16.")
    return _check_layout(fixture, VarlenLayout)


def _check_layout(fixture: Fixture, layout: type[SdpaLayout]) -> Finding:
    """Compares the packed pass with the model's own, on longer groups than at start-up, and times it."""
    model, probe, work = fixture.model, fixture.ragged_groups(2, fixture.response_limit // 8), _update_work(fixture)
    chosen, plan = model.layout, fixture.plan("sampler=transformers")
    try:
        model.use_layout(None)
        plain = self_check.measure(model, probe)
        allowed = self_check.tolerance(model, probe, plain)
        model.use_layout(layout)
        found = self_check.difference(self_check.measure(model, probe), plain)
        kernel = self_check.kernel_error(layout, fixture.device, model.dtype)
        figures = vars(found) | {"kernel_error": kernel} | _speed(fixture, lambda: fixture.update(work, plan), work)
    finally:
        model.use_layout(chosen)
    return judged(
        found.within(allowed) and kernel <= self_check.KERNEL_TOLERANCE,
        f"Against the plain pass it moves {found}, and attention alone by {kernel:.2g}.",
        f"Training falls back to a slower path if its own check at start-up fails too. {REPORT_IT}",
        figures,
    )


def _update_work(fixture: Fixture) -> list[TokenSequence]:
    return fixture.ragged_groups(fixture.update_groups, fixture.response_limit)


def _speed(fixture: Fixture, update: Work, work: list[TokenSequence]) -> dict[str, Any]:
    rate = sum(map(len, work)) / best_seconds(update, fixture.device, repeats=1)
    peak = round(peak_bytes(update, fixture.device) / GIB, 2) if fixture.card else None
    return {"tokens_per_second": round(rate), "peak_gib": peak}


def check_update(fixture: Fixture) -> Finding:
    """Times an update against the card's limit for products, and against a padded one as stock trainers run it."""
    model, work, plan = fixture.model, _update_work(fixture), fixture.plan("sampler=transformers")
    shape, chosen, responses = plan.footprint.shape, model.layout, sum(map(len, work))
    packed = _speed(fixture, lambda: fixture.update(work, plan), work)
    prompts = sum({sequence.group: len(sequence.prompt_ids) for sequence in work}.values())
    # Frozen weights need one product forward and one backward, each of two operations a weight.
    flops = 4 * ((prompts + responses) * shape.layer_parameters + responses * shape.hidden * shape.vocabulary)
    share = flops * packed["tokens_per_second"] / responses / fixture.limits[0]
    operations = largest_operations(lambda: fixture.update(work[:16], plan), fixture.device)
    rows = max(plan.footprint.plain_tokens(2 * plan.micro_batch_tokens) // plan.workload.longest_sequence, 1)
    try:
        model.use_layout(None)
        padded = _speed(fixture, lambda: _padded_update(model, work[:16], min(rows, 8)), work[:16])
    finally:
        model.use_layout(chosen)
    rate = packed["tokens_per_second"]
    return judged(
        chosen is not None,
        f"{rate:,} tokens a second on the {'packed' if chosen else 'plain'} path: {share:.0%} of the limit for "
        f"products, and {rate / padded['tokens_per_second']:.1f} times a padded update.",
        f"The packed path failed its check at start-up. {REPORT_IT}",
        packed | {"share_of_limit": round(share, 3), "padded": padded, "largest_operations": operations},
    )


def _padded_update(model: Model, sequences: list[TokenSequence], rows: int) -> None:
    """Micro-batches of padded rows, with all of their logits."""
    for start in range(0, len(sequences), rows):
        tensors = [torch.tensor([*sequence.prompt_ids, *sequence.ids]) for sequence in sequences[start : start + rows]]
        padded = torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=-1).to(model.device)
        ids, mask = padded.clamp(min=0), padded >= 0
        with model.network.autocast():
            logits = model.peft_model(input_ids=ids, attention_mask=mask, use_cache=False).logits[:, :-1]
        logprobs = logits.float().log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]
        (logprobs * mask[:, 1:])[:, len(sequences[start].prompt_ids) - 1 :].sum().backward()
    model.peft_model.zero_grad()


def check_update_memory(fixture: Fixture) -> Finding:
    plan = fixture.plan("sampler=transformers")
    work = fixture.ragged_groups(fixture.update_groups, fixture.response_limit)
    planned = plan.activations + 4 * plan.footprint.adapter_parameters  # with the gradients
    peak = peak_bytes(lambda: fixture.update(work, plan), fixture.device)
    return judged(
        peak <= planned,
        f"An update's peak is {peak / GIB:.3g} GiB, and the plan allows {planned / GIB:.3g}.",
        f"The plan is too small here. Set train.micro_batch_tokens below {plan.micro_batch_tokens}. {REPORT_IT}",
        {"peak_gib": peak / GIB, "planned_gib": planned / GIB, "micro_batch_tokens": plan.micro_batch_tokens},
    )


def check_compile(fixture: Fixture) -> Finding:
    """Times an update with `model.compile` and without, after the check that training makes of it."""
    model, work, plan = fixture.model, _update_work(fixture), fixture.plan("sampler=transformers")
    if not (layout := model.layout):
        return Finding("skipped", "model.compile needs the packed path.")
    if os.environ.get("TORCHDYNAMO_DISABLE") == "1":
        return Finding("skipped", "TORCHDYNAMO_DISABLE=1 turns torch.compile off.")
    eager, began = _speed(fixture, lambda: fixture.update(work, plan), work), time.perf_counter()
    try:
        if fault := self_check.try_compiling(model, fixture.ragged_groups(2, fixture.response_limit // 8)):
            return Finding("warning", f"model.compile fails its check: {fault}", "Leave it off. Training needs none.")
        seconds = time.perf_counter() - began
        fused = _speed(fixture, lambda: fixture.update(work, plan), work)
    finally:
        model.use_layout(layout)
    gain = fused["tokens_per_second"] / eager["tokens_per_second"]
    advice = "Set model.compile=true for long runs." if gain > _WORTH_COMPILING else "Leave model.compile off."
    summary = f"A compiled update runs at {gain:.2f} times the speed, after {seconds:.0f} s of compiling. {advice}"
    figures = {"gain": round(gain, 3), "compiling_seconds": round(seconds, 1), "eager": eager, "compiled": fused}
    return Finding("ok", summary, figures=figures)


def training_arguments(fixture: Fixture, name: str, steps: int) -> list[str]:
    """A task that the random model can learn: to prefer the lower half of the token ids."""
    reward = fixture.scratch / "reward.py"
    reward.write_text(_REWARD.format(half=fixture.size.vocab_size // 2))
    task = ["data=arithmetic", f"reward={reward}:low_ids", "reward.correct=null", "rollout.max_new_tokens=8"]
    training = [f"train.steps={steps}", f"train.lr={3e-3 if fixture.is_tiny else 1e-4}", "train.warmup_steps=0"]
    output = ["eval.every=0", "logger.report=false", "train.save_every=1000", f"run.dir={fixture.scratch / name}"]
    return [*fixture.settings, *task, *training, *output]


def check_learning(fixture: Fixture) -> Finding:
    arguments = [*training_arguments(fixture, "learning", steps=15), "rollout.prompts=4", "sampler=transformers"]
    train(compose(arguments))
    metrics = read_rows(fixture.scratch / "learning" / "metrics.jsonl")
    rewards, gap = [row["reward"] for row in metrics], max(row[GAP] for row in metrics)
    early, late = fmean(rewards[:2]), fmean(rewards[-3:])
    return judged(
        late - early > (1 - early) / 3,
        f"In {len(metrics)} steps the reward goes from {early:.2f} to {late:.2f}.",
        f"It should close over a third of its distance to 1, so do not train here. {REPORT_IT}",
        {"reward_early": early, "reward_late": late, "largest_gap": gap},
    )
