"""The folder and S3 behave alike, and processes that share one lose nothing."""

import asyncio
import io
import os
import random
import shutil
import sys
import time

import httpx
import pytest
from starlette.applications import Starlette
from starlette.responses import FileResponse
from starlette.routing import Route

from piecework.node.blobs import blob_queries, usage
from piecework.node.blobs.api.downloads import BYTES, download
from piecework.node.blobs.blob_queries import UNREFERENCED_SECS, Naming, NewBlob
from piecework.node.blobs.cleanup.retention import SECOND_DELETE_SECS
from piecework.node.blobs.opening import check_blobs
from piecework.node.blobs.store import s3 as s3_module
from piecework.node.blobs.store.base import BlobsUnavailable
from piecework.node.blobs.store.folder import ABANDONED_SECS
from piecework.node.blobs.tables import blob_trash
from piecework.node.db.database import StoreError
from piecework.node.errors import ApiError
from piecework.node.settings import NodeSettings
from piecework.protocol.errors import InvalidInput
from piecework.protocol.ids import cid_of
from tests.support.node import DAY, ok, refusal_of
from tests.support.waiting import eventually

CONTENT = random.Random(1).randbytes(40_000)
IN_THREE_PARTS = CONTENT * 270
LATER = UNREFERENCED_SECS + 60


async def test_a_large_blob_comes_back_whole_and_goes_when_it_is_due(start, new_location):
    process = await start(new_location())
    await process.put(IN_THREE_PARTS)
    stored = await process.blobs.find(cid_of(IN_THREE_PARTS))
    chunks = [chunk async for chunk in process.blobs.read(stored, 0, stored.size)]
    assert b"".join(chunks) == await process.get(IN_THREE_PARTS) == IN_THREE_PARTS
    assert max(map(len, chunks)) < 2 * 2**20

    await process.collect(after=0)
    assert await process.keys() == [stored.key]
    await process.collect(after=LATER)
    assert (await process.keys(), await process.get(IN_THREE_PARTS)) == ([], None)


async def test_ranges_are_served_as_a_plain_file_server_does(start, new_location, tmp_path):
    process, cid, plain = await start(new_location()), cid_of(CONTENT), tmp_path / "plain"
    await process.put(CONTENT)
    plain.write_bytes(CONTENT)
    stored = await process.blobs.find(cid)

    async def ours(request):
        return await download(process.blobs, cid, stored, request.headers)

    async def fetch(path, headers):
        got = await http.get(path, headers=headers)
        if got.status_code == 400:
            return 400
        kind, _, boundary = got.headers.get("content-type", "").partition("; boundary=")
        body = got.content.replace(boundary.encode(), b"") if boundary else got.content
        assert int(got.headers["content-length"]) == len(got.content)
        return got.status_code, kind, set(got.headers), got.headers.get("content-range"), body

    theirs = Route("/theirs", lambda _: FileResponse(plain, media_type=BYTES))
    app = Starlette(routes=[Route("/ours", ours), theirs])
    ranges = [
        "0-0",
        "5-",
        "-7",
        "-99999",
        "39999-50000",
        "40000-",
        "9-3",
        "x",
        "0-4, 2-9",
        "9-9,1-2",
    ]
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://n") as http:
        stale = {"range": "bytes=0-0", "if-range": '"other"'}
        for headers in ({}, stale, *({"range": f"bytes={each}"} for each in ranges)):
            assert await fetch("/ours", headers) == await fetch("/theirs", headers), headers
        current = stale | {"if-range": (await http.get("/ours")).headers["etag"]}
        assert (await http.get("/ours", headers=current)).content == CONTENT[:1]


