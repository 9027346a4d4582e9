"""A child process that answers messages, for code that may hang or crash: rewards, tools and the doctor's checks.

A worker has a process group of its own, and is killed with all that it has started: when it takes too long, when it is
closed, and when this process dies, even by SIGKILL.
"""

import asyncio
import contextlib
import gc
import itertools
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from multiprocessing.connection import Connection, Pipe
from typing import Any

import psutil

from grpo_cli.redaction import keep_secret, known_secrets
from grpo_cli.system.signals import STOP_SIGNALS, die_with_parent, leave_stops_to_parent
from grpo_cli.system.streams import forgiving

# Once its stdin closes, it kills the worker's group, and the groups of its forks, which share its session.
_REAPER = """trap "" HUP INT TERM USR1; session=$1; read -r _; kill -s KILL -- "-$session"
for file in /proc/[0-9]*/stat; do
  read -r line < "$file" && set -- ${line##*) } && [ "$4" = "$session" ] && kill -s KILL -- "-$3"
done"""
_SECRETS = "GRPO_WORKER_SECRET"  # those of the settings, so that the worker's messages leave them out too
_KILLING_SECONDS = 2  # a process that is stuck in a driver cannot be killed


class WorkerLost(Exception):
    """The worker is gone, and will not answer."""

    def __init__(self, cause: str, timed_out: bool = False, among_others: bool = False) -> None:
        super().__init__(cause)
        self.timed_out, self.among_others = timed_out, among_others  # whether other messages were in flight


class Worker:
    """The parent's side, for use on one event loop. Any number of messages may be in flight."""

    def __init__(self, connection: Connection, process: asyncio.subprocess.Process | None = None) -> None:
        """Without `process` it is another worker's fork, which says its id first."""
        self._connection, self._process, self._pid = connection, process, process and process.pid
        self._loop, self._numbers = asyncio.get_running_loop(), itertools.count()
        self._waiting: dict[int, tuple[asyncio.Future[Any], float]] = {}  # with each one's time limit
        self._last_progress, self._sender = time.monotonic(), ThreadPoolExecutor(1)
        self._sending: Future[None] | None = None
        self._forks: set[Worker] = set()
        self._descendants: list[psutil.Process] = []
        self._timer: asyncio.TimerHandle | None = None
        self._watch: asyncio.Task[None] | None = None
        self._lost: asyncio.Future[str] = self._loop.create_future()  # with the cause
        self._loop.add_reader(connection, self._receive)

    @classmethod
    async def start(cls, module: str, environment: Mapping[str, str] | None = None, output: int = 2) -> "Worker":
        """Runs a module that calls `serve`, in a new interpreter. A fork would inherit CUDA, and gigabytes."""
        ours, theirs = Pipe()
        spawn = partial(asyncio.create_subprocess_exec, start_new_session=True)
        with theirs:
            command = sys.executable, "-P", "-m", module, str(theirs.fileno())
            process = await spawn(
                *command,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env={**(os.environ if environment is None else environment), _SECRETS: known_secrets()},
            )
        silent: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        reaper = await spawn("/bin/sh", "-c", _REAPER, "grpo-reaper", str(process.pid), stdin=subprocess.PIPE, **silent)
        worker = cls(ours, process)
        worker._watch = asyncio.create_task(worker._outlive(process, reaper))
        return worker

    @property
    def is_alive(self) -> bool:
        return not self._lost.done()

    def fork(self) -> "Worker":
        """A copy of a worker that has gone on to `serve_forks`. It starts at once, and shares no state with another."""
        ours, theirs = Pipe()
        with theirs:
            try:
                with _socket_of(self._connection) as end:
                    socket.send_fds(end, [b"."], [theirs.fileno()])
            except OSError:
                raise WorkerLost("the process that hosts it is gone") from None
        self._forks.add(fork := Worker(ours))
        fork._lost.add_done_callback(lambda _: self._forks.discard(fork))
        return fork

    async def ask(self, message: Any, seconds: float) -> Any:
        """Sends a message and waits for its reply, or raises WorkerLost.

        The process is killed once it has answered nothing for longer than any message in flight may take. So calls
        that merely queue behind one another, as those of an async function that blocks do, are not cut short.
        """
        if not self.is_alive:
            raise WorkerLost(self._lost.result())
        number, reply = next(self._numbers), self._loop.create_future()
        if self._waiting:  # a busy worker may not be reading, and a full pipe must not stop this loop
            self._sending = self._sender.submit(self._send, number, message)
        else:
            self._send(number, message)
            self._last_progress = time.monotonic()
        self._waiting[number] = reply, seconds
        self._timer = self._timer or self._loop.call_later(min(seconds, 1), self._check_progress)
        return await asyncio.shield(reply)

    def _check_progress(self) -> None:
        self._timer = None
        if self._waiting:
            patience = max(limit for _, limit in self._waiting.values())
            if (left := self._last_progress + patience - time.monotonic()) > 0:
                self._timer = self._loop.call_later(min(left, 1), self._check_progress)
            else:
                self.kill(f"it took over {patience:g} s", timed_out=True)

    async def close(self, seconds: float) -> None:
        """Lets the worker and its forks end as a script does, running their exit handlers, and then kills them."""
        if self.is_alive:
            self._note_descendants()
            self._hang_up()
        await asyncio.gather(
            *(fork.close(seconds) for fork in self._forks), asyncio.wait([self._lost], timeout=seconds)
        )
        self.kill()
        if self._watch:
            await asyncio.wait([self._watch], timeout=_KILLING_SECONDS)

    def kill(self, cause: str = "it was stopped", timed_out: bool = False) -> None:
        if not self.is_alive:
            return
        self._lost.set_result(cause)
        if timed_out:
            self._note_descendants()
        if self._pid:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._pid, signal.SIGKILL)
        for descendant in self._descendants:
            with contextlib.suppress(psutil.Error):
                descendant.kill()
        self._loop.remove_reader(self._connection)
        if self._sending:  # the sender may still be at the connection
            self._hang_up()
            self._sender.submit(self._connection.close)
        else:
            self._connection.close()
        self._sender.shutdown(wait=False)
        lost, self._waiting = self._waiting, {}
        for reply, _ in lost.values():
            reply.set_exception(WorkerLost(cause, timed_out, among_others=len(lost) > 1))

    def _send(self, number: int, message: Any) -> None:
        with contextlib.suppress(ConnectionError):  # its death is noticed by itself
            self._connection.send((number, message))

    def _receive(self) -> None:
        try:
            number, reply = self._connection.recv()
        except (EOFError, OSError):
            self._loop.remove_reader(self._connection)
            if not self._process:
                self.kill("its process died")
            return
        self._last_progress = time.monotonic()
        if number is None:
            self._pid = reply
        elif number in self._waiting:
            self._waiting.pop(number)[0].set_result(reply)

    async def _outlive(self, process: asyncio.subprocess.Process, reaper: asyncio.subprocess.Process) -> None:
        """Watches the process and not its pipe, which a process that it has forked may keep open."""
        self.kill(f"its process died with code {await process.wait()}")
        await reaper.communicate(b"\n")

    def _note_descendants(self) -> None:
        """Some leave the process group, as torchrun's ranks do. Forks are closed by themselves."""
        with contextlib.suppress(psutil.Error):
            if self._process and not self._forks:
                self._descendants = psutil.Process(self._process.pid).children(recursive=True)

    def _hang_up(self) -> None:
        with contextlib.suppress(OSError), _socket_of(self._connection) as end:
            end.shutdown(socket.SHUT_WR)


