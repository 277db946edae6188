import asyncio
import itertools
import time

import pytest

from piecework.chain.logs import reader
from piecework.chain.logs.reader import LogReader
from piecework.chain.rpc.blocks import get_header
from tests.chain.logs.following import BLOCK, LOGS, ListSink, becomes, set_fee
from tests.support import eventually
from tests.support.clients import each_client, through
from tests.support.http import HANG_UP, Reply
from tests.support.proxy import answer, rpc_error


@each_client
async def test_events_of_the_registries_alone_arrive_in_order_with_times(
    chain, proxy, follow, sink
):
    async def bare_and_shuffled(request):
        logs = await request.forward()
        return [{**log, "blockTimestamp": None} for log in reversed(logs + logs)]

    await chain.advance(1_000)
    await set_fee(chain, 1)
    proxy.on(LOGS, bare_and_shuffled)
    async with follow(sink) as follower:
        assert follower.status.reason == "cold_start"
        await follower.catch_up()
        await chain.new_wallet(tokens=5)
        await follower.reach(last := await set_fee(chain, 2))

    assert (follower.status.ready, follower.status.cursor, follower.status.lag) == (True, last, 0)
    assert sink.fees == [1, 2]
    assert chain.contracts.usdc.address not in {event.address for event in sink.events}
    places = [(event.block, event.log_index) for event in sink.events]
    assert places == sorted(set(places))
    for event in sink.events:
        assert event.timestamp == (await get_header(chain.rpc, event.block)).timestamp


async def test_reach_does_not_wait_for_the_next_poll_nor_return_early(chain, follow, sink):
    async with follow(sink, poll_interval=3_600) as follower:
        await becomes(follower, "ready")
        reaching = asyncio.create_task(follower.reach(await chain.head() + 2))
        await follower.reach(await set_fee(chain, 1))
        assert not reaching.done()
        await set_fee(chain, 2)
        await reaching
    assert sink.fees == [1, 2]


@each_client
async def test_a_restart_goes_on_from_the_cursor(chain, follow, sink, fresh_sync):
    for bps in (1, 2):
        async with follow(sink) as follower:
            await follower.reach(await set_fee(chain, bps))
    assert (sink.events, sink.rollbacks) == (await fresh_sync(), [])


@pytest.mark.parametrize("new_length", [2, 3, 6], ids=["as long", "one longer", "much longer"])
@each_client
async def test_after_a_reorg_the_sink_equals_a_fresh_sync(
    chain, follow, sink, fresh_sync, new_length
):
    async with follow(sink, poll_interval=3_600) as follower:
        await follower.reach(shared := await set_fee(chain, 1))
        snapshot = await chain.snapshot()
        await follower.reach(await set_fee(chain, 2))
        await follower.reach(await set_fee(chain, 3))

        await chain.revert(snapshot)
        await chain.mine(new_length - 1)
        await follower.reach(await set_fee(chain, 4))
    assert sink.fees == [1, 4]
    assert [each.number for each in sink.rollbacks] == [shared]
    assert sink.events == await fresh_sync()


async def test_a_reorg_below_every_checkpoint_starts_again(chain, follow, fresh_sync):
    sink, snapshot = ListSink(kept=1), await chain.snapshot()
    async with follow(sink, poll_interval=3_600) as follower:
        await follower.reach(await set_fee(chain, 1))
        await chain.revert(snapshot)
        await follower.reach(await set_fee(chain, 2))
    assert (sink.rollbacks, sink.events) == ([None], await fresh_sync())


@pytest.mark.parametrize("by", ["evm_revert", "anvil_rollback"])
async def test_a_lower_head_on_the_development_chain_is_a_rollback(chain, follow, sink, by):
    async with follow(sink, development=True) as follower:
        await follower.reach(await set_fee(chain, 1))
        snapshot = await chain.snapshot()
        await follower.reach(await set_fee(chain, 2))
        await chain.rpc.call(by, snapshot if by == "evm_revert" else 1)
        await eventually(lambda: sink.fees == [1] and follower.status.ready)


@each_client
async def test_a_node_that_is_syncing_is_waited_for_and_nothing_is_rolled_back(
    chain, proxy, follow, sink
):
    async with follow(sink) as follower:
        await follower.reach(await set_fee(chain, 1))
        proxy.on(BLOCK, answer(await chain.rpc.call(BLOCK, "0x1", False)))
        await becomes(follower, "trailing")
        proxy.heal()
        await becomes(follower, "ready")
    assert (sink.fees, sink.rollbacks) == ([1], [])


@through("geth", "reth", "bor")
async def test_a_head_from_long_ago_is_not_ready(chain, proxy, follow, sink):
    async def an_hour_old(request):
        return {**await request.forward(), "timestamp": hex(int(time.time()) - 3_600)}

    proxy.on(BLOCK, an_hour_old)
    async with follow(sink) as follower:
        await becomes(follower, "trailing")
    assert "behind the chain" in follower.status.detail


