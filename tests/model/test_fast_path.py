"""The packed pass against a stock model's plain one."""

import inspect
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

from grpo_cli.commands.build import build_trainer
from grpo_cli.doctor.device import peak_bytes
from grpo_cli.model import self_check
from grpo_cli.model.devices import to_host
from grpo_cli.model.kernels import attention, head, linear
from grpo_cli.model.kernels import attention as scores
from grpo_cli.model.packing import micro_batches, pack, padded_batches
from grpo_cli.records import TokenSequence
from grpo_cli.training.credit import Teacher
from grpo_cli.training.micro_batches import MicroBatcher, Tally
from support import on_card, plain
from support.tiny import CPU, VOCABULARY, load, on_the_card, random_model, tokenizer


def sequences_of(rollout):
    return [
        TokenSequence.of(g.id, g.prompt_ids, c.ids, c.places[c.start :]) for g in rollout.kept for c in g.completions
    ]


def assert_equals_plain(policy, folder, temperature, limit=1000, prefix=()):
    sequences = [replace(s, prompt_ids=prefix + s.prompt_ids) for s in sequences_of(plain.random_rollout(3, "t_ppo"))]
    stock = plain.PlainModel(folder, policy.weights("policy"), temperature)
    expected = [[part[list(s.targets)] for part in stock.logprobs(s.prompt_ids, s.ids)] for s in sequences]
    for batch in filter(None, micro_batches(sequences, limit)):
        logprobs, entropy = policy.logprobs([sequences[index] for index in batch], entropy_gradient=True)
        torch.testing.assert_close(logprobs, torch.cat([expected[i][0] for i in batch]), atol=2e-5, rtol=1e-5)
        torch.testing.assert_close(entropy, torch.cat([expected[i][1] for i in batch]), atol=2e-5, rtol=1e-5)
        (logprobs.sum() + 3 * entropy.sum()).backward()
    ours = torch.cat([weight.grad.flatten() for weight in policy.weights("policy").values()])
    loss = sum(logprobs.sum() + 3 * entropy.sum() for logprobs, entropy in expected)
    plain.assert_equal_gradients(ours, plain.gradient_of(loss, stock.parameters()))
    policy.peft_model.zero_grad()


@pytest.mark.parametrize("onednn", [None, "avx2", "avx512"])
@pytest.mark.parametrize("kind", ["qwen2", "qwen3", "llama"])
def test_logprobs_and_gradients_equal_the_plain_pass(kind, onednn, tiny, models, monkeypatch):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 5 * VOCABULARY)
    if onednn:  # the kernel of real sizes, under either processor's rule
        monkeypatch.setattr(linear, "_HAS_AVX512", onednn == "avx512")
        monkeypatch.setattr(linear, "_ONEDNN_MIN_WEIGHTS", 0)
    _, policy = load(tiny, f"model.name={models[kind]}", "rollout.temperature=0.6")
    assert policy.layout is attention.SdpaLayout
    for limit in (1, 12, 25, 1000):
        assert_equals_plain(policy, models[kind], 0.6, limit)


def test_what_all_prompts_begin_with_runs_once_and_changes_no_gradient(tiny, models):
    prefix = tuple(range(30, 42))
    assert_equals_plain(load(tiny)[1], models["qwen2"], 1.0, prefix=prefix)
    sequences = [TokenSequence.of(group, (*prefix, group), (7, 8)) for group in range(3)]
    assert pack(sequences).ids.tolist() == [*prefix, 0, 7, 1, 7, 2, 7]


def stock_tables(folder, policy, temperature):
    stock = {
        role: plain.PlainModel(folder, policy.weights(role), temperature) for role in ("policy", "reference", "critic")
    }

    def tables(prompt, ids):
        lp, entropy = stock["policy"].logprobs(prompt, ids)
        row = {"lp": lp, "old": lp.detach(), "entropy": entropy}
        row["reference"] = row["teacher"] = stock["reference"].logprobs(prompt, ids)[0].detach()
        if policy.has("critic"):
            row["values"] = stock["critic"].values(prompt, ids)
            row["old_values"] = row["values"].detach()
        return row

    return stock, tables


