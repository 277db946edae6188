"""The database's half of its pairing with one blob store."""

from typing import NamedTuple

from sqlalchemy import Connection, insert, select, update

from piecework.node.store.schema import blob_store


class Pairing(NamedTuple):
    database_id: str
    store_id: str | None


def read_or_start(db: Connection, new_id: str) -> Pairing:
    if row := db.execute(select(*blob_store.c["database_id", "store_id"])).first():
        return Pairing(*row)
    db.execute(insert(blob_store).values(database_id=new_id))
    return Pairing(new_id, None)


def pair(db: Connection, before: Pairing, store_id: str) -> bool:
    """False if another process has paired the database with another store since `before`."""
    if db.scalar(select(blob_store.c.store_id)) not in (before.store_id, store_id):
        return False
    db.execute(update(blob_store).values(store_id=store_id))
    return True
