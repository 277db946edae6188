"""The sender against pools, endpoints and chains that misbehave."""

import asyncio
import itertools
import json
import time

import pytest

from piecework.chain.tx import monitor
from piecework.chain.tx.policy import GWEI
from piecework.chain.tx.sender import Rejected
from tests.support import eventually
from tests.support.clients import each_client
from tests.support.http import HANG_UP, Reply
from tests.support.proxy import Request, answer, forward_then, rpc_error
from tests.support.sending import BROADCAST, RECEIPT

REVIEW = "eth_getTransactionCount"


async def versions(sending):
    [text] = (await sending.journal.load()).values()
    return json.loads(text)["versions"]


def distinct_broadcasts(proxy):
    return {request.params[0] for request in proxy.requests if request.method == BROADCAST}


@pytest.mark.parametrize(
    "reply",
    [HANG_UP, Reply(502), Reply(429), *map(rpc_error, ["already known", "nonce too low", "¿qué?"])],
)
async def test_a_broadcast_that_got_through_counts_whatever_the_reply(sending, proxy, reply):
    proxy.on(BROADCAST, forward_then(reply))
    async with sending.sender() as sender:
        assert (await sender.send(sending.mint())).success
    assert (await sending.minted(), len(distinct_broadcasts(proxy))) == (1, 1)


@each_client
async def test_transactions_that_the_pool_drops_are_sent_again(sending, chain):
    await chain.automine(False)
    async with sending.sender() as sender:
        sends = asyncio.gather(*(sender.send(sending.mint()) for _ in range(3)))
        await sending.pooled(3)
        await chain.rpc.call("anvil_dropAllTransactions")
        await sending.pooled(3)
        await chain.mine()
        await sends
    assert await sending.minted() == 3


async def test_a_transaction_that_no_node_accepts_fails_and_its_nonce_is_reused(sending, proxy):
    nonce = await sending.nonce()
    proxy.on(BROADCAST, answer(rpc_error("oversized data")), times=1)
    async with sending.sender() as sender:
        with pytest.raises(Rejected, match="oversized data"):
            await sender.send(sending.mint(10), "key")
        await sender.send(sending.mint())
    async with sending.sender() as sender:
        with pytest.raises(Rejected, match="oversized data"):
            await sender.send(sending.mint(10), "key")
    assert (await sending.minted(), await sending.nonce()) == (1, nonce + 1)


async def test_the_gap_that_a_rejection_leaves_does_not_jam_later_sends(sending, proxy):
    proxy.on(BROADCAST, answer(rpc_error("txpool is full")))
    async with sending.sender() as sender:
        first, second = await sending.start(sender, "a", 10), await sending.start(sender, "b")
        proxy.on(BROADCAST, answer(rpc_error("oversized data")), times=1)
        with pytest.raises(Rejected, match="oversized data"):
            await first
        assert (await second).success
    assert await sending.minted() == 1


async def test_an_unknown_rejection_fails_the_send_only_once_its_nonce_is_used_up(sending, proxy):
    async def refuse_the_call(request):
        if sending.mint(10).data.hex() in request.params[0]:
            return rpc_error("sequencer says no")
        return await request.forward()

    nonce = await sending.nonce()
    proxy.on(BROADCAST, refuse_the_call)
    async with sending.sender(patience=0.1) as sender:
        with pytest.raises(Rejected, match="sequencer says no"):
            await sender.send(sending.mint(10))
        assert await sending.nonce() == nonce + 1
        await sender.send(sending.mint())
    assert await sending.minted() == 1


async def test_a_send_is_not_failed_while_a_reorg_can_still_bring_its_call_back(
    sending, chain, proxy
):
    async def refuse_the_call(request):
        is_the_call = sending.mint().data.hex() in request.params[0]
        return rpc_error("sequencer says no") if is_the_call else await request.forward()

    fork = await chain.snapshot()
    proxy.on(BROADCAST, refuse_the_call)
    async with sending.sender(patience=0, confirmations=2) as sender:
        send = await sending.start(sender, "key")
        await sending.more_requests("eth_blockNumber", 3)
        proxy.heal()
        await chain.revert(fork)
        await eventually(sending.minted)
        await chain.mine()
        assert (await send).success


async def test_an_endpoint_that_rejects_everything_for_a_while_fails_nothing(sending, proxy):
    refusing = True

    async def refuse(request):
        is_the_call = sending.mint().data.hex() in request.params[0]
        return await request.forward() if is_the_call and not refusing else rpc_error("oops")

    proxy.on(BROADCAST, refuse)
    async with sending.sender(patience=0.01) as sender:
        send = await sending.start(sender, "key")
        await eventually(lambda: len(distinct_broadcasts(proxy)) == 2)
        refusing = False
        assert (await send).success
    assert await sending.minted() == 1


