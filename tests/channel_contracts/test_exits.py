"""The escrow's ways back to the payer: refunds, timed withdrawals, and `multicall`."""

import eth_abi
import pytest

from tests.channel_contracts.world import CLERK, DELAY, DEPOSIT, MAX_AMOUNT, SELLER, SESSION, names
from tests.contracts.evm import RELAYER, now, refused, warp
from tests.contracts.market import ALICE, FUNDS, STRANGER


def test_only_the_receiver_or_its_authorizer_may_refund(world, escrow, channel):
    for key in (ALICE, SESSION, STRANGER):
        with refused("NotAuthorizedToRefund"):
            escrow.refund(channel, 0, sender=key.address)
    with refused("ZeroRefund"):
        world.refund(channel, 0)
    at = {"channelId": world.id(channel)}
    for key in (SELLER, CLERK):
        escrow.refund(channel, 1, sender=key.address)
        assert escrow.logs == [("Refunded", at | {"sender": key.address, "amount": 1})]
    assert (world.state(channel), world.tokens(ALICE)) == ((DEPOSIT - 2, 0), FUNDS - DEPOSIT + 2)


def test_a_refund_stops_at_what_is_claimed_and_always_uses_a_nonce(world, escrow, channel):
    world.claim(channel, 1)
    world.refund(channel, MAX_AMOUNT)
    assert [(log.name, log.args["amount"]) for log in escrow.logs] == [("Refunded", DEPOSIT - 1)]
    world.refund(channel, 1)
    assert (escrow.logs, escrow.calls_to(channel.token)) == ([], 0)
    assert (world.state(channel), escrow.refundNonce(world.id(channel))) == ((1, 1), 2)


def test_a_channel_closes_when_it_is_empty_and_can_be_created_again(world, escrow, channel):
    world.refund(channel, DEPOSIT - 1)
    assert names(escrow) == ["Refunded"]
    world.refund(channel, 1)
    assert names(escrow) == ["Refunded", "ChannelClosed"]
    assert escrow.logged("ChannelClosed") == [{"channelId": world.id(channel), "config": channel}]
    world.fund(channel)
    assert names(escrow) == ["ChannelCreated", "Deposited"]


def test_a_signed_refund_is_for_one_channel_amount_and_nonce(world, escrow, channel):
    line = world.refund_line(channel, 5)
    for reason, bad in (
        ("InvalidRefundNonce", world.refund_line(channel, 0, nonce=1, key=STRANGER)),
        ("InvalidSignature", world.refund_line(channel, 0, key=SELLER)),
        ("InvalidSignature", (channel, 6, *line[2:])),
        ("InvalidSignature", (world.config(), *line[1:])),
        ("ZeroRefund", world.refund_line(channel, 0)),
    ):
        with refused(reason):
            escrow.refundWithSignature(*bad)
    escrow.refundWithSignature(*line)
    assert [(each["sender"], each["amount"]) for each in escrow.logged("Refunded")] == [
        (RELAYER, 5)
    ]
    with refused("InvalidRefundNonce"):
        escrow.refundWithSignature(*line)
    escrow.refundWithSignature(*world.refund_line(channel, 5, nonce=1))
    assert world.state(channel) == (DEPOSIT - 10, 0)


@pytest.mark.parametrize(("refund", "left"), [(9, 1), (10, 0), (11, 0)])
def test_a_refund_counts_towards_a_pending_withdrawal(world, channel, refund, left):
    world.start_withdrawal(channel, 10)
    warp((started := now()) + 5)
    world.refund(channel, refund)
    assert world.pending(channel) == (left, started if left else 0)


def test_starting_a_withdrawal_is_checked_in_the_standards_order(world, escrow, channel):
    for key in (SELLER, CLERK, STRANGER):
        with refused("InvalidChannel"):
            escrow.initiateWithdraw(channel, 0, sender=key.address)
    world.claim(channel, 1)
    with refused("WithdrawAmountExceedsAvailable"):
        world.start_withdrawal(channel, DEPOSIT)
    world.start_withdrawal(channel, DEPOSIT - 1)
    with refused("NothingToWithdraw"):
        world.start_withdrawal(channel, 0)
    with refused("WithdrawalAlreadyPending"):
        world.start_withdrawal(channel, DEPOSIT)


