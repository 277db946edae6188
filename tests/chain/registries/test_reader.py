import pytest

from piecework.chain.registries.contracts import Contracts
from piecework.chain.registries.reader import MAX_JOBS_PER_READ, read_jobs
from piecework.chain.rpc.client import Rpc
from tests.support.http import Reply
from tests.support.proxy import FaultyProxy, answer, rpc_error

UNKNOWN = "0x" + "01" * 32


@pytest.fixture
async def job_ids(customer, provider):
    settled, claimed, still_open = [await customer.post() for _ in range(3)]
    await provider.claim(settled)
    await provider.settle(settled)
    await provider.claim(claimed)
    return [settled, UNKNOWN, claimed, still_open]


async def read_through(proxy, chain, job_ids):
    async with Rpc(proxy.url) as rpc:
        registry = Contracts(rpc, chain.deployment).job_registry
        rows = await read_jobs(rpc, registry, job_ids)
    assert rows == [await chain.contracts.job_registry.read("getJob", each) for each in job_ids]


async def test_many_rows_take_one_call_and_an_endpoint_that_rejects_it_is_asked_for_each(
    chain, job_ids
):
    async with FaultyProxy(chain.deployment.rpc_url) as proxy:
        await read_through(proxy, chain, job_ids * (MAX_JOBS_PER_READ // len(job_ids)))
        assert proxy.count("eth_call") == 1

        errors = map(rpc_error, ("execution reverted", "contract creation is not allowed"))
        for refusal in (*errors, Reply(502, {})):
            proxy.requests.clear()
            proxy.on("eth_call", answer(refusal), times=1)
            await read_through(proxy, chain, job_ids)
            assert proxy.count("eth_call") == 1 + len(job_ids)