@pytest.mark.both_databases
async def test_a_blob_that_is_stored_again_while_it_is_collected_survives(start, new_location):
    location = new_location()
    leader, other = await start(location), await start(location)
    await leader.put(CONTENT)
    delete = leader.blobs.files.delete

    async def overtaken(keys):
        await other.put(CONTENT)
        await delete(keys)

    leader.blobs.files.delete = overtaken
    await leader.collect(after=LATER)
    assert await leader.get(CONTENT) == CONTENT
    assert len(await leader.keys()) == 1


async def test_a_blob_that_returns_inline_and_then_as_a_file_escapes_its_old_deletion(start):
    process = await start(None)
    await process.put(b"small")
    await process.collect(after=LATER)
    await process.blobs.store(NewBlob(cid_of(b"small"), b"small", "0xa"))
    await process.put(b"small")
    await process.database.write(
        blob_queries.name, [Naming(cid_of(b"small").encode(), "0xa", 2**40)]
    )
    await process.collect(after=LATER + SECOND_DELETE_SECS)
    assert await process.get(b"small") == b"small"


async def test_a_crash_while_collecting_leaves_no_orphan(start, new_location):
    location = new_location()
    crashing = await start(location)
    await crashing.put(CONTENT)
    crashing.blobs.files.delete = None
    with pytest.raises(TypeError):
        await crashing.collect(after=LATER)

    process = await start(location)
    assert len(await process.keys()) == 1
    await process.collect(after=LATER)
    assert await process.keys() == []
    await process.collect(after=LATER + SECOND_DELETE_SECS)
    assert await process.database.read(lambda db: db.execute(blob_trash.select()).all()) == []


async def test_a_write_that_is_collected_under_way_is_rejected_and_cleared(start, new_location):
    process = await start(new_location())
    write = process.blobs.files.write

    async def held_up(key, file):
        process.blobs.files.write = write
        await process.collect(after=LATER)
        await write(key, file)

    process.blobs.files.write = held_up
    with pytest.raises(ApiError, match="503"):
        await process.put(CONTENT)
    await process.collect(after=LATER + SECOND_DELETE_SECS)
    assert await process.keys() == []


async def test_a_start_spares_the_writes_of_others_and_abandoned_ones_go(start, tmp_path):
    await start(str(tmp_path / "b"))
    fresh, abandoned = (tmp_path / "b" / "incoming" / name for name in ("fresh", "abandoned"))
    for path, age in ((fresh, ABANDONED_SECS - 600), (abandoned, ABANDONED_SECS + 1)):
        path.touch()
        os.utime(path, (0, time.time() - age))
    await (await start(str(tmp_path / "b"))).collect(after=0)
    assert (fresh.exists(), abandoned.exists()) == (True, False)


async def test_a_database_has_one_store_and_a_store_one_database(start, new_location):
    location, elsewhere = new_location(), new_location()
    first = await start(location)
    await first.put(CONTENT)
    with pytest.raises(StoreError, match="not where this database's blobs are"):
        await start(elsewhere)
    with pytest.raises(StoreError, match="blobs of another database"):
        await start(location, home="two")

    heir = await start(location, home="two", adopt_blobs=True)
    with pytest.raises(BlobsUnavailable, match="names another database"):
        await first.collect(after=LATER)
    assert await heir.get(CONTENT) == CONTENT
    await start(elsewhere, adopt_blobs=True)
    await start(elsewhere)


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
async def test_of_processes_that_start_at_once_those_with_one_store_win(start, new_location):
    locations = [new_location(), new_location()] * 2
    started = await asyncio.gather(*map(start, locations), return_exceptions=True)
    refused = [isinstance(each, StoreError) for each in started]
    assert refused in ([True, False] * 2, [False, True] * 2), started


async def test_a_node_inside_anothers_prefix_keeps_its_blobs(start, new_location):
    location = new_location()
    outer, inner = await start(location), await start(f"{location}/ab", home="two")
    await asyncio.gather(outer.put(CONTENT), inner.put(CONTENT))
    for days in (1, 99):
        await outer.collect(after=days * DAY)
    assert (await outer.get(CONTENT), await inner.get(CONTENT)) == (None, CONTENT)