@pytest.mark.parametrize("key", [ALICE, SESSION], ids=["payer", "authorizer"])
def test_a_withdrawal_pays_the_payer_from_the_last_second_of_its_delay(world, escrow, channel, key):
    at, ripe = {"channelId": world.id(channel), "amount": 10}, now() + DELAY
    escrow.initiateWithdraw(channel, 10, sender=key.address)
    assert escrow.logs == [("WithdrawInitiated", at | {"finalizeAfter": ripe})]
    warp(ripe - 1)
    with refused("NotAuthorizedToFinalizeWithdraw"):
        escrow.finalizeWithdraw(channel, sender=SELLER.address)
    with refused("WithdrawDelayNotElapsed"):
        escrow.finalizeWithdraw(channel, sender=key.address)

    warp(ripe)
    escrow.finalizeWithdraw(channel, sender=key.address)
    assert escrow.logs == [("WithdrawFinalized", at | {"sender": key.address})]
    assert (world.state(channel), world.tokens(ALICE)) == ((DEPOSIT - 10, 0), FUNDS - DEPOSIT + 10)
    with refused("WithdrawalNotPending"):
        escrow.finalizeWithdraw(channel, sender=key.address)


@pytest.mark.parametrize("claimed", [0, 1, DEPOSIT])
def test_a_claim_during_the_delay_comes_before_the_withdrawal(world, escrow, channel, claimed):
    world.start_withdrawal(channel, DEPOSIT)
    warp(now() + DELAY)
    world.claim(channel, claimed)
    world.finish_withdrawal(channel)
    assert names(escrow) == ["WithdrawFinalized"] + ["ChannelClosed"] * (claimed == 0)
    assert escrow.logs[0].args["amount"] == DEPOSIT - claimed
    assert escrow.calls_to(channel.token) == (claimed < DEPOSIT)
    assert (world.pending(channel), world.tokens(ALICE)) == ((0, 0), FUNDS - claimed)


def test_a_claim_and_a_refund_go_together_or_not_at_all(world, escrow, channel):
    claim = escrow.calldata("claimWithSignature", *world.claim_line([world.row(channel, 7)]))
    good, bad = (
        escrow.calldata("refundWithSignature", *world.refund_line(channel, DEPOSIT, nonce))
        for nonce in (0, 1)
    )
    with refused("InvalidRefundNonce"):
        escrow.multicall([claim, bad])
    assert world.state(channel) == (DEPOSIT, 0)
    assert escrow.multicall([claim, good]) == (b"", b"")
    assert (world.state(channel), world.tokens(ALICE)) == ((7, 7), FUNDS - 7)


def test_multicall_keeps_the_sender_and_returns_each_of_eight_results(world, escrow, channel):
    refund, view = (
        escrow.calldata("refund", channel, 1),
        escrow.calldata("channels", world.id(channel)),
    )
    results = escrow.multicall([refund, view] * 4, sender=SELLER.address)
    assert [eth_abi.decode(["uint128"] * 2, each)[0] for each in results[1::2]] == [
        DEPOSIT - refunds for refunds in (1, 2, 3, 4)
    ]
    with refused("NotAuthorizedToRefund"):
        escrow.multicall([refund], sender=STRANGER.address)
    with refused(b""):
        escrow.multicall([view] * 9)
    assert escrow.multicall([]) == ()


def test_multicall_returns_the_longest_view_whole_and_names_a_bare_failure(escrow):
    escrow.eip712Domain()
    whole = escrow.computation.output
    assert escrow.multicall([escrow.calldata("eip712Domain")]) == (whole,)
    with refused("FailedCall"):
        escrow.multicall([b"\1\2\3\4"])
