"""How clients reach a worker, and how its calls share slots with jobs."""

import pytest

from piecework.chain.errors import DeploymentError
from piecework.protocol.errors import InvalidInput
from piecework.runtime.http.server import CannotListen
from piecework.worker.channels import runner
from piecework.worker.channels.listener import bind, url_to_publish
from tests.support.waiting import eventually
from tests.worker.channels.hand_client import CHARGE, Channel
from tests.worker.market import Held, function_model
from tests.worker.servers import Answer


async def offer(node):
    return (await node.get("/evm/providers/1")).get("channels")


async def test_a_worker_is_reached_through_its_node_also_after_a_restart(
    worker, connect, channel, node
):
    await worker.start()
    assert (await offer(node))["reachable"]
    assert (await (await connect(channel)).call(stream=True)).charge == CHARGE

    async def is_reachable():
        return (await offer(node))["reachable"]

    await node.restart()
    await eventually(is_reachable)
    assert await (await connect(channel)).charged() == CHARGE


async def test_a_listener_publishes_its_url_and_only_a_change_costs_gas(worker, node, chain):
    options = {"listen": "127.0.0.1:0", "public_url": "https://worker.example/"}
    await worker.start(**options)
    assert (await offer(node))["url"] == "https://worker.example"

    head = await chain.head()
    await worker.restart(**options)
    assert await chain.head() == head
    await worker.restart()
    assert (await offer(node)).get("url") is None


def test_an_address_that_clients_would_not_dial_is_not_published():
    with bind("127.0.0.1:0") as listener:
        port = listener.getsockname()[1]
        assert url_to_publish(listener, None, is_development=True) == f"http://127.0.0.1:{port}"
        assert url_to_publish(listener, None, is_development=False) is None
        with pytest.raises(InvalidInput, match="no login"):
            url_to_publish(listener, "https://me:secret@worker.example", is_development=False)
        with pytest.raises(CannotListen, match="another with --listen"):
            bind(f"127.0.0.1:{port}")
    with pytest.raises(InvalidInput, match="Add --listen"):
        url_to_publish(None, "https://worker.example", is_development=False)
    with pytest.raises(InvalidInput, match="HOST:PORT"):
        bind("8403")


@pytest.mark.parametrize("lacking", ["deployment", "node"])
async def test_without_channels_a_worker_serves_jobs_and_offers_none(market, lacking):
    async def as_an_older_node(received):
        if received.target.startswith("/evm/chain"):
            info = await market.node.get("/evm/chain")
            return Answer({name: value for name, value in info.items() if name != "channels"})
        return None

    if lacking == "node":
        market.proxy.fault = as_an_older_node
    else:
        contracts = market.deployment.contracts.model_copy(update={"channels": None})
        market.deployment = market.deployment.model_copy(update={"contracts": contracts})
    async with market.serving():
        await market.settled(await market.post())
    assert await offer(market.node) is None
    with pytest.raises(DeploymentError, match="which --listen needs"):
        await market.worker(listen="127.0.0.1:0").run()


async def test_jobs_and_calls_take_the_same_slots_in_turn(worker, connect, channel, market):
    held = Held()
    await worker.start(function_model(held.handle, slots=1), listen="127.0.0.1:0")
    client = await connect(channel)
    job_id = await market.post()
    await eventually(lambda: held.calls)
    waiting = client.start()
    await eventually(lambda: worker.metric("calls_in_flight"))
    assert held.calls == [job_id]

    held.release.set()
    assert (await client.outcome(waiting)).charge
    await market.settled(job_id)

    held.release.clear()
    running = client.start()
    await eventually(lambda: len(held.calls) == 3)
    job_id = await market.post()
    await eventually(lambda: worker.metric("jobs_in_hand"))
    assert await worker.metric("jobs_total", outcome="claimed") == 1
    held.release.set()
    assert (await client.outcome(running)).charge
    await market.settled(job_id)


async def test_a_call_waits_briefly_for_a_slot_in_a_bounded_queue(
    worker, connect, channel, monkeypatch
):
    monkeypatch.setattr(runner, "MAX_QUEUED", 1)
    monkeypatch.setattr(runner, "QUEUE_SECS", 0.1)
    await worker.start(worker.model.served(slots=1), listen="127.0.0.1:0")
    client, worker.model.pause_at = await connect(channel), 0
    running, queued, extra = client.start(), client.start(), client.start()

    for call_id, cause in [(extra, "are waiting for a slot"), (queued, "No slot came free")]:
        failure = await client.outcome(call_id)
        assert (failure.code, failure.retryable, cause in failure.message) == ("busy", True, True)
    worker.model.resume.set()
    assert (await client.outcome(running)).charge == await client.charged()


async def test_one_payers_backlog_does_not_keep_others_from_a_slot(
    worker, connect, channel, chain, monkeypatch
):
    monkeypatch.setattr(runner, "MAX_QUEUED", 3)
    await worker.start(worker.model.served(slots=1), listen="127.0.0.1:0")
    payer = await chain.new_wallet(tokens=10**7)
    heavy, light = await connect(channel), await connect(await Channel(chain, payer).deposit())
    worker.model.pause_at = 0
    *backlog, extra = [heavy.start() for _ in range(5)]
    assert (await heavy.outcome(extra)).code == "busy"

    only = light.start()
    assert (await light.attach()).in_flight > 0
    worker.model.resume.set()
    await light.outcome(only)
    await heavy.outcome(backlog[-1])
    assert [request.owner for request in worker.model.requests].index(payer.address) == 2
