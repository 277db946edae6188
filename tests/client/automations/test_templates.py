"""Each file in examples/, against contracts with the real protocols' interfaces."""

from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest

from piecework import AsyncClient, AutomationRefused
from tests.client.automations.world import ALICE, BOB, DAY, ETH, HOUR, USDC, template
from tests.support.contracts import deploy


async def execute_error(keeper, automation):
    with pytest.raises(AutomationRefused) as caught:
        await keeper.execute(automation.id)
    return str(caught.value)


async def test_a_stop_loss_sells_on_a_fresh_low_price_and_never_far_under_it(
    world, chain, owner, keeper
):
    feed = await deploy(chain, "PriceFeed", 3_000 * 10**8)
    weth, router = await world.stand_in("Asset"), await world.stand_in("Router")
    await weth.send("mint", owner.address, 2 * ETH)
    await world.mint(router.address, 10_000 * USDC)
    parts = {"feed": feed, "token": weth, "proceeds": world.usdc, "router": router}
    job = await owner.create(template("stop-loss", stop="2500e8", amount=2, **parts))
    before = await world.tokens_of(owner.address)

    await feed.send("set", 2_500 * 10**8 + 1)
    assert "condition is false" in await execute_error(keeper, job)

    await feed.send("set", 2_500 * 10**8)
    await router.send("setRate", 2_475 * USDC)
    await chain.advance(2 * HOUR)
    assert "condition is false" in await execute_error(keeper, job)
    clauses = (await owner.check(job.id)).conditions[0].clauses
    assert [clause.holds for clause in clauses] == [True, True, False]

    await feed.send("set", 2_500 * 10**8)
    await router.send("setRate", 2_475 * USDC - 1)
    assert "Too little received" in await execute_error(keeper, job)
    assert (await owner.get(job.id)).runs == 0

    await router.send("setRate", 2_475 * USDC)
    done = await keeper.execute(job.id)
    assert done.status == "executed"
    unspent = job.budget - done.history[0].reward
    assert await world.tokens_of(owner.address) == before + 4_950 * USDC + unspent
    assert await weth.read("balanceOf", router.address) == 2 * ETH


async def test_a_recurring_swap_buys_once_an_interval_and_waits_out_a_bad_price(
    world, chain, owner, keeper
):
    weth, router = await world.stand_in("Asset"), await world.stand_in("Router")
    await weth.send("mint", router.address, ETH)
    fair = 4 * 10**26  # 0.04 for 100 USDC
    await router.send("setRate", fair)
    terms = {"total": 250, "amount_in": "100e6", "min_out": "0.04e18", "swaps": 2}
    job = await owner.create(
        template("recurring-swap", sell=world.usdc, buy=weth, router=router, **terms)
    )
    before = await world.tokens_of(owner.address)

    assert (await keeper.execute(job.id)).status == "pending"
    assert "due" in await execute_error(keeper, job)

    await chain.advance(7 * DAY)
    await router.send("setRate", fair - 1)
    assert "Too little received" in await execute_error(keeper, job)
    await router.send("setRate", fair)
    assert (await keeper.execute(job.id)).status == "executed"

    assert await weth.read("balanceOf", owner.address) == 8 * ETH // 100
    assert await world.tokens_of(owner.address) == before + 50 * USDC


async def test_rewards_are_claimed_swapped_and_deposited_together_or_not_at_all(
    world, owner, keeper
):
    reward, router = await world.stand_in("Asset"), await world.stand_in("Router")
    distributor = await world.stand_in("Distributor", reward.address)
    vault = await world.stand_in("Vault", world.usdc.address)
    await reward.send("mint", distributor.address, 100 * ETH)
    await world.mint(router.address, 1_000 * USDC)
    parts = {"distributor": distributor, "reward_token": reward, "router": router, "vault": vault}
    job = await owner.create(
        template("claim-swap-deposit", asset=world.usdc, at_least="10e18", min_rate="2e6", **parts)
    )
    assert job.account == await owner.account()

    await distributor.send("accrue", job.account, 10 * ETH - 1)
    assert "condition is false" in await execute_error(keeper, job)

    await distributor.send("accrue", job.account, 1)
    await router.send("setRate", 2 * USDC - 1)
    assert "Too little received" in await execute_error(keeper, job)
    assert await distributor.read("earned", job.account) == 10 * ETH

    await router.send("setRate", 3 * USDC)
    assert (await keeper.execute(job.id)).status == "pending"
    assert await world.tokens_of(vault.address) == 30 * USDC
    assert await vault.read("balanceOf", owner.address) == 15 * USDC


async def test_payroll_is_paid_at_nine_local_time_on_both_sides_of_a_clock_change(
    world, chain, owner, keeper
):
    year = datetime.fromtimestamp(await chain.now(), UTC).year + 1
    await world.move_to(int(datetime(year, 2, 20, tzinfo=UTC).timestamp()))
    pay = {"first": ALICE, "first_pay": "400e6", "second": BOB, "second_pay": "300e6"}
    job = await owner.create(
        template("payroll", token=world.usdc, total=1400, months=2, timezone="Europe/Berlin", **pay)
    )

    for month, hour_in_utc in ((3, 8), (4, 7)):
        due = datetime(year, month, 1, 9, tzinfo=ZoneInfo("Europe/Berlin"))
        assert due.astimezone(UTC).hour == hour_in_utc
        assert (await owner.get(job.id)).next_due == due.timestamp()
        await world.move_to(int(due.timestamp()) - 600)
        assert "due" in await execute_error(keeper, job)
        await chain.advance(600)
        done = await keeper.execute(job.id)

    assert done.status == "executed"
    assert [await world.tokens_of(who) for who in (ALICE, BOB)] == [800 * USDC, 600 * USDC]


async def test_a_wallet_is_topped_up_until_the_funds_are_gone(world, chain, owner, keeper):
    await chain.set_coin(ALICE, 5 * ETH // 100)
    job = await owner.create(template("top-up", wallet=ALICE, total="0.25"))
    assert "condition is false" in await execute_error(keeper, job)

    await chain.set_coin(ALICE, 4 * ETH // 100)
    await keeper.execute(job.id)
    assert await world.native_of(ALICE) == 20 * ETH // 100

    await chain.set_coin(ALICE, 0)
    await keeper.execute(job.id)
    assert await world.native_of(ALICE) == 9 * ETH // 100

    await chain.set_coin(ALICE, 0)
    assert "condition is false" in await execute_error(keeper, job)


async def test_a_payment_is_made_when_the_compute_job_settles(world, node, provider, owner, keeper):
    async with AsyncClient(node.deployment) as client:
        job_id = (await client.submit("chat", "Hello")).job_id
    terms = {"job": job_id, "payee": ALICE, "token": world.usdc, "amount": "2.5"}
    job = await owner.create(template("pay-on-settlement", **terms))

    await provider.claim(job_id)
    assert "condition is false" in await execute_error(keeper, job)

    await provider.settle(job_id)
    assert (await keeper.execute(job.id)).status == "executed"
    assert await world.tokens_of(ALICE) == 2_500_000
