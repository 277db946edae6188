"""The profit rule, unpaid work and its limit."""

import secrets

import pytest

from piecework.automation.state import AutomationStatus, EndCause
from piecework.chain.tx.costs import ARBITRUM_GAS_INFO, OP_GAS_PRICE_ORACLE, current_prices
from piecework.chain.tx.policy import DEFAULT_POLICY
from piecework.conditions import SealedOrder
from piecework.keeper import Keeper
from piecework.protocol import jobs
from piecework.protocol.errors import InvalidInput
from piecework.protocol.ids import job_id_of
from piecework.protocol.signing import Domains
from tests.keeper.scene import DAY, HERE, soon
from tests.support.contracts import deploy
from tests.support.proxy import answer, rpc_error

# anvil asks for a tip of 1 gwei, so a run costs between 0.0001 and 0.001 of the coin.
COIN_PRICE = 1_000 * 10**6
SLA = 3_600


async def test_off_the_development_chain_it_will_not_guess_the_eth_price(scene, chain):
    elsewhere = chain.deployment.model_copy(update={"chain_id": 8453})
    with pytest.raises(InvalidInput, match="--coin-price"):
        Keeper(elsewhere, scene.wallet, scene.folder)


async def test_a_run_is_priced_with_the_capped_tip(scene, proxy, monkeypatch):
    monkeypatch.setenv("PIECEWORK_MAX_PRIORITY_FEE_PER_GAS", "1gwei")
    proxy.on("eth_maxPriorityFeePerGas", answer(hex(1_000 * 10**9)))
    job_id = await scene.create(reward="1")
    async with scene.keeper(rpc_url=proxy.url, coin_price=COIN_PRICE):
        await scene.reaches(job_id)
    assert not scene.said("does not cover its gas")


async def test_on_another_chain_a_timer_wakes_it_with_no_block_and_no_clock_moved(scene, chain):
    job_id = await scene.create(reward="1", start=await chain.now() + 2)
    development, wallet = chain.deployment.chain_id, await chain.new_wallet(coin=True)
    chain.deployment.chain_id = 8453
    await chain.rpc.call("anvil_setChainId", 8453)
    try:
        async with scene.keeper(wallet, coin_price=COIN_PRICE):
            await scene.reaches(job_id)
    finally:
        await chain.rpc.call("anvil_setChainId", development)


async def test_a_job_runs_only_if_its_reward_covers_its_gas(scene):
    cheap, fair = await scene.create(reward="0.01"), await scene.create(reward="1")
    async with scene.keeper(coin_price=COIN_PRICE):
        await scene.reaches(fair)
        await scene.says(f"Automation {cheap} is not running: its reward does not cover its gas")
    assert (await scene.job(cheap)).runs == 0


async def test_a_reward_that_rises_with_the_base_fee_still_runs_in_a_spike(scene, chain):
    flat = await scene.create(reward="1")
    rising = await scene.create(reward={"min": "1", "max": "500", "at_basefee": 10**9})
    await chain.rpc.call("anvil_setNextBlockBaseFeePerGas", hex(100 * 10**9))
    await chain.mine()
    async with scene.keeper(coin_price=COIN_PRICE):
        assert (await scene.reaches(rising)).runs[0].reward > 50 * 10**6
        await scene.says(f"Automation {flat} is not running: its reward does not cover")


@pytest.mark.parametrize(
    "address", [OP_GAS_PRICE_ORACLE, ARBITRUM_GAS_INFO], ids=["OP", "Arbitrum"]
)
async def test_a_rollups_charge_for_data_is_counted(scene, chain, address):
    oracle = await deploy(chain, HERE / "RollupPrices.vy")
    code = await chain.rpc.call("eth_getCode", oracle.address, "latest")
    await chain.rpc.call("anvil_setCode", address, code)
    prices = await current_prices(chain.rpc, DEFAULT_POLICY)
    assert (prices.per_transaction, prices.per_byte) == (10**15, 10**13)

    enough_without_it = await scene.create(reward="1")
    async with scene.keeper(coin_price=COIN_PRICE):
        await scene.says(f"Automation {enough_without_it} is not running: its reward does not")
        await scene.turn()

    covers_only_gas = await chain.new_wallet()
    await chain.set_coin(covers_only_gas.address, 2 * prices.of_data(100))
    well_paid = await scene.create(reward="20", gas=100_000)
    async with scene.keeper(covers_only_gas, coin_price=COIN_PRICE):
        await scene.says(f"Automation {well_paid} is not running", "too little of the native")


