"""Finishes the closes that payers have requested, so that they need not come back."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass, field

from piecework.chain.errors import ChainError
from piecework.chain.rpc.clock import ChainClock
from piecework.node.channels import channel_queries
from piecework.node.channels.operations import channel_ids_of, close_operation
from piecework.node.cluster.election import LeaderTerm
from piecework.node.relay.outbox import Outbox

# A token that has frozen the payer makes a close revert, for as long as it likes.
_RETRY_SECS = 60


@dataclass(eq=False)
class ChannelCloser:
    """Runs in the leader."""

    _term: LeaderTerm
    _clock: ChainClock
    _outbox: Outbox
    _interval: float
    _tried_at: dict[str, float] = field(default_factory=dict)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(self._interval)
            with suppress(ChainError):
                await self._queue_due()

    async def _queue_due(self) -> None:
        due_at = await self._term.read(channel_queries.next_closing)
        if due_at is None or due_at > (now := await self._clock.now()):
            return
        due = await self._term.read(channel_queries.closing, now)
        since = time.monotonic() - _RETRY_SECS
        self._tried_at = {key: at for key, at in self._tried_at.items() if at > since}
        # A claim that an outage has held up goes first.
        busy = {key for op in self._outbox.pending.values() for key in channel_ids_of(op.operation)}
        due = [row for row in due if row.id not in busy and row.id not in self._tried_at]
        self._tried_at |= {row.id: time.monotonic() for row in due}
        await self._outbox.accept([close_operation(row.id, row.config) for row in due])
