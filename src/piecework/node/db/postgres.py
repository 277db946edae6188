"""The database on a PostgreSQL server, which several processes may share."""

import re
import time
from collections.abc import Generator
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import TransactionStatus
from sqlalchemy import Connection, create_engine
from sqlalchemy.dialects import registry
from sqlalchemy.exc import DBAPIError

from piecework.node.db.backend import StoreError

STATEMENT_SECS = 30
LONG_STATEMENT_SECS = 3_600
# The server ends a statement that overruns. If it has said nothing by this much later, it is gone.
SILENCE_SECS = 5
# A process that freezes in the middle of a write holds up the others for this long.
IDLE_WRITE_SECS = 15

# The first half of each of our advisory locks' keys.
LOCKS = 0x70776B

# The URL may give others.
_CONNECTION_DEFAULTS = {
    "connect_timeout": 5,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "keepalives_count": 3,
    "tcp_user_timeout": 11_000,
    "target_session_attrs": "read-write",
    "fallback_application_name": "piecework",
}
_SESSION = """
    SET statement_timeout = {statement_ms};
    SET idle_in_transaction_session_timeout = '60s';
    SET tcp_keepalives_idle = 3;
    SET tcp_keepalives_interval = 1;
    SET tcp_keepalives_count = 3;
    SET jit = off;
    SET random_page_cost = 1.1;
    SELECT set_config('synchronous_commit', 'on', false)
    WHERE current_setting('synchronous_commit') = 'off'
"""
_BEGIN_READING = "BEGIN ISOLATION LEVEL REPEATABLE READ"
# Writers take turns, as they do on SQLite, so none can act on what another is changing. Each
# statement after the lock takes a new snapshot, which has the work of the writer before.
_BEGIN_WRITING = """
    BEGIN ISOLATION LEVEL READ COMMITTED;
    SET LOCAL idle_in_transaction_session_timeout = {idle_ms};
    SELECT pg_advisory_xact_lock({locks}, 1)
"""
_CONFLICTS = (psycopg.errors.DeadlockDetected, psycopg.errors.SerializationFailure)
_OUTAGES = (psycopg.OperationalError, psycopg.errors.ReadOnlySqlTransaction)
_TOO_LARGE = "54"

registry.register("postgresql.piecework", f"{__package__}.dialect", "LikeSqlite")


class _Unreachable(psycopg.OperationalError):
    """The server could not be reached, or has fallen silent."""


class _Connection(psycopg.Connection[Any]):
    """A connection that times out if the server keeps it open and never responds."""

    statement_secs: float

    def wait(self, gen: Generator[Any, Any, Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return super().wait(self._in_time(gen), *args, **kwargs)
        except _Unreachable:
            self.pgconn.finish()
            raise

    def _in_time(self, exchange: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        # The driver resumes an exchange several times a second, even when nothing has come.
        deadline = time.monotonic() + self.statement_secs + SILENCE_SECS
        try:
            awaited = next(exchange)
            while time.monotonic() < deadline:
                awaited = exchange.send((yield awaited))
        except StopIteration as end:
            return end.value
        raise _Unreachable("the server does not answer")


class Postgres:
    def __init__(self, url: str, connections: int) -> None:
        self.conninfo: dict[str, Any] = _CONNECTION_DEFAULTS | _parse(url)
        self.conninfo["client_encoding"] = "UTF8"
        self.engine = create_engine(
            "postgresql+piecework://",
            creator=self.connect,
            pool_size=connections,
            hide_parameters=True,
            use_native_hstore=False,
        )

    def connect(self) -> psycopg.Connection[Any]:
        try:
            # No statement is prepared: which index is right depends on the values.
            connection = _Connection.connect(
                **self.conninfo, autocommit=True, prepare_threshold=None
            )
        except psycopg.OperationalError as error:
            raise _Unreachable(_one_line(error)) from None
        connection.statement_secs = STATEMENT_SECS
        if (encoding := connection.info.parameter_status("server_encoding")) != "UTF8":
            connection.close()
            raise StoreError(
                f"The node's database has the encoding {encoding}, which cannot hold every text. "
                "Create it with ENCODING 'UTF8'."
            )
        connection.execute(_SESSION.format(statement_ms=round(1000 * STATEMENT_SECS)))
        return connection

    def begin(self, db: Connection, *, writing: bool) -> None:
        _driver(db).statement_secs = STATEMENT_SECS
        begin = _BEGIN_WRITING if writing else _BEGIN_READING
        db.exec_driver_sql(begin.format(idle_ms=round(1000 * IDLE_WRITE_SECS), locks=LOCKS))

    def check_before_commit(self, db: Connection) -> None:
        # The server would respond to COMMIT by rolling back, and report no error.
        if _driver(db).info.transaction_status is TransactionStatus.INERROR:
            raise RuntimeError("A transaction went on after one of its statements had failed.")

    def reason_for(self, error: DBAPIError) -> str:
        assert isinstance(error.orig, psycopg.Error)
        return error.orig.diag.message_primary or _one_line(error.orig)

    def is_outage(self, error: DBAPIError) -> bool:
        if (getattr(error.orig, "sqlstate", None) or "").startswith(_TOO_LARGE):
            return False
        return error.connection_invalidated or isinstance(error.orig, _OUTAGES)

    def is_retryable(self, error: DBAPIError) -> bool:
        # A connection that the server closed while it lay in the pool fails on its next use.
        is_stale = error.connection_invalidated and not self.is_unreachable(error)
        return is_stale or isinstance(error.orig, _CONFLICTS)

    def is_unreachable(self, error: DBAPIError) -> bool:
        return isinstance(error.orig, _Unreachable)


def allow_long_statements(db: Connection) -> None:
    _driver(db).statement_secs = LONG_STATEMENT_SECS
    db.exec_driver_sql(f"SET LOCAL statement_timeout = '{LONG_STATEMENT_SECS}s'")


def _driver(db: Connection) -> _Connection:
    connection = db.connection.driver_connection
    assert isinstance(connection, _Connection)
    return connection


def _parse(url: str) -> dict[str, Any]:
    """Return the URL's parameters, or raise an error that cannot leak the password.

    libpq quotes what it cannot parse, and takes the end of an unescaped password for a host.
    """
    unusable = StoreError(
        "The database's URL must be postgresql://USER:PASSWORD@HOST:PORT/NAME, with any of "
        "libpq's parameters after it. In the password, write @ as %40, / as %2F and % as %25."
    )
    if re.search("[@/].*@", url.partition("://")[2]):
        raise unusable
    try:
        given = conninfo_to_dict(url)
    except (psycopg.Error, UnicodeError):
        raise unusable from None
    if not re.fullmatch("[0-9,]*", str(given.get("port", ""))):
        raise unusable
    return given


def _one_line(error: psycopg.Error) -> str:
    return str(error).partition("\n")[0].rstrip(".")
