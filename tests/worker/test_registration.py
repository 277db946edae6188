import asyncio

import pytest
from nacl.public import PrivateKey

from piecework.chain.errors import DeploymentError
from piecework.nodeapi import NodeUnreachable
from piecework.protocol.container import box_key_of
from piecework.worker import CannotServe
from piecework.worker import worker as worker_module
from tests.support import eventually
from tests.support.http import HANG_UP, Reply
from tests.support.node import CHAT, DAY, EMBEDDER, HOUR
from tests.worker.market import function_model


async def asks_of(market):
    asks = (await market.node.get("/evm/asks"))["asks"]
    return {(ask["model_id"], ask["sla"], ask["rate_in"], ask["rate_out"]) for ask in asks}


async def test_a_worker_publishes_its_key_and_prices_and_keeps_its_slots_at_any_reputation(market):
    await market.node.curate("provider_registry", "setReputation", 1, 100)
    async with market.serving(function_model(slots=64)):
        provider = await market.node.get("/evm/providers/1")
    assert provider["box_key"] == "0x" + bytes(box_key_of(market.operator).public_key).hex()
    assert provider["capacity"] == 64
    assert await asks_of(market) == {(CHAT, HOUR, "1", "2"), (CHAT, DAY, "1", "2")}


@pytest.mark.parametrize(("ceiling", "folder"), [(1000, "worker"), (3, "worker"), (1000, "lost")])
async def test_a_restart_costs_no_gas(market, tmp_path, ceiling, folder):
    await market.node.curate("provider_registry", "setCapacityCeiling", 1, ceiling)
    async with market.serving():
        head = await market.chain.head()
    async with market.serving(folder=tmp_path / folder):
        assert await market.chain.head() == head


async def test_a_new_configuration_replaces_the_old_one(market, monkeypatch):
    async with market.serving(function_model(), function_model(name="all-MiniLM-L6-v2")):
        assert (EMBEDDER, HOUR, "1", "2") in await asks_of(market)

    key = PrivateKey.generate()
    monkeypatch.setenv("PIECEWORK_BOX_KEY", bytes(key).hex())
    await market.node.curate("job_registry", "setSlaAllowed", DAY, False)
    async with market.serving(function_model(rate_in="3", slots=50)):
        assert (await market.client.run("chat", "Hi")).body == {"echo": {"input": "Hi"}}
    assert await asks_of(market) == {(CHAT, HOUR, "3", "2")}
    provider = await market.node.get("/evm/providers/1")
    assert (provider["box_key"], provider["capacity"]) == ("0x" + bytes(key.public_key).hex(), 500)


@pytest.mark.parametrize(
    ("change", "command"),
    [
        (("setOperator", 1, "0x" + "11" * 20), "provider register 0x"),
        (("setListed", 1, False), "provider set-listing 1 listed"),
        (("setCapacityCeiling", 1, 0), "provider set-ceiling 1 1000"),
        (("setModelEnabled", CHAT, False), "model enable 1"),
        (("setAllowedModels", 1, [EMBEDDER], False), "provider set-models 1 2,1"),
    ],
)
async def test_a_worker_that_may_not_serve_names_the_fix(market, change, command):
    await market.node.curate("provider_registry", *change)
    head = await market.chain.head()
    with pytest.raises(CannotServe, match=f"`piecework admin {command}"):
        await market.worker().run()
    assert await market.chain.head() == head


async def test_ready_raises_what_stopped_the_worker(market):
    worker = market.worker(function_model(name="no such"))
    for outcome in await asyncio.gather(worker.run(), worker.ready(), return_exceptions=True):
        assert isinstance(outcome, CannotServe)
        assert "it has 'chat'" in str(outcome)
        assert "`piecework admin model register 'no such'`" in str(outcome)


async def test_nothing_is_signed_for_a_node_that_misstates_the_decimals(market):
    async def misstate(received):
        answer = await market.proxy.forward(received)
        if received.target == "/evm/chain":
            answer.body["decimals"] = 2
        return answer

    market.proxy.fault = misstate
    with pytest.raises(DeploymentError, match="another token"):
        await market.worker().run()
    assert {received.method for received in market.proxy.received} == {"GET"}


def problem(status, kind, message):
    return Reply(status, {"error": {"type": kind, "message": message}})


@pytest.mark.parametrize(
    ("path", "wrong", "why"),
    [
        ("/evm/chain", {"allowed_slas": []}, "an SLA of 3600 s is allowed"),
        ("/v1/models", {"data": []}, "it lists 0 of the 2 models"),
        ("/auth/session", problem(403, "forbidden", "Not a provider."), "Not a provider."),
        ("/evm/chain", problem(503, "not_ready", "Catching up."), "Catching up."),
    ],
)
async def test_a_worker_outwaits_a_node_that_the_chain_contradicts(
    market, monkeypatch, caplog, path, wrong, why
):
    async def misstate(received):
        if received.path == path and isinstance(wrong, Reply):
            return wrong
        answer = await market.proxy.forward(received)
        if received.path == path:
            answer.body |= wrong
        return answer

    monkeypatch.setattr(worker_module, "STARTUP_TIMEOUT", 0)
    market.proxy.fault = misstate
    worker = market.worker()
    running = asyncio.create_task(worker.run())
    await eventually(lambda: why in caplog.text or running.done())
    market.proxy.fault = market.proxy.forward
    await worker.ready()
    worker.stop()
    await running


async def test_a_worker_exits_when_the_chain_too_allows_no_standard_sla(market):
    for sla in (HOUR, DAY):
        await market.node.curate("job_registry", "setSlaAllowed", sla, False)
    with pytest.raises(CannotServe, match="Neither standard SLA is allowed"):
        await market.worker().run()


async def test_a_silent_node_is_waited_for_and_then_reported(market, monkeypatch):
    async def hang_up(received):
        return HANG_UP

    market.proxy.fault = hang_up
    worker = market.worker()
    running = asyncio.create_task(worker.run())
    await eventually(lambda: len(market.proxy.received) > 4)
    worker.stop()
    await running

    monkeypatch.setattr(worker_module, "STARTUP_TIMEOUT", 0)
    with pytest.raises(NodeUnreachable, match="did not answer"):
        await market.worker().run()
