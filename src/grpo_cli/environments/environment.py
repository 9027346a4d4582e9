"""A task's tools and environment together, with what their episodes share."""

import asyncio
import math
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from grpo_cli.blame import Inquiry
from grpo_cli.environments.protocol import (
    GRACE_SECONDS,
    PYTHON_TOOL,
    Description,
    is_mcp_server,
    schema_of,
)
from grpo_cli.environments.services import McpServer, PythonTool, Service
from grpo_cli.errors import UsageError
from grpo_cli.system.sandbox.running import Sandbox
from grpo_cli.system.worker import Worker, WorkerLost

if TYPE_CHECKING:
    from grpo_cli.environments.session import EnvSession

_LOAD_SECONDS = 3600  # a user's file may load a model, or an index
Request = tuple[Any, ...]  # the name of a method of `Instances`, or `serve` for a service, and its arguments


class Environment:
    """All of a task's tools and its environment, wherever each of them runs."""

    def __init__(
        self, tools: list[str], env: str | None, sandbox: Sandbox, seconds: float, variables: Collection[str] = ()
    ) -> None:
        self.env, self.seconds = env, seconds
        self.hosted = [target for target in tools if target != PYTHON_TOOL and not is_mcp_server(target)]
        self.services: list[Service] = [
            PythonTool(sandbox) if target == PYTHON_TOOL else McpServer(target, seconds, variables)
            for target in tools
            if target not in self.hosted
        ]
        self.host: Worker | None = None
        self.description = Description()
        self.schemas: dict[str, dict[str, Any]] = {}  # by each tool's name
        self.service_of: dict[str, Service] = {}  # for the tools that are not hosted
        self.inquiry = Inquiry()
        self.proven: dict[str, tuple[float, list[Request]]] = {}  # for each kind of request, the best series so far
        self.paused: dict[str, EnvSession] = {}  # by their tickets, the oldest first
        self.processes, self.most_processes = 0, math.inf

    async def open(self) -> None:
        if self.hosted or self.env:
            self.host = await Worker.start("grpo_cli.environments.host")
            try:
                answer = await self.host.ask((self.hosted, self.env, self.seconds), _LOAD_SECONDS)
            except WorkerLost as lost:
                answer = lost
            if isinstance(answer, Exception):
                raise UsageError(f"The tools or the environment could not be loaded: {answer}")
            self.description = answer
        for tool in self.description.tools:
            self._add(schema_of(tool))
        for service in self.services:
            self.service_of |= {self._add(schema): service for schema in await service.open()}

    @property
    def roles(self) -> list[str]:
        """Those of its observations."""
        return [role for role, is_used in (("tool", self.schemas), ("user", self.env)) if is_used]

    def _add(self, schema: dict[str, Any]) -> str:
        if (name := schema["function"]["name"]) in self.schemas:
            raise UsageError(f"Two tools are called {name}, so the model could not tell them apart. Rename one.")
        self.schemas[name] = schema
        return name

    async def release(self, ticket: str) -> None:
        """Closes a paused episode's objects. If it is to go on, it is first played again."""
        if session := self.paused.pop(ticket, None):
            await session.abandon()

    async def close(self, seconds: float) -> None:
        """Episodes that are still open get a moment to close their objects, even after an error."""
        hosts = [self.host.close(GRACE_SECONDS)] if self.host else []
        await asyncio.gather(*(each.close() for each in self.services), *hosts)