def check_against_separate_models(tiny, folder, algo, *overrides, beta=None, limits=(1, 20, 1000), observations=False):
    updates, step = 1 if algo == "gpg" else 2, 51
    overrides += ("rollout.temperature=0.7", *plain.TWO_REWARDS)
    config, policy = load(tiny, f"algo={algo}", f"train.updates={updates}", *overrides)
    teacher = Teacher(partial(MicroBatcher(policy, CPU, 20).logprobs, "reference"))
    rollout, (stock, tables) = (
        plain.random_rollout(5, algo, observations=observations),
        stock_tables(folder, policy, 0.7),
    )
    # The teacher is the student's own base. Close to it, an advantage is a small difference, and much of it rounding.
    gap = 0.4 if algo == "distill" else 0.03
    for group in rollout.kept:
        for c in group.completions:
            c.logprobs = (tables(group.prompt_ids, c.ids)["old"] + gap).tolist()
    expected = dict(zip(("policy", "critic"), plain.losses(algo, rollout, tables, updates, 6, step, beta), strict=True))
    for limit in limits:
        trainer = build_trainer(config, MicroBatcher(policy, CPU, limit, plain_tokens=limit), teacher)
        ours, metrics = plain.capture_gradients(trainer, rollout, step)
        for role, role_losses in expected.items():
            for gradient, loss in zip(ours[role], role_losses, strict=True):
                plain.assert_equal_gradients(gradient, plain.gradient_of(loss, stock[role].parameters()))
    return metrics


@pytest.mark.parametrize("observations", [True, False])
@pytest.mark.parametrize("algo", plain.ALGORITHMS)
def test_gradient_depends_on_no_split_and_no_skipping(algo, observations, tiny, models):
    """The plain version runs every response, one at a time. With `observations`, some responses have them."""
    groups = plain.random_rollout(5, algo, observations=observations).kept
    assert {bool(c.observed) for group in groups for c in group.completions} == {False, observations}
    check_against_separate_models(tiny, models["qwen2"], algo, observations=observations)


@pytest.mark.parametrize("algo", ["gspo", "t_ppo"])
def test_observations_are_context_and_never_targets_on_the_plain_path_too(algo, tiny, models):
    check_against_separate_models(tiny, models["qwen2"], algo, "model.fast_path=false", limits=[20], observations=True)


def test_tied_responses_are_not_run(tiny, models):
    usable = [c for g in plain.as_batch(plain.random_rollout(5, "grpo")).kept if not g.tied for c in g.scored]
    metrics = check_against_separate_models(tiny, models["qwen2"], "grpo", limits=[99])
    assert metrics["trained_tokens"] == sum(len(c.ids) for c in usable)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize(("algo", "reference"), [("ppo", 0), ("ppo", 400), ("t_ppo", 400)])
def test_critic_and_kl_equal_separate_models(algo, reference, checkpointing, tiny, models):
    overrides = (
        "algo.kl.beta=0.1",
        f"algo.kl.refresh_every={reference}",
        f"train.activation_checkpointing={checkpointing}",
    )
    check_against_separate_models(tiny, models["qwen2"], algo, *overrides, beta=0.1)


def test_the_plain_path_trains_alike(tiny, models):
    check_against_separate_models(tiny, models["qwen2"], "vapo", "model.fast_path=false", limits=[1, 30, 1000])