@pytest.mark.parametrize("blocks", [1, 3])
@pytest.mark.parametrize("logs_from", ["the old fork", "the new fork"])
async def test_a_reorg_during_a_fetch_mixes_no_forks(
    chain, proxy, follow, sink, fresh_sync, blocks, logs_from
):
    async def reorg(request):
        old = await request.forward()
        await chain.revert(snapshot)
        await set_fee(chain, 2)
        await chain.mine(blocks - 1)
        return old if logs_from == "the old fork" else await request.forward()

    async with follow(sink, poll_interval=3_600) as follower:
        await follower.catch_up()
        snapshot = await chain.snapshot()
        await set_fee(chain, 1)
        await chain.mine(blocks - 1)
        proxy.on(LOGS, reorg, times=1)
        for _ in range(2):
            await follower.catch_up()
    assert (sink.fees, sink.events) == ([2], await fresh_sync())


async def test_logs_from_a_node_on_another_fork_are_not_applied(chain, proxy, follow, sink):
    async def from_another_fork(request):
        return [{**log, "blockHash": "0x" + "11" * 32} for log in await request.forward()]

    proxy.on(LOGS, from_another_fork)
    async with follow(sink) as follower:
        await becomes(follower, "reorg")
        assert sink.events == []
        proxy.heal()
        await becomes(follower, "ready")


@pytest.mark.parametrize(
    "refusal",
    [
        rpc_error("query returned more than 10000 results, try [0x0, 0xffff]", -32005),
        rpc_error("up to a 10 block range", -32600, status=400),
        rpc_error("Response is too big", -32008),
        rpc_error("Log response size exceeded. This block range should work: [0x0, 0x0]", -32602),
        rpc_error("eth_getLogs is limited to a 10,000 range", -32614, status=413),
        Reply(400),
        Reply(413, "<html>too large</html>"),
        Reply(504),
        HANG_UP,
    ],
)
async def test_ranges_shrink_on_any_rejection_and_grow_again(
    chain, proxy, follow, sink, fresh_sync, refusal
):
    served = []

    async def limited(request):
        query = request.params[0]
        size = 1 + int(query.get("toBlock", "0"), 16) - int(query.get("fromBlock", "0"), 16)
        if size > 3 and len(served) < 4:
            return refusal
        served.append(size)
        return await request.forward()

    await chain.mine(30)
    await set_fee(chain, 1)
    proxy.on(LOGS, limited)
    async with follow(sink) as follower:
        await becomes(follower, "ready")
    assert sink.events == await fresh_sync()
    assert max(served) > 5


@through("reth", "op-reth")
@pytest.mark.parametrize("limit", [{"max_log_blocks": 3}, {"max_logs": 2}])
async def test_a_clients_own_limits_on_logs_lose_no_event(
    chain, proxy, follow, sink, fresh_sync, limit
):
    proxy.configure(**limit)
    await set_fee(chain, 1)
    async with follow(sink) as follower:
        await follower.catch_up()
    assert sink.events == await fresh_sync()


@each_client
async def test_a_head_that_the_node_with_the_logs_lacks_loses_no_event(chain, proxy, follow, sink):
    async def from_a_node_one_block_behind(request):
        request.params[0]["toBlock"] = hex(await chain.head() + 1)
        reply = await request.forward()
        return reply if isinstance(reply, Reply) else []

    async with follow(sink, poll_interval=3_600, verify_after=0.01) as follower:
        await follower.catch_up()
        await chain.mine()
        await set_fee(chain, 1)
        proxy.on(LOGS, from_a_node_one_block_behind, times=1)
        await follower.catch_up()
        await eventually(lambda: sink.fees == [1])


async def test_an_endpoint_that_drops_every_eighth_header_is_caught_up_with(
    chain, proxy, follow, sink, fresh_sync
):
    answered = itertools.count(1)

    async def flaky(request):
        return await request.forward() if next(answered) % 8 else HANG_UP

    for bps in range(4):
        await set_fee(chain, bps)
    proxy.on(BLOCK, flaky)
    async with follow(sink) as follower:
        await becomes(follower, "ready")
    assert sink.events == await fresh_sync()


@pytest.mark.parametrize("reply", [Reply(429), rpc_error("project request rate exceeded", -32005)])
async def test_a_rate_limit_is_waited_out_without_shrinking(proxy, follow, sink, reply):
    proxy.on(LOGS, answer(reply), times=1)
    async with follow(sink) as follower:
        await becomes(follower, "ready")
    refused, served = (request.params for request in proxy.requests if request.method == LOGS)
    assert refused == served


async def test_a_block_that_cannot_be_read_is_reported_and_never_skipped(
    chain, proxy, follow, sink
):
    async with follow(sink) as follower:
        await becomes(follower, "ready")
        proxy.on(LOGS, answer(rpc_error("response too big")))
        block = await set_fee(chain, 1)
        await set_fee(chain, 2)
        await becomes(follower, "chain_unreachable")
        assert f"block {block} cannot be read" in follower.status.detail
        assert follower.status.cursor == block - 1
        proxy.heal()
        await follower.reach(block + 1)
    assert sink.fees == [1, 2]


