"""The checks of sampling: its speed on both engines, and vLLM beside the trainer, with its swaps, sleep and memory."""

import contextlib
from dataclasses import replace
from typing import Any

import torch

from grpo_cli.doctor.checks import REPORT_IT, Finding, judged
from grpo_cli.doctor.device import seconds_of
from grpo_cli.doctor.fixture import GROUP_SIZE, Fixture
from grpo_cli.engines.checks import AdapterProbe, probe_adapter
from grpo_cli.engines.embedded.engine import EmbeddedEngine
from grpo_cli.engines.protocol import Engine, Request, generate_all
from grpo_cli.engines.vllm_local import VllmEngine
from grpo_cli.memory.footprint import GIB
from grpo_cli.memory.plan import MemoryPlan, engine_dtype
from grpo_cli.model.kernels.attention import VarlenLayout
from grpo_cli.model.self_check import TOLERANCE, difference, measure, probe_sequences
from grpo_cli.records import Turn

_WITHOUT_VLLM = f"Use sampler=transformers or sampler=vllm_server here. {REPORT_IT}"


def check_embedded(fixture: Fixture) -> Finding:
    plan = fixture.plan("sampler=transformers")
    sampler = EmbeddedEngine.as_planned(fixture.model, fixture.facts.stop_ids, plan)
    with contextlib.closing(sampler):
        found = _time_sampling(fixture, sampler, plan, fixture.model.dtype)
    found = replace(found, figures=found.figures | {"merged": sampler.merges, "cuda_graphs": sampler.captures})
    if fixture.model.layout is VarlenLayout and not sampler.captures:
        return replace(found, status="warning", advice=f"Its CUDA graphs failed their check. {REPORT_IT}")
    return found