@each_client
async def test_an_empty_wallet_pauses_the_queue_until_a_top_up(sending, chain):
    await chain.set_coin(sending.wallet.address, 0)
    async with sending.sender() as sender:
        sends = [await sending.start(sender, key) for key in "ab"]
        assert sending.wallet.address in await eventually(lambda: sender.paused)

        await chain.set_coin(sending.wallet.address, 10**18)
        await asyncio.gather(*sends)
        assert sender.paused is None
    assert await sending.minted() == 2


async def only_recent_state(request):
    head = await Request("eth_blockNumber", [], request.upstream).forward()
    kept = request.params[1] in ("latest", "pending", head)
    return await request.forward() if kept else rpc_error("missing trie node")


@pytest.mark.parametrize("blocks_since", [0, 40])
async def test_work_is_sent_once_more_when_something_else_takes_its_nonce(
    sending, chain, proxy, blocks_since
):
    nonce = await sending.nonce()
    proxy.on(BROADCAST, answer(HANG_UP))
    async with sending.sender() as sender:
        send = await sending.start(sender, "key")
        proxy.down = True
        await sending.use_nonce_elsewhere(nonce)
        await chain.mine(blocks_since)
        proxy.heal()
        proxy.on(REVIEW, only_recent_state)
        assert (await send).success
    assert (await sending.minted(), await sending.nonce()) == (1, nonce + 2)


async def test_a_nonce_used_elsewhere_between_sends_is_skipped(sending, proxy):
    async with sending.sender() as sender:
        await sender.send(sending.mint())
        await sending.use_nonce_elsewhere(await sending.nonce())
        await sender.send(sending.mint())
    assert (await sending.minted(), len(distinct_broadcasts(proxy))) == (2, 2)


async def test_a_reused_nonce_that_was_used_elsewhere_costs_only_a_second_broadcast(sending, proxy):
    async with sending.sender(reuse_readings_for=3_600) as sender:
        await sender.send(sending.mint())
        await sending.use_nonce_elsewhere(await sending.nonce())
        for _ in range(2):
            assert (await sender.send(sending.mint())).success
    assert await sending.minted() == 3
    # A review that happens to read the nonce first spares it even that.
    assert len(distinct_broadcasts(proxy)) in (3, 4)


@pytest.mark.parametrize("is_outside_first", [True, False])
async def test_a_pending_transaction_from_elsewhere_only_delays_what_is_in_flight(
    sending, chain, is_outside_first
):
    async def all_are_mined():
        await chain.mine()
        return all(send.done() for send in sends)

    async with sending.sender(reuse_readings_for=3_600, confirmations=3) as sender:
        await sender.send(sending.mint())
        nonce = await sending.nonce()
        await chain.automine(False)
        if is_outside_first:
            await sending.use_nonce_elsewhere(nonce)
        sends = [await sending.start(sender, str(amount), amount) for amount in (10, 100, 1000)]
        if not is_outside_first:
            await sending.pooled(3)
            await sending.use_nonce_elsewhere(nonce)
        await eventually(all_are_mined)
        assert all(send.result().success for send in sends)
    assert (await sending.minted(), await sending.nonce()) == (1111, nonce + 4)


async def test_a_receipt_is_not_asked_for_the_moment_that_a_broadcast_is_accepted(
    sending, proxy, monkeypatch
):
    asked_at = {}

    async def note(request):
        asked_at.setdefault(request.method, time.monotonic())
        return await request.forward()

    monkeypatch.setattr(monitor, "SOONEST_RECEIPT_SECS", 0.2)
    monkeypatch.setattr(monitor.TxMonitor, "review", lambda _: asyncio.sleep(0))
    for method in (BROADCAST, RECEIPT):
        proxy.on(method, note)
    async with sending.sender() as sender:
        assert (await sender.send(sending.mint())).success
    assert asked_at[RECEIPT] >= asked_at[BROADCAST] + 0.2


async def test_a_broadcast_whose_reply_was_lost_does_not_delay_the_next_receipt(sending, proxy):
    async def mined_but_unanswered(request):
        tx_hash = await request.forward()
        await eventually(lambda: sending.chain.rpc.call(RECEIPT, tx_hash))
        return Reply(502)

    proxy.on(BROADCAST, mined_but_unanswered)
    async with sending.sender(poll_interval=3_600) as sender:
        await sender.send(sending.mint())
        proxy.heal()
        await eventually(asyncio.create_task(sender.send(sending.mint())).done)
    assert await sending.minted() == 2


