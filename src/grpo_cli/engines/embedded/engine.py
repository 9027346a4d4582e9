"""Queues requests for a decoder, which exists only while there is something to decode."""

import random
from collections import deque

import torch

from grpo_cli.engines.embedded.decoders import PackedDecoder, PlainDecoder
from grpo_cli.engines.embedded.rows import Row, extend_rows
from grpo_cli.engines.stepped import Job, SteppedEngine
from grpo_cli.model.policy import Policy


class EmbeddedEngine(SteppedEngine):
    is_repeatable = True

    def __init__(self, policy: Policy, stop_ids: list[int], max_rows: int) -> None:
        super().__init__()
        self.policy, self.stop_ids, self.max_rows = policy, set(stop_ids), max_rows
        self._waiting: deque[list[Row]] = deque()  # each entry shares a prompt, and fits the batch
        self._decoder: PackedDecoder | PlainDecoder | None = None

    def load(self, version: int) -> None:
        self.version = version

    def rest(self) -> None:
        """The cache is already freed when the last row ends."""

    def close(self, failed: bool = False) -> None:
        self.loop.close()

    def _add(self, job: Job) -> None:
        request = job.request
        rows = [Row(request, sample, random.Random(request.seed + n)) for n, sample in enumerate(job.samples)]
        self._waiting += [rows[start : start + self.max_rows] for start in range(0, len(rows), self.max_rows)]

    @torch.inference_mode()
    def _step(self) -> None:
        if self._decoder is None:
            self._decoder = (
                PackedDecoder(self.policy, self.max_rows) if self.policy.layout else PlainDecoder(self.policy)
            )
            self.policy.model.eval()  # while it trains with checkpointing, a model keeps no cache
        logits = self._decoder.next_logits(self._waiting)
        rows = self._decoder.rows
        extend_rows(rows, logits, self.stop_ids)
        self.usage = self.usage.with_pass(len(rows))
        self._keep([not row.sample.finished for row in rows])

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
            self.policy.model.train()
