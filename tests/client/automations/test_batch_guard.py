"""The count of a Safe's batches, kept in Circle's own USDC."""

import pytest

from piecework.chain.errors import Reverted
from piecework.chain.tx.policy import DEFAULT_POLICY
from piecework.chain.tx.sender import Sender
from piecework.client.automations.apply.batch_guard import guard_calls
from piecework.client.automations.registry import AutomationRegistry
from piecework.ops.deploy.steps import deploy_registries
from tests.support.circle import deploy_usdc


async def test_with_circles_usdc_each_guard_passes_once(chain):
    owner, deployment = chain.wallet("curation"), chain.deployment
    async with Sender.one_shot(chain.rpc, owner, deployment.chain_id, DEFAULT_POLICY) as sender:
        token = await deploy_usdc(sender)
        contracts = await deploy_registries(sender, token, owner.address, owner.address)
    registry = AutomationRegistry(chain.rpc, deployment.model_copy(update={"contracts": contracts}))
    assert registry.payment_token == token

    for _ in range(2):
        check, count = await guard_calls(registry, owner.address)
        await chain.send(owner, check)
        await chain.send(owner, count)
        with pytest.raises(Reverted, match="DivisionByZero"):
            await chain.send(owner, check)
