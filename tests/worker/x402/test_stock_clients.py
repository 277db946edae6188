"""x402's own clients, unmodified, buy from a worker's listener."""

import asyncio
import json

import pytest

from piecework.protocol.channels.charges import with_fee
from piecework.worker import ServedModel
from piecework.worker.backends.function import FunctionBackend
from tests.support import eventually
from tests.worker.channels.hand_client import DAY, FEE_BPS, GAS_FEE
from tests.worker.x402.buyers import BuyerFailed, stock_buyer
from tests.worker.x402.purchases import (
    ANSWER,
    CHAT,
    DEPOSIT,
    PRICE,
    STREAM,
    UNITS_IN,
    StockChannel,
    events_of,
    receipt_of,
    total_after,
    total_of,
    url_of,
)

both_languages = pytest.mark.parametrize("language", ["python", "typescript"])


@pytest.fixture
def language():
    return "python"


@pytest.fixture
async def channel(chain):
    return StockChannel(chain, await chain.new_wallet(tokens=10**6))


@pytest.fixture
async def buyer(language, channel, chain, seller):
    async with stock_buyer(language, channel.payer, chain.deployment) as stock:
        yield stock


async def spent(channel):
    return 10**6 - await channel.chain.contracts.usdc.read("balanceOf", channel.payer.address)


@both_languages
async def test_a_client_pays_for_calls_and_streams_and_gets_the_rest_back(seller, buyer, channel):
    url = url_of(seller)
    first = await buyer.post(url, CHAT)
    assert total_of(first) == total_after(1)
    assert first.json()["choices"][0]["message"]["content"] == ANSWER
    assert receipt_of(first)["extra"]["chargedAmount"] == str(PRICE + GAS_FEE)
    assert receipt_of(first)["amount"] == str(DEPOSIT)
    assert total_of(await buyer.post(url, CHAT)) == total_after(2)
    assert await seller.metric("calls_total", outcome="payment_rejected") == 0

    stream = await buyer.post(url, STREAM)
    *chunks, done = events_of(stream)
    text = "".join(json.loads(each)["choices"][0]["delta"].get("content", "") for each in chunks)
    assert (text, done) == (ANSWER, "[DONE]")
    assert receipt_of(stream)["extra"]["chargedAmount"] == "0"
    assert total_of(await buyer.post(url, CHAT)) == total_after(4)

    assert (await buyer.refund(url, "1000"))["amount"] == "1000"
    with pytest.raises(BuyerFailed, match="refund_amount_invalid"):
        await buyer.refund(url, "1000")
    await buyer.post(url, STREAM)
    assert (await buyer.refund(url))["amount"] == str(DEPOSIT - 1000 - total_after(5))
    assert await spent(channel) == (await channel.state()).total_claimed == total_after(5)

    # The same channel is funded again, and goes on from what was claimed.
    assert total_of(await buyer.post(url, CHAT)) == total_after(6, deposits=2)


@both_languages
async def test_a_client_recovers_from_lost_responses_and_lost_state(seller, buyer, channel):
    url = url_of(seller)
    for _ in ("with the deposit", "with a voucher"):
        with pytest.raises(BuyerFailed, match="response was lost"):
            await buyer.post(url, CHAT, lose=True)
    assert total_of(await buyer.post(url, CHAT)) == total_after(3)

    await buyer.forget()
    assert total_of(await buyer.post(url, CHAT)) == total_after(4)
    assert await spent(channel) == DEPOSIT

    await seller.restart(listen="127.0.0.1:0")
    await buyer.forget()
    await buyer.refund(url_of(seller))
    assert await spent(channel) == total_after(4)


async def test_a_worker_that_lost_its_records_starts_from_what_it_claimed(seller, buyer, channel):
    await buyer.post(url_of(seller), CHAT)
    await buyer.refund(url_of(seller), "1")
    await buyer.post(url_of(seller), CHAT)
    await seller.kill()
    seller.folder = seller.folder.with_name("empty")
    await seller.start(listen="127.0.0.1:0")

    response = await buyer.post(url_of(seller), CHAT)
    charged = int(receipt_of(response)["extra"]["chargedAmount"])
    assert charged in (PRICE, PRICE + 1)
    assert total_of(response) == total_after(1) + charged


async def test_concurrent_first_calls_make_one_deposit_and_run_together(seller, buyer, channel):
    seller.model.pause_at = 0
    calls = asyncio.gather(*(buyer.post(url_of(seller), CHAT) for _ in range(4)))
    await eventually(lambda: seller.model.running == 4)
    seller.model.resume.set()
    assert max(map(total_of, await calls)) == total_after(4)
    assert await spent(channel) == DEPOSIT


