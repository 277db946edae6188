"""Per-job timers, and the backoffs that set them after failures. No I/O."""

import heapq
from typing import Generic, TypeVar

from piecework.runtime.retry import Backoff

Key = TypeVar("Key", int, str)


class Timers(Generic[Key]):
    """At most one time for each key. A key costs nothing until its time has come."""

    def __init__(self) -> None:
        self._times: dict[Key, int] = {}
        self._heap: list[tuple[int, Key]] = []

    def set(self, key: Key, at: int | None) -> None:
        if at is None:
            self._times.pop(key, None)
        elif self._times.get(key) != at:
            self._times[key] = at
            heapq.heappush(self._heap, (at, key))
        # A time that was replaced stays in the heap, and may be years from surfacing.
        if len(self._heap) > 2 * len(self._times) + 64:
            self._heap = sorted((time, each) for each, time in self._times.items())

    def is_due(self, now: int) -> bool:
        while self._heap and self._times.get(self._heap[0][1]) != self._heap[0][0]:
            heapq.heappop(self._heap)
        return bool(self._heap) and self._heap[0][0] <= now

    def take_due(self, now: int) -> list[Key]:
        due = []
        while self.is_due(now):
            _, key = heapq.heappop(self._heap)
            del self._times[key]
            due.append(key)
        return due


# In seconds of chain time. A simulation costs a request, and its result may change with any block.
AFTER_FAILURE = Backoff(first=1, factor=2, longest=300)
AFTER_LOW_REWARD = Backoff(first=2, factor=2, longest=60)
# A transaction costs gas. An honest job's price may cross back once before the block is made.
AFTER_LOSS = Backoff(first=1, factor=8, longest=86_400)
