"""The spending limits, changing fees, and the prepaid balance."""

import asyncio
from decimal import Decimal

import pytest

from piecework import (
    InsufficientFunds,
    InvalidInput,
    SpendingLimit,
    Submitted,
    format_amount,
)
from piecework.client.settings import resolve_config
from piecework.protocol.money import Fees
from tests.client.answers import echo


@pytest.fixture
async def escrow(client, provider):
    return (await client.prepare("chat", "hi")).escrow


def tokens(atomic):
    return format_amount(atomic, 6)


async def test_a_job_may_reach_its_limit_and_not_pass_it(new_client, escrow, wire):
    with pytest.raises(SpendingLimit, match="PIECEWORK_MAX_JOB_COST"):
        await new_client(max_job_cost=tokens(escrow - 1)).submit("chat", "hi")
    assert wire.ops() == []
    assert (await new_client(max_job_cost=tokens(escrow)).submit("chat", "hi")).escrow == escrow


@pytest.mark.parametrize(
    ("gas_fee", "cause"),
    [(1_000_000, "gas fee alone is 1 a job"), (999_999, "0.999999 is the deployment's gas fee")],
)
async def test_a_job_that_is_too_expensive_for_its_gas_fee_says_so(
    client, node, provider, gas_fee, cause
):
    await node.curate("job_registry", "setFees", 100, gas_fee)
    with pytest.raises(SpendingLimit, match=f"{cause}.*PIECEWORK_MAX_JOB_COST") as refused:
        await client.submit("chat", "hi")
    assert "output tokens" not in str(refused.value)


async def test_concurrent_jobs_cannot_pass_the_total_and_a_refund_makes_room(new_client, escrow):
    client = new_client(max_total_cost=Decimal(tokens(3 * escrow)))
    outcomes = await asyncio.gather(
        *(client.submit("chat", "hi") for _ in range(5)), return_exceptions=True
    )
    assert [type(outcome) for outcome in outcomes] == 3 * [Submitted] + 2 * [SpendingLimit]

    for _ in range(2):
        await client.cancel(outcomes[0].job_id)
    assert client.spent == 2 * escrow
    await client.submit("chat", "hi")


async def test_limits_come_from_the_environment_unless_given(new_client, escrow, monkeypatch):
    monkeypatch.setenv("PIECEWORK_MAX_TOTAL_COST", "0")
    with pytest.raises(SpendingLimit, match="PIECEWORK_MAX_TOTAL_COST"):
        await new_client().submit("chat", "hi")
    await new_client(max_total_cost="1").submit("chat", "hi")

    monkeypatch.setenv("PIECEWORK_MAX_JOB_COST", "1,5")
    with pytest.raises(InvalidInput, match="PIECEWORK_MAX_JOB_COST: An amount is written"):
        await new_client().connect()


async def test_the_default_total_admits_1000_jobs_on_the_development_chain_alone(client, node):
    info, settings = await client.connect(), resolve_config(node.deployment, {})
    for chain_id, jobs in ((info.chain_id, 1000), (1, 10)):
        budget = settings.limiter_for(info.model_copy(update={"chain_id": chain_id}))
        for n in range(jobs):
            budget.reserve(str(n), 10**6, Fees(0, 0))
        with pytest.raises(SpendingLimit):
            budget.reserve("one more", 1, Fees(0, 0))


async def test_a_misspelt_limit_is_rejected(new_client):
    with pytest.raises(TypeError, match="no option 'max_cost'"):
        new_client(max_cost="0.1")


@pytest.mark.parametrize("prepaid", [False, True])
async def test_a_change_of_fees_is_signed_again_within_the_limit(
    new_client, provider, node, prepaid
):
    client = new_client(prepaid=prepaid)
    await client.deposit("1")
    affordable, too_dear = [await client.prepare("chat", "hi") for _ in "ab"]

    await node.curate("job_registry", "setFees", 100, 40_000)
    assert (await client.post(affordable)).escrow == affordable.escrow + 10_000 == client.spent

    await node.curate("job_registry", "setFees", 100, 1_000_000)
    with pytest.raises(SpendingLimit):
        await client.post(too_dear)
    assert client.spent == affordable.escrow + 10_000


async def test_a_prepaid_job_draws_on_the_balance_and_the_rest_comes_back(new_client, provider):
    client = new_client(prepaid=True)
    start = await client.balances()
    funded = await client.deposit("2.5")
    assert (funded.prepaid, start.wallet - funded.wallet) == (2_500_000, 2_500_000)

    async with provider.serving(echo):
        result = await client.run("chat", "hi")
    still_open = await client.submit("chat", "hi")
    left = await client.withdraw()
    assert left.prepaid == still_open.escrow
    assert left.wallet == start.wallet - result.cost - still_open.escrow


async def test_a_withdrawal_goes_where_it_is_told_and_never_to_a_contract(client, chain):
    friend = (await chain.new_wallet()).address
    await client.deposit("1")
    with pytest.raises(InvalidInput, match="are lost"):
        await client.withdraw("1", to=chain.contracts.usdc.address)
    with pytest.raises(InsufficientFunds, match=r"holds 1, which is less than 1\.000001"):
        await client.withdraw("1.000001")

    await asyncio.gather(*(client.withdraw("0.5", to=friend) for _ in range(2)))
    assert await chain.contracts.usdc.read("balanceOf", friend) == 1_000_000
    with pytest.raises(InsufficientFunds, match="no free prepaid balance"):
        await client.withdraw()


async def test_an_amount_is_exact_or_rejected(client):
    refusals = {
        0.1: "as a string",
        5: "as a string",
        "0": "more than zero",
        "-1": "whole tokens",
        "0.0000001": "6 decimal places",
        Decimal("NaN"): "whole tokens",
    }
    for amount, reason in refusals.items():
        with pytest.raises(InvalidInput, match=reason):
            await client.deposit(amount)
    with pytest.raises(InsufficientFunds):
        await client.deposit("10000.000001")
    assert (await client.deposit(Decimal("1E+4"))).wallet == 0
