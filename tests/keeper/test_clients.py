"""The keeper and its reads, through a proxy that answers as each real client does."""

import time
from contextlib import asynccontextmanager
from functools import partial

import pytest

from piecework.automation.inspection import Inspector
from piecework.automation.reads import MAX_READS, LensReader
from piecework.automation.state import AutomationStatus
from piecework.chain.errors import RpcError
from piecework.chain.logs.follower import Follower
from piecework.chain.rpc.client import Rpc
from piecework.chain.rpc.clock import next_block_time
from piecework.chain.tx.next_block import next_block
from piecework.chain.tx.policy import DEFAULT_POLICY, GWEI
from piecework.conditions import Mode, ReadRequest
from piecework.protocol.ids import keccak
from tests.keeper.scene import HERE, soon
from tests.support.clients import each_client, through
from tests.support.contracts import deploy
from tests.support.http import HANG_UP, Reply
from tests.support.proxy import answer, rpc_error

INCREMENT = keccak(b"increment()")[:4]
PARENT_LAG = 1_000


@pytest.fixture
async def environment(chain):
    return await deploy(chain, HERE / "Environment.vy")


@asynccontextmanager
async def viewed(scene, proxy, sender=None):
    async with Rpc(proxy.url) as rpc:
        yield await next_block(
            rpc, sender or scene.wallet.address, await next_block_time(rpc), DEFAULT_POLICY
        )


async def reader_of(scene, block):
    return LensReader(block, await scene.registry.read("interpreter"))


def long_reads(environment, count):
    calls = (environment.call("long", seed) for seed in range(count))
    return [ReadRequest(Mode.STATIC, call.to, call.data, 50_000) for call in calls]


async def set_base_fee(chain, wei):
    """For the latest block and the next."""
    await chain.rpc.call("anvil_setNextBlockBaseFeePerGas", hex(wei))
    await chain.mine()
    await chain.rpc.call("anvil_setNextBlockBaseFeePerGas", hex(wei))


async def resolved_by(scene, environment, function, argument):
    resolver = {"checker": environment.address, "function": function, "args": [argument]}
    return await scene.create(
        {"resolver_selector": INCREMENT}, resolver=resolver | {"target": scene.counter.address}
    )


def count_parent_blocks(chain, proxy):
    proxy.configure(height_offset=PARENT_LAG)
    chain.deployment.deployed_block += PARENT_LAG


@each_client
async def test_it_runs_stops_evicts_and_collects_with_no_loss(scene, chain, proxy):
    below = scene.when_price_below(50)
    stopped = await scene.create(**below | {"when": "price < 0", "stop_when": "price < 50"})
    expiring = await scene.create(**scene.when_price_below(0), duration="10m")
    triggered = await scene.create(**below)
    async with scene.keeper(rpc_url=proxy.url) as keeper:
        await soon(lambda: len(scene.said("its condition is false")) == 3)
        await scene.feed.send("set", 1)
        await scene.reaches(triggered)
        await scene.reaches(stopped, AutomationStatus.CANCELLED)
        await scene.says("Collected")
        await chain.advance(601)
        await scene.reaches(expiring, AutomationStatus.EVICTED)
        assert await keeper.readiness() == "ready"
    assert await scene.counter.read("count") == 1
    assert not scene.said("Lost")


@through("geth", "reth", "op-reth", "bor", "erigon", "nitro")
async def test_a_call_from_an_empty_wallet_sees_what_a_transaction_would(
    scene, chain, proxy, environment
):
    await set_base_fee(chain, 10 * GWEI)
    proxy.configure(suggested_tip=3 * GWEI)
    async with viewed(scene, proxy, (await chain.new_wallet()).address) as block:
        seen = await block.call(environment.call("seen"))
    now, number, base_fee, price = (int.from_bytes(seen[at : at + 32]) for at in range(0, 128, 32))
    assert (base_fee, price) == (10 * GWEI, 13 * GWEI)
    assert number == block.number == await chain.head() + 1
    assert block.head.timestamp <= now <= max(block.head.timestamp + 1, time.time())


@through("geth")
async def test_a_read_of_the_keepers_own_balance_is_exact(scene, chain, proxy):
    await chain.set_coin(scene.wallet.address, 123)
    read = ReadRequest(Mode.BALANCE, scene.wallet.address, b"", 0)
    async with viewed(scene, proxy) as block:
        answers = await (await reader_of(scene, block)).read([read])
    assert int.from_bytes(answers[read].data) == 123


