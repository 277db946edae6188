"""Opens the database, migrates it, and runs queries off the event loop."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import URL, Connection, insert, select
from sqlalchemy.exc import DatabaseError, DBAPIError

from piecework.node.db.backend import DatabaseBackend, DatabaseUnavailable, StoreError
from piecework.node.db.sqlite import Sqlite
from piecework.node.db.tables import deployment

if TYPE_CHECKING:
    import psycopg

    from piecework.node.db.postgres import Postgres

__all__ = ["Database", "DatabaseUnavailable", "StoreError"]

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

_READERS = 4
_SEARCHERS = 2
_CONNECTIONS = _READERS + _SEARCHERS + 1
_ATTEMPTS = 3
_SECS_BETWEEN_WARNINGS = 10


class Database:
    """The node's database. A call is one transaction, and raises DatabaseUnavailable in an outage.

    A read sees one snapshot. Writes run one at a time, also across processes, and are on disk when
    they return. A function may be run again after its transaction was undone.
    """

    def __init__(self, url: str | URL) -> None:
        self._postgres = _postgres_at(str(url)) if is_postgres(url) else None
        self._backend: DatabaseBackend = self._postgres or Sqlite(url, _CONNECTIONS)
        self._readers = ThreadPoolExecutor(_READERS, "database-read")
        self._searchers = ThreadPoolExecutor(_SEARCHERS, "database-search")
        # A queue is fairer than SQLite's busy handler.
        self._writer = ThreadPoolExecutor(1, "database-write")
        self._unreachable_since = (float("-inf"), "")
        self._warned_at = float("-inf")

        self.shared = self._postgres is not None
        """Whether other processes may be using it too."""
        self.fault: str | None = None
        """Why the last write failed, if an outage was the cause."""
        self.failures = 0

    async def open(self, chain_id: int, job_registry: str) -> None:
        """Migrate the database, and check that it belongs to this deployment."""
        try:
            await self.write(migrate)
            await self.write(_bind, chain_id, job_registry)
        except DatabaseError as error:
            reason = self._backend.reason_for(error)
            raise StoreError(f"The node's database cannot be opened: {reason}.") from None

    async def read(
        self, query: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        return await self._run(self._readers, lambda db: query(db, *args, **kwargs))

    async def search(
        self, query: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Run a read that may be slow, in a separate pool so that it delays no order or poll."""
        return await self._run(self._searchers, lambda db: query(db, *args, **kwargs))

    async def write(
        self, change: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        try:
            result = await self._run(self._writer, lambda db: change(db, *args, **kwargs))
        except DatabaseUnavailable as outage:
            self.fault = outage.reason
            raise
        self.fault = None
        return result

    @property
    def conninfo(self) -> dict[str, Any]:
        """libpq's parameters for a shared database, with the password among them."""
        assert self._postgres is not None
        return self._postgres.conninfo

    def connect(self) -> "psycopg.Connection[Any]":
        """Open a dedicated autocommit connection to a shared database. This blocks."""
        assert self._postgres is not None
        return self._postgres.connect()

    def close(self) -> None:
        self._readers.shutdown()
        self._searchers.shutdown()
        self._writer.shutdown()
        self._backend.engine.dispose()

    async def _run(self, threads: ThreadPoolExecutor, work: Callable[[Connection], T]) -> T:
        transact = partial(self._transact, work, threads is self._writer, time.monotonic())
        try:
            return await asyncio.get_running_loop().run_in_executor(threads, transact)
        except DatabaseUnavailable as outage:
            self.failures += 1
            if time.monotonic() >= self._warned_at + _SECS_BETWEEN_WARNINGS:
                self._warned_at = time.monotonic()
                log.warning("%s", outage)
            raise

    def _transact(self, work: Callable[[Connection], T], writing: bool, queued_at: float) -> T:
        backend, attempts = self._backend, 0
        # Or each caller in the queue would wait out a time-out of its own, one after another.
        given_up_at, reason = self._unreachable_since
        if queued_at < given_up_at:
            raise DatabaseUnavailable(reason)

        while True:
            attempts, may_be_committed = attempts + 1, False
            try:
                with backend.engine.begin() as db:
                    backend.begin(db, writing=writing)
                    result = work(db)
                    backend.check_before_commit(db)
                    may_be_committed = writing
                return result
            except DBAPIError as error:
                if not backend.is_outage(error):
                    raise
                reason = backend.reason_for(error)
                if backend.is_unreachable(error):
                    self._unreachable_since = (time.monotonic(), reason)
                is_final = may_be_committed or attempts == _ATTEMPTS
                if is_final or not backend.is_retryable(error):
                    raise DatabaseUnavailable(reason) from None


def is_postgres(url: str | URL) -> bool:
    return isinstance(url, str) and url.startswith(("postgresql://", "postgres://"))


async def require_state_moved(url: str | None, folder: Path) -> None:
    """Reject an empty PostgreSQL database for a node whose state is still in its `folder`.

    The node would start, without its paid results and its queue. The database stays untouched, so
    that `restore` can fill it.
    """
    file = folder / "node.db"
    if url is None or not is_postgres(url) or not await asyncio.to_thread(file.exists):
        return
    # `Database.open` reports a database that cannot be read.
    with closing(Database(url)) as database, suppress(DatabaseError):
        if await database.read(revision_of) is None:
            raise StoreError(
                f"That database is empty, and this node's state is in {file}. Move it there with "
                "`piecework backup` and `piecework restore --database`. To start without its "
                "results and queued work, move the file away."
            )


def _postgres_at(url: str) -> "Postgres":
    try:
        from piecework.node.db.postgres import Postgres
    except ImportError:
        raise StoreError(
            "PostgreSQL needs psycopg. Install piecework with its extra `postgres`, as in "
            "pip install '.[postgres]' in a clone."
        ) from None
    return Postgres(url, _CONNECTIONS)


def allow_long_statements(db: Connection) -> None:
    """Raise the statement timeout for this transaction, whose work grows with all history."""
    if db.dialect.name == "postgresql":
        from piecework.node.db import postgres

        postgres.allow_long_statements(db)


def known_revisions() -> list[str]:
    """Return the ids of the migrations, newest first."""
    return [each.revision for each in ScriptDirectory.from_config(_alembic()).walk_revisions()]


def _alembic(db: Connection | None = None) -> Config:
    config = Config(attributes={"connection": db})
    config.set_main_option("script_location", f"{__package__}:migrations")
    return config


def revision_of(db: Connection) -> str | None:
    """Return the stored revision, or None for an empty database. Raise if it is too new."""
    stored = MigrationContext.configure(db).get_current_revision()
    if stored is not None and stored not in known_revisions():
        raise StoreError(
            f"The node's database has format {stored}, from a newer piecework. Upgrade piecework."
        )
    return stored


def migrate(db: Connection, revision: str = "head") -> None:
    revision_of(db)
    allow_long_statements(db)
    command.upgrade(_alembic(db), revision)


def _bind(db: Connection, chain_id: int, job_registry: str) -> None:
    bound = db.execute(select(deployment)).first()
    if bound is None:
        db.execute(insert(deployment).values(chain_id=chain_id, job_registry=job_registry))
    else:
        check_deployment((bound.chain_id, bound.job_registry), chain_id, job_registry)


def check_deployment(bound: tuple[int, str], chain_id: int, job_registry: str) -> None:
    """Raise unless `bound`, the stored chain id and registry, is this deployment."""
    if bound != (chain_id, job_registry):
        raise StoreError(
            f"The node's database belongs to registry {bound[1]} on chain "
            f"{bound[0]}, not {job_registry} on chain {chain_id}. Use another --dir or "
            "--database."
        )


def sqlite_url(path: Path) -> URL:
    return URL.create("sqlite", database=str(path))
