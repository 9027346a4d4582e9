"""The tools that the trainer calls itself, since they already run elsewhere: the Python tool, and an MCP server's."""

import asyncio
import contextlib
import json
import os
import shlex
import sys
from collections import Counter
from collections.abc import AsyncIterator, Collection
from typing import Any, Protocol

from grpo_cli.blame import Failure, is_outage, is_outage_status
from grpo_cli.environments.protocol import PYTHON_TOOL, Declaration, Result, is_url, schema_of
from grpo_cli.errors import UsageError
from grpo_cli.messages import first_line
from grpo_cli.system.concurrency import in_daemon_thread
from grpo_cli.system.http import bypass_if_local, proxy_advice
from grpo_cli.system.packages import how_to_install
from grpo_cli.system.sandbox.running import Sandbox, SandboxError, probe, run

_PYTHON_DOC = """Runs a Python program, and returns what it prints. Nothing is kept between calls.

Args:
    code: The program. It must print its results.
"""
_ABOUT_VARIABLES = "\nIf it needs any of your environment variables, name them in rollout.mcp_variables."
_CONNECTING_SECONDS, _CLOSING_SECONDS = 120, 5


class Service(Protocol):
    async def open(self) -> list[dict[str, Any]]:
        """Starts it, and gives its tools' schemas."""

    async def call(self, name: str, arguments: dict[str, Any]) -> Result: ...

    async def close(self) -> None: ...


class PythonTool:
    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox = sandbox
        self._cores = asyncio.Semaphore(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 4)

    async def open(self) -> list[dict[str, Any]]:
        probe(self.sandbox, f"tools={PYTHON_TOOL}")
        return [schema_of(Declaration(PYTHON_TOOL, _PYTHON_DOC, {"code": str}, ["code"]))]

    async def call(self, name: str, arguments: dict[str, Any]) -> Result:
        if set(arguments) != {"code"} or not isinstance(arguments["code"], str):
            return Result.error("It takes one argument, code, which is text.")
        try:
            async with self._cores:
                outcome = await asyncio.wrap_future(in_daemon_thread(lambda: run(self.sandbox, arguments["code"])))
        except SandboxError as error:
            raise Failure(str(error), is_outage=True) from None
        if outcome.code == 0:
            return Result(outcome.stdout.rstrip("\n") or "(The program printed nothing. Use print.)")
        cause = (outcome.stderr.strip().splitlines() or [f"It ended with code {outcome.code}."])[-1]
        if outcome.code is None:
            cause = f"It took over {self.sandbox.seconds:g} s, and was stopped."
        return Result(outcome.stdout + cause, failed=True)

    async def close(self) -> None:
        """Each program is gone when its call returns."""


