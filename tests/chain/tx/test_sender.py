"""The sender's promises to its caller: estimates, keys, crashes and the journal."""

import asyncio
import json

import pytest

from piecework.chain.abi.calls import Call
from piecework.chain.errors import ChainUnreachable, Reverted
from piecework.chain.tx.journal import JournalError
from piecework.chain.tx.policy import DEFAULT_POLICY, MAX_TRANSACTION_GAS
from piecework.chain.tx.sender import Rejected, Sender
from piecework.chain.tx.transactions import TooMuchGas
from tests.support import eventually
from tests.support.clients import each_client
from tests.support.http import HANG_UP
from tests.support.proxy import answer, rpc_error
from tests.support.sending import BROADCAST, RECEIPT

TARGET = "0x" + "77" * 20


async def needing_gas(chain, gas):
    """A call that reverts unless about `gas` is left when it starts."""
    await chain.rpc.call("anvil_setCode", TARGET, f"0x63{gas:08x}5a11600d575f5ffd5b00")
    return Call(TARGET, b"")


@each_client
async def test_a_send_gives_the_receipt_of_its_call(sending, chain):
    async with sending.sender() as sender:
        receipt = await sender.send(sending.mint(7), "key")
        assert sender.tx_hash_of("key") == receipt.tx_hash

    assert (receipt.success, receipt.block) == (True, await chain.head())
    assert chain.contracts.decode(receipt.logs[0]).name == "Transfer"
    assert int((await sending.transaction(receipt.tx_hash))["gas"], 16) > receipt.gas_used * 1.25
    assert await sending.minted() == 7


async def test_many_sends_are_in_flight_at_once(sending, chain):
    await chain.automine(False)
    async with sending.sender() as sender:
        sends = asyncio.gather(*(sender.send(sending.mint()) for _ in range(12)))
        await sending.pooled(12)
        await chain.mine()
        assert len({receipt.block for receipt in await sends}) == 1
    assert await sending.minted() == 12


async def test_a_caller_hears_when_its_send_is_recorded_and_before_it_is_mined(sending, chain):
    await chain.automine(False)
    async with sending.sender() as sender:
        sends = []
        for _new_then_known in range(2):
            recorded = asyncio.Event()
            send = sender.send(sending.mint(), "key", on_recorded=recorded.set)
            sends.append(asyncio.create_task(send))
            await recorded.wait()
            assert len(await sending.journal.load()) == 1
        await sending.pooled(1)
        await chain.mine()
        await asyncio.gather(*sends)


@each_client
async def test_a_call_that_would_revert_is_never_signed(sending, chain, proxy):
    async with sending.sender() as sender:
        with pytest.raises(Reverted) as refusal:
            await sender.send(chain.contracts.job_registry.call("setFees", 1001, 0), "key")
        assert not await sender.knows("key")
    assert refusal.value.name == "FeeTooHigh"
    assert (await sending.journal.load(), proxy.count(BROADCAST)) == ({}, 0)


async def test_a_call_that_fails_in_its_block_has_a_receipt_that_says_so(sending, chain):
    await chain.automine(False)
    async with sending.sender() as sender:
        send = asyncio.create_task(sender.send(await needing_gas(chain, 1)))
        await sending.pooled(1)
        await chain.rpc.call("anvil_setCode", TARGET, "0x5f5ffd")
        await chain.mine()
        assert not (await send).success


async def test_the_estimate_is_made_at_the_time_of_the_next_block(sending, chain):
    opens_at = await chain.now() + 5_000
    await chain.rpc.call("anvil_setCode", TARGET, f"0x63{opens_at:08x}4211600d575f5ffd5b00")
    async with sending.sender() as sender:
        with pytest.raises(Reverted):
            await sender.send(Call(TARGET, b""))
        await chain.advance(6_000, mine=False)
        assert (await sender.send(Call(TARGET, b""))).success


async def test_the_margin_stops_at_the_transaction_cap_and_more_is_rejected(sending, chain):
    async with sending.sender() as sender:
        receipt = await sender.send(await needing_gas(chain, MAX_TRANSACTION_GAS - 500_000))
        assert int((await sending.transaction(receipt.tx_hash))["gas"], 16) == MAX_TRANSACTION_GAS
        with pytest.raises(TooMuchGas, match="16,777,216"):
            await sender.send(await needing_gas(chain, MAX_TRANSACTION_GAS))


