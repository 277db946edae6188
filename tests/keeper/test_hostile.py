"""Jobs that try to slow, stop or bleed a keeper."""

import json
import random
from dataclasses import replace

import pytest

from piecework.automation.state import AutomationStatus
from piecework.keeper.settings import DEFAULT_LIMIT
from tests.keeper.scene import DAY, TREACHEROUS, soon
from tests.support.contracts import deploy
from tests.support.proxy import rpc_error

HEADER = 64


@pytest.fixture
async def treacherous(scene, chain, proxy):
    """Jobs that can tell a simulation from a transaction, by an endpoint that prices no call."""

    async def unpriced(request):
        request.params[0] = {k: v for k, v in request.params[0].items() if "Fee" not in k}
        return await request.forward()

    proxy.on("eth_call", unpriced)
    chain.deployment.rpc_url = proxy.url
    address = (await deploy(chain, TREACHEROUS)).address
    ready = {"read": address, "function": "ready()(bool)"}
    act = {"to": address, "function": "act()"}
    return {
        "a read": {"vars": {"ready": ready, "price": scene.price}, "when": "ready and price < 200"},
        "a retried call": {
            "calls": [act],
            "on_failure": "retry",
            "gas": 5_000_000,
            **scene.when_price_below(200),
        },
        "a paid call": {
            "calls": [act],
            "gas": 5_000_000,
            "runs": 9,
            "every": "1s",
            "on_failure": "fail",
            "max_failures": 9,
        },
    }


def debts(scene):
    saved = json.loads((scene.folder / scene.wallet.address / "state.json").read_text())
    return {int(job_id): debt for job_id, debt in saved["spending"]["debts"].items()}


async def test_garbage_definitions_are_named_evicted_and_no_obstacle(scene, chain):
    sound, rng = await scene.compile(duration="1d"), random.Random(1)
    bodies = [rng.randbytes(size) for size in (40, 400, 8_000)]
    jobs = [
        replace(sound, definition=sound.definition[:HEADER] + body, metadata=body)
        for body in bodies
    ]
    ids = await scene.submit(*map(scene.creation, jobs))
    async with scene.keeper():
        await scene.turn()
        await soon(lambda: len(scene.said("its definition cannot be read")) == len(ids))
        await chain.advance(DAY + 1)
        for job_id in ids:
            await scene.reaches(job_id, AutomationStatus.EVICTED)


async def test_a_read_that_burns_gas_is_not_made_for_each_block(scene, chain, proxy):
    hostile = await deploy(chain, "Hostile")
    burn = {"read": hostile.address, "function": "burn()(uint256)", "gas": 10_000_000}
    await chain.rpc.call("anvil_setBlockTimestampInterval", 0)
    job_id = await scene.create(vars={"x": burn}, when="x > 0")
    async with scene.keeper(rpc_url=proxy.url):
        await scene.says(f"Automation {job_id} is not running: the read x reverts")
        for _ in range(3):
            await scene.turn()
    assert sum(hostile.address[2:] in str(request.params) for request in proxy.requests) == 1


@pytest.mark.parametrize("trick", ["a read", "a retried call"])
async def test_a_job_that_fails_only_on_chain_is_tried_ever_more_rarely(
    scene, chain, treacherous, trick
):
    await scene.feed.send("set", 200)
    hostile = await scene.create(**treacherous[trick])
    honest = await scene.create(**scene.when_price_below(200))
    await chain.rpc.call("anvil_setBlockTimestampInterval", 0)
    async with scene.keeper():
        await soon(lambda: len(scene.said("its condition is false")) == 2)
        await scene.feed.send("set", 100)
        # In the same transaction, which has room for all that the other burns.
        first = (await scene.reaches(honest)).runs[0].tx_hash
        await scene.says("Lost", first)
        rests = []
        for losses in (1, 2, 3):
            await soon(lambda n=losses: debts(scene)[hostile]["losses"] == n)
            rests.append(debts(scene)[hostile]["rests_until"] - await chain.now())
            await scene.turn()
            assert debts(scene)[hostile]["losses"] == losses
            await scene.pass_time(rests[-1])
    assert rests == [1, 8, 64]
    assert list(debts(scene)) == [hostile]
    assert scene.said(f"Automation {hostile} is not running: it has cost this keeper gas")


async def test_a_retried_job_that_is_front_run_backs_off_only_briefly(scene, chain, proxy):
    async def sandwich(request):
        sent = await scene.sent_by(scene.wallet)

        async def is_mined():
            return await scene.sent_by(scene.wallet) > sent

        await scene.counter.send("setBroken", True)
        answer = await request.forward()
        await soon(is_mined)
        await scene.counter.send("setBroken", False)
        raced.append(sent)
        return answer

    raced = []
    job_id = await scene.create(on_failure="retry")
    await chain.rpc.call("anvil_setBlockTimestampInterval", 0)
    proxy.on("eth_sendRawTransaction", sandwich)
    async with scene.keeper(rpc_url=proxy.url):
        for races, rest in enumerate((1, 2, 4), start=1):
            await soon(lambda n=races: len(scene.said("Lost")) == len(raced) == n)
            assert debts(scene)[job_id]["rests_until"] - await chain.now() == rest
            if races == 3:
                proxy.heal()
            await scene.pass_time(rest)
        await scene.reaches(job_id)


