"""What vLLM expects, whether it runs in this process or as a server."""

import re
import shlex
from typing import Any
from urllib.parse import urlsplit

from grpo_cli.engines.protocol import Request
from grpo_cli.errors import UsageError
from grpo_cli.records import Finish
from grpo_cli.system.http import is_loopback

FINISHES: dict[str, Finish] = {"stop": "stop", "length": "length", "repetition": "length"}  # ours, by vLLM's reasons
HIGHEST_TEMPERATURE = 2.0
REFUSE_FLOAT16 = ("gemma2", "gemma3", "gemma3_text", "glm4")  # model types, whose activations overflow it
MOST_STOP_STRINGS = 4  # in a request to a server


def sampling_fields(request: Request, stop_ids: list[int]) -> dict[str, Any]:
    """vLLM's parameters for one sample. All are set, so that none comes from the model's generation_config.json."""
    decoding = request.decoding
    return {
        "seed": request.seed,
        "max_tokens": request.max_tokens,
        "temperature": decoding.temperature,
        "top_p": decoding.top_p,
        "top_k": decoding.top_k,
        "min_p": 0.0,
        "repetition_penalty": 1.0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "ignore_eos": True,
        "stop_token_ids": stop_ids,
        "logprobs": 0,
    }


def ending_fields(request: Request) -> dict[str, Any]:
    """The parameters with which a server finds stop strings and loops.

    It takes only four strings. A response that runs past any other is cut there when it has arrived.
    """
    fields: dict[str, Any] = {}
    if request.stop:  # in the text that our own decoding gives
        fields |= {"stop": list(request.stop.strings[:MOST_STOP_STRINGS]), "include_stop_str_in_output": True}
        fields |= {"skip_special_tokens": False, "spaces_between_special_tokens": False}
    if loop := request.repetition:
        sizes = {"min_pattern_size": loop.run_lengths[0], "max_pattern_size": loop.run_lengths[-1]}
        fields["repetition_detection"] = sizes | {"min_count": loop.count}
    return fields


def serve_command(model: str, url: str, key_variable: str) -> str:
    """The start of a `vllm serve` command for this address. By itself vLLM listens on every interface, with no key.

    Beyond loopback it needs one. There the host's name cannot be bound, since that node may read it as loopback.
    """
    address, is_local = urlsplit(url), is_loopback(url)
    host, port = (
        str(address.hostname) if is_local else "0.0.0.0",
        address.port or {"https": 443}.get(address.scheme, 80),
    )
    command = shlex.join(["vllm", "serve", model, "--host", host, "--port", str(port)])
    return command if is_local else f'VLLM_API_KEY="${{{key_variable}:?}}" {command}'


def server_address(url: str, key: str = "sampler.server.urls") -> str:
    """A server's address, without the /v1 that OpenAI's clients want."""
    if not re.fullmatch(r"https?://(?:[^\s/@]+@)?(?:[\w.-]+|\[[\da-fA-F:]+\])(?::\d{1,5})?(?:/\S*)?", url):
        raise UsageError(f"{key}={url} is no address. Write it as http://HOST:PORT.")
    return url.rstrip("/").removesuffix("/v1")
