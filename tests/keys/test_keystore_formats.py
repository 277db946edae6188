"""Keystores and password files, as geth, Foundry and ethers write and read them."""

import hashlib
import json
import unicodedata

import pytest
from Crypto.Cipher import AES
from Crypto.Protocol.KDF import scrypt
from Crypto.Util.Padding import pad

from piecework.keys.keystore import NoWallet, open_keystore, write_keystore
from piecework.keys.wallet import Wallet
from piecework.protocol.ids import checksummed, keccak

WALLET = Wallet(bytes(2) + keccak(b"a key with leading zeros")[2:])
SALT, IV = keccak(b"salt"), bytes(1) + keccak(b"iv")[:15]
ACCENTED = "nº5-río"


def keystore(password=b"secret", *, key=WALLET.secret, version=3, prf=None, **costs):
    if prf:
        params = {"c": 2, "prf": f"hmac-{prf}", "dklen": 32}
        derived = hashlib.pbkdf2_hmac(prf, password, SALT, 2, 32)
    else:
        params = {"n": 2, "r": 8, "p": 1, "dklen": 32} | costs
        derived = scrypt(password, SALT, *(params[name] for name in ("dklen", "n", "r", "p")))
    if version == "1":
        sealed = AES.new(keccak(derived[:16])[:16], AES.MODE_CBC, IV).encrypt(pad(key, 16))
    else:
        sealed = AES.new(derived[:16], AES.MODE_CTR, nonce=b"", initial_value=IV).encrypt(key)
    crypto = {
        "cipher": "aes-128-cbc" if version == "1" else "aes-128-ctr",
        "cipherparams": {"iv": IV.hex()},
        "ciphertext": sealed.hex(),
        "kdf": "pbkdf2" if prf else "scrypt",
        "kdfparams": params | {"salt": SALT.hex()},
        "mac": keccak(derived[16:32] + sealed).hex(),
    }
    return {"address": WALLET.address[2:], "crypto": crypto, "version": version}


def edited(old, new, **options):
    text = json.dumps(keystore(**options))
    assert old in text
    return text.replace(old, new).encode()


@pytest.fixture
def opened(tmp_path, monkeypatch):
    """Return the address in a keystore. A password in bytes is the content of a password file."""

    def open_with(content, password="secret"):
        path = tmp_path / "keystore"
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        if isinstance(password, bytes):
            (tmp_path / "password").write_bytes(password)
            monkeypatch.setenv("PIECEWORK_KEYSTORE_PASSWORD_FILE", str(tmp_path / "password"))
        else:
            monkeypatch.setenv("PIECEWORK_KEYSTORE_PASSWORD", password)
        return open_keystore(path).address

    return open_with


VALID = {
    "geth's version 1": lambda: edited('"crypto"', '"Crypto"', version="1"),
    "early geth's short key": lambda: keystore(key=WALLET.secret[2:]),
    "a short key in version 1": lambda: keystore(key=WALLET.secret[2:], version="1"),
    "pbkdf2": lambda: keystore(prf="sha256"),
    "pbkdf2 with sha512": lambda: keystore(prf="sha512"),
    "n too large for OpenSSL at r = 1": lambda: keystore(n=2**16, r=1),
    "a large r": lambda: keystore(r=64),
    "a large p": lambda: keystore(r=1, p=64),
    "a long derived key": lambda: keystore(dklen=128),
    "Foundry's, with no address": lambda: {"crypto": keystore()["crypto"], "version": 3},
    "a checksummed address": lambda: keystore() | {"address": checksummed(WALLET.address)},
    "any letter case": lambda: json.dumps(keystore()).upper().encode(),
    "a number as text": lambda: edited('"n": 2', '"n": "2"'),
    "a number with a point": lambda: edited('"n": 2', '"n": 2.0'),
    "hex after 0x": lambda: edited('"salt": "', '"salt": "0x'),
    "an IV without its leading zero": lambda: edited('"iv": "00', '"iv": "'),
    "stringified twice": lambda: json.dumps(keystore()),
    "saved by Notepad": lambda: json.dumps(keystore()).encode("utf-8-sig"),
    "saved by PowerShell": lambda: json.dumps(keystore()).encode("utf-16"),
}


