"""Getting paid: claims, closes, payouts, withdrawals and reorgs, through a real node."""

import asyncio

import pytest

from piecework.protocol.channels.charges import with_fee
from piecework.protocol.channels.messages import Close, Closed
from piecework.protocol.errors import InvalidInput
from piecework.worker.channels import claims, ledger
from tests.support.waiting import eventually
from tests.worker.channels.hand_client import (
    CEILING,
    CHARGE,
    DAY,
    FEE_BPS,
    RATE_IN,
    TOTAL,
    UNITS_IN,
    Channel,
)

LISTEN = {"listen": "127.0.0.1:0"}
PAYEE = "0x" + "12" * 20


async def tokens(chain, holder):
    return await chain.contracts.usdc.read("balanceOf", holder)


async def has_tokens(chain, holder, amount):
    return await tokens(chain, holder) == amount


async def test_a_close_waits_for_calls_refunds_the_rest_and_pays_out(worker, connect, channel):
    chain, payer = channel.chain, channel.payer.address
    await worker.start(payout_address=PAYEE, **LISTEN)
    client, before = await connect(channel), await tokens(chain, payer)
    worker.model.pause_at = 1
    client.start()
    closing = client.send(Close())
    assert (await client.call()).code == "channel_closing"

    worker.model.resume.set()
    assert await client.outcome(closing) == Closed(claimed=TOTAL, refunded=1_000_000 - TOTAL)
    assert await tokens(chain, payer) - before == 1_000_000 - TOTAL
    await eventually(lambda: has_tokens(chain, PAYEE, CHARGE))

    await channel.deposit()
    assert (await client.attach()).code == (await client.call()).code == "channel_closing"


async def test_a_frozen_payer_does_not_strand_the_earnings(client, chain):
    await client.call()
    await chain.curate(chain.contracts.usdc.call("blacklist", client.channel.payer.address))

    assert (await client.close_channel()).retryable
    assert await client.channel.has_claimed(TOTAL)


async def test_a_channel_is_not_served_on_old_news_of_the_chain(client, monkeypatch):
    monkeypatch.setattr(ledger, "MAX_STATE_AGE_SECS", 0)
    failure = await client.call()
    assert (failure.code, failure.retryable) == ("chain_unreachable", True)


async def test_a_worker_cannot_take_the_payout_address_back(worker):
    await worker.start(payout_address=PAYEE)
    await worker.restart(payout_address=PAYEE)
    with pytest.raises(InvalidInput, match="only that account can change it"):
        await worker.restart(payout_address=worker.operator.address)


async def test_a_withdrawal_begun_while_the_worker_is_down_is_claimed_before(client, worker):
    await client.call()
    await worker.kill()
    await client.channel.withdraw(1_000_000)

    await worker.start()
    await eventually(lambda: client.channel.has_claimed(TOTAL))


async def test_a_pending_withdrawal_counts_as_gone(client):
    await client.call()
    await client.channel.withdraw(1_000_000 - with_fee(CHARGE + CEILING, FEE_BPS))
    await eventually(lambda: client.channel.has_claimed(TOTAL))

    assert (await client.call()).charge == CHARGE
    assert (await client.call()).code == "channel_closing"


async def test_a_requested_close_is_claimed_at_once_and_after_the_last_call(client, worker):
    await client.call()
    worker.model.pause_at = 1
    running = client.start()
    await eventually(lambda: worker.model.running)
    await client.channel.request_close()
    await eventually(lambda: client.channel.has_claimed(TOTAL))
    assert (await client.call()).code == "channel_closing"

    worker.model.resume.set()
    await client.outcome(running)
    await eventually(lambda: client.channel.has_claimed(with_fee(2 * CHARGE, FEE_BPS)))
    await eventually(client.channel.is_refunded)