class McpServer:
    """One connection, which all episodes of a rank share. `target` is a URL, or `mcp:COMMAND` for a server to start."""

    def __init__(self, target: str, seconds: float, variables: Collection[str] = ()) -> None:
        """A server that we start gets the SDK's few variables, such as PATH, and these. The others may hold keys."""
        self.target, self.seconds, self.variables = target, seconds, variables
        self._statuses: Counter[int] = Counter()  # of all HTTP replies, which the SDK's errors do not show
        self._client: Any = None
        self._keeper: asyncio.Task[None] | None = None
        self._closing, self._renewing = asyncio.Event(), asyncio.Lock()

    async def open(self) -> list[dict[str, Any]]:
        try:
            from mcp import Client, StdioServerParameters, stdio_client
        except ImportError:
            raise UsageError(f"tools={self.target} needs the package mcp. {how_to_install('mcp')}") from None
        server: Any = self.target
        if is_url(server):
            bypass_if_local(server)
            server = self._over_http()
        else:
            command, *words = shlex.split(server.removeprefix("mcp:")) or [""]
            if unset := [name for name in self.variables if name not in os.environ]:
                raise UsageError(f"rollout.mcp_variables names {unset[0]}, which is not set.")
            variables = {name: os.environ[name] for name in self.variables}
            server = stdio_client(StdioServerParameters(command=command, args=words, env=variables), sys.stderr)
        listed: asyncio.Future[list[Any]] = asyncio.get_running_loop().create_future()
        self._keeper = asyncio.create_task(self._keep(Client(server), listed))
        try:
            tools = await asyncio.wait_for(listed, _CONNECTING_SECONDS)
        except Exception as error:
            cause = _cause(error) + (proxy_advice(self.target) if is_url(self.target) else _ABOUT_VARIABLES)
            raise UsageError(f"tools={self.target} does not answer as an MCP server: {cause}") from None
        functions = ({"name": t.name, "description": t.description or "", "parameters": t.input_schema} for t in tools)
        return [{"type": "function", "function": function} for function in functions]

    @contextlib.asynccontextmanager
    async def _over_http(self) -> AsyncIterator[Any]:
        import httpx2
        from mcp.client.streamable_http import streamable_http_client

        async def note_status(reply: Any) -> None:
            self._statuses[reply.status_code] += 1

        limits = httpx2.Timeout(30, read=max(self.seconds, 300))  # the SDK's own
        async with (
            httpx2.AsyncClient(timeout=limits, event_hooks={"response": [note_status]}) as client,
            streamable_http_client(self.target, http_client=client, keep_open_on_network_error=True) as streams,
        ):
            yield streams

    async def _keep(self, client: Any, listed: asyncio.Future[list[Any]]) -> None:
        """Holds the connection, which must be opened and closed by one task."""
        try:
            async with client:
                pages = [await client.list_tools()]
                while pages[-1].next_cursor:
                    pages.append(await client.list_tools(cursor=pages[-1].next_cursor))
                self._client = client
                listed.set_result([tool for page in pages for tool in page.tools])
                await self._closing.wait()
        except Exception as error:
            if not listed.done():
                listed.set_exception(error)
        finally:
            self._client = None

    async def _renew(self, expired: Any) -> None:
        """Starts a new session, as the specification asks after a 404. All calls that met the old one share it."""
        async with self._renewing:
            if self._client is expired:
                await self.close()
                self._closing.clear()
                try:
                    await self.open()
                except UsageError as error:
                    raise Failure(str(error), is_outage=True) from None

    async def call(self, name: str, arguments: dict[str, Any], may_renew: bool = True) -> Result:
        from mcp.shared.exceptions import ConnectionClosedError, MCPError, RequestTimeoutError, SessionNotFoundError

        if self._client is None and is_url(self.target):
            await self._renew(None)
        if (client := self._client) is None:
            raise Failure(f"the connection to the MCP server {self.target} is lost", is_outage=True)
        before = self._statuses.copy()
        try:
            result = await client.call_tool(name, arguments, read_timeout_seconds=self.seconds)
        except Exception as error:
            if may_renew and (isinstance(error, SessionNotFoundError) or client is not self._client):
                await self._renew(client)
                return await self.call(name, arguments, may_renew=False)
            statuses = [
                each for each in self._statuses - before if each >= 500 or each in (403, 404) or is_outage_status(each)
            ]
            is_dead = isinstance(error, ConnectionClosedError | RequestTimeoutError | SessionNotFoundError)
            if isinstance(error, MCPError) and not (is_dead or statuses):
                return Result.error(str(error))
            cause = f"status {statuses[0]}" if statuses else _cause(error)
            raise Failure(
                f"the MCP server {self.target} does not answer: {cause}",
                timed_out=isinstance(error, RequestTimeoutError),
                is_outage=is_outage(error) or any(map(is_outage_status, statuses)),
            ) from None
        text = _shown(result)
        return Result.error(text) if result.is_error else Result(text)

    async def close(self) -> None:
        self._closing.set()
        if self._keeper:
            await asyncio.wait([self._keeper], timeout=_CLOSING_SECONDS)
            self._keeper.cancel()


def _shown(result: Any) -> str:
    """A result's texts and links. Its structured data is added unless the texts already have it."""
    parts = [getattr(part, "resource", part) for part in result.content]
    texts = [
        part.text if hasattr(part, "text") else f"({getattr(part, 'uri', None) or part.type}, not shown)"
        for part in parts
    ]
    if (data := result.structured_content) is not None and not _is_told_by(texts, data):
        texts.append(json.dumps(data, ensure_ascii=False))
    return "\n".join(filter(None, texts))


def _is_told_by(texts: list[str], data: Any) -> bool:
    """The SDK puts a result that is no object under `result`, and gives a text for each item of a list."""
    values = data["result"] if isinstance(data, dict) and list(data) == ["result"] else data
    for told in [values], values:
        if isinstance(told, list) and len(told) == len(texts) > 0:
            with contextlib.suppress(ValueError):
                if all(text == each or json.loads(text) == each for text, each in zip(texts, told, strict=True)):
                    return True
    return False


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return first_line(error)
