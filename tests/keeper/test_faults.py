"""Races, reorgs, outages and restarts."""

import asyncio
import json
import sqlite3

import pytest

from piecework.chain.registries import state_diff
from piecework.keeper import Keeper
from piecework.keeper.state import KeeperStateError, open_folder
from tests.keeper.scene import REWARD, soon
from tests.support import eventually
from tests.support.ahead import StateAhead
from tests.support.http import HANG_UP
from tests.support.proxy import API_KEY, answer, forward_then, rpc_error


async def pooled(scene, count):
    async def is_there():
        return await scene.pool() >= count

    await soon(is_there)


async def test_two_keepers_run_each_job_once_and_the_loser_loses_little(scene, chain):
    rival = await chain.new_wallet(coin=True)
    ids = await scene.submit(
        *[scene.creation(await scene.compile(**scene.when_price_below(50)))] * 3
    )
    async with (
        scene.without_a_pool() as url,
        scene.keeper(rpc_url=url),
        scene.keeper(rival, rpc_url=url),
    ):
        await soon(lambda: len(scene.said("is not running")) == 6)
        await scene.quietly_set_price(1)
        await pooled(scene, 2)
        await chain.mine()
        await soon(lambda: len(scene.said("by somebody else first")) == 3)
        block = (await scene.reaches(ids[0])).runs[0].block
    assert await scene.counter.read("count") == 3
    assert not scene.said("Lost")
    receipts = await chain.rpc.call("eth_getBlockReceipts", hex(block))
    won, lost = (int(receipt["gasUsed"], 16) for receipt in receipts[:2])
    assert lost < won / 2


async def test_a_full_disk_stops_the_keeper_with_the_way_out(scene, chain, monkeypatch):
    def cramped(path, connect=sqlite3.connect, **options):
        db = connect(path, **options)
        db.execute("PRAGMA max_page_count = 1")
        return db

    async with scene.keeper():
        pass
    feeds = {f"price{n}": scene.price for n in range(12)}
    job = await scene.compile(vars=feeds, when=" + ".join(feeds) + " > 0")
    job_ids = await scene.submit(scene.creation(job), scene.creation(job))
    with monkeypatch.context() as patch:
        patch.setattr(sqlite3, "connect", cramped)
        with pytest.raises(KeeperStateError, match=r"disk is full\. Make room"):
            await Keeper(chain.deployment, scene.wallet, scene.folder / scene.wallet.address).run()
    async with scene.keeper():
        await scene.reaches(job_ids[1])


async def test_a_job_that_a_reorg_removes_is_dropped_and_its_successor_is_run(scene, chain):
    async with scene.keeper():
        fork = await chain.snapshot()
        lost = await scene.create(**scene.when_price_below(50))
        await scene.says(f"Automation {lost} is not running")
        await chain.revert(fork)
        add = {"to": scene.counter.address, "function": "add(uint256)", "args": [5]}
        assert await scene.create(calls=[add]) == lost
        await scene.reaches(lost)
    assert await scene.counter.read("count") == 5


async def test_a_run_that_a_reorg_undoes_is_made_again_once(scene, chain):
    job_id = await scene.create(**scene.when_price_below(50))
    async with scene.keeper():
        fork = await chain.snapshot()
        await scene.feed.send("set", 1)
        await scene.says("Collected")
        await chain.revert(fork)
        await scene.feed.send("set", 2)
        await scene.reaches(job_id)
    assert await scene.counter.read("count") == 1


async def test_it_outlasts_an_outage_and_keeps_the_url_out_of_its_log(scene, proxy, caplog):
    job_id = await scene.create(**scene.when_price_below(50))
    async with scene.keeper(rpc_url=proxy.url):
        await scene.says(f"Automation {job_id} is not running")
        proxy.down = True
        await scene.feed.send("set", 1)
        await scene.says("The keeper is waiting for the chain")
        proxy.heal()
        await scene.reaches(job_id)
    assert API_KEY not in caplog.text


@pytest.mark.parametrize(
    ("method", "fault"),
    [
        ("eth_call", answer(HANG_UP)),
        ("eth_getBalance", answer(HANG_UP)),
        ("eth_estimateGas", answer(HANG_UP)),
        ("eth_sendRawTransaction", forward_then(HANG_UP)),
    ],
)
async def test_a_request_that_fails_at_any_step_loses_no_job(scene, proxy, method, fault):
    job_id = await scene.create(**scene.when_price_below(50))
    async with scene.keeper(rpc_url=proxy.url):
        await scene.says(f"Automation {job_id} is not running")
        proxy.on(method, fault, times=1)
        await scene.feed.send("set", 1)
        await scene.reaches(job_id)
        await scene.says("Collected")
    assert await scene.sent_by(scene.wallet) == 2


async def test_a_job_is_kept_when_the_endpoints_state_is_older_than_its_log(scene, chain, proxy):
    before = hex(await chain.head())

    async def lagging(request):
        request.params[1] = before if request.params[1] == "pending" else request.params[1]
        return await request.forward()

    job_id = await scene.create()
    proxy.on("eth_call", lagging)
    async with scene.keeper(rpc_url=proxy.url):
        await scene.says(f"Automation {job_id} is not running", "UnknownJob")
        proxy.heal()
        await chain.advance(600)
        await scene.reaches(job_id)


async def test_jobs_that_cannot_be_sent_together_are_sent_apart(scene, chain, proxy):
    job = await scene.compile()
    batch = scene.registry.call("executeMany", b"").data[:4].hex()

    async def one_line_at_most(request):
        data = request.params[0]["data"][2:]
        if data.startswith(batch) and data.count(job.definition.hex()) > 1:
            return rpc_error("execution reverted", 3)
        return await request.forward()

    ids = await scene.submit(*[scene.creation(job)] * 2)
    proxy.on("eth_call", one_line_at_most)
    proxy.on("eth_estimateGas", one_line_at_most)
    async with scene.keeper(rpc_url=proxy.url):
        await scene.says("it could not be sent")
        await chain.advance(600)
        for job_id in ids:
            await scene.reaches(job_id)


