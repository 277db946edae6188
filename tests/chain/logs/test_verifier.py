"""Logs that an endpoint leaves out without an error are found, and the sink is repaired."""

import asyncio

import pytest

from piecework.chain.logs import verifier
from piecework.chain.logs.blooms import points_to
from piecework.chain.logs.follower import MissingHistory
from piecework.chain.rpc.blocks import get_header
from tests.chain.logs.following import BLOCK, LOGS, ListSink, set_fee
from tests.support import eventually
from tests.support.proxy import answer, rpc_error

RECEIPTS = "eth_getBlockReceipts"
NO_SUCH_METHOD = answer(rpc_error("the method does not exist", -32601))


def leaving_out(block, kept=0):
    async def fault(request):
        logs = await request.forward()
        dropped = [log for log in logs if log["blockNumber"] == hex(block)][kept:]
        return [log for log in logs if log not in dropped]

    return fault


async def register(chain):
    """A block with several logs."""
    call = chain.contracts.provider_registry.call("register", "0x" + "12" * 20, 1, True, 500)
    return (await chain.curate(call)).block


@pytest.fixture
def repaired(chain, fresh_sync):
    async def repaired(follower, sink):
        whole, head = await fresh_sync(), await chain.head()
        await eventually(lambda: sink.events == whole and follower.verified_block == head)

    return repaired


@pytest.mark.parametrize("kept", [0, 1], ids=["all left out", "some left out"])
async def test_logs_that_are_always_left_out_are_taken_from_receipts(
    chain, proxy, follow, sink, repaired, kept
):
    async with follow(sink, verify_after=0.02) as follower:
        await repaired(follower, sink)
        before = await chain.head()
        proxy.on(LOGS, leaving_out(before + 1, kept))
        await register(chain)
        await set_fee(chain, 1)
        await repaired(follower, sink)
    assert ([each.number for each in sink.rollbacks], follower.repairs) == ([before], 1)


async def test_logs_that_were_left_out_before_a_restart_are_found_after_it(
    chain, proxy, follow, sink, repaired
):
    async with follow(sink, verify_after=0.02) as follower:
        await repaired(follower, sink)
    proxy.on(LOGS, leaving_out(block := await set_fee(chain, 1)))
    async with follow(sink, verify_after=3_600) as follower:
        await follower.reach(block)
    assert sink.fees == []

    proxy.heal()
    proxy.on(RECEIPTS, NO_SUCH_METHOD)
    async with follow(sink, verify_after=0.02) as follower:
        await repaired(follower, sink)
    assert (sink.fees, [each.number for each in sink.rollbacks]) == ([1], [block - 1])


async def test_old_history_is_verified_too(chain, proxy, follow, repaired):
    block, sink = await set_fee(chain, 1), ListSink(kept=1)
    await chain.advance(86_400)
    proxy.on(RECEIPTS, NO_SUCH_METHOD)
    proxy.on(LOGS, leaving_out(block), times=1)
    async with follow(sink, verify_after=0.02) as follower:
        await repaired(follower, sink)
    assert (sink.fees, sink.rollbacks) == ([1], [None])


async def test_another_endpoint_supplies_what_the_first_never_gives(
    chain, proxy, second_proxy, follow, sink, repaired
):
    proxy.on(LOGS, leaving_out(await set_fee(chain, 1)))
    for each in (proxy, second_proxy):
        each.on(RECEIPTS, NO_SUCH_METHOD)
    async with follow(sink, f"{proxy.url} {second_proxy.url}", verify_after=0.02) as follower:
        await repaired(follower, sink)
    assert (sink.fees, follower.repairs) == ([1], 1)


def renumbered(logs):
    return [log | {"logIndex": hex(int(log["logIndex"], 16) + 1)} for log in logs]


def with_an_orphan(logs):
    orphan = {
        "logIndex": "0x99",
        "blockHash": "0x" + "11" * 32,
        "transactionHash": "0x" + "22" * 32,
    }
    return logs + [log | orphan for log in logs[-1:]]


@pytest.mark.parametrize(
    "spoil", [renumbered, with_an_orphan, lambda logs: [{}]], ids=["numbering", "orphan", "shape"]
)
async def test_a_spare_whose_logs_are_wrong_changes_nothing(
    chain, proxy, second_proxy, follow, sink, repaired, spoil
):
    async def spoiled(request):
        return spoil(await request.forward())

    second_proxy.on(LOGS, spoiled)
    async with follow(sink, f"{proxy.url} {second_proxy.url}", verify_after=0.02) as follower:
        await repaired(follower, sink)
        await register(chain)
        await repaired(follower, sink)
        await eventually(lambda: second_proxy.count(LOGS))
    assert sink.rollbacks == []


