"""A task's tools and environment together, and one episode's dealings with them.

All of it runs on the background's event loop, so that it goes on while the engine decodes.
"""

import asyncio
import contextlib
import re
from dataclasses import dataclass, replace
from typing import Any

from grpo_cli.environments.protocol import (
    GRACE_SECONDS,
    PYTHON_TOOL,
    Description,
    EnvFailure,
    Result,
    is_mcp_server,
    schema_of,
)
from grpo_cli.environments.services import McpServer, PythonTool, Service
from grpo_cli.environments.tool_calls import Dialect, ToolCall, without_reasoning
from grpo_cli.errors import UsageError
from grpo_cli.records import EnvOutcome, Messages, Problem
from grpo_cli.seeds import derive_seed
from grpo_cli.system.sandbox.running import Sandbox
from grpo_cli.system.worker import Worker, WorkerLost

_LOAD_SECONDS = 3600  # a user's file may load a model, or an index
MOST_CALLS = 16  # that one message may make


class Environment:
    """All of a task's tools and its environment, wherever each of them runs."""

    def __init__(self, tools: list[str], env: str | None, sandbox: Sandbox, seconds: float) -> None:
        self.env, self.seconds = env, seconds
        self.hosted = [target for target in tools if target != PYTHON_TOOL and not is_mcp_server(target)]
        self.services: list[Service] = [
            PythonTool(sandbox) if target == PYTHON_TOOL else McpServer(target, seconds)
            for target in tools
            if target not in self.hosted
        ]
        self.host: Worker | None = None
        self.description = Description()
        self.schemas: dict[str, dict[str, Any]] = {}  # by each tool's name
        self.service_of: dict[str, Service] = {}  # for the tools that are not hosted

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

    async def close(self, seconds: float) -> None:
        """Episodes that are still open get a moment to close their objects, even after an error."""
        hosts = [self.host.close(GRACE_SECONDS)] if self.host else []
        await asyncio.gather(*(each.close() for each in self.services), *hosts)


@dataclass(frozen=True)
class Reaction:
    """What came of one message of the policy's."""

    outcome: EnvOutcome
    message: dict[str, Any]  # that message, with its calls apart from its text
    observation: Messages | None = None  # None ends the episode


class EnvSession:
    """One episode's dealings with an environment, until it ends or is paused. Every method may raise EnvFailure."""

    def __init__(self, environment: Environment, dialect: Dialect, seed: int) -> None:
        """All episodes of a group have one `seed`, so that they meet the same game."""
        self.environment, self.dialect, self.seed = environment, dialect, seed
        self._process: Worker | None = None

    async def reset(self, problem: Problem) -> str:
        """The text to add to the prompt. As in TRL, that of a tools' class follows it directly."""
        if not self.environment.description.has_state:
            return ""
        row = {"prompt": problem.prompt} | ({} if problem.answer is None else {"answer": problem.answer})
        of_tools, of_env = await self._ask("reset", row | problem.columns, self._seed_of(problem))
        before = problem.question + of_tools
        is_apart = not before or not of_env or before[-1].isspace() or of_env[0].isspace()
        return of_tools + ("" if is_apart else "\n\n") + of_env

    def _seed_of(self, problem: Problem) -> int:
        """The row's own if it has one, as a number even from a CSV file. Any other is one that Gymnasium takes."""
        if (own := problem.columns.get("seed")) in (None, ""):
            return self.seed % 2**31
        whole = re.fullmatch(r"\s*(-?\d+)(?:\.0)?\s*", str(own))
        return int(whole[1]) if whole else derive_seed(str(own)) % 2**31

    async def restore(self, outcome: EnvOutcome) -> None:
        if outcome.state is not None:
            await self._ask("restore", outcome.state)

    async def react(self, opened: str, text: str, outcome: EnvOutcome, turn: int, is_last: bool) -> Reaction:
        """Runs the message's calls in order, or else gives it to the environment.

        `opened` is the <think> that the template wrote before the text, if it did.
        As in TRL, the calls of the last turn are not run, since the model would never see their results.
        """
        environment, seed = self.environment, derive_seed(self.seed, turn)
        message: dict[str, Any] = {"role": "assistant", "content": text}
        rest, calls = self.dialect.parse(opened + text, environment.schemas) if environment.schemas else (text, [])
        if calls and is_last:
            return Reaction(outcome, message, [])
        if calls:
            if readable := [call.as_stored() for call in calls if not call.fault]:
                message |= {"content": rest.removeprefix(opened), "tool_calls": readable}
            if len(calls) > MOST_CALLS:
                calls = [ToolCall(fault=f"A message may make {MOST_CALLS} calls at most. None was run.")]
            results = [await self._result(call, derive_seed(seed, place)) for place, call in enumerate(calls)]
            failed = sum(result.failed for result in results)
            outcome = replace(outcome, calls=outcome.calls + len(calls), failed_calls=outcome.failed_calls + failed)
            pairs = zip(calls, results, strict=True)
            return Reaction(outcome, message, [{"role": "tool", "name": c.name, "content": r.text} for c, r in pairs])
        if not environment.env:
            return Reaction(outcome, message)
        observation, reward, is_done = await self._ask("step", without_reasoning(opened + text), seed)
        outcome = replace(outcome, reward=(outcome.reward or 0.0) + reward)
        return Reaction(outcome, message, None if is_done else [{"role": "user", "content": observation}])

    async def _result(self, call: ToolCall, seed: int) -> Result:
        environment = self.environment
        if call.fault:
            return Result.error(call.fault)
        if call.name not in environment.schemas:
            return Result.error(f"There is no tool {call.name}. The tools are: {', '.join(environment.schemas)}.")
        if service := environment.service_of.get(call.name):
            return await service.call(call.name, call.arguments)
        return await self._ask("call", call.name, call.arguments, seed)

    async def finish(self, outcome: EnvOutcome, with_snapshot: bool) -> EnvOutcome:
        """The outcome with its whole reward. The objects are closed."""
        description, outcome = self.environment.description, replace(outcome, state=None)
        if description.has_state:
            reward, state = await self._ask("finish", with_snapshot)
            outcome = replace(
                outcome, state=state, reward=(outcome.reward or 0.0) + reward if description.has_reward else None
            )
        await self._close()
        return outcome

    async def pause(self, outcome: EnvOutcome) -> EnvOutcome:
        """The outcome with the state from which any process can go on. The objects are closed."""
        if self.environment.description.has_state:
            outcome = replace(outcome, state=await self._ask("save"))
        await self._close()
        return outcome

    async def abandon(self) -> None:
        """Closes what can still be closed, after a failure that is already known."""
        with contextlib.suppress(EnvFailure):
            await self._close()

    async def _close(self) -> None:
        if process := self._process:
            try:
                if self.environment.description.has_state and process.is_alive:
                    await self._ask("close")
            finally:
                self._process = None
                process.kill()

    async def _ask(self, request: str, *arguments: Any) -> Any:
        """Calls a method of the episode's `Instances`, in a process of its own."""
        host, seconds = self.environment.host, self.environment.seconds
        assert host
        try:
            self._process = self._process or host.fork()
            answer = await self._process.ask((request, arguments), seconds + GRACE_SECONDS)
        except WorkerLost as lost:
            hung = f"it hung for over {seconds:g} s (rollout.tool_timeout), and was killed"
            raise EnvFailure(hung if lost.timed_out else str(lost)) from None
        if isinstance(answer, EnvFailure):
            raise answer
        return answer
