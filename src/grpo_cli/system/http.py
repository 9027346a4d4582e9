"""Talks to servers: the `openai` client, and the proxy that clusters name in `http_proxy`.

Every client obeys that proxy, even for this machine, and sends it its keys.
"""

import ipaddress
import os
from typing import Any
from urllib.parse import urlsplit

from grpo_cli.errors import UsageError
from grpo_cli.redaction import keep_secret

_KEEP_ALIVE_SECONDS = 2  # below vLLM's 5, so that no request is sent as the server closes its connection


def openai_client(
    base_url: str, key_variable: str, seconds: float, retries: int = 0, is_async: bool = True, **http_options: Any
) -> Any:
    """A client for an OpenAI-compatible server. It sends our key alone, and none of the OPENAI_* variables."""
    import httpx2
    import openai

    bypass_if_local(base_url)
    keep_secret(key := os.environ.get(key_variable, "").strip())
    if not (key.isascii() and key.isprintable()):
        raise UsageError(f"${key_variable} holds a line break or another character that no key has. Set it again.")
    ambient = [line.partition(":")[0].strip() for line in os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines()]
    headers: dict[str, Any] = dict.fromkeys([*ambient, "OpenAI-Organization", "OpenAI-Project"], openai.omit)
    base_url, _, version = base_url.partition("?api-version=")
    if key and (version or str(urlsplit(base_url).hostname).endswith(".azure.com")):
        headers["api-key"] = key
    kinds: Any = (
        (openai.AsyncOpenAI, openai.DefaultAsyncHttpxClient) if is_async else (openai.OpenAI, openai.DefaultHttpxClient)
    )
    return kinds[0](
        base_url=base_url.removesuffix("/chat/completions"),
        default_query={"api-version": version} if version else None,
        api_key=key or "EMPTY",  # as vLLM's own examples have it
        admin_api_key="",
        default_headers=headers,
        timeout=httpx2.Timeout(seconds, connect=min(seconds, 10)),
        max_retries=retries,
        http_client=kinds[1](limits=httpx2.Limits(keepalive_expiry=_KEEP_ALIVE_SECONDS), **http_options),
    )


def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def bypass_if_local(url: str) -> None:
    """Adds this machine's address to `no_proxy`. Call it before making a client, whichever library that is from."""
    from urllib.request import getproxies

    host, exempt = str(urlsplit(url).hostname), getproxies().get("no", "")
    if (is_loopback(url) or host == "0.0.0.0") and not {host, "*"} & set(exempt.split(",")):
        os.environ["no_proxy"] = f"{exempt},{host}".lstrip(",")  # which beats NO_PROXY


def proxy_advice(url: str) -> str:
    """A line to end an error with, if requests to this address go through a proxy: the error may be the proxy's."""
    from urllib.request import getproxies, proxy_bypass

    address, proxies = urlsplit(url), getproxies()
    proxy = proxies.get(address.scheme) or proxies.get("all")
    if not proxy or proxy_bypass(str(address.hostname)):
        return ""
    without_password = proxy.rpartition("@")[2]
    return f"\nThe request went through the proxy {without_password}. To go direct, add {address.hostname} to no_proxy."
