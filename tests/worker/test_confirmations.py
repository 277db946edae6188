"""Nothing is dropped, and nothing is ordered again, on a block that a reorg may remove."""

import asyncio
from contextlib import closing

import pytest

from piecework import AsyncClient, JobCancelled, JobUnreachable
from piecework.client import verification
from piecework.nodeapi import NodeClient
from piecework.protocol.ids import cid_of
from piecework.protocol.jobs import Cause, State
from piecework.worker import loop
from piecework.worker.jobs import sweeper
from piecework.worker.state import SavedJob, StateFolder
from tests.support import eventually
from tests.support.node import HOUR
from tests.support.proxy import answer, rpc_error
from tests.worker.market import Held, function_model


@pytest.fixture
def three_deep(node, monkeypatch):
    """For whatever starts after the node."""
    monkeypatch.setenv("PIECEWORK_CONFIRMATIONS", "3")
    monkeypatch.setattr(loop, "SWEEP_SECS", 0.05)
    monkeypatch.setattr(verification, "CONFIRMATION_POLL_SECS", 0.02)


@pytest.fixture
async def careful(market, proxy, three_deep, monkeypatch):
    """A client whose requests to the chain can be counted."""
    deployment = market.node.deployment.model_copy(update={"rpc_url": proxy.url})
    async with AsyncClient(deployment) as client:
        monkeypatch.delenv("PIECEWORK_CONFIRMATIONS")  # The test's own sends are not to wait.
        yield client


async def keeps_waiting(task, proxy):
    calls = proxy.count("eth_call")
    await eventually(lambda: proxy.count("eth_call") > calls + 6 or task.done())
    return not task.done()


async def cancel_directly(market, job_id):
    """Around the node, whose relayer would send it again after a reorg."""
    wallet, at = market.customer.wallet, await market.chain.now()
    signature = wallet.sign(market.customer.domains.cancel(job_id, at))
    await market.node.curate("job_registry", "cancel", job_id, at, signature)


async def save_result(market, job_id, result):
    ours = (market.deployment.chain_id, market.deployment.contracts.job_registry)
    with closing(StateFolder(market.folder, *ours)) as state:
        await state.jobs.save(job_id, SavedJob(result=result))


async def test_a_settle_that_a_reorg_loses_is_made_again_from_the_saved_result(market, three_deep):
    chain, node, held = market.chain, market.node, Held()
    async with market.serving(function_model(held.handle)):
        job_id = await market.post()
        await eventually(lambda: held.calls)
        fork = await chain.snapshot()
        held.release.set()
        await market.settled(job_id)
    assert market.saved_job_ids() == {job_id}

    # A node that has lost its journal too, so that only the worker can settle again.
    await node.stop()
    for file in node.folder.glob("node.db*"):
        file.unlink()
    await chain.revert(fork)
    await node.start(adopt_blobs=True)
    assert await market.state_of(job_id) == State.CLAIMED
    async with market.serving(function_model(held.handle)):
        await market.settled(job_id)
        await chain.mine(2)
        await eventually(lambda: not market.saved_job_ids())
    assert held.calls == [job_id]


async def test_a_job_that_a_reorg_has_reopened_is_settled_with_the_saved_result(market):
    held = Held()
    held.release.set()
    job_id = await market.post()
    await save_result(market, job_id, b"sealed")
    async with market.serving(function_model(held.handle)):
        job = await market.settled(job_id)
    assert (job.result_cid, held.calls) == (cid_of(b"sealed"), [])


async def test_the_result_of_a_job_that_the_chain_has_lost_is_dropped_in_the_end(
    market, monkeypatch
):
    monkeypatch.setattr(loop, "SWEEP_SECS", 0.01)
    job_id = "0x" + "ab" * 32
    await save_result(market, job_id, b"sealed")
    async with market.serving():
        assert market.saved_job_ids() == {job_id}
        monkeypatch.setattr(sweeper, "LOST_AFTER_SECS", 0)
        await eventually(lambda: not market.saved_job_ids())


async def test_a_cancel_returns_only_with_a_job_that_has_ended(market, careful, proxy, monkeypatch):
    chain, node, job_id = market.chain, market.node, await market.post()
    relayed, relay = [], NodeClient.relay_dated
    monkeypatch.setattr(NodeClient, "relay_dated", lambda *args: relayed.append(1) or relay(*args))
    fork = await chain.snapshot()
    cancelling = asyncio.create_task(careful.cancel(job_id))
    await market.ended(job_id)
    assert await keeps_waiting(cancelling, proxy)

    # With no ETH, the node cannot send it again before the client has seen it undone.
    await chain.revert(fork)
    await chain.set_coin(chain.wallet("relayer").address, 0)
    await chain.mine(3)
    await node.sync()
    await eventually(lambda: cancelling.done() or len(relayed) > 1, timeout=60)
    await chain.set_coin(chain.wallet("relayer").address, 10**20)

    async def is_done():
        await chain.mine()
        return cancelling.done()

    await eventually(is_done, timeout=60)
    assert cancelling.result().ended_because is Cause.CANCELLED


async def test_reading_a_job_gives_up_on_a_chain_that_stops_before_its_ending_is_confirmed(
    market, three_deep, monkeypatch
):
    monkeypatch.setattr(verification, "SLOWEST_BLOCK_SECS", 0.01)
    async with AsyncClient(market.node.deployment, patience=0.1) as client:
        monkeypatch.delenv("PIECEWORK_CONFIRMATIONS")
        await cancel_directly(market, job_id := await market.post())
        with pytest.raises(JobUnreachable, match="has not had 3 confirmations"):
            await asyncio.wait_for(client.job(job_id), 15)


async def test_a_cancel_that_a_reorg_undoes_is_never_reported(market, careful, proxy):
    chain, job_id = market.chain, await market.post()
    fork = await chain.snapshot()
    await cancel_directly(market, job_id)
    waiting = asyncio.create_task(careful.wait(job_id))
    await chain.mine()
    assert await keeps_waiting(waiting, proxy)

    await chain.revert(fork)
    await chain.mine(3)
    await market.node.sync()
    async with market.serving():
        assert (await waiting).ended_because is Cause.SETTLED


@pytest.mark.parametrize("cause", [Cause.CANCELLED, Cause.EXPIRED])
async def test_an_ending_without_a_result_is_reported_once_it_is_confirmed(
    market, careful, proxy, cause
):
    job_id = await market.post()
    if cause is Cause.CANCELLED:
        await cancel_directly(market, job_id)
    else:
        await market.chain.advance(2 * HOUR)
    await market.chain.mine()
    reading = asyncio.create_task(careful.job(job_id))
    assert await keeps_waiting(reading, proxy)
    proxy.on("eth_blockNumber", answer(rpc_error("header not found", -32602)), times=1)
    await market.chain.mine()
    assert (await reading).ended_because is cause
    with pytest.raises(JobCancelled):
        await careful.result(job_id)
