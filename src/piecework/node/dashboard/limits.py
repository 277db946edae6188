"""Limits on the CPU time and the RPC calls that the dashboard's visitors can use."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from piecework.chain.errors import RateLimited
from piecework.chain.rpc.client import Rpc
from piecework.protocol.errors import PieceworkError
from piecework.runtime.limits import ConcurrencyLimit, TokenBucket
from piecework.runtime.tasks import cancel_all

T = TypeVar("T")
Turn = Callable[[], AbstractAsyncContextManager[None]]

RPC_PER_SECOND, RPC_BURST = 5, 200
CHAIN_WAIT_SECS = 3
RPC_TIMEOUT_SECS = 5
READ_TIMEOUT_SECS = 15
_MOST_AT_ONCE = 128
_WORK_MS_PER_SECOND, _WORK_BURST_MS = 500, 2_000
# A longer turn was a stall of the process or its database, and a rest would prolong the outage.
_LONGEST_WORK_MS = 4_000


class DashboardBusy(PieceworkError):
    """Too many visitors are waiting already."""


def bounded_queue(at_once: int, waiting: int) -> Turn:
    """Return a context that runs `at_once` at a time, and is busy once `waiting` more wait."""
    limit, running = ConcurrencyLimit(at_once + waiting, DashboardBusy), asyncio.Semaphore(at_once)

    @asynccontextmanager
    async def turn() -> AsyncIterator[None]:
        with limit.hold():
            async with running:
                yield

    return turn


class CpuBudget:
    """Runs work one piece at a time and, after a burst, for at most half of the time.

    Work on other threads still takes the GIL from the relayer.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._milliseconds = TokenBucket(_WORK_MS_PER_SECOND, _WORK_BURST_MS, clock)
        self._turn = asyncio.Lock()

    @property
    def delay_secs(self) -> float:
        return max(0, -self._milliseconds.left()) / _WORK_MS_PER_SECOND

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        async with self._turn:
            await asyncio.sleep(self.delay_secs)
            began = self._clock()
            try:
                yield
            finally:
                took = round(1000 * (self._clock() - began))
                self._milliseconds.adjust(None, -min(took, _LONGEST_WORK_MS))


class RateLimitedRpc(Rpc):
    """An RPC client apart from the relayer's, which makes one rate-limited call at a time."""

    def __init__(self, url: str, *, chain_id: int | None = None) -> None:
        super().__init__(url, chain_id=chain_id, timeout=RPC_TIMEOUT_SECS)
        self._bucket = TokenBucket(RPC_PER_SECOND, RPC_BURST)
        self._turn = asyncio.Lock()

    def can_afford(self, calls: int) -> bool:
        return self._bucket.left() >= calls

    async def call(self, method: str, *params: object) -> Any:
        if not self._bucket.take():
            raise RateLimited
        async with self._turn:
            return await super().call(method, *params)


@dataclass
class _Entry(Generic[T]):
    value: T
    version: object
    at: float


class SharedReads(Generic[T]):
    """A cache of reads from the chain. Visitors share one attempt, and none waits long for it."""

    def __init__(self, size: int, max_age: float = float("inf")) -> None:
        self._size = size
        self._max_age = max_age
        self._entries: OrderedDict[Hashable, _Entry[T]] = OrderedDict()
        self._attempts: dict[Hashable, asyncio.Task[None]] = {}

    async def get(
        self, key: Hashable, find: Callable[[], Awaitable[T]], version: object = None
    ) -> T | None:
        """Return a fresh value if one can be had, else the last one, else None."""
        entry = self._entries.get(key)
        if entry is None or entry.version != version or time.monotonic() - entry.at > self._max_age:
            if key not in self._attempts and len(self._attempts) < _MOST_AT_ONCE:
                self._attempts[key] = asyncio.create_task(self._attempt(key, find, version))
            if key in self._attempts:
                await asyncio.wait([self._attempts[key]], timeout=CHAIN_WAIT_SECS)
        entry = self._entries.get(key)
        return None if entry is None else entry.value

    async def aclose(self) -> None:
        await cancel_all(self._attempts.values())

    async def _attempt(
        self, key: Hashable, find: Callable[[], Awaitable[T]], version: object
    ) -> None:
        try:
            with suppress(PieceworkError, TimeoutError):
                async with asyncio.timeout(READ_TIMEOUT_SECS):
                    value = await find()
                self._entries[key] = _Entry(value, version, time.monotonic())
                self._entries.move_to_end(key)
                if len(self._entries) > self._size:
                    self._entries.popitem(last=False)
        finally:
            del self._attempts[key]
