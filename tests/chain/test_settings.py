"""Confirmation depth and fee caps: how they are read, and that the sender keeps to them."""

import asyncio
import json

import pytest

from piecework.chain.rpc.client import Rpc
from piecework.chain.rpc.confirmations import Confirmations
from piecework.chain.settings import ChainSettings
from piecework.chain.tx.fee_bump import bumped
from piecework.chain.tx.journal import MemoryJournal
from piecework.chain.tx.policy import GWEI, GasFees, Policy, market_fees
from piecework.chain.tx.sender import Rejected, Sender
from piecework.protocol.errors import InvalidInput
from tests.support import eventually
from tests.support.clients import through
from tests.support.proxy import answer, rpc_error
from tests.support.sending import BROADCAST

FEE, TIP = "PIECEWORK_MAX_FEE_PER_GAS", "PIECEWORK_MAX_PRIORITY_FEE_PER_GAS"
CONFIRMATIONS = "PIECEWORK_CONFIRMATIONS"


@pytest.mark.parametrize(
    ("text", "wei"),
    [("2gwei", 2 * GWEI), (" 0.07 Gwei\r", 70_000_000), ("1wei", 1), ("", 500 * GWEI)],
)
def test_a_fee_cap_is_read_exactly(monkeypatch, text, wei):
    monkeypatch.setenv(FEE, text)
    assert ChainSettings.from_environment().policy().max_fee_per_gas == wei


@pytest.mark.parametrize(
    ("variable", "text"),
    [
        *((FEE, text) for text in ("50", "0gwei", "0.5wei", "-1gwei", "1e9wei", "1 ether")),
        (TIP, "2"),
        *((CONFIRMATIONS, text) for text in ("0", "10001", "1.5", "safe")),
    ],
)
def test_a_wrong_setting_is_rejected_by_name(monkeypatch, variable, text):
    monkeypatch.setenv(variable, text)
    with pytest.raises(InvalidInput, match=f"{variable} is wrong: give"):
        ChainSettings.from_environment()


async def test_the_default_depth_is_twelve_except_where_blocks_come_only_on_demand(chain, proxy):
    async with Rpc(proxy.url) as rpc:
        assert await Confirmations(rpc, 31337, None).confirmations() == 1
        assert proxy.requests == []
        assert await Confirmations(rpc, 8453, None).confirmations() == 1
        assert await Confirmations(rpc, 8453, 5).confirmations() == 5
        for reply in ("Geth/v1.16.0", rpc_error("no such method", -32601)):
            proxy.on("web3_clientVersion", answer(reply))
            assert await Confirmations(rpc, 8453, None).confirmations() == 12
        proxy.heal()
        await chain.automine(False)
        assert await Confirmations(rpc, 8453, None).confirmations() == 12


@through("hardhat")
async def test_a_finalized_block_is_confirmed_unless_a_depth_is_stated(chain, proxy):
    await chain.mine(20)
    await chain.automine(False)
    async with Rpc(proxy.url) as rpc:
        assert await Confirmations(rpc, 1, None).height() == (head := await chain.head())
        assert await Confirmations(rpc, 1, 12).height() == head - 11
        assert await Confirmations(rpc, 1, 1_000).height() == 0


@through("hardhat")
async def test_stated_confirmations_are_waited_for_though_the_head_is_finalized(sending, chain):
    async with sending.sender(confirmations=100) as sender:
        await sender.send(sending.mint(), "key")
        confirming = asyncio.create_task(sender.confirmed("key"))
        await chain.mine(98)
        await sending.more_requests("eth_blockNumber", 4)
        assert not confirming.done()
        await chain.mine()
        assert (await confirming).success


@through("hardhat")
async def test_a_reorg_within_the_stated_depth_is_repaired_though_it_was_finalized(sending, chain):
    fork = await chain.snapshot()
    async with sending.sender(confirmations=5) as sender:
        await sender.send(sending.mint())
        await sending.more_requests("eth_blockNumber", 3)
        await chain.revert(fork)
        await chain.advance(60)
        assert await eventually(sending.minted) == 1


