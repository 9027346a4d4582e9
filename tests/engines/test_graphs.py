"""The embedded engine as a GPU runs it, on the pretended card: slots for FlashAttention, CUDA graphs and few waits.

A function whose name begins with `_` runs in a process that has the card.
"""

import asyncio
import logging
from dataclasses import replace

import pytest
import torch

from grpo_cli.engines.embedded import merged
from grpo_cli.engines.embedded.cache import FlashDecoding
from grpo_cli.engines.embedded.engine import EmbeddedEngine
from grpo_cli.engines.protocol import Decoding, Request, generate_all
from grpo_cli.records import TokenSequence
from support import on_card
from support.families import MULTIMODAL, PACKED, family_model
from support.pretend_cuda import counts
from support.tiny import STOPS, TURN_END, load, on_the_card

PREFIX = tuple(range(30, 40))
REQUESTS = [
    Request((*PREFIX, *range(n + 1)), 3, 10 * n, 26 - 5 * n, Decoding(1.0), context=(60, 61)[: n % 3]) for n in range(5)
]
WITHOUT_SLOTS = {"gemma2", "gpt_oss"}
WITH_EXPERTS = {"mixtral", "qwen3_next", *(name for name in (*PACKED, *MULTIMODAL) if "moe" in name)}


def gaps_to_the_trainer(engine, policy):
    """Under one adapter and then another. Rows leave and join, since fewer fit than there are."""
    gaps = []
    for version in 1, 2:
        for weight in policy.weights("policy").values():
            weight.data.mul_(1.3)
        engine.update_weights(version)
        turns = [
            (own, turn) for own, turns in zip(REQUESTS, generate_all(engine, REQUESTS), strict=True) for turn in turns
        ]
        sequences = [TokenSequence.of(0, own.prompt_ids + own.context, turn.ids) for own, turn in turns]
        sampled = torch.tensor([logprob for _, turn in turns for logprob in turn.logprobs])
        gaps.append((policy.fixed_logprobs(sequences).cpu() - sampled).abs())
        engine.rest()
    return torch.cat(gaps)


def _families(tiny, folders, dtype):
    found = {}
    for name, folder in folders.items():
        policy = on_the_card(tiny, f"model.name={folder}", f"model.dtype={dtype}")
        engine = EmbeddedEngine(policy, STOPS[:1], max_rows=7, sleeps=name == "phi3")
        gaps = gaps_to_the_trainer(engine, policy)
        found[name] = engine.merges, engine.has_slots, engine.captures, float(gaps.mean()), float(gaps.max())
    return found


def test_in_bfloat16_every_family_follows_the_trainer_with_all_that_it_can_take(tiny, models):
    folders = {name: family_model(models, name) for name in (*PACKED, "gemma3", "qwen3_5")}
    for name, (*kind, mean, _) in on_card.call(_families, tiny, folders, "bfloat16").items():
        assert kind == [True, name not in WITHOUT_SLOTS, name not in WITHOUT_SLOTS | WITH_EXPERTS], name
        assert mean < 0.03, name


def test_in_float32_passes_that_run_ahead_give_the_trainers_logprobs(tiny, models):
    folders = {name: family_model(models, name) for name in ("qwen2", "gemma2", "lfm2")}
    for *kind, _, largest in on_card.call(_families, tiny, folders, "float32").values():
        assert kind == [True, False, False] and largest < 1e-4


def freeze_the_length():
    """The kernel is told the longest row of the pass, which is right until a graph replays it."""
    flash = torch.ops.aten._flash_attention_forward

    def with_the_present_length(*arguments, **options):
        if options.get("max_k") == 512:
            options["max_k"] = max(map(decoders[-1]._filled, decoders[-1].rows)) + 8
        return flash(*arguments, **options)

    decoders, probe = [], EmbeddedEngine._probe
    EmbeddedEngine._probe = lambda self, decoder, **sizes: decoders.append(decoder) or probe(self, decoder, **sizes)
    with_the_present_length.default = flash.default
    torch.ops.aten._flash_attention_forward = with_the_present_length


def replace_the_weights():
    """Each merge makes a new buffer, which is right until a graph reads the old one."""
    merge, old = merged._Product.merge, []

    def into_a_new_buffer(product, noise):
        old.append(product.weight)
        product.weight = None
        merge(product, noise)

    merged._Product.merge = into_a_new_buffer


def _start_with(tiny, plant):
    said = []
    logging.getLogger("grpo_cli").addHandler(handler := logging.Handler())
    handler.emit = lambda record: said.append(record.getMessage())
    policy = on_the_card(tiny)
    plant()
    engine = EmbeddedEngine(policy, [], max_rows=7)
    gap = float(gaps_to_the_trainer(engine, policy).mean()) if plant is replace_the_weights else 0
    return engine.merges, engine.captures, said, gap


