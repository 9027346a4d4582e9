"""The standing pool: nothing is lost, nothing is too old, and stale tokens give the transcription's gradient."""

import json
import random
from dataclasses import replace
from functools import cache
from pathlib import Path
from statistics import fmean

import pytest
from decoding_passes import LENGTHS, ROWS, count
from hypothesis import given, settings
from hypothesis import strategies as st
from replay import Recorded, ReplayEngine, replayed
from safetensors.torch import load_file

from grpo_cli.config.compose import compose
from grpo_cli.engines.embedded.engine import EmbeddedEngine
from grpo_cli.engines.protocol import Repetition
from grpo_cli.system.files import json_line
from grpo_cli.training.loop import Progress
from support import plain
from support.runs import POOL, assert_ends_at_loops, assert_pool_was_sound, gradient
from support.tiny import read_jsonl, variant

STEPS, SIZE = 8, 3


@cache
def configured(algo, staleness):
    sizes = f"rollout.prompts={SIZE}", "rollout.group_size=2", f"train.steps={STEPS}"
    return compose([f"algo={algo}", f"rollout.staleness={staleness}", *sizes])


def batches_of(config, groups, rows, resumes):
    """With `resumes`, each step starts from nothing but the last one's checkpoint."""
    batches, progress = [], Progress()
    while progress.step < STEPS:
        with replayed(config, ReplayEngine(groups, rows), progress) as sample:
            for step in range(progress.step + 1, progress.step + 2 if resumes else STEPS + 1):
                batch, position = sample(step)
                batches.append(replace(batch, metrics=batch.metrics | {"time/grade": 0}))
                progress = Progress(step, 0, json.loads(json_line(position.state)))
    return batches, progress.collector


@pytest.mark.parametrize("algo", ["grpo", "dapo", "gpg", "c3po"])
@settings(max_examples=15)
@given(
    seed=st.integers(0, 2**32),
    staleness=st.integers(1, 3),
    rows=st.sampled_from([2, 5, 12, 99]),
    mixed=st.sampled_from([0, 0.3, 0.9]),
)
def test_every_group_is_trained_on_once_in_time_and_a_resumed_pool_is_the_same(algo, seed, staleness, rows, mixed):
    draw = random.Random(seed)
    groups = [
        Recorded(draw.choices([1, 2, 4, 7, 60], [4, 4, 4, 4, 1], k=2), [draw.random() < mixed, False])
        for _ in range(50)
    ]
    batches, state = batches_of(configured(algo, staleness), groups, rows, resumes=False)
    resumed, resumed_state = batches_of(configured(algo, staleness), groups, rows, resumes=True)
    assert [ours == theirs for ours, theirs in zip(batches, resumed, strict=True)] == [True] * STEPS
    assert state == resumed_state
    seen = [group.id for batch in batches for group in batch.sampled] + [
        each["group"] for each in state["pool"]["groups"]
    ]
    assert sorted(seen) == list(range(state["position"]))
    for step, batch in enumerate(batches, 1):
        assert {group.id for group in batch.sampled if group.outcome == "mixed"} <= {group.id for group in batch.kept}
        assert len(batch.sampled) >= SIZE or algo == "c3po"
        for group in batch.sampled:
            assert [episode.length for episode in group.episodes] == groups[group.problem.row].lengths
            assert all(0 <= step - 1 - turn.version <= staleness for each in group.episodes for turn in each.turns)
        if algo == "grpo":
            assert len(batch.kept) == SIZE


