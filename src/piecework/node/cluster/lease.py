"""The one row that says which process leads, and until when. PostgreSQL only."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from sqlalchemy import Connection, insert, select, text, update

from piecework.node.cluster.bus_log import MICROS_NOW
from piecework.node.cluster.tables import lease
from piecework.node.db.database import Database, DatabaseUnavailable

_ACQUIRE = text(
    f"UPDATE lease SET term = term + 1, holder = :holder, report = NULL,"
    f" expires_at = {MICROS_NOW} + :micros"
    f" WHERE expires_at <= {MICROS_NOW} OR holder = :holder RETURNING term"
)
_RENEW = (
    f"UPDATE lease SET expires_at = {MICROS_NOW} + %s, report = %s WHERE term = %s AND holder = %s"
)
_READ = f"SELECT term, holder, report FROM lease WHERE expires_at > {MICROS_NOW}"
# A process that is frozen or cut off in the middle of a write would hold up every other for as
# long as TCP lets it. The server's own idle time-out misses one that stops inside a pipeline.
_END_STALLED_WRITE = """
    SELECT pg_terminate_backend(held.pid)
    FROM pg_locks held JOIN pg_stat_activity session USING (pid)
    WHERE held.locktype = 'advisory' AND held.granted AND held.classid = %s
      AND session.datname = current_database() AND session.usename = current_user
      AND session.wait_event IN ('ClientRead', 'ClientWrite')
      AND session.state_change < clock_timestamp() - make_interval(secs => %s)
      AND EXISTS (
        SELECT FROM pg_locks wanted WHERE NOT wanted.granted
          AND (wanted.database, wanted.classid, wanted.objid)
            = (held.database, held.classid, held.objid))
"""


class Lease(NamedTuple):
    term: int
    holder: str
    report: str | None


def acquire(db: Connection, holder: str, secs: float) -> int | None:
    """Start a new term and return it, if the lease is free or ours. This fences off the last."""
    if db.scalar(select(lease.c.term)) is None:
        db.execute(insert(lease).values(term=0, holder="", expires_at=0))
    term: int | None = db.scalar(_ACQUIRE, {"holder": holder, "micros": int(secs * 10**6)})
    return term


def is_held(db: Connection, term: int, holder: str) -> bool:
    return db.scalar(select(lease.c.term).filter_by(term=term, holder=holder)) is not None


def release(db: Connection, holder: str) -> None:
    db.execute(update(lease).filter_by(holder=holder).values(holder="", expires_at=0))


class LeaseRenewer:
    """Renews the lease on its own connection and thread, so that no long write can starve it."""

    def __init__(self, database: Database, holder: str, lease_secs: float) -> None:
        self._database = database
        self._holder = holder
        self._lease_secs = lease_secs
        self._thread = ThreadPoolExecutor(1, "database-lease")
        self._connection: Any = None

    async def renew(self, term: int | None, report: str | None) -> Lease | None:
        """Renew `term` if it is still ours, and return the lease, or None if it is free."""
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._thread, self._renew, term, report)

    def close(self) -> None:
        self._thread.submit(self._disconnect)
        self._thread.shutdown(wait=False)

    def _renew(self, term: int | None, report: str | None) -> Lease | None:
        import psycopg

        from piecework.node.db.postgres import LOCKS

        try:
            db = self._connection = self._connection or self._database.connect()
            if term is not None:
                db.execute(_RENEW, (int(self._lease_secs * 10**6), report, term, self._holder))
            db.execute(_END_STALLED_WRITE, (LOCKS, 0.8 * self._lease_secs))
            row = db.execute(_READ).fetchone()
        except psycopg.Error as error:
            self._disconnect()
            raise DatabaseUnavailable(type(error).__name__) from None
        return None if row is None else Lease(*row)

    def _disconnect(self) -> None:
        if self._connection is not None:
            self._connection.close()
        self._connection = None
