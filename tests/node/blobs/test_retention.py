"""Blobs are collected by the stated retention, and never while a job needs them.

Each test moves the wall's clock for the collector alone, and the chain's by itself. Unpaid
blobs are given no shorter life here: `test_unpaid.py` has their rules.
"""

import sqlite3
import time
from contextlib import closing

import pytest
from sqlalchemy import select

from piecework import AsyncAutomations
from piecework.node.blobs import blob_queries
from piecework.node.blobs import usage as blob_usage
from piecework.node.blobs.blob_queries import UNREFERENCED_SECS
from piecework.node.blobs.cleanup.retention import Moment, release_due
from piecework.node.blobs.tables import blob_holders, small_blobs
from piecework.node.db.bulk import execute_many
from piecework.node.db.database import Database, sqlite_url
from piecework.node.indexer import index_queries
from piecework.protocol.ids import cid_of
from tests.node.batches.test_batches import Batch, create, jobs_on_chain
from tests.support.node import DAY, HOUR, ok, refusal_of, wire
from tests.support.waiting import eventually

RETENTION = 30 * DAY
# Longer than a test may run.
MARGIN = 150
A, B = b"\x01" + b"a" * 200, b"\x01" + b"b" * 200


@pytest.fixture(autouse=True)
def _unpaid_blobs_last(monkeypatch, _away_from_the_users_settings):
    monkeypatch.setenv("PIECEWORK_UNPAID_RETENTION_DAYS", "10000")


async def held(node, after, *contents):
    await eventually(lambda: node.status.ready and not node.outbox.queued)
    await node.collect_blobs(int(time.time()) + after)
    cids = [each if isinstance(each, str) else cid_of(each) for each in contents]
    return [(await node.http.get(f"/ipfs/{cid}")).is_success for cid in cids]


async def post_on_chain(node, order):
    """Past the node, which sees only the event."""
    terms = (*order.order.values, order.task_cid.encode())
    registry = node.chain.contracts.job_registry
    await node.chain.curate(
        registry.call("post", terms, order.owner, order.signature, order.auth_sig)
    )


async def reorg(node, snapshot):
    rollbacks = node.rollbacks
    head = await node.chain.head()
    await node.chain.revert(snapshot)
    await node.chain.mine(head + 1 - await node.chain.head())
    await eventually(lambda: node.rollbacks > rollbacks)
    await node.sync()


async def test_a_task_and_a_result_each_last_their_retention(node, customer, provider):
    job_id = await customer.post(sealed=A)
    await provider.claim(job_id)
    await provider.settle(job_id, B)
    assert await held(node, RETENTION - MARGIN, A, B) == [True, True]
    assert await held(node, RETENTION + 1, A, B) == [True, False]
    assert await held(node, RETENTION + DAY + HOUR - MARGIN, A) == [True]
    assert await held(node, RETENTION + DAY + HOUR + 1, A) == [False]


async def test_a_task_stays_while_a_lagging_chain_lets_its_job_run(node, customer, provider):
    await customer.post(sealed=A)
    await provider.claim(await customer.post(sealed=B, sla_secs=DAY))
    await node.chain.advance(HOUR - MARGIN)
    assert await held(node, 100 * DAY, A, B) == [True, True]
    await node.chain.advance(DAY - HOUR)
    assert await held(node, 100 * DAY + RETENTION - MARGIN, A, B) == [True, True]
    assert await held(node, 200 * DAY, A, B) == [False, True]
    await node.chain.advance(MARGIN + 1)
    assert await held(node, 300 * DAY, B) == [False]


async def test_a_chain_that_runs_ahead_shortens_no_retention(node, customer):
    await customer.post(sealed=A)
    await node.chain.advance(400 * DAY)
    assert await held(node, RETENTION, A) == [True]


async def test_on_chain_anyone_may_be_first_to_name_an_upload_and_no_more(node, customer):
    first, second = [await node.new_customer(tokens=0) for _ in range(2)]
    ok(await customer.upload("input", A))
    ok(await customer.upload("result", B))
    for content in (A, B):
        await post_on_chain(node, await first.order(sealed=content))
    assert await held(node, UNREFERENCED_SECS - MARGIN, A, B) == [True, True]
    assert await held(node, UNREFERENCED_SECS + 1, A, B) == [True, False]

    await post_on_chain(node, await second.order(sealed=A, sla_secs=DAY, expires_in=DAY - MARGIN))
    await node.chain.advance(2 * HOUR)
    assert await held(node, RETENTION + DAY + HOUR - MARGIN, A) == [True]
    assert await held(node, RETENTION + DAY + HOUR + 1, A) == [False]


