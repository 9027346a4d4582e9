"""Decides whose fault a failure of a reward, a tool or an environment is. Nothing else does.

What a response causes must cost it, or training would learn to cause it. What a machine or a service causes must cost
it nothing. An error seldom says which it is, so we experiment: a failure is the response's if it repeats on that
response, while one that has worked before still works.
"""

import asyncio
import errno
import re
import traceback
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeVar

T = TypeVar("T")
_PAUSES = 0.1, 0.4, 1.5  # seconds before each further try, in an outage
# Failures in a row that convict a response: where each takes the whole time limit; as a rule; and where a
# service has been seen to fail by chance.
_COSTLY_TRIES, _TRIES, _TRIES_IF_FLAKY = 2, 4, 16
_OUTAGE_STATUSES = {401, 402, 407, 408, 429, 502, 503, 504, 529}
_OUTAGE_NUMBERS = {errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE, errno.EIO, errno.ESTALE}
_OUTAGE_NUMBERS |= {errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH}
# By their names, since each client library has its own classes.
_OUTAGE_CLASSES = re.compile(
    r"\w*(?:Connect(?:ion|or)?(?:Error|Timeout|Closed\w*)|RateLimit\w*|ServiceUnavailable\w*)"
    r"|NetworkError|ServerDisconnectedError|ReadTimeout|APITimeoutError|gaierror"
)


class Failure(Exception):
    """A reward, a tool or an environment has raised an error, crashed or hung."""

    def __init__(self, cause: str, timed_out: bool = False, is_outage: bool = False, status: int = 0) -> None:
        super().__init__(cause)
        self.timed_out = timed_out
        self.status = status  # of HTTP, if a service has answered with the error
        self.is_outage = is_outage  # whether the error itself shows that a machine or a service is at fault
        self.is_the_responses = False

    @classmethod
    def of(cls, error: BaseException, cause: str) -> "Failure":
        return cls(cause, is_outage=is_outage(error), status=status_of(error))


def _with_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        for each in error.exceptions if isinstance(error, BaseExceptionGroup) else ():
            yield from _with_causes(each)
        error = error.__cause__ or error.__context__


def status_of(error: BaseException) -> int:
    """The HTTP status behind an error, or 0."""
    holders = (holder for each in _with_causes(error) for holder in (each, getattr(each, "response", None)))
    statuses = (getattr(holder, name, None) for holder in holders for name in ("status_code", "status"))
    return next((each for each in statuses if isinstance(each, int) and each >= 400), 0)


def is_outage(error: BaseException) -> bool:
    """Whether an error, or one that led to it, is of a kind that says nothing about a response."""
    return is_outage_status(status_of(error)) or any(
        (isinstance(each, OSError) and each.errno in _OUTAGE_NUMBERS)
        or any(_OUTAGE_CLASSES.fullmatch(kind.__name__) for kind in type(each).__mro__)
        or (isinstance(each, TimeoutError) and _waited_for_a_socket(each))  # others are a grader's own limit
        for each in _with_causes(error)
    )


def is_outage_status(status: int) -> bool:
    """Of HTTP. A 400, a 404 or a 500 may come from what was sent, and so is left to the experiment."""
    return status in _OUTAGE_STATUSES


def _waited_for_a_socket(error: BaseException) -> bool:
    return any(frame.filename.endswith(("socket.py", "ssl.py")) for frame in traceback.extract_tb(error.__traceback__))


class Inquiry:
    """Looks into the failures of one reward, or of one environment."""

    def __init__(self) -> None:
        self._is_flaky = False

    async def retried(
        self,
        failure: Failure,
        attempt: Callable[[], Awaitable[T]],
        others_succeed: Callable[[], Awaitable[bool]],
        has_repeated: bool = False,
    ) -> T:
        """The result of an attempt that has just failed, or else its last Failure, which says whose it is.

        `has_repeated` is for an attempt that makes several tries by itself, as a judge's does.
        """
        pauses, failures, do_others_succeed = iter(_PAUSES), 1, False
        while True:
            is_costly = failure.timed_out or has_repeated
            needed = _COSTLY_TRIES if is_costly else _TRIES_IF_FLAKY if self._is_flaky else _TRIES
            if not failure.is_outage and do_others_succeed and failures >= needed:
                failure.is_the_responses = True
                raise failure
            # Before the last try and not after it, since an outage may end at any moment.
            is_due = not failure.is_outage and failures >= needed - 1
            do_others_succeed = is_due and await others_succeed()
            if failure.is_outage or (is_due and not do_others_succeed):
                if (pause := next(pauses, None)) is None or (is_costly and failures >= needed):
                    raise failure
                failures = failures if is_costly else min(failures, needed - 2)
                await asyncio.sleep(pause)
            try:
                result = await attempt()
            except Failure as again:
                failure, failures = again, failures + 1
            else:
                self._is_flaky = True
                return result
