"""The database as a file, for one process."""

import sqlite3
from typing import Any

from sqlalchemy import URL, Connection, create_engine, event
from sqlalchemy.exc import DBAPIError

_OUTAGES = {
    *(sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_READONLY),
    *(sqlite3.SQLITE_BUSY, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_NOMEM),
}


class Sqlite:
    def __init__(self, url: str | URL, connections: int) -> None:
        # The connection that was used last has the statements prepared and the pages cached.
        self.engine = create_engine(
            url, pool_size=connections, pool_use_lifo=True, hide_parameters=True
        )
        event.listen(self.engine, "connect", _configure)

    def begin(self, db: Connection, *, writing: bool) -> None:
        db.exec_driver_sql("BEGIN IMMEDIATE" if writing else "BEGIN")

    def check_before_commit(self, db: Connection) -> None:
        pass

    def reason_for(self, error: DBAPIError) -> str:
        return str(error.orig)

    def is_outage(self, error: DBAPIError) -> bool:
        # The higher bits only tell one kind of I/O error from another.
        return getattr(error.orig, "sqlite_errorcode", 0) & 0xFF in _OUTAGES

    def is_retryable(self, error: DBAPIError) -> bool:
        return False

    def is_unreachable(self, error: DBAPIError) -> bool:
        return False


def _configure(connection: sqlite3.Connection, _record: Any) -> None:
    # The driver would start transactions late, and never for a read or for DDL.
    connection.isolation_level = None
    connection.execute("PRAGMA journal_mode = WAL")
    connection.execute("PRAGMA synchronous = FULL")
    # Job ids are random, so each commit rewrites pages all over their index. A longer log
    # copies each of them into the database less often.
    connection.execute("PRAGMA wal_autocheckpoint = 10000")
    # A write may hold 16 MB of pages, so that a run of blocks logs each of them once.
    connection.execute("PRAGMA cache_spill = 4000")