def _socket_of(connection: Connection) -> socket.socket:
    """One that blocks, whatever default timeout users' code has set."""
    end = socket.socket(fileno=os.dup(connection.fileno()))
    end.setblocking(True)
    return end


def serve(answer_all: Callable[[Connection], None]) -> None:
    """The child's side. `answer_all` receives pairs of a number and a message, and sends each number with its reply."""
    die_with_parent(by=signal.SIGKILL)
    leave_stops_to_parent()
    keep_secret(os.environ.pop(_SECRETS, ""))
    sys.stdout, sys.stderr = forgiving(1), forgiving(2)  # neither is the parent's stdout
    os.set_inheritable(descriptor := int(sys.argv[1]), False)
    with contextlib.suppress(EOFError, ConnectionError):
        answer_all(Connection(descriptor))


def serve_forks(connection: Connection, answer_all: Callable[[Connection], None]) -> None:
    """Forks for each `Worker.fork`. A fork ends when `answer_all` does, with whatever it has left running."""
    sys.stdout.flush()
    gc.freeze()  # or a fork's first collection would copy every page
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that no fork is left a zombie
    end = _socket_of(connection)
    while descriptors := socket.recv_fds(end, 1, 1)[1]:
        with Connection(descriptors[0]) as own:
            os.set_inheritable(own.fileno(), False)
            if os.fork() == 0:
                os.setpgid(0, 0)
                try:
                    connection.close()
                    end.close()
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    for number in STOP_SIGNALS:  # a fork has the usual handlers again
                        signal.signal(number, lambda *_: None)
                    own.send((None, os.getpid()))
                    answer_all(own)
                finally:
                    os.killpg(0, signal.SIGKILL)
