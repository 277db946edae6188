"""Chooses the orders that are offered to their providers unposted, and admits their claims."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from piecework.node.admission.validated import ValidatedOp, op_reverted
from piecework.node.admission.waste_limit import WasteLimit
from piecework.node.index_view import IndexView
from piecework.node.market.unposted import UnpostedOrders, slots_of
from piecework.node.relay.offered import MIN_CLAIM_SECS, OFFER_LAPSED, with_claim
from piecework.node.relay.outbox import Outbox
from piecework.node.relay.outbox_queries import Operation, order_in
from piecework.node.relay.outcomes import OpReverted
from piecework.protocol.jobs import FRESHNESS
from piecework.protocol.wire.ops import ClaimOp


@dataclass(eq=False)
class OrderOffering:
    _index: IndexView
    _outbox: Outbox
    _unposted: UnpostedOrders
    _waste: WasteLimit

    async def mark(self, orders: Sequence[ValidatedOp], now: int) -> None:
        """Mark as many as their providers have free slots for. These are not charged as sponsored.

        A job has one offer at most, and copies of an operation are all marked or none is.
        """
        allowed = await self._waste.at_once({op.operation.payer or "" for op in orders})
        for wallet in allowed.keys() & self._unposted.refused_owners.keys():
            allowed[wallet] = min(allowed[wallet], 1)
        by_wallet = Counter(each.owner for each in self._unposted.by_job.values())
        taken = Counter[tuple[int, int]]()
        offered: dict[str | None, str] = {}
        for op in orders:
            post, order, wallet = op.operation, order_in(op.operation), op.operation.payer or ""
            if earlier := self._outbox.offered.get(post.job_id or ""):
                offered[post.job_id] = earlier.operation.id
            elif post.job_id not in offered and not self._outbox.find(post):
                room = self._unposted.room_for(self._index.catalog, order, now)
                if taken[slots_of(order)] < room and by_wallet[wallet] < allowed[wallet]:
                    taken[slots_of(order)] += 1
                    by_wallet[wallet] += 1
                    offered[post.job_id], op.is_offered = post.id, True
            if offered.get(post.job_id) == post.id:
                op.operation, op.charged_to = replace(post, offered=True), None

    def claim(self, op: ClaimOp, provider_id: int, now: int) -> Operation:
        """Return the `postAndClaim` for a claim of an offered order, or raise a 409.

        It is never sent alone: it would claim whatever is posted under that id, on any terms.
        """
        post = self._outbox.offered.get(op.job_id)
        if post is None or order_in(post.operation).designated != provider_id:
            raise op_reverted(OFFER_LAPSED)
        operation = with_claim(post.operation, op.issued_at, op.signature)
        if self._outbox.find(operation):
            return operation
        # A second claim would revert at the relayer's cost, and a run of them hold the order back.
        if (
            self._outbox.early_claims[op.job_id]
            or not self._unposted.by_job[op.job_id].takes_claims
        ):
            raise op_reverted(OFFER_LAPSED)
        if op.issued_at + FRESHNESS < now + MIN_CLAIM_SECS:
            raise op_reverted(OpReverted("StaleOp"))
        return operation
