"""Deposits that wait for a public chain's confirmations, or that a reorg undoes."""

import asyncio

import pytest

from piecework.chain.abi.calls import Call
from piecework.client.errors import CallFailed
from piecework.client.funds import SIGNATURE_LIFETIME
from piecework.protocol.ids import from_hex
from piecework.worker import Reply
from tests.client.channels.calling import CHARGE, GAS_FEE, START, TOKEN, ask
from tests.support.waiting import eventually

CONFIRMATIONS = 12


@pytest.fixture
async def public_shop(shop, monkeypatch):
    """The worker waits for confirmations, and each call uses all of its output units."""
    await shop.shut()
    with monkeypatch.context() as patch:
        patch.setenv("PIECEWORK_CONFIRMATIONS", str(CONFIRMATIONS))
        await shop.open()
    await shop.chain.mine(CONFIRMATIONS)
    shop.model = lambda request: Reply.text("a" * request.units_out, request.units_out)
    return shop


def spend(client, amount):
    """Make a call that costs a little more than `amount`."""
    return client.chat("Hi", "chat", parameters={"max_tokens": amount // 2}, payment="channel")


async def undo_for_good(shop, snapshot, keeping=None):
    """Undo a deposit, and let its signature expire before the node can send it again."""
    await shop.node.stop()
    kept = keeping and await shop.chain.rpc.call("eth_getTransactionByHash", keeping)
    await shop.chain.revert(snapshot)
    if kept:
        await shop.chain.curate(Call(kept["to"], from_hex(kept["input"])))
    await shop.chain.advance(SIGNATURE_LIFETIME + 1)
    await shop.chain.mine(3)
    await shop.node.start()
    await shop.shut()
    await shop.open()


async def test_no_call_waits_for_the_confirmations_of_a_deposit_or_a_top_up(public_shop):
    shop, client = public_shop, public_shop.client(max_job_cost="1")
    # No block is mined meanwhile.
    results = await asyncio.gather(*(ask(client) for _ in range(3)))
    results += await asyncio.gather(spend(client, 50_000), spend(client, 40_000))

    await shop.chain.mine(CONFIRMATIONS)
    results += [await spend(client, 350_000) for _ in range(2)]
    await eventually(lambda: len(client.channels.deposit_txs) == 2)
    results.append(await spend(client, 250_000))

    await client.close_channels()
    assert sum(result.cost for result in results) == START - await shop.tokens()


async def test_calls_that_exceed_the_unconfirmed_risk_together_take_turns(public_shop):
    public_shop.model = lambda request: Reply.text("Hello.", 5)
    client = public_shop.client(patience=5)
    results = await asyncio.gather(*(spend(client, 60_000) for _ in range(20)))
    assert {result.text for result in results} == {"Hello."}


@pytest.mark.parametrize("undone", ["first", "top-up"])
async def test_a_deposit_that_a_reorg_undoes_is_sent_again_and_paid_for_once(shop, undone):
    client, results = shop.client(patience=5, channel_deposit="0.001"), []
    if undone == "top-up":
        results.append(await ask(client))
    before = await shop.chain.snapshot()
    results.append(await spend(client, 1_500))
    await undo_for_good(shop, before)

    results.append(await spend(client, 1_400))
    assert len({result.receipt.channel_id for result in results}) == 1
    await client.close_channels()
    assert sum(result.cost for result in results) == START - await shop.tokens()


@pytest.mark.parametrize(
    ("keeps_the_top_up", "spent"), [(False, 1_500), (True, 1_500), (True, 5_000)]
)
async def test_a_reorg_that_undoes_two_deposits_costs_no_channel_and_no_gas_fee(
    shop, keeps_the_top_up, spent
):
    client, before = shop.client(patience=5, channel_deposit="0.001"), await shop.chain.snapshot()
    results = [await ask(client), await spend(client, spent)]
    _, top_up = client.channels.deposit_txs
    await undo_for_good(shop, before, keeping=keeps_the_top_up and top_up)

    results.append(await spend(client, spent - 100))
    assert len({result.receipt.channel_id for result in results}) == 1
    await client.close_channels()
    assert sum(result.cost for result in results) == START - await shop.tokens()


async def test_a_later_client_takes_back_what_a_reorg_has_left_of_a_channel(shop):
    async with shop.client(channel_deposit="0.001") as client:
        short = (await ask(client)).receipt.channel_id
        before = await shop.chain.snapshot()
        await spend(client, TOKEN // 100)
    await undo_for_good(shop, before)

    async with shop.client() as later:
        assert (await ask(later)).cost == GAS_FEE + CHARGE
    states = {each.id: each.state for each in await shop.client().list_channels()}
    assert states[short] == "closing"


async def test_a_provider_is_not_blamed_when_a_reorg_undoes_an_earlier_clients_deposit(shop):
    def fail(request):
        raise RuntimeError("The model is down.")

    before = await shop.chain.snapshot()
    async with shop.client(channel_deposit="0.001") as earlier:
        lost = (await ask(earlier)).receipt.channel_id

    # A top-up that no answer follows, as if the provider had wasted it.
    client, working, shop.model = shop.client(patience=120), shop.model, fail
    with pytest.raises(CallFailed):
        await spend(client, TOKEN // 100)
    assert len(client.channels.deposit_txs) == 1
    shop.model = working
    await undo_for_good(shop, before)

    assert (await ask(client)).receipt.channel_id != lost