async def test_a_log_that_the_endpoint_left_out_is_noticed_by_the_count(scene, proxy, monkeypatch):
    monkeypatch.setattr(state_diff, "LONGEST_MINING_SECS", 0.05)
    job_id = await scene.create()
    proxy.on("eth_getLogs", answer([]), times=1)
    async with scene.keeper(rpc_url=proxy.url):
        await scene.reaches(job_id)
    assert scene.said("queueLength() is 1, and the logs give 0")


async def test_a_keeper_that_lacks_a_log_is_not_ready_and_runs_the_jobs_that_it_knows(
    scene, proxy, monkeypatch
):
    async def without_the_first_job(request):
        return [log for log in await request.forward() if int(log["blockNumber"], 16) > hidden]

    monkeypatch.setattr(state_diff, "LONGEST_MINING_SECS", 0.05)
    unknown, hidden = await scene.create(), await scene.chain.head()
    known = await scene.create()
    proxy.on("eth_getLogs", without_the_first_job)
    proxy.on("eth_getBlockReceipts", answer([]))
    async with scene.keeper(rpc_url=proxy.url):
        await scene.says("Index index_mismatch. AutomationRegistry.queueLength() is 2")
        await scene.reaches(known)
        assert not scene.said("Index ready")
        proxy.heal()
        await scene.reaches(unknown)


async def test_a_count_from_another_fork_does_not_start_the_index_over(scene, chain, proxy):
    fork, before = await chain.snapshot(), await chain.head()
    await scene.create(**scene.when_price_below(50))
    blocks, counted = await chain.head() - before, asyncio.Event()
    count = chain.contracts.automation_registry.call("queueLength").data.hex()

    async def reorg_before_the_count(request):
        if count in str(request.params[0]) and not counted.is_set():
            await chain.revert(fork)
            await chain.mine(blocks)
            counted.set()
        return await request.forward()

    proxy.on("eth_call", reorg_before_the_count)
    async with scene.keeper(rpc_url=proxy.url):
        await eventually(counted.is_set)
        await scene.reaches(await scene.create())
    assert not scene.said("and the logs give")


async def test_a_count_from_a_block_being_mined_does_not_start_the_index_over(
    scene, chain, proxy, monkeypatch
):
    monkeypatch.setattr(state_diff, "LONGEST_MINING_SECS", 60)
    ahead, created = StateAhead(chain, proxy), []
    count = chain.contracts.automation_registry.call("queueLength").data.hex()

    async def create_before_the_count(request):
        if count not in str(request.params[0]) or created:
            return await ahead.state(request)
        await ahead.hide(looks=3)
        created.append(await scene.create())
        return await ahead.state(request)

    proxy.on("eth_call", create_before_the_count)
    async with scene.keeper(rpc_url=proxy.url):
        (job_id,) = await soon(lambda: created)
        await soon(
            lambda: scene.said("and the logs give") or scene.said(f"Ran automation {job_id}")
        )
    assert not scene.said("and the logs give")


async def test_a_restart_reads_only_new_blocks_and_still_knows_the_old_jobs(scene, chain, proxy):
    job_id = await scene.create(**scene.when_price_below(50))
    async with scene.keeper():
        await scene.says(f"Automation {job_id} is not running")
    seen = await chain.head()
    await scene.feed.send("set", 1)
    await chain.mine()
    async with scene.keeper(rpc_url=proxy.url):
        await scene.reaches(job_id)
    first = next(request for request in proxy.requests if request.method == "eth_getLogs")
    assert int(first.params[0]["fromBlock"], 16) == seen + 1


async def test_a_restart_does_not_send_again_what_is_still_in_the_pool(scene, chain, monkeypatch):
    monkeypatch.setattr("piecework.keeper.loop.DRAIN_SECS", 0)
    job_id = await scene.create()
    await chain.automine(False)
    async with scene.without_a_pool() as url:
        async with scene.keeper(rpc_url=url):
            await pooled(scene, 1)
        async with scene.keeper(rpc_url=url):
            await chain.automine(True)
            await chain.mine()
            await scene.says("Collected")
    assert (await scene.job(job_id)).runs == 1
    assert await scene.sent_by(scene.wallet) == 2
    assert await chain.contracts.usdc.read("balanceOf", scene.wallet.address) == REWARD


def test_a_folder_has_one_keeper_and_one_chain_and_registry(tmp_path):
    with open_folder(tmp_path, 1, "0xaa"), pytest.raises(KeeperStateError, match="Another keeper"):
        open_folder(tmp_path, 1, "0xaa").__enter__()
    for other in ((2, "0xaa"), (1, "0xbb")):
        with pytest.raises(KeeperStateError, match="belongs to registry 0xaa on chain 1"):
            open_folder(tmp_path, *other).__enter__()
    with open_folder(tmp_path, 1, "0xaa") as folder:
        assert folder.spending.debts == {}


@pytest.mark.parametrize(
    ("text", "advice"),
    [(json.dumps({"format": 2}), "Upgrade"), ("{", "damaged"), ("[]", "damaged")],
)
def test_state_that_cannot_be_read_is_rejected_with_the_way_out(tmp_path, text, advice):
    (tmp_path / "state.json").write_text(text)
    with pytest.raises(KeeperStateError, match=advice):
        open_folder(tmp_path, 1, "0xaa").__enter__()
