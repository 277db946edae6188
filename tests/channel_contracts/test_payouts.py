"""A provider's payout contract: its split, its payee, and whose signature it accepts."""

import pytest

from piecework.protocol.channels.charges import with_fee
from tests.channel_contracts.world import DEPOSIT, FEE_BPS, FROZEN, MAGIC, PAYEE, sign
from tests.contracts.evm import ZERO, Contract, refused
from tests.contracts.market import (
    BOB,
    CURATION,
    GAS_FEE,
    NEW_KEY,
    OPERATOR,
    RIVAL,
    STRANGER,
    TREASURY,
)
from tests.contracts.signing import SPOILERS


def shares(world, payee=OPERATOR):
    """What the payee has, and the treasury besides one deposit's gas fee."""
    return world.tokens(payee), world.tokens(TREASURY) - GAS_FEE


def test_a_payout_contract_is_created_once_where_clients_expect_it(world, router):
    for terms in ((1, 0), (2, 1000)):
        payout = world.payout_of(*terms)
        assert router.payoutOf(*terms) == router.createPayout(*terms) == payout.address
        assert payout.terms() == (router.address, *terms)
        assert (router.createPayout(*terms), router.logs) == (payout.address, [])
    with refused("FeeTooHigh"):
        router.createPayout(1, 1001)
    with refused("UnknownProviderId"):
        router.createPayout(3, FEE_BPS)


def test_the_shared_code_is_nobodys_payout_contract(world, routed):
    code = Contract(world.payout.abi, world.payout_code)
    with refused(b""):
        code.payOut()
    with refused("NotTheRouter"):
        code.chargeGasFee(1, sender=world.router.address)


@pytest.mark.parametrize("rate", [0, FEE_BPS, 1000])
@pytest.mark.parametrize("charges", [99, 100, 123_457])
def test_the_provider_gets_exactly_its_charges_and_the_treasury_the_fee(world, rate, charges):
    world.market.set_fees(rate, GAS_FEE)
    config, total = (
        world.open(world.routed_config(1, rate), terms=(1, rate)),
        with_fee(charges, rate),
    )
    world.market.set_fees(500, GAS_FEE)
    world.earn(config, total)
    world.payout_of(1, rate).payOut(sender=STRANGER.address)
    assert shares(world) == (charges, total - charges)


def test_each_payment_is_logged_and_none_is_made_of_nothing(world, routed):
    world.earn(routed, 10_100)
    world.market.jobs.setTreasury(BOB.address, sender=CURATION)
    world.payout.payOut()
    assert world.payout.logged("PaidOut") == [
        {"payee": BOB.address, "amount": 100},
        {"payee": OPERATOR.address, "amount": 10_000},
    ]
    world.payout.payOut()
    assert world.payout.logs == []


def test_sponsored_gas_fees_come_out_of_the_first_earnings(world, router):
    router.sponsorDeposit(*world.sponsor_line(config := world.routed_config()))
    world.earn(config, GAS_FEE - 1)
    world.payout.payOut()
    assert (shares(world), world.payout.gasFeesOwed()) == ((0, -1), 1)
    world.earn(config, GAS_FEE + 10_100)
    world.payout.payOut()
    assert (shares(world), world.payout.gasFeesOwed()) == ((10_000, 100), 0)


@pytest.mark.parametrize(
    ("frozen", "held"),
    [(OPERATOR.address, (20_000, 0)), (TREASURY, (0, 200))],
    ids=["payee", "treasury"],
)
def test_a_frozen_share_waits_whole_and_does_not_hold_up_the_other(world, routed, frozen, held):
    payout = world.payout
    world.token.blacklist(frozen)
    for total in (10_100, 20_200):
        world.earn(routed, total)
        payout.payOut()
    assert (payout.heldForProvider(), payout.heldForTreasury()) == held
    assert shares(world) == (20_000 - held[0], 200 - held[1])

    world.token.unBlacklist(frozen)
    payout.payOut()
    assert shares(world) == (20_000, 200)
    assert (payout.heldForProvider(), payout.heldForTreasury(), world.tokens(payout)) == (0, 0, 0)


