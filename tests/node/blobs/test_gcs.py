"""The node works on the S3 interface of Google Cloud Storage.

It has no DeleteObjects, and it answers 404 to the deletion of a key that is not there
(cloud.google.com/storage/docs/xml-api/delete-object). It has its own header for a put that must not
overwrite, so the stand-in ignores If-None-Match.
"""

import asyncio

import httpx
import pytest

from piecework.node.blobs.cleanup.retention import SECOND_DELETE_SECS
from piecework.node.blobs.store.s3 import BucketStore
from piecework.node.blobs.tables import blob_trash
from tests.support.http import Reply, Server
from tests.support.node import DAY


class Gcs(Server):
    def __init__(self, upstream):
        self._http = httpx.AsyncClient(base_url=upstream, trust_env=False, verify=False, timeout=60)

    async def release(self):
        await self._http.aclose()

    async def respond(self, received):
        method, target = received.method, received.target
        if method == "POST" and target.partition("?")[2].startswith("delete"):
            return Reply(400, "<Error><Code>NotImplemented</Code></Error>")
        headers = {k: v for k, v in received.headers.items() if k != "if-none-match"}
        if method == "DELETE" and (await self._http.head(target, headers=headers)).is_error:
            return Reply(404, "<Error><Code>NoSuchKey</Code></Error>")
        got = await self._http.request(method, target, headers=headers, content=received.content)
        passed = {k: v for k, v in got.headers.items() if k not in ("connection", "date")}
        return Reply(got.status_code, got.content, passed)


@pytest.fixture
async def bucket(s3, monkeypatch):
    async with Gcs(s3.url) as gcs:
        monkeypatch.setenv("AWS_ENDPOINT_URL", gcs.url)
        yield s3.new_bucket()


async def test_a_node_starts_stores_and_collects(start, bucket):
    process, contents = await start(bucket), [b"one", b"two", b"three"]
    await asyncio.gather(*map(process.put, contents))
    assert await process.get(b"two") == b"two"
    await process.blobs.files.delete((await process.keys())[:1])

    await process.collect(after=DAY)
    assert await process.keys() == []
    await process.collect(after=DAY + SECOND_DELETE_SECS)
    assert await process.database.read(lambda db: db.execute(blob_trash.select()).all()) == []


async def test_a_key_that_is_taken_is_not_created_again(bucket):
    store = BucketStore(bucket, timeout=60)
    await store.create("key", b"first")
    await store.create("key", b"other")
    assert [chunk async for chunk in store.read("key", 0, 5)] == [b"first"]
