"""The durable queue between admission, which runs in every process, and the leader's batcher.

Each process mirrors the table in memory, and the `Queued` and `Finished` messages keep it current.
"""

import asyncio
import uuid
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Self, get_args

from sqlalchemy import Connection

from piecework.node.cluster.bus import EventBus, Stamp
from piecework.node.cluster.sync_status import SyncStatus
from piecework.node.db.database import DatabaseUnavailable
from piecework.node.market.unposted import UnpostedOrder, UnpostedOrders
from piecework.node.relay import outbox_queries
from piecework.node.relay.outbox_queries import Operation, OutboxEntry
from piecework.node.relay.outcomes import OpDropped, OpMined, OpOutcome
from piecework.node.relay.pending import OutcomeFuture, PendingOp, SendQueues

# How long a commit may stay in doubt: long enough for a database to restart.
IN_DOUBT_SECS = 15
_RETRY_SECS = 0.25
_UNWRITABLE = OpDropped("outbox_unwritable", "The node cannot write to its database.")
_OUTCOMES = {outcome.stored_name: outcome for outcome in get_args(OpOutcome)}

_Waiters = Sequence[tuple[OutboxEntry, OutcomeFuture]]


@dataclass(frozen=True)
class Queued:
    """Bus message: a request's operations are in the outbox. `rows` are those that were new."""

    TOPIC: ClassVar[str] = "Queued"
    request: str
    rows: Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Finished:
    """Bus message: operations have left the outbox. By id, each outcome's name and fields."""

    TOPIC: ClassVar[str] = "Finished"
    fates: Mapping[str, tuple[str, Mapping[str, Any]]]

    @classmethod
    def of(cls, outcomes: Mapping[PendingOp, OpOutcome]) -> Self:
        return cls({op.entry.id: (end.stored_name, vars(end)) for op, end in outcomes.items()})