def check_vllm_speed(fixture: Fixture) -> Finding:
    sampler, plan = fixture.vllm, fixture.vllm_plan
    sampler.update_weights(0)
    found = _time_sampling(fixture, sampler, plan, engine_dtype(fixture.model.dtype, fixture.card))
    # An evaluation fills the engine. Its passes are slow if they have no CUDA graph, or if the host is the limit.
    widest = _tokens_per_second(fixture, sampler, fixture.requests(fixture.response_limit // 4, 40, plan.rows))
    adapter, sampler.adapter = sampler.adapter, None
    bare = _steps_tokens_per_second(fixture, sampler, seed=20)
    sampler.adapter = adapter
    summary = (
        f"{found.summary} That is {found.figures['tokens_per_second'] / bare:.0%} of the bare base's speed. "
        f"On all {plan.rows} rows, {widest:,.0f} tokens a second."
    )
    figures = {"most_rows": plan.rows, "tokens_per_second_on_most_rows": round(widest)}
    return replace(found, summary=summary, figures=found.figures | figures | {"bare_tokens_per_second": round(bare)})


def _time_sampling(fixture: Fixture, sampler: Engine, plan: MemoryPlan, dtype: torch.dtype) -> Finding:
    """Times a step's responses, against the least that the card allows."""
    rate, length = _steps_tokens_per_second(fixture, sampler, seed=10), fixture.response_limit // 2
    # A decoding pass reads every weight and its rows' keys and values, and multiplies each row with every weight.
    shape, (flops, bandwidth) = plan.footprint.shape, fixture.limits
    rows = min(plan.rows, fixture.prompts * GROUP_SIZE)
    weights = shape.layer_parameters + shape.hidden * shape.vocabulary
    cached = rows * (fixture.prompt_tokens / GROUP_SIZE + length / 2) * shape.cache_per_token
    limit = rows / max((weights + cached) * dtype.itemsize / bandwidth, 2 * rows * weights / flops)
    summary = f"{rate:,.0f} tokens a second on {rows} rows: {rate / limit:.1%} of what the limits allow."
    figures = {"tokens_per_second": round(rate), "rows": rows, "share_of_limit": round(rate / limit, 4)}
    return Finding("ok", summary, figures=figures | {"length": length})


def _steps_tokens_per_second(fixture: Fixture, sampler: Engine, seed: int) -> float:
    generate_all(sampler, fixture.requests(4, seed))  # warms up
    return _tokens_per_second(fixture, sampler, fixture.requests(fixture.response_limit // 2, seed + 1))


def _tokens_per_second(fixture: Fixture, sampler: Engine, requests: list[Request]) -> float:
    groups: list[list[Turn]] = []
    seconds = seconds_of(lambda: groups.extend(generate_all(sampler, requests)), fixture.device)
    return sum(len(turn.ids) for turns in groups for turn in turns) / seconds


def _probe(fixture: Fixture, seed: int) -> AdapterProbe:
    """Always on one prompt, of several cache blocks, so that keys left from an earlier adapter would show."""
    return probe_adapter(fixture.vllm, fixture.model, tuple(range(150)), max_tokens=6, seed=seed)


def _figures(probe: AdapterProbe) -> dict[str, Any]:
    return {"gap": probe.gap, "adapter_effect": probe.effect}


def check_vllm_start(fixture: Fixture) -> Finding:
    fixture.update(fixture.ragged_groups(1, 16), fixture.vllm_plan)  # the trainer is on the card first, as in a run
    seconds = seconds_of(lambda: fixture.vllm, fixture.device)
    probe = _probe(fixture, seed=0)
    fixture.update(fixture.ragged_groups(1, 16), fixture.vllm_plan)  # the trainer still works beside it
    return judged(
        probe.follows,
        f"It starts beside the trainer in {seconds:.0f} s. {probe}",
        _WITHOUT_VLLM,
        _figures(probe) | {"start_seconds": round(seconds, 1)},
    )


def check_vllm_swaps(fixture: Fixture) -> Finding:
    probes = [_probe(fixture, seed) for seed in (1, 2, 3)]
    worst = max(probes, key=lambda probe: (not probe.follows, probe.gap))
    seconds = seconds_of(lambda: fixture.vllm.update_weights(0), fixture.device)
    return judged(
        worst.follows,
        f"A swap takes {seconds:.2f} s. Three adapters sample in turn. {worst}",
        _WITHOUT_VLLM,
        _figures(worst) | {"swap_seconds": round(seconds, 3)},
    )


def check_vllm_sleep(fixture: Fixture) -> Finding:
    sampler, plan = fixture.vllm, fixture.vllm_plan
    before = _free_bytes(fixture)
    asleep = seconds_of(sampler.rest, fixture.device)
    freed = _free_bytes(fixture) - before
    fixture.update(fixture.ragged_groups(2, fixture.response_limit), plan)
    awake = seconds_of(lambda: sampler.update_weights(0), fixture.device)
    probe = _probe(fixture, seed=4)
    weights = plan.footprint.shape.parameters * engine_dtype(fixture.model.dtype, fixture.card).itemsize
    expected = plan.cache + weights if fixture.card else 0
    frees = (
        f"frees {freed / GIB:.1f} of an expected {expected / GIB:.1f} GiB" if fixture.card else "frees nothing on a CPU"
    )
    return judged(
        probe.follows and freed >= 0.9 * expected,
        f"Sleep {frees}, and with waking takes {asleep + awake:.1f} s. {probe}",
        f"Set sampler.vllm.sleep=false here. {REPORT_IT}",
        _figures(probe) | {"freed_gib": freed / GIB, "sleep_seconds": asleep, "wake_seconds": awake},
    )


def check_shared_base(fixture: Fixture) -> Finding:
    """The trainer computes with vLLM's weights, also while the engine sleeps, and the engine is right after that."""
    model, sequences = fixture.model, probe_sequences(fixture.facts.tokenizer)
    if engine_dtype(model.dtype, fixture.card) != model.dtype:
        return Finding("skipped", "This card trains in float32, which vLLM's adapters do not take.")
    sizes = "sampler.vllm.sleep=true" if fixture.card else "sampler.vllm.kv_cache_gib=0.1"
    plan, apart = fixture.plan("sampler=vllm", "sampler.vllm.share_base=true", sizes), measure(model, sequences)
    sampler = VllmEngine(fixture.config().sampler.vllm, fixture.facts, plan, model, fixture.ranks)
    try:
        before = _free_bytes(fixture)
        sampler.rest()
        freed, moved = _free_bytes(fixture) - before, difference(measure(model, sequences), apart)
        probe = probe_adapter(sampler, model, tuple(range(150)), max_tokens=6, seed=0)
    finally:
        sampler.close(failed=True)  # which leaves its shutdown to the process's end
    return judged(
        probe.follows and moved.within(TOLERANCE[model.dtype]) and freed >= (0.9 * plan.cache if fixture.card else 0),
        f"vLLM's weights move the trainer's {moved}, and sleep frees {freed / GIB:.1f} GiB. {probe}",
        f"Set sampler.vllm.share_base=false here. {REPORT_IT}",
        _figures(probe) | {"gradient_difference": moved.gradient, "freed_gib": freed / GIB},
    )


def _free_bytes(fixture: Fixture) -> int:
    if fixture.card is None:
        return 0
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]


def check_vllm_memory(fixture: Fixture) -> Finding:
    """Runs the plan's largest round and a whole update with the engine awake, and reads the card's own counter."""
    plan, free = fixture.vllm_plan, [_free_bytes(fixture)]
    fixture.vllm.update_weights(0)
    requests = fixture.requests(16, 30, plan.rows)
    phases = (
        lambda: generate_all(fixture.vllm, requests),
        lambda: fixture.update(fixture.ragged_groups(fixture.update_groups, fixture.response_limit), plan),
    )
    for phase in phases:
        phase()
        if fixture.card:  # torch keeps what it has reserved, so what is free after a phase is the least during it
            free.append(torch.cuda.mem_get_info()[0])
    if fixture.card is None:
        return Finding("skipped", "A round and an update ran beside vLLM, but only a GPU has a peak to compare.")
    footprint = plan.footprint
    moments = 8 * footprint.adapter_parameters  # no optimiser runs here
    planned = footprint.weights + footprint.adapters - moments + plan.sampler + plan.activations + fixture.card.margin
    peak = fixture.card.free - min(free)
    return judged(
        peak <= planned,
        f"The trainer and vLLM together peak at {peak / GIB:.1f} GiB, and the plan allows {planned / GIB:.1f}.",
        f"The plan is too small here. Set sampler.vllm.kv_cache_gib below {plan.cache / GIB:.1f}. {REPORT_IT}",
        {"peak_gib": peak / GIB, "planned_gib": planned / GIB, "cache_gib": plan.cache / GIB, "rows": plan.rows},
    )
