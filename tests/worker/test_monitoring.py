"""What a worker shows on its metrics port."""

import socket

import pytest

from piecework.protocol.errors import PieceworkError
from piecework.runtime.monitoring import monitored
from piecework.worker import Refusal
from tests.runtime.scraping import watching
from tests.support.waiting import eventually
from tests.worker.market import Held, function_model


async def test_the_metrics_count_each_outcome_and_what_the_token_really_paid(market):
    held, usdc = Held(), market.chain.contracts.usdc

    async def handle(request):
        if held.release.is_set():
            raise Refusal("too_hard")
        return await held.handle(request)

    before = await usdc.read("balanceOf", market.operator.address)
    async with market.serving(function_model(handle)) as worker, watching(worker) as port:
        job_id = await market.post()
        await eventually(lambda: held.calls)
        assert (await port.scrape())["worker_jobs_in_hand"] == 1
        held.release.set()
        await market.settled(job_id)
        await market.ended(await market.post())
        await port.shows("worker_hand_backs_total too_hard", 1)
        seen = await port.shows("worker_jobs_in_hand", 0)

    after = await usdc.read("balanceOf", market.operator.address)
    assert seen["worker_charged_tokens_total"] == after - before > 0
    assert seen["token_balance wallet"] == after
    assert seen["worker_jobs_total claimed"] == 2
    assert seen["worker_jobs_total settled"] == seen["worker_job_seconds_count"] == 1
    assert seen["worker_reputation"] == await market.reputation()
    assert seen["ready"] == 1


async def test_a_worker_is_ready_only_while_it_could_take_a_job(market, proxy):
    market.deployment = market.deployment.model_copy(update={"rpc_url": proxy.url})
    assert await market.worker().readiness() == "starting"
    async with market.serving() as worker, watching(worker) as port:
        await port.turns("ready")
        proxy.down = True
        await port.turns("chain_unreachable")
        seen = await port.scrape()
        assert (seen["ready"], seen["worker_jobs_in_hand"]) == (0, 0)
        assert "worker_capacity" not in seen
        proxy.heal()
        await market.node.stop()
        await port.turns("node_unreachable")
        await market.node.start()
        await port.turns("ready")
        await market.node.curate("provider_registry", "setListed", 1, False)
        await port.turns("not_listed")
        worker.stop()
        await port.turns("stopping")


async def test_a_metrics_port_that_is_in_use_is_named():
    refused = pytest.raises(PieceworkError, match=r"in use\. Choose another --metrics-port")
    with socket.create_server(("127.0.0.1", 0)) as taken, refused:
        async with monitored(None, taken.getsockname()[1]):
            pass