async def test_a_stream_starts_at_once_and_one_that_is_left_costs_its_chunks(seller, buyer):
    seller.model.pause_at = 2
    async with buyer.http() as http, http.stream("POST", url_of(seller), json=STREAM) as response:
        assert total_of(response) == GAS_FEE
        lines = response.aiter_lines()
        while "two" not in await anext(lines):
            pass
    await eventually(lambda: seller.model.running == 0)

    seller.model.pause_at = None
    both = with_fee(UNITS_IN + 2 * 2 + PRICE, FEE_BPS)
    assert total_of(await buyer.post(url_of(seller), CHAT)) == both + GAS_FEE


async def test_a_call_that_fails_costs_nothing_but_its_deposits_gas_fee(seller, buyer, channel):
    seller.model.fail_at = 0
    for body in (CHAT, STREAM):
        failed = await buyer.post(url_of(seller), body)
        assert (failed.status_code, failed.json()["error"]["code"]) == (502, "model_broke")
    seller.model.fail_at = 3
    broken = await buyer.post(url_of(seller), STREAM)
    assert json.loads(events_of(broken)[-1])["error"]["code"] == "model_broke"

    await buyer.refund(url_of(seller))
    assert await spent(channel) == GAS_FEE
    assert await seller.metric("calls_total", outcome="payment_rejected") == 0


async def test_a_client_tops_up_and_pays_a_gas_fee_for_it(seller, buyer):
    await buyer.post(url_of(seller), CHAT)
    await buyer.refund(url_of(seller), str(DEPOSIT - 2 * GAS_FEE))
    assert total_of(await buyer.post(url_of(seller), CHAT)) == total_after(2, deposits=2)


async def test_a_client_whose_channel_was_closed_as_idle_deposits_again(seller, buyer, channel):
    await buyer.post(url_of(seller), CHAT)
    await channel.chain.advance(DAY + 60)
    await eventually(channel.is_refunded)
    await eventually(lambda: seller.metric("channel_ops_total", kind="refund"))
    assert total_of(await buyer.post(url_of(seller), CHAT)) == total_after(2, deposits=2)


@both_languages
async def test_a_client_buys_embeddings(seller, buyer):
    def embed(request):
        return {"data": [{"embedding": [0.5, 1.0]} for _ in request.input["input"]]}

    await seller.restart(ServedModel("chat", FunctionBackend(embed), "1"), listen="127.0.0.1:0")
    body = {"model": "chat", "input": ["a", "b"]}
    response = await buyer.post(url_of(seller, "/v1/embeddings"), body)
    assert total_of(response) == GAS_FEE + len('{"input":["a","b"]}') // 4
    assert [row["embedding"] for row in response.json()["data"]] == [[0.5, 1.0]] * 2


@both_languages
async def test_a_client_goes_on_below_a_voucher_that_was_published(seller, buyer, channel):
    url = url_of(seller)
    await buyer.post(url, CHAT | {"max_tokens": 999})
    await buyer.refund(url, "1")
    assert (await buyer.post(url, CHAT)).status_code == 200
    await buyer.post(url, STREAM)
    await buyer.refund(url)
    assert await spent(channel) == total_after(3)
    await buyer.post(url, CHAT | {"max_tokens": 101})
    await buyer.refund(url)
    assert await spent(channel) == total_after(4, deposits=2)


async def test_an_unconfirmed_deposit_buys_only_the_stated_risk(
    seller, buyer, channel, monkeypatch
):
    monkeypatch.setenv("PIECEWORK_CONFIRMATIONS", "5")
    monkeypatch.setenv("PIECEWORK_UNCONFIRMED_RISK", "0.031")
    await seller.restart(listen="127.0.0.1:0")
    monkeypatch.delenv("PIECEWORK_CONFIRMATIONS")
    await channel.chain.mine(5)
    url, large = url_of(seller), CHAT | {"max_tokens": 999}

    for _ in ("with the deposit", "without another"):
        early = await buyer.post(url, large)
        assert (early.status_code, early.json()["error"]["code"]) == (503, "deposit_unconfirmed")
    assert total_of(await buyer.post(url, CHAT)) == total_after(1)

    async def is_served():
        return (await buyer.post(url, large)).status_code == 200

    await channel.chain.mine(5)
    await eventually(is_served)
    assert await spent(channel) == DEPOSIT
