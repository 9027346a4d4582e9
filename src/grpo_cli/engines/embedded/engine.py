"""Queues requests for a decoder, and chooses the fastest kind of decoder that gives the trainer's log-probs."""

import logging
from collections import deque
from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor

from grpo_cli.engines.embedded.cache import Cache
from grpo_cli.engines.embedded.decoders import PackedDecoder, Waiting, rows_of
from grpo_cli.engines.embedded.merged import MergedLayers, TrainersLayers
from grpo_cli.engines.embedded.plain import PlainDecoder, may_pad
from grpo_cli.engines.embedded.step import DecodingStep
from grpo_cli.engines.protocol import Decoding, Request
from grpo_cli.engines.stepped import Job, Sample, SteppedEngine
from grpo_cli.memory.plan import MemoryPlan
from grpo_cli.messages import first_line
from grpo_cli.model.families import Trait, has_flash_attention, traits_of
from grpo_cli.model.kernels.attention import VarlenLayout
from grpo_cli.model.model import Model
from grpo_cli.model.quantisation import is_quantised
from grpo_cli.model.self_check import TOLERANCE
from grpo_cli.records import TokenSequence

log = logging.getLogger(__name__)

SHORTEST_MERGED_RESPONSE = 12  # on a CPU, making the copy costs about what it saves in this many passes
_PROBE_STRENGTH = 0.1
_REPLAY_TOLERANCE = 1e-3  # a replay runs the same kernels, so it differs by far less


