"""What a keeper runs, and when."""

import pytest

from piecework.automation.state import AutomationStatus, EndCause
from piecework.chain.abi.artifacts import bytecode_of
from piecework.protocol.ids import to_hex
from tests.keeper.scene import DAY, REWARD, soon
from tests.support.contracts import deploy


async def test_a_job_runs_when_its_condition_turns_true_and_the_keeper_collects(scene, chain):
    job_id = await scene.create(**scene.when_price_below(90))
    async with scene.keeper():
        await scene.feed.send("set", 90)
        await scene.says(f"Automation {job_id} is not running", "(price < 90)")
        assert await scene.sent_by(scene.wallet) == 0

        await scene.feed.send("set", 89)
        (run,) = (await scene.reaches(job_id)).runs
        await scene.says("Collected")
    assert (run.keeper, run.reward, run.succeeded) == (scene.wallet.address, REWARD, True)
    assert await scene.counter.read("count") == 1
    assert await chain.contracts.usdc.read("balanceOf", scene.wallet.address) == REWARD


async def test_the_reason_is_logged_once_for_each_change_and_not_for_each_block(scene):
    job_id = await scene.create(runs=2, every="1h", **scene.when_price_below(50))
    async with scene.keeper():
        for price in (99, 98, 97):
            await scene.feed.send("set", price)
            await scene.turn()
        await scene.feed.send("set", 1)
        await scene.says(f"Automation {job_id} is not running: it is not due until")
    assert len(scene.said(f"Automation {job_id} is not running")) == 2


@pytest.mark.parametrize("mine", [True, False], ids=["with a block", "without a block"])
async def test_a_clock_that_is_moved_wakes_the_jobs_that_wait_for_it(scene, chain, mine):
    later = await chain.now() + DAY
    ids = [
        await scene.create(when=f"now >= {later}"),
        await scene.create(cron="0 0 1 * *", duration="90d"),
    ]
    async with scene.keeper():
        await scene.says(f"Automation {ids[0]} is not running")
        await chain.advance(29 * DAY, mine=mine)
        assert (await scene.reaches(ids[0])).runs[0].at >= later
        await chain.advance(3 * DAY, mine=mine)
        await scene.reaches(ids[1])


async def test_an_outage_leaves_one_run_and_then_the_original_grid(scene, chain):
    job_id = await scene.create(runs=10, every="1h")
    start = (await scene.job(job_id)).created_at
    await chain.advance(5 * 3_600 + 1_800)
    async with scene.keeper():
        await scene.has_run(job_id, 1)
        await scene.turn()
        assert (await scene.job(job_id)).runs == 1
        assert (await scene.diagnose(job_id)).next_due == start + 6 * 3_600
        await chain.advance(1_800, mine=False)
        await scene.has_run(job_id, 2)


async def test_variables_carry_from_run_to_run_until_the_job_ends(scene):
    count = {"start": 0, "on_success": "n + 1"}
    add = {"to": scene.counter.address, "function": "add(uint256)", "args": ["=n + 1"]}
    job_id = await scene.create(
        runs=9, vars={"n": count}, when="n < 9", calls=[add], until="n == 3"
    )
    async with scene.keeper():
        job = (await scene.reaches(job_id)).job
    assert (job.cause, job.variables, job.runs) == (EndCause.UNTIL_HELD, (3,), 3)
    assert await scene.counter.read("count") == 1 + 2 + 3


async def test_an_update_replaces_what_the_keeper_waits_for(scene, chain):
    job_id = await scene.create(**scene.when_price_below(50))
    async with scene.keeper():
        await scene.says(f"Automation {job_id} is not running")
        new = await scene.compile(**scene.when_price_below(500))
        terms = (new.definition, new.metadata, 0, 0, [], [], 10**9)
        previous = (await scene.job(job_id)).definition
        await chain.send(scene.owner, scene.registry.call("update", job_id, previous, terms))
        assert (await scene.reaches(job_id)).job.revision == 2


async def test_jobs_that_turn_true_together_share_transactions_within_the_gas_cap(scene, chain):
    small = scene.creation(await scene.compile(**scene.when_price_below(50)))
    large = scene.creation(await scene.compile(gas=9_000_000, **scene.when_price_below(50)))
    ids = await scene.submit(*[small] * 6, large, large)
    async with scene.keeper():
        await soon(lambda: len(scene.said("is not running")) == len(ids))
        await scene.feed.send("set", 1)
        hashes = [(await scene.reaches(job_id)).runs[0].tx_hash for job_id in ids]
    assert len(set(hashes)) == 2
    for tx_hash in set(hashes):
        assert int((await chain.rpc.call("eth_getTransactionByHash", tx_hash))["gas"], 16) <= 2**24


