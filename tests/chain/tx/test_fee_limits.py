"""The sender against minimum tips, caps on a transaction's fee, and words that it does not know."""

import asyncio
import itertools
import json
from dataclasses import replace

import pytest

from piecework.chain.abi.calls import Call
from piecework.chain.metrics import sender_metrics
from piecework.chain.rpc.client import Rpc
from piecework.chain.tx.fee_limits import FeeLimits
from piecework.chain.tx.policy import GWEI, GasFees, Policy
from piecework.chain.tx.sender import Rejected, Stuck
from tests.support import eventually
from tests.support.clients import ETHER, GETH, through
from tests.support.http import HANG_UP, Reply
from tests.support.proxy import answer, forward_then, rpc_error
from tests.support.sending import BROADCAST

BIG = 5_000_000
COMMAND = {"wait_for_funds": False}
# No wording is known, and the amounts are left out.
FOREIGN = replace(
    GETH,
    errors=GETH.errors
    | {
        "min_tip": (-32099, "propina insuficiente"),
        "tx_fee_cap": (-32099, "demasiado caro"),
        "funds": (-32099, "sin fondos"),
        "known": (-32099, "ya la tengo"),
    },
)


@pytest.fixture(params=["known words", "unknown words"])
def words(request, proxy):
    """The policy under which the test is quick. Unknown words are looked into once they last."""
    if request.param == "known words":
        return {}
    proxy.client = FOREIGN
    return {"bump_after": 0}


async def fees_of(sending, receipt):
    sent = await sending.transaction(receipt.tx_hash)
    return GasFees(int(sent["maxFeePerGas"], 16), int(sent["maxPriorityFeePerGas"], 16))


async def versions(sending):
    [text] = (await sending.journal.load()).values()
    return json.loads(text)["versions"]


@through("geth", "reth", "bor", "erigon")
async def test_a_minimum_tip_is_paid_exactly_and_then_from_the_start(sending, proxy):
    proxy.configure(min_tip=25 * GWEI, suggested_tip=1)
    # Erigon says only "underpriced", which is looked into once it lasts.
    async with sending.sender(bump_after=0 if "erigon" in proxy.client.version else 20) as sender:
        assert (await fees_of(sending, await sender.send(sending.mint()))).tip == 25 * GWEI
        proxy.requests.clear()
        assert (await fees_of(sending, await sender.send(sending.mint()))).tip == 25 * GWEI
    assert len({each.params[0] for each in proxy.requests if each.method == BROADCAST}) == 1
    assert await sending.minted() == 2


@through("geth")
async def test_a_whole_queue_gets_past_a_minimum_tip(sending, proxy, words):
    proxy.configure(min_tip=30 * GWEI)
    nonce = await sending.nonce()
    async with sending.sender(**words) as sender:
        await asyncio.gather(*(sender.send(sending.mint()) for _ in range(3)))
    assert (await sending.minted(), await sending.nonce()) == (3, nonce + 3)


@through("geth")
async def test_a_minimum_tip_that_is_lifted_is_no_longer_paid(sending, proxy):
    proxy.configure(min_tip=25 * GWEI, suggested_tip=GWEI)
    async with sending.sender(patience=0) as sender:
        await sender.send(sending.mint())
        proxy.configure(min_tip=1)
        assert (await fees_of(sending, await sender.send(sending.mint()))).tip == GWEI


@through("bor")
async def test_a_command_pays_a_minimum_tip_up_to_its_cap_and_else_names_both(sending, proxy):
    proxy.configure(suggested_tip=1)
    async with sending.sender(max_priority_fee_per_gas=25 * GWEI - 1, **COMMAND) as sender:
        with pytest.raises(Rejected, match=r"tip of 25 gwei, above the cap of 24.999999999 gwei"):
            await sender.send(sending.mint(10))
    async with sending.sender(max_priority_fee_per_gas=25 * GWEI, **COMMAND) as sender:
        await sender.send(sending.mint())
    assert await sending.minted() == 1


@through("bor")
async def test_a_server_reports_a_minimum_tip_above_its_cap_and_waits(sending, proxy, caplog):
    def held_up():
        [metric] = [each for each in sender_metrics([sender]) if each.name.endswith("held_up")]
        return metric.samples[0].value

    async with sending.sender(max_priority_fee_per_gas=GWEI) as sender:
        send = await sending.start(sender, "key")
        assert "requires a tip of 25 gwei" in await eventually(lambda: sender.stuck)
        assert (sender.held_back, held_up()) == (sender.stuck, 1)
        await eventually(lambda: "requires a tip of 25 gwei" in caplog.text)
        proxy.configure(min_tip=1)
        assert (await send).success
        assert (sender.held_back, held_up()) == (None, 0)


@through("geth")
async def test_the_fee_cap_is_lowered_to_fit_the_endpoints_cap(sending, chain, proxy, words):
    await chain.set_base_fee(130 * GWEI)
    async with sending.sender(**words) as sender:
        receipt = await sender.send(sending.mint(), least_gas=BIG)
    assert (await fees_of(sending, receipt)).max_fee == ETHER // BIG


@through("reth")
@pytest.mark.parametrize("cap", [None, 2 * ETHER])
async def test_an_endpoint_with_a_higher_cap_is_not_held_to_the_usual_one(
    sending, chain, proxy, cap
):
    proxy.configure(tx_fee_cap=cap)
    await chain.set_base_fee(250 * GWEI)
    async with sending.sender() as sender:
        receipt = await sender.send(sending.mint(), least_gas=BIG)
    assert (await fees_of(sending, receipt)).max_fee == (400 if cap else 500) * GWEI


