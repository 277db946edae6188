import io
import time

import pytest
from sqlalchemy import insert

from piecework.node.blobs.blob_queries import NewBlob
from piecework.node.blobs.cleanup.retention import Moment
from piecework.node.blobs.opening import open_blobs
from piecework.node.db.database import Database, sqlite_url
from piecework.node.indexer.tables import checkpoints
from piecework.node.settings import NodeSettings
from piecework.protocol.ids import cid_of


class Process:
    """One node process's blobs, with no chain and no HTTP."""

    def __init__(self, database, blobs):
        self.database, self.blobs = database, blobs

    async def put(self, content, wallet="0xa", **facts):
        offer = NewBlob(cid_of(content), io.BytesIO(content), wallet, size=len(content), **facts)
        await self.blobs.store(offer)

    async def get(self, content):
        return await self.blobs.scan(cid_of(content), lambda file: file.read())

    async def keys(self):
        found = [each.key async for page in self.blobs.files.listing() for each in page]
        return [key for key in found if key not in ("store.json", "collector.json")]

    async def collect(self, after):
        now = int(time.time()) + after
        await self.blobs.collect(Moment(now, now, 0))


@pytest.fixture
async def start(tmp_path, database_url):
    """Processes with the same `home` share a database."""
    databases = []

    async def start(location, home="one", **settings):
        folder = tmp_path / home
        folder.mkdir(exist_ok=True)
        database = Database((home == "one" and database_url) or sqlite_url(folder / "node.db"))
        databases.append(database)
        await database.open(1, "0xregistry")
        await database.write(_index_a_block)
        settings = NodeSettings(blobs=location, **settings)
        return Process(database, await open_blobs(settings, folder, database, 6))

    yield start
    for database in databases:
        database.close()


def _index_a_block(db):
    if db.execute(checkpoints.select()).first() is None:
        db.execute(insert(checkpoints), {"block": 0, "hash": "0x"})
