"""Threads and event loops that never keep a process from ending."""

import asyncio
import contextlib
import selectors
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future, wait
from typing import Any, Self, TypeVar

T = TypeVar("T")
_CLOSING_SECONDS = 1
_EXIT_SECONDS, _EXIT_SECONDS_AFTER_ERROR = 30, 1  # for the exit handlers of users' code


def in_daemon_thread(function: Callable[[], T]) -> Future[T]:
    """Calls a function in a thread of its own. Unlike an executor's, nothing waits for that thread at exit."""
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()

    def call() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return outcome


class _IdleSelector(selectors.DefaultSelector):
    """A loop asks its selector to wait only when it has nothing to run. That is when one waiter is woken."""

    def __init__(self) -> None:
        super().__init__()
        self.waiters: deque[asyncio.Future[None]] = deque()

    def select(self, timeout: float | None = None) -> Any:
        while timeout != 0 and self.waiters:
            if not (waiter := self.waiters.popleft()).cancelled():
                waiter.set_result(None)
                timeout = 0
        return super().select(timeout)


class EventLoop:
    """An asyncio loop that lasts from call to call, as open connections need, and that any thread may run."""

    def __init__(self) -> None:
        self._selector = _IdleSelector()
        self._loop = asyncio.SelectorEventLoop(self._selector)
        self._running = threading.Lock()

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Runs the loop in the calling thread until the work is done."""
        with self._running:
            return self._loop.run_until_complete(work)

    async def idle(self) -> None:
        """Returns once every other task on this loop is blocked. Several waiters take turns, in their order."""
        self._selector.waiters.append(waiter := self._loop.create_future())
        await waiter

    def close(self) -> None:
        """Cancels what is left. Its errors follow from the one that is ending the run, so they are not shown."""
        self._loop.set_exception_handler(lambda loop, context: None)
        self._loop.call_soon_threadsafe(self._cancel_all)
        if self._running.acquire(timeout=_CLOSING_SECONDS):
            self._cancel_all()  # at once, or a task that is ready would first run on, and raise a stop again
            self._loop.stop()
            self._loop.run_forever()  # once round, so that the cancelling is done before the wait for it starts
            if tasks := asyncio.all_tasks(self._loop):
                with contextlib.suppress(RuntimeError):  # a signal may have left the loop a request to stop
                    self._loop.run_until_complete(asyncio.wait(tasks, timeout=_CLOSING_SECONDS))
            self._loop.close()

    def _cancel_all(self) -> None:
        for task in asyncio.all_tasks(self._loop):
            task.cancel()


class Background:
    """An event loop in a thread of its own, on which rewards and environments go on while the engine samples.

    When its block ends, all that was opened on it is closed.
    """

    def __enter__(self) -> Self:
        from anyio.from_thread import start_blocking_portal

        self._closers: list[Callable[[float], Awaitable[None]]] = []
        self._thread = start_blocking_portal()
        self._loop = self._thread.__enter__().call(asyncio.get_running_loop)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self.run(self._close(_EXIT_SECONDS_AFTER_ERROR if error else _EXIT_SECONDS))
        finally:  # told of an error, the portal cancels what is left. A task that ignores that is not waited for
            wait([in_daemon_thread(lambda: self._thread.__exit__(Exception, Exception(), None))], _CLOSING_SECONDS)

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        """Starts the work, from any other thread."""
        return asyncio.run_coroutine_threadsafe(work, self._loop)  # far quicker than the portal's own way

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        return self.submit(work).result()

    def close_at_exit(self, close: Callable[[float], Awaitable[None]]) -> None:
        """`close` gets the seconds that it may take."""
        self._closers.append(close)

    async def _close(self, seconds: float) -> None:
        asyncio.get_running_loop().set_exception_handler(lambda loop, context: None)
        await asyncio.gather(*(close(seconds) for close in self._closers))
