"""The operations on channels, and what their gas fees cover."""

import asyncio
from decimal import Decimal

from piecework.chain.tx.costs import CHANNEL_GAS, current_prices
from piecework.chain.tx.policy import DEFAULT_POLICY
from piecework.node.admission import channel_ops
from piecework.node.channels import coverage
from piecework.protocol.wire.channels import ChannelCloseOp, ChannelPayOutOp, SetPayoutAddressOp
from tests.node.channels.conftest import DEPOSIT, FEE_BPS, GAS_FEE, ScriptedChannel
from tests.node.relay.test_batcher import sent_by_relayer
from tests.node.test_limits import DELEGATION, burn, spent
from tests.support import eventually
from tests.support.node import HOUR, Actor, ok, refusal_of, wire
from tests.support.proxy import FaultyProxy, rpc_error
from tests.support.writes import WritePath

NOT_COVERED = (409, "GasNotCovered")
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
    assert sum(step["gas"] for step in steps) <= CHANNEL_GAS
    assert refusal_of(await channel.provider.send(PAY_OUT)) == (409, "NothingToPayOut")
    again = channel.refund_op(1, nonce=1)
    assert refusal_of(await channel.provider.send(again)) == (409, "NothingToRefund")


async def test_a_further_claim_must_bring_the_treasury_half_a_gas_fee(node):
    channel = await ScriptedChannel(node).open(10 * DEPOSIT)
    send, enough = channel.provider.send, 101 * GAS_FEE // 2
    ok(await send(channel.claim_op(1)))
    assert refusal_of(await send(channel.claim_op(1))) == (409, "NothingToClaim")
    assert refusal_of(await send(channel.claim_op(enough))) == NOT_COVERED
    assert refusal_of(await send(channel.refund_op(1))) == NOT_COVERED
    ok(await send(channel.claim_op(1 + enough)))

    await channel.open()
    ok(await send(channel.refund_op(1)))
    assert refusal_of(await send(channel.claim_op(2 + enough))) == NOT_COVERED
    ok(await send(channel.claim_op(11 * DEPOSIT - 1)))


async def test_claims_that_arrive_together_cannot_share_one_allowance(node, chain, channel):
    sent = await sent_by_relayer(chain)
    answers = await channel.provider.send_many([channel.claim_op(n) for n in range(1, 6)])
    assert [answer["body"].get("reason") for answer in answers] == [None, *["GasNotCovered"] * 4]
    assert await sent_by_relayer(chain) == sent + 1


