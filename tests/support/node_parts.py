"""The parts of a running node that tests may watch or adjust. Only this file knows their paths."""

from operator import attrgetter


def _part(path):
    return property(attrgetter(f"inner.{path}"))


class NodeParts:
    """A base for `NodeUnderTest`. Each part follows the node across restarts."""

    settings = _part("settings")
    domains = _part("domains")
    relayer_address = _part("relayer_address")
    rpc = _part("rpc")
    clock = _part("clock")
    database = _part("database")
    blobs = _part("blobs")
    collect_blobs = _part("collect_blobs")
    escrow_keys = _part("escrow_keys")

    catalog = _part("index.catalog")
    block = _part("index.block")
    rollbacks = _part("index.rollbacks")
    status = _part("sync.status")

    bus = _part("bus")
    election = _part("election")
    leader = _part("leader")
    wakeups = _part("wakeups")
    provider_slots = _part("leases.slots")

    outbox = _part("outbox")
    reserve = _part("reserve")
    order_admission = _part("order_admission")
    limits = _part("limits")
    signer_rates = _part("signer_rates")
    health = _part("health")
    metrics = _part("metrics")

    @property
    def is_committing_operations(self):
        """Whether the outbox is in the middle of the write that queues some operations."""
        return bool(self.outbox._unqueued)

    def bus_paused(self):
        """Return an async context in which this process receives no message."""
        return self.bus._sync_lock