async def test_a_paid_run_that_burns_far_more_than_it_pays_backs_off_for_a_day(
    scene, chain, treacherous
):
    settings = {"coin_price": 100 * 10**6, "loss_limit": 10**15}
    hostile = await scene.create(reward="0.1", **treacherous["a paid call"])
    async with scene.keeper(**settings):
        await scene.says("Lost")
    await chain.advance(DAY // 2)
    async with scene.keeper(**settings):
        # Its loss alone is past the limit, and still a stranger's job with a read is run.
        await scene.reaches(await scene.create(reward="1", **scene.when_price_below(500)))
    assert (await scene.job(hostile)).runs == 1


async def test_five_such_jobs_make_it_take_only_work_that_cannot_lose(scene, chain, treacherous):
    await chain.advance(3_600 - await chain.now() % 3_600)
    async with scene.keeper(coin_price=100 * 10**6, loss_limit=10**15):
        for losses in range(1, 6):
            await scene.create(reward="1", **treacherous["a retried call"])
            await soon(lambda n=losses: len(scene.said("Lost")) == n)
        sixth = await scene.create(reward="1", **treacherous["a retried call"])
        await scene.says(f"Automation {sixth} is not running", "--loss-limit")
        await scene.turn()
    assert len(scene.said("Lost")) == 5


@pytest.mark.parametrize("excess", [0, 1])
async def test_jobs_with_a_good_record_run_until_ten_times_the_limit_is_lost(scene, chain, excess):
    await chain.advance(3_600 - await chain.now() % 3_600)
    known = await scene.create(runs=2, every="10m", **scene.when_price_below(500))
    async with scene.keeper():
        await scene.says(f"Ran automation {known}")
    path = scene.folder / scene.wallet.address / "state.json"
    saved = json.loads(path.read_text())
    saved["spending"]["losses"]["hours"] = {await chain.now() // 3_600: 10 * DEFAULT_LIMIT + excess}
    path.write_text(json.dumps(saved))

    await chain.advance(600)
    async with scene.keeper(loss_limit=DEFAULT_LIMIT):
        if excess:
            await scene.says(f"Automation {known} is not running", "--loss-limit")
            await scene.turn()
            await chain.advance(3_600)
        await scene.reaches(known)


async def test_the_loss_limit_holds_back_no_run_while_nothing_is_lost(scene, chain):
    """Each has so much gas that it is sent alone, and could lose over a quarter of the limit."""
    await scene.feed.send("set", 200)
    ids = [await scene.create(gas=8_000_000, **scene.when_price_below(200)) for _ in range(6)]
    await chain.set_base_fee(10**10)

    async def all_are_sent():
        return await scene.pool() == len(ids)

    async with scene.keeper(loss_limit=DEFAULT_LIMIT):
        await soon(lambda: len(scene.said("its condition is false")) == len(ids))
        await scene.quietly_set_price(100)
        await soon(all_are_sent)
        await chain.automine(True)
        await chain.mine()
        for job_id in ids:
            await scene.reaches(job_id)


async def test_a_job_whose_gas_the_wallet_cannot_cover_holds_up_no_other(scene, chain):
    await chain.set_coin(scene.wallet.address, 2 * 10**16)
    greedy = await scene.create(gas=11_000_000)
    async with scene.keeper():
        await scene.says(f"Automation {greedy} is not running", "too little of the native currency")
        await scene.turn()


@pytest.mark.parametrize("part", ["its read", "its call"])
async def test_a_job_on_which_the_endpoint_runs_out_of_time_holds_up_no_other(
    scene, chain, proxy, part
):
    slow = (await deploy(chain, "Counter")).address

    async def times_out(request):
        if slow[2:] in request.params[0]["data"]:
            return rpc_error("execution aborted (timeout = 5s)")
        return await request.forward()

    count = {"read": slow, "function": "count()(uint256)"}
    keys = {
        "its read": {"vars": {"count": count}, "when": "count == 0"},
        "its call": {"calls": [{"to": slow, "function": "increment()"}]},
    }
    honest = scene.when_price_below(200) if part == "its read" else {}
    first, hostile, last = [await scene.create(**each) for each in (honest, keys[part], honest)]
    proxy.on("eth_call", times_out)
    async with scene.keeper(rpc_url=proxy.url):
        await scene.reaches(first)
        await scene.reaches(last)
        await scene.says(f"Automation {hostile} is not running")
        proxy.heal()
        await chain.advance(600)
        await scene.reaches(hostile)