@each_client
async def test_a_call_that_overruns_the_block_is_too_much_gas(sending, chain):
    await chain.rpc.call("evm_setBlockGasLimit", hex(1_000_000))
    await chain.mine()
    await chain.rpc.call("anvil_setCode", TARGET, "0x5b5f56")  # An endless loop.
    async with sending.sender() as sender:
        with pytest.raises(TooMuchGas, match="1,000,000"):
            await sender.send(Call(TARGET, b""))


@pytest.mark.parametrize("refusal", ["cannot estimate", "execution reverted"])
async def test_a_limit_is_computed_when_the_endpoint_will_not_estimate(sending, chain, refusal):
    sending.proxy.on("eth_estimateGas", answer(rpc_error(refusal)))
    async with sending.sender() as sender:
        receipt = await sender.send(await needing_gas(chain, 400_000))
    assert receipt.success
    assert int((await sending.transaction(receipt.tx_hash))["gas"], 16) < 600_000


async def test_an_endpoint_without_optional_methods_and_tags_is_enough(sending, proxy):
    async def without_tags(request):
        if {"pending", "finalized"} & {each for each in request.params if isinstance(each, str)}:
            return rpc_error("unsupported block tag", -32602)
        return await request.forward()

    for method in ("eth_estimateGas", "eth_getTransactionCount", "eth_getBlockByNumber"):
        proxy.on(method, without_tags)
    proxy.on("eth_maxPriorityFeePerGas", answer(rpc_error("no such method", -32601)))

    async def journal_is_empty():
        return not await sending.journal.load()

    async with sending.sender(final_depth=2) as sender:
        assert (await sender.send(sending.mint())).success
        await sending.chain.mine(2)
        await eventually(journal_is_empty)


async def test_one_key_is_one_transaction_until_it_is_forgotten(sending):
    async with sending.sender() as sender:
        first, second = await asyncio.gather(*(sender.send(sending.mint(), "k") for _ in "ab"))
        assert first == second == await sender.send(sending.mint(), "k")
        assert await sending.minted() == 1

        await sender.forget("k")
        assert (await sender.knows("k"), sender.tx_hash_of("k")) == (False, None)
        assert await sender.send(sending.mint(), "k") != first
    assert await sending.minted() == 2


@pytest.mark.parametrize("lost", [BROADCAST, RECEIPT])
async def test_a_crash_before_or_after_the_broadcast_gives_one_transaction(sending, proxy, lost):
    proxy.on(lost, answer(HANG_UP))
    async with sending.sender() as sender:
        send = await sending.start(sender, "key")
        await sending.more_requests(lost, 1)
        tx_hash = sender.tx_hash_of("key")
        send.cancel()

    proxy.heal()
    async with sending.sender() as sender:
        assert (await sender.send(sending.mint(10))).success
        assert (await sender.send(sending.mint(), "key")).tx_hash == tx_hash
    assert await sending.minted() == 11


async def test_a_caller_cancelled_during_the_write_abandons_nothing(sending, monkeypatch):
    writing, written, save = asyncio.Event(), asyncio.Event(), sending.journal.save

    async def slow_save(key, record):
        await save(key, record)
        writing.set()
        await written.wait()

    monkeypatch.setattr(sending.journal, "save", slow_save)
    async with sending.sender() as sender:
        send = asyncio.create_task(sender.send(sending.mint(), "key"))
        await writing.wait()
        send.cancel()
        written.set()
        assert await eventually(sending.minted) == 1


async def test_nothing_is_broadcast_that_the_journal_did_not_take(sending, proxy, monkeypatch):
    async def full_disk(key, record):
        raise OSError("no space left")

    nonce = await sending.nonce()
    async with sending.sender() as sender:
        with monkeypatch.context() as patch:
            patch.setattr(sending.journal, "save", full_disk)
            with pytest.raises(OSError, match="no space"):
                await sender.send(sending.mint(10))
        assert proxy.count(BROADCAST) == 0
        await sender.send(sending.mint())
    assert (await sending.minted(), await sending.nonce()) == (1, nonce + 1)


