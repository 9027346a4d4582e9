"""The trainer's handles on the host of a task's tools, and on the process of one episode."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
from typing import Any

import psutil

from grpo_cli.environments.terms import GRACE_SECONDS, Description, EnvFailure
from grpo_cli.errors import UsageError
from grpo_cli.system.concurrency import in_daemon_thread
from grpo_cli.system.framing import frame, receive, receive_from

_CLOSING_SECONDS = 5


class EpisodeProcess:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, seconds: float) -> None:
        self._reader, self._writer, self._seconds = reader, writer, seconds
        self.pid: int | None = None
        self.is_lost = False

    async def ask(self, request: str, *arguments: Any) -> Any:
        """Calls a method of the episode's `Instances`."""
        self._writer.write(frame((request, arguments)))
        try:
            async with asyncio.timeout(self._seconds + GRACE_SECONDS):
                self.pid = self.pid or await receive_from(self._reader)
                answer = await receive_from(self._reader)
        except TimeoutError:
            self.kill()
            raise EnvFailure(f"it hung for over {self._seconds:g} s (rollout.tool_timeout), and was killed") from None
        except (EOFError, ConnectionError):
            self.kill()
            raise EnvFailure("its process died") from None
        if isinstance(answer, EnvFailure):
            raise answer
        return answer

    def hang_up(self) -> None:
        """Tells the process to close its objects, and to end."""
        self._writer.close()

    def kill(self) -> None:
        self.is_lost = True
        if self.pid:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)


class Host:
    def __init__(self, tools: list[str], env: str | None, seconds: float) -> None:
        """Starts a new interpreter: a fork of the trainer would inherit CUDA, and gigabytes."""
        self._seconds, self._open = seconds, set[EpisodeProcess]()
        self._control, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "grpo_cli.environments.worker", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,
                start_new_session=True,
            )
        self._control.sendall(frame((tools, env, seconds)))

    async def description(self) -> Description:
        """Waits until the user's code is loaded."""
        try:
            answer = await asyncio.wrap_future(in_daemon_thread(lambda: receive(self._control)))
        except (EOFError, ConnectionError):
            answer = EnvFailure(f"its process died with code {self._process.wait()}")
        if isinstance(answer, EnvFailure):
            raise UsageError(f"The tools or the environment could not be loaded: {answer}")
        return answer

    async def new_episode(self) -> EpisodeProcess:
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                socket.send_fds(self._control, [b"1"], [theirs.fileno()])
            except OSError as error:
                ours.close()
                raise EnvFailure(f"the process that hosts it is gone ({error})") from None
        self._open.add(process := EpisodeProcess(*await asyncio.open_connection(sock=ours), self._seconds))
        return process

    def release(self, process: EpisodeProcess) -> None:
        process.hang_up()
        self._open.discard(process)

    async def close(self) -> None:
        """Gives the episodes that are still open a moment to close their objects, and ends every process."""
        self._control.close()
        left = list(self._open)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_CLOSING_SECONDS):
                for process in left:
                    process.hang_up()
                while any(map(_is_running, left)) or self._process.poll() is None:
                    await asyncio.sleep(0.01)
        for process in filter(_is_running, left):
            process.kill()
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


def _is_running(process: EpisodeProcess) -> bool:
    with contextlib.suppress(psutil.Error):
        return bool(process.pid) and psutil.Process(process.pid).status() != psutil.STATUS_ZOMBIE
    return False
