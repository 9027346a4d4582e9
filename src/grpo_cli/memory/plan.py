"""Shares a GPU between the trainer and the sampler, before any weights load.

A step has two phases. While it samples, the card holds the trainer's weights and adapters and all of the sampler. While
it updates, it holds the trainer's activations too, and so the sampler's cache is either sized to leave them room or
freed in between. Every figure is an estimate from the model's shape; `grpo doctor --full` compares it with a real peak.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch

from grpo_cli.engines.settings import SamplerSettings
from grpo_cli.errors import UsageError
from grpo_cli.memory.cards import Card
from grpo_cli.memory.footprint import GIB, Footprint, Shape, pass_numbers
from grpo_cli.model.adapters import served_rank

EngineName = Literal["vllm", "vllm_server", "transformers"]
PASS_TOKENS = 4096  # the most that a GPU's engine runs in one pass, which vLLM also does once as it starts
MAX_ROWS = 1024
GRAPHED_ROWS = 512  # the widest pass that vLLM by itself gives a CUDA graph
_GRAPHS = GIB  # of those graphs, which stay while vLLM sleeps. Wider ones add to it in proportion
_CACHE_BLOCK = 16  # tokens; a response copies the block that its prompt ends in
_LARGEST_BLOCK = 128  # that an attention kernel may ask for. vLLM rounds up to one, and keeps another empty
_SAMPLING_BYTES_PER_LOGIT = 24  # a row's logits, probabilities and log-probs
_MIN_ROWS, _MIN_MICRO_BATCH, _MAX_MICRO_BATCH = 8, 256, 16384
_CPU_COPY = 2 * GIB  # the largest weights that the embedded engine copies on a CPU
_CPU_MICRO_BATCH, _CPU_ROWS = 1024, {"transformers": 64, "vllm": 256}


@dataclass(frozen=True)
class Workload:
    """What one rank samples. Lengths are in tokens."""

    rows: int  # responses in a usual round
    most_rows: int  # in the largest round or evaluation
    group_size: int
    mean_prompt: float
    longest_prompt: int
    response_limit: int
    sequence_limit: int  # what the settings allow a prompt and its response together
    is_pooled: bool = False  # in a standing pool, each row may be the last one of its prompt

    @property
    def longest_sequence(self) -> int:
        return self.longest_prompt + self.response_limit


@dataclass(frozen=True)
class MemoryPlan:
    """The sizes that were chosen, and the bytes that follow from them."""

    engine: EngineName
    card: Card | None  # None on a CPU
    footprint: Footprint
    workload: Workload
    micro_batch_tokens: int
    rows: int  # that the sampler decodes at once
    cache: int = 0
    sampler: int = 0  # all of it, with its cache
    sampler_in_update: int = 0
    sleeps: bool = False
    shares_base: bool = False  # then the sampler's weights are the trainer's, and count there
    merges: bool = False  # whether the embedded engine has a copy of the layers with the adapter in them

    @property
    def splits_prompts(self) -> bool:
        """Whether vLLM may read a prompt over several passes. On a CPU that crashes with a seed.

        For a model with recurrent layers, vLLM insists on it.
        """
        return self.card is not None or self.footprint.shape.state_per_row > 0

    @property
    def pass_tokens(self) -> int:
        """The most that vLLM may run in a pass. It warms up with that many, which its rows must be able to hold."""
        limit = self.workload.sequence_limit
        return min(max(PASS_TOKENS, self.rows, 0 if self.splits_prompts else limit), self.rows * limit)

    @property
    def activations(self) -> int:
        return _activations(self.footprint, self.workload, self.micro_batch_tokens, self.card)

    @property
    def peak(self) -> int:
        resident = self.footprint.weights + self.footprint.adapters
        return resident + max(self.sampler, self.sampler_in_update + self.activations)

    @property
    def fits(self) -> bool:
        return self.card is None or self.peak + self.card.margin <= self.card.free

    @property
    def sampling_fits(self) -> bool:
        held = self.footprint.weights + self.footprint.adapters + self.sampler
        return self.card is None or held + self.card.margin <= self.card.free


def engine_dtype(trainer: torch.dtype, card: Card | None) -> torch.dtype:
    """vLLM's LoRA kernels on CUDA take only 16-bit types. The sampler weight corrects for the difference."""
    if card is None:
        return trainer
    return torch.bfloat16 if card.has_bfloat16 else torch.float16


