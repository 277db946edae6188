"""The orders that are offered to their providers before they are posted.

They are in the outbox, which keeps this current in every process. A provider is shown an order's
terms and never its signatures.
"""

import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

from piecework.node.catalog import Catalog
from piecework.node.market.job_queries import OpenJob
from piecework.node.market.leases import OfferLeases
from piecework.protocol.jobs import EARLY_CLAIM_SECS, MAX_BATCH_LINES, Cause, Order, State
from piecework.protocol.wire.jobs import Job

# How long an order waits for its provider's claim, before it is posted alone.
OFFER_SECS = 1.0
# How long it waits if the budget has no room to post it alone. No later claim is taken.
LONGEST_OFFER_SECS = 10.0
# For one provider and model. A worker could not check many more before they lapsed.
MAX_OFFERS = MAX_BATCH_LINES
_OWNERS_REMEMBERED = 100_000


@dataclass(frozen=True)
class UnpostedOrder:
    job_id: str
    owner: str
    order: Order
    task_cid: str
    prepaid: bool
    escrow: int
    offered_at: float = field(default_factory=time.monotonic)

    @property
    def has_lapsed(self) -> bool:
        return time.monotonic() > self.offered_at + OFFER_SECS

    @property
    def takes_claims(self) -> bool:
        return time.monotonic() <= self.offered_at + LONGEST_OFFER_SECS

    def view(self, catalog: Catalog, now: int) -> Job:
        """Return the job as it would be if it were posted now."""
        order, model = self.order, catalog.models.get(self.order.model_id)
        terms = {name: getattr(order, name) for name in Order.__slots__}
        unset = ("provider_id", "completion_tok", "fee", "claimed_at", "posted_block", "charge")
        return Job.model_validate(
            vars(self)
            | terms
            | dict.fromkeys(unset, 0)
            | dict.fromkeys(("result_cid", "fail_code", "fail_detail"))
            | {"state": State.OPEN, "ended_because": Cause.NONE, "posted_at": now}
            | {"fee_bps": catalog.fees.fee_bps, "gas_fee": catalog.fees.gas_fee}
            | {"model": model.name if model else None}
        )


class UnpostedOrders:
    def __init__(
        self, leases: OfferLeases, wake: Callable[[list[tuple[int, int]]], None], *, enabled: bool
    ) -> None:
        self._leases = leases
        self._wake = wake
        self._enabled = enabled
        self.by_job: dict[str, UnpostedOrder] = {}
        self.refused_owners: OrderedDict[str, None] = OrderedDict()
        """Those whose last offered order was never posted, and so took a slot for free."""

    def room_for(self, catalog: Catalog, order: Order, now: int) -> int:
        """Return how many more orders like this one its provider would claim at once."""
        # One that expired on its way would revert, at no cost to its owner.
        if not self._enabled or order.expires_at < now + EARLY_CLAIM_SECS:
            return 0
        if not (free := self._leases.slots_for_unposted(catalog, order)):
            return 0
        offered = {job.job_id for job in self.open_to(*slots_of(order))}
        unleased = offered - self._leases.slots(*slots_of(order)).leases.keys()
        return min(free - len(unleased), MAX_OFFERS - len(offered))

    def open_to(self, model_id: int, provider_id: int) -> list[OpenJob]:
        return [
            OpenJob(job_id, each.order.expires_at, has_container=True)
            for job_id, each in self.by_job.items()
            if slots_of(each.order) == (model_id, provider_id) and not each.has_lapsed
        ]

    def add(self, unposted: UnpostedOrder) -> None:
        self.by_job[unposted.job_id] = unposted
        self._wake([slots_of(unposted.order)])

    def note_outcome(self, owner: str, *, is_posted: bool) -> None:
        self.refused_owners.pop(owner, None)
        if not is_posted:
            self.refused_owners[owner] = None
            if len(self.refused_owners) > _OWNERS_REMEMBERED:
                self.refused_owners.popitem(last=False)

    def remove(self, job_id: str) -> None:
        """End an offer's lease. If the order was posted alone, a new lease tells its provider."""
        if gone := self.by_job.pop(job_id, None):
            key = slots_of(gone.order)
            if self._leases.slots(*key).leases.pop(job_id, None):
                self._wake([key])


def slots_of(order: Order) -> tuple[int, int]:
    """Return the model and the provider whose slot the order would take."""
    return order.model_id, order.designated
