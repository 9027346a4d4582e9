"""When results from outside the engine take effect: scores, environments' answers and the other ranks' news.

With vLLM, each does as soon as it comes. The transformers engine repeats a run bit for bit, and its rounding depends on
which rows share a pass. So with it nothing may depend on how long anything takes: results are taken at points that
follow from the passes alone, and the engine stands still while they are waited for. Only this file knows which.
"""

import asyncio
import concurrent.futures
import contextlib
from collections.abc import Collection, Coroutine
from typing import TYPE_CHECKING, Any, TypeVar

from grpo_cli.engines.protocol import Engine
from grpo_cli.records import Group
from grpo_cli.system import signals
from grpo_cli.system.concurrency import Background, in_daemon_thread
from grpo_cli.system.ranks import Ranks

if TYPE_CHECKING:
    from grpo_cli.rollout.scheduler import InFlight

T = TypeVar("T")
PATIENCE_SECONDS = 2.0  # without any answer, after which a wave goes on
_NAP_SECONDS = 0.02
_NEWS_SECONDS = 0.1  # how often a rank with no news for a batch rule asks for the others'
# How long a rank samples before it reports to a standing pool: alone, and where every report is a collective call.
# The embedded engine's passes on a GPU come several at a time, and count as one here.
_PASSES_ALONE, _PASSES_AMONG_RANKS = 1, 8
_SECONDS_ALONE, _SECONDS_AMONG_RANKS = 0.02, 0.05


def timing_for(engine: Engine, background: Background, ranks: Ranks) -> "FreeRunning":
    return (Lockstep if engine.is_repeatable else FreeRunning)(engine, background, ranks)


class FreeRunning:
    """The engine goes on, whatever is waited for."""

    def __init__(self, engine: Engine, background: Background, ranks: Ranks) -> None:
        self.engine, self.background, self.ranks, self.is_alone = engine, background, ranks, ranks.size == 1

    async def ask(self, work: Coroutine[Any, Any, T]) -> T:
        """An environment's answer."""
        return await asyncio.wrap_future(self.background.submit(work))

    async def gather(self, value: T) -> list[T]:
        """Every rank's value."""
        return (
            [value] if self.is_alone else await asyncio.wrap_future(in_daemon_thread(lambda: self.ranks.gather(value)))
        )

    async def scores_for_a_rule(self, own: "InFlight") -> dict[int, Group]:
        """Lets the work go on until a batch rule should be asked again, and gives the groups scored since."""
        return await own.when_any_is_scored(None if self.is_alone else _NEWS_SECONDS)

    async def scores_for_a_pool(self, own: "InFlight") -> dict[int, Group]:
        """The same for a standing pool. By then the engine counts the rows of the groups that were just started."""
        seconds = _SECONDS_ALONE if self.is_alone else _SECONDS_AMONG_RANKS
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.engine.loop.idle(), seconds)
        if not (own.being_sampled or own.being_scored):
            await asyncio.sleep(seconds)
        return await own.when_any_is_scored(seconds)

    def needed_scores(self, own: "InFlight") -> dict[int, Group]:
        """The scores that a pool needs now. Here they come by themselves."""
        return {}


class Lockstep(FreeRunning):
    """Every wait blocks the event loop, and with it the engine."""

    def __init__(self, engine: Engine, background: Background, ranks: Ranks) -> None:
        super().__init__(engine, background, ranks)
        self._asked: dict[concurrent.futures.Future[Any], asyncio.Event] = {}  # each answer, and its leave to go back
        self._waves: asyncio.Task[None] | None = None

    async def ask(self, work: Coroutine[Any, Any, T]) -> T:
        """Answers come back in waves: once the engine has run dry, and all have come."""
        answer = self.background.submit(work)
        self._asked[answer] = asyncio.Event()
        if self._waves is None or self._waves.done():
            self._waves = asyncio.create_task(self._hand_back())
        await self._asked[answer].wait()
        return answer.result()

    async def _hand_back(self) -> None:
        """A slow answer is left for a later wave, so that it holds up no other. Only then may a run round otherwise."""
        late: set[concurrent.futures.Future[Any]] = set()
        while self._asked:
            await self.engine.idle()
            if not (wave := self._asked.keys() - late):
                _any_came(late, _NAP_SECONDS)
            while wave and _any_came(wave, PATIENCE_SECONDS):
                wave = {answer for answer in wave if not answer.done()}
            for answer in [answer for answer in self._asked if answer.done()]:
                self._asked.pop(answer).set()
            late = set(self._asked)

    async def gather(self, value: T) -> list[T]:
        return self.ranks.gather(value)

    async def scores_for_a_rule(self, own: "InFlight") -> dict[int, Group]:
        """Each time that half of the groups have ended. Rewards that wait for a server are awaited once a round."""
        mostly_waits = any(task.scorer.mostly_waits for task in own.tasks.values() if task.weight)
        return await own.when_share_is_left(0 if mostly_waits else 0.5)

    async def scores_for_a_pool(self, own: "InFlight") -> dict[int, Group]:
        """None, after so many passes: this wait and the engine's own take turns."""
        for _ in range(_PASSES_ALONE if self.is_alone else _PASSES_AMONG_RANKS):
            await self.engine.loop.idle()
        own.note_ended()
        return {}

    def needed_scores(self, own: "InFlight") -> dict[int, Group]:
        return own.wait_for_scores()


def _any_came(answers: Collection[concurrent.futures.Future[Any]], seconds: float) -> bool:
    """Waits for all of them, for these seconds at most. Waking for each would take quadratic time."""
    signals.raise_if_signalled()
    return bool(concurrent.futures.wait(answers, seconds).done)
