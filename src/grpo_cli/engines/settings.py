"""The settings under `sampler`."""

import re
from dataclasses import field
from typing import Annotated, Literal

from grpo_cli.settings import (
    HOUSEKEEPING,
    PATH,
    Names,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ReadBy,
    ReadWhen,
    Section,
)

_WITH_SERVERS = ReadBy("sampler.engine", ("vllm_server",))
_WITH_ANY_SERVER = ReadWhen(
    "sampler.engine=vllm_server, or a teacher's URL",
    lambda value: value("sampler.engine") == "vllm_server" or re.search(r"://|\$\{", str(value("algo.teacher"))),
)


class VllmSettings(Section):
    sleep: bool | None = None
    """Frees vLLM's memory during updates. Null does so only when the two would not fit together."""
    share_base: bool | None = None
    """Makes the trainer use vLLM's copy of the base's weights. Null does so only when two copies would not fit."""
    kv_cache_gib: PositiveFloat | None = None
    """The size of vLLM's key-value cache, in GiB. Null takes what the trainer leaves free."""
    max_num_seqs: PositiveInt | None = None
    """How many responses vLLM generates at once. Null is 256 on a CPU, and on a GPU all of a round if they fit."""
    enforce_eager: bool = False
    """Turns vLLM's CUDA graphs off, which saves memory and start-up time, and slows sampling."""


class ServerSettings(Section):
    urls: Annotated[Names, HOUSEKEEPING, _WITH_SERVERS] = field(default_factory=lambda: ["http://127.0.0.1:8000"])
    """The address of each `vllm serve` to sample from."""
    api_key_env: str = "VLLM_API_KEY"
    """The environment variable that holds the servers' API key. The key itself is never stored."""
    adapter_dir: Annotated[str | None, PATH, HOUSEKEEPING, _WITH_SERVERS] = None
    """Where adapters are written for the servers, which must see it under the same path. Null is the run's folder."""
    timeout: PositiveFloat = 600.0
    """How many seconds one request may take."""
    retries: NonNegativeInt = 10
    """How often a failed request is tried again: after 1, 2, 4 and at most 30 seconds, or for a teacher at most 8."""
    concurrency: PositiveInt = 64
    """How many groups each rank may have in flight on each server."""


class SamplerSettings(Section):
    engine: Literal["auto", "vllm", "vllm_server", "transformers"] = "auto"
    """What generates the responses. `auto` is vLLM on a GPU where it can do the run, and else the trainer's own model
    (`transformers`)."""
    max_rows: Annotated[PositiveInt | None, HOUSEKEEPING, ReadBy("sampler.engine", ("transformers", "auto"))] = None
    """How many responses the `transformers` engine generates at once. Null is 64 on a CPU, and on a GPU all of a round
    if they fit."""
    vllm: Annotated[VllmSettings, HOUSEKEEPING, ReadBy("sampler.engine", ("vllm", "auto"))]
    server: Annotated[ServerSettings, _WITH_ANY_SERVER]
