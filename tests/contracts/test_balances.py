"""The prepaid balance, and contracts as clients."""

import pytest
from eth_utils import keccak

from tests.contracts.evm import ZERO, now, refused, warp
from tests.contracts.market import (
    ALICE,
    BOB,
    CANCELLED,
    CAP,
    CURATION,
    ESCROW,
    FEE,
    FUNDS,
    GAS_FEE,
    NO_JOB,
    SLA,
    STRANGER,
    TREASURY,
    job_id_of,
)
from tests.contracts.signing import SPOILERS

SALT = b"s" * 32


def signed_deposit(market, amount):
    nonce = keccak(keccak(b"piecework.deposit") + SALT)
    return (
        ALICE.address,
        amount,
        now() + 60,
        SALT,
        market.authorization(ALICE, amount, now() + 60, nonce),
    )


def signed_withdrawal(market, amount, nonce=0, key=ALICE, to=STRANGER.address):
    terms = (ALICE.address, to, amount)
    return *terms, now() + 60, key.sign(market.domain, "Withdrawal", *terms, nonce, now() + 60)


def test_an_owner_deposits_what_it_approved_and_withdraws_what_it_has(market):
    market.token.approve(market.jobs.address, 100, sender=ALICE.address)
    with refused("ERC20: transfer amount exceeds allowance"):
        market.jobs.deposit(101, sender=ALICE.address)
    market.jobs.deposit(100, sender=ALICE.address)
    assert market.jobs.logs == [("Deposited", {"owner": ALICE.address, "amount": 100})]

    with refused("InsufficientBalance"):
        market.jobs.withdraw(STRANGER.address, 101, sender=ALICE.address)
    market.jobs.withdraw(STRANGER.address, 100, sender=ALICE.address)
    assert market.jobs.logged("Withdrawn") == [
        {"owner": ALICE.address, "to": STRANGER.address, "amount": 100}
    ]
    assert market.token.balanceOf(STRANGER.address) == 100
    assert market.jobs.balanceOf(ALICE.address) == 0


def test_a_relayed_deposit_credits_only_its_payer_and_only_once(market):
    owner, *terms = signed_deposit(market, 100)
    with refused("FiatTokenV2: invalid signature"):
        market.jobs.depositWithAuthorization(BOB.address, *terms)
    market.jobs.depositWithAuthorization(owner, *terms, sender=BOB.address)
    with refused("FiatTokenV2: authorization is used or canceled"):
        market.jobs.depositWithAuthorization(owner, *terms)

    assert (market.jobs.balanceOf(ALICE.address), market.jobs.balanceOf(BOB.address)) == (100, 0)
    assert market.wallets() == (-100, 0, 0, 100)


def test_a_jobs_public_authorization_is_no_deposit(market):
    line = market.post_line()
    for salt in (line.job_id, line.order.c):
        with refused("FiatTokenV2: invalid signature"):
            market.jobs.depositWithAuthorization(
                ALICE.address, ESCROW, line.order.expiresAt + 1, salt, line.authSig
            )


def test_a_signed_withdrawal_works_once_and_up_to_its_deadline(market):
    market.deposit(ALICE.address, 100)
    first, second = signed_withdrawal(market, 10), signed_withdrawal(market, 20, nonce=1)
    warp(now() + 60)

    with refused("InvalidWithdrawalSignature"):
        market.jobs.withdrawWithSignature(*second)
    market.jobs.withdrawWithSignature(*first)
    with refused("InvalidWithdrawalSignature"):
        market.jobs.withdrawWithSignature(*first)
    warp(now() + 1)
    with refused("WithdrawalExpired"):
        market.jobs.withdrawWithSignature(*second)

    assert market.jobs.withdrawalNonce(ALICE.address) == 1
    assert market.jobs.balanceOf(ALICE.address) == 90
    assert market.token.balanceOf(STRANGER.address) == 10


def test_a_relayer_can_change_nothing_in_a_withdrawal(market):
    market.deposit(ALICE.address, 100)
    owner, to, amount, deadline, sig = signed_withdrawal(market, 10)
    for forged in (
        signed_withdrawal(market, 10, key=BOB),
        (BOB.address, to, amount, deadline, sig),
        (ZERO, to, 0, deadline, bytes(65)),
        (owner, BOB.address, amount, deadline, sig),
        (owner, to, amount + 1, deadline, sig),
        (owner, to, amount, deadline + 1, sig),
        *((owner, to, amount, deadline, spoil(sig)) for spoil in SPOILERS.values()),
    ):
        with refused("InvalidWithdrawalSignature"):
            market.jobs.withdrawWithSignature(*forged)
    with refused("InsufficientBalance"):
        market.jobs.withdrawWithSignature(*signed_withdrawal(market, 101))


