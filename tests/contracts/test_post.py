import pytest

from tests.contracts.evm import ZERO, now, refused
from tests.contracts.market import (
    ALICE,
    BOB,
    CURATION,
    ESCROW,
    GAS_FEE,
    NO_JOB,
    OPEN,
    STRANGER,
    Job,
)
from tests.contracts.signing import SPOILERS

KINDS = ["Order", "LocatedOrder", "PrepaidOrder"]
TOO_DEAR = {"rateIn": 2**127, "unitsIn": 2_000_000, "rateOut": 0}


@pytest.mark.parametrize("kind", KINDS)
def test_a_post_opens_the_job_logs_it_and_moves_no_money(market, kind):
    line = market.post_line(kind=kind, designated=77)
    market.jobs.post(*line)

    facts = {"jobId": line.job_id, "owner": ALICE.address, "gasFee": GAS_FEE}
    facts |= line.order._asdict()
    prepaid = kind == "PrepaidOrder"
    assert market.jobs.logs == [("Posted", facts)] + [("Prepaid", {"jobId": line.job_id})] * prepaid
    assert market.job(line.job_id) == Job(
        found=True,
        state=OPEN,
        endedBecause=0,
        providerId=0,
        completionTok=0,
        claimedAt=0,
        resultCid=b"",
        **facts,
    )
    assert market.jobs.escrowOf(line.job_id) == (ESCROW, 100, prepaid)
    assert market.jobs.capOf(line.job_id) == 0
    assert market.wallets() == (0, 0, 0, 0)


def test_an_unknown_job_reads_as_zeros(market):
    zeros = (False, bytes(32), ZERO, bytes(32), *[0] * 13, b"", b"", 0)
    assert market.job(NO_JOB) == zeros
    assert market.jobs.capOf(NO_JOB) == 0
    assert market.jobs.escrowOf(NO_JOB) == (0, 0, False)


def test_post_refuses_in_order(market):
    market.providers.setModelEnabled(market.providers.registerModel("retired"), False)
    used = market.job(market.post()).c
    # Each order has the faults of every later row too.
    faults = [
        ("EmptyTaskCid", {"taskCid": b""}),
        ("SlaNotAllowed", {"slaSecs": 3601}),
        ("AlreadyExpired", {"expiresAt": now()}),
        ("ExpiryTooFar", {"expiresAt": 2**64 - 1}),
        ("UnknownModel", {"modelId": 3}),
        ("ModelDisabled", {"modelId": 2}),
        ("InvalidOrderSignature", {"owner": STRANGER}),
        ("DuplicateJob", {"c": used}),
        ("CapOverflow", TOO_DEAR),
        ("InvalidPaymentAuthorization", {"escrow": 1}),
    ]
    changes = {}
    for error, fault in reversed(faults):
        changes |= fault
        line = market.post_line(**changes)._replace(owner=ALICE.address)
        with refused(error):
            market.jobs.post(*line)
        assert market.names(market.post_many([line])) == [error]


def test_model_zero_is_unknown(market):
    with refused("UnknownModel"):
        market.post(modelId=0)


@pytest.mark.parametrize(
    ("inside", "outside", "error"), [(1, 0, "AlreadyExpired"), (86_400, 86_401, "ExpiryTooFar")]
)
def test_expiry_is_after_now_and_within_a_day(market, inside, outside, error):
    with refused(error):
        market.post(expiresAt=now() + outside)
    assert market.status(market.post(expiresAt=now() + inside)) == (OPEN, 0)


def test_a_cap_must_fit_128_bits(market):
    largest = {"rateIn": 2**128 - 1, "unitsIn": 10**6, "rateOut": 1}
    assert market.job(market.post(**largest, unitsOut=0)).found
    with refused("CapOverflow"):
        market.post(**largest, unitsOut=1)


def test_an_owner_can_use_a_commitment_once_and_so_can_another(market):
    job_id = market.post()
    market.cancel(job_id)
    c = market.job(job_id).c

    with refused("DuplicateJob"):
        market.post(c=c, unitsIn=1)
    assert market.job(market.post(BOB, c=c)).owner == BOB.address


