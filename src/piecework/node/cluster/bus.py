"""The event bus: every process of a node receives the same messages in the same order.

A message is a dataclass of plain values, and is committed with the change that it describes. On
SQLite there is one process, so a message goes straight to its subscribers and is never stored.
"""

import asyncio
import itertools
import logging
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

from sqlalchemy import Connection

from piecework.node.cluster import bus_log
from piecework.node.db.database import Database, DatabaseUnavailable
from piecework.runtime.tasks import cancel_all, sleep_unless

log = logging.getLogger(__name__)

T = TypeVar("T")
M = TypeVar("M", bound="BusMessage")

KEPT_SECS = 600
_REPLAYED_SECS = 20
_POLL_SECS = 0.25
_RECONNECT_SECS = 1.0


class BusMessage(Protocol):
    """A frozen dataclass whose topic and field names are stored, and so must never change."""

    TOPIC: ClassVar[str]


class Stamp(NamedTuple):
    """A message's position on the bus, and its time."""

    number: int
    micros: int
    """When it was published, on a clock that every process shares."""
    age_secs: float = 0


Subscriber = Callable[[Any, Stamp], Awaitable[None] | None]


class EventBus:
    """Publishes messages, and keeps this process's in-memory state in sync with them."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self.shared = database.shared
        self._subscribers: dict[type[BusMessage], list[Subscriber]] = defaultdict(list)
        self._replayed: dict[type[BusMessage], list[Subscriber]] = defaultdict(list)
        self._snapshots: list[tuple[Callable[[Connection], Any], Callable[[Any], None]]] = []
        self._position = bus_log.BusPosition()
        self._numbers = itertools.count(1)
        self._sync_lock = asyncio.Lock()
        self._next_sync: asyncio.Task[None] | None = None
        self._publish_lock = asyncio.Lock()
        self._unpublished: list[BusMessage] = []
        self._next_publish: asyncio.Task[None] | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._notified = asyncio.Event()

    def subscribe(
        self,
        kind: type[M],
        subscriber: Callable[[M, Stamp], Awaitable[None] | None],
        *,
        replay: bool = False,
    ) -> None:
        """Deliver each `kind` message. `replay` adds those from just before the process started."""
        self._subscribers[kind].append(subscriber)
        if replay:
            self._replayed[kind].append(subscriber)

    def snapshot(self, query: Callable[[Connection], T], restore: Callable[[T], None]) -> None:
        """Register state that messages keep current. It is loaded at start, and after a gap."""
        self._snapshots.append((query, restore))

    def last_number(self, db: Connection) -> int:
        """Return the number of the last message whose change `db` shows."""
        return bus_log.end(db).number if self.shared else 0

    async def write(self, change: Callable[[Connection], BusMessage | None]) -> None:
        """Commit `change` with the message that it returns, and deliver that in this process."""
        # A caller who is cancelled must not come between a commit and its message.
        await asyncio.shield(self._start(self._write(change)))

    async def publish(self, message: BusMessage) -> None:
        """Publish a message that goes with no change. Concurrent calls share one commit."""
        if self.shared:
            self._unpublished.append(message)
            self._next_publish = self._next_publish or self._start(self._publish_together())
            await asyncio.shield(self._next_publish)
        else:
            await self._deliver_locally(message)

    async def sync(self) -> None:
        """Deliver every message committed before now. Concurrent calls share one query."""
        if self.shared:
            self._next_sync = self._next_sync or self._start(self._sync())
            await asyncio.shield(self._next_sync)

    async def load(self, *, replay: bool = False) -> None:
        """Restore every snapshot from the database."""
        if self.shared:
            async with self._sync_lock:
                await self._load(replay=replay)
        else:
            # As any write, so that it comes after the messages of those before it.
            states = await self._database.write(self._read_snapshots)
            async with self._sync_lock:
                self._restore(states)

    async def run(self) -> None:
        """Sync in the background, until cancelled."""
        if not self.shared:
            return
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._listen())
            while True:
                self._notified.clear()
                with suppress(DatabaseUnavailable):
                    await self.sync()
                await sleep_unless(_POLL_SECS, unless=self._notified)

    async def aclose(self) -> None:
        await cancel_all(self._tasks)

    async def _write(self, change: Callable[[Connection], BusMessage | None]) -> None:
        def with_its_message(db: Connection) -> None:
            if (message := change(db)) is not None:
                _add(db, message)

        if self.shared:
            await self._database.write(with_its_message)
            await self.sync()
        elif (message := await self._database.write(change)) is not None:
            await self._deliver_locally(message)

    async def _publish_together(self) -> None:
        """Commit the waiting messages in one write, so that many polls cannot delay a settle."""

        def add_all(db: Connection) -> None:
            for message in messages:
                _add(db, message)

        async with self._publish_lock:
            messages, self._unpublished, self._next_publish = self._unpublished, [], None
            await self._database.write(add_all)
        await self.sync()

    async def _deliver_locally(self, message: BusMessage) -> None:
        async with self._sync_lock:
            stamp = Stamp(next(self._numbers), time.time_ns() // 1000)
            await _deliver(self._subscribers, message, stamp)

    async def _sync(self) -> None:
        async with self._sync_lock:
            self._next_sync = None
            entries = await self._database.read(bus_log.after, self._position)
            if entries is None:
                log.warning("This process missed messages on the event bus. Reloading its state.")
                await self._load(replay=False)
            for entry in entries or ():
                await _deliver_entry(self._subscribers, entry)
                self._position = bus_log.BusPosition(entry.number, entry.at)

    async def _load(self, *, replay: bool) -> None:
        def read(db: Connection) -> tuple[list[Any], bus_log.BusPosition, list[bus_log.Entry]]:
            topics = [kind.TOPIC for kind in self._replayed if replay]
            return (
                self._read_snapshots(db),
                bus_log.end(db),
                bus_log.recent(db, topics, _REPLAYED_SECS),
            )

        states, self._position, recent = await self._database.read(read)
        self._restore(states)
        for entry in recent:
            await _deliver_entry(self._replayed, entry)

    def _read_snapshots(self, db: Connection) -> list[Any]:
        return [query(db) for query, _ in self._snapshots]

    def _restore(self, states: list[Any]) -> None:
        for (_, restore), state in zip(self._snapshots, states, strict=True):
            restore(state)

    async def _listen(self) -> None:
        """Wake `run` on each NOTIFY. This only cuts latency: polling finds the same messages."""
        import psycopg

        conninfo = self._database.conninfo
        while True:
            with suppress(psycopg.Error):
                async with await psycopg.AsyncConnection.connect(**conninfo) as connection:
                    await connection.set_autocommit(True)
                    await connection.execute(f"LISTEN {bus_log.CHANNEL}")
                    async for _ in connection.notifies():
                        self._notified.set()
            await asyncio.sleep(_RECONNECT_SECS)

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        def finished(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled():
                task.exception()  # Its callers may be gone.

        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(finished)
        return task


def _add(db: Connection, message: BusMessage) -> None:
    bus_log.add(db, message.TOPIC, vars(message))


async def _deliver_entry(
    subscribers: dict[type[BusMessage], list[Subscriber]], entry: bus_log.Entry
) -> None:
    if kind := next((kind for kind in subscribers if entry.topic == kind.TOPIC), None):
        stamp = Stamp(entry.number, entry.at, max(0, entry.age_micros) / 10**6)
        await _deliver(subscribers, kind(**entry.body), stamp)


async def _deliver(
    subscribers: dict[type[BusMessage], list[Subscriber]], message: BusMessage, stamp: Stamp
) -> None:
    for subscriber in subscribers.get(type(message), ()):
        if (pending := subscriber(message, stamp)) is not None:
            await pending
