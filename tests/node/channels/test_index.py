"""The index of channels."""

import aiohttp
import pytest

from piecework.nodeapi import NodeClient
from piecework.nodeapi.channels import list_channels
from tests.node.channels.conftest import DEPOSIT, ScriptedChannel, connect_worker
from tests.support.node import HOUR, ok, refusal_of


async def assert_agrees_with_the_chain(channel):
    await channel.node.sync()
    state = (await channel.contracts.read_states([channel.id]))[channel.id]
    ours = await channel.indexed()
    assert (ours.balance, ours.total_claimed, ours.withdraw_amount) == state[:3]
    assert (ours.closable_at or 0) == state.closable_at
    started = state.withdraw_initiated_at
    assert ours.withdrawable_at == (started + HOUR if started else None)


@pytest.mark.both_databases
async def test_the_index_follows_each_step_and_a_reorg_undoes_them(node, chain, channel):
    escrow, router, config = (
        channel.contracts.escrow,
        channel.contracts.router,
        channel.config.values,
    )
    await chain.set_coin(channel.client.address, 10**18)
    fork, opened = await chain.snapshot(), await channel.indexed()
    claim, refund = channel.claim_op(700), channel.refund_op(100)
    rows = [((config, 700), claim.rows[0].signature, 700)]
    for step in (
        (escrow, "initiateWithdraw", config, 500),
        (escrow, "claimWithSignature", rows, claim.signature),
        (escrow, "refundWithSignature", config, 100, 0, refund.signature),
        (router, "requestClose", config, b""),
        (channel.contracts.payout_at(config[2]), "payOut"),
    ):
        await channel.as_payer(*step)
        await assert_agrees_with_the_chain(channel)
    await chain.advance(HOUR - 60)
    later = ScriptedChannel(node)
    op = await later.deposit_op()
    deposit = (1, op.fee_bps, op.config.values, op.amount, op.gas_fee)
    await later.as_payer(
        router, "depositWithAuthorization", deposit, op.valid_before, op.salt, op.signature
    )
    await assert_agrees_with_the_chain(later)
    assert len((await node.get(f"/v1/channels/{channel.id}/transactions"))["steps"]) == 6

    await chain.revert(fork)
    await chain.mine(10)
    await assert_agrees_with_the_chain(channel)
    assert (await channel.indexed()).model_copy(
        update={"as_of_block": opened.as_of_block}
    ) == opened
    assert refusal_of(await node.http.get(f"/v1/channels/{later.id}")) == (404, "channel_not_found")

    await channel.as_payer(escrow, "initiateWithdraw", config, 500)
    await chain.advance(HOUR)
    await channel.as_payer(escrow, "finalizeWithdraw", config)
    await assert_agrees_with_the_chain(channel)


async def test_a_listing_has_this_markets_channels_alone_by_filter_and_page(node, chain, channel):
    other = await ScriptedChannel(node, await chain.new_wallet(2 * DEPOSIT)).open()
    await ScriptedChannel(node, receiver=chain.wallet("treasury").address).deposit_in_escrow(5)
    await ScriptedChannel(node).deposit_in_escrow(5)
    await node.sync()

    async with NodeClient(node.url, channel.client.wallet) as api:

        async def ids(**filters):
            return [each.id for each in await list_channels(api, **filters)]

        assert await ids() == await ids(provider=1) == sorted([channel.id, other.id])
        assert await ids(payer=other.client.address) == [other.id]
        assert await ids(authorizer=channel.client.address) == [channel.id]
        assert await ids(provider=2) == []
    first = await node.get("/v1/channels", limit=1)
    second = await node.get("/v1/channels", limit=1, after=first["next"])
    assert (second["channels"][0]["id"], second["next"]) == (max(channel.id, other.id), None)


async def test_a_channel_that_the_router_learns_of_late_has_its_whole_balance(node):
    channel = ScriptedChannel(node)
    await channel.deposit_in_escrow(500)
    ok(await channel.provider.send(await channel.sponsored_op(0)))
    assert (await channel.indexed()).balance == 500


@pytest.mark.both_databases
async def test_a_node_without_the_contracts_says_so_and_catches_up_once_it_has_them(
    node, chain, channel, http, monkeypatch
):
    deployment, deposit = chain.deployment, await channel.deposit_op()
    addresses = deployment.contracts.model_copy(update={"channels": None})
    with monkeypatch.context() as patch:
        patch.setattr(chain, "deployment", deployment.model_copy(update={"contracts": addresses}))
        await node.restart()
    assert "channels" not in await node.get("/evm/chain")
    for response in (await node.http.get("/v1/channels"), await channel.client.send(deposit)):
        assert refusal_of(response) == (404, "channels_not_deployed")
    with pytest.raises(aiohttp.WSServerHandshakeError) as refused:
        await connect_worker(http, node)
    assert "no channel contracts" in refused.value.headers["x-error-message"]
    await channel.deposit_in_escrow(5)
    await node.sync()

    await node.restart()
    assert (await channel.indexed()).balance == DEPOSIT + 5
    assert (await node.get("/evm/chain"))["channels"]["router"].lower() == channel.domains.router
