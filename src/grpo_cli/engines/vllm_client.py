"""Speaks to one stock `vllm serve`: as a sampler, or as a teacher that gives the log-probs of a prompt's tokens."""

import asyncio
import contextlib
import json
import logging
import math
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import openai
import torch
from httpx2 import Request, RequestError, Response
from torch import Tensor

from grpo_cli.engines.settings import ServerSettings
from grpo_cli.engines.stepped import Sample
from grpo_cli.engines.vllm_params import FINISHES, serve_command, server_address
from grpo_cli.errors import RunError, UsageError
from grpo_cli.messages import first_line, shorten, warn_once
from grpo_cli.records import TokenSequence
from grpo_cli.system.concurrency import EventLoop
from grpo_cli.system.http import openai_client, proxy_advice
from grpo_cli.system.ranks import Ranks

log = logging.getLogger(__name__)
_REPEATS = 3  # of a teacher's request whose reply cannot be read
UNREADABLE = (ValueError, LookupError, TypeError, AttributeError)  # from reading a reply of another form
T = TypeVar("T")


class TransientError(Exception):
    """The request is worth another try."""


class AdapterRefused(TransientError):
    """The server answers, but does not load the adapter."""


TRANSIENT_ERRORS = (RequestError, TransientError)


@contextlib.contextmanager
def as_our_errors(url: str, key_variable: str) -> Iterator[None]:
    """Turns the client's errors into one that is worth another try, or one that the user must mend."""
    try:
        yield
    except openai.APIConnectionError as error:
        raise TransientError(first_line(error.__cause__ or error)) from None
    except openai.APIStatusError as error:
        status, said = error.status_code, error.body.get("message") if isinstance(error.body, dict) else None
        cause = shorten(str(said or error.response.text), 400)
        if status in (401, 403):
            advice = f"Put it in ${key_variable}.{proxy_advice(url)}"
            raise UsageError(f"The vLLM server {url} refused the API key. {advice}") from None
        if status >= 500 or status in (408, 429):
            raise TransientError(f"{status} {cause}") from None
        raise UsageError(f"The vLLM server {url} refused a request: {cause}{proxy_advice(url)}") from None


def base_model(models: Any) -> tuple[str, str, int]:
    """From /v1/models: the name that requests use, the folder or hub id that it came from, and its longest sequence."""
    [model, *_] = (each for each in models["data"] if not each.get("parent"))
    return model["id"], model["root"], int(model["max_model_len"])


def longest_sequence_of(url: str, settings: ServerSettings) -> int | None:
    """A server's --max-model-len, or None if it does not say."""
    with (
        contextlib.suppress(*TRANSIENT_ERRORS, *UNREADABLE),
        as_our_errors(url, settings.api_key_env),
        contextlib.suppress(openai.NotFoundError),  # as from a gateway that passes on only some paths
        openai_client(f"{url}/v1", settings.api_key_env, min(settings.timeout, 5), is_async=False) as client,
    ):
        return base_model(client.get("models", cast_to=Response).json())[2]
    return None


