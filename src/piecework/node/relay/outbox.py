"""Puts operations in the outbox and learns their outcomes, in whichever process takes them.

Every process keeps a ticket for each operation in the outbox. The leader's dispatcher sends them.
"""

import asyncio
import hashlib
import logging
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Protocol

from sqlalchemy import Connection

from piecework.chain.registries.contracts import Contracts, simulate
from piecework.chain.rpc.client import Reverted, Rpc
from piecework.chain.rpc.clock import check_pending
from piecework.node.cluster.bus import EventBus, Stamp
from piecework.node.cluster.sync_status import SyncStatus
from piecework.node.db.database import DatabaseUnavailable
from piecework.node.relay import outbox_queries
from piecework.node.relay.calls import Declined, Landed, Outcome, Unsent, call_for
from piecework.node.relay.outbox_queries import Entry, Operation
from piecework.node.relay.pending import Finished, PendingOp, Queued

log = logging.getLogger(__name__)

_UNWRITABLE = Unsent("outbox_unwritable", "The node cannot write to its database.")
# Long enough for a database to restart.
_DOUBT_SECS, _DOUBT_PAUSE_SECS = 15, 0.25


class Overtaken(Exception):
    """The condition for accepting the operations no longer holds."""


class Lanes(Protocol):
    def enqueue(self, tickets: Sequence[PendingOp]) -> None: ...

    def tx_hash_of(self, ticket: PendingOp) -> str | None: ...


class Outbox:
    def __init__(
        self, news: EventBus, following: SyncStatus, rpc: Rpc, contracts: Contracts, address: str
    ) -> None:
        self._news = news
        self._following = following
        self._rpc = rpc
        self._contracts = contracts
        self._address = address
        self._next_position = 0
        self._requests: dict[str, tuple[list[str], list[PendingOp]]] = {}
        self._has_let_go = False
        self._loads = 0
        self.tickets: dict[str, PendingOp] = {}
        self.lanes: Lanes | None = None
        """Set while this process leads."""
        self.outcomes: Counter[tuple[str, str]] = Counter()
        """By kind, and by landed, declined or unsent. Only the leader counts."""
        news.mirror(outbox_queries.load, self._adopt)
        news.on(Queued, self._on_queued)
        news.on(Finished, self._on_finished)

    @property
    def queued(self) -> int:
        return len(self.tickets)

    @property
    def paused(self) -> str | None:
        return self._following.report.paused

    def tx_hash_of(self, ticket: PendingOp) -> str | None:
        return None if self.lanes is None else self.lanes.tx_hash_of(ticket)

    def holds(self, operation: Operation) -> bool:
        return id_of(operation) in self.tickets

    async def objection_to(self, operation: Operation) -> Declined | None:
        """Why the chain would refuse the operation, if it were sent alone now."""
        await check_pending(self._rpc)
        try:
            await simulate(self._rpc, call_for(self._contracts, [operation]), self._address)
        except Reverted as revert:
            return Declined.from_revert(revert.data, revert.message)
        return None

    async def accept(
        self, operations: Sequence[Operation], only_if: Callable[[Connection], bool] | None = None
    ) -> list[PendingOp]:
        """Once this returns, the operations survive a crash. Raises Overtaken.

        `only_if` is asked within the write, so no other process can come between the two.
        """
        if not operations:
            return []
        first = self._next_position
        self._next_position += len(operations)
        entries = [Entry(id_of(op), place, op) for place, op in enumerate(operations, first)]
        request, may_be_committed = uuid.uuid4().hex, False

        def add(db: Connection) -> Queued:
            nonlocal may_be_committed
            if only_if is not None and not only_if(db):
                raise Overtaken
            message = Queued(request, outbox_queries.add(db, entries))
            may_be_committed = self._news.shared
            return message

        # They are taken when the message is heard: by the end of the write they may be finished.
        tickets: list[PendingOp] = []
        self._requests[request] = ([entry.id for entry in entries], tickets)
        loads, outcome = self._loads, None
        try:
            await self._news.write(add)
        except DatabaseUnavailable:
            # Loading the outbox again skips messages, and then silence proves nothing.
            if not may_be_committed or (await self._hear_all_writes() and loads == self._loads):
                outcome = _UNWRITABLE
        finally:
            del self._requests[request]
        return tickets or [self.tickets.get(e.id) or _resolved(e, outcome) for e in entries]

    def let_go(self) -> None:
        """Answer those who wait, because this process is stopping. Their operations stay queued."""
        self._has_let_go = True
        for ticket in self.tickets.values():
            _resolve(ticket, None)

    async def _hear_all_writes(self) -> bool:
        """Writes run one at a time, so after another it is known whether one in doubt was made."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_DOUBT_SECS):
                while not self._has_let_go:
                    with suppress(DatabaseUnavailable):
                        await self._news.write(lambda db: None)
                        return True
                    await asyncio.sleep(_DOUBT_PAUSE_SECS)
        return False

    def _on_queued(self, message: Queued, _: Stamp) -> None:
        self._hold([outbox_queries.entry_of(row) for row in message.rows])
        if message.request in self._requests:
            entry_ids, tickets = self._requests[message.request]
            tickets.extend(self.tickets[entry_id] for entry_id in entry_ids)

    def _on_finished(self, message: Finished, _: Stamp) -> None:
        for entry_id, outcome in message.outcomes.items():
            if (ticket := self.tickets.pop(entry_id, None)) is None:
                continue
            if ticket.tally is not None and isinstance(outcome, Landed):
                ticket.tally()
            if self.lanes is not None:
                self.outcomes[ticket.entry.operation.kind, type(outcome).__name__.lower()] += 1
            _resolve(ticket, outcome)

    def _adopt(self, stored: Sequence[tuple[Entry, str | None]]) -> None:
        self._loads += 1
        for entry_id in self.tickets.keys() - {entry.id for entry, _ in stored}:
            _resolve(self.tickets.pop(entry_id), None)
        self._hold([entry for entry, _ in stored])

    def _hold(self, entries: Sequence[Entry]) -> None:
        new = [PendingOp(entry) for entry in entries if entry.id not in self.tickets]
        for ticket in new:
            self.tickets[ticket.entry.id] = ticket
            self._next_position = max(self._next_position, ticket.entry.position + 1)
            if self._has_let_go:
                _resolve(ticket, None)
        if self.lanes is not None:
            self.lanes.enqueue(new)


def _resolve(ticket: PendingOp, outcome: Outcome | None) -> None:
    if not ticket.outcome.done():
        ticket.outcome.set_result(outcome)


def _resolved(entry: Entry, outcome: Outcome | None) -> PendingOp:
    ticket = PendingOp(entry)
    ticket.outcome.set_result(outcome)
    return ticket


def id_of(operation: Operation) -> str:
    return hashlib.sha256(repr((operation.kind, operation.args)).encode()).hexdigest()