async def test_a_container_may_be_uploaded_after_its_job_was_posted(node, customer):
    contract = await node.new_customer(tokens=0)
    await post_on_chain(node, await customer.order(sealed=A))
    await post_on_chain(node, await contract.order(sealed=B))
    await node.sync()
    for content in (A, B):
        ok(await customer.upload("input", content))
    assert await held(node, UNREFERENCED_SECS + 1, A, B) == [True, True]
    assert (await node.database.read(blob_usage.totals)).unnamed == 0


async def test_a_late_container_outlasts_a_reorg_of_its_jobs_end(node, customer):
    order = await customer.order(sealed=A)
    await post_on_chain(node, order)
    await node.sync()
    ok(await customer.upload("input", A))
    snapshot = await node.chain.snapshot()
    ok(await customer.cancel(order.job_id))
    assert await held(node, UNREFERENCED_SECS + 1, A) == [True]
    await reorg(node, snapshot)
    assert await held(node, DAY, A) == [True]


async def test_a_result_uploaded_after_its_settle_lasts_what_is_left_of_the_retention(
    node, customer, provider
):
    job_id = await customer.post()
    await provider.claim(job_id)
    op = await provider.settle_op(job_id, B)
    settle = (job_id, op.completion_tok, cid_of(B).encode(), op.issued_at, op.signature)
    await node.chain.curate(node.chain.contracts.job_registry.call("submitAndSettle", *settle))
    await node.sync()
    await node.chain.advance(10 * DAY)
    for content in (A, B):
        ok(await provider.upload("result", content))
    assert await held(node, UNREFERENCED_SECS + 1, A, B) == [False, True]
    usage = await node.database.read(blob_usage.usage_of, provider.wallet.address)
    assert (usage[provider.wallet.address].stored, usage[blob_usage.ALL].unnamed) == (0, 0)
    assert await held(node, 20 * DAY, B) == [True]
    assert await held(node, 20 * DAY + UNREFERENCED_SECS + MARGIN, B) == [False]

    await node.chain.advance(20 * DAY)
    ok(await provider.upload("result", B))
    assert await held(node, UNREFERENCED_SECS + 1, B) == [False]


async def test_no_number_of_holders_stops_the_collector(start):
    process, crowd = await start(None), 40_000
    await process.put(A)
    rows = [{"cid": cid_of(A).encode(), "holder": f"0x{n}"} for n in range(crowd)]
    await process.database.write(execute_many, blob_holders.insert(), rows)
    await process.database.write(_limit_parameters_as_sqlite_does)
    await process.collect(after=DAY)
    assert await process.keys() == []


def _limit_parameters_as_sqlite_does(db):
    """Some builds allow more than its default."""
    if db.dialect.name == "sqlite":
        db.connection.driver_connection.setlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER, 32_766)


async def test_whoever_brought_the_same_bytes_second_can_keep_them_too(node, customer):
    second = await node.new_customer()
    await customer.post(sealed=A)
    await second.post(sealed=A, sla_secs=DAY)
    await node.chain.advance(2 * HOUR)
    assert await held(node, RETENTION + 2 * DAY - MARGIN, A) == [True]
    assert await held(node, RETENTION + 2 * DAY + 1, A) == [False]


async def test_nothing_goes_until_the_node_has_read_what_it_missed(node, proxy, customer):
    for content in (A, B):
        ok(await customer.upload("input", content))
    await node.restart(rpc_url=proxy.url)
    order = await customer.order(sealed=A)
    proxy.down = True
    await post_on_chain(node, order)
    await node.collect_blobs(int(time.time()) + DAY)
    await eventually(lambda: not node.status.ready)
    await node.collect_blobs(int(time.time()) + DAY)
    assert node.blobs.collected == 0

    await node.restart()
    assert await held(node, DAY, A, B) == [True, False]


async def test_a_reorg_and_a_rebuilt_index_lose_no_blob_and_keep_none_for_ever(node, customer):
    snapshot = await node.chain.snapshot()
    ok(await customer.upload("input", A))
    await post_on_chain(node, await customer.order(sealed=A))
    await node.sync()
    await reorg(node, snapshot)
    assert await held(node, RETENTION, A) == [True]

    await customer.post(sealed=B)
    await node.stop()
    with closing(Database(node.database_url or sqlite_url(node.folder / "node.db"))) as database:
        await database.write(index_queries.roll_back, -1)
        long_after = Moment(2**31, 0, node.block)
        assert await database.write(release_due, long_after, RETENTION, 10) == (0, 0)
    await node.start()
    assert await held(node, 100 * DAY, A, B) == [False, True]
    await node.chain.advance(HOUR + 1)
    assert await held(node, 200 * DAY, B) == [False]