async def test_a_block_costs_one_request_for_all_reads_and_none_for_jobs_that_wait(scene, proxy):
    def reads():
        lens = to_hex(bytecode_of("AutomationLens"))
        calls = (request for request in proxy.requests if request.method == "eth_call")
        return [call for call in calls if call.params[0]["data"].startswith(lens)]

    async def requests_for_a_block():
        proxy.requests.clear()
        await scene.chain.mine()
        await soon(reads)
        return {len(request.params[0]["data"]) for request in reads()}

    counted = {"read": scene.counter.address, "function": "count()(uint256)"}
    watching = [scene.when_price_below(5), {"vars": {"n": counted}, "when": "n > 99"}]
    calls = [scene.creation(await scene.compile(**keys)) for keys in watching]
    own_read = {"held": {**counted, "function": "broken()(bool)"}}
    asleep = await scene.compile(start=await scene.chain.now() + DAY, vars=own_read, when="held")
    await scene.submit(*calls)
    async with scene.keeper(rpc_url=proxy.url):
        await soon(lambda: len(scene.said("is not running")) == 2)
        with_two = await requests_for_a_block()
        await scene.submit(*calls * 4, scene.creation(asleep))
        await soon(lambda: len(scene.said("is not running")) == 11)
        assert await requests_for_a_block() == with_two
        assert len(with_two) == 1


async def test_a_job_for_other_keepers_and_one_with_no_budget_left_are_explained(scene):
    private = await scene.create(keepers=[scene.owner.address])
    spent = await scene.create(runs="unlimited", budget="0.07", when="runs < 9")
    async with scene.keeper():
        await scene.says(f"Automation {private} is not running: it names its keepers")
        await scene.says(f"Automation {spent} is not running: its budget cannot pay")
    assert [(await scene.job(job_id)).runs for job_id in (private, spent)] == [0, 1]


async def test_a_failing_call_is_run_and_paid_unless_the_job_retries(scene):
    await scene.counter.send("setBroken", True)
    failing, patient = await scene.create(on_failure="fail"), await scene.create()
    async with scene.keeper():
        (run,) = (await scene.reaches(failing, AutomationStatus.FAILED)).runs
        await scene.says(f"Automation {patient} is not running: one of its calls would fail")
        await scene.counter.send("setBroken", False)
        await scene.chain.advance(600)
        await scene.reaches(patient)
    assert (run.reward, run.failed_call) == (REWARD, 0)
    assert b"broken" in run.revert_data


@pytest.mark.parametrize(
    ("contract", "size"),
    [("Upkeep", 3), ("Upkeep", 2_000), ("SimulatedUpkeep", 3), ("SimulatedUpkeep", 2_000)],
)
async def test_a_chainlink_upkeep_runs_unmodified(scene, chain, contract, size):
    upkeep, data = await deploy(chain, contract), b"\x07" * size
    off_chain = contract == "SimulatedUpkeep"
    job_id = await scene.create(
        {"resolver_off_chain": off_chain},
        upkeep={"target": upkeep.address, "check_data": "0x" + data.hex()},
        gas=2_000_000,
        **({"keepers": [scene.wallet.address]} if off_chain else {}),
    )
    async with scene.keeper():
        await scene.says(f"Automation {job_id} is not running", "nothing to do")
        await upkeep.send("setNeeded", True)
        job = (await scene.reaches(job_id)).job
    assert await upkeep.read("lastData") == data
    assert await upkeep.read("lastCaller") == job.account


async def test_a_gelato_resolver_runs_unmodified_and_only_for_its_pinned_function(scene, chain):
    resolver = await deploy(chain, "Resolver", scene.counter.address)
    pinned = await resolver.read("selector")
    await resolver.send("setSelector", b"evil")
    check = {"checker": resolver.address, "function": "checker(uint256)", "args": [7]}
    job_id = await scene.create(
        {"resolver_selector": pinned}, resolver=check | {"target": scene.counter.address}
    )
    async with scene.keeper():
        await scene.says(f"Automation {job_id} is not running", "another function")
        await resolver.send("setSelector", pinned)
        await chain.advance(600)
        await scene.reaches(job_id)
    assert await scene.counter.read("count") == 7
