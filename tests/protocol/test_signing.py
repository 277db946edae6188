"""Our digests against eth-account's general EIP-712 encoder."""

import re

import pytest
from eth_account import Account
from eth_account.messages import encode_defunct

from piecework.keys.wallet import CURVE_ORDER, Wallet, signer_of
from piecework.protocol import signing
from piecework.protocol.errors import InvalidInput
from piecework.protocol.ids import checksummed, keccak, parse_address, parse_job_id
from piecework.protocol.jobs import Ask, Order

KEY = "0x" + "11" * 32
WALLET = Wallet(KEY)
ME = WALLET.address
JOBS, PROVIDERS, ASKS, TOKEN, OTHER = ("0x" + f"{n}" * 40 for n in range(1, 6))
D = signing.Domains(31337, JOBS, PROVIDERS, ASKS, TOKEN, "USDC", "2")
JOB = "0x" + "ab" * 32
ORDER = Order(b"\x07" * 32, 1, 3600, 2**128 - 1, 5, 6, 7, 8, 2**40)
SALT = b"\x09" * 32


def domain(name, contract):
    return {"name": name, "version": "2", "chainId": 31337, "verifyingContract": contract}


J, P, T = domain("VORQ Jobs", JOBS), domain("VORQ Providers", PROVIDERS), domain("USDC", TOKEN)
CASES = [
    (D.order(ORDER, None), J, signing.ORDER, ORDER.values),
    (D.order(ORDER, "cid"), J, signing.LOCATED_ORDER, (*ORDER.values, b"cid")),
    (D.prepaid_order(ORDER, "cid", 9), J, signing.PREPAID_ORDER, (*ORDER.values, b"cid", 9)),
    (D.claim(JOB, 5), J, signing.CLAIM, (JOB, 5)),
    (D.fail(JOB, 5), J, signing.FAIL, (JOB, 5)),
    (D.cancel(JOB, 5), J, signing.CANCEL, (JOB, 5)),
    (D.settle(JOB, 3, None, 5), J, signing.SETTLE, (JOB, 3, 5)),
    (D.settle(JOB, 3, "cid", 5), J, signing.LOCATED_SETTLE, (JOB, 3, b"cid", 5)),
    (D.withdrawal(ME, OTHER, 1, 2, 3), J, signing.WITHDRAWAL, (ME, OTHER, 1, 2, 3)),
    (D.request_capacity(4, 5), P, signing.REQUEST_CAPACITY, (4, 5)),
    (D.set_identity(SALT, b"{}", 5), P, signing.SET_IDENTITY, (SALT, b"{}", 5)),
    (D.payment(ME, JOB, 9, 50), T, signing.RECEIVE_WITH_AUTHORIZATION, (ME, JOBS, 9, 0, 51, JOB)),
    (
        D.deposit(ME, 9, 50, SALT),
        T,
        signing.RECEIVE_WITH_AUTHORIZATION,
        (ME, JOBS, 9, 0, 50, keccak(keccak(b"piecework.deposit") + SALT)),
    ),
    (
        D.asks(1, 5, [Ask(1, 2, 3, 4)]),
        domain("VORQ Asks", ASKS),
        signing.ASK_SNAPSHOT,
        (1, 5, [{"modelId": 1, "sla": 2, "rateIn": 3, "rateOut": 4}]),
    ),
    (
        D.release(JOB, b"wrap", SALT, ORDER.c, 5),
        {"name": "VORQ Escrow", "version": "1", "chainId": 31337},
        signing.RELEASE,
        (JOB, b"wrap", SALT, ORDER.c, 5),
    ),
    (
        D.session(ME, "abc"),
        {"name": "VORQ Session", "version": "1", "chainId": 31337},
        signing.SESSION,
        (ME, "abc"),
    ),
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
    assert WALLET.sign(digest) == theirs.signature
    assert signer_of(digest, bytes(theirs.signature)) == ME


def test_the_order_type_has_the_published_hash():
    type_hash = keccak(signing.ORDER.encode()).hex()
    assert (type_hash[:8], type_hash[-6:]) == ("3e16d11d", "c5e90c")


def test_text_is_signed_as_eip_191_says():
    assert WALLET.sign_text("é") == Account.sign_message(encode_defunct(text="é"), KEY).signature


def test_only_the_canonical_form_of_a_signature_has_a_signer():
    digest = D.claim(JOB, 5)
    good = WALLET.sign(digest)
    high_s = good[:32] + (CURVE_ORDER - int.from_bytes(good[32:64])).to_bytes(32)
    for bad in (
        high_s + bytes([55 - good[64]]),
        good[:64] + bytes([good[64] - 27]),
        good[:64],
        good + b"\0",
        bytes(64) + b"\x1b",
    ):
        assert signer_of(digest, bad) is None


def test_a_key_is_read_however_it_was_pasted():
    assert {Wallet(k).address for k in (KEY, KEY[2:], f" {KEY.upper()}\r\n")} == {ME}


@pytest.mark.parametrize("key", [KEY[:-1], "0x" + "00" * 32, "0x" + "ff" * 32])
def test_a_bad_key_is_rejected_without_being_shown(key):
    with pytest.raises(InvalidInput, match="not a wallet key") as caught:
        Wallet(key)
    assert key[2:10] not in str(caught.value)


def test_a_wallet_shows_only_its_address():
    assert repr(WALLET) == f"Wallet({ME})"


def test_a_mixed_case_address_must_carry_its_checksum():
    good = Account.from_key(KEY).address
    assert checksummed(ME) == good
    assert parse_address(good) == parse_address(ME.upper()) == ME
    with pytest.raises(InvalidInput, match="wrong checksum"):
        parse_address(good.replace("E", "e", 1))


def test_a_job_id_is_read_in_any_case_and_rejected_at_any_other_length():
    assert parse_job_id(f" {JOB.upper()}\n") == JOB
    with pytest.raises(InvalidInput, match="not a job id"):
        parse_job_id(JOB[:-1])
