"""The plan for each card and preset, and its estimates against real peaks."""

import math

import memory_table
import pytest
import torch
from memory_table import CARDS, GSM8K, SHAPES, model_config, plan

from grpo_cli.commands.planning import Demand
from grpo_cli.config.presets import presets
from grpo_cli.doctor.device import peak_bytes
from grpo_cli.errors import UsageError
from grpo_cli.memory.cards import Card, named_card
from grpo_cli.memory.footprint import GIB, Footprint, Shape
from grpo_cli.memory.plan import engine_dtype
from grpo_cli.records import TokenSequence
from grpo_cli.training.micro_batches import MicroBatcher
from support.processes import TESTS
from support.tiny import CPU, load, random_model, write_jsonl

# On a T4, an RTX 4090, a 40 GB A100 and an H100.
EXPECTED = {
    "smollm2-135m": "fits fits fits fits",
    "smollm2-360m": "fits fits fits fits",
    "qwen-0.5b": "fits fits fits fits",
    "qwen3-0.6b": "sleeps fits fits fits",
    "gemma3-1b": "embedded fits fits fits",
    "qwen-1.5b": "sleeps fits fits fits",
    "qwen3-1.7b": "sleeps fits fits fits",
    "smollm3-3b": "no sleeps fits fits",
    "qwen-3b": "no fits fits fits",
    "qwen3-4b": "no sleeps fits fits",
    "qwen-7b": "no shares sleeps fits",
}
PUBLISHED_MILLIONS = dict(zip(EXPECTED, (135, 362, 494, 596, 1000, 1544, 1721, 3075, 3086, 4022, 7616), strict=True))
RECURRENT = {"qwen3.5-0.8b": (752, 6), "qwen3.5-2b": (1882, 6), "lfm2-1.2b": (1170, 6)}  # and its attention layers


@pytest.mark.parametrize("preset", sorted(set(presets("model")) - set(RECURRENT)))
def test_the_plan_for_each_card_and_preset(preset):
    config = model_config(preset)
    parameters = Shape.of(config).parameters
    assert round(parameters / 1e6) == PUBLISHED_MILLIONS[preset]
    head_width = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
    token_bytes = 2 * config.num_hidden_layers * config.num_key_value_heads * head_width * 2
    for card, expected in zip(CARDS, EXPECTED[preset].split(), strict=True):
        if expected == "no":
            with pytest.raises(UsageError, match="smaller model"):
                plan(preset, card)
            continue
        found = plan(preset, card)
        assert found.shares_base == (expected == "shares")
        assert (found.engine == "transformers") == (expected == "embedded")
        if expected in ("shares", "embedded"):
            assert found.fits
            continue
        assert found.fits and found.sleeps == (expected == "sleeps"), card
        # A T4 trains in float32, and its engine still takes two bytes a number.
        assert found.footprint.weights == parameters * (4 if card == "t4" else 2)
        mostly_logits = 6 * GIB * max(config.vocab_size / 152064, 1)
        wide_graphs = max(found.rows - 512, 0) * GIB / 512
        assert 2 * parameters < found.sampler - found.cache < 2 * parameters + mostly_logits + wide_graphs
        assert found.cache >= found.rows * (105 / 8 + 256) * token_bytes
        assert found.rows >= 256 or found.sleeps
        both = found.sampler + found.activations
        assert found.footprint.weights + (found.sampler if found.sleeps else both) < found.card.free - GIB


@pytest.mark.parametrize("preset", RECURRENT)
def test_only_attention_layers_have_a_cache_that_grows(preset):
    config, (millions, attending) = model_config(preset), RECURRENT[preset]
    shape, head_width = Shape.of(config), getattr(config, "head_dim", 64)
    assert round(shape.parameters / 1e6) == millions and shape.state_per_row > 0
    assert shape.cache_per_token == 2 * attending * config.num_key_value_heads * head_width
    found = plan(preset, "a100-40")
    assert found.fits and found.cache > found.rows * 4 * shape.state_per_row