@pytest.mark.parametrize("has_coin", [True, False])
async def test_an_endpoint_without_overrides_prices_a_call_if_the_wallet_can_pay(
    scene, chain, proxy, environment, has_coin
):
    async def two_parameters(request):
        too_many = len(request.params) > 2
        return rpc_error("too many arguments", -32602) if too_many else await request.forward()

    proxy.on("eth_call", two_parameters)
    async with viewed(scene, proxy, (await chain.new_wallet(coin=has_coin)).address) as block:
        price = int.from_bytes((await block.call(environment.call("seen")))[96:])
    assert (price > 0) is has_coin


@through("geth", "reth", "hardhat")
async def test_nothing_is_sent_for_a_risen_reward_or_a_resolver_that_minds_the_gas_price(
    scene, chain, proxy, environment
):
    rising = {"min": "0.05", "max": "0.5", "at_basefee": "5 gwei"}
    risen = await scene.create(reward=rising, runs="unlimited", budget="0.5", every="1h")
    await chain.send(scene.owner, (await scene.diagnose(risen)).call)
    await chain.advance(3_600)
    thrifty = await resolved_by(scene, environment, "priceAtMost(uint256)", 20 * GWEI)
    await set_base_fee(chain, 50 * GWEI)
    async with scene.keeper(rpc_url=proxy.url):
        await scene.says(f"Automation {risen} is not running", "its budget cannot pay the reward")
        await scene.says(f"Automation {thrifty} is not running", "nothing to do")
        assert await scene.sent_by(scene.wallet) == 0
        await set_base_fee(chain, GWEI)
        await chain.advance(60)
        await scene.reaches(thrifty)
        await scene.has_run(risen, 2)
    assert not scene.said("Lost")


@through("op-reth")
async def test_nothing_is_sent_early_where_the_pending_block_runs_ahead(
    scene, chain, proxy, environment
):
    await chain.rpc.call("anvil_setBlockTimestampInterval", 0)
    await chain.advance(1_000)
    await scene.pass_time(1_000)
    due = await chain.now() + 5
    timed = await scene.create(start=due)
    checked = await resolved_by(scene, environment, "notBefore(uint256)", due)
    async with scene.keeper(rpc_url=proxy.url):
        await scene.says(f"Automation {timed} is not running", "not due")
        await scene.says(f"Automation {checked} is not running", "nothing to do")
        assert await scene.sent_by(scene.wallet) == 0
        await scene.pass_time(5)
        await scene.reaches(timed)
        await scene.reaches(checked)
    assert not scene.said("Lost")


@through("bor", "erigon")
async def test_jobs_whose_results_pass_the_size_limit_together_are_all_run(
    scene, proxy, environment
):
    def job(first):
        reads = {"read": environment.address, "function": "long(uint256)(uint256)"}
        reads = {f"x{n}": reads | {"args": [first + n], "gas": 20_000} for n in range(30)}
        return {
            "vars": reads | {"price": scene.price},
            "when": f"{'+'.join(reads)} + 50 > uint(price)",
        }

    ids = [await scene.create(**job(first)) for first in (0, 100, 200)]
    async with scene.keeper(rpc_url=proxy.url):
        await soon(lambda: len(scene.said("its condition is false")) == len(ids))
        await scene.feed.send("set", 1)
        for job_id in ids:
            await scene.reaches(job_id)


@through("bor", "erigon")
async def test_results_that_pass_the_size_limit_are_asked_for_in_halves(scene, proxy, environment):
    async with viewed(scene, proxy) as block:
        reader = await reader_of(scene, block)
        for count, requests in ((84, 1), (85, 4)):
            proxy.requests.clear()
            answers = await reader.read(long_reads(environment, count))
            assert [answer.data for answer in answers.values()] == [bytes(1_024)] * count
            assert proxy.count("eth_call") == requests


@pytest.mark.parametrize(
    "rejection",
    [rpc_error("no"), rpc_error("execution reverted", 3), Reply(502, {}), HANG_UP],
    ids=["an error", "a revert without data", "a gateway's error", "no answer"],
)
async def test_a_read_that_the_endpoint_will_not_make_spoils_no_other(
    scene, proxy, environment, rejection
):
    async def not_that_one(request):
        has_it = reads[5].data.hex() in request.params[0]["data"]
        return rejection if has_it else await request.forward()

    reads = long_reads(environment, 8)
    proxy.on("eth_call", not_that_one)
    async with viewed(scene, proxy) as block:
        answers = await (await reader_of(scene, block)).read(reads)
    assert [answers[read].data for read in reads] == [bytes(1_024)] * 5 + [None] + [
        bytes(1_024)
    ] * 2


