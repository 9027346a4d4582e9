"""A process that runs rewards, and the handle that kills it when one hangs."""

import contextlib
import os
import signal
import subprocess
import sys
from multiprocessing.connection import Connection, Pipe
from typing import Any

from grpo_cli.errors import UsageError
from grpo_cli.rewards.builtin import Rules, Verdict
from grpo_cli.rewards.calling import Call, LoadedReward
from grpo_cli.system.plugins import user_traceback
from grpo_cli.system.signals import STOP_SIGNALS, die_with_parent

LOAD_SECONDS = 600  # a reward's file may load a model


class Worker:
    """Started by the thread that uses it, which must outlive it."""

    def __init__(self) -> None:
        self.connection, theirs = Pipe()
        # A new interpreter: a fork would inherit CUDA, and multiprocessing would run the user's script again.
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=2,
            start_new_session=True,
        )
        theirs.close()

    def load(self, names: list[str], rules: Rules) -> tuple[bool, list[bool]]:
        """Whether any of the rewards needs an answer, and which of them take one response at a time."""
        reply = self._ask((names, rules), LOAD_SECONDS)
        if isinstance(reply, Verdict):
            raise UsageError(f"reward.fn could not be loaded: {reply.error}")
        return reply

    def grade(self, reward: int, call: Call, timeout: float) -> list[Verdict] | Verdict:
        """A verdict for each response, or one failure for the whole call."""
        return self._ask((reward, call), timeout)

    def _ask(self, message: Any, timeout: float) -> Any:
        try:
            self.connection.send(message)
            if self.connection.poll(timeout):
                return self.connection.recv()
        except (EOFError, OSError):
            self.kill()
            return Verdict(failure="failed", error=f"its process died with code {self.process.returncode}")
        self.kill()
        return Verdict(failure="timed_out", error=f"it took over {timeout:g} s (reward.timeout)")

    @property
    def alive(self) -> bool:
        return self.process.returncode is None

    def kill(self) -> None:
        """With any processes that the reward started."""
        if self.alive:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()


def _failure(error: BaseException) -> Verdict:
    return Verdict(failure="failed", error=str(error) if isinstance(error, UsageError) else user_traceback(error))


def _serve(connection: Connection) -> None:
    names, rules = connection.recv()
    try:
        rewards = [LoadedReward(name, rules) for name in names]
    except Exception as error:
        connection.send(_failure(error))
        return
    connection.send((any(reward.needs_answer for reward in rewards), [reward.is_verl for reward in rewards]))
    while True:
        index, call = connection.recv()
        try:
            reply: list[Verdict] | Verdict = rewards[index](call)
        except (Exception, SystemExit) as error:
            reply = _failure(error)
        sys.stdout.flush()
        connection.send(reply)


if __name__ == "__main__":
    die_with_parent(by=signal.SIGKILL)
    for number in STOP_SIGNALS:  # a scheduler signals every process; the trainer decides when this one ends
        signal.signal(number, lambda *_: None)
    with contextlib.suppress(EOFError, OSError):
        _serve(Connection(int(sys.argv[1])))
