import asyncio
import random
import weakref
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders
from tokenizers.models import BPE
from transformers import AutoConfig

from grpo_cli.commands.planning import engine_for
from grpo_cli.config.compose import compose
from grpo_cli.engines import checks as engines
from grpo_cli.engines.embedded.engine import EmbeddedEngine
from grpo_cli.engines.embedded.merged import TrainersLayers
from grpo_cli.engines.embedded.step import pick_tokens
from grpo_cli.engines.protocol import Decoding, Repetition, Request, StopStrings, generate_all
from grpo_cli.errors import RunError, UsageError
from grpo_cli.memory.cards import named_card
from grpo_cli.model.adapters import served_rank
from grpo_cli.model.facts import ModelFacts
from support.pausing import assert_pauses_and_continues
from support.plain import PlainModel
from support.tiny import NO_TEXT, STOPS, load, tokenizer

REQUESTS = [
    Request((1 + n, STOPS[0], *range(10, 10 + 3 * n)), 1 + n % 4 * 2, 100 * n, 3 + 2 * n, Decoding(0.6))
    for n in range(7)
]


def sample(policy, max_rows=64, requests=REQUESTS):
    return generate_all(EmbeddedEngine(policy, STOPS, max_rows), requests)


def ids(groups):
    return [[c.ids for c in group] for group in groups]


@pytest.mark.parametrize("kind", ["qwen2", "qwen3", "llama"])
def test_logprobs_are_the_plain_models_at_the_temperature(kind, tiny, models):
    _, policy = load(tiny, f"model.name={models[kind]}")
    stock = PlainModel(models[kind], policy.weights("policy"), 0.6)
    for request, group in zip(REQUESTS, sample(policy, max_rows=5), strict=True):
        assert len(group) == request.n
        for c in group:
            assert list(c.logprobs) == pytest.approx(stock.logprobs(request.prompt_ids, c.ids)[0].tolist(), abs=5e-5)


def test_samples_depend_on_their_seed_and_not_on_their_neighbours(tiny):
    _, policy = load(tiny, "train.activation_checkpointing=true")
    expected = ids(sample(policy))
    assert all(ids(sample(policy, max_rows)) == expected for max_rows in (1, 3, 8))
    assert ids(sample(policy, requests=REQUESTS[3:4])) == expected[3:4]
    policy.use_layout(None)
    assert ids(sample(policy)) == expected


@pytest.mark.parametrize("max_rows", [7, 64])
def test_requests_that_join_a_running_batch_get_what_they_would_alone(max_rows, tiny):
    """Each has a longer prompt and a longer limit than those before, so the cache grows. One is greedy."""
    _, policy = load(tiny)
    requests = [*REQUESTS[:3], replace(REQUESTS[3], decoding=Decoding(0)), *REQUESTS[4:]]
    engine = EmbeddedEngine(policy, STOPS, max_rows)

    async def one_after_each_pass():
        running = []
        for request in requests:
            running.append(asyncio.create_task(engine.generate(request)))
            await engine.loop.idle()
        return await asyncio.gather(*running)

    alone = [sample(policy, requests=[request])[0] for request in requests]
    together = engine.loop.run(one_after_each_pass())
    assert ids(together) == ids(alone)
    for joined, single in zip(sum(together, []), sum(alone, []), strict=True):  # noqa: RUF017
        assert joined.logprobs == pytest.approx(single.logprobs, abs=5e-5)
    usage = engine.take_usage()
    assert usage.rows == sum(len(turn.ids) for turns in together for turn in turns)
    assert usage.passes < sum(max(len(turn.ids) for turn in turns) for turns in alone) and usage.most_rows <= max_rows


@pytest.mark.parametrize("packed", [True, False])
def test_a_response_is_paused_and_continued_under_a_new_adapter(packed, tiny):
    config, policy = load(tiny, f"model.fast_path={packed}")
    assert_pauses_and_continues(EmbeddedEngine(policy, [], 8), policy, config.model.name, length=8)


