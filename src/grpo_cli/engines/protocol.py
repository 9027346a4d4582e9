"""What every engine does: token ids in, token ids out."""

import asyncio
import bisect
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Protocol

from grpo_cli.records import LOOP_RUNS, TokenIds, Turn
from grpo_cli.system.concurrency import EventLoop


@dataclass(frozen=True)
class Decoding:
    """The distribution to sample from."""

    temperature: float  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0


@dataclass(frozen=True)
class StopStrings:
    """Strings that end a response. One may span several tokens, and start or end inside one."""

    strings: tuple[str, ...]
    decode: Callable[[Sequence[int]], str]
    _may_complete: dict[int, bool] = field(default_factory=dict, compare=False, repr=False)  # by token

    def end_with(self, ids: Sequence[int]) -> bool:
        """Whether the latest token completes one.

        Decoding costs as much as the rest of a token's work on the host. So it is done only for a token that holds
        a string's last character or a part of a character, and only on the latest few: a token is at least a byte.
        """
        if (may_complete := self._may_complete.get(token := ids[-1])) is None:
            text = self.decode([token, token])  # twice, since some tokenizers drop the space that a text begins with
            may_complete = self._may_complete[token] = "\ufffd" in text or any(s[-1] in text for s in self.strings)
        return may_complete and self._are_in(ids[-max(len(string.encode()) for string in self.strings) - 1 :])

    def tokens_to_keep(self, ids: Sequence[int]) -> int | None:
        """The number of tokens up to the one that completes the first of them, or None if there is none."""
        if not self._are_in(ids[:-1]):  # as whenever an engine has looked for them itself
            return len(ids) if (ids and self.end_with(ids)) or self._are_in(ids) else None
        return bisect.bisect_left(range(len(ids)), True, key=lambda count: self._are_in(ids[:count]))

    def _are_in(self, ids: Sequence[int]) -> bool:
        text = self.decode(ids)
        return any(string in text for string in self.strings)


stop_strings = functools.lru_cache(StopStrings)  # one for all groups, so that it looks at each token once


@dataclass(frozen=True)
class Repetition:
    """A loop: one run of 8 to 64 tokens, `count` times in a row. A shorter run loops too, as a multiple of itself."""

    count: int
    run_lengths: ClassVar[range] = LOOP_RUNS

    def ends(self, ids: Sequence[int]) -> bool:
        """Whether the latest tokens are a loop. Only the runs that lead back to the latest token are compared."""
        shortest, place = self.run_lengths.start, -1
        a_run_back = ids[-1 - shortest : -1 - self.run_lengths.stop : -1]
        for _ in range(a_run_back.count(ids[-1]) if a_run_back else 0):
            run = shortest + (place := a_run_back.index(ids[-1], place + 1))
            if run * self.count <= len(ids) and ids[-run * self.count : -run] == ids[-run * (self.count - 1) :]:
                return True
        return False

    def first_end(self, ids: Sequence[int], after: int) -> int | None:
        """The number of tokens up to the end of the first loop that spans the place `after`, or None if none does."""
        reach = min(after + self.run_lengths[-1] * self.count, len(ids))
        return next((end for end in range(after + 1, reach + 1) if self.ends(ids[:end])), None)


@dataclass(frozen=True)
class Request:
    """Asks for n continuations of one prompt, or of a prompt and what an episode has added to it so far."""

    prompt_ids: TokenIds
    n: int
    seed: int  # sample i uses seed + i
    max_tokens: int
    decoding: Decoding
    pausable: bool = False  # a server must then send every token as it comes, which costs time
    stop: StopStrings | None = None
    context: Sequence[int] = ()  # apart from the prompt, which the other episodes of its group share
    repetition: Repetition | None = None  # a loop ends a sample, with the finish `length`
    is_one_episode: bool = False  # whether it is one episode's, in a task whose episodes advance apart

    @property
    def is_part_of_a_group(self) -> bool:
        """Whether other requests may hold the rest of its group's rows."""
        return self.pausable or self.is_one_episode


@dataclass(frozen=True)
class Usage:
    """The decoding passes that an engine has run. A pass adds one token to each of its rows."""

    passes: int = 0
    rows: int = 0  # summed over the passes
    most_rows: int = 0  # in one pass

    def with_pass(self, rows: int) -> "Usage":
        return Usage(self.passes + 1, self.rows + rows, max(self.most_rows, rows))

    def with_passes(self, gains: list[int]) -> "Usage":
        """After passes in a row, from how many tokens each of their rows has gained."""
        rows = len(gains) - gains.count(0)
        return Usage(self.passes + max(gains), self.rows + sum(gains), max(self.most_rows, rows))


class Engine(Protocol):
    loop: EventLoop  # on which `generate` runs
    is_repeatable: bool  # whether the same requests at the same passes give the same results, to the last bit
    has_own_devices: bool  # whether it can sample while the trainer updates

    def update_weights(self, version: int) -> None:
        """Samples from now on with the policy's adapter as it is at this call. Nothing may be in flight."""

    async def generate(self, request: Request) -> list[Turn]:
        """A turn for each sample, once all have ended. A stop token is included. Requests may come at any time."""

    async def idle(self) -> None:
        """Returns once it has no request, and no task on its loop is about to make one."""

    def room(self) -> int:
        """How many more rows it could decode at once."""

    def pause(self) -> None:
        """Ends every pausable request now. Its unfinished samples return what they have, with the finish `paused`."""

    def take_usage(self) -> Usage | None:
        """The passes since the last call, or None if the engine cannot see them."""

    def rest(self) -> None:
        """Frees what it can, since the trainer is about to need the device."""

    def close(self, failed: bool = False) -> None:
        """Frees all that it holds. After a failure it must not wait for other ranks, which may never come."""


def generate_all(engine: Engine, requests: Iterable[Request]) -> list[list[Turn]]:
    """Runs the requests together, and waits for them. It is for checks, which need no scheduler."""

    async def together() -> list[list[Turn]]:
        return await asyncio.gather(*map(engine.generate, requests))

    return engine.loop.run(together())