@through("geth")
async def test_a_call_that_cannot_fit_the_cap_is_rejected_for_free(sending, chain, proxy, words):
    await chain.set_base_fee(200 * GWEI)
    nonce = await sending.nonce()
    async with sending.sender(**words) as sender:
        for _found_then_known in range(2):
            with pytest.raises(
                Rejected, match=r"5,000,000 gas would pass.*1 of the native currency"
            ):
                await sender.send(sending.mint(10), least_gas=BIG)
        await sender.send(sending.mint(), least_gas=BIG // 2)
    assert (await sending.minted(), await sending.nonce()) == (1, nonce + 1)


@through("geth")
async def test_a_bump_past_the_cap_does_not_cancel_the_transaction(sending, chain, proxy, words):
    """The first version is at 95% of the cap, so no replacement is possible."""
    proxy.configure(suggested_tip=10 * GWEI)
    await chain.set_base_fee(90 * GWEI)
    await chain.automine(False)
    async with sending.sender(patience=0, **words) as sender:
        send = asyncio.create_task(sender.send(sending.mint(), "key", least_gas=BIG))
        await sending.pooled(1)
        first = sender.tx_hash_of("key")
        await chain.set_base_fee(300 * GWEI)
        await eventually(lambda: "allow no more" in (sender.held_back or ""))
        assert "--rpc.txfeecap" in sender.held_back
        await sending.more_requests(BROADCAST, 3)
        await chain.set_base_fee(GWEI)
        await chain.automine(True)
        await eventually(sending.minted)
        assert (await send).tx_hash == first
    assert not any(each["gives_up_because"] for each in await versions(sending))


@pytest.mark.parametrize("message", ["exceeds the configured cap", "too large", "¿qué?"])
async def test_no_rejection_of_a_bump_cancels_what_the_pool_holds(sending, chain, proxy, message):
    await chain.automine(False)
    async with sending.sender(patience=0, bump_after=0, bump_after_blocks=0) as sender:
        send = await sending.start(sender, "key")
        await sending.pooled(1)
        proxy.on(BROADCAST, answer(rpc_error(message)))
        await sending.more_requests("eth_getTransactionByHash", 4)
        await chain.mine()
        assert (await send).success
    assert not any(each["gives_up_because"] for each in await versions(sending))


@through("geth")
async def test_an_empty_wallet_is_noticed_in_unknown_words(sending, chain, proxy):
    proxy.client = FOREIGN
    await chain.set_coin(sending.wallet.address, 0)
    async with sending.sender(patience=0, bump_after=0) as sender:
        send = await sending.start(sender, "key")
        assert "too little of the chain's native currency" in await eventually(
            lambda: sender.paused
        )

        # Not between a rejection and its reading of the balance, which only patience outlasts.
        async def top_up_first(request):
            await chain.set_coin(sending.wallet.address, ETHER)
            return await request.forward()

        proxy.on(BROADCAST, top_up_first)
        assert (await send).success


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (rpc_error("¿qué?"), "¿qué?"),
        (rpc_error("txpool is full"), "txpool is full"),
        (rpc_error("already known"), "has not been mined"),
        ("0x" + "00" * 32, "has not been mined"),
        (Reply(403), "HTTP 403"),
        (HANG_UP, "cannot be reached"),
    ],
)
async def test_whatever_keeps_a_transaction_from_its_block_is_reported(
    sending, proxy, caplog, reply, cause
):
    proxy.on(BROADCAST, answer(reply))
    async with sending.sender(bump_after=0, stuck_after=0) as sender:
        send = await sending.start(sender, "key")
        await eventually(lambda: cause in (sender.stuck or ""))
        await eventually(lambda: "Transactions are held back" in caplog.text)
        proxy.heal()
        assert (await send).success
        assert sender.held_back is None


async def test_a_transaction_that_has_only_just_begun_to_wait_is_not_reported(sending, chain):
    await chain.automine(False)
    async with sending.sender() as sender:
        send = await sending.start(sender, "key")
        await sending.more_requests(BROADCAST, 2)
        assert sender.held_back is None
        await chain.mine()
        await send


async def test_a_command_ends_with_the_cause_and_says_if_it_may_still_be_mined(sending, proxy):
    proxy.on(BROADCAST, answer(rpc_error("txpool is full")))
    async with sending.sender(bump_after=0, **COMMAND) as sender:
        with pytest.raises(Rejected, match="txpool is full"):
            await sender.send(sending.mint())

    proxy.on(BROADCAST, answer(Reply(403)))
    async with sending.sender(stuck_after=0, **COMMAND) as sender:
        with pytest.raises(Stuck, match=r"HTTP 403.*may still be mined: look for 0x"):
            await sender.send(sending.mint())


async def test_a_revert_in_the_reply_to_a_broadcast_is_no_rejection(sending, proxy):
    """Hardhat mines a transaction that reverts, and answers with its reason."""
    reason = "reverted with reason string 'ERC20: transfer amount exceeds balance'"
    proxy.on(BROADCAST, forward_then(rpc_error(reason, -32603)))
    async with sending.sender(**COMMAND) as sender:
        receipt = await sender.send(Call("0x" + "77" * 20, b""))
    assert await sending.transaction(receipt.tx_hash)


@pytest.mark.parametrize("lasts", [0, 1, 2, 3, 4, 6, 12, 100])
async def test_an_outage_that_ends_during_the_search_is_not_taken_for_a_limit(chain, proxy, lasts):
    count = itertools.count()

    async def outage(request):
        return rpc_error("oops" if next(count) < lasts else "insufficient funds")

    proxy.on(BROADCAST, outage)
    async with Rpc(proxy.url) as rpc:
        limits = FeeLimits(rpc, chain.deployment.chain_id, Policy())
        assert not await limits.learn(BIG, GasFees(3 * GWEI, GWEI), "oops")
        assert limits.policy == Policy()