@pytest.mark.parametrize("algo, staleness", [("grpo", 1), ("grpo", 2), ("dapo", 2)])
def test_on_real_lengths_it_takes_far_fewer_passes_and_trains_on_the_lengths_that_it_samples(algo, staleness):
    draw = random.Random(0)
    groups = [
        Recorded([-(-n // 16) for n in own], [draw.random() < 0.5] + [False] * 7)
        for own in json.loads(LENGTHS.read_text()) * 20
    ]
    exact, fast = (
        count(groups, ROWS[algo][-1], 30, f"algo={algo}", f"rollout.staleness={bound}") for bound in (0, staleness)
    )
    assert fast.passes < 0.6 * exact.passes and fast.occupancy > exact.occupancy
    assert fast.length_ratio == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("algo", ["grpo", "dapo", "dppo", "gspo"])
def test_the_gradient_of_stale_and_continued_rows_equals_the_transcriptions(algo, train, models):
    """All is read from the run's folder, and recomputed with a stock model for each version of the adapter."""
    options = "train.updates=1", "train.max_grad_norm=1e9", "train.save_every=1", "train.keep_checkpoints=9"
    train(f"algo={algo}", *POOL, *options, "train.lr=0.01", "train.steps=4", "run.dir=run").ok()
    assert_pool_was_sound("run", 4)
    adapters = [{}] + [load_file(f"run/checkpoints/step-{step}/adapter_model.safetensors") for step in (1, 2, 3)]
    stock = [plain.PlainModel(models["qwen2"], adapter) for adapter in adapters]
    prompts, ages = {}, []
    for row in read_jsonl("run/samples/step-4.jsonl"):
        ids, versions = row["completion_ids"], row.get("adapter_versions") or [row["adapter_version"]] * 20
        by_version = {version: stock[version].logprobs(row["prompt_ids"], ids)[0].tolist() for version in set(versions)}
        assert row["logprobs"] == pytest.approx([by_version[versions[t]][t] for t in range(len(ids))], abs=1e-4)
        if row["advantage"] is not None:
            prompt = prompts.setdefault(row["group"], plain.Prompt(row["group"], row["prompt_ids"], []))
            prompt.completions.append(plain.Response(ids, row["reward"], row["correct"], logprobs=row["logprobs"]))
            ages += [{3 - version for version in versions}] * bool(row["advantage"])
    assert any(len(own) > 1 for own in ages)

    def tables(prompt, ids):
        return {"lp": stock[3].logprobs(prompt, ids)[0]}

    [loss], _ = plain.losses(algo, plain.Rollout(list(prompts.values())), tables, 1, 20, 4)
    by_name = sorted((name, weight) for name, weight in stock[3].model.named_parameters() if weight.requires_grad)
    plain.assert_equal_gradients(
        gradient("run", 4, "policy"), plain.gradient_of(loss, [weight for _, weight in by_name])
    )


def test_the_gap_reads_fresh_tokens_only_and_still_catches_a_wrong_sampler(train, monkeypatch):
    """At this rate the stale tokens' log-probs are far from the trainer's, which is no fault of the sampler."""
    train(*POOL, "train.lr=0.1", "train.steps=4", "run.dir=run").ok()
    assert_pool_was_sound("run", 4)
    generate = EmbeddedEngine.generate

    async def drifting(self, request):
        turns = await generate(self, request)
        return [replace(t, logprobs=tuple(value - (t.version >= 2) for value in t.logprobs)) for t in turns]

    monkeypatch.setattr(EmbeddedEngine, "generate", drifting)
    train(*POOL, "train.steps=5", "run.dir=wrong").refused("differ from the trainer's by 1.00", code=1)


def test_a_fast_run_learns_and_evaluations_do_not_disturb_it(train, tiny):
    options = "pace=fast", "train.steps=10", "train.lr=0.01", f"data.eval={tiny.with_name('task.jsonl')}"
    train(*options, "run.dir=run").ok()
    train(*options, "eval.every=3", "run.dir=evaluated").ok()
    rewards = [row["reward"] for row in read_jsonl("run/metrics.jsonl")]
    assert fmean(rewards[-2:]) > fmean(rewards[:2]) + 0.3
    last = "checkpoints/step-10/adapter_model.safetensors"
    assert Path("run", last).read_bytes() == Path("evaluated", last).read_bytes()


@pytest.mark.parametrize("pace", ["exact", "fast"])
def test_a_response_that_loops_is_cut_off_and_gets_the_penalty_of_one_at_the_limit(pace, train, models):
    looping = variant(models["qwen2"], "looping", likes=["2"], strength=2.1)
    options = f"model.name={looping}", "rollout.max_repeats=2", "rollout.max_new_tokens=30", "algo.overlong.factor=1"
    assert " looped " in train(f"pace={pace}", *options, "train.steps=4", "train.lr=1e-6", "run.dir=run").ok().err
    rows = [row for step in range(1, 5) for row in read_jsonl(f"run/samples/step-{step}.jsonl")]
    assert_ends_at_loops(rows, limit=30)
    assert {row["overlong_penalty"] for row in rows if "looped" in row} == {-1}
    assert sum(row["completions/looped"] for row in read_jsonl("run/metrics.jsonl")) == sum("looped" in r for r in rows)


@given(st.integers(1, 70), st.integers(2, 5))
def test_a_loop_is_found_where_its_run_first_stands_so_many_times(period, repeats):
    ids = [-1, *(place % period for place in range(400))]
    run = period * -(-8 // period)  # the first multiple of it that is 8 tokens long
    first = next((count for count in range(1, len(ids)) if Repetition(repeats).ends(ids[:count])), None)
    assert first == (1 + run * repeats if run <= 64 else None)


def test_a_gpu_gets_room_for_two_steps_of_rows(train):
    plans = [train(f"pace={pace}", "--dry-run", "--card", "h100", "--json").ok().json for pace in ("exact", "fast")]
    assert [plan["gpu"]["rows"] for plan in plans] == [32, 64]
