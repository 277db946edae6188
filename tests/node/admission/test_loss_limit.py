"""The bound on what the relayer loses when the gas fee is below a job's gas."""

from decimal import Decimal

import pytest

from piecework.chain.tx.costs import WEI_PER_ETH
from piecework.chain.tx.transactions import native_balance
from piecework.node.relay import job_costs
from piecework.node.relay.job_costs import Costs
from tests.node.admission.test_sponsored_gas_queries import (
    DAY,
    NOW,
    database,  # noqa: F401
)
from tests.support.node import ok, refusal_of
from tests.support.writes import WritePath

TOO_LOW = (503, "gas_fee_too_low")
TOKEN, GAS_FEE = 10**6, 30_000


async def run_job(customer, provider):
    job_id = await customer.post()
    await provider.claim(job_id)
    await provider.settle(job_id)


async def test_jobs_that_lose_money_stop_at_the_limit_until_the_fee_covers_them(
    node, chain, customer, provider
):
    await node.restart(coin_price=3000)
    waiting, claimed = await customer.post(), await customer.post()
    ok(await customer.cancel(await customer.post()))
    assert await WritePath(node).loss_limit.daily_loss() == 0

    relayer = chain.wallet("relayer").address
    before = await native_balance(chain.rpc, relayer)
    await run_job(customer, provider)
    paid = before - await native_balance(chain.rpc, relayer)
    loss = -(-paid * 3000 * TOKEN // WEI_PER_ETH) - GAS_FEE
    assert await WritePath(node).loss_limit.daily_loss() == loss

    await node.restart(coin_price=3000, max_daily_loss=Decimal(loss + 1) / TOKEN)
    await provider.claim(claimed)
    refused = await customer.submit(await customer.order())
    assert (refusal_of(refused), "gas fee of 0.03 is below" in refused.text) == (TOO_LOW, True)
    await provider.settle(claimed)

    await node.curate("job_registry", "setFees", 100, 10 * TOKEN)
    assert refusal_of(await provider.send(await provider.claim_op(waiting))) == TOO_LOW
    await run_job(customer, provider)
    ok(await customer.cancel(waiting))


async def test_with_no_price_a_fee_of_zero_loses_no_more_than_the_gas_budget(
    node, customer, provider
):
    await node.curate("job_registry", "setFees", 100, 0)
    await node.restart(max_unpaid_gas=600_000)
    for _ in range(2):
        await run_job(customer, provider)
    refused = await customer.submit(await customer.order())
    assert (refusal_of(refused), "assumed price" in refused.text) == (TOO_LOW, True)


@pytest.mark.both_databases
async def test_costs_add_up_and_count_for_a_day(database):  # noqa: F811
    for at in (NOW, NOW + 1, NOW + 3_600):
        await database.write(job_costs.add, Costs(1, 10**20), ["no such job"], at)
    for later, count in ((DAY + 3_599, 3), (DAY + 3_600, 1), (DAY + 7_200, 0)):
        assert await database.read(job_costs.last_day, NOW + later) == (count, count * 10**20, 0)
