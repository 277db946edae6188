"""An order that a block refused may yet be posted, so its caller keeps the draft."""

import pytest

from piecework import AsyncClient, SubmissionUnknown
from piecework.nodeapi import NodeError
from tests.support import eventually
from tests.support.node import CHAT
from tests.support.proxy import answer, rpc_error


async def test_an_order_that_a_block_rejected_is_the_same_job_when_it_is_posted_again(
    node, proxy, provider
):
    async def disable_first(request):
        await node.curate("provider_registry", "setModelEnabled", CHAT, False)
        return await request.forward()

    await node.restart(rpc_url=proxy.url)
    await provider.poll()
    async with AsyncClient(node.deployment) as client:
        draft = await client.prepare("chat", "Hello")
        proxy.on("eth_sendRawTransaction", disable_first)
        with pytest.raises(SubmissionUnknown, match="ModelDisabled") as unknown:
            await client.post(draft)
        proxy.heal()
        await node.curate("provider_registry", "setModelEnabled", CHAT, True)
        assert (await client.post(unknown.value.draft)).job_id == draft.job_id
        assert len(await client.list()) == 1


async def test_an_order_whose_transactions_all_reverted_keeps_its_draft(node, proxy, provider):
    async def disable_for_one_block(request):
        registry = node.chain.contracts.provider_registry
        await node.chain.curate(registry.call("setModelEnabled", CHAT, False))
        answer = await request.forward()
        await node.chain.curate(registry.call("setModelEnabled", CHAT, True))
        return answer

    await node.restart(rpc_url=proxy.url)
    await provider.poll()
    async with AsyncClient(node.deployment) as client:
        draft = await client.prepare("chat", "Hello")
        proxy.on("eth_sendRawTransaction", disable_for_one_block)
        with pytest.raises(SubmissionUnknown, match="The transaction reverted") as unknown:
            await client.post(draft)
        assert unknown.value.draft.job_id == draft.job_id


@pytest.mark.parametrize(
    ("methods", "error", "cause"),
    [
        (["eth_estimateGas", "eth_call"], rpc_error("error", -32603), "cannot reach its chain"),
        (["eth_sendRawTransaction"], rpc_error("exceeds block gas limit"), "block gas limit"),
    ],
)
async def test_an_order_that_reverted_and_was_then_dropped_with_a_503_keeps_its_draft(
    node, proxy, provider, methods, error, cause
):
    async def revert_then_fail(request):
        registry = node.chain.contracts.provider_registry
        await node.chain.curate(registry.call("setModelEnabled", CHAT, False))
        tx_hash = await request.forward()
        await node.chain.curate(registry.call("setModelEnabled", CHAT, True))
        for method in methods:
            proxy.on(method, answer(error))
        return tx_hash

    await node.restart(rpc_url=proxy.url)
    await provider.poll()
    async with AsyncClient(node.deployment, patience=0) as client:
        draft = await client.prepare("chat", "Hello")
        proxy.on("eth_sendRawTransaction", revert_then_fail, times=1)
        with pytest.raises(SubmissionUnknown, match=cause) as unknown:
            await client.post(draft)
        assert unknown.value.__cause__.status == 503
        assert (unknown.value.draft.job_id, client.spent) == (draft.job_id, draft.escrow)


async def test_an_order_that_an_outage_kept_out_of_the_queue_is_known_not_to_be_posted(
    node, proxy, provider
):
    await node.restart(rpc_url=proxy.url)
    await provider.poll()
    async with AsyncClient(node.deployment, patience=0) as client:
        draft = await client.prepare("chat", "Hello")
        proxy.down = True
        await eventually(lambda: node.status.reason == "chain_unreachable")
        with pytest.raises(NodeError, match="cannot reach its chain"):
            await client.post(draft)
        assert client.spent == 0
