"""Automations that run on logs."""

import asyncio
import json
from collections import Counter
from dataclasses import replace

import pytest

from piecework.automation.recent_logs import final_block
from piecework.chain.proofs.window import HISTORY
from piecework.chain.rpc.blocks import finalized_height
from piecework.chain.rpc.client import Rpc
from piecework.chain.rpc.contract import Contract
from piecework.chain.tx.policy import DEFAULT_POLICY
from piecework.keeper import log_feed, log_queue
from piecework.ops.deploy.steps import creating
from tests.client.automations.world import STAND_INS
from tests.keeper.scene import HERE, REWARD, soon
from tests.support.contracts import deploy
from tests.support.logs import mine_together
from tests.support.proxy import answer, rpc_error

COIN_PRICE = 1_000 * 10**6


class Pings:
    """Jobs that add each log's value to the counter."""

    def __init__(self, scene, emitter):
        self.scene, self.emitter = scene, emitter

    def keys(self, event=None, **keys):
        event = {"address": self.emitter.address, "signature": "Ping(uint256 value)"} | (
            event or {}
        )
        add = {"to": self.scene.counter.address, "function": "add(uint256)", "args": "=event.value"}
        return {"event": event, "calls": [add], "runs": 20} | keys

    async def job(self, event=None, **keys):
        job_id = await self.scene.create(**self.keys(event, **keys))
        await self.scene.chain.advance(1, mine=False)
        return job_id

    async def emit(self, *values):
        await self.emitter.send("ping", values)

    async def mined(self, *values):
        """Emit in a block after which nothing is mined unless the test says so."""
        await self.scene.chain.automine(False)
        sending = asyncio.create_task(self.emit(*values))
        await soon(self.scene.pool)
        await self.scene.chain.mine()
        await sending

    async def total(self, expected):
        async def is_there():
            return await self.scene.counter.read("count") == expected

        await soon(is_there)


@pytest.fixture
async def pings(scene, chain):
    return Pings(scene, await deploy(chain, HERE / "Emitter.vy"))


def queued(keeper):
    return sum(map(len, keeper._loop.scheduler.feed.queues.values()))


async def test_logs_run_from_the_next_block_on_one_a_block_and_oldest_first(scene, chain, pings):
    job_id = await pings.job(when="event.value >= 10")
    async with scene.keeper() as keeper:
        await scene.says("it waits for a log")
        await pings.mined(100, 9, 10)
        block = await chain.head()
        for _ in range(2):
            await soon(scene.pool)
            await chain.mine()
        await chain.automine(True)
        await scene.says("Collected")
        assert queued(keeper) == 0
    runs = (await scene.history(job_id)).runs
    assert [(run.block - block, run.log) for run in runs] == [
        (1, (block, 0, 0)),
        (2, (block, 0, 2)),
    ]
    assert {run.keeper for run in runs} == {scene.wallet.address}
    assert await chain.contracts.usdc.read("balanceOf", scene.wallet.address) == 2 * REWARD


async def test_a_restart_runs_the_logs_that_came_meanwhile_and_no_other(scene, chain, pings, proxy):
    async def narrow_and_untimed(request):
        if pings.emitter.address not in request.params[0]["address"]:
            return await request.forward()
        if int(request.params[0]["toBlock"], 16) - int(request.params[0]["fromBlock"], 16) >= 10:
            return rpc_error("block range is too wide")
        return [log | {"blockTimestamp": None} for log in await request.forward()]

    await pings.emit(10_000)
    job_id = await pings.job()
    async with scene.keeper():
        await pings.emit(1)
        await pings.total(1)
    await pings.emit(10)
    await chain.mine(80)
    await pings.emit(100)
    proxy.on("eth_getLogs", narrow_and_untimed)
    async with scene.keeper(rpc_url=proxy.url):
        await pings.total(111)
    positions = [run.log for run in (await scene.history(job_id)).runs]
    assert (len(positions), sorted(positions)) == (3, positions)
    assert not scene.said("Lost") + scene.said("is skipped")


