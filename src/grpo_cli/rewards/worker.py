"""The process that runs rewards: `python -m grpo_cli.rewards.worker SOCKET`.

It loads the rewards once, and then answers calls until the trainer closes the socket. Users' code runs in its main
thread, as it would in a plain script: a sync function with no event loop around it, and async ones on one loop.
"""

import asyncio
import contextlib
import inspect
import os
import signal
import socket
import sys
from collections.abc import Awaitable
from typing import Any

from grpo_cli.errors import UsageError
from grpo_cli.rewards.builtin import BuiltIn
from grpo_cli.rewards.calls import Call, Reply, Traits, UsersReward, Verdict, timed_out
from grpo_cli.rewards.conventions import LoadedFunction, Logged
from grpo_cli.system.framing import frame, receive
from grpo_cli.system.plugins import ImportedFiles, user_traceback
from grpo_cli.system.signals import die_with_parent, leave_stops_to_parent
from grpo_cli.system.streams import forgiving


class Server:
    def __init__(self, connection: socket.socket) -> None:
        self.connection, self.rewards = connection, list[BuiltIn | LoadedFunction]()
        self.imported = ImportedFiles()
        self.loop = asyncio.new_event_loop()  # one for life: an async client is bound to the loop that first used it
        self.in_flight: set[asyncio.Task[None]] = set()
        self.limits: dict[int, tuple[Call, asyncio.Timeout]] = {}  # of the async calls, by their numbers

    def serve(self) -> None:
        self.loop.add_reader(self.connection, self.loop.stop)
        self._load(*receive(self.connection))
        try:
            while True:
                self.loop.run_forever()  # async calls advance until the next message comes
                self._start(*receive(self.connection))
        finally:
            self.loop.set_exception_handler(lambda loop, context: None)  # nobody waits for the calls that are left

    def _load(self, number: int, rewards: list[BuiltIn | UsersReward]) -> None:
        try:
            for reward in rewards:
                if isinstance(reward, BuiltIn):
                    reward.load()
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
                self._reply(number, [reward.verdict_on(response) for response in call.responses])
            elif inspect.isawaitable(result := reward.start(call, logged)):
                reward.note_async()
                self.in_flight.add(task := self.loop.create_task(self._finish(number, call, reward, result, logged)))
                task.add_done_callback(self.in_flight.discard)
            else:
                self._reply(number, reward.verdicts(call, result, logged))
        except (Exception, SystemExit) as error:
            advice = reward.advice(call, error) if isinstance(reward, LoadedFunction) else ""
            self._reply(number, failure=_failure(error, advice))

    async def _finish(
        self, number: int, call: Call, reward: LoadedFunction, result: Awaitable[Any], logged: Logged
    ) -> None:
        limit = asyncio.timeout(call.seconds)
        try:
            async with limit:
                self.limits[number] = call, limit
                verdicts = reward.verdicts(call, await result, logged)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            failure = timed_out(call.seconds) if limit.expired() else _failure(error, reward.advice(call, error))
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

    def _reply(self, number: int, verdicts: list[Verdict] | None = None, failure: Verdict | None = None) -> None:
        traits = [Traits(each.needs_answer) if isinstance(each, BuiltIn) else each.traits for each in self.rewards]
        sys.stdout.flush()
        self.connection.sendall(frame((number, Reply(verdicts or [], failure, traits, self.imported.new_hashes()))))


def _failure(error: BaseException, advice: str = "") -> Verdict:
    text = str(error) if isinstance(error, UsageError) else user_traceback(error)
    return Verdict(failure="failed", error=text + advice)


if __name__ == "__main__":
    die_with_parent(by=signal.SIGKILL)
    leave_stops_to_parent()
    sys.stdout, sys.stderr = forgiving(1), forgiving(2)  # both are the trainer's stderr
    os.set_inheritable(descriptor := int(sys.argv[1]), False)
    with contextlib.suppress(EOFError, ConnectionError):
        Server(socket.socket(fileno=descriptor)).serve()
