"""What every engine does: token ids in, token ids out."""

import asyncio
import bisect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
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

    def end_with(self, ids: Sequence[int]) -> bool:
        """Whether the latest tokens hold one. A token is at least a byte, so only a few need decoding."""
        return self._are_in(ids[-max(len(string.encode()) for string in self.strings) - 1 :])

    def tokens_to_keep(self, ids: Sequence[int]) -> int | None:
        """The number of tokens up to the one that completes the first of them, or None if there is none."""
        if not self._are_in(ids):
            return None
        return bisect.bisect_left(range(len(ids)), True, key=lambda count: self._are_in(ids[:count]))

    def _are_in(self, ids: Sequence[int]) -> bool:
        text = self.decode(ids)
        return any(string in text for string in self.strings)


@dataclass(frozen=True)
class Repetition:
    """A loop: one run of 8 to 64 tokens, `count` times in a row. A shorter run loops too, as a multiple of itself."""

    count: int
    run_lengths: ClassVar[range] = LOOP_RUNS

    def ends(self, ids: Sequence[int]) -> bool:
        """Whether the latest tokens are a loop."""
        return any(
            ids[-1] == ids[-1 - run] and ids[-run * self.count : -run] == ids[-run * (self.count - 1) :]
            for run in self.run_lengths
            if run * self.count <= len(ids)
        )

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
    pausable: bool = False  # vLLM must then report every token as it comes, which costs time
    stop: StopStrings | None = None
    context: TokenIds = ()  # apart from the prompt, which the other episodes of its group share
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


class Engine(Protocol):
    loop: EventLoop  # on which `generate` runs
    is_repeatable: bool  # whether the same requests at the same passes give the same results, to the last bit
    has_own_devices: bool  # whether it can sample while the trainer updates

    def load(self, version: int) -> None:
        """Samples from now on with the policy's adapter as it is at this call. Nothing may be in flight."""

    async def generate(self, request: Request) -> list[Turn]:
        """A turn for each sample, once all have ended. A stop token is included. Requests may come at any time."""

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
