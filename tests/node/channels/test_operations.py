"""The operations on channels, and what their gas fees cover."""

from piecework.protocol.wire.channels import ChannelPayOutOp
from tests.node.channels.conftest import DEPOSIT, FEE_BPS, GAS_FEE
from tests.support.node import ok

PAY_OUT = ChannelPayOutOp(provider_id=1, fee_bps=FEE_BPS)


async def tokens(node, role):
    return await node.chain.contracts.usdc.read("balanceOf", node.chain.wallet(role).address)


async def test_one_gas_fee_covers_a_deposit_a_claim_a_refund_and_a_payout(node, channel):
    before = await tokens(node, "client")
    for op in (channel.claim_op(5_050), channel.refund_op(DEPOSIT - 10_100, 10_100), PAY_OUT):
        ok(await channel.provider.send(op))

    assert await tokens(node, "client") - before == DEPOSIT - 10_100
    assert (await tokens(node, "provider"), await tokens(node, "treasury")) == (
        10_000,
        GAS_FEE + 100,
    )
    indexed = await channel.indexed()
    assert (indexed.balance, indexed.total_claimed) == (10_100, 10_100)
    steps = (await node.get(f"/v1/channels/{channel.id}/transactions"))["steps"]
    assert [step["events"][-1] for step in steps] == ["Deposited", "Claimed", "Refunded", "Settled"]