async def test_a_send_is_confirmed_in_the_block_that_it_has_after_a_reorg(sending, chain):
    fork = await chain.snapshot()
    async with sending.sender(confirmations=3) as sender:
        mined = await sender.send(sending.mint(), "key")
        confirming = asyncio.create_task(sender.confirmed("key"))
        await chain.mine()
        await sending.more_requests("eth_blockNumber", 3)
        assert not confirming.done()

        sending.proxy.down = True
        await chain.revert(fork)
        await chain.advance(60)
        sending.proxy.heal()
        await eventually(sending.minted)
        await chain.mine(2)
        assert (await confirming).block_hash != mined.block_hash
        assert (sender.spent.transactions, sender.spent.wei) == (1, mined.fee)
    assert mined.fee > mined.gas_used


async def test_a_command_waits_for_the_confirmations_that_are_set(sending, chain, monkeypatch):
    monkeypatch.setenv(CONFIRMATIONS, "2")
    told = []
    async with Sender.one_shot(
        chain.rpc,
        sending.wallet,
        chain.deployment.chain_id,
        ChainSettings.from_environment().policy(),
    ) as sender:
        send = asyncio.create_task(sender.send(sending.mint(), on_mined=told.append))
        assert (await eventually(lambda: told), send.done()) == ([2], False)
        await chain.mine()
        assert (await send).success


async def test_a_command_is_rejected_at_once_above_the_cap(sending, chain, monkeypatch):
    monkeypatch.setenv(FEE, "10gwei")
    await chain.set_base_fee(11 * GWEI)
    with pytest.raises(Rejected, match=f"11 gwei is above the fee cap of 10 gwei.*{FEE}"):
        await chain.send(sending.wallet, sending.mint())
    await chain.set_base_fee(10 * GWEI)
    assert (await chain.send(sending.wallet, sending.mint())).success


async def test_a_server_waits_above_the_cap_says_so_and_keeps_to_both_caps(
    sending, chain, monkeypatch
):
    monkeypatch.setenv(FEE, "10gwei")
    monkeypatch.setenv(TIP, "7wei")
    await chain.set_base_fee(20 * GWEI)
    chain_id = chain.deployment.chain_id
    async with Sender(
        chain.rpc,
        sending.wallet,
        chain_id,
        MemoryJournal(),
        ChainSettings.from_environment().policy(),
    ) as sender:
        send = await sending.start(sender, "key")
        assert "above the fee cap of 10 gwei" in await eventually(lambda: sender.paused)
        assert (sender.held_back, sender.unmined) == (sender.paused, 1)
        await chain.set_base_fee(GWEI)
        sent = await sending.transaction((await send).tx_hash)
        assert (sender.paused, sender.held_back) == (None, None)
    assert (sent["maxFeePerGas"], sent["maxPriorityFeePerGas"]) == (hex(10 * GWEI), hex(7))


async def test_a_transaction_that_is_passed_over_at_the_cap_is_reported(sending, proxy):
    proxy.on(BROADCAST, answer(rpc_error("transaction underpriced")))
    async with sending.sender(bump_after=0, max_priority_fee_per_gas=GWEI) as sender:
        send = await sending.start(sender, "key")
        assert TIP in await eventually(lambda: sender.held_back)
        assert sender.paused is None
        proxy.heal()
        await send


async def test_giving_up_a_nonce_keeps_to_the_cap(sending, proxy):
    async def signed():
        [text] = (await sending.journal.load()).values()
        versions = json.loads(text)["versions"]
        return len(versions) > 1 and versions

    proxy.on(BROADCAST, answer(rpc_error("oops")))
    async with sending.sender(patience=0, max_fee_per_gas=GWEI) as sender:
        send = await sending.start(sender, "key")
        assert [each["fees"][0] for each in await eventually(signed)] == [GWEI, GWEI]
        send.cancel()


def test_a_tip_that_cannot_rise_goes_with_the_highest_fee():
    policy = Policy(max_fee_per_gas=1_000, max_priority_fee_per_gas=100)
    assert market_fees(10, 50, policy) == GasFees(70, 50)
    assert market_fees(10, 400, policy) == GasFees(1_000, 100)


def test_a_tip_stops_at_ten_times_the_markets_unless_the_base_fee_needs_more():
    policy, market = Policy(), GasFees(3 * GWEI, GWEI)
    assert bumped(GasFees(20 * GWEI, 8 * GWEI), market, policy)
    assert bumped(GasFees(20 * GWEI, 9 * GWEI), market, policy) is None
    assert bumped(GasFees(20 * GWEI, 9 * GWEI), GasFees(50 * GWEI, GWEI), policy)
