"""Settle, fail, reclaim and cancel: who may, when, and where the money goes."""

import pytest

from tests.contracts.evm import now, refused, warp
from tests.contracts.market import (
    ALICE,
    BOB,
    CANCELLED,
    CAP,
    CURATION,
    ESCROW,
    FEE,
    GAS_FEE,
    NEW_KEY,
    NO_JOB,
    OPERATOR,
    RESULT,
    RIVAL,
    SETTLED,
    SLA,
    STRANGER,
    TREASURY,
)

# Settling the default order at 200 units charges 4,000, with a fee of 40.
SETTLED_WALLETS = (-4040 - GAS_FEE, 4000, 40 + GAS_FEE, 0)
REFUNDED_WALLETS = (-GAS_FEE, 0, GAS_FEE, 0)


def end(market, job_id, way):
    if way == "reclaim":
        warp(now() + SLA + 1)
        market.jobs.reclaim(job_id)
    else:
        getattr(market, way)(job_id)


@pytest.mark.parametrize("located", [True, False], ids=["LocatedSettle", "Settle"])
def test_settling_pays_for_the_work_and_refunds_the_rest(market, located):
    job_id = market.claimed()
    market.settle(job_id, located=located)

    facts = {"jobId": job_id, "completionTok": 200, "fee": 40, "resultCid": RESULT}
    assert market.jobs.logs == [("Settled", facts)]
    job = market.job(job_id)
    assert (job.state, job.endedBecause, job.completionTok, job.resultCid) == (
        SETTLED,
        1,
        200,
        RESULT,
    )
    assert market.wallets() == SETTLED_WALLETS
    assert (market.providers.reputationOf(1), market.jobs.activeJobs(1)) == (505, 0)
    assert market.jobs.capOf(job_id) == CAP


@pytest.mark.parametrize("units", [500, 501, 2**32 - 1])
def test_a_provider_cannot_charge_past_the_cap(market, units):
    job_id = market.claimed()
    market.settle(job_id, units=units)

    assert market.jobs.logged("Settled")[0]["completionTok"] == 500
    assert market.job(job_id).completionTok == 500
    assert market.wallets() == (-ESCROW, CAP, FEE + GAS_FEE, 0)


@pytest.mark.parametrize(
    ("rate_in", "charge", "fee"),
    [(0, 1, 0), (1, 1, 0), (99_000_000, 99, 0), (99_000_001, 100, 1), (199_000_000, 199, 1)],
)
def test_a_charge_rounds_up_to_at_least_one_and_a_fee_rounds_down(market, rate_in, charge, fee):
    market.set_fees(100, 0)
    market.settle(market.claimed(rateIn=rate_in, unitsIn=1), units=0)
    assert market.wallets() == (-charge - fee, charge, fee, 0)


def test_settle_refuses_in_order(market):
    overdue = market.claimed()
    warp(now() + SLA + 1)
    waiting, held, stale = market.post(), market.claimed(), now() - 601

    for error, job_id, key, at in (
        ("NotClaimed", NO_JOB, RIVAL, stale),
        ("NotClaimed", waiting, RIVAL, stale),
        ("NotTheClaimant", overdue, RIVAL, stale),
        ("SlaExpired", overdue, OPERATOR, stale),
        ("StaleOp", held, OPERATOR, stale),
        ("EmptyResultCid", held, OPERATOR, now()),
    ):
        line = market.settle_line(job_id, key, at, cid=b"")
        with refused(error):
            market.jobs.submitAndSettle(*line)
        assert market.names(market.batch("settleMany", [line])) == [error]


def test_a_relayer_can_change_neither_the_count_nor_a_signed_location(market):
    job_id = market.claimed()
    *_, at, located = market.settle_line(job_id)
    *_, plain = market.settle_line(job_id, located=False)

    for units, cid, sig in ((200, b"junk", located), (201, RESULT, located), (201, RESULT, plain)):
        with refused("NotTheClaimant"):
            market.jobs.submitAndSettle(job_id, units, cid, at, sig)


