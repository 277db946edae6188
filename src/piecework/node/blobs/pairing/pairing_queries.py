"""The database's half of its pairing with one blob store."""

import hashlib
from pathlib import Path
from typing import NamedTuple

from sqlalchemy import Connection, insert, select, text, update

from piecework.node.blobs.tables import blob_store

_POSTGRES_IDS = text(
    "SELECT system_identifier, pg_database.oid FROM pg_control_system(), pg_database "
    "WHERE datname = current_database()"
)


class Pairing(NamedTuple):
    database_id: str
    store_id: str | None


def read_or_start(db: Connection, new_id: str) -> Pairing:
    if row := db.execute(select(*blob_store.c["database_id", "store_id"])).first():
        return Pairing(*row)
    db.execute(insert(blob_store).values(database_id=new_id))
    return Pairing(new_id, None)


def pair(db: Connection, before: Pairing, store_id: str) -> bool:
    """Record the store. Return False if another process has paired another since `before`."""
    if db.scalar(select(blob_store.c.store_id)) not in (before.store_id, store_id):
        return False
    db.execute(update(blob_store).values(store_id=store_id))
    return True


def location(db: Connection) -> str:
    """Return a digest of what a copy does not share: the file, or the server and its database."""
    if db.dialect.name == "postgresql":
        first, second = db.execute(_POSTGRES_IDS).one()
    else:
        path = Path(db.engine.url.database or "").resolve()
        first, second = path.as_uri(), path.stat().st_ino
    return hashlib.sha256(f"{first} {second}".encode()).hexdigest()


def collections(db: Connection) -> int:
    return int(db.execute(select(blob_store.c.collections)).scalar_one())


def count_collection(db: Connection, at_least: int) -> int:
    counted = max(collections(db) + 1, at_least)
    db.execute(update(blob_store).values(collections=counted))
    return counted