def test_one_copy_of_the_base_fits_a_7b_model_on_24_gb():
    found = plan("qwen-7b", "rtx4090")
    assert found.fits and found.shares_base and found.sleeps and found.rows > 128
    assert found.sampler < found.footprint.weights / 2 and found.peak < found.card.free - GIB
    with pytest.raises(UsageError, match="does not fit beside the trainer"):
        plan("qwen-7b", "rtx4090", "sampler.vllm.share_base=false")
    with pytest.raises(UsageError, match="needs one type"):
        plan("qwen-0.5b", "t4", "sampler.vllm.share_base=true")


def test_the_table_in_the_docs_is_current():
    assert set(SHAPES) == set(presets("model"))
    assert memory_table.table() in (TESTS.parent / "docs/gpu.md").read_text()


def test_the_engine_takes_a_whole_round_and_no_more():
    no_evaluation = Demand(105, 256)
    assert plan("qwen-0.5b", "h100", demand=no_evaluation).rows == 4 * 32 * 8
    assert plan("qwen-0.5b", "h100", "algo.rounds.adaptive=false", demand=no_evaluation).rows == 32 * 8
    assert plan("qwen-0.5b", "h100", "sampler.vllm.max_num_seqs=100").rows == 100
    assert plan("qwen-0.5b", "h100", "sampler=transformers", demand=no_evaluation).rows == 1024
    assert 64 < plan("qwen-1.5b", "rtx4090", "sampler=transformers").rows < 1024


def test_the_cache_follows_the_real_prompts_which_a_group_shares():
    short, long = (plan("qwen-0.5b", "h100", demand=Demand(mean, 1000)) for mean in (100, 900))
    assert long.cache - short.cache == 128 * 800 * (2 * 24 * 2 * 64 * 2)


def test_a_response_longer_than_the_micro_batch_sets_the_activations(caplog):
    usual, long = (plan("qwen-3b", "rtx4090", f"rollout.max_new_tokens={limit}") for limit in (512, 4096))
    assert long.activations > (4096 + GSM8K.longest_prompt) * usual.footprint.per_token > 3 * usual.activations
    assert not long.fits and "train.activation_checkpointing=true" in caplog.text
    assert plan("qwen-3b", "rtx4090", "rollout.max_new_tokens=4096", "train.activation_checkpointing=true").fits


def test_the_users_own_sizes_are_kept_or_refused_with_the_way_out():
    own = plan("qwen-0.5b", "h100", "sampler.vllm.kv_cache_gib=2", "sampler.vllm.sleep=true")
    assert (own.cache, own.sleeps) == (2 * GIB, True)
    assert plan("qwen-0.5b", "t4", "train.micro_batch_tokens=300").micro_batch_tokens == 300
    with pytest.raises(UsageError, match=r"Leave sampler\.vllm\.sleep out"):
        plan("qwen-1.5b", "t4", "sampler.vllm.sleep=false")
    with pytest.raises(UsageError, match="does not hold one sequence"):
        plan("qwen-0.5b", "h100", "sampler.vllm.kv_cache_gib=0.001")
    assert plan("qwen-7b", "rtx4090", "sampler=vllm_server").fits


def test_a_run_that_vllm_would_refuse_gets_the_embedded_engine_or_is_refused_at_once():
    for preset, card, settings, cause in (
        ("gemma3-1b", "t4", (), "float16"),
        ("gemma3-1b", "t4", ("model.dtype=bfloat16",), "float16"),
        ("qwen-0.5b", "h100", ("eval.temperature=3",), "eval.temperature is 3"),
    ):
        assert plan(preset, card, *settings).engine == "transformers"
        with pytest.raises(UsageError, match=cause):
            plan(preset, card, *settings, "sampler=vllm")
    assert plan("qwen-0.5b", "h100", "eval.temperature=3", "eval.every=0").engine == "vllm"
    assert engine_dtype(torch.bfloat16, named_card("t4")) == torch.float16  # vLLM refuses bfloat16 there