async def test_a_moved_folder_serves_a_restored_database_even_with_newer_blobs(start, tmp_path):
    (await start(str(tmp_path / "a"))).database.close()
    shutil.copytree(tmp_path / "one", tmp_path / "restored")
    process = await start(str(tmp_path / "a"))
    await process.put(CONTENT)
    (tmp_path / "a").rename(tmp_path / "b")
    with pytest.raises(ApiError, match="503"):
        await process.get(CONTENT)

    restored = await start(str(tmp_path / "b"), home="restored", adopt_blobs=True)
    for days, expected in ((0, CONTENT), (29, CONTENT), (31, None)):
        await restored.collect(after=days * DAY)
        assert await restored.get(CONTENT) == expected
        assert (await restored.database.read(usage.totals)).stored == len(expected or b"")


async def test_the_nodes_own_folder_outlives_its_database(start, tmp_path):
    lost = await start(None, home="two")
    await lost.put(CONTENT)
    lost.database.close()
    (tmp_path / "two" / "node.db").unlink()
    assert await (await start(None, home="two")).get(CONTENT) == CONTENT


async def test_a_marker_from_a_newer_version_is_rejected(start, tmp_path):
    await start(None)
    (tmp_path / "one" / "blobs" / "store.json").write_text('{"version": 2}')
    with pytest.raises(BlobsUnavailable, match="newer piecework"):
        await start(None)


@pytest.mark.parametrize("step", ["partNumber=1", "partNumber=3", "POST"])
async def test_an_upload_that_s3_breaks_off_leaves_no_parts(start, s3, step):
    bucket = s3.new_bucket()
    process = await start(bucket)
    s3.fail("400 Bad Request", when=lambda request: step in request and "uploadId" in request)
    with pytest.raises(ApiError, match="503"):
        await process.put(IN_THREE_PARTS)
    assert await process.keys() == []
    assert "<Upload>" not in s3.ask("GET", f"/{bucket[5:]}?uploads")


async def test_a_silent_s3_is_given_up_on_and_then_left_to_rest(start, s3, monkeypatch):
    bucket = s3.new_bucket()
    await (await start(bucket)).put(CONTENT)
    process = await start(bucket)
    process.blobs.files = s3_module.BucketStore(bucket, timeout=0.05)
    monkeypatch.setattr(s3_module, "FAIL_FAST_SECS", 600)
    s3.fail(None)
    with pytest.raises(ApiError, match="503"):
        await process.get(CONTENT)
    with pytest.raises(ApiError, match="503"):
        await process.put(CONTENT)
    with pytest.raises(BlobsUnavailable, match="did not respond in time"):
        await s3_module.BucketStore(bucket, timeout=0.05).write("key", io.BytesIO(CONTENT))
    s3.heal()
    with pytest.raises(BlobsUnavailable, match="did not respond in time"):
        await process.blobs.files.find("store.json")


