"""What waits for confirmations ends on Nitro too, which makes no block while it is idle."""

import pytest

from piecework import AsyncClient
from piecework.chain.rpc import confirmations
from piecework.protocol.jobs import Cause
from tests.node.batches.test_batches import Batch, jobs_on_chain
from tests.support.clients import through
from tests.support.node import ok

pytestmark = through("nitro")


@pytest.fixture(autouse=True)
async def _as_on_a_public_chain(chain, monkeypatch):
    monkeypatch.setattr(confirmations, "DEVELOPMENT_CHAIN_ID", None)
    monkeypatch.setattr(confirmations, "IDLE_BLOCK_SECS", 0.01)
    await chain.mine()  # Until then anvil's next base fee does not follow from its head's.


async def test_a_batch_with_a_cancelled_job_is_reported(node, chain, proxy, customer):
    await node.restart(rpc_url=proxy.url)
    order = await customer.order()
    batch = await Batch.of(customer, [order])
    await jobs_on_chain(node, 1)
    ok(await customer.cancel(order.job_id))
    head = await chain.head()
    _, output, errors = await batch.finished()
    assert (len(output), len(errors), await chain.head()) == (0, 1, head)


async def test_a_client_sees_its_cancel_confirmed(node, chain, proxy, customer):
    job_id, head = await customer.post(), await chain.head()
    async with AsyncClient(node.deployment.model_copy(update={"rpc_url": proxy.url})) as client:
        job = await client.cancel(job_id)
    assert (job.ended_because, await chain.head()) == (Cause.CANCELLED, head + 1)
    assert proxy.count("eth_syncing")
