"""Shares a batch's lines among the providers that have spare capacity."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import groupby

from piecework.node.catalog import Catalog
from piecework.node.market.leases import OfferLeases
from piecework.protocol.wire.batches import (
    WINDOW_SECS,
    Plan,
    PlanEntry,
    PlannedEntry,
    PlanRequest,
    Share,
)
from piecework.protocol.wire.orders import Candidate, Probe


def plan_for(
    request: PlanRequest, catalog: Catalog, leases: OfferLeases, workloads: Counter[int]
) -> Plan:
    spare = Counter({p.id: p.capacity for p in catalog.providers.values()}) - workloads
    planned = []
    for entry in request.models:
        probe = Probe(
            model_id=entry.model_id,
            sla_secs=WINDOW_SECS[request.completion_window],
            units_in=0,
            units_out=0,
            max_rate_in=entry.max_rate_in,
            max_rate_out=entry.max_rate_out,
        )
        shares = allocate(entry, leases.live_offers(catalog, probe), spare)
        spare -= Counter({share.provider_id: share.lines for share in shares})
        planned.append(PlannedEntry(model_id=entry.model_id, lines=entry.lines, allocation=shares))
    return Plan(plan=planned)


def allocate(
    entry: PlanEntry, offers: Sequence[Candidate], spare: Mapping[int, int]
) -> list[Share]:
    """Fill the cheapest providers first, and equals evenly as far as their capacity goes."""

    def cost(offer: Candidate) -> int:
        return offer.rate_in * entry.units_in + offer.rate_out * entry.units_out

    allowed = [o for o in offers if entry.providers is None or o.provider_id in entry.providers]
    shares, left = [], entry.lines
    for _, equals in groupby(sorted(allowed, key=cost), key=cost):
        # The smallest go first, so that what they cannot take is shared among the rest.
        waiting = sorted(equals, key=lambda offer: spare.get(offer.provider_id, 0))
        for served, offer in enumerate(waiting):
            if lines := min(spare.get(offer.provider_id, 0), left // (len(waiting) - served)):
                shares.append(Share(**dict(offer), lines=lines))
                left -= lines
    return shares