async def test_a_reused_reading_never_gives_the_nonce_of_a_final_transaction(sending, chain, proxy):
    async def all_are_final():
        return not await sending.journal.load()

    async with sending.sender(reuse_readings_for=3_600) as sender:
        await sender.send(sending.mint())
        await chain.mine(70)
        await eventually(all_are_final)
        await sender.send(sending.mint())
    assert (await sending.minted(), len(distinct_broadcasts(proxy))) == (2, 2)
    assert proxy.count("eth_maxPriorityFeePerGas") == 1


async def test_while_nothing_changes_a_mined_transaction_costs_only_the_head(sending, proxy):
    async with sending.sender(confirmations=3, resend_after=3_600) as sender:
        await sender.send(sending.mint())
        await sending.more_requests("eth_getBlockByNumber", 5)
        asked = proxy.count("eth_blockNumber")
        await sending.more_requests("eth_getBlockByNumber", 3)
    assert proxy.count("eth_blockNumber") == asked > 0


async def test_a_key_that_is_not_forgotten_durably_is_known_after_a_restart(sending):
    async with sending.sender() as sender:
        for key, durably in (("kept", False), ("gone", True)):
            await sender.send(sending.mint(), key)
            await sender.forget(key, durably=durably)
        assert await sender.keys() == []
    async with sending.sender() as sender:
        assert await sender.keys() == ["kept"]


@pytest.mark.parametrize("reply", [None, rpc_error("transaction indexing is in progress")])
async def test_a_missing_receipt_is_asked_for_again_and_nothing_is_sent_twice(
    sending, chain, proxy, reply
):
    proxy.on(RECEIPT, answer(reply))
    proxy.on("eth_getBlockReceipts", answer(reply))
    async with sending.sender(patience=0) as sender:
        send = await sending.start(sender, "key")
        await eventually(sending.minted)
        await sending.more_requests(REVIEW, 2)
        await chain.mine(20)
        await sending.more_requests(REVIEW, 2)
        proxy.heal()
        assert (await send).success
    assert (await sending.minted(), len(distinct_broadcasts(proxy))) == (1, 1)


@pytest.mark.parametrize("state", ["all", "recent"])
async def test_a_transaction_mined_long_ago_with_no_receipt_is_found_and_not_sent_again(
    sending, chain, proxy, state
):
    proxy.on(RECEIPT, answer(None))
    proxy.on("eth_getBlockReceipts", answer(None))
    async with sending.sender() as sender:
        send = await sending.start(sender, "key")
        await eventually(sending.minted)
        send.cancel()
    await chain.at_rest()
    block = await chain.head()
    await chain.mine(40)

    proxy.heal()
    proxy.on(RECEIPT, answer(None))
    if state == "recent":
        proxy.on(REVIEW, only_recent_state)
    async with sending.sender(patience=0) as sender:
        assert (await sender.send(sending.mint(), "key")).block == block
    assert (await sending.minted(), len(distinct_broadcasts(proxy))) == (1, 1)


async def test_a_nonce_that_no_transaction_used_is_lost_too(sending, chain, proxy):
    """As when the key signs an authorisation under EIP-7702 that somebody else sends."""
    nonce = await sending.nonce()
    proxy.on(BROADCAST, answer(HANG_UP))
    async with sending.sender() as sender:
        send = await sending.start(sender, "key")
        await chain.rpc.call("anvil_setNonce", sending.wallet.address, hex(nonce + 1))
        await chain.mine()
        proxy.heal()
        assert (await send).success
    assert (await sending.minted(), await sending.nonce()) == (1, nonce + 2)


async def test_state_that_is_ahead_of_the_newest_block_sends_nothing_twice(sending, chain, proxy):
    """While anvil mines a block, it gives that block's state for the one before."""
    nonce, head = await sending.nonce(), await chain.head()

    async def counts_the_block_to_come(request):
        ahead = request.params[1] in ("latest", "pending", hex(head))
        return hex(nonce + 1) if ahead else await request.forward()

    proxy.on(BROADCAST, answer(rpc_error("already known")))
    async with sending.sender() as sender:
        send = await sending.start(sender, "key")
        [raw] = await eventually(lambda: distinct_broadcasts(proxy))
        proxy.on(REVIEW, counts_the_block_to_come)
        await sending.more_requests(REVIEW, 40)

        await chain.rpc.call(BROADCAST, raw)
        proxy.heal()
        assert (await send).success
    assert (await sending.minted(), distinct_broadcasts(proxy)) == (1, {raw})


