"""A task's tools and environment together, and one episode's dealings with them.

All of it runs on the grader's event loop, so that it goes on while the engine decodes.
"""

import asyncio
import contextlib
import re
from dataclasses import dataclass, replace
from typing import Any

from grpo_cli.environments.dialects import Dialect, ToolCall, without_reasoning
from grpo_cli.environments.host import EpisodeProcess, Host
from grpo_cli.environments.schemas import schema_of
from grpo_cli.environments.services import McpServer, PythonTool, Service
from grpo_cli.environments.terms import PYTHON_TOOL, Description, EnvFailure, Result, is_mcp_server
from grpo_cli.errors import UsageError
from grpo_cli.records import EnvOutcome, Messages, Problem
from grpo_cli.sandbox.running import Sandbox
from grpo_cli.seeds import derive_seed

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
        self.host: Host | None = None
        self.description = Description()
        self.schemas: dict[str, dict[str, Any]] = {}  # by each tool's name
        self.service_of: dict[str, Service] = {}  # for the tools that are not hosted

    async def open(self) -> None:
        if self.hosted or self.env:
            self.host = Host(self.hosted, self.env, self.seconds)
            self.description = await self.host.description()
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

    async def close(self) -> None:
        await asyncio.gather(*(each.close() for each in self.services), *([self.host.close()] if self.host else []))


@dataclass(frozen=True)
class Reaction:
    """What came of one message of the policy's."""

    play: EnvOutcome
    message: dict[str, Any]  # that message, with its calls apart from its text
    observation: Messages | None = None  # None ends the episode


class EnvSession:
    """One episode in a world, until it ends or is paused. Every method may raise EnvFailure."""

    def __init__(self, world: Environment, dialect: Dialect, seed: int) -> None:
        """All episodes of a group have one `seed`, so that they meet the same world."""
        self.world, self.dialect, self.seed = world, dialect, seed
        self._process: EpisodeProcess | None = None

    async def reset(self, problem: Problem) -> str:
        """The text to add to the prompt. As in TRL, that of a tools' class follows it directly."""
        if not self.world.description.has_state:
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

    async def restore(self, play: EnvOutcome) -> None:
        if play.state is not None:
            await self._ask("restore", play.state)

    async def react(self, opened: str, text: str, play: EnvOutcome, turn: int, is_last: bool) -> Reaction:
        """Runs the message's calls in order, or else gives it to the environment.

        `opened` is the <think> that the template wrote before the text, if it did.
        As in TRL, the calls of the last turn are not run, since the model would never see their results.
        """
        world, seed = self.world, derive_seed(self.seed, turn)
        message: dict[str, Any] = {"role": "assistant", "content": text}
        rest, calls = self.dialect.parse(opened + text, world.schemas) if world.schemas else (text, [])
        if calls and is_last:
            return Reaction(play, message, [])
        if calls:
            if readable := [call.as_stored() for call in calls if not call.fault]:
                message |= {"content": rest.removeprefix(opened), "tool_calls": readable}
            if len(calls) > MOST_CALLS:
                calls = [ToolCall(fault=f"A message may make {MOST_CALLS} calls at most. None was run.")]
            results = [await self._result(call, derive_seed(seed, place)) for place, call in enumerate(calls)]
            failed = sum(result.failed for result in results)
            play = replace(play, calls=play.calls + len(calls), failed_calls=play.failed_calls + failed)
            pairs = zip(calls, results, strict=True)
            return Reaction(play, message, [{"role": "tool", "name": c.name, "content": r.text} for c, r in pairs])
        if not world.env:
            return Reaction(play, message)
        observation, reward, is_done = await self._ask("step", without_reasoning(opened + text), seed)
        play = replace(play, reward=(play.reward or 0.0) + reward)
        return Reaction(play, message, None if is_done else [{"role": "user", "content": observation}])

    async def _result(self, call: ToolCall, seed: int) -> Result:
        world = self.world
        if call.fault:
            return Result.error(call.fault)
        if call.name not in world.schemas:
            return Result.error(f"There is no tool {call.name}. The tools are: {', '.join(world.schemas)}.")
        if service := world.service_of.get(call.name):
            return await service.call(call.name, call.arguments)
        return await self._ask("call", call.name, call.arguments, seed)

    async def finish(self, play: EnvOutcome, with_snapshot: bool) -> EnvOutcome:
        """The play with its whole reward. The objects are closed."""
        description, play = self.world.description, replace(play, state=None)
        if description.has_state:
            reward, state = await self._ask("finish", with_snapshot)
            play = replace(play, state=state, reward=(play.reward or 0.0) + reward if description.has_reward else None)
        await self._close()
        return play

    async def pause(self, play: EnvOutcome) -> EnvOutcome:
        """The play with the state from which any process can go on. The objects are closed."""
        if self.world.description.has_state:
            play = replace(play, state=await self._ask("save"))
        await self._close()
        return play

    async def abandon(self) -> None:
        """Closes what can still be closed, after a failure that is already known."""
        with contextlib.suppress(EnvFailure):
            await self._close()

    async def _close(self) -> None:
        if (process := self._process) and self.world.host:
            try:
                if self.world.description.has_state and not process.is_lost:
                    await process.ask("close")
            finally:
                self._process = None
                self.world.host.release(process)

    async def _ask(self, request: str, *arguments: Any) -> Any:
        assert self.world.host
        self._process = self._process or await self.world.host.new_episode()
        return await self._process.ask(request, *arguments)
