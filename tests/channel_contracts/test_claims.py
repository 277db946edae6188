"""Claims and settlement, and the signatures that they rest on."""

import boa
import eth_abi
import pytest

from tests.channel_contracts.world import (
    CLERK,
    DEPOSIT,
    MAGIC,
    SELLER,
    SESSION,
    error,
    names,
    puppet,
)
from tests.contracts.evm import RELAYER, ZERO, refused
from tests.contracts.market import ALICE, BOB, STRANGER
from tests.contracts.quirks import INVALID, placed
from tests.contracts.signing import CURVE_ORDER, SPOILERS, high_s


def test_a_claim_records_the_difference_and_moves_no_tokens(world, escrow, channel):
    at = {"channelId": world.id(channel), "sender": SELLER.address}
    world.claim(channel, 30)
    world.claim(channel, 31, ceiling=50)
    assert escrow.logs == [("Claimed", at | {"claimAmount": 1, "newTotalClaimed": 31})]
    assert world.state(channel) == (DEPOSIT, 31)
    assert escrow.receivers(SELLER.address, channel.token) == (31, 0)
    assert world.tokens(escrow) == DEPOSIT


def test_only_a_rows_receiver_or_its_authorizer_may_claim_it(world, escrow, channel):
    for total, key in enumerate((SELLER, CLERK), 1):
        escrow.claim([world.row(channel, total)], sender=key.address)
        assert world.state(channel) == (DEPOSIT, total)
    for key in (ALICE, SESSION, STRANGER):
        with refused("NotAuthorizedToClaim"):
            escrow.claim([world.row(channel, 1)], sender=key.address)
    rows = [world.row(channel, 3), world.row(world.config(receiver=BOB.address), 0)]
    with refused("NotAuthorizedToClaim"):
        escrow.claim(rows, sender=SELLER.address)


def test_a_batch_may_not_be_empty(escrow):
    with refused("EmptyBatch"):
        escrow.claim([])
    with refused("EmptyBatch"):
        escrow.claimWithSignature([], b"")


@pytest.mark.parametrize("total", [0, 29, 30])
def test_a_row_that_adds_nothing_is_skipped_unexamined(world, escrow, channel, total):
    world.claim(channel, 30)
    world.claim(channel, total, ceiling=0, key=STRANGER)
    assert (escrow.logs, world.state(channel)) == ([], (DEPOSIT, 30))


def test_a_claim_is_bounded_by_its_ceiling_and_then_by_the_balance(world, channel):
    with refused("ClaimExceedsCeiling"):
        world.claim(channel, DEPOSIT + 1, ceiling=DEPOSIT, key=STRANGER)
    with refused("ClaimExceedsBalance"):
        world.claim(channel, DEPOSIT + 1, key=STRANGER)
    world.claim(channel, DEPOSIT, ceiling=DEPOSIT + 1)
    assert world.state(channel) == (DEPOSIT, DEPOSIT)


def test_a_voucher_is_for_one_channel_and_ceiling_and_only_the_authorizers(world, escrow, channel):
    signature = world.row(channel, 5)[1]
    for row in (
        ((world.fund(world.config()), 5), signature, 5),
        ((channel, 6), signature, 5),
        world.row(channel, 5, key=ALICE),
    ):
        with refused("InvalidSignature"):
            escrow.claim([row], sender=SELLER.address)


def test_a_malformed_voucher_gets_the_standards_error(world, channel):
    def with_s(s):
        return lambda signature: signature[:32] + s.to_bytes(32) + signature[64:]

    half, length = CURVE_ORDER // 2, "ECDSAInvalidSignatureLength(uint256)"
    twin = high_s(world.row(channel, 1)[1])
    for spoil, reason in (
        (SPOILERS["empty"], error(length, 0)),
        (SPOILERS["64 bytes"], error(length, 64)),
        (SPOILERS["66 bytes"], error(length, 66)),
        (high_s, error("ECDSAInvalidSignatureS(bytes32)", twin[32:64])),
        (with_s(half + 1), error("ECDSAInvalidSignatureS(bytes32)", (half + 1).to_bytes(32))),
        (with_s(half), "InvalidSignature"),
        (SPOILERS["v of 0 or 1"], "ECDSAInvalidSignature"),
        (SPOILERS["zeros"], "ECDSAInvalidSignature"),
    ):
        with refused(reason):
            world.claim(channel, 1, spoil=spoil)


def test_an_authorizer_that_gains_code_can_neither_void_nor_forge_vouchers(world, channel):
    boa.env.set_code(SESSION.address, INVALID)
    world.claim(channel, 1)
    boa.env.set_code(SESSION.address, boa.env.get_code(puppet(MAGIC)))
    with refused("InvalidSignature"):
        world.claim(channel, 2, key=STRANGER)


