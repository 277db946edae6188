"""Drops from a restored database the queued work that may have been cancelled since.

After the backup, a caller may have been told that a queued order was rejected, or have cancelled a
batch, and then have ordered the same work again. To carry on from the backup would charge twice.
"""

from typing import NamedTuple

from sqlalchemy import Connection, delete, inspect, update

from piecework.node.batches.batch_queries import RESTORED
from piecework.node.batches.tables import batches
from piecework.node.cluster.tables import bus_messages, lease
from piecework.node.db.database import revision_of
from piecework.node.relay.tables import outbox, sender_journal, unconfirmed

# These only end a job, which the contracts allow once.
_ENDINGS = ("submitAndSettle", "fail", "cancel", "reclaim")


class Withdrawn(NamedTuple):
    operations: int
    batches: int


def drop_stale_work(db: Connection) -> Withdrawn:
    """Drop queued work, without migrating, so that the backup's release can still open it."""
    revision_of(db)
    # Its nonces were used long ago, perhaps by versions that it does not know.
    db.execute(delete(sender_journal))
    for transient in (unconfirmed, lease, bus_messages):
        if inspect(db).has_table(transient.name):
            db.execute(delete(transient))
    dropped = db.execute(delete(outbox).where(outbox.c.kind.not_in(_ENDINGS)))
    db.execute(update(outbox), {"batch": None})
    posting = (batches.c.finished_at.is_(None), batches.c.lines_done < batches.c.total)
    stopped = db.execute(update(batches).where(*posting), {"cut_short": RESTORED})
    return Withdrawn(dropped.rowcount, stopped.rowcount)