async def test_callers_hear_of_it_when_the_loop_crashes(sending, proxy, monkeypatch):
    async def broken(key):
        raise OSError("disk gone")

    monkeypatch.setattr(sending.journal, "delete", broken)
    proxy.on(BROADCAST, answer(rpc_error("intrinsic gas too low")))
    async with sending.sender() as sender:
        with pytest.raises(RuntimeError, match="has stopped") as stopped:
            await sender.send(sending.mint())
    assert str(stopped.value.__cause__) == "disk gone"


async def test_a_program_that_the_crash_ends_is_told_its_cause(sending, proxy, monkeypatch):
    async def broken(key):
        raise OSError("disk gone")

    monkeypatch.setattr(sending.journal, "delete", broken)
    proxy.on(BROADCAST, answer(rpc_error("intrinsic gas too low")))
    with pytest.raises(OSError, match="disk gone"):
        async with sending.sender() as sender:
            await sender.send(sending.mint())


async def test_an_outage_is_raised_before_the_record_and_ridden_out_after(sending, proxy):
    async with sending.sender() as sender:
        proxy.down = True
        with pytest.raises(ChainUnreachable):
            await sender.send(sending.mint(10), "early")
        assert not await sender.knows("early")

        proxy.heal()
        proxy.on(BROADCAST, answer(HANG_UP))
        send = await sending.start(sender, "late")
        proxy.down = True
        await sending.more_requests(BROADCAST, 2)
        proxy.heal()
        assert (await send).success
    assert await sending.minted() == 1


async def test_records_stay_until_final_and_a_keys_receipt_until_forgotten(sending, chain, proxy):
    async def records():
        return [json.loads(text) for text in (await sending.journal.load()).values()]

    async def only_a_final_receipt_is_left():
        return [bool(record["final_receipt"]) for record in await records()] == [True]

    async with sending.sender() as sender:
        await sender.send(sending.mint())
        await sender.send(sending.mint(), "forgotten")
        receipt = await sender.send(sending.mint(), "kept")
        await sender.forget("forgotten")
        await sending.more_requests("eth_getBlockByNumber", 4)
        assert len(await records()) == 3
        await chain.mine(64)
        await eventually(only_a_final_receipt_is_left)

    proxy.down = True
    async with sending.sender() as sender:
        assert await sender.send(sending.mint(), "kept") == receipt
        assert await sender.keys() == ["kept"]
        await sender.forget("kept")
    assert await records() == []


@pytest.mark.parametrize(
    ("change", "complaint"),
    [({"chain_id": 1}, "belongs to chain 1"), ({"format": 2}, "Upgrade"), ({"gas": ""}, "damaged")],
)
async def test_a_journal_that_is_not_ours_to_use_is_rejected(sending, change, complaint):
    async with sending.sender() as sender:
        await sender.send(sending.mint())
    [(name, text)] = (await sending.journal.load()).items()
    await sending.journal.save(name, json.dumps(json.loads(text) | change))

    with pytest.raises(JournalError, match=complaint):
        async with sending.sender():
            pass


async def test_records_of_an_earlier_key_are_left_alone(sending, chain):
    async with sending.sender() as sender:
        await sender.send(sending.mint(), "key")
    before = await sending.journal.load()

    sending.wallet = chain.wallet("relayer")
    async with sending.sender() as sender:
        assert not await sender.knows("key")
        assert (await sender.send(Call(TARGET, b"", 1))).success
    assert before.items() < (await sending.journal.load()).items()


async def test_a_one_shot_sender_rejects_at_once_when_the_wallet_is_empty(chain):
    wallet = await chain.new_wallet()
    async with Sender.one_shot(
        chain.rpc, wallet, chain.deployment.chain_id, DEFAULT_POLICY
    ) as sender:
        with pytest.raises(Rejected, match=f"{wallet.address} has too little"):
            await sender.send(Call(TARGET, b""))


async def test_a_confirmed_transaction_is_seldom_asked_about(sending, chain, proxy):
    async with sending.sender(confirmations=2, poll_interval=0.005, resend_after=600) as sender:
        await sender.send(sending.mint(), "key")
        await chain.mine()
        await sender.confirmed("key")
        asked = len(proxy.requests)
        for _ in range(40):
            await chain.head()
    # The review that confirmed it may still ask which block is final.
    assert len(proxy.requests) <= asked + 1
