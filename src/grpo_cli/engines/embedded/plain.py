"""Runs a batch of rows one token further with the model's own pass and cache, where the packed path does not fit."""

import inspect
import logging
from collections import deque
from collections.abc import Callable, Set
from typing import Any

import torch
from torch import Tensor

from grpo_cli.engines.embedded.decoders import PREFILL_TOKENS, Row, Waiting, next_uniforms, rows_of
from grpo_cli.engines.embedded.step import pick_tokens
from grpo_cli.engines.protocol import Decoding, Request
from grpo_cli.engines.stepped import Sample
from grpo_cli.messages import first_line
from grpo_cli.model.devices import to_device
from grpo_cli.model.families import position_switch
from grpo_cli.model.model import Model
from grpo_cli.model.self_check import TOLERANCE

log = logging.getLogger(__name__)

_WAVE_TOKENS = 8 * PREFILL_TOKENS  # of prompts, with their padding


class PlainDecoder:
    """Decodes a wave of groups until its last row ends. Prompts are padded on the left, and each runs once."""

    def __init__(self, model: Model, max_rows: int, may_pad: bool, stop_ids: Set[int]) -> None:
        self.model, self.max_rows, self.may_pad, self.stop_ids = model, max_rows, may_pad, stop_ids
        self.rows: list[Row] = []
        self._takes = inspect.signature(model.base.forward).parameters
        self._cache: Any = None
        self._cache_rows: list[int] = []  # each row's place in the cache
        self._width = 0  # of every row, with its padding

    @property
    def is_busy(self) -> bool:
        return bool(self.rows)

    def run(self, waiting: Waiting) -> list[int]:
        """Runs a pass, and gives how many tokens each sample has gained."""
        logits, rows = self.next_logits(waiting), self.rows
        uniforms = to_device(next_uniforms(rows, 1)[0], self.model.device)
        picked = torch.stack([each.double() for each in pick_tokens(logits, uniforms, rows[0].request.decoding)])
        for row, token, logprob in zip(rows, *picked.tolist(), strict=True):
            row.sample.append(int(token), logprob, row.request, self.stop_ids)
        self.keep(lambda row: not row.sample.finished)
        return [1] * len(rows)

    def next_logits(self, waiting: Waiting) -> Tensor:
        """Starts the next wave if none is running, and gives each row's logits for its next token."""
        if not self.rows:
            groups, self._cache = self._admit(waiting), None
            self.rows = [row for group in groups for row in group]
            self._cache_rows = [place for place, group in enumerate(groups) for _ in group]
            self._width = max(len(row.all_ids) for row in self.rows)
            return self._run([group[0].all_ids for group in groups])[to_device(self._cache_rows, self.model.device)]
        if self._cache is not None:
            self._cache.reorder_cache(to_device(self._cache_rows, self.model.device))
        self._cache_rows, self._width = list(range(len(self.rows))), self._width + 1
        return self._run([row.all_ids for row in self.rows])

    def keep(self, stays: Callable[[Row], bool]) -> None:
        """Removes the other rows."""
        self._cache_rows = [place for place, row in zip(self._cache_rows, self.rows, strict=True) if stays(row)]
        self.rows = list(filter(stays, self.rows))

    def _admit(self, waiting: Waiting) -> list[list[Row]]:
        groups = [waiting.popleft()]
        while waiting and self.may_pad and waiting[0][0].request.decoding == groups[0][0].request.decoding:
            more = [*groups, waiting[0]]
            tokens = len(more) * max(len(group[0].all_ids) for group in more)
            if sum(map(len, more)) > self.max_rows or tokens > _WAVE_TOKENS:
                break
            groups.append(waiting.popleft())
        return groups

    def _run(self, rows: list[list[int]]) -> Tensor:
        """The logits after each row's last token. Without a cache, as in a model that keeps none, all tokens run."""
        device, new = self.model.device, self._width if self._cache is None else 1
        ids = to_device([([0] * (self._width - len(row)) + row)[-new:] for row in rows], device)
        options: dict[str, Any] = {"logits_to_keep": 1} if "logits_to_keep" in self._takes else {}
        padding = to_device([self._width - len(row) for row in rows], device)
        positions = torch.arange(self._width, device=device) - padding[:, None]
        if self.may_pad:
            options["attention_mask"] = (positions >= 0).long()
        if "position_ids" in self._takes:  # some models, such as Bamba, do not count them on from their cache
            options["position_ids"] = positions.clamp(min=0)[:, -new:]
        with self.model.network.autocast():
            output = self.model.base(input_ids=ids, past_key_values=self._cache, use_cache=True, **options)
        self._cache = getattr(output, "past_key_values", None)
        return output.logits[:, -1]


def may_pad(model: Model) -> bool:
    """Whether padding on the left leaves this model's log-probs as they are. In some it enters a state."""

    def logprobs(prompts: list[range], padded: bool) -> Tensor:
        requests = [Request(tuple(prompt), n=1, seed=0, max_tokens=2, decoding=Decoding(1.0)) for prompt in prompts]
        rows = [row for request in requests for row in rows_of(request, [Sample()])]
        decoder, waiting = PlainDecoder(model, len(rows), padded, set()), deque([row] for row in rows)
        first = decoder.next_logits(waiting)[0]
        for row in rows:
            row.sample.ids.append(100)
        return torch.stack([first, decoder.next_logits(waiting)[0]]).float().log_softmax(-1)

    if position_switch(model.base.config):
        return False
    model.peft_model.eval()
    try:
        with torch.inference_mode():
            short, long = range(100, 104), range(100, 112)
            gap = float((logprobs([short, long], padded=True) - logprobs([short], padded=False)).abs().mean())
        if gap <= TOLERANCE[model.dtype].logprobs:
            return True
        fault = f"moves its log-probs by {gap:.2g}"
    except Exception as error:
        fault = f"fails: {first_line(error)}"
    finally:
        model.peft_model.train()
    log.info("The sampler runs one prompt at a time, since padding this model's prompts %s.", fault)
    return False
