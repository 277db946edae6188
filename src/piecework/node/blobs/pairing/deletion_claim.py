"""Decides which database may delete a store's files.

A copy of a database has the original's ids, so the marker cannot tell the two apart. A second file
in the store therefore names where its database is, and counts that database's collections. A copy
is elsewhere, or, as a clone of a whole disk or server, soon has a lower count.
"""

import io
from typing import Literal

from pydantic import BaseModel

from piecework.node.blobs.pairing import pairing_queries
from piecework.node.blobs.store.base import COLLECTOR, BlobStore, read_json
from piecework.node.db.database import Database

MAY_BE_A_COPY = (
    "This database may be a copy of the one that uses {store}, so it deletes no file there. If no "
    "other database uses that store, start the node once with PIECEWORK_ADOPT_BLOBS=true."
)
# Puts a database that adopts the store well ahead of any clone that has been collecting.
_HEAD_START = 2**20


class DeletionClaim(BaseModel, frozen=True):
    version: Literal[1] = 1
    database: str
    """See `pairing_queries.location`."""
    collections: int


async def write_claim(store: BlobStore, claim: DeletionClaim) -> None:
    await store.write(COLLECTOR, io.BytesIO(claim.model_dump_json().encode()))


class DeletionGuard:
    def __init__(
        self, store: BlobStore, database: Database, *, is_own: bool, is_alone: bool
    ) -> None:
        """`is_own`: the store is in the node's folder. `is_alone`: the database is there too."""
        self._store = store
        self._database = database
        self._is_own = is_own
        self._is_alone = is_alone

    async def may_delete(self) -> bool:
        if self._is_alone:
            return True
        # The claim first: the database counts a collection before the claim does.
        if (claim := await read_json(self._store, COLLECTOR, DeletionClaim)) is None:
            return self._is_own
        location = await self._database.read(pairing_queries.location)
        counted = await self._database.read(pairing_queries.collections)
        return claim.database == location and claim.collections <= counted

    async def renew(self, at_least: int = 0) -> None:
        counted = await self._database.write(pairing_queries.count_collection, at_least)
        location = await self._database.read(pairing_queries.location)
        await write_claim(self._store, DeletionClaim(database=location, collections=counted))

    async def take_over(self) -> None:
        claim = await read_json(self._store, COLLECTOR, DeletionClaim)
        await self.renew(0 if claim is None else claim.collections + _HEAD_START)
