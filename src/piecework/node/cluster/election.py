"""Leader election by a lease in the database, with fencing of a deposed leader's writes.

A term is cheap to begin, since all of a leader's state is in the database. So any database failure
is handled the same way: end the term, and campaign again.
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
from typing import Any, ClassVar, Concatenate, ParamSpec, TypeVar

from sqlalchemy import Connection

from piecework.chain.errors import ChainError
from piecework.chain.rpc.client import Rpc
from piecework.node.cluster.bus import BusMessage, EventBus, Stamp
from piecework.node.cluster.lease import Lease, LeaseRenewer, acquire, is_held, release
from piecework.node.db.database import Database, DatabaseUnavailable
from piecework.runtime.tasks import clean_up, sleep_unless

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

_HEARTBEAT_SECS = 0.5
# Longer than a heartbeat and an RPC call, so that a process that can reach the chain wins.
HEAD_START_SECS = 2.0
PAUSE_AFTER_FAULT_SECS = 1.0
_RESIGN_SECS = 3.0
_TAKEN = "Another process has taken the lead."
_FAILED = "The database cannot be used."


class Deposed(DatabaseUnavailable):
    """The term is over, and the write was not made."""

    def __init__(self) -> None:
        super().__init__("this process no longer leads")


class _FencedOff(Exception):
    """The lease was lost. Not a DatabaseUnavailable, which would be counted as an outage."""


@dataclass(frozen=True)
class Elected:
    TOPIC: ClassVar[str] = "Elected"
    term: int


@dataclass(frozen=True)
class Resigned:
    TOPIC: ClassVar[str] = "Resigned"


class LeaderTerm:
    """One term's fenced access to the database. The first write that fails ends the term."""

    def __init__(self, number: int, holder: str, database: Database, bus: EventBus) -> None:
        self.number = number
        self.read = database.read
        self.over = asyncio.Event()
        self.end_reason = ""
        self._holder = holder
        self._database = database
        self._bus = bus

    async def write(
        self, change: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        with self._ending_on_failure():
            return await self._database.write(self._fenced(lambda db: change(db, *args, **kwargs)))

    async def write_and_publish(self, change: Callable[[Connection], BusMessage | None]) -> None:
        """Commit `change` with the bus message that it returns."""
        with self._ending_on_failure():
            await self._bus.write(self._fenced(change))

    def end(self, why: str) -> None:
        self.end_reason = self.end_reason or why
        self.over.set()

    def holds_lease(self, db: Connection) -> bool:
        """Return whether the term holds the lease. Within a write, that stays so until commit."""
        return not self._bus.shared or is_held(db, self.number, self._holder)

    def _fenced(self, change: Callable[[Connection], T]) -> Callable[[Connection], T]:
        def fenced(db: Connection) -> T:
            if not self.holds_lease(db):
                raise _FencedOff
            return change(db)

        return fenced

    @contextmanager
    def _ending_on_failure(self) -> Iterator[None]:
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
    """Campaigns for the lease, and runs the leader's work while this process holds it."""

    def __init__(self, database: Database, bus: EventBus, rpc: Rpc, lease_secs: float) -> None:
        self.name = f"{socket.gethostname()}:{os.getpid()}:{secrets.token_hex(4)}"
        self.term: LeaderTerm | None = None
        self.terms_led = 0
        self.lease: Lease | None = None
        """The lease as it was last read. None if it was free, and on SQLite."""
        self._database = database
        self._bus = bus
        self._rpc = rpc
        self._lease_secs = lease_secs
        self._read_at = -math.inf
        self._check_now = asyncio.Event()
        self._vacant = asyncio.Event()
        self._heartbeat_done = asyncio.Event()
        bus.subscribe(Elected, self._on_elected)
        bus.subscribe(Resigned, lambda *_: self._check_now.set())
        bus.snapshot(lambda db: None, lambda _: self._end_term("Its state was loaded again."))

    @property
    def leads(self) -> bool:
        return self.term is not None and not self.term.over.is_set()

    @property
    def is_current(self) -> bool:
        """Whether this process has read the lease recently enough to rely on it."""
        return not self._bus.shared or time.monotonic() - self._read_at < self._lease_secs

    async def next_heartbeat(self) -> None:
        self._heartbeat_done.clear()
        await self._heartbeat_done.wait()

    async def run(
        self,
        lead: Callable[[LeaderTerm], Coroutine[Any, Any, None]],
        report: Callable[[], str | None],
    ) -> None:
        """Run until cancelled. `report` is called at each heartbeat, and the leader's is stored."""
        try:
            async with asyncio.TaskGroup() as tasks:
                if self._bus.shared:
                    tasks.create_task(self._heartbeat(report))
                tasks.create_task(self._campaign(lead))
        finally:
            if self.terms_led:
                await self._resign()

    async def _campaign(self, lead: Callable[[LeaderTerm], Coroutine[Any, Any, None]]) -> None:
        while True:
            try:
                if (term := await self._try_to_win()) is None:
                    continue
                why = await self._serve(term, lead)
            except DatabaseUnavailable as fault:
                why = str(fault)
            log.warning("This process is not the leader for now. %s", why)
            await self._resign()
            await asyncio.sleep(PAUSE_AFTER_FAULT_SECS)

    async def _try_to_win(self) -> LeaderTerm | None:
        if not self._bus.shared:
            if self.terms_led:
                await self._bus.load()
            return LeaderTerm(self.terms_led + 1, self.name, self._database, self._bus)

        await self._vacant.wait()
        await self._wait_for_chain()
        self._vacant.clear()
        number: int | None = None

        def take(db: Connection) -> Elected | None:
            nonlocal number
            number = acquire(db, self.name, self._lease_secs)
            return None if number is None else Elected(number)

        await self._bus.write(take)
        if number is None:
            return None
        log.info("This process leads, in term %(term)d.", {"term": number})
        return LeaderTerm(number, self.name, self._database, self._bus)

    async def _wait_for_chain(self) -> None:
        """Wait until the chain responds, but briefly: no other process may be better placed."""
        with suppress(TimeoutError):
            async with asyncio.timeout(HEAD_START_SECS):
                while True:
                    with suppress(ChainError):
                        await self._rpc.call("eth_blockNumber")
                        return
                    await asyncio.sleep(_HEARTBEAT_SECS)

    async def _serve(
        self, term: LeaderTerm, lead: Callable[[LeaderTerm], Coroutine[Any, Any, None]]
    ) -> str:
        """Lead, and return why the term ended. A failure that is not an outage is raised."""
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
        if term.end_reason == _FAILED and not _is_outage(error):
            raise error or RuntimeError("The leader's work has ended.")
        return term.end_reason

    async def _heartbeat(self, report: Callable[[], str | None]) -> None:
        renewer = LeaseRenewer(self._database, self.name, self._lease_secs)
        try:
            while True:
                self._check_now.clear()
                term, began = self.term if self.leads else None, time.monotonic()
                try:
                    self.lease = await renewer.renew(term.number if term else None, report())
                except DatabaseUnavailable:
                    self._read_at = -math.inf
                else:
                    self._read_at = began
                    # An outage may have kept us from giving up a lease that we no longer use.
                    if self.lease is None or (self.lease.holder == self.name and not term):
                        self._vacant.set()
                    if term and (self.lease or ())[:2] != (term.number, self.name):
                        term.end(_TAKEN)
                self._heartbeat_done.set()
                await sleep_unless(_HEARTBEAT_SECS, unless=self._check_now)
        finally:
            renewer.close()

    async def _resign(self) -> None:
        """Release the lease, so that the others need not wait for it to expire."""

        def give_up(db: Connection) -> Resigned:
            release(db, self.name)
            return Resigned()

        if self._bus.shared:
            with suppress(DatabaseUnavailable):
                await clean_up(self._bus.write(give_up), _RESIGN_SECS)

    def _on_elected(self, elected: Elected, _: Stamp) -> None:
        """End a superseded term, before any message of the new leader's is delivered."""
        if self.term is not None and self.term.number < elected.term:
            self.term.end(_TAKEN)

    def _end_term(self, why: str) -> None:
        if self.term is not None:
            self.term.end(why)


def _is_outage(error: BaseException | None) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return error.subgroup(DatabaseUnavailable) is not None
    return isinstance(error, DatabaseUnavailable)
