"""Nitro makes no block while nobody sends a transaction."""

import time

import pytest

from piecework.chain.rpc import confirmations, idle
from piecework.chain.rpc.blocks import get_header
from piecework.chain.rpc.client import Rpc
from piecework.chain.rpc.confirmations import Confirmations
from piecework.chain.rpc.failover import DEFAULT_TIMING, EndpointHealth, Head, choose, update_health
from piecework.ops.doctor.endpoint import check_clock
from tests.chain.logs.following import BLOCK, becomes
from tests.support import eventually
from tests.support.clients import through
from tests.support.proxy import answer, rpc_error

SYNCING = "eth_syncing"


async def an_hour_old(request):
    block = await request.forward()
    return {**block, "timestamp": hex(int(time.time()) - 3_600)}


async def after_some_polls(proxy):
    polls = proxy.count(BLOCK)
    await eventually(lambda: proxy.count(BLOCK) > polls + 5)


@through("nitro")
@pytest.mark.parametrize("syncing", [False, rpc_error("no such method", -32601)])
async def test_an_idle_chain_is_ready_however_old_its_head(proxy, follow, sink, syncing):
    proxy.on(BLOCK, an_hour_old)
    proxy.on(SYNCING, answer(syncing))
    async with follow(sink, stall_after=0) as follower:
        await follower.catch_up()
        await after_some_polls(proxy)
        assert (follower.status.ready, follower.status.head_stuck) == (True, False)


@through("nitro")
async def test_an_endpoint_that_says_it_is_syncing_is_not_taken_for_idle(proxy, follow, sink):
    proxy.on(SYNCING, answer({"batchSeen": 9, "batchProcessed": 2}))
    async with follow(sink, stall_after=0) as follower:
        await becomes(follower, "trailing")
        assert "behind the chain" in follower.status.detail
        proxy.heal()
        await becomes(follower, "ready")


@through("nitro")
async def test_a_transaction_that_brings_no_block_shows_a_stuck_head(chain, follow, sink):
    unmined = ["a transaction"]
    async with follow(sink, stall_after=0.05, awaits_block=lambda: bool(unmined)) as follower:
        await eventually(lambda: follower.status.head_stuck)
        assert follower.status.ready
        unmined.clear()
        await chain.mine()
        await eventually(lambda: not follower.status.head_stuck)


@through("nitro")
@pytest.mark.parametrize(("secs", "is_stuck"), [(10, True), (11, False)])
async def test_a_chain_that_never_rested_is_not_taken_for_idle(
    chain, proxy, follow, sink, monkeypatch, secs, is_stuck
):
    monkeypatch.setattr(idle, "BUSY_BLOCKS", 10)
    await chain.mine(10)
    head = await get_header(chain.rpc)

    async def made_in_that_time(request):
        block = await request.forward()
        if request.params[0] == hex(head.number - 10):
            block["timestamp"] = hex(head.timestamp - secs)
        return block

    proxy.on(BLOCK, made_in_that_time)
    async with follow(sink, stall_after=0) as follower, Rpc(proxy.url) as rpc:
        await follower.catch_up()
        await after_some_polls(proxy)
        assert (follower.status.ready, follower.status.head_stuck) == (True, is_stuck)
        assert await idle.is_idle(rpc, await get_header(rpc)) is not is_stuck


@pytest.mark.parametrize(
    ("proxy", "syncing", "stated", "counts"),
    [
        ("nitro", False, None, True),
        ("nitro", False, 12, False),
        ("nitro", {"batchSeen": 9}, None, False),
        ("geth", False, None, False),
    ],
    indirect=["proxy"],
)
async def test_an_idle_chains_time_counts_as_confirmations_unless_a_number_was_stated(
    chain, proxy, monkeypatch, syncing, stated, counts
):
    monkeypatch.setattr(confirmations, "IDLE_BLOCK_SECS", 1e-9)
    proxy.on(SYNCING, answer(syncing))
    await chain.mine(12)
    async with Rpc(proxy.url) as rpc:
        confirmed = Confirmations(rpc, 42161, stated, max_age=0)
        await confirmed.height()
        assert await confirmed.height() == await chain.head() - (0 if counts else 11)


@through("nitro")
async def test_a_new_block_on_an_idle_chain_waits_its_own_time(chain, proxy, monkeypatch):
    monkeypatch.setattr(confirmations, "IDLE_BLOCK_SECS", 0.02)
    async with Rpc(proxy.url) as rpc:
        confirmed = Confirmations(rpc, 42161, None, max_age=0)
        await eventually(confirmed.covers_the_head)
        await chain.mine()
        assert not await confirmed.covers_the_head()


@through("nitro")
async def test_a_send_on_an_idle_chain_is_confirmed(chain, sending, monkeypatch):
    monkeypatch.setattr(confirmations, "DEVELOPMENT_CHAIN_ID", None)
    monkeypatch.setattr(confirmations, "IDLE_BLOCK_SECS", 0.01)
    await chain.mine()
    awaited = []
    async with sending.sender(wait_for_confirmations=True) as sender:
        receipt = await sender.send(sending.mint(), on_mined=awaited.append)
    assert (awaited, receipt.block) == ([12], await chain.head())


@pytest.mark.parametrize(
    ("proxy", "level"), [("nitro", "ok"), ("geth", "fault")], indirect=["proxy"]
)
async def test_the_doctor_accepts_an_old_head_only_where_the_chain_may_be_idle(proxy, level):
    proxy.on(BLOCK, an_hour_old)
    async with Rpc(proxy.url) as rpc:
        assert [finding.status async for finding in check_clock(rpc, 42161)] == [level]


def test_endpoints_that_stand_at_the_same_head_for_a_day_stay_in_use():
    endpoints = [EndpointHealth(1), EndpointHealth(2)]
    for now in (0, 86_400):
        for each in endpoints:
            each.saw(42161, Head(100, 1_000))
        update_health(endpoints, 42161, now, DEFAULT_TIMING)
    assert [each.trouble for each in endpoints] == [None, None]
    assert choose(endpoints, endpoints[0], now, DEFAULT_TIMING) is endpoints[0]
