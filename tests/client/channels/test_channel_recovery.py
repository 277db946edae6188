"""A client whose record is old, or whose deposit or exit was cut short."""

import asyncio
import shutil

import pytest

from piecework import AsyncClient, OutcomeUnknown
from piecework.client.channels.safe_funding import plan_safe_funding
from piecework.client.settings import ClientOptions, resolve_config
from piecework.keys.accounts import default_dev_dir
from piecework.worker import Reply
from tests.client.channels.calling import CHARGE, GAS_FEE, START, ask
from tests.nodeapi.proxy import instead
from tests.support.http import HANG_UP
from tests.support.waiting import eventually


def ask_for(client, max_tokens):
    return client.chat("Hi", "chat", parameters={"max_tokens": max_tokens}, payment="channel")


async def test_a_restored_backup_does_not_drop_an_honest_provider(shop, tmp_path):
    folder, backup = default_dev_dir().parent / "channels", tmp_path / "backup"
    async with shop.client() as client:
        # This call's voucher is high enough for all the later ones.
        opened = (await ask_for(client, 10_000)).receipt.channel_id
    shutil.copytree(folder, backup)
    async with shop.client() as client:
        await ask(client)
    shutil.rmtree(folder)
    shutil.copytree(backup, folder)

    result = await ask(shop.client())
    assert (result.receipt.channel_id, result.cost) == (opened, CHARGE)


@pytest.mark.parametrize("closes_before_restore", [False, True])
async def test_an_old_record_of_a_channel_that_closes_does_not_drop_an_honest_provider(
    shop, tmp_path, closes_before_restore
):
    folder, backup = default_dev_dir().parent / "channels", tmp_path / "backup"
    async with shop.client() as client:
        await ask_for(client, 10_000)
    shutil.copytree(folder, backup)
    async with shop.client() as client:
        await ask(client)
        if closes_before_restore:
            await client.close_channels()
    shutil.rmtree(folder)
    shutil.copytree(backup, folder)

    async with shop.client() as client:
        if not closes_before_restore:
            await client.close_channels()
        assert (await ask(client)).cost == GAS_FEE + CHARGE
    assert await shop.client().blocked() == []


async def test_two_machines_may_take_turns_on_a_safes_channel(shop, tmp_path, monkeypatch):
    safe = await shop.chain.new_wallet(START, coin=True)
    first, second = (shop.client(channel_payer=safe.address) for _ in range(2))
    options = ClientOptions(key=shop.wallet, channel_payer=safe.address)
    config = resolve_config(shop.node.deployment, options)
    for call in (await plan_safe_funding(config, 1, "1")).calls:
        await shop.chain.send(safe, call)
    await shop.node.sync()

    await ask_for(first, 10_000)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "other-machine"))
    for client in (second, first, second, first):
        assert (await ask(client)).cost in (CHARGE, CHARGE + 1)


async def test_a_top_up_of_unknown_outcome_is_repeated_as_it_was_and_counted_once(
    channel_worker, wire, new_client
):
    await channel_worker.restart(listen="127.0.0.1:0")
    client = new_client(patience=0, channel_deposit="0.001", max_total_cost="0.2")
    await ask(client)
    wire.on("/evm/ops/many", instead(HANG_UP))
    with pytest.raises(OutcomeUnknown):
        await ask_for(client, 2_000)
    wire.heal()

    assert (await ask_for(client, 1_000)).cost // GAS_FEE == 1
    assert client.spent // GAS_FEE == 2
    assert len({(op["amount"], op["salt"]) for op in wire.ops()[1:]}) == 1


async def test_the_call_that_opens_a_channel_carries_the_gas_fee(shop):
    release = asyncio.Event()

    async def model(request):
        if shop.runs == 1:
            await release.wait()
        return Reply.text("Hello.", 5)

    shop.model, client = model, shop.client()
    opening = asyncio.create_task(ask(client))
    await eventually(lambda: shop.runs)
    assert (await ask(client)).cost == CHARGE
    release.set()
    assert (await opening).cost == GAS_FEE + CHARGE


async def test_a_channel_that_was_never_funded_is_given_up_when_the_fee_changes(
    node, channel_worker, wire, new_client
):
    await channel_worker.restart(listen="127.0.0.1:0")
    async with new_client(patience=0) as client:
        wire.on("/evm/ops/many", instead(HANG_UP))
        with pytest.raises(OutcomeUnknown):
            await ask(client)
    await node.curate("job_registry", "setFees", 200, GAS_FEE)

    async with AsyncClient(node.deployment) as later:
        assert (await ask(later)).cost == GAS_FEE + CHARGE


async def test_closing_waits_for_a_top_up_that_is_under_way(channel_worker, wire, new_client):
    await channel_worker.restart(listen="127.0.0.1:0")
    client = new_client(channel_deposit="0.001")
    for _ in range(12):
        await ask(client)
    is_held, release = asyncio.Event(), asyncio.Event()

    async def hold(request):
        is_held.set()
        await release.wait()
        return await request.forward()

    wire.on("/evm/ops/many", hold, times=1)
    await ask_for(client, 300)
    await is_held.wait()
    closing = asyncio.create_task(client.close_channels())
    await asyncio.wait([closing], timeout=1)
    release.set()
    await closing
    await eventually(lambda: len(client.channels.deposit_txs) == 2)
    assert [each.remaining for each in await client.list_channels()] == [0]
