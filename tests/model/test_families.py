"""Each family of models against its own stock pass: training, sampling and export."""

import json
import warnings
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from grpo_cli.commands.build import build_model
from grpo_cli.config.compose import compose
from grpo_cli.engines.embedded.engine import EmbeddedEngine
from grpo_cli.engines.protocol import Decoding, Request, generate_all
from grpo_cli.model import families
from grpo_cli.model.adapters import write_adapter
from grpo_cli.model.devices import to_host
from grpo_cli.model.facts import read_model_facts
from grpo_cli.model.kernels import attention as scores
from grpo_cli.model.kernels import head
from grpo_cli.records import TokenSequence
from grpo_cli.training.micro_batches import MicroBatcher
from support import plain
from support.families import MULTIMODAL, OTHERS, PACKED, by_parity, family_model, stock, stock_logprobs
from support.processes import TESTS
from support.tiny import CPU, STOPS, VOCABULARY, load

PREFIX = tuple(range(30, 40))
SEQUENCES = [
    *(
        TokenSequence.of(0, (*PREFIX, 1, 2, 3), range(50 + n, 50 + n + length))
        for n, length in enumerate([9, 9, 1, 2, 5])
    ),
    TokenSequence.of(1, (*PREFIX, 4), range(70, 78), targets=[0, 1, 5, 6, 7]),
    TokenSequence.of(2, (7,), (80, 81, 82)),
]


@pytest.fixture(scope="module", params=[*PACKED, *MULTIMODAL, *OTHERS])
def family(request, tiny, models, tmp_path_factory):
    """Its name, our policy with an adapter away from zero, and the stock model with that adapter."""
    folder, saved = family_model(models, request.param), tmp_path_factory.mktemp("adapter")
    _, policy = load(tiny, f"model.name={folder}", "rollout.temperature=0.7")
    write_adapter(saved, policy, to_host(policy.weights("policy")))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Found missing adapter keys")
        return request.param, policy, stock(folder, saved)


def test_every_family_in_the_table_is_tested_and_documented():
    assert set(families.FAMILIES) == set(PACKED)
    page = (TESTS.parent / "docs/models.md").read_text()
    assert not [name for name in (*PACKED, *MULTIMODAL) if f"`{name}`" not in page]


def test_logprobs_and_gradients_equal_the_stock_pass_on_any_split(family, monkeypatch):
    name, policy, model = family
    assert bool(policy.layout) == (name not in OTHERS)
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 10 * VOCABULARY)
    monkeypatch.setattr(scores, "QUERIES_AT_ONCE", 5)
    expected = [
        [part[list(each.targets)] for part in stock_logprobs(model, each.prompt_ids, each.ids, 0.7)]
        for each in SEQUENCES
    ]
    loss = sum(logprobs.sum() + entropy.sum() for logprobs, entropy in expected)
    gradient = plain.gradient_of(loss, [each for each in model.parameters() if each.requires_grad])
    for limit, parts in (1, [range(7)]), (30, [range(7)]), (1000, [range(6), [6]]), (1000, [range(7)]):
        for part in parts:
            sequences = [SEQUENCES[index] for index in part]
            for batch in MicroBatcher(policy, CPU, limit, limit).own_batches(sequences):
                found = policy.logprobs([sequences[index] for index in batch], entropy_gradient=True)
                for ours, theirs in zip(found, zip(*(expected[part[i]] for i in batch), strict=True), strict=True):
                    torch.testing.assert_close(ours, torch.cat(theirs), atol=2e-5, rtol=1e-5)
                sum(map(torch.sum, found)).backward()
        plain.assert_equal_gradients(torch.cat([w.grad.flatten() for w in policy.weights("policy").values()]), gradient)
        policy.peft_model.zero_grad()


def test_training_never_calls_the_decoding_kernel_of_linear_attention(tiny, models, monkeypatch):
    """That of flash-linear-attention, which transformers takes where it is installed, has no backward pass."""
    _, policy = load(tiny, f"model.name={family_model(models, 'qwen3_next')}")
    sequences = [TokenSequence.of(group, (*PREFIX, group), (50, 51)) for group in (0, 0, 1)]
    expected = torch.cat(
        [policy.fixed_logprobs([TokenSequence.of(0, each.prompt_ids, (50, 51, 1, 2))])[:2] for each in sequences]
    )
    monkeypatch.setattr("transformers.models.qwen3_next.modeling_qwen3_next.torch_recurrent_gated_delta_rule", None)
    torch.testing.assert_close(policy.logprobs(sequences)[0], expected, atol=2e-5, rtol=1e-5)