@pytest.mark.parametrize(("rope", "passes"), [("default", 1), ("longrope", 3)])
def test_the_plain_path_pads_responses_into_one_pass_where_that_is_exact(rope, passes, tiny, tmp_path):
    factors = {"short_factor": [1.0] * 16, "long_factor": [4.0] * 16, "original_max_position_embeddings": 4}
    changes = {"rope_parameters": {"rope_type": rope, "rope_theta": 1e4} | (factors if rope != "default" else {})}
    folder = random_model(tmp_path / rope, "mistral", sliding_window=3, **changes)
    _, policy = load(tiny, f"model.name={folder}", "model.fast_path=false")
    sequences, calls = (
        [
            TokenSequence.of(0, [1, 2], [3, 4, 5, 6, 7]),
            TokenSequence.of(0, [1, 2], [8]),
            TokenSequence.of(1, [9] * 4, [5, 6, 7], [0, 2]),
        ],
        [],
    )
    policy.decoder.register_forward_pre_hook(lambda *_: calls.append(1))
    ours = MicroBatcher(policy, CPU, 1000, plain_tokens=1000).logprobs("policy", sequences[:2] + sequences)[2:]
    calls.clear()
    together = policy.fixed_logprobs(sequences)
    stock = plain.PlainModel(folder, policy.weights("policy"), 1.0)
    expected = torch.cat(
        [stock.logprobs(sequence.prompt_ids, sequence.ids)[0][list(sequence.targets)] for sequence in sequences]
    )
    for found in torch.cat(ours), together:
        torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-5)
    assert len(calls) == passes


def test_padded_batches_count_their_padding():
    sequences = [TokenSequence.of(0, [0], [0] * length) for length in (3, 10, 4, 9, 30)]
    assert padded_batches(sequences, 20) == [[4], [1, 3], [2, 0]]


def test_fixed_logprobs_are_the_updates_own_without_an_entropy(tiny, monkeypatch):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 5 * VOCABULARY)
    (_, policy), sequences = load(tiny, "rollout.temperature=0.6"), sequences_of(plain.random_rollout(3, "t_ppo"))
    trained = policy.logprobs(sequences)[0]
    monkeypatch.setattr(torch, "exp", None)
    assert torch.equal(policy.fixed_logprobs(sequences), trained)


def test_the_head_frees_each_chunk_before_the_next(monkeypatch):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 1 << 18)
    layer, hidden = torch.nn.Linear(8, 4096).requires_grad_(False), torch.randn(256, 8, requires_grad=True)
    output = head.Head(layer, 1.0, None)
    peak = peak_bytes(lambda: head.chunked_logprobs(hidden, output, torch.zeros(256).long(), True), CPU.device)
    assert 8 << 18 <= peak <= head.BYTES_PER_LOGIT << 18


def test_large_key_biases_widen_the_bfloat16_tolerance_and_a_fault_still_shows(tiny, tmp_path, monkeypatch):
    folder = random_model(tmp_path / "biased", "qwen2", num_hidden_layers=6)
    weights, generator = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(0)
    for name in [name for name in weights if name.endswith("k_proj.bias")]:
        weights[name] = 300 * torch.randn(weights[name].shape, generator=generator)
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    settings = f"model.name={folder}", "model.dtype=bfloat16"
    allowed, tolerance = [], self_check.tolerance
    monkeypatch.setattr(self_check, "tolerance", lambda *given: allowed.append(tolerance(*given)) or allowed[-1])
    assert load(tiny, *settings)[1].layout is attention.SdpaLayout
    assert allowed[0].gradient > self_check.TOLERANCE[torch.bfloat16].gradient
    monkeypatch.setattr("grpo_cli.model.forward.pack", lambda s: replace(pack(s), positions=[0] * len(pack(s).ids)))
    assert load(tiny, *settings)[1].layout is None


def checked_copies(weights):
    """Their copies on the host, which are equal, in order, and do not follow a later change."""
    copies = to_host(weights)
    assert list(copies) == list(weights) and all(torch.equal(copies[name], weights[name].cpu()) for name in weights)
    next(iter(weights.values())).data += 1
    assert not torch.equal(*(next(iter(tensors.values())).cpu() for tensors in (copies, weights)))
    return copies