def test_the_smallest_cache_holds_a_sequence_in_the_largest_blocks_and_an_empty_one():
    found = plan("smollm2-135m", "h100", "rollout.max_new_tokens=10", "sampler.vllm.max_num_seqs=8")
    blocks = math.ceil(found.workload.sequence_limit / 128) + 1
    assert found.cache >= blocks * 128 * 2 * found.footprint.shape.cache_per_token


def test_the_graphs_of_wide_passes_are_planned_and_stay_while_vllm_sleeps():
    def asleep(rows, *settings):
        sizes = f"sampler.vllm.max_num_seqs={rows}", "sampler.vllm.sleep=true"
        return plan("qwen-0.5b", "h100", *sizes, *settings).sampler_in_update / GIB

    assert asleep(1024) >= 2 > asleep(8) >= 1 and asleep(1024, "sampler.vllm.enforce_eager=true") == 0


def test_vllm_on_cuda_never_gets_float32():
    assert engine_dtype(torch.float32, Card("new", GIB)) == torch.bfloat16
    assert engine_dtype(torch.float32, named_card("t4")) == torch.float16
    assert engine_dtype(torch.float32, None) == torch.float32


@pytest.mark.parametrize(
    ("typed", "name"),
    [("H100", "h100"), ("RTX 4090", "rtx4090"), ("4090", "rtx4090"), ("a100-40gb", "a100-40"), ("24GB", "24 GB")],
)
def test_a_card_is_named_as_people_write_it(typed, name):
    assert named_card(typed).name == name


def test_the_dry_run_plans_for_a_named_card(train):
    questions = [{"question": "?" * length + str(n), "answer": "1"} for n, length in enumerate([10] * 9 + [400])]
    options = f"data.train={write_jsonl('data.jsonl', questions)}", "--dry-run"
    here = train(*options, "--json").ok().json
    assert (here["gpu"], here["device"], here["sampler"]) == (None, "cpu", "transformers")
    there = train(*options, "--json", "--card", "h100").ok().json
    assert (there["device"], there["sampler"], there["gpu"]["rows"], there["gpu"]["fits"]) == ("cuda", "vllm", 32, True)
    template = here["data"]["prompt_tokens"]["min"] - 10
    assert there["gpu"]["longest_prompt_tokens"] == template + 400
    assert math.isclose(there["gpu"]["mean_prompt_tokens"], template + 49)
    assert train(*options, "--json", "--card", "h100", "--nproc", "2").ok().json["gpu"]["rows"] == 16
    assert "Only 4 of 8 ranks" in train(*options, "--card", "24", "--nproc", "8").ok().err
    assert "t4: about" in train(*options, "--card", "t4").ok().out
    train(*options, "--card", "h10").refused("Did you mean h100")
    train(*options, "--card", "a100").refused("Did you mean a100-40 or a100-80")
    train("--card", "h100").refused("Add --dry-run")


@pytest.mark.parametrize(
    ("dtype", "packed", "checkpointing"),
    [("bfloat16", True, False), ("float32", True, True), ("float32", False, False)],
)
def test_the_estimate_of_an_update_bounds_its_real_peak(dtype, packed, checkpointing, tiny, tmp_path):
    """The model has Qwen's proportions."""
    folder = random_model(tmp_path / "model", "qwen2", intermediate_size=348, num_hidden_layers=6, vocab_size=1000)
    settings = f"model.dtype={dtype}", f"model.fast_path={packed}", f"train.activation_checkpointing={checkpointing}"
    _, policy = load(tiny, f"model.name={folder}", *settings)
    footprint = Footprint(Shape.of(policy.base.config), policy.dtype, 4, checkpointing=checkpointing, packed=packed)
    sequences = [TokenSequence.of(0, [1] * 30, [2] * (60 + n)) for n in range(8)]

    def update():
        for batch in MicroBatcher(policy, CPU, 540, footprint.plain_tokens(540)).own_batches(sequences):
            policy.logprobs([sequences[index] for index in batch])[0].sum().backward()

    assert 0.4 < peak_bytes(update, CPU.device) / footprint.activations(540, 98, "cpu") <= 1
