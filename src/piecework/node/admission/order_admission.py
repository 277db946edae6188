"""Admits orders against their owners' funds, so that no two requests spend the same funds."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from sqlalchemy import Connection

from piecework.chain.rpc.clock import ChainClock
from piecework.node.admission.funds import FundingSources, FundsChecker, merged, without_funds
from piecework.node.admission.offering import OrderOffering
from piecework.node.admission.queueing import Admissions, Enqueuer, Rejections
from piecework.node.admission.sponsored_gas import GasSponsor
from piecework.node.admission.validated import ValidatedOp
from piecework.node.cluster.sync_status import SyncStatus
from piecework.node.db.database import Database
from piecework.node.errors import database_unavailable
from piecework.node.relay.outbox_queries import Operation
from piecework.protocol.wire.base import MAX_OPS


@dataclass(eq=False)
class _Turn:
    """One request's orders, waiting for the lock."""

    orders: list[ValidatedOp]
    funds: FundingSources
    is_final: bool = False
    """Unless it is, a shortfall rejects nothing and defers the whole request."""
    short: Sequence[ValidatedOp] = ()
    admitted: Admissions = field(default_factory=dict)

    @property
    def is_deferred(self) -> bool:
        return bool(self.short) and not self.is_final


@dataclass(eq=False)
class OrderAdmission:
    _database: Database
    _clock: ChainClock
    _sync: SyncStatus
    _funds: FundsChecker
    _sponsor: GasSponsor
    _enqueuer: Enqueuer
    _offering: OrderOffering
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    waiting: dict[_Turn, None] = field(default_factory=dict)

    async def admit(self, orders: list[ValidatedOp]) -> Admissions:
        """Queue the orders that are funded and sponsored, and reject the rest."""
        # It is probably its wallet's only order, and then a payment that simulates is enough.
        is_lone = len(orders) == 1 and not orders[0].operation.prepaid and self._enqueuer.is_idle
        funds = await self._funds.read(orders, exactly=not is_lone)
        # Wallets are free, so those that cannot pay at all must not hold up the others.
        rejected = without_funds(orders, funds)
        rejected |= await self._enqueuer.store_large([op for op in orders if op not in rejected])
        if not (orders := [op for op in orders if op not in rejected]):
            return {**rejected}

        turn = await self._take(_Turn(orders, funds))
        if turn.is_deferred and is_lone:
            funds = await self._funds.read_wallet(orders[0])
            if limited := without_funds(orders, funds):
                return {**limited}
            turn = await self._take(_Turn(orders, funds))
        if turn.is_deferred:
            # A claim that the index has yet to see is counted both as spent and as open.
            await self._sync.catch_up()
            funds = merged([funds, await self._funds.read_as_indexed(turn.short)])
            turn = await self._take(_Turn(orders, funds, is_final=True))
        return {**rejected, **turn.admitted}

    async def _take(self, turn: _Turn) -> _Turn:
        """Wait for the lock. Its holder admits those behind it too, so they share a transaction."""
        self.waiting[turn] = None
        try:
            async with self.lock:
                if turn in self.waiting:
                    group = self._group_led_by(turn)
                    await self._admit_together(group)
                    for each in group:
                        self.waiting.pop(each, None)
        finally:
            self.waiting.pop(turn, None)
        return turn

    def _group_led_by(self, first: _Turn) -> list[_Turn]:
        # A batch's run is cancelled when its term ends, perhaps with a commit in doubt.
        if first.orders[0].term:
            return [first]
        behind = [turn for turn in self.waiting if turn is not first]
        totals = accumulate(len(turn.orders) for turn in behind)
        room = MAX_OPS - len(first.orders)
        return [first, *(turn for turn, total in zip(behind, totals, strict=True) if total <= room)]

    async def _admit_together(self, group: list[_Turn]) -> None:
        funds, now = merged(turn.funds for turn in group), await self._clock.recent()
        orders = [op for turn in group for op in turn.orders]
        rejected: Rejections = {}

        def check(db: Connection) -> set[Operation]:
            """Return what is not to be queued: the rejected orders, and deferred requests'."""
            # On its second run, `orders` and `group` hold only what has passed so far.
            short = self._rejections(db, orders, funds, now)
            rejected.update(short)
            for turn in group:
                turn.short = [op for op in turn.orders if op in short]
            deferred = [op for turn in group if turn.is_deferred for op in turn.orders]
            return {op.operation for op in (*short, *deferred)}

        excluded = await self._database.read(check)
        if not (group := [turn for turn in group if not turn.is_deferred]):
            return
        orders = [op for op in orders if op.operation not in excluded]
        await self._offering.mark(orders, now)
        rejected |= await self._sponsor.charge(orders)
        orders = [op for op in orders if op not in rejected]
        # The lock is this process's alone, so with others the check is repeated within the write.
        queued = await self._enqueuer.enqueue(orders, check if self._database.shared else None)
        for turn in group:
            if not turn.is_deferred:
                turn.admitted = {op: rejected.get(op) or queued[op] for op in turn.orders}

    def _rejections(
        self, db: Connection, orders: list[ValidatedOp], funds: FundingSources, now: int
    ) -> Rejections:
        """Return the orders to reject: underfunded ones, and those of a leader without its lease.

        A later leader may already have reported such a batch line as never posted.
        """
        ended = {term for term in {op.term for op in orders} if term and not term.holds_lease(db)}
        late = {op: database_unavailable() for op in orders if op.term in ended}
        return late | self._funds.shortfalls(
            db, [op for op in orders if op not in late], funds, now
        )
