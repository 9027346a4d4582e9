"""The `vllm_server` engine: stock `vllm serve` processes, which load the adapter from a folder that they share."""

import contextlib
import itertools
import logging
import os
import queue
import shutil
import threading
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import requests as http

from grpo_cli.config.schema import Config
from grpo_cli.engines.protocol import Decoding, Request, Results
from grpo_cli.engines.vllm_terms import sampling_fields, served_rank
from grpo_cli.errors import RunError, UsageError, first_line, shorten
from grpo_cli.model.adapters import write_adapter
from grpo_cli.model.facts import ModelInfo
from grpo_cli.model.policy import Policy
from grpo_cli.records import Completion
from grpo_cli.system.ranks import Ranks

log = logging.getLogger(__name__)


class _Transient(Exception):
    """Worth another try."""


class ServerSampler:
    def __init__(self, config: Config, info: ModelInfo, policy: Policy, ranks: Ranks, run_dir: Path) -> None:
        self.settings, self.policy, self.ranks, self.stop_ids = config.sampler.server, policy, ranks, info.stop_ids
        self.urls = [url.rstrip("/").removesuffix("/v1") for url in self.settings.urls]
        key = os.environ.get(self.settings.api_key_env)
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}
        # Unique, since runs may share a server, and a reused name would hit a stale prefix cache.
        self.prefix = ranks.on_main(lambda: f"grpo-{uuid.uuid4().hex[:12]}")
        self.folder = Path(self.settings.adapter_dir or run_dir / "adapters", self.prefix)
        self.numbers, self.closed = itertools.count(1), threading.Event()
        self.name, self.version, self.has_worked = "", 0, False
        self.how_to_serve = (
            f"Start it with: VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 vllm serve {config.model.name} --enable-lora "
            f"--max-lora-rank {served_rank(config.model.lora.rank)} --logprobs-mode processed_logprobs "
            f"--generation-config vllm\nIt must see {self.folder.parent} (sampler.server.adapter_dir). "
            "With --data-parallel-size, add --api-server-count 1."
        )

    def publish(self, version: int) -> None:
        previous, self.name, self.version = self.name, f"{self.prefix}-{next(self.numbers)}", version

        def replace_adapter() -> None:
            write_adapter(self.folder / self.name, self.policy)
            self._forget(previous)

        # Each server loads the adapter when a request first misses it, which also covers its restart.
        self.ranks.on_main(replace_adapter)

    def generate(self, requests: Sequence[Request], decoding: Decoding) -> Results:
        waiting: queue.SimpleQueue[int] = queue.SimpleQueue()
        done: queue.SimpleQueue[tuple[int, list[Completion]] | Exception] = queue.SimpleQueue()
        for index in range(len(requests)):
            waiting.put(index)

        def work() -> None:
            try:
                while True:
                    index = waiting.get_nowait()
                    done.put((index, self._complete(index + self.ranks.rank, requests[index], decoding)))
            except queue.Empty:
                return
            except Exception as error:
                done.put(error)

        # Daemons, not an executor: a stop must not wait for requests in flight.
        for _ in range(min(len(requests), self.settings.concurrency * len(self.urls))):
            threading.Thread(target=work, daemon=True).start()
        for _ in requests:
            result = done.get()
            if isinstance(result, Exception):
                raise result
            yield result

    def _complete(self, turn: int, request: Request, decoding: Decoding) -> list[Completion]:
        body = sampling_fields(request, decoding, self.stop_ids)
        body |= {"model": self.name, "prompt": request.prompt_ids, "return_token_ids": True}
        for attempt in itertools.count():
            url = self.urls[(turn + attempt) % len(self.urls)]  # a retry goes to the next server
            try:
                choices = sorted(self._ask(url, body), key=lambda choice: choice["index"])
                break
            except (http.RequestException, _Transient) as error:
                if attempt == self.settings.retries or self.closed.is_set():
                    raise RunError(
                        f"The vLLM server {url} failed {attempt + 1} times: {first_line(error)}\n{self.how_to_serve}"
                    ) from None
                if turn == 0:
                    log.warning("The vLLM server %s does not answer (%s). Retrying.", url, type(error).__name__)
                self.closed.wait(min(2**attempt, 30))
        return [
            Completion(choice["token_ids"], choice["logprobs"]["token_logprobs"], choice["finish_reason"], self.version)
            for choice in choices
        ]

    def _ask(self, url: str, body: dict[str, Any]) -> list[dict[str, Any]]:
        reply = self._post(url, "completions", body)
        if reply.status_code == 404:
            adapter = {"lora_name": self.name, "lora_path": str(self.folder / self.name)}
            loading = self._post(url, "load_lora_adapter", adapter)
            # Refused as a duplicate if another request was first, so only the next reply tells.
            reply = self._post(url, "completions", body)
            if reply.status_code == 404:
                reason = shorten(loading.text, 400)
                # Once a server has worked, the cause is a restart or a shared file system that lags.
                if self.has_worked or loading.status_code in (429, 502, 503, 504):
                    raise _Transient(f"it could not load the adapter: {reason}")
                raise UsageError(f"The vLLM server {url} could not load the adapter: {reason}\n{self.how_to_serve}")
        if reply.status_code >= 500 or reply.status_code == 429:
            raise _Transient(f"{reply.status_code} {shorten(reply.text, 400)}")
        if not reply.ok:
            raise UsageError(f"The vLLM server {url} refused a request: {shorten(reply.text, 400)}")
        choices = reply.json()["choices"]
        if any(choice["finish_reason"] not in ("stop", "length") for choice in choices):
            raise _Transient("it aborted a response")
        self.has_worked = True
        return choices

    def _post(self, url: str, route: str, body: dict[str, Any], timeout: float | None = None) -> http.Response:
        limit = timeout or self.settings.timeout
        reply = http.post(f"{url}/v1/{route}", json=body, headers=self.headers, timeout=(min(limit, 10), limit))
        if reply.status_code in (401, 403):
            raise UsageError(f"The vLLM server {url} refused the API key. Put it in ${self.settings.api_key_env}.")
        return reply

    def _forget(self, name: str) -> None:
        if name:
            for url in self.urls:
                with contextlib.suppress(http.RequestException, UsageError):  # a server that is down holds nothing
                    self._post(url, "unload_lora_adapter", {"lora_name": name}, timeout=2)
            shutil.rmtree(self.folder / name, ignore_errors=True)

    def rest(self) -> None:
        """The servers have their own GPUs."""

    def close(self, failed: bool = False) -> None:
        self.closed.set()
        if self.ranks.is_main:
            self._forget(self.name)
            shutil.rmtree(self.folder, ignore_errors=True)
