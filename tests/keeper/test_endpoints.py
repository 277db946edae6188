"""A keeper against endpoints that limit, lag, leave logs out or go away, and under a fee cap."""

import sqlite3
from contextlib import closing
from functools import partial

from piecework.chain.logs.checksums import VerifiedBlock
from piecework.chain.logs.follower import Follower
from piecework.chain.rpc.blocks import BlockRef
from piecework.chain.tx.policy import GWEI
from piecework.keeper.index import EventIndex
from tests.support.proxy import API_KEY, FaultyProxy, answer, rpc_error

LOGS = "eth_getLogs"


async def test_it_works_through_ranges_of_ten_blocks_and_a_change_of_endpoint(
    scene, chain, proxy, caplog
):
    async def limited(request):
        query = request.params[0]
        if int(query.get("toBlock", "0"), 16) - int(query.get("fromBlock", "0"), 16) >= 10:
            return rpc_error("up to a 10 block range", -32600, status=400)
        return await request.forward()

    await chain.mine(20)
    job_id = await scene.create(**scene.when_price_below(50))
    proxy.on(LOGS, limited)
    async with (
        FaultyProxy(chain.deployment.rpc_url) as second,
        scene.keeper(rpc_url=f"{proxy.url} {second.url}"),
    ):
        await scene.says(f"Automation {job_id} is not running")
        proxy.down = True
        await scene.feed.send("set", 1)
        await scene.reaches(job_id)
    assert await scene.counter.read("count") == 1
    assert scene.said("RPC endpoint 1 cannot be reached")
    assert API_KEY not in caplog.text


async def test_a_job_whose_logs_are_always_left_out_is_run(scene, proxy, monkeypatch):
    monkeypatch.setattr("piecework.keeper.keeper.Follower", partial(Follower, verify_after=0.05))
    async with scene.keeper(rpc_url=proxy.url):
        await scene.turn()
        proxy.on(LOGS, answer([]))
        await scene.reaches(await scene.create())
    assert scene.said("had left out logs")


async def test_it_says_when_the_head_has_stopped_and_works_when_it_moves(scene, monkeypatch):
    def public(*arguments, **options):
        return Follower(*arguments, **options | {"development": False, "stall_after": 0.2})

    monkeypatch.setattr("piecework.keeper.keeper.Follower", public)
    async with scene.keeper():
        await scene.says("The RPC endpoint has stopped at block")
        await scene.turn()


async def test_above_the_fee_cap_it_says_so_and_runs_the_job_later(scene, chain, monkeypatch):
    job_id = await scene.create()
    monkeypatch.setenv("PIECEWORK_MAX_FEE_PER_GAS", "5gwei")
    await chain.set_base_fee(10 * GWEI)
    async with scene.keeper():
        await scene.says("above the fee cap of 5 gwei")
        await chain.set_base_fee(GWEI)
        await scene.reaches(job_id)


def test_the_audited_mark_outlasts_a_restart_and_comes_down_with_a_rollback(tmp_path):
    with closing(EventIndex(tmp_path / "index.db")) as index:
        for block in (1, 2, 3):
            index.append([], [], BlockRef(block, "a"), 10)
        assert index.last_verified() is None
        index.mark_verified(VerifiedBlock(3, index.checksum_at(3)))
    with closing(EventIndex(tmp_path / "index.db")) as index:
        assert index.last_verified() == (3, 30)
        index.rollback(BlockRef(2, "a"))
        assert (index.last_verified(), index.checksum_at(3)) == ((2, 20), None)
        index.rollback(None)
        assert index.last_verified() is None


def test_an_index_from_before_there_were_tallies_is_taken_as_audited(tmp_path):
    with closing(sqlite3.connect(tmp_path / "index.db")) as old:
        old.executescript(
            "CREATE TABLE checkpoints (block INTEGER PRIMARY KEY, hash TEXT NOT NULL);"
            "INSERT INTO checkpoints VALUES (4, 'a'), (5, 'b');"
        )
    with closing(EventIndex(tmp_path / "index.db")) as index:
        index.append([], [], BlockRef(6, "c"), 10)
        assert (index.last_verified(), index.checksum_at(4), index.checksum_at(6)) == (
            (5, 0),
            0,
            10,
        )
