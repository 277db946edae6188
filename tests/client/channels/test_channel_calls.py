"""Calls and streams through a real node, worker and chain."""

import asyncio
import hashlib
import json
import sys

import pytest

from piecework import (
    CallFailed,
    Client,
    InsufficientFunds,
    InvalidInput,
    InvalidReceipt,
    Refusal,
    Reply,
    SpendingLimit,
    verify_receipt,
)
from tests.client.channels.calling import CEILING, CHARGE, GAS_FEE, REQUEST, START, STEP, TOKEN, ask
from tests.support.waiting import after_a_cancellation, eventually


async def test_the_costs_of_concurrent_calls_add_up_to_what_the_wallet_pays(shop):
    client = shop.client()
    results = await asyncio.gather(*(ask(client) for _ in range(40)))
    assert {(r.text, r.job_id, r.provider_id) for r in results} == {("Hello.", None, 1)}
    assert await shop.tokens() == START - TOKEN - GAS_FEE

    [closed] = await client.close_channels()
    paid = START - await shop.tokens()
    assert sum(r.cost for r in results) == paid == GAS_FEE + 40 * CHARGE * 101 // 100
    assert (closed.state, closed.refunded) == ("closed", TOKEN + GAS_FEE - paid)
    assert client.spent == paid
    assert (await ask(client)).receipt.channel_id != closed.id


async def test_a_voucher_runs_one_step_ahead_and_failed_calls_do_not_raise_it(shop):
    client = shop.client()

    def fail(request):
        raise Refusal("invalid_input", "No.")

    answer, shop.model = shop.model, fail
    for _ in range(20):
        with pytest.raises(CallFailed) as failure:
            await ask(client)
    assert (failure.value.code, failure.value.reason) == ("invalid_input", "No.")
    assert client.spent == GAS_FEE + CEILING * 101 // 100 + STEP

    shop.model = answer
    assert (await ask(client)).cost == GAS_FEE + CHARGE


async def test_a_stream_arrives_piece_by_piece_and_leaving_it_stops_the_model(shop):
    more, stopped = asyncio.Event(), asyncio.Event()

    async def words(request):
        try:
            yield "One"
            yield " two"
            await more.wait()
            yield " three"
        finally:
            stopped.set()

    shop.model, client = words, shop.client()
    async with client.stream("Hi", "chat", parameters={"max_tokens": 50}) as stream:
        async for chunk in stream:
            if chunk.text == " two":
                break
    await stopped.wait()
    assert (stream.receipt.units_out, stream.cost) == (2, GAS_FEE + 15 + 2 * 2)

    def read_blocking():
        with Client(shop.node.deployment, key=shop.wallet) as blocking:
            stream = blocking.stream("Hi", "chat")
            return list(stream), stream.receipt

    more.set()
    chunks, receipt = await asyncio.to_thread(read_blocking)
    assert "".join(chunk.text for chunk in chunks) == "One two three"
    sent = b"".join(chunk.data + b"\n" for chunk in chunks)
    assert receipt.response_hash == hashlib.sha256(sent).digest()


async def test_a_stream_longer_than_its_window_arrives_whole(shop):
    async def pages(request):
        for _ in range(40):
            yield "x" * 10_000

    shop.model = pages
    assert sum([len(chunk.text) async for chunk in shop.client().stream("Hi", "chat")]) == 400_000


async def test_the_next_client_reuses_the_channel_and_a_concurrent_one_opens_its_own(shop):
    first = shop.client()
    opened = (await ask(first)).receipt.channel_id
    assert (await ask(shop.client())).receipt.channel_id != opened
    await first.close()

    result = await ask(shop.client())
    assert (result.receipt.channel_id, result.cost) == (opened, CHARGE)


KILLED = """
import asyncio, json, os, sys, piecework

async def main():
    client = piecework.AsyncClient(sys.argv[1], key=sys.stdin.read())
    for number in range(3):
        await client.channels.call("chat", json.loads(sys.argv[2]), request_id=bytes([number]) * 32)
    os.kill(os.getpid(), 9)

asyncio.run(main())
"""


async def test_a_call_that_is_repeated_after_a_kill_is_paid_for_once(shop):
    arguments = ("-c", KILLED, shop.node.deployment_file, json.dumps(REQUEST))
    process = await asyncio.create_subprocess_exec(sys.executable, *arguments, stdin=-1)
    await process.communicate(shop.wallet.secret.hex().encode())
    assert process.returncode == -9

    client = shop.client()
    again = await client.channels.call("chat", REQUEST, provider=1, request_id=b"\2" * 32)
    assert (again.replayed, again.cost, shop.runs) == (True, CHARGE, 3)
    await client.close_channels()
    assert START - await shop.tokens() == GAS_FEE + 3 * CHARGE


