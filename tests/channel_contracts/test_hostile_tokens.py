"""Tokens that answer oddly, refuse, or call back."""

import boa
import pytest

from tests.channel_contracts.world import (
    DELAY,
    DEPOSIT,
    FEE_BPS,
    FROZEN,
    SELLER,
    Deposit,
    error,
    puppet,
)
from tests.contracts.evm import now, refused, warp, writing_calls
from tests.contracts.market import ALICE, FUNDS, GAS_FEE, OPERATOR, TREASURY
from tests.contracts.quirks import FALSE, GLUTTON, PAYMENTS, TRUE, add_quirk, placed

REENTERED = "ReentrancyGuardReentrantCall"


@pytest.fixture
def payments(world, channel):
    """Each way in which the escrow pays, ready to be made."""
    world.claim(channel, 1)
    world.start_withdrawal(channel, 10)
    warp(now() + DELAY)
    return [
        lambda: world.escrow.settle(SELLER.address, channel.token),
        lambda: world.refund(channel, 2),
        lambda: world.escrow.refundWithSignature(
            *world.refund_line(channel, 2, world.escrow.refundNonce(world.id(channel)))
        ),
        lambda: world.finish_withdrawal(channel),
    ]


@pytest.mark.parametrize("answer", PAYMENTS.values(), ids=PAYMENTS)
def test_a_token_may_answer_true_or_nothing(world, payments, answer):
    add_quirk(world.market, answer=answer)
    for pay in payments:
        pay()
    assert [*map(world.tokens, (SELLER, ALICE))] == [1, FUNDS - DEPOSIT + 10]


@pytest.mark.parametrize("answer", [FALSE, FALSE + TRUE, TRUE[1:], (2).to_bytes(32), None])
def test_any_other_answer_fails_the_payment_as_does_a_token_without_code(world, payments, answer):
    if answer is None:
        boa.env.set_code(world.token.address, b"")
    else:
        add_quirk(world.market, moves=False, answer=answer)
    for pay in payments:
        with refused(error("SafeERC20FailedOperation(address)", world.token.address)):
            pay()


def test_a_frozen_party_loses_nothing_and_is_paid_once_thawed(world, payments):
    for key in (ALICE, SELLER):
        world.token.blacklist(key.address)
    for pay in payments:
        with refused(FROZEN):
            pay()
    for key in (ALICE, SELLER):
        world.token.unBlacklist(key.address)
    for pay in payments:
        pay()
    assert world.tokens(world.escrow) == DEPOSIT - 11


def test_a_token_that_only_pretends_to_pay_funds_no_channel(world):
    add_quirk(world.market, moves=False)
    for deposit, config in ((world.fund, world.config()), (world.open, world.routed_config())):
        with refused("DepositCollectionFailed"):
            deposit(config)


def test_a_channel_in_a_worthless_token_takes_nothing_of_another(world, escrow, channel):
    with refused("DepositCollectionFailed"):
        escrow.deposit(channel._replace(token=puppet(TRUE)), 1, puppet(), b"")
    world.claim(channel, 5)
    escrow.settle(SELLER.address, puppet(TRUE))
    assert (escrow.logs, escrow.receivers(SELLER.address, channel.token)) == ([], (5, 0))


def test_a_collector_can_reenter_no_writer_but_can_read(world, escrow, channel):
    calls = writing_calls(escrow)
    calls["multicall"] = escrow.calldata("multicall", [calls["settle"]])
    for call in calls.values():
        with refused(REENTERED):
            escrow.deposit(channel, 1, puppet(target=escrow.address, call=call), b"")

    reader = puppet(target=escrow.address, call=escrow.calldata("channels", world.id(channel)))
    with refused("DepositCollectionFailed"):
        escrow.deposit(channel, 1, reader, b"")
    seen = escrow.computation.children[1].children[0].output
    assert int.from_bytes(seen[:32]) == DEPOSIT + 1


def test_a_token_cannot_reenter_the_escrow_from_any_payment(world, escrow, payments):
    add_quirk(world.market, hook=escrow.address, hook_call=writing_calls(escrow)["settle"])
    for pay in payments:
        with refused(REENTERED):
            pay()


def test_every_writer_releases_the_lock(world, escrow, channel):
    """In one `multicall`, since the lock ends with the transaction anyway."""
    data, rows = world.collector_data(channel, 1), [world.row(channel, 1)]
    unpaid = escrow.calldata("settle", ALICE.address, channel.token)
    for sender, *call in (
        (ALICE, "deposit", channel, 1, world.collector.address, data),
        (SELLER, "claim", rows),
        (ALICE, "claimWithSignature", *world.claim_line(rows)),
        (ALICE, "refundWithSignature", *world.refund_line(channel, 1)),
        (SELLER, "refund", channel, 1),
        (ALICE, "settle", SELLER.address, channel.token),
        (ALICE, "initiateWithdraw", channel, 1),
        (ALICE, "finalizeWithdraw", channel),
    ):
        assert escrow.multicall([escrow.calldata(*call), unpaid], sender=sender.address) == (
            b"",
            b"",
        )
        warp(now() + DELAY)


@pytest.mark.parametrize("way", ["depositWithAuthorization", "deposit", "sponsorDeposit"])
def test_a_token_cannot_start_a_deposit_inside_another(world, router, routed, way):
    """The lock reverts with no data, where the checks after it would name an error."""
    call = writing_calls(router)[way]
    unlocked = boa.env.execute_code(router.address, world.token.address, data=call)
    assert router.reason(unlocked.output) in ("NotThePayer", "UnknownProviderId")
    add_quirk(world.market, hook=router.address, hook_call=call)
    with refused("TransferFailed"):
        world.open(routed)


def test_a_token_cannot_have_a_share_paid_twice(world, routed):
    world.earn(routed, 10_100)
    world.escrow.settle(routed.receiver, routed.token)
    add_quirk(world.market, hook=routed.receiver, hook_call=world.payout.calldata("payOut"))
    world.payout.payOut()
    assert world.payout.calls_to(world.escrow.address) == 1
    assert (world.payout.heldForProvider(), world.payout.heldForTreasury()) == (10_000, 100)


def test_whoever_sets_the_gas_cannot_have_a_share_held(world, routed):
    world.earn(routed, 10_100)
    world.escrow.settle(routed.receiver, routed.token)
    add_quirk(world.market, hook=placed(GLUTTON))
    with refused("TokenOutOfGas"):
        world.payout.payOut(gas=1_000_000)
    world.payout.payOut()
    assert world.tokens(OPERATOR) == 10_000


def test_a_deposit_fails_whole_if_any_of_its_transfers_does(world, router, routed):
    """Tokens that have strayed into the router must not make up for one."""
    world.token.mint(router.address, 2 * DEPOSIT)
    world.token.approve(router.address, FUNDS, sender=ALICE.address)
    for frozen in (ALICE.address, TREASURY, world.escrow.address):
        world.token.blacklist(frozen)
        with refused(FROZEN):
            world.open(routed)
        with refused(FROZEN):
            router.deposit(Deposit(1, FEE_BPS, routed, DEPOSIT, GAS_FEE), sender=ALICE.address)
        world.token.unBlacklist(frozen)
