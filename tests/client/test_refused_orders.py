"""An order that a block refused may yet be posted, so its caller keeps the draft."""

import pytest

from piecework import AsyncClient, SubmissionUnknown
from tests.support.node import CHAT


async def test_an_order_that_a_block_refused_is_the_same_job_when_it_is_posted_again(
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
