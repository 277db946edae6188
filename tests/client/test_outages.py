"""A lost reply or a restart never pays twice, and never loses a job."""

import asyncio

import pytest

from piecework import (
    JobUnreachable,
    NodeError,
    OutcomeUnknown,
    State,
    SubmissionUnknown,
)
from tests.client.answers import chat_body
from tests.nodeapi.proxy import afterwards, instead, refusal
from tests.support.http import HANG_UP, Reply
from tests.support.proxy import answer, rpc_error
from tests.support.waiting import eventually

MANY = "/evm/ops/many"
LOSSES = {
    "dropped after": afterwards(HANG_UP),
    "dropped before": instead(HANG_UP),
    "504 after": afterwards(refusal(504, "receipt_timeout")),
    "a proxy's 502 before": instead(Reply(502, b"Bad gateway")),
    "garbled after": afterwards(Reply(200, b'{"answ')),
}


@pytest.mark.parametrize("loss", LOSSES)
async def test_an_order_whose_response_is_lost_is_posted_once(client, provider, wire, loss):
    wire.on(MANY, LOSSES[loss], times=1)
    submitted = await client.submit("chat", "hi")

    assert [job.job_id for job in await client.list()] == [submitted.job_id]
    assert client.spent == submitted.escrow
    assert all(op == wire.ops()[0] for op in wire.ops())


async def test_an_order_of_unknown_fate_keeps_its_id_and_its_share_of_the_limit(
    new_client, provider, wire
):
    client = new_client(patience=0)
    wire.on(MANY, instead(HANG_UP))
    with pytest.raises(SubmissionUnknown) as unknown:
        await client.submit("chat", "hi")
    draft = unknown.value.draft
    assert draft.job_id in str(unknown.value)

    # The first copy may still be on its way, so this refusal proves nothing.
    wire.on(MANY, instead(refusal(429, "rate_limit_exceeded")))
    with pytest.raises(SubmissionUnknown):
        await client.post(draft)
    assert client.spent == draft.escrow

    wire.heal()
    for _ in range(2):
        assert (await client.post(draft)).job_id == draft.job_id
    assert (len(await client.list()), client.spent) == (1, draft.escrow)


async def test_a_certain_rejection_frees_the_limit(client, provider, wire):
    wire.on(MANY, instead(refusal(429, "rate_limit_exceeded")))
    with pytest.raises(NodeError, match="rate_limit_exceeded"):
        await client.submit("chat", "hi")
    assert client.spent == 0


async def test_a_wait_rides_out_a_restart(client, provider, node, wire):
    job_id = (await client.submit("chat", "hi")).job_id
    result = asyncio.create_task(client.result(job_id))
    await eventually(lambda: wire.seen("/v1/jobs/wait"))

    await node.stop()
    polls = len(wire.seen("/v1/jobs/wait"))
    await eventually(lambda: len(wire.seen("/v1/jobs/wait")) > polls + 4)
    await node.start()
    await provider.answer(job_id, chat_body("back"))
    assert (await result).text == "back"


async def test_a_node_that_stays_away_leaves_the_caller_with_the_id(new_client, provider, wire):
    client = new_client(patience=0)
    wire.on("/v1/jobs/wait", instead(HANG_UP))
    with pytest.raises(JobUnreachable) as unreachable:
        await client.run("chat", "hi")
    assert (await client.job(unreachable.value.job_id)).state is State.OPEN


async def test_an_outage_of_the_rpc_endpoint_delays_a_result(new_client, provider, node, proxy):
    client = new_client(node.deployment.model_copy(update={"rpc_url": proxy.url}))
    job_id = (await client.submit("chat", "hi")).job_id
    await provider.answer(job_id, chat_body("checked"))

    proxy.down, calls = True, len(proxy.requests)
    result = asyncio.create_task(client.result(job_id))
    await eventually(lambda: len(proxy.requests) > calls)
    proxy.heal()
    assert (await result).text == "checked"


async def test_an_endpoints_own_error_is_waited_out_and_a_missing_method_is_not(
    new_client, provider, node, proxy
):
    client = new_client(node.deployment.model_copy(update={"rpc_url": proxy.url}))
    job_id = (await client.submit("chat", "hi")).job_id
    await provider.answer(job_id, chat_body("checked"))

    proxy.on("eth_call", answer(rpc_error("no such method", -32601)), times=1)
    with pytest.raises(JobUnreachable, match="no such method"):
        await client.result(job_id)
    proxy.on("eth_call", answer(rpc_error("internal error", -32603)), times=2)
    assert (await client.result(job_id)).text == "checked"


@pytest.mark.parametrize("loss", ["dropped after", "dropped before"])
async def test_money_moves_once_and_a_cancel_lands_when_responses_are_lost(
    client, provider, wire, loss
):
    wire.on(MANY, LOSSES[loss], times=1)
    assert (await client.deposit("3")).prepaid == 3_000_000
    wire.on(MANY, LOSSES[loss], times=1)
    assert (await client.withdraw("1")).prepaid == 2_000_000

    job_id = (await client.submit("chat", "hi")).job_id
    wire.on(MANY, LOSSES[loss], times=1)
    assert (await client.cancel(job_id)).state is State.CANCELLED


async def test_a_lost_deposit_is_not_taken_for_other_money_that_comes(client, chain, wire):
    wallet, registry = chain.wallet("client"), chain.contracts.job_registry

    async def lost_while_the_balance_grows(request):
        await chain.send(wallet, chain.contracts.usdc.call("approve", registry.address, 5_000_000))
        await chain.send(wallet, registry.call("deposit", 5_000_000))
        return HANG_UP

    wire.on(MANY, lost_while_the_balance_grows, times=1)
    assert (await client.deposit("3")).prepaid == 8_000_000


async def test_a_deposit_of_unknown_fate_says_to_check_first(new_client, wire):
    wire.on(MANY, instead(HANG_UP))
    with pytest.raises(OutcomeUnknown, match="Check the balance"):
        await new_client(patience=0).deposit("1")
