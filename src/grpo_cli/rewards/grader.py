"""Runs the scoring of all tasks in a thread of its own, so that it goes on while the engine samples."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from concurrent.futures import Future
from typing import Any, Self, TypeVar

from grpo_cli.records import TaskName
from grpo_cli.rewards.scorer import Scorer_
from grpo_cli.system.concurrency import EventLoop

T = TypeVar("T")
_EXIT_SECONDS, _EXIT_SECONDS_AFTER_ERROR = 30, 1  # for the rewards' own exit handlers


class Grader:
    """A context manager. When its block ends, no worker is left, nor any process that a reward started."""

    def __init__(self, scorers: Mapping[TaskName, Scorer_]) -> None:
        self.scorers = scorers
        self._loop, self._to_close = EventLoop(), list[Callable[[], Awaitable[None]]]()
        self._pools = list(
            dict.fromkeys(pool for each in scorers.values() for pool in (each.pool, *each.apart.values()))
        )

    def __enter__(self) -> Self:
        threading.Thread(target=self._loop.run_until_closed, daemon=True).start()
        try:
            for opening in [self.submit(pool.open()) for pool in self._pools]:
                opening.result()
        except BaseException as error:
            self.__exit__(None, error, None)
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self.submit(self._close(_EXIT_SECONDS_AFTER_ERROR if error else _EXIT_SECONDS)).result()
        finally:
            self._loop.close()

    def submit(self, scoring: Coroutine[Any, Any, T]) -> Future[T]:
        """Starts a scorer's work, from any thread."""
        return self._loop.submit(scoring)

    def close_at_exit(self, close: Callable[[], Awaitable[None]]) -> None:
        """For tools and environments, which run on this loop too."""
        self._to_close.append(close)

    async def _close(self, seconds: float) -> None:
        await asyncio.gather(*(pool.close(seconds) for pool in self._pools), *(close() for close in self._to_close))
