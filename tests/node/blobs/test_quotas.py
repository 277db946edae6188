"""The limits on stored bytes and uploads, and the accounts behind them."""

import asyncio
import random
import time
from collections import Counter
from contextlib import ExitStack

import pytest
from alembic import command
from alembic.config import Config
from sqlalchemy import create_engine, text

from piecework.node.blobs import blob_queries
from piecework.node.blobs import usage as blob_usage
from piecework.node.blobs.blob_queries import RESULTS, Naming, NewBlob
from piecework.node.blobs.quota.limits import PendingUpload, StorageQuotas
from piecework.node.blobs.tables import blob_usage as blob_usage_table
from piecework.node.blobs.tables import blobs, files, small_blobs
from piecework.node.blobs.usage import ALL, UNFUNDED, Usage
from piecework.node.db.database import sqlite_url
from piecework.node.errors import ApiError, problem_in
from piecework.node.settings import NodeSettings
from piecework.protocol.ids import cid_of
from tests.node.batches.test_batches import Batch, create
from tests.support.node import DAY, ok, refusal_of
from tests.support.waiting import eventually

K = 1024
LIMITS = {
    "max_stored_bytes": 1000 * K,
    "max_wallet_stored_bytes": 500 * K,
    "max_unused_bytes": 400 * K,
    "max_wallet_unused_bytes": 200 * K,
    "min_free_disk_bytes": 50 * K,
}
NOTHING = dict.fromkeys(("0xa", "0xb", "0xc", ALL, UNFUNDED), Usage())
PAID = 10**9


@pytest.mark.parametrize(
    ("usage", "free", "funded", "credit", "code"),
    [
        ({"0xa": Usage(490 * K)}, 999, True, PAID, "wallet_storage_full"),
        ({"0xa": Usage(290 * K)}, 999, True, 0, "wallet_storage_full"),
        ({"0xa": Usage(390 * K)}, 999, True, 100 * K, "wallet_storage_full"),
        ({"0xa": Usage(190 * K)}, 999, True, -100 * K, "wallet_storage_full"),
        ({"0xa": Usage(0, 190 * K)}, 999, True, PAID, "too_many_unused_uploads"),
        ({ALL: Usage(990 * K)}, 999, True, PAID, "storage_full"),
        ({ALL: Usage(900 * K)}, 999, True, 10 * K, "storage_full"),
        ({ALL: Usage(740 * K)}, 999, True, 0, "storage_full"),
        ({ALL: Usage(0, 390 * K)}, 999, True, PAID, "too_many_unused_uploads"),
        ({ALL: Usage(0, 290 * K)}, 999, True, 0, "too_many_unused_uploads"),
        ({UNFUNDED: Usage(90 * K)}, 999, False, PAID, "storage_full"),
        ({UNFUNDED: Usage(100 * K)}, 60, True, PAID, "storage_full"),
        ({}, 110, True, 0, "storage_full"),
        ({}, 110, False, PAID, "storage_full"),
    ],
)
def test_each_limit_takes_its_last_byte_and_no_more(tmp_path, usage, free, funded, credit, code):
    def check(size, exempt=False):
        quotas = StorageQuotas(tmp_path, NodeSettings(**LIMITS, max_wallet_unpaid_bytes=300 * K))
        offer = NewBlob("", None, "0xa", funded, exempt, size)
        return quotas.check(offer, NOTHING | usage, free * K, credit)

    assert check(10 * K) is None
    assert problem_in(check(10 * K + 1)).code == code
    assert check(10**6 * K, exempt=True) is None


@pytest.mark.parametrize(("stored", "free"), [(865, 999), (0, 85)])
def test_a_small_unpaid_order_may_use_half_of_the_reserve(tmp_path, stored, free):
    def check(size):
        quotas, usage = (
            StorageQuotas(tmp_path, NodeSettings(**LIMITS)),
            NOTHING | {ALL: Usage(stored * K)},
        )
        return quotas.check(NewBlob("", bytes(size), "0xa"), usage, free * K, 0)

    assert check(10 * K) is None
    assert problem_in(check(10 * K + 1)).code == "storage_full"


@pytest.mark.parametrize(
    ("limit", "wallets", "funded"),
    [
        ({"max_wallet_uploads": 2}, "aaa", True),
        ({"max_uploads": 2}, "abc", True),
        ({"max_uploads": 8}, "abc", False),
        ({"max_scratch_bytes": 2 * K}, "abc", True),
        ({"max_scratch_bytes": 8 * K}, "abc", False),
    ],
)
def test_a_third_upload_at_once_is_one_too_many(tmp_path, limit, wallets, funded):
    quotas = StorageQuotas(tmp_path, NodeSettings(**limit))
    first, second, third = (PendingUpload(f"0x{wallet}", K, funded) for wallet in wallets)
    with ExitStack() as under_way:
        for arrival in (first, second):
            under_way.enter_context(quotas.receiving(arrival, NOTHING))
        with pytest.raises(ApiError) as refused:
            under_way.enter_context(quotas.receiving(third, NOTHING))
        assert problem_in(refused.value).code == "too_many_uploads"
        under_way.enter_context(
            quotas.receiving(PendingUpload("0xc", K, True, exempt=funded), NOTHING)
        )
    assert (quotas.uploads, quotas.scratch_bytes) == (0, 0)


