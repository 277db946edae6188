"""Batches, and an outbox that loses nothing to restarts and outages."""

import asyncio
import time

import pytest

from piecework.node.blobs.cleanup.retention import Moment
from piecework.node.db.database import DatabaseUnavailable
from piecework.node.relay import outbox_queries
from piecework.protocol.ids import from_hex
from piecework.protocol.wire.base import MAX_SMALL_BLOB_BYTES
from tests.support import eventually
from tests.support.http import HANG_UP
from tests.support.node import HOUR, ok, refusal_of
from tests.support.proxy import answer, forward_then, rpc_error
from tests.support.writes import WritePath


def transactions_of(answers):
    assert {answer["status"] for answer in answers} == {201}, answers
    return {answer["body"]["tx_hash"] for answer in answers}


async def sent_by_relayer(chain, block="latest"):
    count = await chain.rpc.call("eth_getTransactionCount", chain.wallet("relayer").address, block)
    return int(count, 16)


async def until_pending(chain, count=1):
    async def arrived():
        return await sent_by_relayer(chain, "pending") - await sent_by_relayer(chain) >= count

    await eventually(arrived)


async def until_state(node, job_id, state):
    async def reached():
        response = await node.http.get(f"/evm/jobs/{job_id}")
        return response.is_success and response.json()["state"] == state

    await eventually(reached)


async def test_what_is_queued_together_shares_transactions_of_64_lines(node, customer, provider):
    orders = [await customer.order() for _ in range(65)]
    assert len(transactions_of(await customer.send_many(orders))) == 2
    job_ids = [order.job_id for order in orders[:10]]
    for make in (provider.claim_op, provider.settle_op):
        answers = await provider.send_many([await make(job_id) for job_id in job_ids])
        assert len(transactions_of(answers)) == 1

    steps = (await node.get(f"/v1/jobs/{job_ids[0]}/receipt"))["steps"]
    assert [step["tx_jobs"] for step in steps] == [64, 10, 10]
    assert await WritePath(node).database.read(outbox_queries.load) == []


async def test_a_batch_is_estimated_only_if_it_fails_within_what_its_like_needed(
    node, proxy, customer, provider
):
    await node.restart(rpc_url=proxy.url)

    async def estimates_for(job_ids):
        proxy.requests.clear()
        answers = await provider.send_many([await provider.claim_op(each) for each in job_ids])
        return proxy.count("eth_estimateGas"), [answer["status"] for answer in answers]

    orders = [await customer.order() for _ in range(15)]
    await customer.send_many(orders)
    ids = [order.job_id for order in orders]
    assert await estimates_for(ids[:4]) == (1, [201] * 4)
    assert await estimates_for(ids[4:8]) == (0, [201] * 4)
    assert await estimates_for(ids[7:11]) == (1, [409, 201, 201, 201])
    WritePath(node).simulator.remember_gas("claim", 4, 100_000)
    assert await estimates_for(ids[11:]) == (1, [201] * 4)


async def test_large_batches_of_any_size_share_an_estimate(node, proxy, customer):
    await node.restart(rpc_url=proxy.url)

    async def estimates_for(lines):
        orders = [await customer.order() for _ in range(lines)]
        proxy.requests.clear()
        assert len(transactions_of(await customer.send_many(orders))) == 1
        return proxy.count("eth_estimateGas")

    assert [await estimates_for(lines) for lines in (16, 64, 15)] == [1, 0, 1]


async def test_a_rejected_line_gets_its_own_response_and_is_not_paid_for(node, customer, provider):
    frozen = await node.new_customer()
    job_ids = [await customer.post(), await frozen.post(), "0x" + "00" * 32, await customer.post()]
    await node.curate("usdc", "blacklist", frozen.address)
    claims = [await provider.claim_op(job_id) for job_id in job_ids]
    answers = await provider.send_many([*claims, {"op": "claim"}, {"op": "dance"}])

    assert [answer["status"] for answer in answers] == [201, 409, 409, 201, 400, 400]
    assert answers[1]["body"]["reason"] == "unknown"
    assert "blacklisted" in answers[1]["body"]["message"].lower()
    assert answers[2]["body"] == {"ok": False, "reason": "UnknownJob"}
    mined = await node.chain.rpc.call("eth_getTransactionByHash", answers[0]["body"]["tx_hash"])
    assert job_ids[0][2:] in mined["input"]
    assert job_ids[1][2:] not in mined["input"]


