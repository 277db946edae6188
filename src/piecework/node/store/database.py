"""Opens the database, migrates it, and runs queries off the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import URL, Connection, Engine, create_engine, event, insert, select
from sqlalchemy.exc import DatabaseError

from piecework.node.store import schema
from piecework.protocol.errors import PieceworkError

P = ParamSpec("P")
T = TypeVar("T")

_READERS = 4
_SEARCHERS = 2


class StoreError(PieceworkError):
    """The database cannot be used."""


class Database:
    """Each call is one transaction. A write is on disk when it returns."""

    def __init__(self, url: str | URL) -> None:
        self._engine = _create_engine(url)
        self._readers = ThreadPoolExecutor(_READERS, "database-read")
        self._searchers = ThreadPoolExecutor(_SEARCHERS, "database-search")
        # SQLite takes one writer at a time, and a queue is fairer than its busy handler.
        self._writer = ThreadPoolExecutor(1, "database-write")

    async def open(self, chain_id: int, job_registry: str) -> None:
        try:
            await self.write(migrate)
            await self.write(_bind, chain_id, job_registry)
        except DatabaseError as error:
            raise StoreError(f"The node's database cannot be opened: {error.orig}.") from None

    async def read(
        self, query: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        return await self._run(self._readers, lambda db: query(db, *args, **kwargs))

    async def search(
        self, query: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """A read that may be slow. These queue apart, so that they hold up no order or poll."""
        return await self._run(self._searchers, lambda db: query(db, *args, **kwargs))

    async def write(
        self, change: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        return await self._run(self._writer, lambda db: change(db, *args, **kwargs))

    def close(self) -> None:
        self._readers.shutdown()
        self._searchers.shutdown()
        self._writer.shutdown()
        self._engine.dispose()

    async def _run(self, threads: ThreadPoolExecutor, work: Callable[[Connection], T]) -> T:
        def transact() -> T:
            with self._engine.begin() as db:
                return work(db)

        return await asyncio.get_running_loop().run_in_executor(threads, transact)


def _create_engine(url: str | URL) -> Engine:
    engine = create_engine(url, pool_size=_READERS + _SEARCHERS + 1, hide_parameters=True)

    @event.listens_for(engine, "connect")
    def configure(connection: Any, _record: Any) -> None:
        # The driver would start transactions late, and never for a read or for DDL.
        connection.isolation_level = None
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA synchronous = FULL")
        # Job ids are random, so each commit rewrites pages all over their index. A longer log
        # copies each of them into the database less often.
        connection.execute("PRAGMA wal_autocheckpoint = 10000")

    @event.listens_for(engine, "begin")
    def begin(db: Connection) -> None:
        db.exec_driver_sql("BEGIN")

    return engine


def migrate(db: Connection) -> None:
    config = Config(attributes={"connection": db})
    config.set_main_option("script_location", f"{__package__}:migrations")
    stored = MigrationContext.configure(db).get_current_revision()
    known = {script.revision for script in ScriptDirectory.from_config(config).walk_revisions()}
    if stored is not None and stored not in known:
        raise StoreError(
            f"The node's database has format {stored}, from a newer piecework. Upgrade piecework."
        )
    command.upgrade(config, "head")


def _bind(db: Connection, chain_id: int, job_registry: str) -> None:
    bound = db.execute(select(schema.deployment)).first()
    if bound is None:
        db.execute(insert(schema.deployment).values(chain_id=chain_id, job_registry=job_registry))
    elif tuple(bound) != (chain_id, job_registry):
        raise StoreError(
            f"The node's database belongs to registry {bound.job_registry} on chain "
            f"{bound.chain_id}, not {job_registry} on chain {chain_id}. Use another --dir."
        )


def sqlite_url(path: Path) -> URL:
    return URL.create("sqlite", database=str(path))