async def test_unknown_wallets_fill_only_their_share_and_a_settle_passes_all(
    node, customer, provider
):
    first, second = await customer.post(), await customer.post()
    await node.restart(**LIMITS)
    one, another = [await node.new_customer(tokens=0) for _ in range(2)]
    file = ok(await one.upload("batch", b"{}".ljust(95 * K)))
    assert refusal_of(await another.upload("result", bytes(6 * K))) == (503, "storage_full")
    ok(await customer.upload("result", bytes(150 * K)))
    assert (
        refusal_of(await customer.upload("result", bytes(60 * K)))[1] == "too_many_unused_uploads"
    )
    await node.collect_blobs(int(time.time()) + DAY)
    ok(await another.upload("result", bytes(6 * K)))
    file = ok(await one.upload("batch", b"{}"))

    await node.restart(max_stored_bytes=1, max_wallet_stored_bytes=1, min_free_disk_bytes=2**60)
    full = (429, "wallet_storage_full")
    assert refusal_of(await customer.submit(await customer.order())) == full
    assert refusal_of(await create(one, file["id"])) == full
    assert refusal_of(await provider.upload("result", b"no claim")) == full
    for job_id in (first, second):
        await provider.claim(job_id)
    assert refusal_of(await provider.upload("batch", b"no result")) == full
    cid = ok(await provider.upload("result", b"uploaded"))["vorq"]["cid"]
    settle = await provider.settle_op(first, b"uploaded")
    ok(await provider.send(settle.model_copy(update={"result": None, "result_cid": cid})))
    await provider.settle(second, bytes(50 * K))


async def test_the_report_of_a_batch_that_made_no_job_does_not_pass_a_limit(node, customer):
    await node.restart(max_wallet_stored_bytes=8 * K)
    for lines, is_reported in ((1, True), (50, False)):
        done, _, errors = await (await Batch.of(customer, ["{}"] * lines)).finished()
        assert (done["request_counts"]["failed"], bool(errors)) == (lines, is_reported)


async def test_an_upload_is_judged_before_its_body_and_leaves_nothing_if_cut_off(node, customer):
    await node.restart(**LIMITS)
    await customer.request("GET", "/v1/batches")

    async def announce(size):
        reader, writer = await asyncio.open_connection("127.0.0.1", node.port)
        writer.write(
            f"POST /v1/files HTTP/1.1\r\nhost: n\r\nexpect: 100-continue\r\n"
            f"authorization: {customer._headers['authorization']}\r\ncontent-length: {size}\r\n"
            "content-type: multipart/form-data; boundary=x\r\n\r\n".encode()
        )
        return int((await reader.readline()).split()[1]), writer

    status, refused = await announce(200 * K + 1)
    refused.close()
    assert status == 429
    status, writer = await announce(200 * K)
    quotas = node.blobs.quotas
    assert (status, quotas.scratch_bytes) == (100, 200 * K)

    made, scratch = [], quotas.scratch
    writer.close()
    await eventually(lambda: quotas.uploads == 0)
    quotas.scratch = lambda: made.append(scratch()) or made[-1]
    _, writer = await announce(200 * K)
    writer.write(b'--x\r\ncontent-disposition: form-data; name="file"; filename="f"\r\n\r\nsome')
    await eventually(lambda: made)
    writer.close()
    await eventually(lambda: quotas.uploads == 0 and made[0].closed)
    assert await node.database.read(blob_usage.totals) == Usage()
    assert list(quotas.folder.iterdir()) == []


def accounts(db):
    """As they are kept, and as the records add up."""
    kept, added = Counter(), Counter()
    for row in db.execute(blob_usage_table.select()):
        kept.update({(row.account, "stored"): row.stored, (row.account, "unnamed"): row.unnamed})
    for row in db.execute(blobs.select()):
        for account in [row.owner, ALL] + [UNFUNDED] * (not row.funded):
            added[account, "stored"] += max(row.size, K)
            added[account, "unnamed"] += 0 if row.named else max(row.size, K)
    return kept, added


