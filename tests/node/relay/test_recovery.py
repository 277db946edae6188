"""A node of one process through a full disk, a lagging endpoint, a late reorg and a stop."""

import asyncio
import threading

import pytest

from piecework.node.cluster.bus import EventBus
from piecework.node.cluster.election import Election
from piecework.node.cluster.wakeups import Wake
from piecework.node.db.database import Database, DatabaseUnavailable, sqlite_url
from piecework.node.indexer import index_queries
from piecework.node.relay import outbox_queries
from piecework.protocol.ids import keccak, to_hex
from tests.node.batches.test_batches import Batch
from tests.node.relay.test_batcher import sent_by_relayer, until_pending, until_state
from tests.support import eventually
from tests.support.http import HANG_UP
from tests.support.node import ok, refusal_of
from tests.support.proxy import answer, rpc_error
from tests.support.writes import WritePath


@pytest.mark.parametrize(
    ("module", "write"),
    [
        (outbox_queries, "assign"),
        (outbox_queries, "save_record"),
        (index_queries, "apply"),
        (outbox_queries, "remove"),
    ],
)
async def test_a_write_that_finds_the_disk_full_costs_a_term_and_nothing_else(
    node, chain, customer, monkeypatch, module, write
):
    def no_room(*_):
        monkeypatch.setattr(module, write, real)
        raise DatabaseUnavailable("database or disk is full")

    real, before = getattr(module, write), await sent_by_relayer(chain)
    monkeypatch.setattr("piecework.node.cluster.election.PAUSE_AFTER_FAULT_SECS", 0.01)
    monkeypatch.setattr(module, write, no_room)
    await until_state(node, await customer.post(), 0)
    assert WritePath(node).election.terms_led == 2
    assert await sent_by_relayer(chain, "pending") == before + 1


async def test_a_settle_is_tried_again_while_the_endpoint_has_not_seen_its_claim(
    node, proxy, customer, provider
):
    job_id = await customer.post()
    await provider.claim(job_id)
    await node.restart(rpc_url=proxy.url)

    not_claimed = rpc_error("execution reverted", 3, data=to_hex(keccak(b"NotClaimed()")[:4]))
    refusals = []

    async def lagging(request):
        if job_id[2:] in request.params[0]["data"] and len(refusals) < 4:
            refusals.append(request.method)
            return not_claimed
        return await request.forward()

    for method in ("eth_estimateGas", "eth_call"):
        proxy.on(method, lagging)
    assert (await provider.settle(job_id))["status"] == "success"
    assert len(refusals) == 4

    never_claimed = await provider.settle_op(await customer.post())
    assert refusal_of(await provider.send(never_claimed)) == (409, "NotClaimed")


async def test_a_settle_outlasts_an_endpoint_that_rejects_it_or_has_lost_the_contracts(
    node, proxy, customer, provider
):
    job_ids = [await customer.post() for _ in range(3)]
    await provider.send_many([await provider.claim_op(job_id) for job_id in job_ids])
    await node.restart(rpc_url=proxy.url)
    proxy.on("eth_sendRawTransaction", answer(rpc_error("exceeds the configured cap")), times=1)
    assert (await provider.settle(job_ids[0]))["status"] == "success"

    async def without_code_once(request):
        if job_ids[1][2:] not in request.params[0]["data"]:
            return await request.forward()
        proxy.heal()
        return "0x"

    proxy.on("eth_call", without_code_once)
    answers = await provider.send_many([await provider.settle_op(each) for each in job_ids[1:]])
    assert [each["status"] for each in answers] == [201, 201]


@pytest.mark.parametrize("restarts", [False, True])
async def test_an_order_that_the_node_said_it_keeps_trying_outlasts_an_outage(
    node, proxy, customer, monkeypatch, restarts
):
    await node.restart(rpc_url=proxy.url, receipt_timeout_secs=0.05)
    order = await customer.order()
    proxy.on("eth_estimateGas", answer(HANG_UP))
    assert (await customer.submit(order)).status_code == 504
    if restarts:
        await node.restart(rpc_url=proxy.url)
    (pending,) = WritePath(node).outbox.pending.values()
    monkeypatch.setattr("piecework.node.relay.batcher.MAX_ATTEMPTS", 1)
    outages = pending.outages
    await eventually(lambda: pending.outages > outages)
    proxy.heal()
    await until_state(node, order.job_id, 0)


async def test_a_settle_that_is_queued_is_not_rejected_with_the_rest_of_its_request(
    node, customer, provider, monkeypatch
):
    def no_room(*_):
        raise DatabaseUnavailable("database or disk is full")

    claimed, fresh = await customer.post(), await customer.post()
    await provider.claim(claimed)
    monkeypatch.setattr("piecework.node.sponsorship.sponsored_gas_queries.wallet_payers", no_room)
    ops = [await provider.settle_op(claimed), await provider.claim_op(fresh)]
    assert [each["status"] for each in await provider.send_many(ops)] == [201, 503]