class Outbox:
    def __init__(self, bus: EventBus, sync: SyncStatus, unposted: UnpostedOrders) -> None:
        self._bus = bus
        self._sync = sync
        self._unposted = unposted
        self._queues: SendQueues | None = None
        self._unqueued: dict[str, _Waiters] = {}
        self._stored_ids: dict[str, str] = {}
        self._next_position = self._loads = 0
        self._is_stopping = False
        self.pending: dict[str, PendingOp] = {}
        self.offered: dict[str, PendingOp] = {}
        """The posts of offered orders, by job."""
        self.early_claims: Counter[str | None] = Counter()
        """How many `postAndClaim` operations each job has."""
        self.outcomes: Counter[tuple[str, str]] = Counter()
        """By kind and outcome. Only the leader counts."""
        bus.snapshot(outbox_queries.load, self._on_loaded)
        bus.subscribe(Queued, self._on_queued)
        bus.subscribe(Finished, self._on_finished)

    @property
    def queued(self) -> int:
        return len(self.pending)

    @property
    def paused(self) -> str | None:
        """Why the leader can send nothing, if that is so."""
        return self._sync.report.paused

    def id_of(self, operation: Operation) -> str:
        """Return the operation's id here. One queued by 0.1.0 or 0.2.0 keeps the id it has."""
        stored = self._stored_ids.get(operation.id, "")
        return stored if stored in self.pending else operation.id

    def find(self, operation: Operation) -> PendingOp | None:
        return self.pending.get(self.id_of(operation))

    async def accept(
        self,
        operations: Sequence[Operation],
        exclude: Callable[[Connection], Container[Operation]] | None = None,
    ) -> list[OutcomeFuture]:
        """Queue the operations durably, and return a future of each one's outcome.

        `exclude` runs within the write, so no other process can come between it and the insert.
        """
        if not operations:
            return []
        first = self._next_position
        self._next_position += len(operations)
        entries = [OutboxEntry(self.id_of(op), at, op) for at, op in enumerate(operations, first)]
        waiters = [(entry, OutcomeFuture()) for entry in entries]
        request, may_be_committed = uuid.uuid4().hex, False

        def add(db: Connection) -> Queued:
            nonlocal may_be_committed
            excluded = exclude(db) if exclude else ()
            rows = outbox_queries.add(db, [e for e in entries if e.operation not in excluded])
            may_be_committed = self._bus.shared
            return Queued(request, rows)

        # They start to wait at this write's message: by the time it returns, they may be finished.
        self._unqueued[request] = waiters
        loads, failure = self._loads, None
        try:
            await self._bus.write(add)
        except DatabaseUnavailable:
            # Loading the outbox again skips messages, and then silence proves nothing.
            if not may_be_committed or (await self._sync_with_writes() and loads == self._loads):
                failure = _UNWRITABLE
        finally:
            self._subscribe(self._unqueued.pop(request, ()), if_absent=failure)
        return [future for _, future in waiters]

    @contextmanager
    def feeding(self, queues: SendQueues) -> Iterator[None]:
        """Put each new operation in `queues`, until the block ends."""
        self._queues = queues
        try:
            yield
        finally:
            self._queues = None

    def let_go(self) -> None:
        """End every wait, because this process is stopping. The operations stay queued."""
        self._is_stopping = True
        for op in self.pending.values():
            op.resolve(None)

    async def _sync_with_writes(self) -> bool:
        """Make an empty write. Writes are serial, so it shows whether one in doubt committed."""
        with suppress(TimeoutError):
            async with asyncio.timeout(IN_DOUBT_SECS):
                while not self._is_stopping:
                    with suppress(DatabaseUnavailable):
                        await self._bus.write(lambda db: None)
                        return True
                    await asyncio.sleep(_RETRY_SECS)
        return False

    def _subscribe(self, waiters: _Waiters, if_absent: OpOutcome | None = None) -> None:
        for entry, waiter in waiters:
            if op := self.pending.get(entry.id):
                op.outcome.add_done_callback(partial(_copy_result, waiter))
            else:
                waiter.set_result(if_absent)

    def _on_queued(self, message: Queued, _: Stamp) -> None:
        self._add([outbox_queries.entry_of(row) for row in message.rows])
        self._subscribe(self._unqueued.pop(message.request, ()))

    def _on_finished(self, message: Finished, _: Stamp) -> None:
        for op_id, (name, fields) in message.fates.items():
            if op_id not in self.pending:
                continue
            op = self._remove(op_id)
            outcome = _OUTCOMES[name](**fields)
            if op.on_mined is not None and isinstance(outcome, OpMined):
                op.on_mined()
            if op.is_offered:
                owner = op.operation.payer or ""
                self._unposted.note_outcome(owner, is_posted=isinstance(outcome, OpMined))
            if self._queues is not None:
                self.outcomes[op.operation.kind, name.lower()] += 1
            op.resolve(outcome)

    def _on_loaded(self, stored: Sequence[OutboxEntry]) -> None:
        self._loads += 1
        self._stored_ids = {entry.operation.id: entry.id for entry in stored}
        for op_id in self.pending.keys() - {entry.id for entry in stored}:
            self._remove(op_id).resolve(None)
        self._add(stored)

    def _add(self, entries: Sequence[OutboxEntry]) -> None:
        new = [PendingOp(entry) for entry in entries if entry.id not in self.pending]
        for op in new:
            self.pending[op.entry.id] = op
            self._next_position = max(self._next_position, op.entry.position + 1)
            if op.is_offered:
                self._offer(op)
            elif op.operation.kind == "postAndClaim":
                self.early_claims[op.operation.job_id] += 1
            if self._is_stopping:
                op.resolve(None)
        if self._queues is not None:
            self._queues.put(new)

    def _offer(self, op: PendingOp) -> None:
        post, job_id = op.operation, op.operation.job_id or ""
        # Two processes may each have admitted an order for this job. The first is offered.
        if self.offered.setdefault(job_id, op) is op:
            terms = (outbox_queries.order_in(post), post.blob or "", bool(post.prepaid))
            self._unposted.add(UnpostedOrder(job_id, post.args[1], *terms, post.escrow or 0))

    def _remove(self, op_id: str) -> PendingOp:
        op = self.pending.pop(op_id)
        job_id = op.operation.job_id or ""
        if self.offered.get(job_id) is op:
            del self.offered[job_id]
            self._unposted.remove(job_id)
        elif op.operation.kind == "postAndClaim":
            self.early_claims -= Counter([job_id])
        return op


def _copy_result(target: OutcomeFuture, source: OutcomeFuture) -> None:
    target.set_result(source.result())