@through("geth", "op-reth", "erigon")
async def test_a_stalled_head_is_not_ready_until_it_moves(chain, proxy, follow, sink):
    async with follow(sink, stall_after=0.3, poll_interval=0.05) as follower:
        await becomes(follower, "trailing")
        assert "has stopped" in follower.status.detail
        await chain.mine()
        await follower.catch_up()
        assert follower.status.ready


async def test_an_idle_development_chain_is_ready(proxy, follow, sink):
    async with follow(sink, stall_after=0, development=True) as follower:
        await eventually(lambda: proxy.count(BLOCK) > 15)
        assert follower.status.ready


@pytest.fixture
def fast_chain(monkeypatch):
    """Ten blocks for each poll, as far as the follower can tell."""
    monkeypatch.setattr("piecework.chain.logs.follower.Follower.block_time_ms", 1)


def glances(proxy):
    return sum(r.method == LOGS and r.params[0].get("toBlock") == "latest" for r in proxy.requests)


@pytest.mark.parametrize(("idle_after", "share"), [(0, 4), (3_600, 0)])
async def test_an_idle_follower_makes_one_pass_in_five_polls(
    proxy, follow, sink, fast_chain, chain, idle_after, share
):
    await chain.mine()
    async with follow(sink, idle_after=idle_after, verify_after=3_600) as follower:
        await follower.catch_up()
        proxy.requests.clear()
        await eventually(lambda: proxy.count(BLOCK) >= 4)
        assert abs(glances(proxy) - share * proxy.count(BLOCK)) <= share * 2


async def test_an_idle_follower_misses_no_event_and_is_not_behind_for_empty_blocks(
    chain, proxy, follow, sink, fast_chain, monkeypatch, caplog
):
    async def at_most_five_blocks(request):
        first, last = (request.params[0].get(end, "0x0") for end in ("fromBlock", "toBlock"))
        is_wide = last != "latest" and int(last, 16) - int(first, 16) >= 5
        return rpc_error("range too wide") if is_wide else await request.forward()

    monkeypatch.setattr("piecework.chain.logs.follower.QUICK_CHECKS_BETWEEN_PASSES", 10**9)
    await chain.mine()
    async with follow(sink, idle_after=0, verify_after=3_600) as follower:
        await eventually(lambda: glances(proxy) > 3)
        proxy.on(LOGS, at_most_five_blocks)
        await chain.mine(20)
        await set_fee(chain, 1)
        await eventually(lambda: sink.fees == [1])
        await chain.mine()
        await asyncio.wait_for(follower.catch_up(), 30)
    assert "trailing" not in caplog.text


async def test_an_outage_is_reported_and_recovered_from(chain, proxy, follow, sink):
    async with follow(sink) as follower:
        await follower.reach(applied := await chain.head())
        proxy.down = True
        await becomes(follower, "chain_unreachable")
        await follower.reach(applied)
        await set_fee(chain, 1)
        proxy.heal()
        await becomes(follower, "ready")
    assert sink.fees == [1]


@pytest.mark.parametrize("stray", range(4))
async def test_a_log_from_another_fork_is_noticed_in_any_block_of_a_range(
    chain, proxy, follow, sink, stray
):
    blocks = [hex(await set_fee(chain, bps)) for bps in range(4)]

    async def one_from_another_fork(request):
        found = await request.forward()
        for log in found:
            if log["blockNumber"] == blocks[stray]:
                log["blockHash"] = "0x" + "11" * 32
        return found

    proxy.on(LOGS, one_from_another_fork)
    async with follow(sink) as follower:
        await becomes(follower, "reorg")
    assert sink.events == []


async def test_logs_that_were_read_ahead_are_dropped_after_a_reorg(
    chain, follow, sink, fresh_sync, monkeypatch
):
    await chain.mine(reader.FIRST_SPAN)
    snapshot = await chain.snapshot()
    await set_fee(chain, 1)
    await chain.mine(2)
    read_ahead = LogReader.read_ahead

    async def then_reorg(log_reader, first, head):
        monkeypatch.setattr(LogReader, "read_ahead", read_ahead)
        await read_ahead(log_reader, first, head)
        assert log_reader._ahead.events
        await chain.revert(snapshot)
        await set_fee(chain, 2)
        await chain.mine(2)

    monkeypatch.setattr(LogReader, "read_ahead", then_reorg)
    async with follow(sink) as follower:
        await becomes(follower, "ready")
    assert (sink.fees, sink.events) == ([2], await fresh_sync())


async def test_a_range_with_many_logs_narrows_the_next(chain, follow, sink, monkeypatch):
    monkeypatch.setattr(reader, "MAX_LOGS_PER_REQUEST", 2)
    async with follow(sink) as follower:
        await follower.catch_up()
    assert len(sink.events) > 2
    assert follower._reader.span < reader.FIRST_SPAN