async def test_a_batch_keeps_its_files_while_it_runs_and_then_for_the_retention(node, customer):
    await node.restart(max_open_orders=1)
    first, second = await customer.order(), await customer.order(sealed=A)
    ok(await customer.upload("input", A))
    by_cid = wire(second) | {"container": None, "container_cid": cid_of(A)}
    batch = await Batch.of(customer, [first, by_cid])
    await jobs_on_chain(node, 1)
    file = batch.file["vorq"]["cid"]
    assert await held(node, 10 * DAY, file, A) == [True, True]

    ok(await batch.cancel())
    ok(await customer.cancel(first.job_id))
    done, _, _ = await batch.finished()
    holders = await node.database.read(blob_queries.holders, [cid_of(A).encode()])
    assert holders == set()
    report = ok(await customer.request("GET", f"/v1/files/{done['error_file_id']}"))["vorq"]["cid"]
    assert await held(node, RETENTION - MARGIN, file, report, A) == [True, True, False]
    assert await held(node, RETENTION + 1, file, report) == [False, False]


async def test_no_batch_is_accepted_whose_file_has_just_gone(node, customer, monkeypatch):
    async def collect_meanwhile(*_):
        await node.collect_blobs(int(time.time()) + DAY)

    file = ok(await customer.upload("batch", b"{}"))
    monkeypatch.setattr(node.blobs, "require_space", collect_meanwhile)
    assert refusal_of(await create(customer, file["id"])) == (400, "invalid_input_file")


def computing(node, text):
    return {
        "duration": "1800d",
        "reward": "0.01",
        "fund": [{"token": node.deployment.contracts.usdc, "amount": "1"}],
        "calls": [{"compute": {"model": "chat", "input": text}}],
    }


async def containers(node):
    return set(await node.database.read(lambda db: [*db.scalars(select(small_blobs.c.content))]))


async def test_the_job_that_an_automation_starts_keeps_its_container_as_any_does(node, provider):
    async with AsyncAutomations(node.deployment) as owner:
        await owner.execute((await owner.create(computing(node, "run"))).id)
    (container,) = await containers(node)
    await node.sync()
    (job,) = (await node.get("/evm/jobs"))["jobs"]
    await node.chain.advance(2 * DAY)
    last = RETENTION + DAY + job["sla_secs"]
    assert await held(node, last - MARGIN, container) == [True]
    assert await held(node, last + 1, container) == [False]


async def test_anyone_may_upload_an_automations_container_after_it_was_created(node, provider):
    """An owner that is a contract cannot."""
    async with AsyncAutomations(node.deployment) as owner:
        plan = await owner.plan_create(computing(node, "late"))
        await owner.send(plan)
    container = plan.tasks[0].container
    cids = [cid_of(container).encode()]
    await node.database.write(lambda db: blob_queries.drop(db, blob_queries.records(db, cids), 0))
    signer = await node.new_customer(tokens=0)
    for content in (container, A):
        ok(await signer.upload("input", content))
    assert await held(node, UNREFERENCED_SECS + 1, container, A) == [True, False]
    assert (await node.database.read(blob_usage.totals)).unnamed == 0
    assert await held(node, 100 * DAY, container) == [True]


async def test_an_automation_keeps_only_the_container_that_it_lists(node, provider):
    async with AsyncAutomations(node.deployment) as owner:
        await owner.create(computing(node, "first"))
        (first,) = await containers(node)
        snapshot = await node.chain.snapshot()
        await owner.update(1, computing(node, "undone"))
        (undone,) = await containers(node) - {first}
        assert await held(node, RETENTION - MARGIN, first, undone) == [True, True]
        await reorg(node, snapshot)
        assert await held(node, RETENTION + 1, first, undone) == [True, False]

    async with AsyncAutomations(node.deployment) as owner:
        expires_at = (await owner.update(1, computing(node, "second"))).expires_at
    (second,) = await containers(node) - {first}
    assert await held(node, RETENTION + 2 * DAY, first, second) == [False, True]

    await node.chain.advance(expires_at + RETENTION - MARGIN - await node.chain.now())
    assert await held(node, 4000 * DAY, second) == [True]
    await node.chain.advance(MARGIN + 1)
    assert await held(node, 4002 * DAY, second) == [False]
