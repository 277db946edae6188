"""The gas budget's arithmetic, on a real database and a clock that the test gives."""

from contextlib import closing

import pytest
from sqlalchemy import func, insert, select

from piecework.node.db.database import Database, sqlite_url
from piecework.node.market.tables import owner_totals
from piecework.node.relay import outbox_queries
from piecework.node.relay.gas_estimates import GAS, SPONSORED_GAS, overruns
from piecework.node.relay.outbox_queries import Operation, OutboxEntry
from piecework.node.sponsorship import sponsored_gas_queries
from piecework.node.sponsorship.sponsored_gas_queries import (
    CREDIT_FOR_A_JOB,
    DAY,
    Denial,
    GasBudget,
    GasCharge,
)
from piecework.node.sponsorship.tables import gas_advances

NOW = 10 * DAY
# Nine orders in all, and three for a wallet.
BUDGET = GasBudget(in_all=9 * SPONSORED_GAS["post"], for_a_wallet=3 * SPONSORED_GAS["post"])


@pytest.fixture
async def database(database_url, tmp_path):
    with closing(Database(database_url or sqlite_url(tmp_path / "node.db"))) as database:
        await database.open(1, "0xa")
        yield database


def orders(wallet, count, first=0):
    return [
        GasCharge(wallet, SPONSORED_GAS["post"], f"{wallet} {n}")
        for n in range(first, first + count)
    ]


async def denials(database, wanted, now=NOW):
    answers = await database.write(sponsored_gas_queries.draw, wanted, BUDGET, now)
    return [answer if isinstance(answer, Denial) else None for answer in answers]


async def exhaust(database, now=NOW):
    await denials(database, [order for n in range(9) for order in orders(f"sybil {n}", 1)], now)
    assert await denials(database, orders("newcomer", 1), now) == [Denial.COMMON]


async def settle(database, wallet, jobs):
    totals = {"owner": wallet, "model_id": 1, "jobs": jobs, "completed": jobs, "escrowed": 0}
    await database.write(lambda db: db.execute(insert(owner_totals), totals))


async def test_a_wallet_has_its_share_and_all_wallets_the_budget_for_a_day(database):
    assert await denials(database, orders("a", 4)) == [None] * 3 + [Denial.WALLET]
    assert await denials(database, orders("b", 3) + orders("c", 3)) == [None] * 6
    assert await denials(database, orders("d", 1), NOW + DAY - 1) == [Denial.COMMON]
    assert await denials(database, orders("a", 3, 10), NOW + DAY) == [None] * 3


async def test_a_claim_repays_its_order(database):
    await denials(database, orders("a", 3))
    await database.write(sponsored_gas_queries.repay, ["a 0", "no such job"])
    assert await denials(database, orders("a", 2, 3)) == [None, Denial.WALLET]


@pytest.mark.both_databases
async def test_credit_serves_past_the_budget_and_what_is_lost_of_it_never_returns(database):
    assert SPONSORED_GAS["post"] == CREDIT_FOR_A_JOB
    await settle(database, "regular", 2)
    await exhaust(database)
    assert await denials(database, orders("regular", 3)) == [None, None, Denial.COMMON]
    await database.write(sponsored_gas_queries.repay, ["regular 0"])
    for later in (NOW + 3 * DAY, NOW + 6 * DAY):
        await database.write(sponsored_gas_queries.tidy, later)
    assert await database.read(lambda db: db.scalar(select(func.count(gas_advances.c.id)))) == 1
    await exhaust(database, later)
    assert await denials(database, orders("regular", 2, 5), later) == [None, Denial.COMMON]


@pytest.mark.both_databases
async def test_an_exemption_serves_once(database):
    await exhaust(database)
    cancels = [GasCharge("a", GAS["cancel"], exemption=job) for job in ("job", "job", None)]
    assert await denials(database, cancels) == [None, Denial.COMMON, Denial.COMMON]
    assert await denials(database, cancels[:1]) == [Denial.COMMON]


