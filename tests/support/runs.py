"""Comparisons between run folders."""

import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file

from support.plain import assert_equal_gradients
from support.tiny import NO_TEXT, read_jsonl, tokenizer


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