@pytest.mark.parametrize("reply", [[], rpc_error("too many results")], ids=["late", "refused"])
async def test_a_log_that_the_endpoint_withholds_is_still_found(scene, chain, pings, proxy, reply):
    async def withhold(request):
        logs = await request.forward()
        if withheld or not any(log["address"] == pings.emitter.address for log in logs):
            return logs
        withheld.extend(logs if reply == [] else ())
        return reply

    withheld = []
    await pings.job()
    proxy.on("eth_getLogs", withhold)
    async with scene.keeper(rpc_url=proxy.url):
        await scene.turn()
        await pings.emit(1)
        if reply == []:
            await soon(lambda: withheld)
            await chain.mine()
        await pings.total(1)


async def test_a_log_that_a_lagging_endpoint_omits_for_several_blocks_runs_late_and_once(
    scene, chain, pings, proxy, monkeypatch
):
    async def lagging(request):
        logs = await request.forward()
        return [log for log in logs if int(log["blockNumber"], 16) != omitted]

    omitted = None
    job_id = await pings.job()
    proxy.on("eth_getLogs", lagging)
    async with scene.keeper(rpc_url=proxy.url) as keeper:
        feed = keeper._loop.scheduler.feed
        await soon(lambda: job_id in feed.queues)
        omitted = await chain.head() + 1
        await pings.emit(1)
        for value, total in ((10, 10), (100, 110)):
            await pings.emit(value)
            await pings.total(total)

        omitted = None
        monkeypatch.setattr(log_feed, "REREAD_SECS", 0)
        feed._period_ends_at = 0
        await pings.total(111)
        head = await chain.head()
        await soon(lambda: feed._reread_upto >= head)
    assert len((await scene.history(job_id)).runs) == 3
    assert not scene.said("Lost")


async def test_a_false_log_runs_once_a_read_a_run_or_the_time_makes_it_true(scene, chain, pings):
    turn = {"turn": {"start": 1, "on_success": "turn * 10"}}
    await pings.job(vars=turn, when="event.value == turn")
    await pings.job(vars={"price": scene.price}, when="event.value == 100 and price < 50")
    await pings.job(when="event.value == 1000 and now >= log.time + 3600")
    async with scene.keeper():
        await pings.emit(10, 1_000)
        await pings.emit(1)
        await pings.total(11)
        await chain.advance(3_600)
        await pings.total(1_011)
        await pings.emit(100)
        await pings.total(2_111)
        await scene.feed.send("set", 1)
        await pings.total(2_211)


async def test_logs_from_before_a_job_are_not_evaluated(scene, pings, monkeypatch):
    def may_hold(queue, shown, at):
        evaluated.append(int.from_bytes(shown.data))
        return True

    evaluated = []
    monkeypatch.setattr(log_queue.LogQueue, "_may_hold", may_hold)
    await pings.emit(10)
    await pings.job()
    await pings.emit(1)
    async with scene.keeper():
        await pings.total(1)
    assert evaluated == [1]


async def test_an_update_is_given_the_logs_that_were_false(scene, chain, pings):
    job_id = await pings.job(when="event.value > 5")
    async with scene.keeper():
        await pings.emit(1, 10)
        await pings.total(10)
        job = await scene.compile(**pings.keys())
        terms = (job.definition, job.metadata, job.duration, job.budget, [], [], 10**9)
        previous = (await scene.job(job_id)).definition
        await scene.submit(scene.registry.call("update", job_id, previous, terms))
        await pings.total(11)
    assert not scene.said("Lost")