class ServerClient:
    def __init__(self, url: str, settings: ServerSettings, vocabulary: int) -> None:
        self.url, self.key_variable, self.vocabulary = server_address(url), settings.api_key_env, vocabulary
        # With no retries of their own, since the next try may go to another server.
        self._client = openai_client(f"{self.url}/v1", self.key_variable, settings.timeout)
        self._blocking_client = openai_client(f"{self.url}/v1", self.key_variable, 2, is_async=False)

    async def complete(self, body: dict[str, Any], adapter: Path, samples: list[Sample]) -> None:
        """Fills the samples with their tokens as they arrive. A server that lacks the adapter is told to load it."""
        body = body | {"model": adapter.name, "return_token_ids": True}
        if await self._try_completion(body, samples):
            return
        with as_our_errors(self.url, self.key_variable):
            try:
                named = {"lora_name": adapter.name, "lora_path": str(adapter)}
                loading = await self._client.post("load_lora_adapter", body=named, cast_to=Response)
            except openai.APIStatusError as error:  # as a duplicate, if another request was first
                loading = error.response
        if not await self._try_completion(body, samples):
            kind = TransientError if loading.status_code in (408, 429, 502, 503, 504) else AdapterRefused
            raise kind(f"could not load the adapter: {shorten(loading.text, 400)}")

    def unload(self, adapter: Path) -> None:
        with contextlib.suppress(openai.APIError):  # a server that is down holds nothing
            self._blocking_client.post("unload_lora_adapter", body={"lora_name": adapter.name}, cast_to=Response)

    async def close(self) -> None:
        await self._client.close()

    async def _try_completion(self, body: dict[str, Any], samples: list[Sample]) -> bool:
        """Whether the server knew the adapter."""
        with as_our_errors(self.url, self.key_variable):
            try:  # the raw reply, since the client's own objects would cost more than a token does
                reply = await self._client.post("completions", body=body, cast_to=Response, stream=body["stream"])
            except openai.NotFoundError:
                return False
        async with contextlib.aclosing(reply):
            if body["stream"]:
                async for line in reply.aiter_lines():
                    if line.startswith("data: {"):
                        self._add_choices(line.removeprefix("data: "), samples, body["max_tokens"])
            else:
                self._add_choices(reply.text, samples, body["max_tokens"])
        if lacking := sum(not (sample.finished and sample.ids) for sample in samples):
            raise TransientError(f"its reply lacks {lacking} of {len(samples)} whole responses")
        return True

    def _add_choices(self, reply: str, samples: list[Sample], max_tokens: int) -> None:
        """Appends the tokens of a whole reply, or of one event of a stream. Nothing unsound may be trained on."""
        try:
            if "error" in (parsed := json.loads(reply)):  # a stream has sent its status by then
                raise TransientError(shorten(parsed["error"]["message"], 400))
            for choice in parsed.get("choices", ()):
                sample, ids = dict(enumerate(samples))[choice["index"]], choice["token_ids"] or []
                logprobs = choice["logprobs"]["token_logprobs"] if ids else []
                if not all(type(token) is int and 0 <= token < self.vocabulary for token in ids):
                    raise TransientError("its reply has token ids that the model lacks")
                if len(logprobs) != len(ids) or not all(-math.inf < logprob <= 1e-3 for logprob in logprobs):
                    raise TransientError("its reply lacks a finite log-prob for each token")
                if len(sample.ids) + len(ids) > max_tokens or (sample.finished and ids):
                    raise TransientError("its reply has more tokens than were asked for")
                sample.ids.extend(ids)
                sample.logprobs.extend(logprobs)
                if choice["finish_reason"] in FINISHES:
                    sample.finish = FINISHES[choice["finish_reason"]]
        except UNREADABLE:
            raise TransientError(
                f"its reply is no completion with token ids and log-probs: {shorten(reply, 200)}"
            ) from None


class ServedTeacher:
    """The teacher is the server's base model, whatever adapters it holds besides."""

    def __init__(self, url: str, settings: ServerSettings, ranks: Ranks) -> None:
        self.url, self.settings, self.ranks = server_address(url, "algo.teacher"), settings, ranks
        self._loop, self._places = EventLoop(), asyncio.Semaphore(settings.concurrency)
        self._client = openai_client(
            f"{self.url}/v1",
            settings.api_key_env,
            settings.timeout,
            settings.retries,
            event_hooks={"request": [self._tell_of_a_retry]},
        )
        # Without retries, since at the start a wrong address is likelier than a restart.
        listing = partial(self._client.get, "models", options={"max_retries": 0})
        self.name, self.source, self.context = self._loop.run(self._ask(listing, base_model))

    def decode(self, ids: list[int]) -> str:
        """The text of the ids under the server's tokenizer."""
        request = partial(self._client.post, f"{self.url}/detokenize", body={"model": self.name, "tokens": ids})
        return self._loop.run(self._ask(request, lambda reply: reply["prompt"]))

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
        body = {
            "model": self.name,
            "prompt": [*sequence.prompt_ids, *sequence.ids],
            "max_tokens": 1,
            "prompt_logprobs": 0,
        }
        return await self._ask(partial(self._client.post, "completions", body=body), partial(_at_targets, sequence))

    async def _tell_of_a_retry(self, request: Request) -> None:
        if request.headers.get("x-stainless-retry-count", "0") != "0":
            warn_once(log, f"The teacher at {self.url} does not answer. Retrying.")

    async def _ask(self, request: Callable[..., Awaitable[Response]], read: Callable[[Any], T]) -> T:
        """The client tries a failed request again. We ask again after a reply that cannot be read."""
        try:
            for _ in range(1 + min(self.settings.retries, _REPEATS)):
                async with self._places:
                    with as_our_errors(self.url, self.settings.api_key_env):
                        reply = await request(cast_to=Response)
                with contextlib.suppress(*UNREADABLE):
                    return read(reply.json())
            raise TransientError(f"its reply is not vLLM's, with finite log-probs: {shorten(reply.text, 200)}")
        except TransientError as error:
            raise RunError(
                f"The teacher at {self.url} does not answer: {first_line(error)}{proxy_advice(self.url)}\n"
                f"Start it with `{serve_command('MODEL', self.url, self.settings.api_key_env)}`, "
                "or check algo.teacher. A run resumes with the same command."
            ) from None


def _at_targets(sequence: TokenSequence, reply: Any) -> list[float]:
    entries = reply["choices"][0]["prompt_logprobs"][len(sequence.prompt_ids) :]
    logprobs = [entries[place][str(sequence.ids[place])]["logprob"] for place in sequence.targets]
    if not all(-math.inf < logprob <= 1e-3 for logprob in logprobs):
        raise ValueError(logprobs)
    return logprobs
