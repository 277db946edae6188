"""Wakes the requests that are waiting for something to change."""

import asyncio
from collections.abc import Collection, Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import ClassVar


@dataclass(frozen=True)
class Wake:
    """A bus message that signals a wake-up topic in every process."""

    TOPIC: ClassVar[str] = "Wake"
    topic: str


class Listener:
    """One waiter's subscription to some topics."""

    def __init__(self) -> None:
        self._woken = asyncio.Event()
        self._topics: set[Hashable] = set()

    def wake(self, topic: Hashable) -> None:
        self._topics.add(topic)
        self._woken.set()

    async def wait(self, timeout: float) -> set[Hashable]:
        """Wait for a signal, and return the topics signalled since the last call."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._woken.wait()
        topics, self._topics = self._topics, set()
        self._woken.clear()
        return topics


class Wakeups:
    """In-process signals by topic. Listen before reading the state, and no change is missed."""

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
        """Wake every waiting request so that it responds now, because the node is stopping."""
        self.closed = True
        self.send_all()