def plan_memory(
    card: Card | None, footprint: Footprint, work: Workload, settings: SamplerSettings, micro_batch_tokens: int | None
) -> MemoryPlan:
    """Chooses the sizes that the settings leave open. `settings.engine` names an engine, not `auto`."""
    if card and footprint.weights + footprint.adapters > card.free:
        raise UsageError(
            f"The weights and adapters need {(footprint.weights + footprint.adapters) / GIB:.1f} GiB, and "
            f"{_free(card)}.\nUse a smaller model, model.quantization=nf4, "
            "or train.fsdp=true with sampler=vllm_server on several GPUs."
        )
    held_asleep = 0
    if settings.engine == "vllm":
        usual_rows = settings.vllm.max_num_seqs or min(work.rows, MAX_ROWS)
        held_asleep = _graphs(card, settings, usual_rows) + _vllms_adapter(card, footprint)
    tokens = micro_batch_tokens or _micro_batch(card, footprint, work, held_asleep)
    if settings.engine == "vllm":
        return _with_one_or_two_bases(card, footprint, work, settings, tokens)
    if settings.engine == "transformers":
        return _with_embedded(card, footprint, work, settings.max_rows, tokens)
    assert settings.engine == "vllm_server", f"{settings.engine} has no memory plan"
    return MemoryPlan("vllm_server", card, footprint, work, tokens, rows=0)


def _free(card: Card) -> str:
    return f"the GPU ({card.name}) has {card.free / GIB:.1f} GiB free"


def _room(card: Card, footprint: Footprint) -> int:
    """What the sampler and the activations share."""
    return card.free - card.margin - footprint.weights - footprint.adapters


def _activations(footprint: Footprint, work: Workload, tokens: int, card: Card | None) -> int:
    if not footprint.trained_adapters:
        return 0
    return footprint.activations(tokens, work.longest_sequence, "cuda" if card else "cpu")


def _vllms_adapter(card: Card | None, footprint: Footprint) -> int:
    width = engine_dtype(footprint.dtype, card).itemsize
    return footprint.shape.linear_widths * served_rank(footprint.lora_rank) * width


def _graphs(card: Card | None, sampler: SamplerSettings, rows: int) -> int:
    return _GRAPHS * max(rows, GRAPHED_ROWS) // GRAPHED_ROWS if card and not sampler.vllm.enforce_eager else 0


