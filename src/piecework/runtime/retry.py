"""Exponential backoff, and the one loop that retries with it."""

import asyncio
import itertools
import math
import random
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from piecework.protocol.errors import PieceworkError

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Backoff:
    """Delays in seconds that start at `first` and grow by `factor`, up to `longest`."""

    first: float = 0.1
    longest: float = 5.0
    factor: int = 2

    def delay(self, failures: int) -> float:
        """Return the exact delay after this many consecutive failures. Integers stay integers."""
        growth: int = self.factor ** min(max(failures - 1, 0), 32)
        return min(self.first * growth, self.longest)

    def jittered(self, failures: int) -> float:
        """Return the delay give or take 25%, so that callers who failed together retry apart."""
        return self.delay(failures) * random.uniform(0.75, 1.25)

    def delays(self) -> Iterator[float]:
        """Return the endless series of jittered delays."""
        return map(self.jittered, itertools.count(1))


DEFAULT_BACKOFF = Backoff()


class RetryDeadline:
    """Sleeps between attempts for `seconds` in all, counted from the first sleep."""

    def __init__(self, seconds: float, backoff: Backoff = DEFAULT_BACKOFF) -> None:
        self._seconds = seconds
        self._ends_at: float | None = None
        self._delays = backoff.delays()

    async def sleep(self, at_least: float = 0) -> bool:
        """Sleep until the next attempt, or return False at once if the time is up."""
        if self._ends_at is None:
            self._ends_at = time.monotonic() + self._seconds
        left = self._ends_at - time.monotonic()
        if left > 0:
            await asyncio.sleep(min(left, max(at_least, next(self._delays))))
        return left > 0


async def retry(
    attempt: Callable[[], Awaitable[T]],
    *,
    when: Callable[[PieceworkError], bool] = lambda error: True,
    backoff: Backoff = DEFAULT_BACKOFF,
    attempts: float = math.inf,
    timeout: float = math.inf,
    at_least: Callable[[PieceworkError, int], float] = lambda error, failures: 0,
    on_retry: Callable[[PieceworkError, int], object] = lambda error, failures: None,
) -> T:
    """Call an idempotent `attempt` until it succeeds, and return its result.

    A `PieceworkError` is raised if `when` rejects it, at the last of `attempts`, or once `timeout`
    seconds have passed since the first failure. Otherwise it goes, with the count of failures, to
    `on_retry`, and to `at_least`, which can lengthen the delay, as for a Retry-After header.
    """
    deadline, failures = None, 0
    while True:
        try:
            return await attempt()
        except PieceworkError as error:
            failures += 1
            if failures >= attempts or not when(error):
                raise
            on_retry(error, failures)
            deadline = deadline or RetryDeadline(timeout, backoff)
            if not await deadline.sleep(at_least(error, failures)):
                raise
