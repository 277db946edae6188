"""Request coalescing: many concurrent calls share a few batched requests."""

import asyncio
import math
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from piecework.runtime.tasks import cancel_all

Item = TypeVar("Item")
Reply = TypeVar("Reply")

# Concurrent requests for quick reads: enough that one slow response holds up few others.
READ_CONCURRENCY = 4


@dataclass(slots=True)
class _Call(Generic[Item, Reply]):
    item: Item
    size: int
    reply: asyncio.Future[Reply]


class Coalescer(Generic[Item, Reply]):
    """Batches concurrent calls into requests, `concurrency` at a time, and never waits for more.

    `send` returns one reply for each item, in order. If it raises, all of its callers do.
    """

    def __init__(
        self,
        send: Callable[[list[Item]], Awaitable[Sequence[Reply]]],
        *,
        concurrency: int = 1,
        max_items: float = math.inf,
        max_size: float = math.inf,
    ) -> None:
        self._send = send
        self._concurrency = concurrency
        self._max_items = max_items
        self._max_size = max_size
        self._queue: deque[_Call[Item, Reply]] = deque()
        self._requests: set[asyncio.Task[None]] = set()
        self._is_starting = False

    async def __call__(self, item: Item, size: int = 0) -> Reply:
        call: _Call[Item, Reply] = _Call(item, size, asyncio.get_running_loop().create_future())
        self._queue.append(call)
        self._start_request()
        return await call.reply

    async def close(self) -> None:
        while self._queue:
            self._queue.popleft().reply.cancel()
        await cancel_all(self._requests)

    def _start_request(self) -> None:
        if self._queue and not self._is_starting and len(self._requests) < self._concurrency:
            # The task starts on the loop's next turn, so this turn's calls share a request.
            self._is_starting = True
            request = asyncio.create_task(self._send_batch())
            self._requests.add(request)
            request.add_done_callback(self._request_ended)

    def _request_ended(self, request: asyncio.Task[None]) -> None:
        self._requests.discard(request)
        self._start_request()

    async def _send_batch(self) -> None:
        self._is_starting = False
        calls = self._take()
        self._start_request()
        if not calls:
            return
        try:
            replies = await self._send([call.item for call in calls])
            for call, reply in zip(calls, replies, strict=True):
                if not call.reply.done():
                    call.reply.set_result(reply)
        except Exception as error:
            for call in calls:
                if not call.reply.done():
                    call.reply.set_exception(error)
        finally:
            for call in calls:
                call.reply.cancel()

    def _take(self) -> list[_Call[Item, Reply]]:
        calls: list[_Call[Item, Reply]] = []
        size = 0
        while self._queue and len(calls) < self._max_items:
            size += self._queue[0].size
            if calls and size > self._max_size:
                break
            call = self._queue.popleft()
            if not call.reply.cancelled():
                calls.append(call)
        return calls
