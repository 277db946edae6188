"""Anyone can visit, so what visitors can make the node do is bounded here."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from piecework.chain.rpc.client import RateLimited, Rpc
from piecework.protocol.errors import PieceworkError
from piecework.runtime.limits import TokenBucket

T = TypeVar("T")

RPC_PER_SECOND, RPC_BURST = 5, 200
CHAIN_WAIT_SECS = 3
_RPC_TIMEOUT_SECS = 5
_WORK_TIMEOUT_SECS = 15
_MOST_AT_ONCE = 128
_WORK_MS_PER_SECOND, _WORK_BURST_MS = 500, 2_000


class DashboardBusy(PieceworkError):
    """Too many visitors are waiting already."""


class Gate:
    """Lets `width` through at once, and turns away whoever finds `queue` others waiting."""

    def __init__(self, width: int, queue: int) -> None:
        self._turns = asyncio.Semaphore(width)
        self._room = width + queue

    @asynccontextmanager
    async def passing(self) -> AsyncIterator[None]:
        if not self._room:
            raise DashboardBusy
        self._room -= 1
        try:
            async with self._turns:
                yield
        finally:
            self._room += 1


class CpuBudget:
    """Work on other threads still takes the interpreter from the relayer. So it goes one piece at
    a time and, after a burst, rests for as long as it has worked."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._milliseconds = TokenBucket(_WORK_MS_PER_SECOND, _WORK_BURST_MS, clock)
        self._turn = asyncio.Lock()

    @property
    def rest_secs(self) -> float:
        return max(0, -self._milliseconds.left(None)) / _WORK_MS_PER_SECOND

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        async with self._turn:
            await asyncio.sleep(self.rest_secs)
            began = self._clock()
            try:
                yield
            finally:
                self._milliseconds.adjust(None, -round(1000 * (self._clock() - began)))


class RateLimitedRpc(Rpc):
    """Its connection is not the relayer's, and it makes one call at a time."""

    def __init__(self, url: str, *, chain_id: int | None = None) -> None:
        super().__init__(url, chain_id=chain_id, timeout=_RPC_TIMEOUT_SECS)
        self._ration = TokenBucket(RPC_PER_SECOND, RPC_BURST)
        self._turn = asyncio.Lock()

    def can_afford(self, calls: int) -> bool:
        return self._ration.left(None) >= calls

    async def call(self, method: str, *params: object) -> Any:
        if not self._ration.take(None):
            raise RateLimited
        async with self._turn:
            return await super().call(method, *params)


@dataclass
class _Kept(Generic[T]):
    value: T
    version: object
    at: float


class ReadCache(Generic[T]):
    """Answers from the chain. Visitors share one attempt, and none waits long for it."""

    def __init__(self, size: int, max_age: float = float("inf")) -> None:
        self._size = size
        self._max_age = max_age
        self._kept: OrderedDict[Hashable, _Kept[T]] = OrderedDict()
        self._attempts: dict[Hashable, asyncio.Task[None]] = {}

    async def get(
        self, key: Hashable, find: Callable[[], Awaitable[T]], version: object = None
    ) -> T | None:
        """A fresh answer if one can be had, else the last one, else None."""
        kept = self._kept.get(key)
        if kept is None or kept.version != version or time.monotonic() - kept.at > self._max_age:
            if key not in self._attempts and len(self._attempts) < _MOST_AT_ONCE:
                self._attempts[key] = asyncio.create_task(self._attempt(key, find, version))
            if key in self._attempts:
                await asyncio.wait([self._attempts[key]], timeout=CHAIN_WAIT_SECS)
        kept = self._kept.get(key)
        return None if kept is None else kept.value

    async def aclose(self) -> None:
        for attempt in (attempts := list(self._attempts.values())):
            attempt.cancel()
        await asyncio.gather(*attempts, return_exceptions=True)

    async def _attempt(
        self, key: Hashable, find: Callable[[], Awaitable[T]], version: object
    ) -> None:
        try:
            with suppress(PieceworkError, TimeoutError):
                async with asyncio.timeout(_WORK_TIMEOUT_SECS):
                    value = await find()
                self._kept[key] = _Kept(value, version, time.monotonic())
                self._kept.move_to_end(key)
                if len(self._kept) > self._size:
                    self._kept.popitem(last=False)
        finally:
            del self._attempts[key]
