"""Keeps a cancelled or handed-back job from being served after a reorg.

Its client may have ordered the same work again, and would pay twice. So the signed ending is held
for as long as the contract accepts it. Meanwhile the node refuses whatever could take its place,
and sends it again whenever the index shows that the job needs it.
"""

import asyncio
import logging
import time
import uuid
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from sqlalchemy import Connection

from piecework.chain.abi.events import Event
from piecework.node.cluster.election import LeaderTerm
from piecework.node.db.bulk import chunks
from piecework.node.market import job_queries
from piecework.node.relay import outbox_queries
from piecework.node.relay.outbox import Outbox
from piecework.node.relay.outbox_queries import OutboxEntry, Unconfirmed
from piecework.node.relay.outcomes import OpMined, OpOutcome, OpReverted
from piecework.node.relay.pending import PendingOp
from piecework.protocol.ids import to_hex
from piecework.protocol.jobs import FRESHNESS, State

log = logging.getLogger(__name__)

CHECK_SECS = 2.0
# Begins the name of a row in `unconfirmed` that is no transaction's.
HELD = "held:"
# The owner was checked on admission, so a reorg has taken the job, which may come back.
_JOB_IS_MISSING = OpReverted("NotTheOwner")
_APPLIES_TO = {"cancel": State.OPEN, "fail": State.CLAIMED}
_RULED_OUT_BY = {
    "claim": ("cancel", OpReverted("NotOpen")),
    "postAndClaim": ("cancel", OpReverted("NotOpen")),
    "submitAndSettle": ("fail", OpReverted("NotClaimed")),
}


@dataclass(eq=False)
class HeldEndings:
    _term: LeaderTerm
    _outbox: Outbox
    _queue_again: Callable[[Sequence[OutboxEntry]], Awaitable[None]]
    _stale_at: dict[str, int] = field(default_factory=dict)
    """By row."""
    _entries: dict[tuple[str, str], OutboxEntry] = field(default_factory=dict)
    """By kind and job."""

    async def select(
        self, outcomes: Mapping[PendingOp, OpOutcome], events: Iterable[Event]
    ) -> Unconfirmed | None:
        """Return the row that holds the endings among these outcomes, if there are any."""
        ended = {to_hex(event.args["jobId"]) for event in events if event.name == "Ended"}
        entries = [
            op.entry
            for op, outcome in outcomes.items()
            if (op.operation.kind, outcome) == ("cancel", _JOB_IS_MISSING)
            or (
                op.operation.kind in _APPLIES_TO
                and isinstance(outcome, OpMined)
                and _job_of(op.entry) in ended
            )
        ]
        if entries and entries[0].operation.kind == "fail":
            # An open order may go to another provider after a reorg, who must be paid for it.
            rows = await self._term.read(job_queries.by_id, [*map(_job_of, entries)])
            designated = {job_id for job_id, row in rows.items() if row.designated}
            entries = [entry for entry in entries if _job_of(entry) in designated]
        entries = [entry for entry in entries if not self._holds(entry)]
        return Unconfirmed(HELD + uuid.uuid4().hex, entries) if entries else None

    def hold(self, row: Unconfirmed) -> None:
        entries = list(filter(None, row.lines))
        self._stale_at[row.batch] = max(map(_stale_at, entries))
        for entry in entries:
            key = (entry.operation.kind, _job_of(entry))
            self._entries[key] = max(entry, self._entries.get(key, entry), key=_stale_at)

    def refusals(self, ops: Iterable[PendingOp]) -> dict[PendingOp, OpReverted]:
        """Return those that a held ending rules out, each with the revert that it would cause."""
        refused = {}
        for op in ops if self._entries else ():
            if rule := _RULED_OUT_BY.get(op.operation.kind):
                ending, revert = rule
                if (ending, _job_of(op.entry)) in self._entries:
                    refused[op] = revert
        return refused

    async def run(self) -> None:
        while True:
            await asyncio.sleep(CHECK_SECS)
            await self._drop_stale()
            idle = [e for e in self._entries.values() if not self._outbox.find(e.operation)]
            if idle and (undone := await self._term.read(_undone, idle)):
                log.warning("A reorg undid the ending of %d jobs: sending it again.", len(undone))
                await self._queue_again(undone)

    def _holds(self, entry: OutboxEntry) -> bool:
        held = self._entries.get((entry.operation.kind, _job_of(entry)))
        return held is not None and _stale_at(held) >= _stale_at(entry)

    async def _drop_stale(self) -> None:
        now = time.time()
        self._entries = {key: e for key, e in self._entries.items() if _stale_at(e) >= now}
        for name in [name for name, stale_at in self._stale_at.items() if stale_at < now]:
            del self._stale_at[name]
            await self._term.write(outbox_queries.remove_unconfirmed, name)


def _undone(db: Connection, entries: Sequence[OutboxEntry]) -> list[OutboxEntry]:
    states = {
        job_id: row.state
        for some in chunks([*map(_job_of, entries)])
        for job_id, row in job_queries.progress_by_id(db, some).items()
    }
    return [e for e in entries if states.get(_job_of(e)) == _APPLIES_TO[e.operation.kind]]


def _job_of(entry: OutboxEntry) -> str:
    return entry.operation.job_id or to_hex(entry.operation.args[0])


def _stale_at(ending: OutboxEntry) -> int:
    _, issued_at, _ = ending.operation.args
    return int(issued_at) + FRESHNESS
