"""Calls while the worker or the node fails."""

import asyncio
import time

import pytest

from piecework import AsyncClient, CallInterrupted, CallTimeout
from tests.client.channels.calling import CHARGE, GAS_FEE, TOKEN, ask
from tests.nodeapi.proxy import afterwards
from tests.support.http import HANG_UP
from tests.support.waiting import eventually


@pytest.fixture
async def client(node, channel_worker):
    async with AsyncClient(node.deployment) as client:
        yield client


async def test_a_call_is_repeated_after_the_workers_kill_and_a_stream_is_not(
    channel_worker, client
):
    model = channel_worker.model
    model.pause_at = 2
    stream = client.stream("Hi", "chat")
    await stream.read()
    call = asyncio.create_task(ask(client))
    await eventually(lambda: model.running == 2)

    await channel_worker.kill()
    model.resume.set()
    await channel_worker.start()
    assert (await call).text == "One two three four five"
    with pytest.raises(CallInterrupted):
        async for _ in stream:
            pass
    assert len(model.requests) == 3


async def test_a_timeout_stops_the_model_and_costs_nothing(channel_worker, client):
    await ask(client)
    channel_worker.model.pause_at = 1
    with pytest.raises(CallTimeout):
        await ask(client, timeout=0.05)
    await eventually(lambda: not channel_worker.model.running)
    assert [each.spent for each in await client.close_channels()] == [CHARGE]


async def test_a_deposit_whose_response_is_lost_is_made_once(channel_worker, wire, new_client):
    await channel_worker.restart(listen="127.0.0.1:0")
    wire.on("/evm/ops/many", afterwards(HANG_UP), times=1)
    client = new_client()
    assert (await ask(client)).cost == GAS_FEE + CHARGE
    assert len(wire.ops()) == 2
    assert [each.remaining for each in await client.list_channels()] == [TOKEN - CHARGE]

    seen = len(wire.requests)
    await ask(client)
    assert len(wire.requests) == seen


async def test_a_client_with_only_a_trusted_node_uses_channels_too(node, channel_worker):
    async with AsyncClient(node_url=node.url, key=node.chain.wallet("client")) as client:
        assert (await ask(client)).cost == GAS_FEE + CHARGE
        assert [each.refunded for each in await client.close_channels()] == [TOKEN - CHARGE]


async def test_a_later_client_closes_a_channel_that_was_left_idle(
    node, channel_worker, client, monkeypatch
):
    with monkeypatch.context() as patch:
        real_time = time.time
        idle = (await ask(client)).receipt.channel_id
        patch.setattr(time, "time", lambda: real_time() - 26 * 3_600)
        await client.channels.close()

    async with AsyncClient(node.deployment) as later:
        assert (await ask(later)).receipt.channel_id != idle

        async def is_going():
            return {each.id: each.state for each in await later.list_channels()}[idle] != "open"

        await eventually(is_going)
