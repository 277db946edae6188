"""Their client or ours, with their worker or ours, on the development chain."""

import pytest

from piecework.protocol.wire.base import MAX_INLINE_BYTES
from tests.support.waiting import eventually
from tests.vorq.workers import RATES, REFUSED, TOKENS, our_worker, their_worker


async def balance(node, role):
    return await node.chain.contracts.usdc.read("balanceOf", node.chain.wallet(role).address)


async def test_a_result_is_paid_for_and_a_failure_costs_the_gas_fee_alone(node, worker, client):
    before = await balance(node, "client"), await balance(node, "provider")
    served, failed = await client.submit("Grüße, 世界"), await client.submit(REFUSED)
    assert await client.outcome(served) == "Grüße, 世界"
    assert await client.outcome(failed) == "provider_fail"

    job, fees = await node.job(served), node.catalog.fees
    assert (job["designated"], job["completion_tok"]) == (1, TOKENS)
    charge = -(-(job["units_in"] + 4 * TOKENS) // 10)  # 0.1 and 0.4 atomic units each, rounded up
    assert await balance(node, "provider") == before[1] + charge
    cost = charge + fees.fee_on(charge) + 2 * fees.gas_fee
    assert await balance(node, "client") == before[0] - cost


async def test_an_input_and_a_result_past_the_inline_limit_arrive_whole(worker, client):
    prompt = "0123456789abcdef" * (MAX_INLINE_BYTES // 16 + 1)
    intact = await client.outcome(await client.submit(prompt)) == prompt
    assert intact


async def test_a_job_can_be_cancelled_until_it_is_claimed(node, model, worker, client):
    model.gate.clear()
    underpaid = await client.submit_open("Hello", rate_in="0.01", rate_out="0.01")
    claimed = await client.submit("Hello")
    await eventually(lambda: model.received, timeout=60)

    await client.cancel(underpaid)
    with pytest.raises(client.Refused, match=r"NotCancellable|claimed"):
        await client.cancel(claimed)
    model.gate.set()
    assert [await client.outcome(job) for job in (underpaid, claimed)] == ["cancelled", "Hello"]


async def test_each_line_of_a_batch_gets_its_own_outcome(worker, client):
    first, refused, third = await client.batch(["one", REFUSED, "three"])
    assert (first, third) == ("one", "three")
    # Our client shows the provider's own reason, which only our worker gives.
    assert refused in ("provider_fail", "job_failed", "invalid_input")


@pytest.mark.parametrize("serving", [their_worker, our_worker])
async def test_an_open_order_waits_for_whichever_provider_comes(
    node, model, client, serving, tmp_path
):
    job_id = await client.submit_open("Anyone?", **RATES)
    await node.restart()
    async with serving(node, model, tmp_path):
        assert await client.outcome(job_id) == "Anyone?"
    job = await node.job(job_id)
    assert (job["designated"], job["provider_id"]) == (0, 1)