@pytest.mark.both_databases
async def test_the_accounts_always_equal_the_records(start, tmp_path):
    process, chance = await start(None), random.Random(6)
    contents = [bytes([n]) * size for n, size in enumerate((10, 2 * K, 3 * K, 40 * K, 50 * K))]
    now = int(time.time())
    for step in range(120):
        content, wallet = chance.choice(contents), chance.choice(["0xa", "0xb", RESULTS])
        offer = NewBlob(
            cid_of(content), chance.choice([content, None]), wallet, chance.random() < 0.5
        )
        until = now + chance.randrange(1000)
        match chance.choice("ssssnnc"):
            case "s":
                await process.database.write(
                    blob_queries.admit, [offer] * 2, until, lambda *_: None
                )
            case "n":
                await process.database.write(
                    blob_queries.name, [Naming(offer.cid.encode(), wallet, until)]
                )
            case "c":
                await process.collect(after=until - now)
        kept, added = await process.database.read(accounts)
        assert kept == added, step
    await process.collect(after=DAY)
    assert await process.database.read(accounts) == ({}, {})


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
async def test_processes_together_cannot_pass_a_limit(start, tmp_path):
    processes = [await start(str(tmp_path / "b"), max_stored_bytes=14 * K) for _ in range(2)]
    # Unpaid, they may fill three quarters.
    puts = (processes[n % 2].put(bytes([n]) * K, wallet=f"0x{n}") for n in range(20))
    assert (await asyncio.gather(*puts, return_exceptions=True)).count(None) == 10
    assert await processes[0].database.read(blob_usage.totals) == Usage(10 * K, 10 * K)


async def test_what_0_1_0_stored_is_counted(start, tmp_path):
    small, upload, inline = (cid_of(bytes([n])) for n in range(3))
    path = tmp_path / "two" / "blobs" / inline[8:10] / inline
    path.parent.mkdir(parents=True)
    path.write_bytes(bytes(50 * K))
    engine, now = create_engine(sqlite_url(tmp_path / "two" / "node.db")), int(time.time())
    with engine.begin() as db:
        config = Config(attributes={"connection": db})
        config.set_main_option("script_location", "piecework.node.db:migrations")
        command.upgrade(config, "0001")
        for cid, secs in ((small, DAY), (upload, 290), (inline, DAY)):
            db.execute(
                text("INSERT INTO blobs VALUES (:c, :t)"), {"c": cid.encode(), "t": now + secs}
            )
        db.execute(small_blobs.insert(), {"cid": small.encode(), "content": bytes(2 * K)})
        blob_queries.add_upload(
            db, blob_queries.Upload("file-1", "0xa", "result", "f", 7 * K, upload, None, 0, 0)
        )
    engine.dispose()

    process = await start(None, home="two")
    await process.collect(after=0)
    usage = await process.database.read(blob_usage.usage_of, "0xa")
    assert (usage["0xa"], usage[ALL]) == (Usage(7 * K, 7 * K), Usage(59 * K, 7 * K))


async def test_the_same_bytes_again_add_no_rows_without_bound(node, customer, monkeypatch):
    monkeypatch.setattr("piecework.node.blobs.api.routes.MAX_UPLOADERS", 2)
    one, another = [await node.new_customer(tokens=0) for _ in range(2)]
    ids = {ok(await one.upload("result", b"same"))["id"] for _ in range(3)}
    ids |= {ok(await customer.upload("result", b"same"))["id"]}
    rows = await node.database.read(lambda db: db.execute(files.select()).all())
    assert len(ids) == len(rows) == 2

    assert refusal_of(await another.upload("result", b"same")) == (429, "too_many_uploaders")
    ok(await one.upload("result", b"same"))
    ok(await (await node.new_customer()).upload("result", b"same"))


async def test_settles_that_never_land_do_not_store_without_bound(
    node, customer, provider, monkeypatch
):
    job_id, nowhere = await customer.post(), "0x" + "11" * 32
    await provider.claim(job_id)
    await node.restart(max_wallet_unused_bytes=10 * K, max_file_bytes=10 * K)

    async def settle(content, by=provider, **changes):
        op = await provider.settle_op(nowhere, content)
        return (await by.send(op.model_copy(update=changes))).status_code

    # Whoever has seen a signature can send it with any result, and must not use up its signer's.
    assert [await settle(bytes([n]) * 11 * K, customer) for n in range(3)] == [409, 409, 429]
    await provider.settle(job_id, b"result")
    assert [await settle(bytes([n]) * 11 * K) for n in range(3, 6)] == [409, 409, 429]

    cid = ok(await provider.upload("result", bytes(9 * K)))["vorq"]["cid"]
    later = int(time.time()) + 1000
    monkeypatch.setattr("piecework.node.blobs.service.unreferenced_until", lambda: later)
    assert await settle(bytes(9 * K), result=None, result_cid=cid) == 409
    assert refusal_of(await provider.upload("result", b"x" * 9 * K))[0] == 429


@pytest.mark.parametrize("limit", ["max_stored_bytes", "max_unused_bytes", "max_scratch_bytes"])
async def test_the_last_quarter_is_for_wallets_that_have_paid(node, customer, provider, limit):
    await provider.claim(job_id := await customer.post())
    await provider.settle(job_id)
    await node.restart(**{limit: 100 * K})
    stranger = await node.new_customer()
    assert (await stranger.upload("result", bytes(76 * K))).status_code in (429, 503)
    ok(await stranger.upload("result", bytes(10 * K)))
    ok(await customer.upload("result", bytes(76 * K)))