async def test_an_empty_wallet_is_named_and_a_top_up_is_all_that_it_takes(scene, chain):
    wallet, job_id = await chain.new_wallet(), await scene.create()
    async with scene.keeper(wallet):
        await scene.says(wallet.address, "too little of the native currency")
        await chain.set_coin(wallet.address, 10**18)
        await chain.advance(60)
        await scene.reaches(job_id)


async def test_a_job_is_evicted_once_it_has_expired_and_not_before(scene, chain):
    job_id = await scene.create(duration="1d", **scene.when_price_below(0))
    async with scene.keeper():
        await chain.advance(DAY - 600)
        await scene.turn()
        assert not (await scene.job(job_id)).ended
        await chain.advance(601, mine=False)
        await scene.reaches(job_id, AutomationStatus.EVICTED)


async def test_a_job_whose_stop_when_holds_is_stopped_even_if_it_names_other_keepers(scene):
    keys = scene.when_price_below(0) | {"stop_when": "price > 200"}
    job_id = await scene.create(keepers=[scene.owner.address], **keys)
    async with scene.keeper():
        await scene.says(f"Automation {job_id} is not running")
        await scene.feed.send("set", 201)
        assert (
            await scene.reaches(job_id, AutomationStatus.CANCELLED)
        ).job.cause is EndCause.STOPPED


async def test_unpaid_work_stops_at_its_limit_across_restarts_and_resumes_a_day_on(scene, chain):
    settings = {"coin_price": COIN_PRICE, "unpaid_limit": 2 * 10**14}
    await chain.rpc.call("anvil_setNextBlockBaseFeePerGas", "0x1")
    never = scene.creation(await scene.compile(duration="10m", **scene.when_price_below(0)))
    ids = await scene.submit(*[never] * 6)
    await chain.advance(601)

    async def evicted():
        return sum([(await scene.job(job_id)).ended for job_id in ids])

    async def more_than(count):
        return await evicted() > count

    # There is room for about half, so restarts that forgot what was spent would evict them all.
    for _ in range(3):
        refusals = len(scene.said("is not being evicted", "--unpaid-limit"))
        async with scene.keeper(**settings):
            await soon(lambda n=refusals: len(scene.said("--unpaid-limit")) > n)
            await scene.turn()
    today = await evicted()
    assert 0 < today < len(ids)
    async with scene.keeper(**settings):
        await chain.advance(DAY + 3_600)
        await soon(lambda: more_than(today))


def order(now):
    return jobs.Order(secrets.token_bytes(32), 1, SLA, 10**6, 10**6, 10, 10, 0, now + 600)


async def claim(chain, job_id):
    registry, provider, now = (
        chain.contracts.job_registry,
        chain.wallet("provider"),
        await chain.now(),
    )
    domains = await domains_of(chain)
    signature = provider.sign(domains.claim(job_id, now))
    await chain.curate(registry.call("claim", job_id, now, signature))


async def domains_of(chain):
    at = chain.deployment.contracts
    addresses = (at.job_registry, at.provider_registry, at.ask_registry, at.usdc)
    return Domains(chain.deployment.chain_id, *addresses, "USDC", "2")


async def compute_job(chain, job_id):
    """Its state and why it ended."""
    return (await chain.contracts.job_registry.read("getJob", job_id))[4:6]