async def test_an_endpoint_that_fails_every_call_is_not_taken_for_reads_that_revert(
    scene, proxy, environment
):
    async with viewed(scene, proxy) as block:
        proxy.requests.clear()
        proxy.on("eth_call", answer(rpc_error("header not found")))
        with pytest.raises(RpcError, match="header not found"):
            await (await reader_of(scene, block)).read(long_reads(environment, MAX_READS))
    assert proxy.count("eth_call") == 2


async def test_it_works_through_an_endpoint_that_rejects_calls_above_its_gas_cap(scene, proxy):
    async def capped(request):
        too_much = int(request.params[0].get("gas", "0x0"), 16) > 5_000_000
        return rpc_error("not on your plan") if too_much else await request.forward()

    proxy.on("eth_call", capped)
    job_id = await scene.create(**scene.when_price_below(500))
    async with scene.keeper(rpc_url=proxy.url):
        await scene.reaches(job_id)


@through("nitro")
async def test_block_is_the_height_that_the_evm_sees(scene, chain, proxy):
    height = await chain.head() + 20
    early = await scene.create(when=f"block < {height}")
    late = await scene.create(when=f"block >= {height}")
    jobs = [await scene.job(early), await scene.job(late)]
    local = chain.deployment.model_copy()
    count_parent_blocks(chain, proxy)
    async with (
        Rpc(proxy.url) as rpc,
        Inspector(rpc, local, scene.owner.address, DEFAULT_POLICY) as inspector,
    ):
        assert [(await inspector.diagnose(job)).runnable for job in jobs] == [True, False]
    async with scene.keeper(rpc_url=proxy.url):
        await scene.says(f"Ran automation {early}")
        await scene.says(f"Automation {late} is not running", "its condition is false")
        await chain.mine(20)
        await scene.says(f"Ran automation {late}")
    assert not scene.said("Lost")


@through("nitro")
async def test_on_an_idle_chain_it_stays_ready_and_runs_a_timed_job(
    scene, chain, proxy, monkeypatch
):
    monkeypatch.setattr("piecework.keeper.keeper.Follower", partial(Follower, stall_after=0.2))
    await chain.rpc.call("evm_setTime", int(time.time()) - 3_600)
    job_id = await scene.create(reward="1", start=int(time.time()) + 3)
    await chain.rpc.call("evm_setTime", int(time.time()) + 1)
    development, wallet = chain.deployment.chain_id, await chain.new_wallet(coin=True)
    chain.deployment.chain_id = 42161
    await chain.rpc.call("anvil_setChainId", 42161)
    count_parent_blocks(chain, proxy)
    states = set()

    async def has_run():
        states.add(await keeper.readiness())
        return "ready" in states and scene.said(f"Ran automation {job_id}")

    try:
        async with scene.keeper(wallet, proxy.url, coin_price=10**6) as keeper:
            await soon(has_run)
    finally:
        await chain.rpc.call("anvil_setChainId", development)
    assert "head_stuck" not in states


@through("geth")
async def test_batches_stay_within_the_endpoints_cap_on_a_transactions_fee(scene, chain, proxy):
    job = await scene.compile(gas=2_000_000, **scene.when_price_below(50))
    ids = await scene.submit(*[scene.creation(job)] * 2)
    first = await scene.create(gas=2_000_000)
    # Enough for one such job at these prices, though not at twice the base fee, nor for two.
    proxy.configure(tx_fee_cap=5_000_000 * 10 * GWEI, suggested_tip=1)
    await set_base_fee(chain, 10 * GWEI)
    async with scene.keeper(rpc_url=proxy.url):
        await scene.reaches(first)
        await scene.says("Collected")
        await set_base_fee(chain, 10 * GWEI)
        await scene.feed.send("set", 1)
        await soon(lambda: len(scene.said("Ran automation")) == 1 + len(ids))
    assert not scene.said("could not be sent")


@through("nitro")
@pytest.mark.parametrize("unpaid_limit", [10**18, 0])
async def test_on_an_idle_chain_a_job_runs_again_once_the_keeper_has_made_a_block(
    scene, chain, proxy, unpaid_limit
):
    # The chain has been idle for an hour, and its latest block holds the job's first run.
    await chain.rpc.call("evm_setTime", int(time.time()) - 3_600)
    job_id = await scene.create(every="30m", runs=2)
    await chain.send(scene.wallet, (await scene.diagnose(job_id)).call)
    await chain.rpc.call("evm_setTime", int(time.time()))
    count_parent_blocks(chain, proxy)
    async with scene.keeper(rpc_url=proxy.url, unpaid_limit=unpaid_limit):
        await scene.says(f"Ran automation {job_id}" if unpaid_limit else "no block was made")
    assert len(scene.said("Made a block")) == bool(unpaid_limit)
    assert await scene.counter.read("count") == 1 + bool(unpaid_limit)
