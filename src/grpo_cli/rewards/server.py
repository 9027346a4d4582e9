"""The process that runs rewards: `python -m grpo_cli.rewards.server`.

It loads the rewards once, and then answers calls until the trainer hangs up. Users' code runs in its main
thread, as it would in a plain script: a sync function with no event loop around it, and async ones on one loop.
"""

import asyncio
import inspect
import sys
from collections.abc import Awaitable
from multiprocessing.connection import Connection
from typing import Any

from grpo_cli.blame import Failure
from grpo_cli.graders.base import Bounds, BuiltIn, Verdict
from grpo_cli.rewards.conventions import LoadedFunction, Logged
from grpo_cli.rewards.workers import Call, Reply, UsersReward, timed_out
from grpo_cli.system.plugins import ImportedFiles, described
from grpo_cli.system.worker import serve


class Server:
    def __init__(self, connection: Connection) -> None:
        self.connection, self.rewards = connection, list[BuiltIn | LoadedFunction]()
        self.imported = ImportedFiles()
        self.loop = asyncio.new_event_loop()  # one for life: an async client is bound to the loop that first used it
        self.in_flight: set[asyncio.Task[None]] = set()
        self.limits: dict[int, tuple[Call, asyncio.Timeout]] = {}  # of the async calls, by their numbers

    def answer_all(self) -> None:
        self.loop.add_reader(self.connection, self.loop.stop)
        self._load(*self.connection.recv())
        try:
            while True:
                self.loop.run_forever()  # async calls advance until the next message comes
                self._start(*self.connection.recv())
        finally:
            self.loop.set_exception_handler(lambda loop, context: None)  # nobody waits for the calls that are left

    def _load(self, number: int, message: tuple[list[BuiltIn | UsersReward], Bounds]) -> None:
        rewards, self.bounds = message
        try:
            for reward in rewards:
                if isinstance(reward, BuiltIn):
                    reward.load(self.bounds)
                self.rewards.append(reward if isinstance(reward, BuiltIn) else LoadedFunction(reward))
        except (Exception, SystemExit) as error:
            self._reply(number, failure=_failure(error))
        else:
            self._reply(number)

    def _start(self, number: int, call: Call) -> None:
        reward = self.rewards[call.reward]
        logged: Logged = {}
        try:
            if isinstance(reward, BuiltIn):
                verdicts: list[Any] = [reward.verdict_on(response, self.bounds) for response in call.responses]
                if reward.traits.is_async:
                    self._await(number, call, _all_of(verdicts))
                else:
                    self._reply(number, verdicts)
            elif inspect.isawaitable(result := reward.start(call, logged)):
                reward.note_async()
                self._await(number, call, _verdicts_of(reward, call, result, logged))
            else:
                self._reply(number, reward.verdicts(call, result, logged))
        except (Exception, SystemExit) as error:
            self._reply(number, failure=self._failure_of(call, error))

    def _failure_of(self, call: Call, error: BaseException) -> Failure:
        reward = self.rewards[call.reward]
        return _failure(error, reward.advice(call, error) if isinstance(reward, LoadedFunction) else "")

    def _await(self, number: int, call: Call, grading: Awaitable[list[Verdict]]) -> None:
        self.in_flight.add(task := self.loop.create_task(self._finish(number, call, grading)))
        task.add_done_callback(self.in_flight.discard)

    async def _finish(self, number: int, call: Call, grading: Awaitable[list[Verdict]]) -> None:
        limit = asyncio.timeout(call.seconds)
        try:
            async with limit:
                self.limits[number] = call, limit
                verdicts = await grading
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            failure = timed_out(call.seconds) if limit.expired() else self._failure_of(call, error)
            self._reply(number, failure=failure)
        else:
            self._restart_limits_after(number, call.reward)
            self._reply(number, verdicts)
        finally:
            del self.limits[number]

    def _restart_limits_after(self, answered: int, reward: int) -> None:
        """Gives the later calls their whole time again: at a busy judge, they were only queueing behind this one."""
        for number, (call, limit) in self.limits.items():
            if number > answered and call.reward == reward and not limit.expired():
                limit.reschedule(self.loop.time() + call.seconds)

    def _reply(self, number: int, verdicts: list[Verdict] | None = None, failure: Failure | None = None) -> None:
        traits = [each.traits for each in self.rewards]
        sys.stdout.flush()
        self.connection.send((number, Reply(verdicts or [], failure, traits, self.imported.new_hashes())))


async def _all_of(verdicts: list[Awaitable[Verdict]]) -> list[Verdict]:
    return await asyncio.gather(*verdicts)


async def _verdicts_of(reward: LoadedFunction, call: Call, result: Awaitable[Any], logged: Logged) -> list[Verdict]:
    return reward.verdicts(call, await result, logged)


def _failure(error: BaseException, advice: str = "") -> Failure:
    return Failure.of(error, described(error) + advice)


if __name__ == "__main__":
    serve(lambda connection: Server(connection).answer_all())
