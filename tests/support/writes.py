"""The parts of a running node that the tests of its write path watch or adjust."""

from operator import attrgetter


def _part(path):
    return property(attrgetter(f"_node.inner.{path}"))


class WritePath:
    """Follows the node across restarts and changes of term."""

    def __init__(self, node):
        self._node = node

    database = _part("database")
    blobs = _part("blobs")
    collect_blobs = _part("collect_blobs")
    election = _part("election")
    sync = _part("sync")
    wakeups = _part("wakeups")
    index = _part("index")
    leases = _part("leases")
    follower = _part("leader.follower")
    limits = _part("limits")
    readiness = _part("probe.check")
    rates = _part("signer_rates")
    loss_limit = _part("loss_limit")
    orders = _part("order_admission")
    outbox = _part("outbox")
    pool = _part("leader.pool")
    simulator = _part("leader.simulator")

    def age_transactions(self, addresses, secs):
        """Make the unmined transactions of the one key among `addresses` that much older."""
        (key,) = [key for key in self.pool._keys if key.sender.address in addresses]
        key.turns.update({batch: at - secs for batch, at in key.turns.items()})