@pytest.mark.parametrize("kind", KINDS)
def test_the_signature_covers_every_term(market, kind):
    market.providers.registerModel("another")
    line = market.post_line(kind=kind)
    changes = {"c": NO_JOB, "modelId": 2, "slaSecs": 86_400}
    for field in ("rateIn", "rateOut", "unitsIn", "unitsOut", "designated", "expiresAt"):
        changes[field] = getattr(line.order, field) + 1

    for field, value in changes.items():
        with refused("InvalidOrderSignature"):
            market.jobs.post(*line._replace(order=line.order._replace(**{field: value})))


def test_a_relayer_can_swap_the_location_only_under_the_plain_order_type(market):
    def swapped(kind):
        line = market.post_line(kind=kind)
        return line._replace(order=line.order._replace(taskCid=b"elsewhere"))

    outcomes = market.post_many([swapped(kind) for kind in KINDS])
    assert market.names(outcomes) == [None, "InvalidOrderSignature", "InvalidOrderSignature"]


@pytest.mark.parametrize("spoil", SPOILERS.values(), ids=SPOILERS)
def test_a_malformed_signature_is_a_wrong_signer(market, spoil):
    line = market.post_line()
    with refused("InvalidOrderSignature"):
        market.jobs.post(*line._replace(orderSig=spoil(line.orderSig)))
    with refused("InvalidOrderSignature"):
        market.jobs.post(*line._replace(orderSig=spoil(line.orderSig), owner=ZERO))
    with refused("InvalidPaymentAuthorization"):
        market.jobs.post(*line._replace(authSig=spoil(line.authSig)))


def test_a_copy_with_a_wrong_authorization_cannot_use_up_the_commitment(market):
    line = market.post_line()
    until = line.order.expiresAt + 1
    for wrong in (
        market.authorization(BOB, ESCROW, until, line.job_id),
        market.authorization(ALICE, ESCROW - 1, until, line.job_id),
        market.authorization(ALICE, ESCROW + 1, until, line.job_id),
        market.authorization(ALICE, ESCROW, until - 1, line.job_id),
        market.authorization(ALICE, ESCROW, until, NO_JOB),
    ):
        with refused("InvalidPaymentAuthorization"):
            market.jobs.post(*line._replace(authSig=wrong))

    market.jobs.post(*line)
    assert market.job(line.job_id).found


def test_nobody_can_change_how_an_order_is_funded(market):
    market.deposit(ALICE.address, ESCROW)
    wallet = market.post_line()
    prepaid = market.post_line(kind="PrepaidOrder", **wallet.order._asdict())

    with refused("InvalidPaymentAuthorization"):
        market.jobs.post(*wallet._replace(authSig=b""))
    with refused("InvalidOrderSignature"):
        market.jobs.post(*prepaid._replace(authSig=wallet.authSig))


def test_an_order_signed_under_other_fees_is_refused(market):
    lines = [market.post_line(), market.post_line(kind="PrepaidOrder")]
    market.set_fees(100, GAS_FEE + 1)

    outcomes = market.post_many(lines)
    assert market.names(outcomes) == ["InvalidPaymentAuthorization", "InvalidOrderSignature"]


def test_curation_decides_which_slas_can_be_posted(market):
    market.jobs.setSlaAllowed(60, True, sender=CURATION)
    assert market.jobs.logs == [("SlaAllowedChanged", {"secs": 60, "allowed": True})]
    job_id = market.post(slaSecs=60)

    market.jobs.setSlaAllowed(60, False, sender=CURATION)
    with refused("SlaNotAllowed"):
        market.post(slaSecs=60)
    assert market.job(market.claim(job_id)).providerId == 1


def test_a_cid_past_96_bytes_reverts_in_decoding(market):
    with refused(b""):
        market.post(taskCid=b"x" * 97)
    assert market.job(market.post(taskCid=b"x" * 96)).taskCid == b"x" * 96