async def test_a_repair_of_more_events_than_are_held_in_memory_is_made_once(
    chain, proxy, second_proxy, follow, sink, repaired, monkeypatch
):
    monkeypatch.setattr(verifier, "MOST_KEPT", 2)
    proxy.on(LOGS, leaving_out(await set_fee(chain, 1)))
    await register(chain)
    await set_fee(chain, 2)
    async with follow(sink, f"{proxy.url} {second_proxy.url}", verify_after=0.02) as follower:
        await repaired(follower, sink)
    assert (sink.fees, follower.repairs) == ([1, 2], 1)


async def test_a_long_history_is_not_verified_through_a_spare_with_narrow_ranges(
    chain, proxy, second_proxy, follow, sink, repaired, monkeypatch
):
    async def one_block_at_a_time(request):
        is_narrow = request.params[0]["fromBlock"] == request.params[0]["toBlock"]
        return await request.forward() if is_narrow else rpc_error("range too wide")

    monkeypatch.setattr(verifier, "MOST_RANGES_FROM_A_SPARE", 4)
    second_proxy.on(LOGS, one_block_at_a_time)
    await chain.mine(20)
    async with follow(sink, f"{proxy.url} {second_proxy.url}", verify_after=0.02) as follower:
        await repaired(follower, sink)
    assert second_proxy.count(LOGS) < 20


async def test_logs_that_both_readings_lacked_are_found_by_a_later_one(
    chain, proxy, follow, sink, repaired
):
    proxy.on(RECEIPTS, NO_SUCH_METHOD)
    proxy.on(LOGS, leaving_out(await set_fee(chain, 1)), times=2)
    async with follow(sink, verify_after=0.005) as follower:
        await repaired(follower, sink)
    assert sink.fees == [1]


async def test_a_difference_from_the_contracts_has_everything_read_again(
    chain, proxy, follow, sink, repaired, monkeypatch
):
    monkeypatch.setattr(verifier, "ROUNDS_BETWEEN_LATE_READINGS", 1)
    healed = asyncio.Event()

    async def cross_check(thorough):
        return "The fee differs." if healed.is_set() and not thorough else None

    proxy.on(RECEIPTS, NO_SUCH_METHOD)
    proxy.on(LOGS, leaving_out(await set_fee(chain, 1)))
    async with follow(sink, verify_after=0.01, cross_check=cross_check) as follower:
        await eventually(lambda: sink.mark)
    proxy.heal()
    healed.set()
    async with follow(sink, verify_after=0.01, cross_check=cross_check) as follower:
        await repaired(follower, sink)
    assert sink.fees == [1]


async def test_a_sink_that_misses_an_earlier_event_gets_it_from_receipts(chain, proxy, follow):
    class Strict(ListSink):
        async def apply(self, events, upto):
            fees = [event.args.get("feeBps") for event in self.events + events]
            if 2 in fees and 1 not in fees:
                raise MissingHistory("The first fee is missing.")
            await super().apply(events, upto)

    proxy.on(LOGS, leaving_out(await set_fee(chain, 1)))
    async with follow(sink := Strict(), verify_after=3_600) as follower:
        await follower.reach(await set_fee(chain, 2))
    assert sink.fees == [1, 2]


async def test_a_second_reading_that_lacks_logs_neither_passes_nor_rolls_back(
    chain, proxy, follow, sink, repaired
):
    block, readings = await set_fee(chain, 1), []

    async def second_is_short(request):
        readings.append(sink.mark)
        return await (leaving_out(block)(request) if len(readings) == 2 else request.forward())

    proxy.on(RECEIPTS, NO_SUCH_METHOD)
    proxy.on(LOGS, second_is_short)
    async with follow(sink, verify_after=0.02) as follower:
        await repaired(follower, sink)
    assert (readings[:3], sink.rollbacks) == ([None] * 3, [])


async def test_an_honest_endpoint_is_asked_twice_more_and_then_left_alone(proxy, follow, sink):
    async with follow(sink, verify_after=0.001):
        await eventually(lambda: proxy.count(LOGS) == 3)
        polls = proxy.count(BLOCK)
        await eventually(lambda: proxy.count(BLOCK) > polls + 10)
    assert (proxy.count(LOGS), sink.rollbacks) == (3, [])


async def test_a_reorg_below_the_verified_block_is_no_missed_log(chain, follow, sink, repaired):
    async with follow(sink, verify_after=0.02) as follower:
        await follower.catch_up()
        fork = await chain.snapshot()
        await set_fee(chain, 1)
        await repaired(follower, sink)
        await chain.revert(fork)
        await register(chain)
        await chain.mine()
        await repaired(follower, sink)
    assert (follower.reorgs, follower.repairs) == (1, 0)


async def test_a_bloom_points_only_to_a_registry_that_logged_and_not_when_it_is_full(chain):
    bloom, contracts = (await get_header(chain.rpc, await register(chain))).bloom, chain.contracts
    named = [each for each in contracts.registries if points_to(each, bloom)]
    assert named == [contracts.provider_registry]
    assert not points_to(contracts.provider_registry, 2**2048 - 1)
