"""A job's whole life, through the API, checked against the chain."""

import base64

import pytest

from piecework.protocol.ids import cid_of
from piecework.protocol.wire.ops import ReclaimOp
from tests.support.node import HOUR, ok, refusal_of


async def balances(chain, *roles):
    usdc = chain.contracts.usdc
    return [await usdc.read("balanceOf", chain.wallet(role).address) for role in roles]


async def status_of(node, job_id):
    job = await node.get(f"/v1/jobs/{job_id}")
    assert "error" not in job
    return job["status"], job["vorq"]["state"], job["vorq"]["ended_because"]


@pytest.mark.parametrize("located", [True, False])
async def test_each_write_is_visible_as_soon_as_it_is_answered(node, customer, provider, located):
    order = await customer.order(located=located)
    posted = ok(await customer.submit(order))
    assert set(posted) == {"job_id", "task_cid", "tx_hash"}
    assert await status_of(node, order.job_id) == ("queued", 0, 0)
    assert (await node.http.get(f"/ipfs/{posted['task_cid']}")).content == order.container

    await provider.claim(order.job_id)
    assert await status_of(node, order.job_id) == ("in_progress", 1, 0)

    settled = await provider.settle(order.job_id, b"answer", 10, located=located)
    job = await node.get(f"/v1/jobs/{order.job_id}")
    assert settled["status"] == "success"
    assert job["as_of_block"] >= settled["block_number"]
    assert (job["status"], job["model"]) == ("completed", "chat")
    assert job["result_cid"] == settled["result_cid"] == cid_of(b"answer")
    assert (job["vorq"]["fee"], job["vorq"]["gas_fee"]) == ("0.000001", "0.03")
    assert (await node.http.get(f"/ipfs/{job['result_cid']}")).content == b"answer"


async def test_a_receipt_names_what_the_token_really_moved(node, chain, customer, provider):
    roles = ("provider", "treasury", "client")
    before = await balances(chain, *roles)
    job_id = await customer.post()
    await provider.claim(job_id)
    settled = await provider.settle(job_id, completion_tok=450)
    after = await balances(chain, *roles)

    receipt = await node.get(f"/v1/jobs/{job_id}/receipt")
    assert [now - then for now, then in zip(after, before, strict=True)] == [1000, 30_010, -31_010]
    assert receipt["job"]["escrow"] == "0.032121"
    assert [(p["address"], p["amount"]) for p in receipt["payments"]] == [
        (chain.wallet(role).address, amount)
        for role, amount in zip(roles, ("0.001", "0.03001", "0.001111"), strict=True)
    ]
    mined = await chain.rpc.call("eth_getTransactionReceipt", settled["tx_hash"])
    assert [step["event"] for step in receipt["steps"]] == ["posted", "claimed", "settled"]
    assert receipt["steps"][-1]["gas"] == int(mined["gasUsed"], 16)


async def test_a_receipt_keeps_the_fees_and_payees_of_its_own_time(node, chain, customer, provider):
    job_id = await customer.post()
    await node.curate("job_registry", "setFees", 1000, 1)
    await provider.claim(job_id)
    await provider.settle(job_id, completion_tok=450)
    before = await node.get(f"/v1/jobs/{job_id}/receipt")

    newcomer = (await chain.new_wallet()).address
    await node.curate("provider_registry", "setOperator", 1, newcomer)
    await node.curate("job_registry", "setTreasury", newcomer)
    assert (await node.get(f"/v1/jobs/{job_id}/receipt"))["payments"] == before["payments"]
    assert before["payments"][1]["amount"] == "0.03001"


async def test_a_hand_back_carries_its_reason(node, customer, provider):
    job_id = await customer.post()
    await provider.claim(job_id)
    await provider.fail(job_id, fail_code="input_too_long", fail_detail=b"sealed")

    job = await node.job(job_id)
    assert await status_of(node, job_id) == ("failed", 3, 3)
    assert (job["fail_code"], base64.b64decode(job["fail_detail"])) == ("input_too_long", b"sealed")
    payments = (await node.get(f"/v1/jobs/{job_id}/receipt"))["payments"]
    assert [payment["amount"] for payment in payments] == ["0", "0.03", "0.002121"]