def test_the_deadline_is_the_last_second_to_settle_and_too_early_to_reclaim(market):
    on_time, late = market.claimed(), market.claimed()
    warp(now() + SLA)
    market.settle(on_time)
    with refused("SlaNotExpired"):
        market.jobs.reclaim(late)

    warp(now() + 1)
    with refused("SlaExpired"):
        market.settle(late)
    market.jobs.reclaim(late)
    assert (market.status(on_time), market.status(late)) == ((SETTLED, 1), (CANCELLED, 4))


@pytest.mark.parametrize(("after", "reputation"), [(300, 500), (301, 460), (SLA + 1, 460)])
def test_a_fail_refunds_all_but_the_gas_fee_and_is_free_within_the_grace(market, after, reputation):
    job_id = market.claimed()
    warp(now() + after)
    market.fail(job_id, at=now() - 300)  # An early date does not help: the landing counts.

    assert market.jobs.logs == [("Ended", {"jobId": job_id, "cause": 3})]
    assert len(market.providers.logs_in(market.jobs.computation)) == (reputation != 500)
    assert market.status(job_id) == (CANCELLED, 3)
    assert market.wallets() == REFUNDED_WALLETS
    assert (market.providers.reputationOf(1), market.jobs.activeJobs(1)) == (reputation, 0)


def test_fail_refuses_in_order(market):
    waiting, held, stale = market.post(), market.claimed(), now() - 601
    for error, job_id, key in (
        ("NotClaimed", NO_JOB, RIVAL),
        ("NotClaimed", waiting, RIVAL),
        ("NotTheClaimant", held, RIVAL),
        ("NotTheClaimant", held, ALICE),
        ("StaleOp", held, OPERATOR),
    ):
        with refused(error):
            market.fail(job_id, key, stale)


def test_anyone_can_reclaim_which_refunds_all_but_the_gas_fee(market):
    job_id, waiting = market.claimed(), market.post()
    end(market, job_id, "reclaim")

    assert market.jobs.logs == [("Ended", {"jobId": job_id, "cause": 4})]
    assert market.wallets() == REFUNDED_WALLETS
    assert (market.providers.reputationOf(1), market.jobs.activeJobs(1)) == (460, 0)
    for unclaimed in (waiting, NO_JOB):
        with refused("NotClaimed"):
            market.jobs.reclaim(unclaimed)


@pytest.mark.parametrize("expired", [False, True])
def test_an_owner_cancels_an_open_job_even_after_its_expiry(market, expired):
    job_id = market.post()
    warp(market.job(job_id).expiresAt + expired)
    market.cancel(job_id)

    assert market.jobs.logs == [("Ended", {"jobId": job_id, "cause": 2})]
    assert market.status(job_id) == (CANCELLED, 2)
    assert (market.wallets(), market.jobs.capOf(job_id)) == ((0, 0, 0, 0), 0)


def test_cancel_refuses_in_order(market):
    held, ended = market.claimed(), market.claimed()
    market.settle(ended)
    for error, job_id, key, at in (
        ("StaleOp", NO_JOB, BOB, now() - 601),
        ("NotTheOwner", NO_JOB, ALICE, now()),
        ("NotTheOwner", ended, BOB, now()),
        ("NotTheOwner", held, BOB, now()),
        ("NotCancellable", held, ALICE, now()),
    ):
        with refused(error):
            market.cancel(job_id, key, at)


@pytest.mark.parametrize("way", ["settle", "fail", "reclaim", "cancel"])
def test_a_job_ends_once(market, way):
    job_id = market.post() if way == "cancel" else market.claimed()
    end(market, job_id, way)
    ended = market.job(job_id)

    for again in ("settle", "fail", "reclaim"):
        with refused("NotClaimed"):
            end(market, job_id, again)
    market.cancel(job_id)
    assert market.jobs.logs == []
    assert market.job(job_id) == ended


