"""One episode's dealings with its environment.

All of it runs on the background's event loop, so that it goes on while the engine decodes.
"""

import contextlib
import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from grpo_cli.blame import Failure
from grpo_cli.environments.environment import Environment, Request
from grpo_cli.environments.protocol import (
    GRACE_SECONDS,
    Result,
)
from grpo_cli.environments.tool_calls import Dialect, ToolCall
from grpo_cli.reasoning import without_reasoning
from grpo_cli.records import IS_LIST, EnvOutcome, Messages, Problem
from grpo_cli.redaction import scrubbed
from grpo_cli.seeds import derive_seed
from grpo_cli.system.worker import Worker, WorkerLost

MOST_CALLS = 16  # that one message may make


@dataclass(frozen=True)
class Reaction:
    """What came of one message of the policy's."""

    outcome: EnvOutcome
    message: dict[str, Any]  # that message, with its calls apart from its text
    observation: Messages | None = None  # None ends the episode


class EnvSession:
    """Its objects live in one process from start to end, through pauses too. Every method may raise Failure."""

    def __init__(
        self, environment: Environment, dialect: Dialect, as_text: Callable[[str], str], seed: int, retries: bool = True
    ) -> None:
        """`as_text` takes the headers out of a message. All episodes of a group have one `seed`, and so one game."""
        self.as_text = as_text
        self.environment, self.dialect, self.seed, self.retries = environment, dialect, seed, retries
        self._process: Worker | None = None
        self._history: list[tuple[Request, Any]] = []  # what that process was asked, and its answers

    async def reset(self, problem: Problem) -> str:
        """The text to add to the prompt. As in TRL, that of a tools' class follows it directly."""
        if not self.environment.description.has_state:
            return ""
        row = {"prompt": problem.prompt} | ({} if problem.answer is None else {"answer": problem.answer})
        of_tools, of_env = await self._ask("reset", row | problem.columns, self._seed_of(problem))
        before = problem.question + of_tools
        is_apart = not before or not of_env or before[-1].isspace() or of_env[0].isspace()
        return scrubbed(of_tools + ("" if is_apart else "\n\n") + of_env)

    def _seed_of(self, problem: Problem) -> int:
        """The row's own if it has one, as a number even from a CSV file. Any other is one that Gymnasium takes."""
        if (own := problem.columns.get("seed")) in (None, ""):
            return self.seed % 2**31
        whole = re.fullmatch(r"\s*(-?\d+)(?:\.0)?\s*", str(own))
        return int(whole[1]) if whole else derive_seed(str(own)) % 2**31

    def take_up(self, outcome: EnvOutcome) -> bool:
        """Takes over the process of a paused episode. False if that is gone, as it is after a resume."""
        if paused := self.environment.paused.pop(outcome.ticket or "", None):
            self._process, self._history = paused._process, paused._history
        return bool(paused or not self.environment.host)

    async def react(self, opened: str, text: str, outcome: EnvOutcome, turn: int, is_last: bool) -> Reaction:
        """Runs the message's calls in order, or else gives it to the environment.

        `opened` is the <think> that the template wrote before the text, if it did.
        As in TRL, the calls of the last turn are not run, since the model would never see their results.
        """
        environment, seed = self.environment, derive_seed(self.seed, turn)
        message: dict[str, Any] = {"role": "assistant", "content": self.as_text(text)}
        rest, calls = self.dialect.parse(opened + text, environment.schemas) if environment.schemas else (text, [])
        if readable := [call.as_stored() for call in calls if not call.fault]:
            message |= {"content": self.as_text(rest).removeprefix(opened), "tool_calls": readable}
        if calls and is_last:
            return Reaction(replace(outcome, last_calls=message if readable else None), message, [])
        if calls:
            if len(calls) > MOST_CALLS:
                calls = [ToolCall(fault=f"A message may make {MOST_CALLS} calls at most. None was run.")]
            results = [await self._result(call, derive_seed(seed, place)) for place, call in enumerate(calls)]
            failed = sum(result.failed for result in results)
            outcome = replace(outcome, calls=outcome.calls + len(calls), failed_calls=outcome.failed_calls + failed)
            pairs = zip(calls, results, strict=True)
            return Reaction(outcome, message, [_tool_message(call, result) for call, result in pairs])
        if not environment.env:
            return Reaction(outcome, message)
        observation, reward, is_done = await self._ask("step", without_reasoning(self.as_text(opened + text)), seed)
        outcome = replace(outcome, reward=(outcome.reward or 0.0) + reward, worst_turn=min(outcome.worst_turn, reward))
        return Reaction(outcome, message, None if is_done else [{"role": "user", "content": scrubbed(observation)}])

    async def _result(self, call: ToolCall, seed: int) -> Result:
        environment = self.environment
        if call.fault:
            return Result.error(call.fault)
        if call.name not in environment.schemas:
            return Result.error(f"There is no tool {call.name}. The tools are: {', '.join(environment.schemas)}.")
        if call.name in environment.service_of:
            return await self._ask("serve", call.name, call.arguments)
        return await self._ask("call", call.name, call.arguments, seed)

    async def finish(self, outcome: EnvOutcome, with_snapshot: bool, turns_left: range | None = None) -> EnvOutcome:
        """The outcome with its whole reward. `turns_left` are those of an episode that has run out of tokens."""
        description, outcome = self.environment.description, replace(outcome, rank=None, ticket=None)
        if description.has_state:
            final, snapshot = await self._ask("finish", with_snapshot)
            forfeit = await self._forfeit(turns_left, final) if turns_left and self.environment.env else None
            reward = (outcome.reward or 0.0) + final + (forfeit or 0.0) if description.has_reward else None
            outcome = replace(outcome, snapshot=snapshot, reward=reward, forfeit=forfeit)
        await self._close()
        return outcome

    async def _forfeit(self, turns: range, final: float) -> float:
        """What the environment charges for saying nothing in these turns. What it would pay for that is left out.

        Otherwise running out of tokens would be a way out of any game that charges for a wrong answer, or for a turn.
        """
        forfeit = 0.0
        try:
            for turn in turns:
                _, reward, is_done = await self._send(("step", "", derive_seed(self.seed, turn)))
                forfeit += min(reward, 0.0)
                if is_done:
                    break
            forfeit += min((await self._send(("finish", False)))[0] - final, 0.0)
        except Failure as failure:  # it need not take an empty message
            if failure.is_outage:
                raise
        return forfeit

    async def pause(self, outcome: EnvOutcome, rank: int) -> EnvOutcome:
        """The outcome with the ticket by which this rank takes it up again."""
        if not self.environment.host:
            return outcome
        self.environment.paused[ticket := secrets.token_hex(8)] = self
        return replace(outcome, rank=rank, ticket=ticket)

    async def abandon(self) -> None:
        """Closes what can still be closed, after a failure that is already known."""
        with contextlib.suppress(Failure):
            await self._close()

    async def _close(self) -> None:
        if process := self._process:
            try:
                if self.environment.description.has_state and process.is_alive:
                    await self._send(("close",))
            finally:
                self._process = None
                self.environment.processes -= 1
                process.kill()

    async def _ask(self, *request: Any) -> Any:
        """The answer to a request, which is tried again if it fails."""
        environment, kind = self.environment, _kind(request)
        try:
            answer = await self._send(request)
        except Failure as failure:
            if not self.retries:
                raise
            answer = await environment.inquiry.retried(
                failure, partial(self._again, request), partial(self._others_succeed, kind)
            )
        if has_history := kind != "serve" and environment.description.has_state:
            self._history.append((request, answer))
        # The move that has paid best has gone through most of the code. One that was turned down may reach no service.
        merit = answer[1] if kind == "step" else float(not (isinstance(answer, Result) and answer.failed))
        if merit >= environment.proven.get(kind, (merit,))[0]:
            environment.proven[kind] = merit, [each for each, _ in self._history] if has_history else [request]
        return answer

    async def _again(self, request: Request) -> Any:
        """A failure may have left the objects in any state, so new ones are first brought to where those were."""
        if request[0] == "serve":
            return await self._send(request)
        *earlier, answer = await self._in_a_new_process([*(each for each, _ in self._history), request])
        if earlier != [then for _, then in self._history]:
            raise Failure("it has failed, and answers otherwise when the episode is played again", is_outage=True)
        return answer

    async def _others_succeed(self, kind: str) -> bool:
        """Whether what another episode has asked still works. No response has a say in a reset."""
        if kind == "reset" or kind not in self.environment.proven:
            return False
        requests = self.environment.proven[kind][1]
        try:
            await (self._send(requests[0]) if kind == "serve" else self._in_a_new_process(requests))
        except Failure:
            return False
        return True

    async def _in_a_new_process(self, requests: list[Request]) -> list[Any]:
        await self.abandon()
        return [await self._send(each) for each in requests]

    async def _send(self, request: Request) -> Any:
        """Calls a service, or a method of the episode's `Instances` in a process of its own."""
        environment, (kind, *arguments) = self.environment, request
        if kind == "serve":
            return await environment.service_of[arguments[0]].call(*arguments)
        assert environment.host
        try:
            if not self._process:
                while environment.processes >= environment.most_processes and environment.paused:
                    await environment.release(next(iter(environment.paused)))
                self._process = environment.host.fork()
                environment.processes += 1
            answer = await self._process.ask((kind, arguments), environment.seconds + GRACE_SECONDS)
        except WorkerLost as lost:
            hung = f"it hung for over {environment.seconds:g} s (rollout.tool_timeout), and was killed"
            raise Failure(
                hung if lost.timed_out else str(lost), lost.timed_out, not environment.host.is_alive
            ) from None
        if isinstance(answer, Failure):
            raise answer
        return answer


def _tool_message(call: ToolCall, result: Result) -> dict[str, Any]:
    message = {"role": "tool", "name": call.name, "content": scrubbed(result.text)}
    return message | ({"tool_call_id": call.id} if call.id else {}) | ({IS_LIST: True} if result.is_list else {})


def _kind(request: Request) -> str:
    """Each of the user's tools is a kind of its own, since one may need a service that the others do without."""
    return f"call {request[1]}" if request[0] == "call" else str(request[0])
