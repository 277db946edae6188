"""The channels' digests against eth-account's general EIP-712 encoder."""

import re
from dataclasses import astuple

import pytest
from eth_account import Account

from piecework.keys.wallet import Wallet
from piecework.protocol.channels import signing
from piecework.protocol.channels.charges import with_fee
from piecework.protocol.channels.signing import CallReceipt, ChannelConfig, ChannelDomains
from piecework.protocol.ids import from_hex

KEY = "0x" + "11" * 32
ESCROW, ROUTER, CODE, PAYEE = ("0x" + f"{n}" * 40 for n in range(1, 5))
D = ChannelDomains(31337, ESCROW, ROUTER, CODE)
CHANNEL, OTHER, SESSION = "0x" + "ab" * 32, "0x" + "00" * 31 + "01", b"\x07" * 32
MOST = 2**128 - 1
CONFIG = ChannelConfig(
    payer="0x" + "Aa" * 20,
    payer_authorizer="0x" + "bb" * 20,
    receiver="0x" + "cc" * 20,
    receiver_authorizer="0x" + "dd" * 20,
    token="0x" + "00" * 19 + "ee",
    withdraw_delay=900,
    salt=OTHER,
)
RECEIPT = CallReceipt(CHANNEL, b"\1" * 32, 2, "modèle", b"\3" * 32, b"\4" * 32, 5, 2**32 - 1, MOST)
X402 = {
    "name": "x402 Batch Settlement",
    "version": "1",
    "chainId": 31337,
    "verifyingContract": ESCROW,
}
OURS = {"name": "piecework Channels", "version": "2", "chainId": 31337, "verifyingContract": ROUTER}
CLAIMS = [(CHANNEL, MOST, 3), (OTHER, 2, 1)]
ENTRY = ("channelId", "maxClaimableAmount", "totalClaimed")
CASES = [
    (from_hex(D.channel_id(CONFIG)), X402, signing.CHANNEL_CONFIG, CONFIG.values),
    (D.voucher(CHANNEL, MOST), X402, signing.VOUCHER, (CHANNEL, MOST)),
    (D.refund(CHANNEL, 2**200, 5), X402, signing.REFUND, (CHANNEL, 2**200, 5)),
    (
        D.claim_batch(CLAIMS),
        X402,
        signing.CLAIM_BATCH,
        ([dict(zip(ENTRY, claim, strict=True)) for claim in CLAIMS],),
    ),
    (D.claim_batch([]), X402, signing.CLAIM_BATCH, ([],)),
    (D.sponsor_deposit(CHANNEL, 1, 2, b"x"), OURS, signing.SPONSOR_DEPOSIT, (CHANNEL, 1, 2, b"x")),
    (D.close_channel(CHANNEL), OURS, signing.CLOSE_CHANNEL, (CHANNEL,)),
    (D.set_payout_address(1, PAYEE, 2), OURS, signing.SET_PAYOUT_ADDRESS, (1, PAYEE, 2)),
    (D.handshake(7, SESSION), OURS, signing.HANDSHAKE, (7, SESSION)),
    (D.attach(CHANNEL, SESSION), OURS, signing.ATTACH, (CHANNEL, SESSION)),
    (D.receipt(RECEIPT), OURS, signing.CALL_RECEIPT, astuple(RECEIPT)),
]


@pytest.mark.parametrize(
    ("digest", "domain", "signed_type", "values"), CASES, ids=[c[2].split("(")[0] for c in CASES]
)
def test_each_signature_equals_eth_accounts(digest, domain, signed_type, values):
    types = {
        name: [dict(zip(("type", "name"), m.split(), strict=True)) for m in members.split(",")]
        for name, members in re.findall(r"(\w+)\((.*?)\)", signed_type)
    }
    names = [member["name"] for member in next(iter(types.values()))]
    theirs = Account.sign_typed_data(KEY, domain, types, dict(zip(names, values, strict=True)))
    assert Wallet(KEY).sign(digest) == theirs.signature


def test_the_fee_is_taken_on_the_sum_and_rounded_down():
    assert [with_fee(charged, 100) for charged in (0, 99, 100, 19_000)] == [0, 99, 101, 19_190]