@pytest.mark.parametrize(("way", "pay"), [("settle", 4000), ("fail", 0)])
def test_a_rotated_key_ends_the_job_and_the_old_one_cannot(market, way, pay):
    job_id = market.claimed()
    market.providers.setOperator(1, NEW_KEY.address)
    market.providers.setListed(1, False)

    with refused("NotTheClaimant"):
        getattr(market, way)(job_id, OPERATOR)
    getattr(market, way)(job_id, NEW_KEY)
    assert market.token.balanceOf(NEW_KEY.address) == pay
    assert market.token.balanceOf(OPERATOR.address) == 0


@pytest.mark.parametrize("way", ["settle", "fail", "reclaim"])
def test_a_job_keeps_the_fees_of_its_post(market, way):
    job_id = market.post()
    market.set_fees(1000, 5)
    market.claim(job_id)
    market.set_fees(0, 10**9)
    end(market, job_id, way)

    assert market.wallets() == (SETTLED_WALLETS if way == "settle" else REFUNDED_WALLETS)
    assert market.jobs.escrowOf(job_id) == (ESCROW, 100, False)


def test_fees_go_to_the_treasury_of_the_day_that_the_job_ends(market):
    job_id = market.claimed()
    market.jobs.setTreasury(STRANGER.address, sender=CURATION)
    market.fail(job_id)
    assert market.token.balanceOf(STRANGER.address) == GAS_FEE


@pytest.mark.parametrize("way", ["settle", "fail", "reclaim"])
def test_a_revoked_registry_still_ends_its_jobs_and_leaves_reputation_alone(market, way):
    job_id = market.claimed()
    market.providers.setJobRegistry(market.jobs.address, False)
    warp(now() + 301)
    end(market, job_id, way)

    assert market.wallets() == (SETTLED_WALLETS if way == "settle" else REFUNDED_WALLETS)
    assert (market.providers.reputationOf(1), market.jobs.activeJobs(1)) == (500, 0)


@pytest.mark.parametrize(
    ("way", "payee", "share"),
    [
        ("settle", OPERATOR.address, 4000),
        ("settle", TREASURY, 40 + GAS_FEE),
        ("settle", ALICE.address, 3030),
        ("fail", ALICE.address, CAP + FEE),
        ("reclaim", TREASURY, GAS_FEE),
    ],
)
def test_a_frozen_payees_share_is_held_for_it_and_the_others_are_paid(market, way, payee, share):
    job_id = market.claimed()
    market.token.blacklist(payee)
    end(market, job_id, way)

    assert market.jobs.logged("PayoutHeld") == [{"payee": payee, "amount": share}]
    assert market.jobs.balanceOf(payee) == market.token.balanceOf(market.jobs.address) == share

    market.token.unBlacklist(payee)
    market.jobs.withdraw(payee, share, sender=payee)
    assert market.wallets() == (SETTLED_WALLETS if way == "settle" else REFUNDED_WALLETS)


@pytest.mark.parametrize("halt", ["pause", "blacklist"])
def test_a_job_ends_while_the_token_lets_the_registry_move_nothing(market, halt):
    job_id = market.claimed()
    market.token[halt](*[market.jobs.address] * (halt == "blacklist"))
    market.settle(job_id)

    held = [market.jobs.balanceOf(a) for a in (ALICE.address, OPERATOR.address, TREASURY)]
    assert held == [3030, 4000, 40 + GAS_FEE]
    assert market.status(job_id) == (SETTLED, 1)


def test_one_account_in_every_role_gets_the_whole_escrow_back(market):
    market.token.mint(OPERATOR.address, ESCROW)
    market.jobs.setTreasury(OPERATOR.address, sender=CURATION)
    market.settle(market.claimed(OPERATOR))

    transfers = market.token.logs_in(market.jobs.computation)
    assert [log.args["value"] for log in transfers] == [ESCROW]
    assert market.wallets() == (0, ESCROW, 0, 0)