async def start_compute(scene, chain):
    """An automation that posts a compute job, and that job's id."""
    terms, salt = order(0), secrets.token_bytes(32)
    job = await scene.compile(
        {"orders": [SealedOrder(terms, "a-location", 10**5, 600)]},
        fund=[{"token": chain.deployment.contracts.usdc, "amount": "1"}],
        calls=[{"compute": {"model": "chat", "input": "Hello"}}],
        gas=1_000_000,
    )
    account = await scene.registry.read("accountOf", scene.owner.address, salt)
    compute_id = job_id_of(account, terms.c)
    (job_id,) = await scene.submit(scene.creation(job, salt, [compute_id]))
    return job_id, compute_id


async def is_swept(scene, job_id):
    job = await scene.job(job_id)
    left = await scene.chain.contracts.job_registry.read("balanceOf", job.account)
    return not job.awaits_sweep and left == 0


async def test_an_overdue_compute_job_is_reclaimed_and_what_is_left_goes_back(scene, chain):
    job_id, compute_id = await start_compute(scene, chain)
    async with scene.keeper():
        assert (await scene.reaches(job_id)).job.awaits_sweep
        await claim(chain, compute_id)
        await chain.advance(SLA - 600)
        await scene.turn()
        assert await compute_job(chain, compute_id) == (jobs.State.CLAIMED, jobs.Cause.NONE)
        assert not await is_swept(scene, job_id)

        await chain.advance(601, mine=False)
        await soon(lambda: is_swept(scene, job_id))
    assert await compute_job(chain, compute_id) == (jobs.State.CANCELLED, jobs.Cause.RECLAIMED)


async def test_more_overdue_jobs_than_the_endpoint_simulates_at_once_are_reclaimed(
    scene, chain, proxy
):
    async def one_at_most(request):
        named = sum(each[2:] in request.params[0]["data"] for _, each in started)
        return rpc_error("no") if named > 1 else await request.forward()

    providers, now = chain.contracts.provider_registry, await chain.now()
    signature = chain.wallet("provider").sign((await domains_of(chain)).request_capacity(64, now))
    await chain.curate(providers.call("requestCapacity", 64, now, signature))
    started = [await start_compute(scene, chain) for _ in range(2)]
    async with scene.keeper():
        for job_id, compute_id in started:
            await scene.reaches(job_id)
            await claim(chain, compute_id)
    await chain.advance(SLA + 1)
    proxy.on("eth_call", one_at_most)
    proxy.on("eth_estimateGas", one_at_most)
    async with scene.keeper(rpc_url=proxy.url):
        await soon(lambda: len(scene.said("Reclaimed overdue")) == len(started))
    for _, compute_id in started:
        assert await compute_job(chain, compute_id) == (jobs.State.CANCELLED, jobs.Cause.RECLAIMED)


async def test_what_is_left_goes_back_when_nobody_claims_the_compute_job(scene, chain):
    job_id, _ = await start_compute(scene, chain)
    async with scene.keeper():
        await scene.reaches(job_id)
    await chain.advance(601, mine=False)
    async with scene.keeper():
        await soon(lambda: is_swept(scene, job_id))


async def test_with_no_allowance_for_unpaid_work_nothing_is_reclaimed(scene, chain):
    job_id, compute_id = await start_compute(scene, chain)
    async with scene.keeper(unpaid_limit=0):
        await scene.reaches(job_id)
        await claim(chain, compute_id)
        await chain.advance(SLA + 1)
        await scene.says("Overdue compute jobs are left")
    assert await compute_job(chain, compute_id) == (jobs.State.CLAIMED, jobs.Cause.NONE)


async def test_a_frozen_keeper_goes_on_working_and_its_earnings_wait(scene, chain):
    await chain.curate(chain.contracts.usdc.call("blacklist", scene.wallet.address))
    async with scene.keeper():
        await scene.turn()
        await scene.says("earnings stay in the registry")
        await scene.turn()
    assert await scene.registry.read("balanceOf", scene.wallet.address) == 40 * 10**6