async def test_a_reorg_drops_its_logs_and_frees_those_whose_runs_it_undoes(scene, chain, pings):
    rival = await chain.new_wallet(coin=True)
    job_id = await pings.job(vars={"price": scene.price}, when="price < 50")
    await pings.emit(1)
    fork = await chain.snapshot()
    await pings.emit(10)
    await scene.feed.send("set", 1)
    async with scene.keeper(rival):
        await pings.total(11)
    await scene.feed.send("set", 100)
    await pings.emit(100)
    async with scene.keeper() as keeper:
        await soon(lambda: queued(keeper) == 1)
        await chain.revert(fork)
        await scene.feed.send("set", 2)
        await pings.emit(1_000)
        await pings.total(1_001)
        await soon(lambda: queued(keeper) == 0)
    assert (await scene.job(job_id)).runs == 2


async def test_logs_too_large_or_dear_hold_up_no_other_and_expire(scene, chain, pings):
    await pings.job(reward="1")
    await chain.rpc.call("anvil_setNextBlockBaseFeePerGas", "0x1")
    await pings.emitter.send("padded", 1, b"\1" * 10_000, 14)
    # Only the floor of 40 gas a byte takes this one past the reward, which buys a million gas.
    await pings.emitter.send("padded", 10, b"\1" * 9_000, 3)
    await pings.emit(100)
    async with scene.keeper(coin_price=COIN_PRICE) as keeper:
        await pings.total(100)
        assert len(scene.said("is skipped", "131,072 bytes")) == 1
        assert len(scene.said("waits: its reward does not cover its gas")) == 1
        await chain.rpc.call("anvil_setCode", HISTORY, "0x")
    async with scene.keeper(coin_price=COIN_PRICE) as keeper:
        await soon(lambda: len(scene.said("waits: its reward does not cover")) == 2)
        await chain.mine(256)
        await scene.says("skips 1 of its logs: they have expired")
        assert queued(keeper) == 0


async def test_a_flood_is_held_to_a_limit_and_false_logs_go_first(scene, pings, monkeypatch):
    monkeypatch.setattr(log_feed, "MOST_FOR_A_JOB", 50)
    await pings.job(
        vars={"price": scene.price}, when="event.value > 0 and event.value < uint(price)"
    )
    async with scene.keeper() as keeper:
        await pings.emit(*[0] * 300, *range(1_000, 1_050))
        await soon(lambda: queued(keeper) == 50)
        await scene.says("its condition is false")
        assert not scene.said("too many logs")
        await pings.emit(7)
        await pings.total(7)
        assert scene.said("too many logs to hold")


@pytest.mark.parametrize("most_unsifted", [25, 1_000])
async def test_no_flood_hides_a_log_that_holds_now_or_later(
    scene, chain, pings, monkeypatch, most_unsifted
):
    monkeypatch.setattr(log_feed, "MOST_FOR_A_JOB", 20)
    monkeypatch.setattr(log_queue, "_MOST_UNSIFTED", most_unsifted)
    await pings.job(vars={"price": scene.price}, when="event.value == uint(price)")
    await pings.emit(7, *range(1_000, 1_025))
    await pings.emit(*range(1_000, 1_020), 100, 1_000)
    async with scene.keeper() as keeper:
        await pings.total(100)
        await scene.feed.send("set", 7)
        await scene.turn()
        assert await scene.counter.read("count") == 100
        await chain.advance(60)
        await pings.total(107)
        assert queued(keeper) <= 20


async def test_a_job_with_more_logs_than_can_be_sifted_holds_up_no_others_older_logs(
    scene, chain, pings, monkeypatch
):
    def sift_all_but_the_first_job(queue, *arguments):
        return queue.job.id != slow and sift(queue, *arguments)

    sift = log_queue.LogQueue.sift
    monkeypatch.setattr(log_queue.LogQueue, "sift", sift_all_but_the_first_job)
    monkeypatch.setattr(log_feed, "MANY_LOGS", 5)
    slow, _ = await pings.job(), await pings.job(when="event.value > 0")
    await pings.emit(1)
    await chain.mine(70)
    await pings.emit(*[0] * 5)
    async with scene.keeper():
        await pings.total(1)


