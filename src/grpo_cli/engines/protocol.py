"""What every engine does: token ids in, token ids out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from grpo_cli.records import Completion


@dataclass(frozen=True)
class Request:
    prompt_ids: list[int]
    n: int
    seed: int  # sample i uses seed + i
    max_tokens: int


@dataclass(frozen=True)
class Decoding:
    temperature: float  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0


Results = Iterator[tuple[int, list[Completion]]]


class Sampler(Protocol):
    def publish(self, version: int) -> None:
        """From now on, sample from the policy's adapter as it is at this call."""

    def generate(self, requests: Sequence[Request], decoding: Decoding) -> Results:
        """Each request's position and its completions, as soon as they are all done. A stop token is included."""

    def rest(self) -> None:
        """The trainer is about to need the device."""

    def close(self, failed: bool = False) -> None:
        """Frees what the sampler holds. After a failure it must not wait for other ranks, which may never come."""