def test_the_samplers_logprobs_are_the_stock_ones_with_many_prompts_in_a_pass(family):
    name, policy, model = family
    prompts = [(*PREFIX, 1, 2, 3), (*PREFIX, 4), (*PREFIX, 4), tuple(range(100, 109)), (*PREFIX, 9, 9)]
    contexts = [(), (), (60, 61, 62), (), (63,)]
    requests = [
        Request(prompt, n=3, seed=10 * n, max_tokens=13 - 2 * n, decoding=Decoding(0.7), context=context)
        for n, (prompt, context) in enumerate(zip(prompts, contexts, strict=True))
    ]
    engine = EmbeddedEngine(policy, STOPS[:1], max_rows=9)
    answers = generate_all(engine, requests)
    engine.close()
    turns = [(request, turn) for request, own in zip(requests, answers, strict=True) for turn in own]
    assert len({len(turn.ids) for _, turn in turns}) > 3
    for request, turn in turns:
        with torch.no_grad():
            expected, _ = stock_logprobs(model, request.prompt_ids + request.context, turn.ids, 0.7)
        torch.testing.assert_close(torch.tensor(turn.logprobs), expected, atol=5e-5, rtol=1e-5)
    one_group_at_a_time = sum(max(len(turn.ids) for turn in own) for own in answers)
    assert (engine.usage.passes < one_group_at_a_time) == (name != "longrope")


@pytest.mark.parametrize("name", [*PACKED, *MULTIMODAL])
def test_the_merged_copy_gives_the_trainers_logprobs_after_each_of_several_updates(name, tiny, models):
    _, policy = load(tiny, f"model.name={family_model(models, name)}")
    engine, optimiser = EmbeddedEngine(policy, [], 8), torch.optim.Adam(policy.weights("policy").values(), 0.01)
    requests = [Request((*PREFIX, n), 2, 10 * n, 13, Decoding(policy.temperature)) for n in range(2)]
    for version in range(4):
        engine.update_weights(version)
        turns = [(n, turn) for n, own in enumerate(generate_all(engine, requests)) for turn in own]
        assert engine._is_merged
        engine.rest()
        logprobs, _ = policy.logprobs([TokenSequence.of(n, requests[n].prompt_ids, turn.ids) for n, turn in turns])
        assert [each for _, turn in turns for each in turn.logprobs] == pytest.approx(logprobs.tolist(), abs=1e-4)
        logprobs.sum().backward()
        optimiser.step()
        optimiser.zero_grad()


@pytest.mark.parametrize(
    "name",
    [*PACKED, *MULTIMODAL, *OTHERS],
)
def test_a_run_exports_what_loads_on_the_checkpoints_own_class(name, train, grpo, models):
    folder = family_model(models, name)
    settings = f"model.name={folder}", "algo=ppo", "train.activation_checkpointing=true", "rollout.prompts=2"
    ran = train(*settings, by_parity(), "train.steps=1", "run.dir=run", "--json").ok()
    assert ran.json["forward"] == ("plain" if name in OTHERS else "packed") and "The adapter is on " in ran.err
    assert ("the router, the experts" in ran.err) == ("moe" in name or name in ("mixtral", "gpt_oss", "qwen3_next"))
    grpo("export", "run", "--to", "adapter").ok()
    grpo("export", "run", "--to", "merged", "--merge").ok()
    names = load_file("adapter/adapter_model.safetensors")
    assert all("language_model" in key for key in names) == (name in MULTIMODAL)
    assert not [key for key in names if {"gate", "router", "experts", "shared_expert_gate"} & set(key.split("."))]
    each = SEQUENCES[0]
    trained = load_trained(folder).fixed_logprobs([each])
    for model in stock(folder, "adapter"), stock(Path("merged")):
        torch.testing.assert_close(stock_logprobs(model, each.prompt_ids, each.ids)[0], trained, atol=5e-5, rtol=1e-5)
    assert (stock_logprobs(stock(folder), each.prompt_ids, each.ids)[0] - trained).abs().max() > 1e-3
    assert ("AutoModelForImageTextToText" in Path("adapter/README.md").read_text()) == (name in MULTIMODAL)
    assert Path("merged/preprocessor_config.json").exists() == (name in MULTIMODAL)
    architectures = [
        json.loads((path / "config.json").read_text())["architectures"] for path in (folder, Path("merged"))
    ]
    assert architectures[0] == architectures[1]


def load_trained(folder):
    config = compose([f"model.name={folder}", "model.adapter=run/checkpoints/step-1"])
    return build_model(config, read_model_facts(config.model), CPU)