@pytest.mark.parametrize("form", VALID)
def test_a_valid_keystore_opens_with_its_password_and_no_other(opened, form):
    assert opened(VALID[form]()) == WALLET.address
    with pytest.raises(NoWallet, match="That password does not open"):
        opened(VALID[form](), "Secret")


def test_a_presale_wallet_opens_with_its_password_and_no_other(opened):
    seed, key = b"5eed" * 8, hashlib.pbkdf2_hmac("sha256", b"secret", b"secret", 2_000, 16)
    address = Wallet(keccak(seed)).address
    sealed = IV + AES.new(key, AES.MODE_CBC, IV).encrypt(pad(seed, 16))
    presale = {"encseed": sealed.hex(), "ethaddr": address[2:], "email": "", "btcaddr": ""}
    assert opened(presale) == address
    for content, password in ((presale, "Secret"), (presale | {"ethaddr": "11" * 20}, "secret")):
        with pytest.raises(NoWallet, match="That password does not open"):
            opened(content, password)


@pytest.mark.parametrize("typed", ["NFC", "NFD"])
@pytest.mark.parametrize("written", ["NFKC", "NFC", "NFD"])
def test_a_password_opens_however_its_accents_were_normalised(opened, written, typed):
    content = keystore(unicodedata.normalize(written, ACCENTED).encode())
    assert opened(content, unicodedata.normalize(typed, ACCENTED)) == WALLET.address


@pytest.mark.parametrize(
    ("file", "password"),
    [
        (b"one\r\ntwo\r\n", b"one"),
        (b"one \n", b"one "),
        (b"", b""),
        # geth keeps a byte order mark, and bytes that are not UTF-8.
        (b"\xef\xbb\xbfone\r\n", b"\xef\xbb\xbfone"),
        (b"r\xedo\n", b"r\xedo"),
        # Foundry takes the whole file, less the white space at its end.
        (b"one \t\r\n\n", b"one"),
        (b"one\ntwo\n", b"one\ntwo"),
    ],
)
def test_a_password_file_works_as_it_did_with_the_tool_that_wrote_the_keystore(
    opened, file, password
):
    assert opened(keystore(password), file) == WALLET.address


@pytest.mark.parametrize(("file", "why"), [(b"\n", "empty"), ("a".encode("utf-16"), "not UTF-8")])
def test_no_new_keystore_gets_a_password_that_cannot_be_typed(tmp_path, monkeypatch, file, why):
    (tmp_path / "password").write_bytes(file)
    monkeypatch.setenv("PIECEWORK_KEYSTORE_PASSWORD_FILE", str(tmp_path / "password"))
    with pytest.raises(NoWallet, match=why):
        write_keystore(tmp_path / "new.json", WALLET)


@pytest.mark.parametrize(
    ("old", "new", "why"),
    [
        ('"version": 3', '"version": 4', "validator's BLS key"),
        ("aes-128-ctr", "aes-256-gcm", "cipher is not"),
        ('"scrypt"', '"argon2"', "neither scrypt nor pbkdf2"),
        ('"n": 2', '"n": 3', "kdfparams.n is damaged"),
        ('"n": 2', f'"n": {2**23}', "over 4 GiB"),
        ('"p": 1', '"p": 4097', "r times p over"),
        ('"n": 2, "r": 8, "p": 1', f'"n": {2**18}, "r": 8, "p": 129', "128 times"),
        ('"mac": "', '"mac": "z', "crypto.mac is damaged"),
        ('"iv": "', '"iv": "00', "not a wallet key"),
    ],
)
def test_a_keystore_that_no_password_opens_names_the_cause(opened, old, new, why):
    with pytest.raises(NoWallet, match=why):
        opened(edited(old, new))