async def overtaken_by_a_cancel(chain, customer, provider, job_ids):
    """The answers to claims on `job_ids` when the first job's cancel is mined just before."""
    claims = [await provider.claim_op(job_id) for job_id in job_ids]
    now = await chain.now()
    signature = customer.wallet.sign(customer.domains.cancel(job_ids[0], now))
    cancel = chain.contracts.job_registry.call("cancel", job_ids[0], now, signature)
    await chain.automine(False)
    answers = asyncio.create_task(provider.send_many(claims))
    await until_pending(chain)

    await chain.rpc.call("anvil_impersonateAccount", customer.address)
    fees = {"gas": hex(10**6), "maxFeePerGas": hex(10**12), "maxPriorityFeePerGas": hex(10**12)}
    await chain.rpc.call("eth_sendTransaction", cancel.as_request(customer.address) | fees)
    await chain.mine()
    await chain.automine(True)
    return await answers


async def test_a_line_that_is_skipped_on_chain_is_answered_as_rejected(chain, customer, provider):
    job_ids = [await customer.post(), await customer.post()]
    skipped, applied = await overtaken_by_a_cancel(chain, customer, provider, job_ids)
    assert (skipped["status"], skipped["body"]["reason"]) == (409, "NotOpen")
    assert applied["status"] == 201


async def test_a_transaction_that_reverts_is_answered_with_its_reason(chain, customer, provider):
    (reverted,) = await overtaken_by_a_cancel(chain, customer, provider, [await customer.post()])
    assert (reverted["status"], reverted["body"]["reason"]) == (409, "NotOpen")


async def test_a_batch_that_passes_the_blocks_gas_limit_is_split(chain, customer):
    orders = [await customer.order() for _ in range(16)]
    await chain.rpc.call("evm_setBlockGasLimit", hex(1_000_000))
    await chain.mine()
    assert len(transactions_of(await customer.send_many(orders))) > 1


async def burn_all_gas_in_payments_by(chain, payer):
    """Put the token behind a proxy that does to `payer` what hostile account code does on USDC."""
    token, moved = chain.contracts.usdc.address, "0x" + "70" * 20
    code = await chain.rpc.call("eth_getCode", token, "latest")
    await chain.rpc.call("anvil_setCode", moved, code)
    if_payer_then_burn = f"60043573{payer[2:]}14604957"
    delegate = f"365f5f375f5f365f73{moved[2:]}5af43d5f5f3e6045573d5ffd5b3d5ff3"
    await chain.rpc.call("anvil_setCode", token, f"0x{if_payer_then_burn}{delegate}5bfe")
    await chain.mine()


async def test_a_claim_that_burns_all_gas_holds_up_no_other(node, chain, customer, provider):
    hostile = await node.new_customer()
    job_ids = [await customer.post(), await hostile.post(), await customer.post()]
    *together, later = [await provider.claim_op(job_id) for job_id in job_ids]
    await burn_all_gas_in_payments_by(chain, hostile.address)
    await chain.automine(False)
    split = asyncio.create_task(provider.send_many(together))
    await until_pending(chain)
    following = asyncio.create_task(provider.send(later))
    await until_pending(chain, 2)
    await chain.mine()

    applied, refused = await split
    assert applied["status"] == (await following).status_code == 201
    assert (refused["status"], refused["body"]["reason"]) == (409, "TokenOutOfGas")


async def test_a_batch_that_the_endpoint_will_not_simulate_is_split(
    node, proxy, customer, provider
):
    job_ids = [await customer.post(), await customer.post()]
    await provider.send_many([await provider.claim_op(job_id) for job_id in job_ids])
    await node.restart(rpc_url=proxy.url, receipt_timeout_secs=8)

    async def low_gas_cap(request):
        both = all(job_id[2:] in request.params[0]["data"] for job_id in job_ids)
        return rpc_error("out of gas") if both else await request.forward()

    proxy.on("eth_call", low_gas_cap)
    answers = await provider.send_many([await provider.settle_op(job_id) for job_id in job_ids])
    assert len(transactions_of(answers)) == 2


async def test_an_outage_does_not_use_up_a_settles_attempts(node, proxy, customer, provider):
    job_id = await customer.post()
    await provider.claim(job_id)
    await node.restart(rpc_url=proxy.url)
    estimates = [HANG_UP, HANG_UP, hex(30_000)]  # The last is mined, and runs out of gas.

    async def next_estimate(request):
        return estimates.pop(0)

    proxy.on("eth_estimateGas", next_estimate, times=len(estimates))
    assert (await provider.settle(job_id))["status"] == "success"


async def test_a_restart_finds_the_transaction_that_it_had_sent(node, chain, customer):
    await node.restart(receipt_timeout_secs=0.3)
    orders, before = [await customer.order() for _ in range(3)], await sent_by_relayer(chain)
    await chain.automine(False)
    answers = await customer.send_many(orders)
    assert {a["body"]["error"]["type"] for a in answers} == {"receipt_timeout"}
    await until_pending(chain)
    await node.stop()

    await chain.rpc.call("anvil_dropAllTransactions")
    await chain.automine(True)
    await node.start()
    for order in orders:
        await until_state(node, order.job_id, 0)
    await eventually(lambda: WritePath(node).outbox.queued == 0)
    assert await sent_by_relayer(chain) == before + 1