def test_each_stop_id_ends_a_response_and_the_models_own_defaults_do_not_apply(tiny):
    [group] = sample(load(tiny)[1], requests=[Request((1, 2), 64, 0, 5, Decoding(1.0))])
    assert {c.ids[-1] for c in group if c.finish == "stop"} == set(STOPS)
    assert all(not set(c.ids[:-1]) & set(STOPS) for c in group)
    assert all(len(c.ids) == 5 and c.ids[-1] not in STOPS for c in group if c.finish == "length")
    assert len({tuple(c.ids) for c in group}) > 20  # generation_config.json has top_k=1
    assert any(NO_TEXT in c.ids for c in group)


@pytest.mark.parametrize(
    ("decoding", "expected"),
    [
        (Decoding(1.0), [0, 0.5, 0.2, 0.3]),
        (Decoding(0.5), [0, 25 / 38, 4 / 38, 9 / 38]),
        (Decoding(1.0, top_k=2), [0, 5 / 8, 0, 3 / 8]),
        (Decoding(1.0, top_p=0.6), [0, 5 / 8, 0, 3 / 8]),
        (Decoding(0.0), [0, 1, 0, 0]),
    ],
)
def test_tokens_follow_the_distribution(decoding, expected):
    logits = torch.tensor([0, 0.5, 0.2, 0.3]).log().expand(2000, -1)
    tokens, logprobs = pick_tokens(logits, torch.arange(2000, dtype=torch.float64) / 2000, decoding)
    assert (tokens.bincount(minlength=4) / 2000).tolist() == pytest.approx(expected, abs=1e-3)
    assert logprobs.isfinite().all()


def test_an_engine_that_ignores_the_adapter_is_caught(tiny):
    (_, policy), (_, other) = load(tiny), load(tiny)
    engines.check_adapter_reaches(EmbeddedEngine(policy, STOPS, 8), policy, (1, 2, 3), 6)
    with pytest.raises(RunError, match="does not follow the trainer"):
        engines.check_adapter_reaches(EmbeddedEngine(other, STOPS, 8), policy, (1, 2, 3), 6)


def test_auto_on_cuda_says_what_to_install(monkeypatch):
    assert [
        engine_for(compose(), ModelFacts("", AutoConfig.for_model("qwen2"), None, [], Path()), card)
        for card in (None, named_card("t4"))
    ] == ["transformers", "vllm"]
    monkeypatch.setenv("CC", "no-such-compiler")
    engines.check_installed("vllm", on_gpu=False)
    with pytest.raises(UsageError, match="Install gcc"):
        engines.check_installed("vllm", on_gpu=True)
    monkeypatch.setattr(engines.importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UsageError, match=r"\[vllm\]"):
        engines.check_installed("vllm", on_gpu=True)


def test_a_rank_is_rounded_up_to_one_that_vllm_serves():
    assert [served_rank(rank) for rank in (1, 4, 32, 300)] == [1, 8, 32, 320]


@pytest.mark.parametrize("kind", ["qwen2", "qwen3", "llama"])
def test_the_merged_copy_samples_as_the_trainers_layers_do_and_follows_each_new_adapter(kind, tiny, models):
    _, policy = load(tiny, f"model.name={models[kind]}")
    engine, unmerged = EmbeddedEngine(policy, STOPS, 16), EmbeddedEngine(policy, STOPS, 16)
    unmerged.merges = False
    for version in 1, 2:
        for weight in policy.weights("policy").values():
            weight.data.mul_(1.5)
        engine.update_weights(version)
        merged, own = (sum(generate_all(each, REQUESTS), []) for each in (engine, unmerged))  # noqa: RUF017
        assert engine._is_merged and not unmerged._is_merged
        assert [turn.ids for turn in merged] == [turn.ids for turn in own]
        assert all(a.logprobs == pytest.approx(b.logprobs, abs=5e-5) for a, b in zip(merged, own, strict=True))


