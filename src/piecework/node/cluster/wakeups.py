"""Wakes the requests that are waiting for something to change."""

import asyncio
from collections.abc import Collection, Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass


@dataclass(frozen=True)
class Wake:
    """As news, it signals a topic in every process."""

    topic: str


class Listener:
    def __init__(self) -> None:
        self._woken = asyncio.Event()
        self._topics: set[Hashable] = set()

    def wake(self, topic: Hashable) -> None:
        self._topics.add(topic)
        self._woken.set()

    async def wait(self, timeout: float) -> set[Hashable]:
        """The topics that were signalled since the last call."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._woken.wait()
        topics, self._topics = self._topics, set()
        self._woken.clear()
        return topics


class Wakeups:
    """Listen first and read the state second, and no change can fall between the two."""

    def __init__(self) -> None:
        self._listeners: dict[Hashable, set[Listener]] = {}
        self.closed = False

    @contextmanager
    def listen(self, topics: Collection[Hashable]) -> Iterator[Listener]:
        listener = Listener()
        for topic in topics:
            self._listeners.setdefault(topic, set()).add(listener)
        try:
            yield listener
        finally:
            for topic in set(topics):
                self._listeners[topic].discard(listener)
                if not self._listeners[topic]:
                    del self._listeners[topic]

    def listeners_on(self, topic: Hashable) -> int:
        return len(self._listeners.get(topic, ()))

    def send(self, topics: Iterable[Hashable]) -> None:
        for topic in topics:
            for listener in self._listeners.get(topic, ()):
                listener.wake(topic)

    def send_all(self) -> None:
        self.send(self._listeners)

    def close(self) -> None:
        """Tell every waiting request to answer now, because the node is stopping."""
        self.closed = True
        self.send_all()
