import boa
import pytest

from tests.contracts.evm import now, refused, warp
from tests.contracts.market import (
    ALICE,
    CANCELLED,
    CAP,
    CLAIMED,
    ESCROW,
    NO_JOB,
    OPEN,
    OPERATOR,
    RIVAL,
    STRANGER,
)
from tests.contracts.signing import SPOILERS, split


def test_a_claim_pulls_the_escrow_and_takes_a_slot(market):
    job_id = market.post()
    warp(now() + 7)
    market.claim(job_id, at=now() - 3)

    assert market.jobs.logs == [("Claimed", {"jobId": job_id, "provider": 1, "claimedAt": now()})]
    job = market.job(job_id)
    assert (job.state, job.endedBecause, job.providerId, job.claimedAt) == (CLAIMED, 0, 1, now())
    assert market.wallets() == (-ESCROW, 0, 0, ESCROW)
    assert market.token.authorizationState(ALICE.address, job_id)
    assert market.jobs.capOf(job_id) == CAP
    assert (market.jobs.activeJobs(1), market.jobs.activeJobs(2)) == (1, 0)


def test_claim_refuses_in_order(market):
    providers, stale = market.providers, now() - 601
    taken, job_id = market.claimed(), market.post(designated=2)
    for provider_id in (1, 2):
        providers.setCapacityCeiling(provider_id, 0)
    providers.setListed(1, False)
    providers.setAllowedModels(1, [2], False)
    providers.setJobRegistry(market.jobs.address, False)
    market.token.blacklist(ALICE.address)

    def expect(error, *args):
        with refused(error):
            market.claim(*args)
        assert market.names(market.batch("claimMany", [market.line("Claim", *args)])) == [error]

    expect("UnknownJob", NO_JOB, STRANGER, stale)
    expect("NotOpen", taken, STRANGER, stale)
    expect("StaleOp", job_id, STRANGER, stale)
    expect("UnknownProvider", job_id, STRANGER)
    expect("NotListed", job_id, OPERATOR)
    providers.setListed(1, True)
    expect("ModelNotAllowed", job_id, OPERATOR)
    providers.setAllowedModels(1, [1], False)
    expect("NotDesignated", job_id, OPERATOR)
    expect("AtCapacity", job_id, RIVAL)
    providers.setCapacityCeiling(2, 1)
    expect("NotJobRegistry", job_id, RIVAL)
    providers.setJobRegistry(market.jobs.address, True)
    with refused("Blacklistable: account is blacklisted"):
        market.claim(job_id, RIVAL)
    market.token.unBlacklist(ALICE.address)
    assert market.job(market.claim(job_id, RIVAL)).providerId == 2


def test_a_job_can_be_claimed_at_its_expiry_and_reads_as_expired_after(market):
    first, second = market.post(), market.post()
    warp(market.job(first).expiresAt)
    assert market.status(second) == (OPEN, 0)
    market.claim(first)

    warp(now() + 1)
    with refused("NotOpen"):
        market.claim(second)
    assert (market.status(first), market.status(second)) == ((CLAIMED, 0), (CANCELLED, 5))


def test_a_cancelled_job_cannot_be_claimed(market):
    job_id = market.post()
    market.cancel(job_id)
    with refused("NotOpen"):
        market.claim(job_id)


def test_a_provider_holds_jobs_up_to_its_effective_cap(market):
    market.providers.setCapacityCeiling(1, 4)  # Half of it, at a reputation of 500.
    first, _, waiting = market.claimed(), market.claimed(), market.post()
    with refused("AtCapacity"):
        market.claim(waiting)

    market.fail(first)
    market.claim(waiting)
    assert market.jobs.activeJobs(1) == 2


def test_disabling_a_model_does_not_stop_claims_of_its_open_jobs(market):
    job_id = market.post()
    market.providers.setModelEnabled(1, False)
    assert market.status(market.claim(job_id)) == (CLAIMED, 0)


def test_a_payment_that_the_token_refuses_leaves_the_job_open(market):
    unfunded, revoked = market.post(STRANGER), market.post()
    sig = ALICE.sign(market.token_domain, "CancelAuthorization", ALICE.address, revoked)
    market.token.cancelAuthorization(ALICE.address, revoked, *split(sig))

    with refused("ERC20: transfer amount exceeds balance"):
        market.claim(unfunded)
    with refused("FiatTokenV2: authorization is used or canceled"):
        market.claim(revoked)

    market.token.mint(STRANGER.address, ESCROW)
    assert market.status(market.claim(unfunded)) == (CLAIMED, 0)


def test_a_key_whose_account_gains_code_still_signs(market):
    for key in (ALICE, OPERATOR):
        boa.env.set_code(key.address, b"\xef\x01\x00" + b"\x11" * 20)
    market.deposit(ALICE.address, ESCROW)
    assert market.status(market.claimed(kind="PrepaidOrder")) == (CLAIMED, 0)


@pytest.mark.parametrize("spoil", SPOILERS.values(), ids=SPOILERS)
def test_a_malformed_signature_is_a_wrong_signer_in_every_operation(market, spoil):
    waiting, held = market.post(), market.claimed()
    for function, (*fields, sig), error in (
        ("claim", market.line("Claim", waiting), "UnknownProvider"),
        ("cancel", market.line("Cancel", waiting), "NotTheOwner"),
        ("cancel", market.line("Cancel", NO_JOB), "NotTheOwner"),
        ("fail", market.line("Fail", held), "NotTheClaimant"),
        ("submitAndSettle", market.settle_line(held), "NotTheClaimant"),
    ):
        with refused(error):
            market.jobs[function](*fields, spoil(sig))


def test_a_signature_for_one_operation_is_none_for_another(market):
    job_id = market.post()
    line = market.line("Claim", job_id)
    market.jobs.claim(*line)
    with refused("NotTheClaimant"):
        market.jobs.fail(*line)


@pytest.mark.parametrize("operation", ["claim", "settle", "fail", "cancel"])
@pytest.mark.parametrize("side", [-1, 1], ids=["past", "future"])
def test_an_operation_is_fresh_for_600_seconds_on_either_side(market, operation, side):
    job_id = market.post() if operation in ("claim", "cancel") else market.claimed()
    before, send = market.status(job_id), getattr(market, operation)

    for stale in (now() + side * 601, 0 if side < 0 else 2**64 - 1):
        with refused("StaleOp"):
            send(job_id, at=stale)
    send(job_id, at=now() + side * 600)
    assert market.status(job_id) != before