async def test_without_the_node_a_worker_claims_with_its_own_gas(client, worker, node, chain):
    end = await client.call(rate_in=100 * RATE_IN)
    await node.stop()
    await chain.set_coin(worker.operator.address, 10**18)
    await client.channel.withdraw(1_000_000)

    await chain.advance(DAY // 2)
    await eventually(lambda: client.channel.has_claimed(with_fee(end.charge, FEE_BPS)))


async def test_requests_to_close_do_not_hold_off_a_claim_without_the_node(
    client, worker, node, chain
):
    end = await client.call(rate_in=100 * RATE_IN)
    await node.stop()
    await chain.set_coin(worker.operator.address, 10**18)

    async def keep_closing():
        while True:
            await client.close_channel()

    closing = [asyncio.create_task(keep_closing()) for _ in range(3)]
    try:
        await client.channel.withdraw(1_000_000)
        await chain.advance(DAY // 2)
        await eventually(lambda: client.channel.has_claimed(with_fee(end.charge, FEE_BPS)))
    finally:
        for task in closing:
            task.cancel()
        await asyncio.wait(closing)


async def test_claims_wait_until_their_fee_pays_for_a_batch(worker, connect, chain, monkeypatch):
    monkeypatch.setattr(claims, "BATCH_EVERY_SECS", 0)
    await worker.start(**LISTEN)
    small, *large = [await connect(await Channel(chain).deposit(3_000_000)) for _ in range(3)]
    await small.call()
    for client in large:
        end = await client.call(rate_in=2_000_000 * RATE_IN // UNITS_IN)

    await eventually(lambda: worker.metric("channel_ops_total", kind="claim"))
    for client in large:
        assert await client.channel.has_claimed(with_fee(end.charge, FEE_BPS))
    assert await worker.metric("channel_ops_total", kind="claim") == 1
    assert await worker.metric("unclaimed") == TOTAL


async def test_a_channel_closes_after_a_day_without_calls(client, worker, chain, node):
    unused = await Channel(chain).deposit()
    await client.call()
    await node.sync()
    await worker.restart()
    await eventually(lambda: has_channels(worker, 2))

    await chain.advance(DAY)
    for channel, total in [(client.channel, TOTAL), (unused, 0)]:
        await eventually(channel.is_refunded)
        assert (await channel.state()).balance == total
    await eventually(lambda: has_channels(worker, 0))


async def has_channels(worker, count):
    return await worker.metric("channels") == count


async def test_a_stop_claims_and_pays_out_what_is_owed(client, worker, chain):
    await client.call()
    await worker.stop()
    assert await tokens(chain, worker.operator.address) == CHARGE


async def test_a_worker_that_lost_its_folder_starts_from_what_was_claimed(client, worker, connect):
    await client.call()
    await worker.stop()
    (worker.folder / "channels.db").unlink()

    await worker.start(**LISTEN)
    assert await (await connect(client.channel)).charged() == CHARGE


async def test_only_the_stated_risk_of_an_unconfirmed_deposit_is_spent(
    worker, connect, chain, monkeypatch
):
    monkeypatch.setenv("PIECEWORK_CONFIRMATIONS", "3")
    monkeypatch.setenv("PIECEWORK_UNCONFIRMED_RISK", "0.0035")
    await worker.start(**LISTEN)
    monkeypatch.delenv("PIECEWORK_CONFIRMATIONS")
    await chain.mine(3)
    client = await connect(await Channel(chain).deposit())
    assert (await client.attach()).balance == 3_500
    assert (await client.call()).charge == CHARGE
    assert (await client.call()).code == "insufficient_balance"

    async def is_confirmed():
        return (await client.attach()).balance == 1_000_000

    await chain.mine(2)
    await eventually(is_confirmed)


async def test_a_deposit_that_a_reorg_undoes_pays_for_no_more_calls(worker, connect, chain):
    await worker.start(**LISTEN)
    before = await chain.snapshot()
    client = await connect(await Channel(chain).deposit())
    await chain.revert(before)

    assert (await client.attach()).balance == 0
    assert (await client.call()).code == "insufficient_balance"


@pytest.mark.parametrize("ending", ["withdrawal", "close"])
async def test_what_a_reorg_undoes_is_claimed_again(worker, connect, channel, monkeypatch, ending):
    chain = channel.chain
    monkeypatch.setenv("PIECEWORK_CONFIRMATIONS", "20")
    await worker.start(**LISTEN)
    monkeypatch.delenv("PIECEWORK_CONFIRMATIONS")
    client = await connect(channel)
    await client.call()
    before = await chain.snapshot()
    if ending == "close":
        await client.close_channel()
    else:
        await channel.withdraw(1_000_000)
    await eventually(lambda: has_tokens(chain, worker.operator.address, CHARGE))

    await chain.revert(before)
    await chain.mine(5)
    if ending == "withdrawal":
        await channel.withdraw(1_000_000)
    await eventually(lambda: channel.has_claimed(TOTAL))
    assert (await client.call()).code == "channel_closing"