@pytest.mark.parametrize("plant", [freeze_the_length, replace_the_weights])
def test_a_fault_that_only_a_replay_has_is_caught_at_start_up_and_the_step_runs_eagerly(plant, tiny):
    merges, captures, warnings, gap = on_card.call(_start_with, tiny, plant)
    assert len(warnings) == 1, warnings
    assert merges and not captures and "CUDA graphs failed their check (it moves log-probs" in warnings[0]
    assert gap < 0.03


def break_flash_attention():
    FlashDecoding.attend = lambda *_: 1 / 0


def test_a_failure_of_flash_attention_costs_the_slots_and_not_the_merged_copy(tiny):
    merges, captures, [warning], _ = on_card.call(_start_with, tiny, break_flash_attention)
    assert merges and not captures and warning.startswith("FlashAttention failed")


def _sizes_around_long_rows(tiny):
    policy = on_the_card(tiny)
    engine, sizes = EmbeddedEngine(policy, [], max_rows=16, slot_length=40), []
    usual = [Request((n, 2, 3), 2, 10 * n, 20, Decoding(1.0)) for n in range(6)]
    long = Request((1, 2), 2, 0, 20, Decoding(1.0), context=tuple(range(100)))

    async def the_long_one_last():
        running = asyncio.gather(*map(engine.generate, usual))
        while not engine.usage.passes:
            await engine.loop.idle()
        return [await engine.generate(long), await running][0]

    generate_all(engine, usual[:1])
    sizes.append(engine._decoder.step.cache.size[2:])
    engine.take_usage()
    turns = engine.loop.run(the_long_one_last())
    sizes.append(engine._decoder.step.cache.size[2:])
    generate_all(engine, usual)
    sizes.append(engine._decoder.step.cache.size[2:])
    trainers = policy.fixed_logprobs([TokenSequence.of(0, long.prompt_ids + long.context, turn.ids) for turn in turns])
    return sizes, float((trainers.cpu() - torch.tensor([*turns[0].logprobs, *turns[1].logprobs])).abs().mean())


def test_rows_beyond_the_planned_length_get_fewer_slots_in_the_same_memory_and_leave_no_trace(tiny):
    sizes, gap = on_card.call(_sizes_around_long_rows, tiny)
    assert sizes == [(16, 40), (4, 160), (16, 40)] and gap < 0.03


def _waits_and_passes(tiny):
    engine = EmbeddedEngine(on_the_card(tiny), [], max_rows=8)
    requests = [Request((n, 2, 3), 4, 10 * n, 32, Decoding(1.0, 0.9, 20), context=(4,) * n) for n in range(4)]
    generate_all(engine, requests)
    engine.take_usage()
    counts.waits.clear()
    counts.operations.clear()
    generate_all(engine, requests)
    return counts.waits.total(), counts.operations["replay"], engine.take_usage().passes


def test_the_host_waits_once_in_eight_passes_and_each_half_of_a_pass_is_one_replay(tiny):
    waits, replays, passes = on_card.call(_waits_and_passes, tiny)
    assert (waits, passes) == (8, 64) and replays == 2 * passes - 2  # a prefill stands for a first half


def _paused_and_whole(tiny):
    engine = EmbeddedEngine(on_the_card(tiny), [TURN_END], max_rows=16)
    engine.stop_ids.clear()
    requests = [replace(each, max_tokens=30, pausable=n % 2 == 0) for n, each in enumerate(REQUESTS)]

    async def with_a_pause():
        sampling = asyncio.gather(*map(engine.generate, requests))
        while not engine.usage.passes:
            await engine.loop.idle()
        engine.pause()
        return await sampling

    return [
        [[list(turn.ids) for turn in turns] for turns in each]
        for each in (engine.loop.run(with_a_pause()), generate_all(engine, requests))
    ]


def test_a_pause_with_passes_in_flight_keeps_what_was_read_and_leaves_the_other_rows_as_they_are(tiny):
    paused, whole = on_card.call(_paused_and_whole, tiny)
    assert paused == [[ids[: 30 if n % 2 else 8] for ids in group] for n, group in enumerate(whole)]


def test_rounding_to_bfloat16_keeps_a_change_far_below_its_last_digit(tiny):
    _, policy = load(tiny, "model.dtype=bfloat16")
    layers = merged.MergedLayers(policy.network)
    layer = policy.decoder.layers[0].mlp.down_proj
    layer.lora_B["default"].weight.data.mul_(0.01)
    change, target = layer.get_delta_weight("default").float(), torch.empty_like(layer.weight)
    merged._merge_into(target, layer, layers.noise)
    kept = (target.float() - layer.weight.float()).flatten() @ change.flatten() / change.square().sum()
    nearest = ((layer.weight + change).bfloat16().float() - layer.weight.float()).flatten() @ change.flatten()
    assert kept.item() == pytest.approx(1, abs=0.1) and nearest / change.square().sum() < 0.8
