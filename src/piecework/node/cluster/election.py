"""Decides which process leads, and keeps one that no longer does from writing as if it did.

A term is cheap to begin, since all that a leader knows is in the database. So whatever goes wrong
with the database, the answer is the same: end the term, and stand again.
"""

import asyncio
import logging
import math
import os
import secrets
import socket
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec, TypeVar

from sqlalchemy import Connection

from piecework.chain.rpc.client import ChainError, Rpc
from piecework.node.cluster import lease
from piecework.node.cluster.bus import EventBus, Stamp
from piecework.node.db.database import Database, DatabaseUnavailable
from piecework.runtime.tasks import sleep_unless

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

_BEAT_SECS = 0.5
# Longer than a beat and an answer from the chain, so that a process that has one comes first.
_HEAD_START_SECS = 2.0
_PAUSE_AFTER_FAULT_SECS = 1.0
_RESIGN_SECS = 3.0
_TAKEN = "Another process has taken the lead."
_FAILED = "The database cannot be used."


class Deposed(DatabaseUnavailable):
    """The term is over, and the write was not made."""

    def __init__(self) -> None:
        super().__init__("this process no longer leads")


class _FencedOff(Exception):
    """Not an outage, so the database must not count it as one."""


@dataclass(frozen=True)
class Elected:
    term: int


@dataclass(frozen=True)
class Resigned:
    pass


