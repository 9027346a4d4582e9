"""Comparisons between run folders."""

import shutil
from collections import Counter
from pathlib import Path

import torch
from safetensors.torch import load_file

from grpo_cli.records import GAP
from support.plain import assert_equal_gradients
from support.tiny import NO_TEXT, STOPS, read_jsonl, tokenizer

POOL = "rollout.staleness=2", "rollout.max_new_tokens=20", "rollout.group_size=4"


def assert_identical(first, second, step):
    """Bit for bit: adapters, critic, reference, optimisers, collector, samples, evaluations, and metrics but times."""
    for pattern in (
        f"checkpoints/step-{step}/**/*.safetensors",
        f"checkpoints/step-{step}/state/*.json",
        "samples/*",
        "eval/*",
    ):
        found = [
            {str(path.relative_to(run)): path.read_bytes() for path in Path(run).glob(pattern)}
            for run in (first, second)
        ]
        assert found[0] == found[1] and (found[0] or pattern == "eval/*"), pattern
    metrics = [
        [
            {name: value for name, value in row.items() if "time" not in name.replace("timed", "")}
            for row in read_jsonl(f"{run}/metrics.jsonl")
        ]
        for run in (first, second)
    ]
    assert metrics[0] == metrics[1] and [row["step"] for row in metrics[0]] == list(range(1, step + 1))


def assert_pool_was_sound(run, last_step, staleness=2, group_size=4, gap=1e-4):
    """Each group that was begun is in one step, whole, or in the last checkpoint. No token is too old or uncounted."""
    steps = [read_jsonl(f"{run}/samples/step-{step}.jsonl") for step in range(1, last_step + 1)]
    metrics = read_jsonl(f"{run}/metrics.jsonl")
    [progress] = read_jsonl(f"{run}/checkpoints/step-{last_step}/state/progress.json")
    held, rows = progress["collector"]["pool"]["groups"], [row for own in steps for row in own]
    seen = [group for own in steps for group in {row["group"] for row in own}] + [each["group"] for each in held]
    assert sorted(seen) == list(range(progress["collector"]["position"]))
    assert set(Counter(row["group"] for row in rows).values()) == {group_size}
    for step, (own, figures) in enumerate(zip(steps, metrics, strict=True), 1):
        versions = [version for row in own for version in row.get("adapter_versions", [row["adapter_version"]])]
        assert step - 1 - min(versions) == figures["sampling/staleness/max"] <= staleness and max(versions) < step
        assert figures[GAP] < gap if figures[GAP] is not None else max(versions) < step - 1
    assert any("adapter_versions" in row for row in rows)
    waiting = sum(len(episode["ids"]) for each in held for episode in each["episodes"])
    assert metrics[-1]["num_tokens"] == waiting + sum(len(row["completion_ids"]) for row in rows)


def gradient(run, step, role):
    """Of a step with one update, out of AdamW's first moment. The weights would hide a wrong scale."""

    def moment(step):
        tensors = load_file(f"{run}/checkpoints/step-{step}/state/optimizer.safetensors")
        parts = [t.flatten() for key, t in sorted(tensors.items()) if key.startswith(role) and key.endswith("avg")]
        return torch.cat(parts) if parts else torch.zeros(1)  # before the first update

    return (moment(step).double() - 0.9 * moment(step - 1).double()) / 0.1


def assert_same_step(first, second, step, roles=("policy",)):
    ids = [[row["completion_ids"] for row in read_jsonl(f"{run}/samples/step-{step}.jsonl")] for run in (first, second)]
    assert ids[0] == ids[1]
    for role in roles:
        assert gradient(first, step, role).any()
        assert_equal_gradients(gradient(second, step, role), gradient(first, step, role))


def copies(run, *names):
    for name in names:
        shutil.copytree(run, name)


def assert_ends_at_stop_strings(rows, strings):
    """Each response holds no stop string before its last token, and is `stop` if that completes one."""
    decode, spanning = tokenizer().decode, 0
    for row in rows:
        ids = [token for token in row["completion_ids"] if token != NO_TEXT]
        assert not any(string in decode(ids[:-1]) for string in strings)
        assert len(row["logprobs"]) == len(row["completion_ids"])
        if any(string in decode(ids) for string in strings):
            assert row["finish"] == "stop" and row["completion"].endswith(tuple(strings))
            assert row["completion_ids"][-1] != NO_TEXT
            spanning += 1
    assert spanning > 2


def is_loop(ids):
    return any(ids[-run:] == ids[-2 * run : -run] for run in range(8, len(ids) // 2 + 1))


def assert_ends_at_loops(rows, limit):
    """Under rollout.max_repeats=2, a response ends exactly where a run of 8 or more tokens first stands twice."""
    for row in rows:
        ids = row["completion_ids"]
        assert not any(is_loop(ids[:count]) for count in range(len(ids)))
        assert row.get("looped", False) == (is_loop(ids) and len(ids) < limit)
        assert (row["finish"] == "length") == (ids[-1] not in STOPS)
    assert 0 < sum("looped" in row for row in rows) < len(rows)
