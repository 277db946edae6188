"""Watches each mined batch until it is final, and queues again the lines that a reorg has lost.

A sender repeats an undone transaction by itself. But on the new fork it may come too late, or ahead
of another key's that it depended on, and then it reverts or skips lines.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from sqlalchemy import Connection

from piecework.chain.abi.events import Event
from piecework.chain.tx.journal import TxReceipt
from piecework.node.cluster.election import LeaderTerm
from piecework.node.relay import outbox_queries
from piecework.node.relay.calls import skipped_lines
from piecework.node.relay.offered import post_in
from piecework.node.relay.outbox import Outbox, Queued
from piecework.node.relay.outbox_queries import OutboxEntry, Unconfirmed
from piecework.node.relay.sender_pool import SenderPool

log = logging.getLogger(__name__)


@dataclass(eq=False)
class ReorgWatch:
    _term: LeaderTerm
    _outbox: Outbox
    _senders: SenderPool
    _events_in: Callable[[TxReceipt], list[Event]]

    async def until_final(self, sent: Unconfirmed) -> None:
        while any(sent.lines):
            receipt = await self._senders.confirmed(sent.batch)
            if lost := self._lost(sent, receipt):
                log.warning(
                    "A reorg undid %d operations reported as mined: trying again.", len(lost)
                )
                await self._senders.until_restored()
                lines = [None if line in lost else e for line, e in enumerate(sent.lines)]
                sent = Unconfirmed(sent.batch, lines)
                await self.queue_again([*lost.values()], partial(_replace, rest=sent))
            elif receipt is None or await self._senders.becomes_final(sent.batch, receipt):
                break
        await self._term.write(outbox_queries.remove_unconfirmed, sent.batch)
        await self._senders.forget(sent.batch, is_finished=True)

    async def queue_again(
        self, entries: Sequence[OutboxEntry], also: Callable[[Connection], None] | None = None
    ) -> None:
        """Queue operations whose callers have had their response. `also` joins the write."""
        # An early claim may have gone stale by now, and then its order is posted alone.
        posts = [
            entry._replace(operation=post_in(entry.operation))
            for entry in entries
            if entry.operation.kind == "postAndClaim"
        ]
        again = [e._replace(id=self._outbox.id_of(e.operation)) for e in (*posts, *entries)]

        def add(db: Connection) -> Queued:
            if also is not None:
                also(db)
            return Queued("", outbox_queries.add(db, again))

        await self._term.write_and_publish(add)
        for entry in again:
            if op := self._outbox.pending.get(entry.id):
                op.is_acknowledged = True

    def _lost(self, sent: Unconfirmed, receipt: TxReceipt | None) -> dict[int, OutboxEntry]:
        mined = {line: entry for line, entry in enumerate(sent.lines) if entry is not None}
        if receipt is None or not receipt.success:
            return mined
        events, kinds = self._events_in(receipt), {e.operation.kind for e in mined.values()}
        skipped = {kind: skipped_lines(kind, events) for kind in kinds}
        return {line: e for line, e in mined.items() if line in skipped[e.operation.kind]}


def _replace(db: Connection, rest: Unconfirmed) -> None:
    outbox_queries.remove_unconfirmed(db, rest.batch)
    outbox_queries.add_unconfirmed(db, rest)