def _storages_of_a_copy_from_the_card(tiny):
    copies = checked_copies(on_the_card(tiny).weights("policy"))
    return len({copy.untyped_storage().data_ptr() for copy in copies.values()})


def test_a_step_is_copied_from_a_card_in_one_transfer(tiny):
    assert on_card.call(_storages_of_a_copy_from_the_card, tiny) == 1


def test_a_copy_on_the_host_does_not_follow_the_weights(tiny):
    assert checked_copies(load(tiny)[1].weights("policy"))


@pytest.mark.parametrize(("groups", "ranks"), [(1, 2), (3, 8), (8, 32)])
def test_ranks_beyond_the_groups_get_work(groups, ranks):
    sequences = [TokenSequence.of(group, [0] * 9, [0] * (5 + n)) for group in range(groups) for n in range(8)]
    batches = micro_batches(sequences, 10_000, ranks)
    assert len(batches) == ranks and all(batches)


def test_checkpointing_really_runs_layers_twice(tiny):
    _, policy = load(tiny, "train.activation_checkpointing=true")
    calls = []
    policy.decoder.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    policy.logprobs([TokenSequence.of(0, [1, 2], [3, 4])])[0].sum().backward()
    assert len(calls) == 2


def test_bfloat16_keeps_adapters_and_logprobs_in_float32(tiny):
    (_, exact), (_, rounded) = load(tiny), load(tiny, "model.dtype=bfloat16", "algo=ppo")
    assert rounded.layout and rounded.head.weight.dtype == torch.bfloat16
    assert {weight.dtype for role in ("policy", "critic") for weight in rounded.weights(role).values()} == {
        torch.float32
    }
    sequences = self_check.probe_sequences(tokenizer())
    measured = self_check.measure(rounded, sequences)
    assert measured[0].dtype == torch.float32
    found = self_check.difference(measured, self_check.measure(exact, sequences))
    assert found.logprobs > 0 and found.within(self_check.Difference(0.05, 0.05))


@pytest.mark.parametrize(
    ("kind", "changes", "reason"),
    [("starcoder2", {"sliding_window": 4}, "sliding window"), ("vaultgemma", {}, "soft-capped logits")],
)
def test_a_model_that_does_not_fit_takes_the_plain_path(kind, changes, reason, tiny, tmp_path, caplog, train):
    folder = random_model(tmp_path / kind, kind, **changes)
    _, policy = load(tiny, f"model.name={folder}")
    assert policy.layout is None and reason in caplog.text
    assert reason in train(f"model.name={folder}", "train.steps=1").ok().err


def test_a_wrong_kernel_fails_the_check_and_falls_back(tiny, models, monkeypatch, caplog):
    monkeypatch.setattr(scores, "causal_lower_right", lambda q, k: torch.ones(q, k, dtype=torch.bool).tril())
    _, policy = load(tiny)
    assert policy.layout is None and "failed its check" in caplog.text
    assert_equals_plain(policy, models["qwen2"], 1.0)


def test_in_bfloat16_a_kernel_with_a_wrong_backward_pass_is_caught(tiny, monkeypatch, caplog):
    attend = attention.SdpaLayout.attend
    monkeypatch.setattr(
        attention.SdpaLayout, "attend", lambda self, n, q, k, *rest: attend(self, n, q, k.detach() + 0 * k, *rest)
    )
    assert load(tiny, "model.dtype=bfloat16")[1].layout is None and "attention is off" in caplog.text


