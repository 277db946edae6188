"""Signatures and job ids are public. Repeating them must cost their owners nothing."""

import asyncio

from piecework.protocol.ids import cid_of
from tests.support import eventually
from tests.support.node import ok, refusal_of
from tests.support.writes import WritePath


async def test_replaying_a_deposit_does_not_use_up_its_owners_rate_limit(node, customer):
    unknown, deposit = await node.new_customer(0), await customer.deposit_op(100)
    assert (await customer.send_many([deposit]))[0]["status"] == 201
    replays = await unknown.send_many([deposit] * 40)
    assert (await customer.send_many([await customer.withdraw_op(100)]))[0]["status"] == 201
    assert {answer["status"] for answer in replays} == {409}


async def test_replaying_an_update_does_not_use_up_its_providers_rate_limit(node, provider):
    unknown, update = await node.new_customer(0), await provider.capacity_op(5, later=5)
    ok(await provider.send(update))
    replays = await unknown.send_many([update] * 110)
    ok(await provider.send(await provider.capacity_op(6, later=10)))
    assert {answer["body"]["reason"] for answer in replays} == {"StaleOp"}


async def test_copies_of_one_hand_back_count_once(node, customer, provider):
    job_id, allowance = await customer.post(), WritePath(node).rates.hand_backs
    await provider.claim(job_id)
    before = allowance.left(provider.id)
    answers = await customer.send_many([await provider.fail_op(job_id)] * 200)
    assert {answer["status"] for answer in answers} == {201}
    assert allowance.left(provider.id) >= before - 1


async def test_a_spent_settle_stores_and_queues_nothing(node, customer, provider):
    """Its signature covers no result, and a settle passes the limit on the queue."""
    job_id = await customer.post()
    await provider.claim(job_id)
    settle = await provider.settle_op(job_id, located=False)
    ok(await provider.send(settle))

    replay = await customer.send(settle.model_copy(update={"result": b"junk"}))
    assert refusal_of(replay) == (409, "NotClaimed")
    assert (await node.http.get(f"/ipfs/{cid_of(b'junk')}")).status_code == 404


async def test_a_crowd_of_waits_does_not_hide_another_jobs_end(node, customer):
    WritePath(node).limits.waits.size = 1
    crowded, ended = await customer.post(), await customer.post()
    ok(await customer.cancel(ended))

    async def wait(*job_ids):
        return await node.http.post("/v1/jobs/wait", json={"job_ids": job_ids, "wait_secs": 30})

    crowd = asyncio.create_task(wait(crowded))
    await eventually(lambda: WritePath(node).wakeups.listeners_on(crowded))
    refused, answered = await wait(crowded), await wait(crowded, ended)
    ok(await customer.cancel(crowded))
    await crowd
    assert refusal_of(refused) == (429, "too_many_waits")
    assert [job["job_id"] for job in ok(answered)["jobs"]] == [ended]


async def test_an_empty_wallet_takes_no_turn_from_funded_orders(node):
    unknown = await node.new_customer(0)
    async with WritePath(node).orders.lock, asyncio.timeout(10):
        refused = await unknown.submit(await unknown.order())
    assert refusal_of(refused) == (400, "insufficient_funds")