async def test_a_settle_outlives_an_outage_and_a_restart(node, proxy, customer, provider):
    job_id = await customer.post()
    await provider.claim(job_id)
    await node.restart(rpc_url=proxy.url, receipt_timeout_secs=0.2)
    proxy.down = True
    await eventually(lambda: WritePath(node).sync.status.reason == "chain_unreachable")

    assert refusal_of(await provider.send(await provider.claim_op(job_id)))[0] == 503
    assert refusal_of(await provider.send(await provider.settle_op(job_id, b"kept")))[0] == 504
    await WritePath(node).blobs.collect(Moment(2**31, 2**31, 0))
    await node.restart()
    await until_state(node, job_id, 2)
    assert (await node.http.get(f"/ipfs/{(await node.job(job_id))['result_cid']}")).text == "kept"


async def test_a_settle_whose_log_was_left_out_keeps_its_result(node, proxy, customer, provider):
    job_id = await customer.post()
    await provider.claim(job_id)
    await node.restart(rpc_url=proxy.url)
    proxy.on("eth_getLogs", answer([]), times=1)
    cid = (await provider.settle(job_id, b"paid for"))["result_cid"]

    await node.restart()  # The follower's own second look does not outlive this.
    await WritePath(node).collect_blobs(int(time.time()) + HOUR)
    assert (await node.http.get(f"/ipfs/{cid}")).text == "paid for"
    assert (await node.job(job_id))["result_cid"] == cid


async def test_an_order_rejected_in_an_outage_is_never_sent_later(node, proxy, chain, customer):
    await node.restart(rpc_url=proxy.url)
    order = await customer.order()
    proxy.on("eth_estimateGas", answer(HANG_UP))
    proxy.on("eth_getTransactionCount", answer(HANG_UP))
    refused = await customer.submit(order)
    assert (refused.status_code, refused.json()["error"]["type"]) == (503, "chain_unreachable")
    assert refused.headers["x-vorq-retryable"] == "true"

    await node.restart()
    await customer.post()
    assert not (await chain.contracts.job_registry.read("getJob", from_hex(order.job_id)))[0]


async def test_a_lost_reply_to_a_broadcast_sends_nothing_twice(node, proxy, chain, customer):
    await node.restart(rpc_url=proxy.url)
    before = await sent_by_relayer(chain)
    proxy.on("eth_sendRawTransaction", forward_then(HANG_UP), times=1)
    await customer.post()
    assert await sent_by_relayer(chain) == before + 1


async def test_an_empty_relayer_says_so_and_resumes_on_a_top_up(node, chain, customer):
    relayer = chain.wallet("relayer").address
    await chain.set_coin(relayer, 0)
    first = asyncio.create_task(customer.submit(await customer.order()))
    await eventually(lambda: WritePath(node).outbox.paused)
    assert refusal_of(await customer.submit(await customer.order())) == (503, "relayer_funds")

    await chain.set_coin(relayer, 10**20)
    assert ok(await first)["tx_hash"]


async def test_a_full_queue_rejects_orders_and_never_a_settle(node, chain, customer, provider):
    job_id = await customer.post()
    await provider.claim(job_id)
    await node.restart(max_queued_ops=1)
    await chain.automine(False)
    queued = asyncio.create_task(customer.post())
    await until_pending(chain)

    assert refusal_of(await customer.submit(await customer.order())) == (503, "relay_queue_full")
    settled = asyncio.create_task(provider.settle(job_id))
    await until_pending(chain, 2)
    await chain.mine()
    assert (await settled)["status"] == "success"
    await queued


@pytest.mark.parametrize("size", [10, 2 * MAX_SMALL_BLOB_BYTES])
async def test_an_order_is_not_sent_if_its_container_cannot_be_stored(
    node, chain, customer, size, monkeypatch
):
    (node.folder / "blobs" / "incoming").rmdir()

    def no_room(*_, **__):
        raise DatabaseUnavailable("database or disk is full")

    if size < MAX_SMALL_BLOB_BYTES:
        monkeypatch.setattr("piecework.node.blobs.blob_queries.admit", no_room)
    head = await chain.head()
    refused = await customer.submit(await customer.order(sealed=b"\x01" + bytes(200 + size)))
    assert (refused.status_code, refused.json()["error"]["type"]) == (503, "pinner_unavailable")
    assert await chain.head() == head
