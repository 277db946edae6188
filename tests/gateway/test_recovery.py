"""A call keeps its one job through a reorg, and through a node that loses the task."""

import asyncio

import openai
import pytest

from piecework.worker import server_model
from tests.client.batch.test_restored_node import PATIENCE, lose_every_payload
from tests.support import eventually
from tests.worker.market import RATES
from tests.worker.servers import completion


async def test_an_order_that_a_block_rejected_for_its_fees_is_not_paid_twice_after_a_reorg(
    gateway, market, node, chain, proxy, provider
):
    sent = []

    async def raise_the_fees_first(request):
        sent.append(request)
        await node.curate("job_registry", "setFees", 1000, 1_000_000)
        return await request.forward()

    await node.restart(rpc_url=proxy.url)
    await market.client.deposit("5")
    await gateway.restart(prepaid=True)
    await provider.poll()
    fork = await chain.snapshot()
    proxy.on("eth_sendRawTransaction", raise_the_fees_first)
    with pytest.raises(openai.APIStatusError, match="fees have risen"):
        await gateway.ask(retries=0, key="one")
    proxy.heal()

    await chain.revert(fork)
    await sent[0].forward()
    await chain.mine(3)
    await node.sync()
    [job] = await eventually(gateway.jobs)
    async with provider.serving(lambda task: (completion(), 7)):
        answer = await gateway.ask(retries=1, key="one")
    assert [each.job_id for each in await gateway.jobs()] == [job.job_id]
    assert (answer.piecework["job_id"], answer.piecework["cost"]) == (job.job_id, gateway.spent)


async def test_a_waiting_call_uploads_its_container_again(gateway, market, provider, model_server):
    await gateway.restart(patience=PATIENCE)
    await provider.poll()
    asking = asyncio.create_task(gateway.ask(retries=0))
    [job] = await eventually(gateway.jobs)
    await lose_every_payload(market.node)
    async with market.serving(server_model(model_server.url, "chat", **RATES)):
        answer = await asyncio.wait_for(asking, 60)
    assert [each.job_id for each in await gateway.jobs()] == [job.job_id]
    assert answer.piecework["job_id"] == job.job_id