@pytest.mark.both_databases
async def test_a_partial_withdrawals_exemption_is_saved_for_need_and_time_does_not_renew_it(
    database,
):
    part = [GasCharge("a", 1, exemption=sponsored_gas_queries.partial_withdrawal("a"))]
    assert await denials(database, part) == [None]
    await database.write(sponsored_gas_queries.charge, [GasCharge("b", BUDGET.in_all)], NOW)
    assert await denials(database, part * 2) == [None, Denial.COMMON]
    await database.write(sponsored_gas_queries.tidy, later := NOW + 3 * DAY)
    await exhaust(database, later)
    assert await denials(database, part, later) == [Denial.COMMON]


@pytest.mark.both_databases
async def test_an_overrun_takes_credit_first_and_then_the_common_budget(database):
    await settle(database, "regular", 1)
    await database.write(
        sponsored_gas_queries.charge, [GasCharge("regular", CREDIT_FOR_A_JOB - 1)], NOW
    )
    credit = await database.read(sponsored_gas_queries.credit_left, {"regular", "new"})
    assert (credit["regular"], credit["new"]) == (1, 0)
    await database.write(sponsored_gas_queries.charge, [GasCharge("regular", 8)], NOW)
    assert not +await database.read(sponsored_gas_queries.credit_left, {"regular"})
    assert await database.read(sponsored_gas_queries.spent, NOW) == 7


@pytest.mark.both_databases
async def test_a_rejected_repeat_does_not_bring_back_the_charge_of_what_was_mined(database):
    deposit = GasCharge("a", 7, operation="deposit")
    for landed, refused in ((["deposit"], []), ([], ["deposit"])):
        await denials(database, [deposit])
        await database.write(sponsored_gas_queries.close, landed, refused)
        assert await database.read(sponsored_gas_queries.spent, NOW) == 7


@pytest.mark.both_databases
async def test_a_charge_whose_operation_was_never_queued_comes_back_after_an_hour(database):
    await denials(
        database, [GasCharge("a", 1, operation="queued"), GasCharge("a", 2, operation="lost")]
    )
    await database.write(
        outbox_queries.add, [OutboxEntry("queued", 0, Operation("reclaim", (bytes(32),)))]
    )
    for later, left in ((3_600, 3), (3_601, 1)):
        await database.write(sponsored_gas_queries.tidy, NOW + later)
        assert await database.read(sponsored_gas_queries.spent, NOW) == left


@pytest.mark.both_databases
async def test_what_is_under_way_counts_as_waste_and_stays_so_only_if_it_fails(database):
    async def admitted(*wallets):
        wanted = [GasCharge(wallet, 10, operation=wallet) for wallet in wallets]
        ids = await database.write(sponsored_gas_queries.draw_as_waste, wanted, 200, NOW)
        return [row_id is not None for row_id in ids]

    await settle(database, "regular", 2)
    assert await admitted(*"aaa") == [True, True, False]
    assert await admitted("a", *map(str, range(19))) == [False, *[True] * 18, False]
    assert await admitted(*["regular"] * 3) == [True, True, False]

    for gas, operation in ((3, "a"), (40, "a sponsored one")):
        await database.write(sponsored_gas_queries.charge, [GasCharge("a", gas)], NOW, [operation])
    await database.write(sponsored_gas_queries.close, [], ["a", "regular", *map(str, range(18))])
    assert await database.read(sponsored_gas_queries.wasted, NOW) == 3


def test_only_waste_and_what_a_payer_made_costly_is_an_overrun():
    claims = [Operation("claim", (bytes([n]) * 32, 0, b"")) for n in range(2)]
    second = "0x" + "01" * 32
    assert overruns(claims, 2 * GAS["claim"], ()) == []
    assert overruns(claims, 2_000, {1}) == [GasCharge("", 1_000, concerns=second)]
    assert overruns(claims[1:], GAS["claim"] + 5, ()) == [GasCharge("", 5, concerns=second)]
    assert overruns([Operation("submitAndSettle", (bytes(32),))], 10**7, ()) == []
