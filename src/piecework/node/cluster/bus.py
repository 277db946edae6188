"""Keeps what the processes hold in memory alike: each hears the same messages in the same order.

A message is a dataclass of plain values, and is committed with the change that it tells of. On
SQLite there is nobody else to tell, so it goes to this process's listeners and is never stored.
"""

import asyncio
import itertools
import logging
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from sqlalchemy import Connection

from piecework.node.cluster import bus_log as stored
from piecework.node.db.database import Database, DatabaseUnavailable
from piecework.runtime.tasks import sleep_unless

log = logging.getLogger(__name__)

M = TypeVar("M")
T = TypeVar("T")

KEPT_SECS = 600
_REPLAYED_SECS = 20
_POLL_SECS = 0.25
_RECONNECT_SECS = 1.0


class Stamp(NamedTuple):
    number: int
    micros: int
    """When it was told, on a clock that every process shares."""
    age_secs: float = 0


Listener = Callable[[Any, Stamp], Awaitable[None] | None]


class EventBus:
    def __init__(self, database: Database) -> None:
        self._database = database
        self.shared = database.shared
        self._listeners: dict[type, list[Listener]] = defaultdict(list)
        self._replayed: dict[type, list[Listener]] = defaultdict(list)
        self._mirrors: list[tuple[Callable[[Connection], Any], Callable[[Any], None]]] = []
        self._place = stored.Place()
        self._numbers = itertools.count(1)
        self._hearing = asyncio.Lock()
        self._next_look: asyncio.Task[None] | None = None
        self._telling = asyncio.Lock()
        self._untold: list[object] = []
        self._next_telling: asyncio.Task[None] | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._notified = asyncio.Event()

    def subscribe(
        self,
        kind: type[M],
        listener: Callable[[M, Stamp], Awaitable[None] | None],
        *,
        replay: bool = False,
    ) -> None:
        """With `replay`, it also hears what was told shortly before this process started."""
        self._listeners[kind].append(listener)
        if replay:
            self._replayed[kind].append(listener)

    def snapshot(self, query: Callable[[Connection], T], adopt: Callable[[T], None]) -> None:
        """State that messages keep current. It is read at the start, and if any were missed."""
        self._mirrors.append((query, adopt))

    def last_number(self, db: Connection) -> int:
        """Of the messages whose changes `db` shows."""
        return stored.end(db).number if self.shared else 0

    async def write(self, change: Callable[[Connection], object | None]) -> None:
        """Commit `change` with the message that it returns. This process has then heard it."""
        # A caller who is cancelled must not come between a commit and its message.
        await asyncio.shield(self._start(self._write(change)))

    async def publish(self, message: object) -> None:
        """For a message that goes with no change. Those who tell at once share one commit."""
        if self.shared:
            self._untold.append(message)
            self._next_telling = self._next_telling or self._start(self._tell_together())
            await asyncio.shield(self._next_telling)
        else:
            await self._hear_own(message)

    async def sync(self) -> None:
        """Return once all that was committed before now is heard. Callers share one query."""
        if self.shared:
            self._next_look = self._next_look or self._start(self._look())
            await asyncio.shield(self._next_look)

    on, mirror, tell, hear = subscribe, snapshot, publish, sync

    async def load(self, *, replay: bool = False) -> None:
        if self.shared:
            async with self._hearing:
                await self._load(replay=replay)
        else:
            # As any write, so that it comes after the messages of those before it.
            states = await self._database.write(self._states)
            async with self._hearing:
                self._adopt(states)

    async def run(self) -> None:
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
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _write(self, change: Callable[[Connection], object | None]) -> None:
        def with_its_message(db: Connection) -> None:
            if (message := change(db)) is not None:
                _add(db, message)

        if self.shared:
            await self._database.write(with_its_message)
            await self.sync()
        elif (message := await self._database.write(change)) is not None:
            await self._hear_own(message)

    async def _tell_together(self) -> None:
        """One write at a time, so that a crowd of polls stands between no settle and the disk."""

        def add_all(db: Connection) -> None:
            for message in messages:
                _add(db, message)

        async with self._telling:
            messages, self._untold, self._next_telling = self._untold, [], None
            await self._database.write(add_all)
        await self.sync()

    async def _hear_own(self, message: object) -> None:
        async with self._hearing:
            stamp = Stamp(next(self._numbers), time.time_ns() // 1000)
            await _call(self._listeners, message, stamp)

    async def _look(self) -> None:
        async with self._hearing:
            self._next_look = None
            items = await self._database.read(stored.after, self._place)
            if items is None:
                log.warning("This process has missed what the others told it: loading again.")
                await self._load(replay=False)
            for item in items or ():
                await _call_with(self._listeners, item)
                self._place = stored.Place(item.number, item.at)

    async def _load(self, *, replay: bool) -> None:
        def read(db: Connection) -> tuple[list[Any], stored.Place, list[stored.Item]]:
            topics = [_topic(kind) for kind in self._replayed if replay]
            return self._states(db), stored.end(db), stored.recent(db, topics, _REPLAYED_SECS)

        states, self._place, recent = await self._database.read(read)
        self._adopt(states)
        for item in recent:
            await _call_with(self._replayed, item)

    def _states(self, db: Connection) -> list[Any]:
        return [query(db) for query, _ in self._mirrors]

    def _adopt(self, states: list[Any]) -> None:
        for (_, adopt), state in zip(self._mirrors, states, strict=True):
            adopt(state)

    async def _listen(self) -> None:
        """Only saves time: where notifications do not come through, polling finds the same."""
        import psycopg

        conninfo = self._database.conninfo
        while True:
            with suppress(psycopg.Error):
                async with await psycopg.AsyncConnection.connect(**conninfo) as connection:
                    await connection.set_autocommit(True)
                    await connection.execute(f"LISTEN {stored.CHANNEL}")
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


def _add(db: Connection, message: object) -> None:
    stored.add(db, _topic(type(message)), vars(message))


async def _call_with(listeners: dict[type, list[Listener]], item: stored.Item) -> None:
    if kind := next((kind for kind in listeners if _topic(kind) == item.topic), None):
        stamp = Stamp(item.number, item.at, max(0, item.age_micros) / 10**6)
        await _call(listeners, kind(**item.body), stamp)


async def _call(listeners: dict[type, list[Listener]], message: object, stamp: Stamp) -> None:
    for listener in listeners.get(type(message), ()):
        if (pending := listener(message, stamp)) is not None:
            await pending


def _topic(kind: type) -> str:
    return getattr(kind, "TOPIC", kind.__name__)