async def test_a_log_in_a_block_of_200_costs_at_most_240_000_gas_after_a_first_run(scene, chain):
    created = await chain.curate(creating("DevToken").call)
    token = Contract(chain.rpc, "DevToken", created.contract_address)
    await chain.curate(token.call("mint", scene.owner.address, 10**12))
    account = await scene.registry.read("accountOf", scene.owner.address, bytes(32))
    signature = "Transfer(address indexed sender, address indexed to, uint256 value)"
    send = {"function": "transfer(address,uint256)", "args": ["=owner", "=event.value // 100"]}
    job_id = await scene.create(
        event={"address": token.address, "signature": signature},
        when="event.to == account and event.value >= 10000e6",
        calls=[{"to": token.address} | send],
        runs=20,
    )
    await chain.advance(1)
    large = (0, 127, 175, 191, 199)  # The last children of the fullest nodes, at each depth.
    pay = [token.call("transfer", account, 10**10 if n in large else 1) for n in range(200)]
    await mine_together(chain, scene.owner, pay)
    async with scene.keeper():
        await scene.has_run(job_id, len(large))
    runs = (await scene.history(job_id)).runs
    receipts = [await chain.rpc.call("eth_getTransactionReceipt", run.tx_hash) for run in runs]
    first, *later = [int(receipt["gasUsed"], 16) for receipt in receipts]
    assert max(later) <= 240_000, later
    # It opens two balances: the keeper's, and the trigger's own in the registry.
    assert first <= 240_000 + 2 * 17_100


async def test_the_loser_of_a_race_books_its_loss_and_backs_off(scene, chain, pings):
    rival, job_id = await chain.new_wallet(coin=True), await pings.job()
    async with scene.without_a_pool() as url, scene.keeper(rpc_url=url), scene.keeper(rival, url):
        await soon(lambda: len(scene.said("it waits for a log")) == 2)
        await pings.mined(1)

        async def both_sent():
            return await scene.pool() == 2

        await soon(both_sent)
        await chain.mine()
        await chain.automine(True)
        await scene.says("somebody else first")
        winner = (await scene.history(job_id)).runs[0].keeper
    (loser,) = {scene.wallet.address, rival.address} - {winner}
    spending = json.loads((scene.folder / loser / "state.json").read_text())["spending"]
    debt = spending["debts"][str(job_id)]
    assert (debt["races"], debt["losses"]) == (1, 0)
    assert sum(spending["losses"]["hours"].values()) == debt["amount"] > 0


async def test_the_newest_log_runs_where_calls_cannot_see_its_blocks_hash(scene, pings, proxy):
    async def in_the_latest_block(request):
        call, _, *overrides = request.params
        if overrides[1:] and "number" in overrides[1]:
            # As in geth, a call that is moved on does not learn the hash that it passes.
            overrides[1]["number"] = hex(int(overrides[1]["number"], 16) + 300)
        request.params[:] = [call, "latest", *overrides]
        return await request.forward()

    await pings.job()
    await pings.emit(1)
    proxy.on("eth_call", in_the_latest_block)
    async with scene.keeper(rpc_url=proxy.url):
        await pings.total(1)


async def test_only_the_signer_runs_an_attested_log_and_only_once_it_is_final(
    scene, chain, pings, monkeypatch
):
    ours = await pings.job({"signer": scene.wallet.address})
    theirs = await pings.job({"signer": scene.owner.address})
    await pings.emit(1)
    monkeypatch.setenv("PIECEWORK_CONFIRMATIONS", "3")
    async with scene.keeper():
        await scene.says(f"Automation {theirs} is not running", scene.owner.address)
        await scene.says(f"Automation {ours} is not running", "not final")
        for _ in range(2):
            assert await scene.sent_by(scene.wallet) == 0
            await chain.mine()
        await pings.total(1)
    (run,) = (await scene.history(ours)).runs
    assert run.block == run.log.block + 3


