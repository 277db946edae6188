"""A gateway, a batch run and a client, behind a node whose index is not to be believed yet."""

import asyncio

import pytest

from piecework import AsyncClient, UnknownModel
from piecework.gateway.server import open_gateway
from piecework.nodeapi import NodeBehind, NodeError
from piecework.protocol.errors import InvalidInput
from tests.cli.invoke import Cli
from tests.client.batch.conftest import desk  # noqa: F401 (a fixture)
from tests.client.batch.files import lines
from tests.support import eventually
from tests.support.http import Reply
from tests.support.node import HOUR
from tests.worker.conftest import market  # noqa: F401 (a fixture)

# ruff: noqa: F811

CATCHING_UP = Reply(
    503, {"error": {"type": "not_ready", "message": "Catching up."}}, {"x-vorq-retryable": "true"}
)
NO_MODELS, NO_SLAS = ("/v1/models", {"data": []}), ("/evm/chain", {"allowed_slas": []})


def misstate(proxy, path, fields):
    async def fault(received):
        answer = await proxy.forward(received)
        if received.path == path:
            answer.body |= fields
        return answer

    proxy.fault = fault


async def test_a_gateway_waits_for_a_node_that_a_client_gives_up_on(market, tmp_path, caplog):
    async def catching_up(received):
        return CATCHING_UP

    async def start():
        async with open_gateway(market.deployment, tmp_path / "gateway", {}) as gateway:
            return gateway.address

    market.proxy.fault = catching_up
    starting = asyncio.create_task(start())
    async with AsyncClient(market.deployment) as client:
        with pytest.raises(NodeError, match="Catching up"):
            await client.connect()
    await eventually(lambda: "Waiting for the node. Catching up." in caplog.text)
    market.proxy.fault = market.proxy.forward
    assert await starting == client.address


@pytest.mark.parametrize(("wrong", "why"), [(NO_MODELS, "0 of the 2 models"), (NO_SLAS, "3600 s")])
async def test_a_client_blames_the_node_for_what_the_chain_contradicts(market, wrong, why):
    misstate(market.proxy, *wrong)
    async with AsyncClient(market.deployment) as client:
        with pytest.raises(NodeBehind, match=why):
            await client.prepare("chat", "Hi")


async def test_a_client_reports_what_the_chain_confirms(market):
    with pytest.raises(UnknownModel, match="is unknown"):
        await market.client.prepare("no such", "Hi")
    with pytest.raises(InvalidInput, match="is not allowed"):
        await market.client.prepare("chat", "Hi", sla=HOUR + 1)


async def test_a_batch_run_skips_no_line_for_a_model_that_only_the_node_lacks(
    market, desk, provider, monkeypatch, capsys
):
    def times_asked():
        return sum(received.path == "/v1/models" for received in market.proxy.received)

    cli = Cli(market.deployment, desk.folder, monkeypatch, capsys)
    desk.write(*lines(1))
    misstate(market.proxy, *NO_MODELS)
    running = asyncio.create_task(
        cli("batch", "run", desk.file, "--output", desk.output, "--payment", "job")
    )
    await eventually(lambda: times_asked() > 4 or running.done())
    market.proxy.fault = market.proxy.forward

    await desk.until(open=1)
    (job,) = await desk.jobs()
    await provider.answer(job.job_id, {"choices": [{"message": {"content": "done"}}]})
    outcome = await running
    assert (outcome.status, desk.answers()) == (0, ["done"])
    assert "Waiting for the node. The node's index is behind the chain" in outcome.err