class LeaderTerm:
    """A leader's way to the database. Once one write has failed, none other is tried."""

    def __init__(self, number: int, holder: str, database: Database, news: EventBus) -> None:
        self.number = number
        self.read = database.read
        self.over = asyncio.Event()
        self.why_over = ""
        self._holder = holder
        self._database = database
        self._news = news

    async def write(
        self, change: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        with self._ending_on_a_fault():
            return await self._database.write(self._fenced(lambda db: change(db, *args, **kwargs)))

    async def announce(self, change: Callable[[Connection], object]) -> None:
        """A write whose function returns the message that tells of it."""
        with self._ending_on_a_fault():
            await self._news.write(self._fenced(change))

    def end(self, why: str) -> None:
        self.why_over = self.why_over or why
        self.over.set()

    def stands(self, db: Connection) -> bool:
        """Asked within a write, it holds until that is committed."""
        return not self._news.shared or lease.is_held(db, self.number, self._holder)

    def _fenced(self, change: Callable[[Connection], T]) -> Callable[[Connection], T]:
        def fenced(db: Connection) -> T:
            if not self.stands(db):
                raise _FencedOff
            return change(db)

        return fenced

    @contextmanager
    def _ending_on_a_fault(self) -> Iterator[None]:
        if self.over.is_set():
            raise Deposed
        try:
            yield
        except _FencedOff:
            self.end(_TAKEN)
            raise Deposed from None
        except DatabaseUnavailable as fault:
            self.end(str(fault))
            raise


class Election:
    def __init__(self, database: Database, news: EventBus, rpc: Rpc, lease_secs: float) -> None:
        self.name = f"{socket.gethostname()}:{os.getpid()}:{secrets.token_hex(4)}"
        self.term: LeaderTerm | None = None
        self.terms_led = 0
        self.holding: lease.Holding | None = None
        """The lease as it was last read. None if it was free, and on SQLite."""
        self._database = database
        self._news = news
        self._rpc = rpc
        self._lease_secs = lease_secs
        self._read_at = -math.inf
        self._look_now = asyncio.Event()
        self._vacant = asyncio.Event()
        self._beaten = asyncio.Event()
        news.subscribe(Elected, self._on_elected)
        news.subscribe(Resigned, lambda *_: self._look_now.set())
        news.snapshot(lambda db: None, lambda _: self._end_term("Its state was loaded again."))

    @property
    def leads(self) -> bool:
        return self.term is not None and not self.term.over.is_set()

    @property
    def in_touch(self) -> bool:
        """Whether what this process knows of the lease is recent enough to go by."""
        return not self._news.shared or time.monotonic() - self._read_at < self._lease_secs

    async def next_beat(self) -> None:
        self._beaten.clear()
        await self._beaten.wait()

    async def run(
        self,
        lead: Callable[[LeaderTerm], Coroutine[Any, Any, None]],
        report: Callable[[], str | None],
    ) -> None:
        """Until it is cancelled. `report` is asked at each beat, and the leader's is published."""
        try:
            async with asyncio.TaskGroup() as tasks:
                if self._news.shared:
                    tasks.create_task(self._beat(report))
                tasks.create_task(self._stand(lead))
        finally:
            if self.terms_led:
                await self._resign()

    async def _stand(self, lead: Callable[[LeaderTerm], Coroutine[Any, Any, None]]) -> None:
        while True:
            try:
                if (term := await self._win()) is None:
                    continue
                why = await self._serve(term, lead)
            except DatabaseUnavailable as fault:
                why = str(fault)
            log.warning("This process does not lead for now. %s", why)
            await self._resign()
            await asyncio.sleep(_PAUSE_AFTER_FAULT_SECS)

    async def _win(self) -> LeaderTerm | None:
        if not self._news.shared:
            if self.terms_led:
                await self._news.load()
            return LeaderTerm(self.terms_led + 1, self.name, self._database, self._news)

        await self._vacant.wait()
        await self._give_way()
        self._vacant.clear()
        number: int | None = None

        def take(db: Connection) -> Elected | None:
            nonlocal number
            number = lease.take(db, self.name, self._lease_secs)
            return None if number is None else Elected(number)

        await self._news.write(take)
        if number is None:
            return None
        log.info("This process leads, in term %(term)d.", {"term": number})
        return LeaderTerm(number, self.name, self._database, self._news)

    async def _give_way(self) -> None:
        """Until the chain answers, and not for long: there may be nobody better placed."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_HEAD_START_SECS):
                while True:
                    with suppress(ChainError):
                        await self._rpc.call("eth_blockNumber")
                        return
                    await asyncio.sleep(_BEAT_SECS)

    async def _serve(
        self, term: LeaderTerm, lead: Callable[[LeaderTerm], Coroutine[Any, Any, None]]
    ) -> str:
        """Why the term ended. A failure that has nothing to do with the database is raised."""
        self.term, self.terms_led = term, self.terms_led + 1
        # Not in a task group, which drops our own cancellation if a task fails at that moment.
        leading = asyncio.create_task(lead(term))
        leading.add_done_callback(lambda _: term.end(_FAILED))
        try:
            await term.over.wait()
        finally:
            term.end(_FAILED)
            leading.cancel()
            (error,) = await asyncio.gather(leading, return_exceptions=True)
            self.term = None
        if term.why_over == _FAILED and not _is_outage(error):
            raise error or RuntimeError("The leader's work has ended.")
        return term.why_over

    async def _beat(self, report: Callable[[], str | None]) -> None:
        heart = lease.Heart(self._database, self.name, self._lease_secs)
        try:
            while True:
                self._look_now.clear()
                term, began = self.term if self.leads else None, time.monotonic()
                try:
                    self.holding = await heart.beat(term.number if term else None, report())
                except DatabaseUnavailable:
                    self._read_at = -math.inf
                else:
                    self._read_at = began
                    # An outage may have kept us from giving up a lease that we no longer use.
                    if self.holding is None or (self.holding.holder == self.name and not term):
                        self._vacant.set()
                    if term and (self.holding or ())[:2] != (term.number, self.name):
                        term.end(_TAKEN)
                self._beaten.set()
                await sleep_unless(_BEAT_SECS, unless=self._look_now)
        finally:
            heart.close()

    async def _resign(self) -> None:
        """Spares the others the wait for the lease to run out."""

        def give_up(db: Connection) -> Resigned:
            lease.give_up(db, self.name)
            return Resigned()

        if self._news.shared:
            with suppress(DatabaseUnavailable, TimeoutError):
                async with asyncio.timeout(_RESIGN_SECS):
                    await self._news.write(give_up)

    def _on_elected(self, elected: Elected, _: Stamp) -> None:
        """An old leader so learns that it is one before it hears of anything that the new did."""
        if self.term is not None and self.term.number < elected.term:
            self.term.end(_TAKEN)

    def _end_term(self, why: str) -> None:
        if self.term is not None:
            self.term.end(why)


def _is_outage(error: BaseException | None) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return error.subgroup(DatabaseUnavailable) is not None
    return isinstance(error, DatabaseUnavailable)