def test_a_withdrawal_that_would_be_lost_is_refused(market):
    market.deposit(ALICE.address, 100)
    market.token.blacklist(BOB.address)
    for to, error in (
        (ZERO, "InvalidRecipient"),
        (market.jobs.address, "InvalidRecipient"),
        (BOB.address, "Blacklistable: account is blacklisted"),
    ):
        with refused(error):
            market.jobs.withdraw(to, 1, sender=ALICE.address)
        with refused(error):
            market.jobs.withdrawWithSignature(*signed_withdrawal(market, 1, to=to))


def test_a_frozen_account_can_spend_its_balance_or_withdraw_it_elsewhere(market):
    market.deposit(ALICE.address, ESCROW + 5)
    market.token.blacklist(ALICE.address)

    market.claimed(kind="PrepaidOrder")
    with refused("Blacklistable: account is blacklisted"):
        market.jobs.withdraw(ALICE.address, 5, sender=ALICE.address)
    market.jobs.withdraw(STRANGER.address, 5, sender=ALICE.address)

    assert market.token.balanceOf(STRANGER.address) == 5
    assert market.jobs.balanceOf(ALICE.address) == 0


def test_no_role_can_withdraw_an_escrow_or_anothers_balance(market):
    market.deposit(ALICE.address, ESCROW)
    market.deposit(BOB.address, ESCROW)
    market.claimed(kind="PrepaidOrder")
    for caller in (CURATION, TREASURY, ALICE.address):
        with refused("InsufficientBalance"):
            market.jobs.withdraw(caller, 1, sender=caller)


def test_a_prepaid_claim_needs_the_whole_escrow_and_never_touches_the_wallet(market):
    job_id = market.post(kind="PrepaidOrder")
    market.deposit(ALICE.address, ESCROW - 1)
    with refused("InsufficientBalance"):
        market.claim(job_id)

    market.deposit(ALICE.address, 1)
    market.claim(job_id)
    assert market.jobs.balanceOf(ALICE.address) == 0
    assert market.wallets() == (-ESCROW, 0, 0, ESCROW)


def test_a_wallet_funded_claim_never_touches_the_balance(market):
    market.deposit(ALICE.address, FUNDS)
    with refused("ERC20: transfer amount exceeds balance"):
        market.claimed()


@pytest.mark.parametrize(
    ("way", "refund", "charge"),
    [("settle", 3030, 4000), ("fail", CAP + FEE, 0), ("reclaim", CAP + FEE, 0)],
)
def test_a_prepaid_job_is_refunded_to_the_balance(market, way, refund, charge):
    market.deposit(ALICE.address, ESCROW)
    job_id = market.claimed(kind="PrepaidOrder")
    if way == "reclaim":
        warp(now() + SLA + 1)
    getattr(market.jobs if way == "reclaim" else market, way)(job_id)

    assert market.jobs.logged("PayoutHeld") == []
    assert market.jobs.balanceOf(ALICE.address) == refund
    assert market.wallets() == (-ESCROW, charge, charge // 100 + GAS_FEE, refund)


def test_a_contract_orders_as_its_own_sender_from_its_balance(market):
    contract, order = market.asks.address, market.order()
    market.token.mint(contract, ESCROW)
    market.deposit(contract, ESCROW)

    job_id = market.jobs.postAsSender(order, 2 * ESCROW, sender=contract)
    assert job_id == job_id_of(contract, order.c)
    assert [log.name for log in market.jobs.logs] == ["Posted", "Prepaid"]
    assert market.job(job_id).owner == contract

    market.settle(market.claim(job_id))
    assert market.jobs.balanceOf(contract) == 3030


def test_post_as_sender_refuses_in_order(market):
    used = market.order()
    market.jobs.postAsSender(used, ESCROW)
    dear = {"rateIn": 2**128 - 1, "unitsIn": 2**32 - 1}
    for error, order in (
        ("EmptyTaskCid", used._replace(taskCid=b"", modelId=9, **dear)),
        ("UnknownModel", used._replace(modelId=9, **dear)),
        ("DuplicateJob", used._replace(**dear)),
        ("CapOverflow", market.order(**dear)),
        ("EscrowTooHigh", market.order()),
    ):
        with refused(error):
            market.jobs.postAsSender(order, ESCROW - 1)


def test_only_the_owner_cancels_as_sender_and_only_before_a_claim(market):
    waiting = market.jobs.postAsSender(market.order(), ESCROW, sender=ALICE.address)
    for job_id, caller, error in (
        (waiting, CURATION, "NotTheOwner"),
        (NO_JOB, ALICE.address, "NotTheOwner"),
        (market.claimed(), ALICE.address, "NotCancellable"),
    ):
        with refused(error):
            market.jobs.cancelAsSender(job_id, sender=caller)

    market.jobs.cancelAsSender(waiting, sender=ALICE.address)
    assert market.status(waiting) == (CANCELLED, 2)
