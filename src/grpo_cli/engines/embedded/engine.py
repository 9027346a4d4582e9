"""Queues requests for a decoder, which exists only while there is something to decode."""

import random
from collections import deque

import torch

from grpo_cli.engines.embedded.decoders import PackedDecoder, Row, extend_rows
from grpo_cli.engines.embedded.merged import MergedModel, TrainersModel, may_merge
from grpo_cli.engines.embedded.plain import PlainDecoder, may_pad
from grpo_cli.engines.stepped import Job, SteppedEngine
from grpo_cli.model.model import Model

SHORTEST_MERGED_RESPONSE = 12  # making the copy costs about what it saves in this many passes


class EmbeddedEngine(SteppedEngine):
    is_repeatable = True

    def __init__(self, model: Model, stop_ids: list[int], max_rows: int) -> None:
        super().__init__(max_rows)
        self.model, self.stop_ids, self.merges = model, set(stop_ids), may_merge(model)
        self.pads = not model.layout and may_pad(model)
        self._waiting: deque[list[Row]] = deque()  # each entry shares a prompt, and fits the batch
        self._decoder: PackedDecoder | PlainDecoder | None = None
        self._merged: MergedModel | None = None

    def update_weights(self, version: int) -> None:
        self.version, self._merged = version, None

    def rest(self) -> None:
        """Frees the merged copy. The cache is already freed when the last row ends."""
        self._merged = None

    def close(self, failed: bool = False) -> None:
        self.loop.close()

    def _add(self, job: Job) -> None:
        request = job.request
        rows = [Row(request, sample, random.Random(request.seed + n)) for n, sample in enumerate(job.samples)]
        self._waiting += [rows[start : start + self.max_rows] for start in range(0, len(rows), self.max_rows)]

    @torch.inference_mode()
    def _step(self) -> None:
        if self._decoder is None:
            self._decoder = self._new_decoder()
            self.model.peft_model.eval()  # while it trains with checkpointing, a model keeps no cache
        logits = self._decoder.next_logits(self._waiting)
        rows = self._decoder.rows
        extend_rows(rows, logits, self.stop_ids)
        self.usage = self.usage.with_pass(len(rows))
        self._keep([not row.sample.finished for row in rows])

    def _new_decoder(self) -> PackedDecoder | PlainDecoder:
        """Whether it merges follows from the requests and not from a timing, so that a resumed run rounds alike."""
        if not self.model.layout:
            return PlainDecoder(self.model, self.max_rows, self.pads)
        model: MergedModel | TrainersModel = TrainersModel(self.model)
        if self.merges and max(job.request.max_tokens for job in self.jobs) >= SHORTEST_MERGED_RESPONSE:
            model = self._merged = self._merged or MergedModel(self.model)
        return PackedDecoder(model, self.model.device, self.max_rows)

    @torch.inference_mode()
    def _drop(self, jobs: list[Job]) -> None:
        dropped = {id(sample) for job in jobs for sample in job.samples}
        self._waiting = deque(rows for rows in self._waiting if id(rows[0].sample) not in dropped)
        if self._decoder:
            self._keep([id(row.sample) not in dropped for row in self._decoder.rows])

    def _keep(self, stays: list[bool]) -> None:
        assert self._decoder
        self._decoder.keep(stays)
        if not self._decoder.rows and not self._waiting:
            self._decoder = None
            self.model.peft_model.train()