def test_a_merged_copy_that_fails_its_check_is_not_used(tiny, monkeypatch, caplog):
    monkeypatch.setattr(
        "grpo_cli.engines.embedded.merged._merge_into", lambda target, layer, _: target.copy_(layer.weight)
    )
    assert not EmbeddedEngine(load(tiny)[1], STOPS, 16).merges and "failed its check" in caplog.text


def test_a_shared_prefix_and_equal_rows_run_once_and_change_no_logprob(tiny, monkeypatch):
    config, policy = load(tiny)
    requests = [Request((*range(20, 32), *range(n + 1)), 8, 10 * n, 5, Decoding(0.3)) for n in range(3)]
    run, states = [], TrainersLayers.states
    engine = EmbeddedEngine(policy, [], 64)
    monkeypatch.setattr(TrainersLayers, "states", lambda self, ids, *rest: run.extend(ids) or states(self, ids, *rest))
    groups, stock = generate_all(engine, requests), PlainModel(config.model.name, policy.weights("policy"), 0.3)
    distinct = {(n, *turn.ids[:count]) for n, group in enumerate(groups) for turn in group for count in range(1, 5)}
    assert len(run) == 12 + 1 + 2 + 3 + len(distinct) and len(distinct) < 3 * 8 * 4
    for request, group in zip(requests, groups, strict=True):
        for c in group:
            assert list(c.logprobs) == pytest.approx(stock.logprobs(request.prompt_ids, c.ids)[0].tolist(), abs=1e-4)


@given(
    st.lists(st.integers(0, 2), max_size=9), st.integers(1, 70), st.integers(0, 200), st.integers(2, 4), st.randoms()
)
def test_a_loop_is_found_as_by_trying_every_run(start, period, length, count, draw):
    run = [draw.randrange(3) for _ in range(period)]
    ids = start + (run * 200)[:length]
    for end in range(len(ids) + 1):
        tail = ids[:end]
        expected = any(tail[-n * count :] == tail[-n:] * count for n in range(8, 65) if n * count <= end)
        assert Repetition(count).ends(tail) == expected


def sentencepiece_like():
    """It drops the space that a text begins with, and spells rare characters in bytes."""
    pieces = ["a", "b", "▁", "▁a", "b▁", "ab", "<0x0A>", "<0xC3>", "<0xA9>"]
    core = Tokenizer(BPE({piece: n for n, piece in enumerate(pieces)}, []))
    core.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    )
    return core.decode, list(range(len(pieces)))


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
@pytest.mark.parametrize("string", ["b ", "a\n", "aé", "ba"])
def test_a_stop_string_is_found_at_the_token_that_completes_it(kind, string):
    decode, tokens = (tokenizer().decode, tokenizer().encode("ab é\n")) if kind == "bytes" else sentencepiece_like()
    stop, draw, found = StopStrings((string,), decode), random.Random(0), 0
    for _ in range(150):
        ids = draw.choices(tokens, k=30)
        expected = next((n for n in range(1, 31) if string in decode(ids[:n])), None)
        assert next((n for n in range(1, 31) if stop.end_with(ids[:n])), None) == expected
        assert stop.tokens_to_keep(ids[:expected]) == expected
        found += expected is not None
    assert found


def test_a_stop_string_is_found_across_tokens_without_text():
    stop = StopStrings(("ab",), lambda ids: "".join(["", "a", "b"][token] for token in ids))
    assert [stop.tokens_to_keep(ids) for ids in ([], [1, 0, 0, 0, 2], [1, 0, 0, 0, 2, 1])] == [None, 5, 5]


def test_a_cpu_gives_up_the_merged_weights_for_the_update_without_a_collection(tiny):
    engine = EmbeddedEngine(load(tiny)[1], STOPS, 16)
    generate_all(engine, REQUESTS)
    held = [weakref.ref(product.multiply) for product in engine._merged.products]
    engine.rest()
    assert held and not any(each() for each in held)