async def test_a_lost_nonce_that_a_reorg_gives_back_makes_the_call_once(sending, chain, proxy):
    nonce = await sending.nonce()
    proxy.on(BROADCAST, answer(rpc_error("already known")))
    async with sending.sender(confirmations=3) as sender:
        send = await sending.start(sender, "key")
        await eventually(lambda: distinct_broadcasts(proxy))
        fork = await chain.snapshot()
        await sending.use_nonce_elsewhere(nonce)
        await chain.mine()
        await sending.more_requests("eth_blockNumber", 3)

        await chain.revert(fork)
        proxy.heal()
        assert (await send).success
    assert (await sending.minted(), len(distinct_broadcasts(proxy))) == (1, 1)


@each_client
async def test_a_lost_nonce_is_replaced_once_the_loss_is_confirmed(sending, chain, proxy):
    proxy.on(BROADCAST, answer(HANG_UP))
    async with sending.sender(confirmations=3) as sender:
        send = await sending.start(sender, "key")
        await sending.use_nonce_elsewhere(await sending.nonce())
        await chain.mine(2)
        proxy.heal()
        assert (await send).success
    assert await sending.minted() == 1


@each_client
async def test_fees_follow_a_base_fee_that_has_risen(sending, chain, proxy):
    proxy.on(BROADCAST, answer(HANG_UP))
    async with sending.sender() as sender:
        send = await sending.start(sender, "key")
        await chain.rpc.call("anvil_setNextBlockBaseFeePerGas", hex(100 * GWEI))
        await chain.mine()
        proxy.heal()
        receipt = await send
    assert int((await sending.transaction(receipt.tx_hash))["maxFeePerGas"], 16) > 100 * GWEI
    assert await sending.minted() == 1


async def test_bumps_stop_at_the_cap_and_an_earlier_version_may_be_the_one_mined(
    sending, chain, proxy
):
    async def has_reached_the_cap():
        return (await versions(sending))[-1]["fees"][0] * 1.125 > 5 * GWEI

    proxy.on(BROADCAST, answer(rpc_error("transaction underpriced")))
    async with sending.sender(bump_after=0, max_fee_per_gas=5 * GWEI) as sender:
        send = await sending.start(sender, "key")
        await eventually(has_reached_the_cap)
        await sending.more_requests(REVIEW, 3)
        first = next(request for request in proxy.requests if request.method == BROADCAST)
        await first.forward()
        receipt = await send
        assert sender.tx_hash_of("key") == receipt.tx_hash

    signed = await versions(sending)
    assert receipt.tx_hash == signed[0]["tx_hash"] != signed[-1]["tx_hash"]
    assert signed[-1]["fees"][0] <= 5 * GWEI
    for old, new in itertools.pairwise(version["fees"] for version in signed):
        assert all(after * 10 >= before * 11 for before, after in zip(old, new, strict=True))


async def test_a_delegated_key_sends_one_after_another_with_no_gap(sending, chain, proxy):
    async def one_in_flight(request):
        if int((await chain.rpc.call("txpool_status"))["pending"], 16):
            return rpc_error("in-flight transaction limit reached for delegated accounts")
        return await request.forward()

    nonce = await sending.nonce()
    await chain.automine(False)
    proxy.on(BROADCAST, one_in_flight)
    async with sending.sender(patience=0) as sender:
        sends = [await sending.start(sender, key) for key in "abc"]
        for send in sends:
            await sending.pooled(1)
            await chain.mine()
            assert (await send).success
    assert (await sending.minted(), await sending.nonce()) == (3, nonce + 3)


@each_client
async def test_what_a_reorg_undoes_is_sent_again_even_if_forgotten(sending, chain):
    async def both_are_back():
        return await sending.minted() == 11

    snapshot = await chain.snapshot()
    async with sending.sender() as sender:
        await sender.send(sending.mint(), "forgotten")
        await sender.forget("forgotten")
        before = await sender.send(sending.mint(10), "kept")

        sending.proxy.down = True
        await chain.revert(snapshot)
        await chain.mine(5)
        sending.proxy.heal()
        await eventually(both_are_back)
        after = await sender.send(sending.mint(10), "kept")
    assert after.tx_hash == before.tx_hash
    assert after.block > before.block