def test_a_frozen_payee_can_have_what_was_held_sent_elsewhere(world, router, routed):
    world.token.blacklist(OPERATOR.address)
    world.earn(routed, 10_100)
    world.payout.payOut()
    router.setPayoutAddress(*world.payee_line(PAYEE.address))
    world.payout.payOut()
    assert shares(world, PAYEE) == (10_000, 100)


def test_a_frozen_payout_contract_leaves_its_earnings_in_the_escrow_and_still_refunds(
    world, routed
):
    world.token.blacklist(routed.receiver)
    world.earn(routed, 7)
    with refused(FROZEN):
        world.payout.payOut()
    world.escrow.refundWithSignature(*world.refund_line(routed, DEPOSIT, key=OPERATOR))
    assert world.tokens(world.escrow) == 7


def test_only_the_present_payee_may_name_the_next(world, router):
    assert router.payoutAddressOf(1) == OPERATOR.address
    first = world.payee_line(PAYEE.address)
    for line in (
        world.payee_line(PAYEE.address, RIVAL),
        (1, BOB.address, first[2]),
        (2, *first[1:]),
    ):
        with refused("InvalidSignature"):
            router.setPayoutAddress(*line)
    router.setPayoutAddress(*first)
    assert router.logs == [("PayoutAddressChanged", {"providerId": 1, "payee": PAYEE.address})]
    assert [*map(router.payoutAddressOf, (1, 2))] == [PAYEE.address, RIVAL.address]

    with refused("InvalidSignature"):
        router.setPayoutAddress(*world.payee_line(BOB.address, nonce=1), sender=OPERATOR.address)
    router.setPayoutAddress(1, OPERATOR.address, b"", sender=PAYEE.address)
    with refused("InvalidSignature"):
        router.setPayoutAddress(*first)
    assert (router.payoutAddressOf(1), router.payoutNonce(1)) == (OPERATOR.address, 2)


def test_a_payee_that_would_strand_the_earnings_is_rejected(world, router):
    for payee in (ZERO, *(c.address for c in (router, world.escrow, world.token, world.payout))):
        with refused("InvalidPayoutAddress"):
            router.setPayoutAddress(*world.payee_line(payee))


def test_a_new_operator_takes_over_the_channels_and_the_earnings(world, router, routed):
    router.setPayoutAddress(*world.payee_line(STRANGER.address))
    world.earn(routed, 101)
    refund = world.refund_line(routed, DEPOSIT, key=OPERATOR)
    world.rotate(NEW_KEY)
    with refused("InvalidSignature"):
        world.earn(routed, 202)
    with refused("InvalidSignature"):
        world.escrow.refundWithSignature(*refund)
    with refused("InvalidSignature"):
        router.sponsorDeposit(*world.sponsor_line(routed))
    with refused("InvalidSignature"):
        router.setPayoutAddress(1, STRANGER.address, b"", sender=STRANGER.address)

    world.earn(routed, 10_100, NEW_KEY)
    world.payout.payOut()
    assert (shares(world, NEW_KEY), world.tokens(STRANGER)) == ((10_000, 100), 0)


def test_the_operators_signature_is_valid_for_the_escrow_alone(world, routed):
    digest = b"\xd1" * 32
    signature = sign(OPERATOR, digest)

    def is_valid(signature, asker=world.escrow):
        return world.payout.isValidSignature(digest, signature, sender=asker.address) == MAGIC[:4]

    assert is_valid(signature)
    assert not is_valid(signature, world.token)
    assert not is_valid(sign(RIVAL, digest))
    assert not [name for name, spoil in SPOILERS.items() if is_valid(spoil(signature))]