async def test_a_call_rides_out_a_restart_of_the_worker_which_may_move(shop):
    client = shop.client()
    await ask(client)
    await shop.shut()
    pending = asyncio.create_task(ask(client))
    await shop.open(listen="127.0.0.1:0")
    assert (await pending).cost == CHARGE

    await shop.node.stop()
    assert (await ask(client)).cost == CHARGE
    await shop.node.start()


async def test_a_channel_is_topped_up_before_its_money_runs_out(shop):
    client, costs = shop.client(channel_deposit="0.001"), []
    while len(costs) * CHARGE + CEILING < 800:
        costs.append((await ask(client)).cost)
    await eventually(lambda: len(client.channels.deposit_txs) == 2)
    costs += [(await ask(client)).cost for _ in range(20)]

    await client.close_channels()
    assert sum(costs) == START - await shop.tokens()
    assert sum(costs) == 2 * GAS_FEE + len(costs) * CHARGE * 101 // 100


async def test_the_limits_count_what_is_signed_and_bound_the_deposit(shop):
    with pytest.raises(SpendingLimit, match="max_job_cost"):
        await ask(shop.client(max_job_cost="0.000115"))
    with pytest.raises(SpendingLimit, match="max_total_cost"):
        await ask(shop.client(max_total_cost="0.030115"))
    assert await shop.tokens() == START

    # There is room for one ceiling at a time, so the second call waits for the first to end.
    client = shop.client(max_job_cost="0.000116", max_total_cost="0.030141")
    await asyncio.gather(ask(client), ask(client))
    with pytest.raises(SpendingLimit, match="max_total_cost"):
        await ask(client)
    assert START - await shop.tokens() == client.spent == 30_141


async def test_a_deposit_is_no_more_than_the_wallet_holds(shop):
    with pytest.raises(InsufficientFunds, match=r"gas fee of 0\.03"):
        await ask(shop.client(key=await shop.chain.new_wallet(GAS_FEE + 115)))
    client = shop.client(key=await shop.chain.new_wallet(GAS_FEE + 116))
    assert (await ask(client)).cost == GAS_FEE + CHARGE


async def test_calls_wait_while_too_much_is_in_flight(shop, monkeypatch):
    monkeypatch.setenv("PIECEWORK_CHANNEL_MAX_IN_FLIGHT", "0.00023")
    running, peak = 0, 0

    async def model(request):
        nonlocal running, peak
        running += 1
        peak = max(peak, running)
        await eventually(lambda: peak > 1)
        running -= 1
        return Reply.text("Hello.", 5)

    shop.model, client = model, shop.client()
    await asyncio.gather(*(ask(client) for _ in range(10)))
    assert peak == 2


async def test_auto_takes_a_channel_if_one_is_offered_on_acceptable_terms(shop, monkeypatch):
    assert (await shop.client().run("chat", REQUEST, payment="auto")).job is None
    with pytest.raises(InvalidInput, match="sla is an option of jobs"):
        await ask(shop.client(), sla=3_600)

    monkeypatch.setenv("PIECEWORK_CHANNEL_MAX_WITHDRAW_DELAY", "86399")
    assert (await shop.client().run("chat", REQUEST, payment="auto")).job is not None


async def test_anyone_can_check_a_receipt(shop):
    call, deployment = await shop.client().channels.call("chat", REQUEST), shop.node.deployment
    receipt = json.loads(json.dumps(call.receipt.to_json()))
    assert await verify_receipt(receipt, deployment, response=call.response) == call.receipt

    with pytest.raises(InvalidReceipt, match="another response"):
        await verify_receipt(receipt, deployment, response=b"{}")
    with pytest.raises(InvalidReceipt, match="not signed by the present operator"):
        await verify_receipt(receipt | {"charge": 1}, deployment)
    with pytest.raises(InvalidReceipt, match="its signature is wrong"):
        await verify_receipt(receipt | {"signature": "0x"}, deployment)


async def test_a_cancelled_reader_closes_a_stream_whose_receipt_is_late(shop, monkeypatch):
    async def endless(request):
        yield "One"
        await asyncio.Event().wait()

    monkeypatch.setattr("piecework.client.channels.calls.CANCEL_SECS", 0)
    shop.model = endless
    async with shop.client().stream("Hi", "chat") as stream:
        await after_a_cancellation(stream.aclose())