class EmbeddedEngine(SteppedEngine):
    is_repeatable = True

    def __init__(
        self,
        model: Model,
        stop_ids: list[int],
        max_rows: int,
        slot_length: int = 64,
        merges: bool = True,
        sleeps: bool = False,
    ) -> None:
        """The memory plan says whether a merged copy fits, and whether all that it holds must go during an update."""
        super().__init__(max_rows)
        self.model, self.stop_ids, self.slot_length = model, set(stop_ids), slot_length
        config, is_whole = model.base.config, not is_quantised(model.base)
        self.sleeps, self.pads = sleeps or model.device.type == "cpu", not model.layout and may_pad(model)
        self.merges = merges and is_whole and model.layout is not None
        self.has_slots = model.layout is VarlenLayout and has_flash_attention(config)
        # Experts ask the host where their tokens go, which a graph cannot do.
        self.captures = self.has_slots and is_whole and Trait.EXPERTS not in traits_of(config)
        self._waiting: Waiting = deque()
        self._decoder: PackedDecoder | PlainDecoder | None = None
        self._merged: MergedLayers | None = None
        self._is_merged = False  # whether that copy has the present adapter
        self._prove()

    @classmethod
    def as_planned(cls, model: Model, stop_ids: list[int], plan: MemoryPlan) -> Self:
        rows = min(plan.rows, plan.workload.most_rows) if plan.card else plan.rows
        return cls(model, stop_ids, rows, plan.workload.longest_sequence, plan.merges, plan.sleeps)

    def update_weights(self, version: int) -> None:
        self.version, self._is_merged = version, False

    def rest(self) -> None:
        if self.sleeps:
            self._free()

    def close(self, failed: bool = False) -> None:
        self.loop.close()
        self._free()

    def _free(self) -> None:
        had_graphs = self.captures and self._decoder is not None
        self._decoder, self._is_merged = None, False
        if self._merged:
            self._merged.free()
        if had_graphs:  # whose pool serves nothing else until then
            torch.cuda.empty_cache()

    def _add(self, job: Job) -> None:
        rows = rows_of(job.request, job.samples)
        self._waiting += [rows[start : start + self.max_rows] for start in range(0, len(rows), self.max_rows)]

    @torch.inference_mode()
    def _step(self) -> None:
        if self._decoder is None or not self._decoder.is_busy:
            self._decoder = self._decoder or self._new_decoder()
            self._begin(self._decoder)
        self.usage = self.usage.with_passes(self._decoder.run(self._waiting))
        self._release_if_idle()

    @torch.inference_mode()
    def _drop(self, jobs: list[Job]) -> None:
        for sample in (sample for job in jobs for sample in job.samples):
            sample.is_closed = True
        self._waiting = deque(rows for rows in self._waiting if not rows[0].sample.is_closed)
        if self._decoder:
            self._decoder.keep(lambda row: not row.sample.is_closed)
            self._release_if_idle()

    def _begin(self, decoder: PackedDecoder | PlainDecoder) -> None:
        self.model.peft_model.eval()  # while it trains with checkpointing, a model keeps no cache
        is_in_use = isinstance(decoder, PackedDecoder) and decoder.step.layers is self._merged
        if self._merged and is_in_use and not self._is_merged:
            self._merged.merge()
            self._is_merged = True

    def _release_if_idle(self) -> None:
        """Slots stay for the next requests, with their graphs. A cache of shared prompts is sized for each wave."""
        if self._decoder and not (self._decoder.is_busy or self._waiting):
            self._decoder = self._decoder if self.has_slots else None
            self.model.peft_model.train()

    def _new_decoder(self) -> PackedDecoder | PlainDecoder:
        """Whether it merges follows from the requests and not from a timing, so that a resumed run rounds alike."""
        if not self.model.layout:
            return PlainDecoder(self.model, self.max_rows, self.pads, self.stop_ids)
        is_long = max(job.request.max_tokens for job in self.jobs) >= SHORTEST_MERGED_RESPONSE
        merges = self.merges and (is_long or self.model.device.type != "cpu")
        return self._packed_decoder(merges, self.captures, self.max_rows, self.slot_length)

    def _packed_decoder(self, merges: bool, captures: bool, rows: int = 2, slot_length: int = 512) -> PackedDecoder:
        """The default sizes are those of a check."""
        layers: MergedLayers | TrainersLayers = TrainersLayers(self.model.network)
        if merges:
            layers = self._merged = self._merged or MergedLayers(self.model.network)
        cache = Cache(self.model.device, self.model.dtype if self.has_slots else torch.float32)
        step = DecodingStep(layers, cache, captures)
        return PackedDecoder(step, rows, self.stop_ids, slot_length if self.has_slots else None)

    def _prove(self) -> None:
        """Gives up, in turn, whatever keeps the log-probs under a test adapter from being the trainer's."""
        if self.has_slots and (fault := _fault(lambda: self._gap_to_the_trainer(merges=False))):
            log.warning("FlashAttention failed the sampler's check (%s). A slower kernel samples.", fault)
            self.has_slots = self.captures = False
            self.max_rows = -(-self.max_rows // 2)  # its cache is in float32
        if self.merges and (fault := _fault(lambda: self._gap_to_the_trainer(merges=True))):
            log.warning("The merged copy for sampling failed its check (%s). The trainer's own layers sample.", fault)
            self.merges, self._merged = False, None
        if self.captures and (fault := _fault(self._gap_of_replays)):
            log.warning("The sampler's CUDA graphs failed their check (%s). It samples without, slowly.", fault)
            self.captures = False
        self._free()
        self.model.peft_model.train()

    def _gap_to_the_trainer(self, merges: bool) -> tuple[float, float]:
        """In bfloat16, rounding may move a log-prob by a part of what the test adapter does."""
        model, allowed = self.model, TOLERANCE[self.model.dtype].logprobs
        with model.perturbed(_PROBE_STRENGTH):
            sequences, sampled = self._probe(self._packed_decoder(merges, captures=False), tokens=3)
            trainers = model.fixed_logprobs(sequences).cpu()
        if model.dtype != torch.float32:
            allowed = max(allowed, 0.3 * float((model.fixed_logprobs(sequences).cpu() - trainers).abs().mean()))
        return float((sampled - trainers).abs().mean()), allowed

    def _gap_of_replays(self) -> tuple[float, float]:
        """Graphs that were captured on short rows must follow longer ones, and the next adapter."""
        graphed, eager = (self._packed_decoder(self.merges, captures) for captures in (True, False))
        self._probe(graphed, tokens=3)
        context = getattr(self.model.base.config.get_text_config(), "max_position_embeddings", None) or 512
        with self.model.perturbed(_PROBE_STRENGTH):
            replayed, expected = (
                self._probe(each, tokens=12, prompt=min(300, context - 12))[1] for each in (graphed, eager)
            )
        return float((replayed - expected).abs().max()), _REPLAY_TOLERANCE

    @torch.inference_mode()
    def _probe(self, decoder: PackedDecoder, tokens: int, prompt: int = 7) -> tuple[list[TokenSequence], Tensor]:
        """Samples from the present adapter after two prompts, and gives the sequences and their log-probs."""
        prompts = [tuple(100 + place % 23 for place in range(length)) for length in (prompt, prompt // 2)]
        requests = [
            Request(each, 1, seed, tokens, Decoding(self.model.temperature)) for seed, each in enumerate(prompts)
        ]
        groups = [rows_of(request, [Sample()]) for request in requests]
        waiting, decoder.stop_ids, self._is_merged = deque(groups), set(), False
        self._begin(decoder)
        while waiting or decoder.is_busy:
            decoder.run(waiting)
        sequences = [TokenSequence.of(n, row.request.prompt_ids, row.sample.ids) for n, [row] in enumerate(groups)]
        return sequences, torch.tensor([logprob for [row] in groups for logprob in row.sample.logprobs])


def _fault(gap_and_limit: Callable[[], tuple[float, float]]) -> str | None:
    try:
        gap, limit = gap_and_limit()
    except Exception as error:
        return first_line(error)
    return None if gap <= limit else f"it moves log-probs by {gap:.2g}"
