"""Speaks HTTP to one `vllm serve`."""

import contextlib
import json
import math
import os
from pathlib import Path
from typing import Any

import httpx

from grpo_cli.config.schema import ServerSettings
from grpo_cli.engines.stepped import Sample
from grpo_cli.engines.vllm_terms import FINISHES, server_address
from grpo_cli.errors import UsageError
from grpo_cli.messages import shorten
from grpo_cli.system.proxies import bypass_if_local, proxy_advice

_KEEP_ALIVE_SECONDS = 2  # below the server's 5, so that no request is sent as the server closes its connection


class TransientError(Exception):
    """The request is worth another try."""


class AdapterRefused(TransientError):
    """The server answers, but does not load the adapter."""


TRANSIENT_ERRORS = (httpx.RequestError, TransientError)
UNREADABLE = (ValueError, LookupError, TypeError, AttributeError)  # from reading a reply of another form


def http_options(url: str, settings: ServerSettings) -> dict[str, Any]:
    """The options of an HTTP client for a server's /v1."""
    bypass_if_local(url)
    key = os.environ.get(settings.api_key_env)
    return {
        "base_url": f"{url}/v1",
        "headers": {"Authorization": f"Bearer {key}"} if key else {},
        "follow_redirects": True,
        "limits": httpx.Limits(max_connections=None, keepalive_expiry=_KEEP_ALIVE_SECONDS),
        "timeout": httpx.Timeout(settings.timeout, connect=min(settings.timeout, 10)),
    }


def check_status(reply: httpx.Response, url: str, key_variable: str) -> None:
    if reply.is_success:
        return
    if reply.status_code in (401, 403):
        raise UsageError(f"The vLLM server {url} refused the API key. Put it in ${key_variable}.{proxy_advice(url)}")
    try:
        cause = shorten(reply.json()["error"]["message"], 400)
    except UNREADABLE:
        cause = shorten(reply.text, 400)
    if reply.is_server_error or reply.status_code in (408, 429):
        raise TransientError(f"{reply.status_code} {cause}")
    raise UsageError(f"The vLLM server {url} refused a request: {cause}{proxy_advice(url)}")


def base_model(models: Any) -> tuple[str, str, int]:
    """From /v1/models: the name that requests use, the folder or hub id that it came from, and its longest sequence."""
    [model, *_] = (each for each in models["data"] if not each.get("parent"))
    return model["id"], model["root"], int(model["max_model_len"])


def longest_sequence_of(url: str, settings: ServerSettings) -> int | None:
    """A server's --max-model-len, or None if it does not say."""
    with contextlib.suppress(*TRANSIENT_ERRORS, *UNREADABLE), httpx.Client(**http_options(url, settings)) as client:
        reply = client.get("models", timeout=min(settings.timeout, 5))
        if reply.status_code != 404:  # as from a gateway that passes on only some paths
            check_status(reply, url, settings.api_key_env)
            return base_model(reply.json())[2]
    return None


class ServerClient:
    def __init__(self, url: str, settings: ServerSettings, vocabulary: int) -> None:
        self.url, self.key_variable, self.vocabulary = server_address(url), settings.api_key_env, vocabulary
        options = http_options(self.url, settings)
        self._http, self._blocking_http = httpx.AsyncClient(**options), httpx.Client(**options)

    async def complete(self, body: dict[str, Any], adapter: Path, samples: list[Sample]) -> None:
        """Fills the samples with their tokens as they arrive. A server that lacks the adapter is told to load it."""
        body = body | {"model": adapter.name, "return_token_ids": True}
        if await self._try_completion(body, samples):
            return
        loading = await self._http.post(
            "load_lora_adapter", json={"lora_name": adapter.name, "lora_path": str(adapter)}
        )
        # It is refused as a duplicate if another request was first, so only the next reply tells.
        if not await self._try_completion(body, samples):
            kind = TransientError if loading.status_code in (408, 429, 502, 503, 504) else AdapterRefused
            raise kind(f"could not load the adapter: {shorten(loading.text, 400)}")

    def unload(self, adapter: Path) -> None:
        with contextlib.suppress(httpx.RequestError):  # a server that is down holds nothing
            self._blocking_http.post("unload_lora_adapter", json={"lora_name": adapter.name}, timeout=2)

    async def close(self) -> None:
        await self._http.aclose()

    async def _try_completion(self, body: dict[str, Any], samples: list[Sample]) -> bool:
        """Whether the server knew the adapter."""
        async with self._http.stream("POST", "completions", json=body) as reply:
            if reply.is_success and body["stream"]:
                async for line in reply.aiter_lines():
                    if line.startswith("data: {"):
                        self._add_choices(line.removeprefix("data: "), samples, body["max_tokens"])
            else:
                await reply.aread()
                if reply.status_code == 404:
                    return False
                check_status(reply, self.url, self.key_variable)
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
                sample.ids += ids
                sample.logprobs += logprobs
                if choice["finish_reason"] in FINISHES:
                    sample.finish = FINISHES[choice["finish_reason"]]
        except UNREADABLE:
            raise TransientError(
                f"its reply is no completion with token ids and log-probs: {shorten(reply, 200)}"
            ) from None
