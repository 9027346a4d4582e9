"""A teacher behind a stock `vllm serve`, which gives the log-probs of a prompt's own tokens."""

import asyncio
import logging
import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import httpx
import tenacity
import torch
from torch import Tensor

from grpo_cli.config.schema import ServerSettings
from grpo_cli.engines.vllm_client import (
    TRANSIENT_ERRORS,
    UNREADABLE,
    TransientError,
    base_model,
    check_status,
    http_options,
)
from grpo_cli.engines.vllm_terms import serve_command, server_address
from grpo_cli.errors import RunError
from grpo_cli.messages import first_line, shorten
from grpo_cli.records import TokenSequence
from grpo_cli.system.concurrency import EventLoop
from grpo_cli.system.proxies import proxy_advice
from grpo_cli.system.ranks import Ranks

log = logging.getLogger(__name__)

T = TypeVar("T")


class ServedTeacher:
    """The teacher is the server's base model, whatever adapters it holds besides."""

    def __init__(self, url: str, settings: ServerSettings, ranks: Ranks) -> None:
        self.url, self.settings, self.ranks = server_address(url, "algo.teacher"), settings, ranks
        self._loop, self._places = EventLoop(), asyncio.Semaphore(settings.concurrency)
        self._http = httpx.AsyncClient(**http_options(self.url, settings))
        self._is_failing = False
        # Without retries, since at the start a wrong address is likelier than a restart.
        self.name, self.source, self.context = self._loop.run(self._ask("GET", "models", None, base_model, tries=1))

    def decode(self, ids: list[int]) -> str:
        """The text of the ids under the server's tokenizer."""
        body = {"model": self.name, "tokens": ids}
        return self._loop.run(self._ask("POST", f"{self.url}/detokenize", body, lambda reply: reply["prompt"]))

    def logprobs(self, sequences: list[TokenSequence]) -> list[Tensor]:
        """The teacher's log-probs at each sequence's targets. Each rank asks for its share, and gets them all."""
        own = range(self.ranks.rank, len(sequences), self.ranks.size)

        async def ask_for_all() -> list[list[float]]:
            return await asyncio.gather(*(self._logprobs(sequences[place]) for place in own))

        share = dict(zip(own, self._loop.run(ask_for_all()), strict=True))
        return [torch.tensor(values) for values in self.ranks.merge(share)]

    def close(self) -> None:
        self._loop.close()

    async def _logprobs(self, sequence: TokenSequence) -> list[float]:
        body = {"model": self.name, "prompt": sequence.prompt_ids + sequence.ids, "max_tokens": 1, "prompt_logprobs": 0}
        return await self._ask("POST", "completions", body, partial(_at_targets, sequence))

    async def _ask(self, method: str, path: str, body: Any, read: Callable[[Any], T], tries: int | None = None) -> T:
        tries = tries or self.settings.retries + 1
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(TRANSIENT_ERRORS),
            stop=tenacity.stop_after_attempt(tries),
            wait=tenacity.wait_exponential(max=30),
            before_sleep=self._note_failure,
            reraise=True,
        )
        try:
            async with self._places:
                return await retrying(self._ask_once, method, path, body, read)
        except TRANSIENT_ERRORS as error:
            raise RunError(
                f"The teacher at {self.url} does not answer: {first_line(error)}{proxy_advice(self.url)}\n"
                f"Start it with `{serve_command('MODEL', self.url, self.settings.api_key_env)}`, "
                "or check algo.teacher. A run resumes with the same command."
            ) from None

    async def _ask_once(self, method: str, path: str, body: Any, read: Callable[[Any], T]) -> T:
        reply = await self._http.request(method, path, json=body)
        check_status(reply, self.url, self.settings.api_key_env)
        try:
            result = read(reply.json())
        except UNREADABLE:
            raise TransientError(f"its reply is not what vLLM gives: {shorten(reply.text, 200)}") from None
        self._is_failing = False
        return result

    def _note_failure(self, state: tenacity.RetryCallState) -> None:
        if not self._is_failing and state.outcome and (error := state.outcome.exception()):
            log.warning("The teacher at %s does not answer (%s). Retrying.", self.url, first_line(error))
        self._is_failing = True


def _at_targets(sequence: TokenSequence, reply: Any) -> list[float]:
    entries = reply["choices"][0]["prompt_logprobs"][len(sequence.prompt_ids) :]
    logprobs = [entries[place][str(sequence.ids[place])]["logprob"] for place in sequence.targets]
    if not all(-math.inf < logprob <= 1e-3 for logprob in logprobs):
        raise TransientError("its reply lacks a finite log-prob for each token")
    return logprobs