async def test_nobody_else_can_put_words_in_a_providers_mouth(node, customer, provider):
    job_id = await customer.post()
    await provider.claim(job_id)
    ok(await customer.send(await provider.fail_op(job_id, fail_code="forged")))
    job = await node.job(job_id)
    assert (job["ended_because"], job["fail_code"]) == (3, None)


async def test_an_open_job_expires_by_the_chains_clock_with_no_transaction(node, chain, customer):
    job_id = await customer.post(expires_in=100)
    await chain.advance(90, mine=False)
    assert await status_of(node, job_id) == ("queued", 0, 0)

    await chain.advance(11, mine=False)
    answer = ok(await node.http.post("/v1/jobs/wait", json={"job_ids": [job_id]}))
    assert answer["jobs"][0]["ended_because"] == 5
    assert await status_of(node, job_id) == ("cancelled", 3, 5)
    assert (await node.get("/evm/jobs", state="Open"))["jobs"] == []
    assert len((await node.get("/evm/jobs", state="Cancelled"))["jobs"]) == 1


async def test_only_an_overdue_job_is_reclaimed(node, chain, customer, provider):
    job_id = await customer.post()
    reclaim = [ReclaimOp(job_id=job_id)]
    assert (await customer.send_many(reclaim))[0]["body"]["reason"] == "NotClaimed"
    await provider.claim(job_id)
    assert (await customer.send_many(reclaim))[0]["body"]["reason"] == "SlaNotExpired"

    await chain.advance(HOUR + 1, mine=False)
    overdue = ok(await node.http.post("/v1/jobs/wait", json={"job_ids": [job_id]}))
    assert overdue["jobs"][0]["state"] == 1
    assert (await customer.send_many(reclaim))[0]["status"] == 201
    assert await status_of(node, job_id) == ("failed", 3, 4)


async def test_cancelling_twice_sends_one_transaction(node, chain, customer):
    job_id = await customer.post()
    assert ok(await customer.cancel(job_id))["tx_hash"]
    assert await status_of(node, job_id) == ("cancelled", 3, 2)

    head = await chain.head()
    assert ok(await customer.cancel(job_id)) == {"job_id": job_id, "tx_hash": None}
    assert await chain.head() == head


async def test_a_cancel_is_refused_with_the_contracts_reason(node, customer, provider):
    job_id, stranger = await customer.post(), await node.new_customer()
    assert refusal_of(await customer.cancel(job_id, age=700)) == (409, "StaleOp")
    assert refusal_of(await stranger.cancel(job_id)) == (409, "NotTheOwner")
    assert refusal_of(await customer.cancel("0x" + "00" * 32)) == (409, "NotTheOwner")
    await provider.claim(job_id)
    assert refusal_of(await customer.cancel(job_id)) == (409, "NotCancellable")


async def test_a_prepaid_job_draws_on_the_balance_and_the_rest_can_be_withdrawn(node, provider):
    customer = await node.new_customer(tokens=100_000)
    assert (await customer.send_many([await customer.deposit_op(100_000)]))[0]["status"] == 201
    job_id = await customer.post(prepaid=True)
    funds = await node.get(f"/evm/balances/{customer.address}")
    assert (funds["wallet"], funds["prepaid"], funds["prepaid_committed"]) == (
        "0",
        "0.1",
        "0.032121",
    )

    await provider.claim(job_id)
    await provider.settle(job_id, completion_tok=450)
    assert (await node.job(job_id))["prepaid"]
    too_much, all_of_it = await customer.withdraw_op(68_991), await customer.withdraw_op(68_990)
    assert (await customer.send_many([too_much]))[0]["body"]["reason"] == "InsufficientBalance"
    assert (await customer.send_many([all_of_it]))[0]["status"] == 201
    funds = await node.get(f"/evm/balances/{customer.address}")
    assert (funds["wallet"], funds["prepaid"], funds["withdrawal_nonce"]) == ("0.06899", "0", 1)