def test_the_varlen_layout_gives_its_kernel_the_right_segments(tiny, models, monkeypatch):
    """The kernel runs on CUDA alone, so a loop with its documented meaning stands in. The start-up check tries it."""
    real = inspect.signature(attention.varlen.varlen_attn)

    def kernel(
        query, key, value, query_offsets, key_offsets, longest_query, longest_key, *, scale, window_size, **more
    ):
        real.bind(query, key, value, query_offsets, key_offsets, longest_query, longest_key, **more)
        enable_gqa = more["enable_gqa"] if "enable_gqa" in real.parameters else True
        assert window_size[1] == 0 and query_offsets.dtype == torch.int32
        assert (longest_query, longest_key) == (query_offsets.diff().max(), key_offsets.diff().max())
        outputs, query_sizes, key_sizes = [], query_offsets.diff().tolist(), key_offsets.diff().tolist()
        for q, k, v in zip(query.split(query_sizes), key.split(key_sizes), value.split(key_sizes), strict=True):
            mask = torch.ones(len(q), len(k), dtype=torch.bool).tril(len(k) - len(q))
            if window_size[0] >= 0:  # the keys before its own that a query sees
                mask = mask.triu(len(k) - len(q) - window_size[0])
            q, k, v = (tensor.transpose(0, 1) for tensor in (q, k, v))
            outputs.append(F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=enable_gqa))
        return torch.cat(outputs, dim=1).transpose(0, 1)

    monkeypatch.setattr(attention.varlen, "varlen_attn", kernel)
    _, policy = load(tiny)
    policy.use_layout(attention.VarlenLayout)
    assert self_check.kernel_error(attention.VarlenLayout, CPU.device, torch.float32) < 1e-5
    assert_equals_plain(policy, models["qwen2"], 1.0)


class Watch(TorchDispatchMode):
    """Notes the most rows of logits in any tensor, and every read of a tensor's value by the host."""

    logit_rows = reads = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.reads += function in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default)
        if isinstance(result, torch.Tensor) and result.shape[-1:] == (VOCABULARY,) and result.is_contiguous():
            self.logit_rows = max(self.logit_rows, result.numel() // VOCABULARY)
        return result


def test_a_micro_batch_holds_a_chunk_of_logits_and_never_waits_for_the_device(tiny, monkeypatch):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 4 * VOCABULARY)
    monkeypatch.setattr("grpo_cli.training.actor.GAP_LIMIT", float("inf"))
    config, policy = load(tiny, "algo=c3po", "train.updates=1")
    trainer = build_trainer(config, MicroBatcher(policy, CPU, 1000))
    [rows] = trainer.prepare(plain.as_batch(plain.random_rollout(0, "c3po")), 1).policy
    # The same mask as a plain tensor: torch cannot build its subclass while it is watched.
    monkeypatch.setattr(scores, "causal_lower_right", lambda q, k: torch.ones(q, k, dtype=torch.bool).tril(k - q))

    with Watch() as watch:
        trainer.actor._backward(rows, Tally(), is_first=True)
    assert (watch.logit_rows, watch.reads) == (4, 0)


def test_a_prompt_is_packed_once_and_nothing_is_padded():
    packed = pack(
        [
            TokenSequence.of(0, [7, 8, 9], [1, 2, 3]),
            TokenSequence.of(0, [7, 8, 9], [4]),
            TokenSequence.of(1, [6], [5, 5], [1]),
        ]
    )
    assert packed.ids.tolist() == [7, 8, 9, 1, 2, 6, 5]
    assert packed.positions.tolist() == [0, 1, 2, 3, 4, 0, 1]
    assert packed.predictors.tolist() == [2, 3, 4, 2, 6]


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(1, 30)), max_size=40), st.integers(1, 120), st.integers(1, 3))
def test_micro_batches_hold_each_response_once_within_the_limit(shapes, limit, ranks):
    sequences = [TokenSequence.of(group, [0] * (3 + 2 * group), [0] * length) for group, length in shapes]
    batches = micro_batches(sequences, limit, ranks)
    assert sorted(index for batch in batches for index in batch) == list(range(len(sequences)))
    assert len(batches) % ranks == 0
    for batch in batches:
        running = [sequences[index] for index in batch if len(sequences[index].ids) > 1]
        assert len(running) <= 1 or len(pack([sequences[index] for index in batch]).ids) <= limit