async def test_off_the_development_chain_the_endpoint_says_what_is_final(chain, proxy):
    await chain.mine(70)
    head, finalized = await chain.head(), await finalized_height(chain.rpc)
    assert await final_block(chain.rpc, head, DEFAULT_POLICY, False) == finalized < head
    cautious = replace(DEFAULT_POLICY, confirmations=70)
    assert await final_block(chain.rpc, head, cautious, False) == head - 69
    proxy.on("eth_getBlockByNumber", answer(rpc_error("unknown block tag")))
    async with Rpc(proxy.url) as rpc:
        assert await final_block(rpc, 1_000, DEFAULT_POLICY, False) == 1_000 - 256


@pytest.mark.parametrize("only_simulated", [False, True])
async def test_a_log_upkeep_can_tell_apart_the_logs_that_it_accepts(scene, chain, only_simulated):
    upkeep, usdc = (
        await deploy(chain, STAND_INS / "LogUpkeep.vy", only_simulated),
        chain.contracts.usdc,
    )
    signature = "Transfer(address indexed from, address indexed to, uint256 value)"
    job_id = await scene.create(
        {"resolver_off_chain": only_simulated},
        event={"address": usdc.address, "signature": signature},
        upkeep={"target": upkeep.address, "check_data": {"encode": "uint256", "args": 7}},
        keepers=scene.wallet.address,
        gas=500_000,
        runs=2,
    )
    await chain.advance(1)
    for amount in (6, 7, 8):
        await chain.curate(usdc.call("mint", scene.owner.address, amount))
    async with scene.keeper():
        await scene.reaches(job_id)
    assert int.from_bytes((await upkeep.read("last"))[-32:]) == 8


@pytest.mark.parametrize("has_overrides", [True, False])
async def test_a_run_is_priced_by_the_gas_that_it_uses(scene, chain, pings, proxy, has_overrides):
    async def refuse(request):
        return rpc_error("too many arguments") if request.params[2:] else await request.forward()

    if not has_overrides:
        proxy.on("eth_call", refuse)
    await chain.rpc.call("anvil_setNextBlockBaseFeePerGas", "0x1")
    # A token buys a million gas. The calls must be left 500,000, which an estimate counts.
    ids = [await pings.job(reward=reward) for reward in ("0.2", "0.35", "2")]
    await pings.emit(1)
    async with scene.keeper(rpc_url=proxy.url, coin_price=COIN_PRICE):
        await pings.total(1 + has_overrides)
        await soon(lambda: len(scene.said("does not cover its gas")) == 2 - has_overrides)
    assert [(await scene.job(each)).runs for each in ids] == [0, has_overrides, 1]


async def test_a_blocks_requests_do_not_grow_with_the_jobs(scene, chain, pings, proxy, monkeypatch):
    async def requests_for_a_block(keeper, jobs):
        await soon(lambda: len(scene.said("it waits for a log")) == jobs)
        for _ in range(2):
            await soon(lambda: not keeper._loop.scheduler.feed.has_more)
            proxy.requests.clear()
            await pings.emit(0)
            head = await chain.head()
            await soon(lambda head=head: keeper._loop._refreshed.number == head)
            counts = Counter(each.method for each in proxy.requests)
        del counts["eth_getBlockByNumber"]  # Polls, which follow a timer.
        return counts

    async def add(numbers):
        events = [{"address": f"0x{n + 256:040x}"} if n % 2 else {} for n in numbers]
        jobs = [await scene.compile(**pings.keys(e, when="event.value > 0")) for e in events]
        await scene.submit(*map(scene.creation, jobs))
        await chain.advance(1)

    monkeypatch.setattr(log_feed, "REREAD_SECS", 3_600)  # It follows a timer.
    await add(range(2))
    async with scene.keeper(rpc_url=proxy.url) as keeper:
        few = await requests_for_a_block(keeper, 2)
        await add(range(2, 20))
        assert await requests_for_a_block(keeper, 20) == few == {"eth_getLogs": 2}
