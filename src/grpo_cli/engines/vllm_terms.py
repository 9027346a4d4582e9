"""What vLLM expects, whether it runs in this process or as a server."""

import re
from typing import Any

from grpo_cli.engines.protocol import Request
from grpo_cli.errors import UsageError
from grpo_cli.records import Finish

FINISHES: dict[str, Finish] = {"stop": "stop", "length": "length", "repetition": "length"}  # ours, by vLLM's reasons
LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)


def served_rank(rank: int) -> int:
    """The smallest rank that vLLM serves and that holds an adapter of this one."""
    return next(allowed for allowed in LORA_RANKS if allowed >= rank)


def sampling_fields(request: Request, stop_ids: list[int]) -> dict[str, Any]:
    """vLLM's sampling parameters. All are set, so that none comes from the model's generation_config.json."""
    decoding = request.decoding
    # Stop strings are sought in the text that our own decoding gives.
    as_we_decode = {"skip_special_tokens": False, "spaces_between_special_tokens": False}
    endings: dict[str, Any] = {}
    if request.stop:
        endings |= {"stop": list(request.stop.strings), "include_stop_str_in_output": True} | as_we_decode
    if loop := request.repetition:
        sizes = {"min_pattern_size": loop.run_lengths[0], "max_pattern_size": loop.run_lengths[-1]}
        endings["repetition_detection"] = sizes | {"min_count": loop.count}
    return endings | {
        "n": request.n,
        "seed": request.seed,
        "max_tokens": request.max_tokens,
        "temperature": decoding.temperature,
        "top_p": decoding.top_p,
        "top_k": decoding.top_k,
        "min_p": 0.0,
        "repetition_penalty": 1.0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "stop_token_ids": stop_ids,
        "logprobs": 0,
    }


def server_address(url: str, key: str = "sampler.server.urls") -> str:
    """A server's address, without the /v1 that OpenAI's clients want."""
    if not re.fullmatch(r"https?://(?:[^\s/@]+@)?(?:[\w.-]+|\[[\da-fA-F:]+\])(?::\d{1,5})?(?:/\S*)?", url):
        raise UsageError(f"{key}={url} is no address. Write it as http://HOST:PORT.")
    return url.rstrip("/").removesuffix("/v1")