def _micro_batch(card: Card | None, footprint: Footprint, work: Workload, held: int) -> int:
    """About a fifth of the card, or less if that is what is left."""
    if card is None:
        return _CPU_MICRO_BATCH
    tokens = min(max(card.free // 5 // footprint.per_token // 1024, 1) * 1024, _MAX_MICRO_BATCH)
    while tokens > _MIN_MICRO_BATCH and _activations(footprint, work, tokens, card) > _room(card, footprint) - held:
        tokens -= _MIN_MICRO_BATCH
    return tokens


def _rows_within(room: float, per_row: float, work: Workload, graphs: Callable[[int], int] = lambda rows: 0) -> int:
    fitting = (rows for rows in range(_MIN_ROWS, MAX_ROWS + 1, _MIN_ROWS) if rows * per_row + graphs(rows) <= room)
    return min(max(fitting, default=_MIN_ROWS), work.most_rows)


def _with_embedded(
    card: Card | None, footprint: Footprint, work: Workload, rows: int | None, micro_batch_tokens: int
) -> MemoryPlan:
    """Its cache has room for every row's longest response. It merges the adapter if a copy of the layers fits easily.

    Slots for FlashAttention stay during an update, with their CUDA graphs, if those of a usual round fit beside it.
    """
    shape, width = footprint.shape, footprint.dtype.itemsize
    room, copy = _room(card, footprint) if card else 0, shape.layer_parameters * width
    merges = footprint.packed and not footprint.bits and (copy <= room // 4 if card else footprint.weights <= _CPU_COPY)
    has_slots = bool(card) and footprint.packed and footprint.dtype == torch.bfloat16 and shape.has_flash_attention
    fixed = copy * merges + _one_pass(shape, width) * has_slots
    if has_slots:
        cache_per_row = width * shape.cache_per_token * work.longest_sequence
    else:  # in float32, with each prompt once for its group
        prompts_per_row = 1 if work.is_pooled else min(2 / work.group_size, 1)
        cache_per_row = int(4 * shape.cache_per_token * (work.response_limit + prompts_per_row * work.longest_prompt))
    cache_per_row += 4 * shape.state_per_row
    per_row = cache_per_row + _SAMPLING_BYTES_PER_LOGIT * shape.vocabulary
    awake = room - fixed - _activations(footprint, work, micro_batch_tokens, card)
    sleeps = not has_slots or awake < per_row * min(rows or min(work.rows, MAX_ROWS), work.most_rows)
    if rows is None:
        # Half of the room where they do not stay, since the cache then grows, and a pass copies parts of it.
        for_rows = (room - fixed) / 2 if sleeps else awake
        rows = _rows_within(for_rows, per_row, work) if card else _CPU_ROWS["transformers"]
    used = min(rows, work.most_rows)
    sizes = used * cache_per_row, (total := fixed + used * per_row), 0 if sleeps else total
    return MemoryPlan("transformers", card, footprint, work, micro_batch_tokens, rows, *sizes, sleeps, merges=merges)


def _one_pass(shape: Shape, width: int) -> int:
    return PASS_TOKENS * pass_numbers(shape.widest_linear, shape.hidden) * width


def _with_one_or_two_bases(
    card: Card | None, footprint: Footprint, work: Workload, sampler: SamplerSettings, micro_batch_tokens: int
) -> MemoryPlan:
    """vLLM has its own copy of the base, unless that leaves no room for a cache."""
    plan = partial(_with_vllm, card, footprint, work, sampler, micro_batch_tokens)
    may_share, shares = engine_dtype(footprint.dtype, card) == footprint.dtype, sampler.vllm.share_base
    if shares and not may_share:
        raise UsageError(
            "sampler.vllm.share_base needs one type for both, and on a GPU vLLM's adapters take no float32. "
            "Set model.dtype=bfloat16 if the card has it, or leave sampler.vllm.share_base out."
        )
    if shares is not None or not may_share:
        return plan(shares=bool(shares))
    with contextlib.suppress(UsageError):
        if (own := plan(shares=False)).sampling_fits:
            return own
    return plan(shares=True)


def _with_vllm(
    card: Card | None,
    footprint: Footprint,
    work: Workload,
    sampler: SamplerSettings,
    micro_batch_tokens: int,
    shares: bool,
) -> MemoryPlan:
    """vLLM stays awake if a usual round fits beside the update. Asleep, it frees its cache, and weights of its own."""
    shape, settings, width = footprint.shape, sampler.vllm, engine_dtype(footprint.dtype, card).itemsize
    adapter = _vllms_adapter(card, footprint)
    weights = adapter if shares else adapter + shape.parameters * width
    graphs = partial(_graphs, card, sampler)
    fixed, per_row = weights + _one_pass(shape, width), _SAMPLING_BYTES_PER_LOGIT * shape.vocabulary
    kept_weights = adapter if shares else 0
    # vLLM keeps a recurrent state twice where it caches prefixes.
    per_token, state = shape.cache_per_token * width, 2 * 4 * shape.state_per_row

    def cache_per_row(response: float) -> float:
        tokens = work.mean_prompt / work.group_size + _CACHE_BLOCK + response  # a group shares its prompt
        return tokens * per_token + state

    rows_within = partial(_rows_within, work=work, graphs=graphs)
    rows, sleeps = settings.max_num_seqs, settings.sleep
    cache = int(settings.kv_cache_gib * GIB) if settings.kv_cache_gib else None
    if card is None:
        rows, cache = rows or _CPU_ROWS["vllm"], cache or GIB
    else:
        least = (work.sequence_limit + 2 * _LARGEST_BLOCK) * per_token + 2 * state  # vLLM does not start with less
        # Few responses reach the limit, so a cache for half of it rarely makes a row wait.
        usual_cache = cache_per_row(work.response_limit / 2)
        asleep = _room(card, footprint) - fixed
        activations = _activations(footprint, work, micro_batch_tokens, card)
        awake = asleep - activations
        if sleeps is None:
            usual_rows = min(work.rows, rows or MAX_ROWS)
            needed = (rows or usual_rows) * per_row + graphs(rows or usual_rows)
            sleeps = awake < needed + (cache or max(usual_rows * usual_cache, least)) and footprint.trained_adapters > 0
        room = asleep if sleeps else awake
        if rows is None:
            rows = rows_within(room - (cache or least), per_row)
            if not cache:
                rows = min(rows, rows_within(room, per_row + usual_cache))
            if sleeps:  # more rows than usual only if their graphs leave the update its room
                spare = _room(card, footprint) - activations - kept_weights
                rows = min(rows, max(rows_within(spare, 0), work.rows, GRAPHED_ROWS))
        left = room - rows * per_row - graphs(rows)
        _check_vllm_fits(
            card, work, asleep - graphs(0) + card.margin, left + card.margin, cache or least, least, sampler
        )
        cache = cache or max(min(int(rows * cache_per_row(work.response_limit)), left), least)
    total = fixed + graphs(rows) + rows * per_row + cache
    in_update = graphs(rows) + kept_weights if sleeps else total
    return MemoryPlan(
        "vllm", card, footprint, work, micro_batch_tokens, rows, cache, total, in_update, bool(sleeps), shares
    )


def _check_vllm_fits(
    card: Card, work: Workload, beside_engine: int, for_cache: int, cache: int, least: int, sampler: SamplerSettings
) -> None:
    """Refuses only what would not fit even without the margin."""
    elsewhere = "sampler=vllm_server on another GPU"
    if beside_engine <= 0:
        raise UsageError(
            f"vLLM does not fit beside the trainer: {_free(card)}, which is "
            f"{-beside_engine / GIB:.1f} GiB too little.\nUse {elsewhere}, sampler=transformers or a smaller model."
        )
    if cache < least:
        raise UsageError(
            f"sampler.vllm.kv_cache_gib={cache / GIB:.3g} does not hold one sequence of {work.sequence_limit} tokens. "
            f"Raise it to {least / GIB + 0.01:.2f} or more, or leave it out."
        )
    if for_cache < least:
        own = [key for key in ("sleep", "max_num_seqs") if getattr(sampler.vllm, key) not in (None, True)]
        advice = f"Leave sampler.vllm.{own[0]} out" if own else "Lower rollout.max_new_tokens or data.max_prompt_tokens"
        raise UsageError(
            f"vLLM has no cache for one sequence of {work.sequence_limit} tokens: {_free(card)}.\n"
            f"{advice}, or use {elsewhere}."
        )


def describe(plan: MemoryPlan) -> str:
    """The plan for a GPU, in a sentence."""
    sentence = _need(plan)
    if plan.rows:
        sentence += f" The sampler decodes {plan.rows} responses at once, with {plan.cache / GIB:.1f} GiB of cache."
    if plan.shares_base:
        sentence += " The trainer and vLLM share one copy of the base."
    if plan.sleeps and plan.engine == "vllm":
        sentence += " vLLM sleeps during updates, so its memory and the activations are never held together."
    return sentence


def _need(plan: MemoryPlan) -> str:
    assert plan.card
    need = f"{plan.card.name}: about {plan.peak / GIB:.1f} of its free {plan.card.free / GIB:.1f} GiB are needed"
    return f"{need}." if plan.fits else f"{need}, and {plan.card.margin / GIB:.1f} more as a margin, which may not fit."