async def test_an_s3_outage_is_a_503_and_costs_nothing(node, s3, customer, provider, caplog):
    await node.restart(blobs=s3.new_bucket(), adopt_blobs=True)
    sealed = b"\x01" + CONTENT
    job_id = await customer.post(sealed=sealed)
    result_cid = ok(await provider.upload("result", b"result"))["vorq"]["cid"]
    s3.requests.clear()
    assert [job["job_id"] for job in (await provider.poll())["jobs"]] == [job_id]
    await provider.claim(job_id)
    assert [request for request in s3.requests if "store.json" not in request] == []

    s3.fail("403 Forbidden")
    head = await node.chain.head()
    for response in (
        await node.http.get(f"/ipfs/{cid_of(sealed)}"),
        await customer.upload("input", sealed),
        await customer.submit(await customer.order(sealed=sealed + b"x")),
    ):
        assert (response.status_code, response.json()["error"]["type"]) == (
            503,
            "pinner_unavailable",
        )
    assert await node.chain.head() == head
    await customer.post()
    settle = await provider.settle_op(job_id, b"result")
    ok(await provider.send(settle.model_copy(update={"result": None, "result_cid": result_cid})))
    await node.collect_blobs(int(time.time()) + LATER)
    assert "access is denied" in caplog.text
    assert "made-up" not in caplog.text

    for status in ("404 Not Found", "500 Internal Server Error"):
        s3.fail(status)
        assert (await node.http.get(f"/ipfs/{cid_of(sealed)}")).status_code == 503
    s3.fail("403 Forbidden", when=lambda request: request.startswith("GET"))
    assert (await node.http.get(f"/ipfs/{cid_of(sealed)}")).status_code == 503
    s3.heal()
    assert (await node.http.get(f"/ipfs/{cid_of(sealed)}")).content == sealed
    assert refusal_of(await node.http.get(f"/ipfs/{cid_of(b'unknown')}"))[0] == 404


async def test_a_slow_write_holds_up_no_other_order(node, s3, customer):
    await node.restart(blobs=s3.new_bucket(), adopt_blobs=True, s3_timeout_secs=100)
    s3.requests.clear()
    s3.fail(None, when=lambda request: request.startswith("PUT"))
    large = asyncio.create_task(customer.post(sealed=b"\x01" + CONTENT))
    await eventually(lambda: any(request.startswith("PUT") for request in s3.requests))
    await customer.post()
    assert not large.done()
    s3.heal()
    assert (await node.http.get(f"/ipfs/{(await node.job(await large))['task_cid']}")).is_success


async def test_a_batch_waits_out_an_s3_outage(node, s3, customer):
    from tests.node.batches.test_batches import Batch, create, jobs_on_chain, jsonl

    await node.restart(blobs=s3.new_bucket(), adopt_blobs=True)
    batch = Batch()
    file = ok(await customer.upload("batch", jsonl(["", await customer.order(), "{}"])))
    s3.fail("404 Not Found")
    batch.customer, batch.id = customer, ok(await create(customer, file["id"]))["id"]
    await eventually(lambda: node.blobs.faults)
    s3.heal()
    await customer.cancel((await jobs_on_chain(node, 1))[0]["job_id"])
    _, _, errors = await batch.finished()
    assert [row["error"]["code"] for row in errors] == ["cancelled", "invalid_line"]


async def test_the_check_passes_a_good_store_and_leaves_nothing(new_location, start, tmp_path):
    location = new_location()
    assert "can be written" in await check_blobs(NodeSettings(blobs=location), tmp_path)
    with pytest.raises(BlobsUnavailable, match="Free at least"):
        await check_blobs(NodeSettings(blobs=location, min_free_disk_bytes=2**60), tmp_path)
    assert await (await start(location)).keys() == []


async def test_the_check_says_what_is_wrong_with_s3_and_no_secret(s3, tmp_path, monkeypatch):
    async def fault(location):
        with pytest.raises((BlobsUnavailable, InvalidInput)) as raised:
            await check_blobs(NodeSettings.from_environment(blobs=location), tmp_path)
        assert "made-up" not in str(raised.value)
        return str(raised.value)

    bucket = s3.new_bucket()
    assert "NoSuchBucket" in await fault("s3://no-such-bucket")
    assert "s3://BUCKET/PREFIX" in await fault("s3://id:made-up@bucket")
    s3.fail("403 Forbidden", when=lambda request: request.startswith("PUT"))
    assert "access is denied (Staged)" in await fault(bucket)
    monkeypatch.setenv("AWS_SESSION_TOKEN", "made-up-token\r")
    assert "AWS_SESSION_TOKEN has a space, a line break" in await fault(bucket)
    monkeypatch.setitem(sys.modules, "piecework.node.blobs.store.s3", None)
    assert "'.[s3]'" in await fault(bucket)
