"""The host of a task's tools and environment: `python -m grpo_cli.environments.host`.

It imports the user's code once, and then forks a process for each episode. So an episode starts at once, shares
no state with another, and can hang or crash alone.
"""

import contextlib
import faulthandler
import signal
import sys
from collections.abc import Iterator
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from grpo_cli.blame import Failure
from grpo_cli.environments.protocol import GRACE_SECONDS, Result
from grpo_cli.environments.user_code import Instances, UserCode
from grpo_cli.system.plugins import ImportedFiles, described
from grpo_cli.system.worker import serve, serve_forks


class _OutOfTime(KeyboardInterrupt):
    """As a KeyboardInterrupt, it passes through asyncio and through a tool's own `except Exception`."""


@contextlib.contextmanager
def _limited_to(seconds: float) -> Iterator[None]:
    """Interrupts the block at the limit. Code that ignores this is killed: by the trainer, or else by a watchdog."""

    def interrupt(*_: object) -> None:
        raise _OutOfTime

    signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    faulthandler.dump_traceback_later(seconds + 2 * GRACE_SECONDS, exit=True, file=2)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        faulthandler.cancel_dump_traceback_later()


def _answer(instances: Instances, request: str, arguments: tuple[Any, ...], seconds: float) -> Any:
    try:
        with _limited_to(seconds):
            return getattr(instances, request)(*arguments)
    except _OutOfTime:
        if request == "call":
            return Result.error(f"The tool took over {seconds:g} s.")
        return Failure(f"its {request} took over {seconds:g} s (rollout.tool_timeout)", timed_out=True)
    except (Exception, SystemExit) as error:
        return Failure.of(error, described(error))


def _serve_episode(loaded: UserCode, seconds: float, connection: Connection) -> None:
    """Answers requests until the trainer hangs up, as it also does by dying. Then it closes what is open."""
    instances = Instances(loaded)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            number, (request, arguments) = connection.recv()
            answer = _answer(instances, request, arguments, seconds)
            sys.stdout.flush()
            connection.send((number, answer))
    _answer(instances, "close", (), seconds)
    sys.stdout.flush()


def _host(connection: Connection) -> None:
    imported, (number, (tools, env, seconds)) = ImportedFiles(), connection.recv()
    try:
        loaded = UserCode(tools, env)
        connection.send((number, loaded.description(imported.new_hashes())))
    except (Exception, SystemExit) as error:
        connection.send((number, Failure(described(error))))
    else:
        serve_forks(connection, partial(_serve_episode, loaded, seconds))


if __name__ == "__main__":
    serve(_host)
