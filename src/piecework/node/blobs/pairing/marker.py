"""Pairs one store with one database, by a file in the first and a row in the second.

A collector deletes what its own database has no use for. So a store must not serve two databases,
and the processes of one database must not each have a store. Neither half names a path, so both
can be moved, or restored from a backup.
"""

import io
import uuid
from typing import Literal

from pydantic import BaseModel

from piecework.node.blobs.pairing import pairing_queries
from piecework.node.blobs.pairing.deletion_claim import DeletionGuard
from piecework.node.blobs.store.base import MARKER, BlobStore, BlobsUnavailable, read_json
from piecework.node.db.database import Database, StoreError

_OVERRIDE = "start once with PIECEWORK_ADOPT_BLOBS=true."


class Marker(BaseModel, frozen=True):
    version: Literal[1] = 1
    store_id: str
    database_id: str


async def read_marker(store: BlobStore) -> Marker | None:
    return await read_json(store, MARKER, Marker)


def mismatch(
    store: BlobStore, marker: Marker | None, pairing: pairing_queries.Pairing, *, is_own: bool
) -> StoreError | None:
    """Return why the two are no pair, if so. `is_own`: the store is inside the node's folder."""
    if pairing.store_id is not None and (marker is None or marker.store_id != pairing.store_id):
        return StoreError(
            f"{store.name} is not where this database's blobs are. Give every process the same "
            f"--blobs, and move {MARKER} with the blobs. If they are lost, {_OVERRIDE}"
        )
    if marker is not None and marker.database_id != pairing.database_id and not is_own:
        return StoreError(
            f"{store.name} holds the blobs of another database. Give this node a folder or a "
            f"prefix of its own. If that database is no longer in use, {_OVERRIDE}"
        )
    return None


def _new_store_id(store: BlobStore, pairing: pairing_queries.Pairing) -> str:
    """Return a new id. A bucket's is deterministic, as several processes may write it at once."""
    if store.name.startswith("s3://"):
        return uuid.uuid5(uuid.NAMESPACE_URL, f"{store.name}#{pairing.database_id}").hex
    return uuid.uuid4().hex


async def pair(
    store: BlobStore, database: Database, guard: DeletionGuard, *, is_own: bool, adopt: bool
) -> Marker:
    """Pair the store and the database. It is safe against a crash and a concurrent start."""
    pairing = await database.write(pairing_queries.read_or_start, uuid.uuid4().hex)
    marker = await read_marker(store)
    if marker is None and (pairing.store_id is None or adopt):
        fresh = Marker(store_id=_new_store_id(store, pairing), database_id=pairing.database_id)
        await store.create(MARKER, fresh.model_dump_json().encode())
        marker = await read_marker(store)
    if not adopt and (error := mismatch(store, marker, pairing, is_own=is_own)):
        raise error
    if marker is None:
        raise BlobsUnavailable(f"{store.name} does not show what was just written to it.")

    if marker.database_id != pairing.database_id:
        marker = Marker(store_id=marker.store_id, database_id=pairing.database_id)
        await store.write(MARKER, io.BytesIO(marker.model_dump_json().encode()))
    if adopt or pairing.store_id is None:
        await guard.take_over()
    if not await database.write(pairing_queries.pair, pairing, marker.store_id):
        return await pair(store, database, guard, is_own=is_own, adopt=False)
    return marker