async def test_covered_rows_carry_others_and_share_the_gas(node, channel):
    second, used = await ScriptedChannel(node).open(), await ScriptedChannel(node).open()
    send = channel.provider.send
    ok(await send(used.claim_op(1)))
    assert refusal_of(await send(channel.claim_op(5, used.row(5)))) == NOT_COVERED
    ok(await send(channel.claim_op(5, second.row(5), used.row(5))))
    step = (await node.get(f"/v1/channels/{second.id}/transactions"))["steps"][-1]
    assert (step["tx_channels"], step["gas"]) == (3, -(-step["tx_gas"] // 3))


async def test_a_deposit_covers_one_small_payout(node, channel):
    send = channel.provider.send
    for op in (channel.claim_op(101), PAY_OUT, channel.refund_op(DEPOSIT, 202)):
        ok(await send(op))
    assert refusal_of(await send(PAY_OUT)) == NOT_COVERED
    assert refusal_of(await channel.client.send(PAY_OUT)) == (403, "not_the_operator")
    await ScriptedChannel(node).open()
    ok(await send(PAY_OUT))


async def test_a_payout_after_a_strangers_settle_counts_as_sponsored_gas(node, chain, channel):
    send, escrow = channel.provider.send, channel.contracts.escrow
    settle = escrow.call("settle", channel.config.receiver, chain.contracts.usdc.address)
    ok(await send(channel.claim_op(101)))
    await chain.curate(settle)
    before = await tokens(node, "provider")
    ok(await send(PAY_OUT))
    assert await tokens(node, "provider") - before == 100
    assert refusal_of(await send(PAY_OUT)) == (409, "NothingToPayOut")

    ok(await send(channel.refund_op(DEPOSIT, 202)))
    await chain.curate(settle)
    await node.restart(max_wallet_unpaid_gas=300_000)
    assert refusal_of(await channel.provider.send(PAY_OUT)) == (429, "wallet_gas_budget")


async def test_a_withdrawal_covers_two_claims_before_the_node_has_seen_it(node, chain, channel):
    send = channel.provider.send
    ok(await send(channel.claim_op(1)))
    await chain.set_coin(channel.client.address, 10**18)
    await channel.as_payer(channel.contracts.escrow, "initiateWithdraw", channel.config.values, 9)
    for total in (2, 3):
        ok(await send(channel.claim_op(total)))
    assert refusal_of(await send(channel.claim_op(4))) == NOT_COVERED
    assert (await channel.indexed()).withdraw_amount == 9


async def test_a_requested_close_is_finished_unasked_after_its_delay(node, chain, channel):
    before, close = await tokens(node, "client"), ChannelCloseOp(config=channel.config)
    assert refusal_of(await channel.client.send(close)) == (409, "CloseNotRequested")
    response = await node.http.post(
        "/evm/ops/many", json={"ops": [wire(channel.request_close_op())]}
    )
    assert ok(response)["answers"][0]["status"] == 201
    repeated = await channel.client.send(channel.request_close_op())
    assert refusal_of(repeated) == (409, "CloseAlreadyRequested")
    assert refusal_of(await channel.client.send(close)) == (409, "CloseDelayNotElapsed")
    ok(await channel.provider.send(channel.claim_op(101)))

    await chain.advance(HOUR)

    async def is_closed():
        return (await channel.indexed()).balance == 101

    await eventually(is_closed)
    assert await tokens(node, "client") - before == DEPOSIT - 101
    assert refusal_of(await channel.client.send(close)) == (409, "NothingToRefund")


async def test_a_deposit_that_paid_no_gas_fee_gets_nothing_relayed(node, chain, channel):
    ok(await channel.provider.send(channel.refund_op(DEPOSIT)))
    unknown = ScriptedChannel(node)
    for each, refusal in ((unknown, (409, "UnknownChannel")), (channel, NOT_COVERED)):
        await each.deposit_in_escrow(5)
        await node.sync()
        assert refusal_of(await each.client.send(each.request_close_op())) == refusal
        assert refusal_of(await each.provider.send(each.refund_op(5, nonce=1))) == refusal


async def test_exits_and_claims_wait_out_an_outage_and_pass_every_limit(node, chain, channel):
    other = await ScriptedChannel(node).open()
    ok(await channel.provider.send(channel.claim_op(1)))
    deposit = await other.deposit_op()
    await chain.set_coin(channel.client.address, 10**18)
    async with FaultyProxy(chain.deployment.rpc_url) as proxy:
        limits = {"max_queued_ops": 1, "max_unpaid_gas": 1, "max_daily_loss": 0}
        await node.restart(rpc_url=proxy.url, coin_price=10**6, **limits)
        proxy.down = True
        await channel.as_payer(
            channel.contracts.escrow, "initiateWithdraw", channel.config.values, 9
        )
        await eventually(lambda: not node.status.ready)
        waiting = asyncio.gather(
            channel.provider.send(channel.claim_op(2)),
            channel.client.send(other.request_close_op()),
        )
        await eventually(lambda: node.outbox.queued == 2)
        assert (await other.client.send(deposit)).status_code == 503
        proxy.heal()
        assert [response.status_code for response in await waiting] == [201, 201]
        await node.stop()


async def test_a_claim_that_the_endpoint_keeps_rejecting_holds_up_no_claim_or_exit(
    node, proxy, channel
):
    async def reject_the_claim(request):
        is_stuck = claim.signature.hex() in str(request.params)
        return rpc_error("not allowed") if is_stuck else await request.forward()

    other, request_close = await ScriptedChannel(node).open(), channel.request_close_op()
    claim = channel.claim_op(1)
    await node.restart(rpc_url=proxy.url, receipt_timeout_secs=10)
    for method in ("eth_estimateGas", "eth_call"):
        proxy.on(method, reject_the_claim)
    stuck = asyncio.create_task(channel.provider.send(claim))
    await eventually(lambda: node.outbox.queued == 1)
    ok(await other.provider.send(other.claim_op(1)))
    ok(await channel.client.send(request_close))
    assert (await channel.indexed()).total_claimed == 0
    proxy.heal()
    ok(await stuck)


async def test_the_relayer_reserves_its_last_gas_for_an_open_channels_exit(node, chain, channel):
    price = (await current_prices(chain.rpc, DEFAULT_POLICY)).per_gas
    # Enough for a deposit at twice the price, but not beside the reserve.
    await chain.set_coin(chain.wallet("relayer").address, 1_000_000 * price)
    await node.restart()
    deposit = await ScriptedChannel(node).deposit_op()
    assert refusal_of(await channel.client.send(deposit)) == (503, "relayer_funds")
    ok(await channel.provider.send(channel.refund_op(DEPOSIT, 101)))
    await node.restart()
    ok(await channel.client.send(deposit))


async def test_channels_that_lose_money_stop_at_the_limit(node, chain):
    await node.restart(coin_price=3000, max_unpaid_gas=10**7)
    channel = await ScriptedChannel(node).open()
    loss = await WritePath(node).loss_limit.daily_loss()
    await node.restart(coin_price=3000, max_daily_loss=Decimal(loss + 1) / 10**6)
    await channel.open()
    refused = await channel.client.send(await channel.deposit_op())
    assert (refusal_of(refused), "a channel's gas" in refused.text) == (
        (503, "gas_fee_too_low"),
        True,
    )
    ok(await channel.provider.send(channel.refund_op(2 * DEPOSIT)))


async def test_a_mined_deposit_takes_nothing_from_the_sponsored_gas(node):
    await node.restart(max_wallet_unpaid_gas=400_000)
    channel = await (await ScriptedChannel(node).open()).open()
    assert (await channel.indexed()).balance == 2 * DEPOSIT


async def test_a_deposit_that_will_pay_its_gas_fee_needs_no_budget(node, chain, monkeypatch):
    async def deposits(channel):
        return [
            await channel.client.send(await channel.deposit_op()),
            await channel.provider.send(await channel.sponsored_op()),
        ]

    async def are_refused():
        return [*map(refusal_of, await deposits(ScriptedChannel(node)))] == [
            (429, "gas_budget")
        ] * 2

    await burn(node, node.settings.max_unpaid_gas)
    channel = ScriptedChannel(node)
    with monkeypatch.context() as about_to_lapse:
        about_to_lapse.setattr(channel_ops, "EXEMPT_MARGIN_SECS", HOUR + 60)
        assert await are_refused()
    await chain.rpc.call("anvil_setCode", channel.client.address, DELEGATION)
    assert await are_refused()
    await chain.rpc.call("anvil_setCode", channel.client.address, "0x")

    assert [response.status_code for response in await deposits(channel)] == [201, 201]
    assert await spent(node) == node.settings.max_unpaid_gas
    await burn(node, 10**15, is_waste=True)
    assert await are_refused()


async def test_sponsored_deposits_stop_while_the_provider_owes_too_much(node, monkeypatch):
    monkeypatch.setattr(coverage, "MAX_GAS_FEES_OWED", 2)
    channel = ScriptedChannel(node)
    deposits = [await ScriptedChannel(node).sponsored_op() for _ in range(2)]
    answers = await channel.provider.send_many([await channel.sponsored_op(), *deposits])
    assert sorted(answer["body"].get("reason", "") for answer in answers) == ["", "", "GasFeesOwed"]

    funded = await ScriptedChannel(node).open()
    ok(await funded.provider.send(funded.claim_op(GAS_FEE)))
    ok(await funded.provider.send(await funded.sponsored_op()))


async def test_an_operation_with_a_wrong_signer_costs_no_gas(node, chain, channel):
    sent, forged = await sent_by_relayer(chain), {"signature": channel.row(7).signature}
    deposit = (await channel.deposit_op()).model_copy(update=forged)
    assert refusal_of(await channel.client.send(deposit)) == (400, "invalid_payment_signature")
    signed = [channel.claim_op(1), channel.refund_op(1), channel.request_close_op()]
    for op in (*signed, await channel.sponsored_op()):
        response = await channel.provider.send(op.model_copy(update=forged))
        assert refusal_of(response) == (403, "invalid_signature")
    twice = await channel.provider.send(channel.claim_op(1, channel.row(2)))
    assert (twice.status_code, twice.json()["error"]["param"]) == (400, "rows")
    assert await sent_by_relayer(chain) == sent


async def test_only_the_present_payee_changes_the_payout_address(node, chain):
    channels, cold = chain.contracts.channels, await chain.new_wallet()

    async def change(signer):
        signature = signer.sign(channels.domains.set_payout_address(1, cold.address, 0))
        op = SetPayoutAddressOp(provider_id=1, payee=cold.address, signature=signature)
        return await Actor(node, signer).send(op)

    assert refusal_of(await change(cold)) == (409, "InvalidSignature")
    ok(await change(chain.wallet("provider")))
    assert await channels.router.read("payoutAddressOf", 1) == cold.address