def test_without_an_authorizer_the_payer_signs_by_key_or_by_code(world):
    channel = world.fund(world.config(payerAuthorizer=ZERO))
    for spoil in SPOILERS.values():
        with refused("InvalidSignature"):
            world.claim(channel, 1, key=ALICE, spoil=spoil)
    with refused("InvalidSignature"):
        world.claim(channel, 1, key=SESSION)
    world.claim(channel, 1, key=ALICE)

    boa.env.set_code(ALICE.address, boa.env.get_code(puppet(MAGIC)))
    world.claim(channel, 2, spoil=lambda signature: b"\1" * 160)
    boa.env.set_code(ALICE.address, boa.env.get_code(puppet(bytes(32))))
    with refused("InvalidSignature"):
        world.claim(channel, 3, key=ALICE)


def test_anyone_may_send_a_batch_that_its_one_authorizer_signed(world, escrow, channel):
    other = world.fund(world.config(receiver=BOB.address))
    rows = [world.row(channel, 5), world.row(other, 6), world.row(channel, 7)]
    escrow.claimWithSignature(*world.claim_line(rows))
    claimed = [(each["sender"], each["claimAmount"]) for each in escrow.logged("Claimed")]
    assert claimed == [(RELAYER, 5), (RELAYER, 6), (RELAYER, 2)]
    assert [escrow.receivers(key.address, channel.token)[0] for key in (SELLER, BOB)] == [7, 6]


def test_a_batchs_signature_covers_each_row_and_their_order(world, escrow, channel):
    first, second = world.row(channel, 5, ceiling=9), world.row(channel, 6)
    signature = world.claim_line([first, second])[1]
    for rows in ([first], [second, first], [(*first[:2], 9), second]):
        with refused("InvalidSignature"):
            escrow.claimWithSignature(rows, signature)
    with refused("InvalidSignature"):
        escrow.claimWithSignature(*world.claim_line([first], SELLER))


def test_one_bad_row_undoes_a_batch(world, escrow, channel):
    foreign = world.config(receiverAuthorizer=BOB.address)
    for reason, row in (
        ("NotReceiverAuthorizer", world.row(foreign, 0)),
        ("ClaimExceedsBalance", world.row(world.config(), 1)),
    ):
        with refused(reason):
            escrow.claimWithSignature(*world.claim_line([world.row(channel, 5), row]))
    assert world.state(channel) == (DEPOSIT, 0)


def test_the_zero_address_signs_nothing(world, escrow):
    with refused("InvalidSignature"):
        escrow.claimWithSignature([world.row(world.config(receiverAuthorizer=ZERO), 0)], bytes(65))


def test_a_batch_has_up_to_a_hundred_rows(world, escrow, channel):
    stale, last = world.row(channel, 0), world.row(channel, 1)
    with refused(b""):
        escrow.claim([stale] * 100 + [last], sender=SELLER.address)
    escrow.claim([stale] * 99 + [last], sender=SELLER.address)
    assert names(escrow) == ["Claimed"]


def test_a_contract_is_asked_with_the_digest_and_the_whole_signature(world, escrow):
    config, signature = (
        world.fund(world.config(receiverAuthorizer=puppet(MAGIC + MAGIC))),
        b"s" * 512,
    )
    digest = escrow.getClaimBatchDigest(rows := [world.row(config, 1)])
    escrow.claimWithSignature(rows, signature)
    asked = escrow.computation.children[0].msg
    assert bytes(asked.data) == MAGIC[:4] + eth_abi.encode(
        ["bytes32", "bytes"], [digest, signature]
    )
    assert (asked.is_static, names(escrow)) == (True, ["Claimed"])


@pytest.mark.parametrize(
    "signer",
    [
        lambda: puppet(b""),
        lambda: puppet(MAGIC[:31]),
        lambda: puppet(MAGIC[:31] + b"\1"),
        lambda: puppet(MAGIC, reverts=True),
        lambda: placed(INVALID),
    ],
    ids=["nothing", "a short word", "dirty padding", "a revert", "an invalid opcode"],
)
def test_a_contract_signs_only_by_returning_the_magic_word(world, escrow, signer):
    config = world.config(receiverAuthorizer=signer())
    with refused("InvalidSignature"):
        escrow.claimWithSignature(*world.claim_line([world.row(config, 0)]))


def test_anyone_may_settle_what_a_receiver_has_claimed_on_all_its_channels(world, escrow, channel):
    whose = (SELLER.address, channel.token)
    world.claim(channel, 5)
    escrow.settle(*whose)
    world.claim(channel, 7)
    world.claim(world.fund(world.config()), 10)
    escrow.settle(*whose)
    paid = {"receiver": whose[0], "token": whose[1], "sender": RELAYER, "amount": 12}
    assert escrow.logs == [("Settled", paid)]
    assert (escrow.receivers(*whose), world.tokens(SELLER)) == ((17, 17), 17)

    escrow.settle(*whose)
    assert (escrow.logs, escrow.calls_to(channel.token)) == ([], 0)