async def test_a_batch_that_a_term_may_cut_short_admits_nobody_elses_order(node, customer):
    parts, together = WritePath(node), []
    accept = parts.outbox.accept

    def counting(operations, exclude=None):
        together.append(len(operations))
        return accept(operations, exclude)

    parts.outbox.accept = counting
    async with parts.orders.lock:
        await Batch.of(customer, [await customer.order()])
        await eventually(lambda: parts.orders.waiting)
        posting = asyncio.create_task(customer.post())
        await eventually(lambda: len(parts.orders.waiting) == 2)
    await posting
    assert together == [1, 1]


@pytest.fixture
def database(tmp_path):
    database = Database(sqlite_url(tmp_path / "bare.db"))
    yield database
    database.close()


async def test_a_stop_is_not_lost_in_a_fault_that_comes_with_it(database):
    async def lead(term):
        try:
            await asyncio.Event().wait()
        finally:
            if term.number == 1:
                raise DatabaseUnavailable("database or disk is full")

    election = Election(database, EventBus(database), rpc=None, lease_secs=6)
    standing = asyncio.create_task(election.run(lead, lambda: None))
    await eventually(lambda: election.leads)
    await asyncio.sleep(0)
    standing.cancel()
    await eventually(lambda: standing.done() or election.terms_led > 1)
    assert standing.cancelled()


async def test_a_bug_in_the_leader_is_not_taken_for_an_outage(database):
    async def lead(term):
        raise ZeroDivisionError

    with pytest.raises(ExceptionGroup) as raised:
        await Election(database, EventBus(database), rpc=None, lease_secs=6).run(lead, lambda: None)
    assert raised.group_contains(ZeroDivisionError)


async def test_a_write_that_outlives_its_term_is_not_counted_twice_by_the_next(database):
    news, stored, mirrored, on_disk = EventBus(database), [], [], threading.Event()

    def slow_write(db):
        stored.append("block")
        on_disk.wait(60)
        return Wake("block")

    def adopt(state):
        mirrored[:] = state

    news.snapshot(lambda db: list(stored), adopt)
    news.subscribe(Wake, lambda wake, _: mirrored.append(wake.topic))
    writing = asyncio.create_task(news.write(slow_write))
    await eventually(lambda: stored)
    loading = asyncio.create_task(news.load())
    await asyncio.sleep(0)
    on_disk.set()
    await asyncio.gather(writing, loading)
    assert mirrored == ["block"]


async def test_an_answered_order_that_fails_after_a_reorg_is_sent_again(
    node, chain, proxy, customer, monkeypatch
):
    monkeypatch.setenv("PIECEWORK_CONFIRMATIONS", "3")
    await node.restart(rpc_url=proxy.url)
    snapshot = await chain.snapshot()
    job_id = await customer.post()
    await node.stop()

    # On the new fork the same transaction meets a registry that refuses everything.
    registry = chain.contracts.job_registry.address
    code = await chain.rpc.call("eth_getCode", registry, "latest")
    (raw,) = {r.params[0] for r in proxy.requests if r.method == "eth_sendRawTransaction"}
    await chain.revert(snapshot)
    await chain.rpc.call("anvil_setCode", registry, "0x5f5ffd")
    await chain.rpc.call("eth_sendRawTransaction", raw)
    await eventually(lambda: is_mined(chain))
    await chain.rpc.call("anvil_setCode", registry, code)
    await chain.mine(3)

    await node.start()
    await until_state(node, job_id, 0)
    await chain.mine(65)

    async def is_final():
        return not WritePath(node).outbox.queued and not await read(
            outbox_queries.unconfirmed_batches
        )

    read = WritePath(node).database.read
    await eventually(is_final)


async def is_mined(chain):
    return await sent_by_relayer(chain) == await sent_by_relayer(chain, "pending")


async def test_a_node_that_is_stopping_is_not_ready_and_answers_what_it_holds(
    node, chain, customer
):
    await node.restart(drain_secs=60)
    await chain.automine(False)
    held = asyncio.create_task(customer.submit(await customer.order()))
    await until_pending(chain)
    stopping = asyncio.create_task(node.stop())
    await eventually(lambda: WritePath(node).wakeups.closed)
    assert (WritePath(node).readiness().ready, WritePath(node).readiness().reason) == (
        False,
        "stopping",
    )
    await chain.mine()
    assert ok(await held)["tx_hash"]
    await stopping


async def test_what_outlasts_the_drain_is_told_what_to_do(
    node, chain, proxy, customer, monkeypatch
):
    monkeypatch.setattr("piecework.node.app.LAST_RESPONSES_SECS", 2)
    await node.restart(rpc_url=proxy.url, drain_secs=0)
    await chain.automine(False)
    queued = asyncio.create_task(customer.submit(await customer.order()))
    await until_pending(chain)
    asked, released = asyncio.Event(), asyncio.Event()

    async def hang(request):
        asked.set()
        await released.wait()
        return rpc_error("too late")

    proxy.on("eth_getCode", hang)
    unchecked = asyncio.create_task(customer.submit(await customer.order()))
    await asked.wait()
    await node.stop()
    released.set()
    assert (await queued).json()["error"]["type"] == "receipt_timeout"
    assert refusal_of(await unchecked) == (503, "stopping")
    assert (await unchecked).headers["x-vorq-retryable"] == "true"
